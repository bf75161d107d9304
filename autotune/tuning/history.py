"""What a problem's earlier searches mean for the next one."""

from autotune.search.bench import Outcome
from autotune.search.descent import Budget
from autotune.space.values import Data, Point, canonical
from autotune.store.records import CRASHES, Measurement, Record
from autotune.tuning.bound_call import BoundCall


def unspent_budget(bound: BoundCall, record: Record) -> Budget | None:
    """What a given budget leaves after a record's searches, if there is more to try with it."""
    if (budget := bound.options.budget) is None or not record.results:
        return None
    configs = budget.configs and budget.configs - len(record.measurements)
    seconds = budget.seconds and budget.seconds - sum(each.seconds for each in record.results)
    if any(left is not None and left <= 0 for left in (configs, seconds)):
        return None
    domain, measured = bound.domain, {canonical(each.config) for each in record.measurements}
    centre = domain.find(record.results[0].config) or domain.start
    is_spent = all(point.text in measured for point in domain.allowed(domain.around(centre)))
    return None if is_spent else Budget(configs, seconds)


def lapsed(bound: BoundCall, record: Record) -> list[Measurement]:
    """The configs that were outvoted by others which this call no longer has."""
    return [] if bound.options.reference else record.lapsed(bound.find)


class History:
    def __init__(self, bound: BoundCall, record: Record, just_died: Data | None) -> None:
        """It takes the failures that deserve another try out of the record."""
        again = [*lapsed(bound, record), *(m for m in record.measurements if m.may_be_chance)]
        again = [m for m in again if m.config != just_died]
        record.measurements = [m for m in record.measurements if m not in again]
        self.retried = {point: m for m in again if (point := bound.find(m.config))}
        self._bound = bound
        self._domain = domain = bound.domain
        self.unspent = unspent_budget(bound, record)
        self.latest = record.results[0] if record.results else None
        winners = (r.config for r in record.results[:1] if not record.is_outside(r.config))
        self.incumbent = next((domain.find(c) for c in winners if not record.is_rejected(c)), None)
        self.timed = domain.find_all(record.fastest_configs())
        """The allowed points that have a time, fastest first."""
        self._results = list(record.results)
        # Where nothing has ever run, the fault may have been the machine's: try again what is safe.
        has_run = bool(record.results or record.fastest_configs())
        self.measured = {
            canonical(m.config): m for m in record.measurements if has_run or m.status in CRASHES
        }

    def is_old(self, point: Point) -> bool:
        """Whether an earlier search has dealt with a point, if only by passing it over."""
        if point in self.retried:
            return False
        past = self.measured.get(point.text)
        if past is None:
            passed_over = (self._domain.was_in(result.space, point) for result in self._results)
            return self.unspent is None and any(passed_over)
        if past.same_as is not None:
            return self._domain.find(past.same_as) is not None
        return past.status != "launch_error"  # That may have been a passing lack of memory.

    def contenders(self) -> list[Point]:
        """The timed points that the incumbent has not beaten, such as a killed search's."""
        if self.latest is None or self.incumbent is None:
            return self.timed
        won = [result.space for result in self._results if result.config == self.latest.config]
        return [p for p in self.timed if not any(self._domain.was_in(space, p) for space in won)]

    def is_still_best(self) -> bool:
        """Whether the latest winner is allowed, and no other allowed point is new to it."""
        if self.latest is None or self.incumbent is None or self.retried:
            return False
        if (baseline := self._bound.baseline) and baseline.data != self.latest.baseline:
            return False
        others = self._domain.allowed(self._domain.around(self.incumbent))
        unchanged = self.incumbent.data == self.latest.config
        return unchanged and not self.contenders() and all(map(self.is_old, others))

    def rejected(self) -> dict[Point, Outcome]:
        """The allowed points, or the baseline, that are known to crash, hang or be wrong."""
        failures = [m for m in self.measured.values() if m.status in (*CRASHES, "wrong")]
        found = ((self._bound.find(m.config), m) for m in failures)
        return {
            point: Outcome(m.status, m.reason)
            for point, m in found
            if point is not None and point.data == m.config
        }
