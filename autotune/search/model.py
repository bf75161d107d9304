"""A Gaussian process that guesses how far a config is from the best one for its problem."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.search.experience import Example, Experience
from autotune.search.features import FIRST_WEIGHTS, Features, Floats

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
