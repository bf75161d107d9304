"""The search, run on a recorded landscape in place of a GPU."""

import itertools
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.errors import InputError, TuningError
from autotune.search.bench import CONFIRM_SAMPLES, ROUND_SIZE, SWEEP_SAMPLES, Outcome
from autotune.search.descent import DEFAULT_CONFIGS, Budget, Descent, descend
from autotune.search.experience import Experience, Figures
from autotune.search.landscape import Recording, Timings, sizes_of
from autotune.search.ranking import Ranker
from autotune.space.domain import Domain, axes_of, sample_of
from autotune.space.keys import WARM_STARTS, distance
from autotune.space.product_domain import ProductDomain
from autotune.space.values import Point


@dataclass(frozen=True)
class Replay:
    problem: str
    pick: Point
    descent: Descent | None
    """None for a prediction."""
    points: int
    time: float
    """The median of all that was recorded for the search's pick."""
    best_time: float
    """The same for the best point of the whole landscape."""

    @property
    def tried(self) -> int:
        return len(self.descent.outcomes) if self.descent else 0


class Replayer:
    """Searches problems in turn. As on a GPU, each search learns from those before it."""

    def __init__(self, seed: int, searched: Iterable[tuple[Experience, Point]] = ()) -> None:
        self._seed = seed
        self.searched = list(searched)
        """The problems so far, with their winners."""

    def search(self, problem: str, recording: Recording, budget: Budget | None) -> Replay:
        """With no budget, it may stop early as the decorator's search does."""
        domain, own = _RecordedSpace(problem, recording.timings), _describe(problem, recording)
        others, winners = self._nearest(domain, own)
        ranker = Ranker(domain, own, others, partial(_programs, recording), self._seed)
        try:
            descent = descend(
                domain,
                RecordedBench(recording, self._seed),
                budget or Budget(DEFAULT_CONFIGS),
                warm=domain.find_all(point.data for point in winners)[:WARM_STARTS],
                ranker=ranker,
                may_stop_early=budget is None,
            )
        except TuningError as error:
            raise TuningError(f"{problem}: {error}") from None
        self.searched.append((ranker.experience, descent.best))
        return _scored(problem, recording, descent.best, descent)

    def predict(self, problem: str, recording: Recording) -> Replay:
        """As on a GPU, a pick that does not compile gives way to the next."""
        domain, own = _RecordedSpace(problem, recording.timings), _describe(problem, recording)
        others = self._nearest(domain, own)[0]
        guess = Ranker(domain, own, others, partial(_programs, recording)).predict()
        points = domain.find_all(each.config for each in guess.examples)
        for point in itertools.chain(points, [domain.start], recording.timings):
            if recording.timings[point]:
                return _scored(problem, recording, point, None)
        raise TuningError(f"{problem}: every config failed when it was recorded")

    def _nearest(self, domain: Domain, own: Experience) -> tuple[list[Experience], list[Point]]:
        """Problems with other axes are another kernel's."""
        same = [each for each in self.searched if each[1].keys() == domain.axes.keys()]
        same.sort(key=lambda each: distance(each[0].sizes, own.sizes))
        return [problem for problem, _ in same], [winner for _, winner in same]


def _describe(problem: str, recording: Recording) -> Experience:
    words = " ".join(word for word in problem.split() if not sizes_of(word))
    return Experience(sizes_of(problem), {"name": words}, recording.cus)


def _programs(recording: Recording, points: Sequence[Point]) -> list[int | None]:
    return [recording.programs.get(point) for point in points]


def _scored(problem: str, recording: Recording, pick: Point, descent: Descent | None) -> Replay:
    timings = recording.timings
    best_time = min(statistics.median(samples) for samples in timings.values() if samples)
    return Replay(problem, pick, descent, len(timings), statistics.median(timings[pick]), best_time)


class RecordedBench:
    """Answers each request with a seeded draw from a point's recorded timings."""

    def __init__(self, recording: Recording, seed: int) -> None:
        self._timings, self._programs = recording.timings, recording.programs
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
        figures = Figures(self._programs.get(point))
        if not (recorded := self._timings[point]):
            return Outcome("launch_error", "it failed when it was recorded", figures=figures)
        return Outcome(samples=tuple(self._random.choices(recorded, k=count)), figures=figures)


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
