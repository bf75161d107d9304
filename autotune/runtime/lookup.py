"""Finding a call's config among stored results."""

from autotune.fingerprint import digest
from autotune.runtime.choice import Choice
from autotune.runtime.fallback import Pick, first_that_fits
from autotune.runtime.migration import record_for
from autotune.space.values import Point
from autotune.store.records import Problem, Record, Result, now
from autotune.store.store import Store
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder
from autotune.tuning.history import unspent_budget

PROCESS_BEGAN = now()

Variant = str
"""Names a problem of its own, for a call that its bucket's record cannot serve."""


class Records:
    """The records that this process has used. They serve even if the store cannot be written."""

    def __init__(self) -> None:
        self.by_id: dict[str, Record] = {}

    def look_up(
        self,
        bound: BoundCall,
        problem: Problem,
        store: Store,
        stale_until: str | None,
        may_tune: bool,
        pick: Pick = first_that_fits,
    ) -> Choice | Variant | None:
        """None if the problem has yet to be tuned.

        Where it `may_tune`, that includes a new baseline, a larger budget, a stale result, and an
        earlier process's failure that may have been the machine's.
        """
        space = bound.domain.outline()

        def result_in(record: Record) -> Result | None:
            result = record.result_for(space, bound.baseline_data)
            if not may_tune:
                return result or record.result_for(space)
            if result is None or (stale_until and result.date <= stale_until):
                return None
            is_incomplete = result.date < PROCESS_BEGAN and any(
                m.may_be_chance and bound.find(m.config) for m in record.measurements
            )
            return None if is_incomplete or unspent_budget(bound, record) else result

        record = self.by_id.get(problem.id)
        if record is None or result_in(record) is None:
            record = (
                store.load(problem) if stale_until else record_for(bound, problem, store, may_tune)
            )
        self.by_id[problem.id] = self.by_id[record.problem.id] = record
        return choice_from(bound, record, result, pick) if (result := result_in(record)) else None


def winner_of(bound: BoundCall, record: Record, result: Result) -> Point | None:
    """A baseline from outside the space serves only the calls whose baseline it is."""
    is_open = result.config == bound.baseline_data or not record.is_outside(result.config)
    return bound.find(result.config) if is_open else None


def choice_from(
    bound: BoundCall, record: Record, result: Result, pick: Pick, point: Point | None = None
) -> Choice | Variant:
    """`point`, which is by default the winner, or a runner-up if this call cannot run it."""
    builder, point = Builder(bound), point or winner_of(bound, record, result)
    build = None if point is None else builder.trace(point)
    if build is None or build.failure or build.trace.specialisation != result.specialisation:
        winner = [] if point is None else [point.data]
        point = pick(bound, [*winner, *record.runners_up()], record.rejected())
    if point is None:
        return digest([bound.sizes, builder.trace(bound.domain.start).trace.specialisation])
    # A kernel that the search never launched, or has been edited since, was never checked.
    kernels = builder.trace(point).trace.fingerprints
    if result.kernels is not None and not kernels.issubset(result.kernels):
        return digest([record.problem.variant, sorted(kernels)])
    return Choice(point, record.problem, "hit", result, result.flaws or {})
