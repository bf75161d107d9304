"""Carrying over the winners that release 0.1 stored under a less exact identity.

Such a record may be another code path's, or from before an edit that went unnoticed. So its
winner serves a call only once it has passed the check on that call.
"""

from contextlib import suppress

from msgspec.structs import replace

from autotune.checking.judges import QUORUM
from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import shallow_problem_of


def migrated(bound: BoundCall, problem: Problem, store: Store) -> Record | None:
    """The earlier record as this problem's, if there is one whose winner passes."""
    if (earlier := shallow_problem_of(bound, problem)) == problem:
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
