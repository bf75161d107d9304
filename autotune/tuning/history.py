"""What a problem's earlier searches mean for the next one."""

from autotune.search.bench import Outcome
from autotune.space.domain import Domain
from autotune.space.values import Point, canonical
from autotune.store.records import CRASHES, Record


class History:
    def __init__(self, domain: Domain, record: Record) -> None:
        self._domain = domain
        self.latest = record.results[0] if record.results else None
        is_usable = self.latest and not record.is_rejected(self.latest.config)
        self.incumbent = domain.find(self.latest.config) if self.latest and is_usable else None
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
        past = self.measured.get(point.text)
        if past is None:
            return any(self._domain.was_in(result.space, point) for result in self._results)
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
        if self.latest is None or self.incumbent is None:
            return False
        others = self._domain.allowed(self._domain.around(self.incumbent))
        unchanged = self.incumbent.data == self.latest.config
        return unchanged and not self.contenders() and all(map(self.is_old, others))

    def rejected(self) -> dict[Point, Outcome]:
        """The allowed points that are known to crash, hang or be wrong."""
        failures = [m for m in self.measured.values() if m.status in (*CRASHES, "wrong")]
        found = ((self._domain.find(m.config), m) for m in failures)
        return {
            point: Outcome(m.status, m.reason)
            for point, m in found
            if point is not None and point.data == m.config
        }
