"""Which candidates come first, given all that has been timed for this problem and for others."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from autotune.search.bench import ROUND_SIZE, Outcome
from autotune.search.experience import NO_FIGURES, CountPrograms, Example, Experience, Figures
from autotune.search.model import Guesses, Model
from autotune.space.domain import Domain
from autotune.space.values import Data, Point, canonical

LEADERS = 4
"""Moves start from this many of the fastest points, which may be near different local optima."""
MOVES = 512
FAR_POINTS = 1024
KNOWN_POINTS = 128
"""How many of other problems' configs are candidates."""
SHORTLIST = 32
EXPERIENCED = 3
"""With this many other problems of the same code and device, the model needs no other guide."""


class Ranker:
    """Proposes moves from the fastest points, other problems' configs and points from anywhere."""

    def __init__(
        self,
        domain: Domain,
        own: Experience | None = None,
        others: Sequence[Experience] = (),
        count_programs: CountPrograms = lambda points: [None] * len(points),
        seed: int = 0,
    ) -> None:
        """`others` are the kernel's other problems, the most similar first."""
        self._domain, self._own, self._seed = domain, own or Experience(), seed
        self._count_programs = count_programs
        self._model = Model(domain.axes, others)
        self._random = np.random.default_rng(seed)
        self._examples = {canonical(each.config): each for each in self._own.examples}
        self._programs: dict[Point, int | None] = {}
        self._compiled: dict[Point, Figures] = {}
        self._point_at = cache(self._make_point)
        self.expected_gain = math.inf
        """What the model hoped for from the last round, as a share of the time."""

    @property
    def is_experienced(self) -> bool:
        return sum(each.labels == self._own.labels for each in self._model.others) >= EXPERIENCED

    def learn(self, outcomes: Mapping[Point, Outcome]) -> None:
        """Take in one sweep or confirmation. A point that was timed before cancels drift."""

        def known_us(point: Point | None) -> float:
            example = self._examples.get(point.text) if point else None
            return example.us if example else math.inf

        drifts = (known_us(point) / each.time for point, each in outcomes.items() if each.ok)
        drift = next(filter(math.isfinite, drifts), 1)
        for point, each in sorted(outcomes.items(), key=lambda pair: not pair[1].ok):
            us = each.time * drift if each.ok else known_us(each.same_as)
            self._examples[point.text] = Example(point.data, us, each.figures)

    def rank(
        self, centre: Point, axes: Sequence[str] | None, admits: Callable[[Point], bool]
    ) -> Iterator[Point]:
        """Untried points that move `centre` along `axes`, or if those are None, any points."""
        if axes is None:
            leaders = self._domain.find_all(self._fastest()[:LEADERS]) or [centre]
            points = [*self._moves(leaders, list(self._domain.axes)), *self._known, *self._far]
        else:
            points = self._moves([centre], axes)
        yield from self._best_first(points, admits)

    def neighbours(self, centre: Point, admits: Callable[[Point], bool]) -> Iterator[Point]:
        """Untried points that are one step from `centre`, along one axis."""
        place, axes = self._place_of(centre), self._domain.axes
        steps = [
            Point({**centre, axis: values[at + step]})
            for at, (axis, values) in zip(place, axes.items(), strict=True)
            for step in (-1, 1)
            if 0 <= at + step < len(values)
        ]
        return self._best_first(steps, admits)

    def _best_first(
        self, points: Iterable[Point], admits: Callable[[Point], bool]
    ) -> Iterator[Point]:
        if not (self._model.others or self._fastest()):
            return
        new = (point for point in dict.fromkeys(points) if point.text not in self._examples)
        if pool := [*filter(admits, new)]:
            self.expected_gain = 0
            for position, (row, gain) in enumerate(self._guess(pool, learn=True).best_first()):
                self.expected_gain += gain * (position < ROUND_SIZE)
                yield pool[row]

    def _fastest(self) -> list[Data]:
        return [each.config for each in self.experience.examples if math.isfinite(each.us)]

    def predict(self) -> Experience:
        """The likeliest allowed points that ran for other problems. A time of 1 is the best's."""
        if not (points := self._shortlist(SHORTLIST)):
            return replace(self._own, examples=[])
        times = zip(points, self._guess(points, learn=False).relative_times(), strict=True)
        examples = [Example(p.data, time, Figures(self._programs[p])) for p, time in times]
        return replace(self._own, examples=sorted(examples, key=lambda each: each.us))

    @property
    def experience(self) -> Experience:
        return replace(self._own, examples=sorted(self._examples.values(), key=lambda e: e.us))

    def _shortlist(self, count: int) -> list[Point]:
        """Of other problems' configs, by estimated grids. Counting all would take too long."""
        examples = (each for problem in reversed(self._model.others) for each in problem.examples)
        ran = {repr(each.config): each for each in examples if math.isfinite(each.us)}
        candidates = [
            Example(config, math.nan, Figures(None, *figures[1:]))
            for config, _, figures in ran.values()
        ]
        if not candidates:
            return []
        points: dict[Point, None] = {}
        for row in self._model.guess(self.experience, candidates, learn=False).costs.argsort():
            if (point := self._domain.find(candidates[row].config)) is not None:
                # The compiler's figures seldom change with the problem.
                self._compiled[point] = candidates[row].figures
                points[point] = None
            if len(points) == count:
                break
        return list(points)

    def _guess(self, points: Sequence[Point], learn: bool) -> Guesses:
        new = [point for point in points if point not in self._programs]
        self._programs |= zip(new, self._count_programs(new), strict=True)
        figures = (
            Figures(self._programs[p], *self._compiled.get(p, NO_FIGURES)[1:]) for p in points
        )
        candidates = [Example(p.data, math.nan, f) for p, f in zip(points, figures, strict=True)]
        return self._model.guess(self.experience, candidates, learn)

    @cached_property
    def _known(self) -> list[Point]:
        return self._shortlist(KNOWN_POINTS)

    @cached_property
    def _far(self) -> list[Point]:
        return list(self._domain.sample(FAR_POINTS, self._seed))

    def _moves(self, origins: Iterable[Point], axes: Sequence[str]) -> list[Point]:
        """Random moves of about two axes at once, each by a step or to any of its values."""
        positions = self._domain.positions
        lengths = np.array([*map(len, positions.values())])
        is_open = np.isin(list(positions), axes) & (lengths > 1)
        starts = self._random.choice([*map(self._place_of, origins)], MOVES)
        chance, is_step, is_up = self._random.random((3, *starts.shape))
        steps = (starts + np.where(is_up < 0.5, 1, -1)).clip(0, lengths - 1)
        moved = np.where(is_step < 0.5, steps, self._random.integers(lengths, size=starts.shape))
        ends = np.where(is_open & (chance * is_open.sum() < 2.5), moved, starts)
        return [self._point_at(*place) for place in ends.tolist()]

    def _place_of(self, point: Point) -> list[int]:
        return [at[canonical(point.data.get(axis))] for axis, at in self._domain.positions.items()]

    def _make_point(self, *place: int) -> Point:
        pairs = zip(self._domain.axes.items(), place, strict=True)
        return Point({axis: values[at] for (axis, values), at in pairs})
