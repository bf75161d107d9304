"""The search, run on a recorded landscape in place of a GPU."""

import itertools
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InputError, TuningError
from autotune.search.bench import CONFIRM_SAMPLES, ROUND_SIZE, SWEEP_SAMPLES, Outcome
from autotune.search.descent import Budget, Descent, descend
from autotune.search.landscape import Landscape, Timings, sizes_of
from autotune.search.ranking import Ranker
from autotune.space.domain import axes_of, sample_of
from autotune.space.keys import WARM_STARTS, distance
from autotune.space.product_domain import ProductDomain
from autotune.space.values import Point


@dataclass(frozen=True)
class Replay:
    problem: str
    descent: Descent
    points: int
    time: float
    """The median of all that was recorded for the search's pick."""
    best_time: float
    """The same for the best point of the whole landscape."""


def replay(
    landscape: Landscape, budget: Budget, seed: int, use_model: bool = True
) -> Iterator[Replay]:
    """Search each problem in turn. As on a GPU, earlier winners warm-start later problems."""
    winners: dict[str, Point] = {}
    for problem, timings in landscape.items():
        domain = _RecordedSpace(problem, timings)
        nearest = sorted(winners, key=lambda other: distance(sizes_of(other), sizes_of(problem)))
        warm = domain.find_all(winners[other].data for other in nearest)[:WARM_STARTS]
        bench, ranker = RecordedBench(timings, seed), Ranker(domain, seed) if use_model else None
        try:
            descent = descend(domain, bench, budget, warm=warm, ranker=ranker)
        except TuningError as error:
            raise TuningError(f"{problem}: {error}") from None
        winners[problem] = descent.best
        times = {point: statistics.median(ts) for point, ts in timings.items() if ts}
        yield Replay(problem, descent, len(timings), times[descent.best], min(times.values()))


class RecordedBench:
    """Answers each request with a seeded draw from a point's recorded timings."""

    def __init__(self, timings: Timings, seed: int) -> None:
        self._timings = timings
        self._random = random.Random(seed)

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        return list(itertools.islice(candidates, min(most, ROUND_SIZE)))

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        return {point: self._draw(point, SWEEP_SAMPLES) for point in points}

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        return {point: self._draw(point, CONFIRM_SAMPLES) for point in points}

    def _draw(self, point: Point, count: int) -> Outcome:
        if not self._timings[point]:
            return Outcome("launch_error", "it failed when it was recorded")
        return Outcome(samples=tuple(self._random.choices(self._timings[point], k=count)))


class _RecordedSpace(ProductDomain):
    """The rows of one problem, as a space."""

    def __init__(self, problem: str, timings: Timings) -> None:
        first = next(iter(timings))
        if any(point.keys() != first.keys() for point in timings):
            raise InputError(f"{problem}: some rows leave an axis empty that others fill")
        super().__init__(axes_of(timings))
        self._timings = timings

    def sample(self, count: int, seed: int) -> Iterable[Point]:
        return sample_of(self._timings, count, seed)

    def rejection(self, point: Any) -> str | None:
        return None if point in self._timings else "not recorded"

    @property
    def start(self) -> Point:
        recorded = self.allowed(self.around(self.declared_start))
        return next(recorded, next(iter(self._timings)))
