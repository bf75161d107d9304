"""One shipped winner, checked on one call: it is looked up, compiled, compared and timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from autotune.authoring.calls import TunedCall, checked, without_check
from autotune.authoring.launches import launches_of
from autotune.authoring.margins import Lead, lead_over, lead_over_library, measure_margins
from autotune.authoring.results import LaunchFigures, Margin, Status
from autotune.authoring.shipped import Shipped, has_sizes_of, is_on, result_of
from autotune.backends.timing import Arm, WallClockTimer
from autotune.runtime.fallback import start_that_fits
from autotune.runtime.lookup import winner_of
from autotune.search.bench import Outcome
from autotune.search.descent import FINALISTS
from autotune.search.verdict import Gain
from autotune.space.values import Data, Point, changes, show
from autotune.store.records import Record
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder

_Failures = dict[Point, Outcome | None]


def contenders(bound: BoundCall, record: Record) -> list[Point]:
    """The winner and its runners-up, or nothing if the call does not allow the winner."""
    if (winner := winner_of(bound, record, result_of(record, bound))) is None:
        return []
    others = (each for each in bound.domain.find_all(record.fastest_configs()) if each != winner)
    return [winner, *others][: 1 + FINALISTS]


class ShippedWinner:
    def __init__(self, bound: BoundCall, shipped: Shipped) -> None:
        # A copy, since the original will remember the state from before the workload's launch.
        self.bound = replace(bound)
        records = shipped.records_for(bound)
        self.record = record = next(iter(records), None)
        self.result = result_of(record, bound) if record else None
        self.covers = {
            each.problem.id
            for each in records
            if each is record or has_sizes_of(each.results[0], bound)
        }
        """The records of this call, in every version that the table has."""
        self.lookup = lookup = shipped.look_up(bound, record)
        self.miss = None if lookup.point else shipped.why_missed(lookup.problem, record)
        self.points = contenders(bound, record) if record else []
        if lookup.point and self._is_at_tuned_size and not self.points:
            self.miss = "the space does not allow its winner for this call"
        elif lookup.point and not self._is_at_tuned_size:
            self.points = [*dict.fromkeys([lookup.point, *self.points])]  # What serves this size.
        self.usable: list[Point] = []
        self.failure: Outcome | None = None
        self.launches: list[LaunchFigures] = []
        self.margins: list[Margin] = []
        self.notes: list[str] = []

    @property
    def _is_at_tuned_size(self) -> bool:
        return self.result is not None and has_sizes_of(self.result, self.bound)

    @property
    def config(self) -> Data | None:
        return self.points[0].data if self.points else self.result.config if self.result else None

    @property
    def is_from_this_gpu(self) -> bool:
        return self.record is not None and is_on(self.record.problem, self.bound.backend.target)

    @property
    def _has_margins(self) -> bool:
        """Those from another GPU or size say nothing about this call."""
        return self.is_from_this_gpu and self._is_at_tuned_size

    @property
    def library_gain(self) -> Gain | None:
        return self.result.library if self.result and self._has_margins else None

    def check(self) -> Point | None:
        """Gives a config with which the workload can go on, if there is one."""
        if self.points:
            with self._failures_of(self.points) as (failures, doubts):
                self.failure, self.notes = failures[self.points[0]], doubts
                self.usable = [point for point, failure in failures.items() if failure is None]
                if self.failure is None:
                    call = TunedCall(self.bound, self.points[0])
                    self.launches = [each.figures for each in launches_of(call)]
        if self.usable or (start := start_that_fits(replace(self.bound))) in self.points:
            return next(iter(self.usable), None)
        with self._failures_of([start]) as (failures, _):
            return None if failures[start] else start

    @contextmanager
    def _failures_of(self, points: list[Point]) -> Iterator[tuple[_Failures, list[str]]]:
        """With the doubts about the first. Where there is no reference, the others are the vote."""
        bound = replace(self.bound)
        if bound.backend.device == "meta":
            yield {p: build.failure for p, build in Builder(bound).build(points[:1]).items()}, []
            return
        with checked(bound, points, bound.options.isolate) as bench:
            yield {point: bench.failure(point) for point in points}, bench.trials.doubts(points[0])

    def time(self, library: Callable[[], object] | None, tolerance: float) -> None:
        if self.failure or not (self.usable and self.record):
            return
        winner, *others = self.usable
        with checked(without_check(self.bound), self.usable) as bench:
            if (timer := bench.timer).name == WallClockTimer.name:
                self.notes.append("the interpreter's times say nothing, so none was judged")
                return
            rivals = {}
            for point in filter(bench.arms.__contains__, others):
                lead = lead_over(self.record, winner.data, point.data, timer.sweep_samples)
                name = show(changes(winner.data, point.data) or point.data)
                rivals[name] = bench.arms[point], lead if self._has_margins else Lead(least=1)
            if library is not None:
                rivals["library"] = Arm(library), lead_over_library(self.library_gain)
            if library is None or self.library_gain is None:
                self.notes.append(
                    "with no margin over a library, a loss in every config goes unseen"
                )
            if rivals:
                self.margins = measure_margins(bench.arms[winner], rivals, timer, tolerance)

    @property
    def status(self) -> Status:
        if self.failure is not None:
            return "wrong" if self.failure.status == "wrong" else "broken"
        if not all(margin.holds for margin in self.margins):
            return "slower"
        return "missed" if self.miss else "ok"

    @property
    def reasons(self) -> list[str]:
        reasons = [self.failure.reason] if self.failure else []
        for margin in (each for each in self.margins if not each.holds):
            rival = (
                "the library" if margin.rival == "library" else f"the config with {margin.rival}"
            )
            stored = f", and was {margin.stored:.2f}x" if margin.stored else ""
            reasons.append(f"it is {margin.now.speedup:.2f}x as fast as {rival}{stored}")
        if self.miss:
            reasons.append(f"a frozen program would miss it, because {self.miss}")
        return reasons
