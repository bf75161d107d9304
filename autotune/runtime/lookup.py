"""Finding a call's config among stored results."""

from autotune.fingerprint import digest
from autotune.runtime.choice import Choice
from autotune.runtime.fallback import first_that_fits
from autotune.runtime.migration import migrated, record_for
from autotune.space.values import Point
from autotune.store.records import Problem, Record, Result
from autotune.store.store import Store
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder
from autotune.tuning.history import unspent_budget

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
    ) -> Choice | Variant | None:
        """None if the problem has yet to be tuned.

        Where it `may_tune`, that includes a new baseline, a larger budget and a stale result.
        """
        space = bound.domain.outline()

        def result_in(record: Record) -> Result | None:
            result = record.result_for(space, bound.baseline_data)
            if not may_tune:
                return result or record.result_for(space)
            if result is None or (stale_until and result.date <= stale_until):
                return None
            return None if unspent_budget(bound, record) else result

        record = self.by_id.get(problem.id)
        if record is None or result_in(record) is None:
            record = (
                store.load(problem) if stale_until else record_for(bound, problem, store, may_tune)
            )
        if not (record.results or stale_until or bound.backend.is_capturing()):
            record = migrated(bound, problem, store) or record
        self.by_id[problem.id] = record
        return _choice(bound, record, result) if (result := result_in(record)) else None


def winner_of(bound: BoundCall, record: Record, result: Result) -> Point | None:
    """A baseline from outside the space serves only the calls whose baseline it is."""
    is_open = result.config == bound.baseline_data or not record.is_outside(result.config)
    return bound.find(result.config) if is_open else None


def _choice(bound: BoundCall, record: Record, result: Result) -> Choice | Variant:
    builder, point = Builder(bound), winner_of(bound, record, result)
    build = None if point is None else builder.trace(point)
    if build is None or build.failure or build.trace.specialisation != result.specialisation:
        winner = [] if point is None else [point.data]
        point = first_that_fits(bound, [*winner, *record.runners_up()], record.rejected())
    if point is None:
        return digest([bound.sizes, builder.trace(bound.domain.start).trace.specialisation])
    # A kernel that the search never launched, or has been edited since, was never checked.
    kernels = builder.trace(point).trace.fingerprints
    if result.kernels is not None and not kernels.issubset(result.kernels):
        return digest([record.problem.variant, sorted(kernels)])
    return Choice(point, record.problem, "hit", result)
