"""Finding the winners that earlier releases stored under another identity.

None of them says what it was checked on, so each is checked before it serves a call.
"""

from msgspec.structs import replace

from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import problem_with_text_of, released_problem_of, shallow_problem_of

_RELEASED_CODE = {
    "autotune.kernels.gemm": ("85d3b87426d8842e", "bbcb8a72ba1c36a4"),
    "autotune.kernels.scaled_gemm": ("bbb20eb3d422bfa3", "6c83f4cfbcc6204a"),
}
"""The digests of that release's bundled GEMMs: compiled, and interpreted."""
_RELEASED_REGIMES = {"hopper-decode": "decode", "hopper-prefill": "tma-prefill"}


def record_for(bound: BoundCall, problem: Problem, store: Store, may_tune: bool) -> Record:
    """A problem's own record, or else an earlier release's for the same call."""
    if (own := store.load(problem)).results:
        return own
    with_text = problem_with_text_of(bound, problem)
    if with_text != problem and (record := store.load(with_text)).results:
        return record
    for earlier in (released_problem_of(with_text), shallow_problem_of(bound, with_text)):
        # Only later releases store the kernels.
        if earlier != problem and any(r.kernels is None for r in store.load(earlier).results):
            return store.load(earlier)
    return _of_released_gemm(bound, problem, store, may_tune) or own


def _of_released_gemm(
    bound: BoundCall, problem: Problem, store: Store, may_tune: bool
) -> Record | None:
    """A bundled GEMM's record from release 0.1. Its code has changed, and its configs have not.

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
