"""Which candidates come first, given all that has been timed for this problem and for others.

A Gaussian process that guesses how far a config is from the best one for its problem.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.search.bench import (
    NO_FIGURES,
    ROUND_SIZE,
    CountPrograms,
    Example,
    Experience,
    Figures,
    Outcome,
)
from autotune.search.features import FIRST_WEIGHTS, Features, Floats
from autotune.space.domain import Domain
from autotune.space.values import Data, Point, canonical

NEAREST = 24
"""How many of a kernel's other problems are learned from."""
MEMORY = 640
"""How many of their examples. The model's cost is cubic in that."""
LEAST_MEMORY = 192
OWN_MEMORY = 256
NEAR_BEST = 0.1
"""Costs are the logarithm of the loss to the best plus this, which magnifies the close calls."""

_OWN_EXAMPLE_WORTH = 8
_NOISE = 0.003
_OFFSET, _OWN_OFFSET = 0.05, 1.0
"""How far all of a problem's costs may be out, since its best time so far may not be the best."""
_LEARNING_STEPS = 4
_LEARNING_RATE = 0.25
_LEARNING_ROWS = 192


class Model:
    """Of one problem. `others` are the kernel's other problems, the most similar first."""

    def __init__(self, axes: Mapping[str, Sequence[Any]], others: Sequence[Experience]) -> None:
        self._axes = axes
        self.others = [each for each in others if _has_a_time(each)][:NEAREST]
        self._log_factors: dict[tuple[str, str], float] = {}
        """What the timings have made of each first weight."""

    def guess(self, own: Experience, candidates: Sequence[Example], learn: bool) -> "Guesses":
        """This or another problem must have a time. With `learn`, the weights are fitted first."""
        own = _thinned(own, OWN_MEMORY) if _has_a_time(own) else replace(own, examples=())
        # The more that this problem's own timings say, the less is needed of the others'.
        room = max(LEAST_MEMORY, MEMORY - _OWN_EXAMPLE_WORTH * len(own.examples))
        others = [_thinned(each, room // len(self.others)) for each in self.others]
        problems = [replace(own, examples=[*candidates, *own.examples]), *others]
        costs = np.concatenate([_costs(each) for each in (own, *others) if each.examples])
        with _one_thread():
            features = Features(self._axes, problems)
            columns, timed = features.columns(), slice(len(candidates), None)
            owners = features.owners[timed]
            trend = _trend(features, len(candidates))
            costs -= trend[timed]
            offsets = (owners[:, None] == owners) * np.where(owners, _OFFSET, _OWN_OFFSET)
            offsets += _NOISE * np.eye(len(owners))
            rows = np.column_stack([*columns.values()])
            rows -= rows.mean(0)
            widths = [column[0].size for column in columns.values()]
            groups = np.repeat(np.arange(len(columns)), widths)
            rows *= np.sqrt([FIRST_WEIGHTS[kind] for kind, _ in columns])[groups]
            factors = np.array([self._log_factors.get(name, 0.0) for name in columns])
            if learn:
                some = slice(_LEARNING_ROWS)
                given = rows[timed][some], costs[some], offsets[some, some]
                factors = _learned(factors, groups, *given)
                self._log_factors = dict(zip(columns, factors, strict=True))
            rows = (rows * np.exp(factors / 2)[groups]).astype(np.float32)
            return Guesses(rows, trend, costs, offsets, owners == 0)


class Guesses:
    """What the timed rows, which come last, say of the candidates. `costs` lack the trend."""

    def __init__(
        self, rows: Floats, trend: Floats, costs: Floats, offsets: Floats, is_own: Any
    ) -> None:
        candidates, timed = np.split(rows, [-len(costs)])
        candidate_trend, timed_trend = np.split(trend, [-len(costs)])
        self._candidates, self._mean = candidates, costs.mean()
        self._among = _likeness(timed, timed) + offsets
        self._between = _likeness(candidates, timed)
        self._between[:, is_own] += _OWN_OFFSET
        pull = np.linalg.solve(self._among, costs - self._mean)
        self._scale = math.sqrt((costs - self._mean) @ pull / len(costs)) or 1.0
        self.costs: Floats = candidate_trend + self._mean + self._between @ pull.astype(np.float32)
        smoothed = (timed_trend + costs - _NOISE * pull)[is_own]
        self._to_beat = smoothed.min() if len(smoothed) else self.costs.min()

    def relative_times(self) -> list[float]:
        return [math.exp(cost) + 1 - NEAR_BEST for cost in self.costs]

    def best_first(self) -> Iterator[tuple[int, float]]:
        """Each candidate's position, by expected improvement, with that as a share of the time.

        Each makes those like it less urgent, so that a batch does not spend itself on one guess.
        """
        with _one_thread():
            whiten = np.linalg.inv(np.linalg.cholesky(self._among))
            explained = whiten.astype(np.float32) @ self._between.T
        gains, doubts = self._to_beat - self.costs, 1 + _OWN_OFFSET - (explained**2).sum(0)
        is_open = np.ones(len(gains), bool)
        picks = np.empty((0, len(gains)))
        while is_open.any():
            hopes = _log_improvement(gains, self._scale * np.sqrt(doubts.clip(1e-9)))
            row = int(np.where(is_open, hopes, -np.inf).argmax())
            is_open[row] = False
            yield row, NEAR_BEST * math.exp(hopes[row])
            with _one_thread():
                shared = _likeness(self._candidates, self._candidates[[row]])[:, 0] + _OWN_OFFSET
                shared -= explained[:, row] @ explained + picks[:, row] @ picks
            picks = np.vstack([picks, shared / np.sqrt(max(doubts[row], 0) + _NOISE)])
            doubts -= picks[-1] ** 2


def _has_a_time(problem: Experience) -> bool:
    return bool(problem.examples) and math.isfinite(problem.examples[0].us)


def _thinned(problem: Experience, count: int) -> Experience:
    """With at most `count` examples from the whole range of times, more of them fast than slow."""
    if len(examples := problem.examples) <= count:
        return problem
    gaps = np.linspace(0, 1, count) ** 2 * (len(examples) - count)
    return replace(problem, examples=[examples[i + round(gap)] for i, gap in enumerate(gaps)])


def _costs(problem: Experience) -> Floats:
    times = np.array([each.us for each in problem.examples])
    times = times.clip(max=times[np.isfinite(times)].max())  # A failure is as bad as the worst.
    return np.asarray(np.log(times / times.min() - 1 + NEAR_BEST))


def _trend(features: Features, candidates: int) -> Floats:
    """Each row's waste beyond its problem's fastest. The process learns only what that leaves."""
    waste, owners = features.waste(), features.owners
    fastest = waste[candidates + np.searchsorted(owners[candidates:], owners)]
    if owners[candidates] != 0:  # Nothing is timed yet.
        fastest[:candidates] = waste[:candidates].min()
    return np.asarray(waste - fastest)


def _learned(factors: Floats, groups: Any, rows: Floats, costs: Floats, offsets: Floats) -> Floats:
    """The logarithms of the weights' factors, a few steps further up the posterior's gradient."""
    costs = costs - costs.mean()
    for _ in range(_LEARNING_STEPS):
        scaled = rows * np.exp(factors / 2)[groups]
        decay = np.exp(-(reach := _reach(scaled, scaled)))
        precision = np.linalg.inv((1 + reach) * decay + offsets)
        pull = precision @ costs
        variance = costs @ pull / len(costs) or 1
        slopes = (precision - np.outer(pull, pull) / variance) * decay
        by_column = slopes.sum(1) @ scaled**2 - (slopes @ scaled * scaled).sum(0)
        gradient = 1.5 * np.bincount(groups, by_column) - factors
        factors = factors + _LEARNING_RATE * gradient / np.hypot(1, gradient)
    return factors


def _reach(these: Floats, those: Floats) -> Floats:
    squares = (these**2).sum(1)[:, None] + (those**2).sum(1) - 2 * these @ those.T
    return np.asarray(np.sqrt(3 * squares.clip(0)))


def _likeness(these: Floats, those: Floats) -> Floats:
    """The Matern kernel of order 3/2."""
    reach = _reach(these, those)
    return np.asarray((1 + reach) * np.exp(-reach))


def _log_improvement(gains: Floats, deviations: Floats) -> Floats:
    """The logarithm of the expected improvement, approximately."""
    z = gains / deviations
    losing = np.minimum(z, 0)
    tail = losing**2 / 2 + np.log(1 - 1.25 * losing + losing**2 / 2)
    return np.asarray(np.log(0.4 * deviations) + np.log1p(2 * (z - losing)) - tail)


@cache
def _thread_pools() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _one_thread() -> AbstractContextManager[object]:
    """The matrices are small, and BLAS's threads would spin for cores that compiles are using."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1)
    return limit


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
