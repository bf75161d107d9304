"""Carrying over the winners that release 0.1 stored under another identity."""

from contextlib import suppress

from msgspec.structs import replace

from autotune.checking.judges import QUORUM
from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import released_problem_of, shallow_problem_of

_RELEASED_CODE = {
    "autotune.kernels.gemm": ("85d3b87426d8842e", "bbcb8a72ba1c36a4"),
    "autotune.kernels.scaled_gemm": ("bbb20eb3d422bfa3", "6c83f4cfbcc6204a"),
}
"""The digests of that release's bundled GEMMs: compiled, and interpreted."""
_RELEASED_REGIMES = {"hopper-decode": "decode", "hopper-prefill": "tma-prefill"}


def record_for(bound: BoundCall, problem: Problem, store: Store, may_tune: bool) -> Record:
    """A problem's own record, or else one of that release's that serves the call as it is."""
    record = own_or_released(problem, store)
    if record.results:
        return record
    return _of_released_gemm(bound, problem, store, may_tune) or record


def _of_released_gemm(
    bound: BoundCall, problem: Problem, store: Store, may_tune: bool
) -> Record | None:
    """A bundled GEMM's record from before it was edited. Its configs still mean the same.

    Where the space has grown since, it serves only the calls that cannot search the new one.
    """
    if (codes := _RELEASED_CODE.get(bound.tunable.function.__module__)) is None:
        return None
    regime = _RELEASED_REGIMES.get(problem.regime or "", problem.regime)
    earlier = replace(
        released_problem_of(problem), code=codes[problem.is_interpreted], regime=regime
    )
    record, space = store.load(earlier), bound.domain.outline()
    if record.result_for(space):
        return record
    if may_tune or not record.results or bound.domain.find(record.results[0].config) is None:
        return None
    return replace(record, results=[replace(record.results[0], space=space)])


def own_or_released(problem: Problem, store: Store) -> Record:
    """A problem's record, or else the one from before the flush and switches were part of it.

    That one serves as it is, under its own identity, since nothing else about the call differs.
    """
    own = store.load(problem)
    if own.results or (earlier := released_problem_of(problem)) == problem:
        return own
    record = store.load(earlier)
    return record if any(result.kernels is None for result in record.results) else own


def migrated(bound: BoundCall, problem: Problem, store: Store) -> Record | None:
    """An earlier record that did not look inside objects, as this problem's.

    It may be another code path's, or from before an edit that went unnoticed. So its winner
    serves a call only once it has passed the check on that call.
    """
    if (earlier := shallow_problem_of(bound, problem)) == released_problem_of(problem):
        return None
    record = store.load(earlier)
    result = record.result_for(bound.domain.outline())
    if result is None or result.kernels is not None:  # Only later releases store the kernels.
        return None
    if (winner := bound.domain.find(result.config)) is None:
        return None
    voters = [] if bound.options.reference else record.fastest_configs()[: QUORUM + 1]
    with KernelBench(bound).open(bound.options.isolate) as bench:
        bench.check(bound.domain.find_all([result.config, *voters]))
        if bench.failure(winner):
            return None
        flaws = bench.trials.flaws(bench.builder.builds[winner])
    kernels = sorted(bench.builder.fingerprints())
    record = Record(problem, [replace(result, flaws=flaws, kernels=kernels)], record.measurements)
    with suppress(OSError):  # It is then checked once in each process.
        store.write(record)
    return record
