"""Which candidates a round tries first, given all that has been timed."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.search.bench import Outcome
from autotune.search.model import Model, Positions
from autotune.space.domain import Domain
from autotune.space.values import Point, canonical

Place = tuple[int, ...]
"""A point, as the position of its value on each axis."""

LEADERS = 4
"""Moves start from this many of the fastest points, which may be near different local optima."""
MOVES = 1024
FAR_POINTS = 1024
MEMORY = 256
"""The model's cost is cubic in the points that it remembers."""
NEAR_BEST = 0.1
"""Costs are the logarithm of the loss to the best plus this, which magnifies the close calls."""


class Ranker:
    """Proposes moves from the fastest points, and points from anywhere, in a model's order."""

    def __init__(self, domain: Domain, seed: int = 0) -> None:
        self._axes = domain.axes
        self._positions = domain.positions
        self._model = Model(self._axes)
        self._random = np.random.default_rng(seed)
        self._far = {self._place(point): point for point in domain.sample(FAR_POINTS, seed)}
        self._times: dict[Place, float] = {}
        self._refused: set[Place] = set()

    def learn(self, outcomes: Mapping[Point, Outcome]) -> None:
        """Take in one sweep or confirmation. Its first point, timed before, cancels drift."""
        timed = {self._place(point): each.time for point, each in outcomes.items() if each.ok}
        drifts = (self._times.get(place, math.inf) / time for place, time in timed.items())
        drift = next(filter(math.isfinite, drifts), 1)
        self._times |= {place: time * drift for place, time in timed.items()}
        for point, outcome in outcomes.items():
            if not outcome.ok:
                twin = self._place(outcome.same_as) if outcome.same_as else ()
                self._times[self._place(point)] = self._times.get(twin, math.inf)

    def rank(
        self, centre: Point, axes: Sequence[str] | None, admits: Callable[[Point], bool]
    ) -> Iterator[Point]:
        """Untried points that move `centre` along `axes`, or if those are None, any points."""
        ranked = sorted(self._times, key=self._times.__getitem__)
        if not ranked or math.isinf(self._times[ranked[0]]):
            return
        if axes is None:
            places = [*self._moves(ranked[:LEADERS], list(self._axes)), *self._far]
        else:
            places = self._moves([self._place(centre)], axes)
        pool = [p for p in dict.fromkeys(places) if p not in self._times and p not in self._refused]
        if not pool:
            return

        def is_admitted(row: int) -> bool:
            if not (admitted := admits(self._point(pool[row]))):
                self._refused.add(pool[row])
            return admitted

        with _one_thread():
            self._fit(ranked)
        rows = self._model.best_first(np.array(pool), is_admitted)
        while True:
            with _one_thread():
                row = next(rows, None)
            if row is None:
                return
            yield self._point(pool[row])

    def _fit(self, ranked: list[Place]) -> None:
        remembered = dict.fromkeys([*ranked[: MEMORY // 2], *reversed(self._times)])
        places = list(itertools.islice(remembered, MEMORY))
        times = np.array([self._times[place] for place in places])
        times = times.clip(max=times[np.isfinite(times)].max())  # A failure is as bad as the worst.
        self._model.fit(np.array(places), np.log(times / times.min() - 1 + NEAR_BEST))

    def _moves(self, origins: list[Place], axes: Sequence[str]) -> list[Place]:
        """Random moves of about two axes at once, each by a step or to any of its values."""
        lengths = np.array([len(values) for values in self._axes.values()])
        is_open = np.isin(list(self._axes), axes) & (lengths > 1)
        starts: Positions = self._random.choice(origins, MOVES)
        chance, is_step, is_up = self._random.random((3, *starts.shape))
        steps = (starts + np.where(is_up < 0.5, 1, -1)).clip(0, lengths - 1)
        moved = np.where(is_step < 0.5, steps, self._random.integers(lengths, size=starts.shape))
        places = np.where(is_open & (chance * is_open.sum() < 2.5), moved, starts)
        return list(map(tuple, places.tolist()))

    def _place(self, point: Point) -> Place:
        values = (canonical(point.data.get(axis)) for axis in self._axes)
        return tuple(map(dict.__getitem__, self._positions.values(), values))

    def _point(self, place: Place) -> Point:
        pairs = zip(self._axes.items(), place, strict=True)
        return self._far.get(place) or Point({axis: values[at] for (axis, values), at in pairs})


@cache
def _thread_pools() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _one_thread() -> AbstractContextManager[object]:
    """The matrices are small, and BLAS's threads would spin for cores that compiles are using."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1)
    return limit
