"""Which candidates come first, given all that has been timed for this problem and for others.

`Ranker` gathers a pool of candidates, and fits a Gaussian process that predicts how far each is
from the best config. The process's `Posterior` orders them by expected improvement.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.search.bench import NO_FIGURES, ROUND_SIZE, Example, Experience, Figures, Outcome
from autotune.search.features import INITIAL_WEIGHTS, Features, Floats
from autotune.space.domain import Domain
from autotune.space.values import Point, canonical

NEAREST = 24
"""How many of a kernel's other problems are learned from."""
MEMORY = 640
"""How many of their examples are learned from. The cost of a fit is cubic in this number."""
LEAST_MEMORY = 192
OWN_MEMORY = 256
NEAR_BEST = 0.1
"""A config's cost is log(time / best time - 1 + NEAR_BEST), which magnifies the close calls."""
REMOTE_COST, REMOTE_UNTIL = 0.5, 48
"""Authors centre a space on what they expect to win, so a config far from the start ranks lower.

With no other problem to learn from, its cost rises by `REMOTE_COST` times its squared distance.
That penalty fades to nothing once `REMOTE_UNTIL` configs have been tried.
"""
HOPELESS = 2
"""A config is hopeless if even an optimistic prediction of its time is this many times the best.

Such configs often spill heavily, and then take far longer to compile than all the rest.
"""

_OWN_EXAMPLE_WORTH = 8
_NOISE = 0.003
_OFFSET, _OWN_OFFSET = 0.05, 1.0
"""How far all of a problem's costs may be out, since its best time so far may not be the best."""
_LEARNING_STEPS = 4
_LEARNING_RATE = 0.25
_LEARNING_ROWS = 192
_TIME = attrgetter("us")

LEADERS = 4
"""Moves start from this many of the fastest points, which may be near different local optima."""
MOVES = 512
FAR_POINTS = 1024
KNOWN_POINTS = 128
"""How many of other problems' configs are candidates."""
SHORTLIST = 32
EXPERIENCED = 3
"""With this many other problems of the same code and device, the ranker alone guides a search."""

CountPrograms = Callable[[Sequence[Point]], Sequence[int | None]]
"""Gives the size of each point's grid, where that can be found."""


class Ranker:
    """Orders one search's candidates. `others` are the kernel's other problems, nearest first."""

    def __init__(
        self,
        domain: Domain,
        own: Experience | None = None,
        others: Sequence[Experience] = (),
        count_programs: CountPrograms = lambda points: [None] * len(points),
        seed: int = 0,
    ) -> None:
        self._domain, self._own, self._seed = domain, own or Experience(), seed
        self._count_programs = count_programs
        self._others = [other for other in others if _has_a_time(other)][:NEAREST]
        self._log_factors: dict[tuple[str, str], float] = {}
        """For each feature, the logarithm of the learned factor on its first weight."""
        self._random = np.random.default_rng(seed)
        self._examples = {canonical(example.config): example for example in self._own.examples}
        self._programs: dict[Point, int | None] = {}
        self._compiled: dict[Point, Figures] = {}
        self._point_at = cache(domain.point_at)
        self.expected_gain = math.inf
        """The gain that was expected of the last round, as a share of the time."""
        self.skipped: set[Point] = set()
        """The points that the last round's ranking held to be hopeless."""

    @property
    def is_experienced(self) -> bool:
        return sum(other.labels == self._own.labels for other in self._others) >= EXPERIENCED

    def learn(self, outcomes: Mapping[Point, Outcome]) -> None:
        """Take in a sweep or a confirmation, scaled by any point timed before, to cancel drift."""

        def known_us(point: Point | None) -> float:
            example = self._examples.get(point.text) if point else None
            return example.us if example else math.inf

        drifts = (
            known_us(point) / outcome.time for point, outcome in outcomes.items() if outcome.ok
        )
        drift = next(filter(math.isfinite, drifts), 1)
        for point, outcome in sorted(outcomes.items(), key=lambda pair: not pair[1].ok):
            us = outcome.time * drift if outcome.ok else known_us(outcome.same_as)
            self._examples[point.text] = Example(point.data, us, outcome.figures)

    def rank(
        self,
        centre: Point,
        axes: Sequence[str] | None,
        admits: Callable[[Point], bool],
        skips_hopeless: bool = False,
    ) -> Iterator[Point]:
        """Yield untried points that move `centre` along `axes`, or any points if that is None."""
        if axes is None:
            fastest = [config for config, us, _ in self.experience.examples if math.isfinite(us)]
            leaders = self._domain.find_all(fastest[:LEADERS]) or [centre]
            points = [*self._moves(leaders, list(self._domain.axes)), *self._known, *self._far]
        else:
            points = self._moves([centre], axes)
        new = (point for point in dict.fromkeys(points) if point.text not in self._examples)
        if not (pool := [*filter(admits, new)]):
            return
        self.expected_gain, posterior = 0, self._guess(pool, learn=True)
        may_skip = skips_hopeless and len(self._examples) > ROUND_SIZE
        is_skipped = posterior.is_hopeless() & (may_skip and _has_a_time(self.experience))
        self.skipped = {*itertools.compress(pool, is_skipped)}
        for position, (row, gain) in enumerate(posterior.best_first(~is_skipped)):
            if position < ROUND_SIZE:
                self.expected_gain += gain
            yield pool[row]

    def predict(self) -> Experience:
        """Rank the allowed configs that ran for other problems. The best's predicted time is 1."""
        points = self._shortlist(SHORTLIST)
        costs = self._guess(points, learn=False).costs if points else np.empty(0)
        examples = (
            Example(point.data, math.exp(cost) + 1 - NEAR_BEST, Figures(self._programs[point]))
            for point, cost in zip(points, costs, strict=True)
        )
        return replace(self._own, examples=sorted(examples, key=_TIME))

    @property
    def experience(self) -> Experience:
        return replace(self._own, examples=sorted(self._examples.values(), key=_TIME))

    def _shortlist(self, count: int) -> list[Point]:
        """Pick the likeliest of other problems' configs. Grids are estimated, to save time."""
        examples = (example for problem in reversed(self._others) for example in problem.examples)
        ran = {repr(example.config): example for example in examples if math.isfinite(example.us)}
        candidates = [
            Example(config, math.nan, figures._replace(programs=None))
            for config, _, figures in ran.values()
        ]
        if not candidates:
            return []
        points: dict[Point, None] = {}
        for row in self._fit(candidates, learn=False).costs.argsort():
            if (point := self._domain.find(candidates[row].config)) is not None:
                # The compiler's figures seldom change with the problem.
                self._compiled[point] = candidates[row].figures
                points[point] = None
            if len(points) == count:
                break
        return list(points)

    def _guess(self, points: Sequence[Point], learn: bool) -> "Posterior":
        new = [point for point in points if point not in self._programs]
        self._programs |= zip(new, self._count_programs(new), strict=True)
        candidates = []
        for point in points:
            figures = self._compiled.get(point, NO_FIGURES)._replace(programs=self._programs[point])
            candidates.append(Example(point.data, math.nan, figures))
        return self._fit(candidates, learn)

    @cached_property
    def _known(self) -> list[Point]:
        return self._shortlist(KNOWN_POINTS)

    @cached_property
    def _far(self) -> list[Point]:
        return list(self._domain.sample(FAR_POINTS, self._seed))

    def _moves(self, origins: Iterable[Point], axes: Sequence[str]) -> list[Point]:
        """Draw random moves of about two axes at once, each by one step or to any value."""
        positions = self._domain.positions
        lengths = np.array([*map(len, positions.values())])
        is_open = np.isin(list(positions), axes) & (lengths > 1)
        starts = self._random.choice([*map(self._domain.place_of, origins)], MOVES)
        chance, is_step, is_up = self._random.random((3, *starts.shape))
        steps = (starts + np.where(is_up < 0.5, 1, -1)).clip(0, lengths - 1)
        moved = np.where(is_step < 0.5, steps, self._random.integers(lengths, size=starts.shape))
        ends = np.where(is_open & (chance * is_open.sum() < 2.5), moved, starts)
        return [self._point_at(tuple(place)) for place in ends.tolist()]

    def _fit(self, candidates: Sequence[Example], learn: bool) -> "Posterior":
        """Predict the candidates' costs. `learn` refits the weights."""
        own = self.experience
        if not (self._others or _has_a_time(own)):  # Costs are relative, so any time will do.
            start = self._domain.start
            figures = Figures(*self._count_programs([start]))
            own, learn = replace(own, examples=[Example(start.data, 1, figures)]), False
        own = _subsample(own, OWN_MEMORY) if _has_a_time(own) else replace(own, examples=())
        # The more that this problem's own timings say, the less is needed of the others'.
        room = max(LEAST_MEMORY, MEMORY - _OWN_EXAMPLE_WORTH * len(own.examples))
        others = [_subsample(other, room // len(self._others)) for other in self._others]
        problems = [replace(own, examples=[*candidates, *own.examples]), *others]
        costs = np.concatenate([_costs(one) for one in (own, *others) if one.examples])
        with _one_thread():
            features = Features(self._domain.axes, problems)
            columns, timed = features.columns(), slice(len(candidates), None)
            owners = features.owners[timed]
            expected = features.waste()
            if not others:
                rate = REMOTE_COST * max(0, 1 - len(own.examples) / REMOTE_UNTIL)
                expected = expected + rate * features.squared_distances(self._domain.start)
            trend = _trend(expected, features.owners, len(candidates))
            costs -= trend[timed]
            noise = (owners[:, None] == owners) * np.where(owners, _OFFSET, _OWN_OFFSET)
            noise += _NOISE * np.eye(len(owners))
            rows = np.column_stack([*columns.values()])
            rows -= rows.mean(0)
            widths = [column[0].size for column in columns.values()]
            groups = np.repeat(np.arange(len(columns)), widths)
            rows *= np.sqrt([INITIAL_WEIGHTS[kind] for kind, _ in columns])[groups]
            factors = np.array([self._log_factors.get(name, 0.0) for name in columns])
            if learn:
                some = slice(_LEARNING_ROWS)
                given = rows[timed][some], costs[some], noise[some, some]
                factors = _fit_weights(factors, groups, *given)
                self._log_factors = dict(zip(columns, factors, strict=True))
            rows = (rows * np.exp(factors / 2)[groups]).astype(np.float32)
            return Posterior(rows, trend, costs, noise, owners == 0)


class Posterior:
    """What the timed configs say of the candidates.

    `rows` and `trend` hold the candidates and then the timed configs. `costs` are those of the
    timed configs, less their trend.
    """

    def __init__(
        self, rows: Floats, trend: Floats, costs: Floats, noise: Floats, is_own: Any
    ) -> None:
        candidates, timed = np.split(rows, [-len(costs)])
        candidate_trend, timed_trend = np.split(trend, [-len(costs)])
        self._candidates, self._mean = candidates, costs.mean()
        self._covariance = _matern32(timed, timed) + noise
        self._cross_covariance = _matern32(candidates, timed)
        self._cross_covariance[:, is_own] += _OWN_OFFSET
        alpha = np.linalg.solve(self._covariance, costs - self._mean)
        self._scale = math.sqrt((costs - self._mean) @ alpha / len(costs)) or 1.0
        self.costs: Floats = (
            candidate_trend + self._mean + self._cross_covariance @ alpha.astype(np.float32)
        )
        smoothed = (timed_trend + costs - _NOISE * alpha)[is_own]
        self._to_beat = smoothed.min() if len(smoothed) else self.costs.min()

    @cached_property
    def _explained(self) -> Floats:
        with _one_thread():
            whiten = np.linalg.inv(np.linalg.cholesky(self._covariance))
            return np.asarray(whiten.astype(np.float32) @ self._cross_covariance.T)

    def _variances(self) -> Floats:
        return np.asarray(1 + _OWN_OFFSET - (self._explained**2).sum(0))

    def is_hopeless(self) -> Any:
        optimistic = self.costs - self._scale * np.sqrt(self._variances().clip(0))
        return optimistic > math.log(HOPELESS - 1 + NEAR_BEST)

    def best_first(self, is_open: Any) -> Iterator[tuple[int, float]]:
        """Yield each open candidate's position and expected gain, by expected improvement.

        Each pick lowers the variance of similar candidates, so that one guess cannot fill a batch.
        """
        gains, variance, explained = self._to_beat - self.costs, self._variances(), self._explained
        picks = np.empty((0, len(gains)))
        while is_open.any():
            log_ei = _log_expected_improvement(gains, self._scale * np.sqrt(variance.clip(1e-9)))
            row = int(np.where(is_open, log_ei, -np.inf).argmax())
            is_open[row] = False
            yield row, NEAR_BEST * math.exp(log_ei[row])
            with _one_thread():
                shared = _matern32(self._candidates, self._candidates[[row]])[:, 0] + _OWN_OFFSET
                shared -= explained[:, row] @ explained + picks[:, row] @ picks
            picks = np.vstack([picks, shared / np.sqrt(max(variance[row], 0) + _NOISE)])
            variance -= picks[-1] ** 2


def _has_a_time(problem: Experience) -> bool:
    return bool(problem.examples) and math.isfinite(problem.examples[0].us)


def _subsample(problem: Experience, count: int) -> Experience:
    """Keep at most `count` examples from the whole range of times, more fast ones than slow."""
    if len(examples := problem.examples) <= count:
        return problem
    gaps = np.linspace(0, 1, count) ** 2 * (len(examples) - count)
    return replace(problem, examples=[examples[i + round(gap)] for i, gap in enumerate(gaps)])


def _costs(problem: Experience) -> Floats:
    times = np.array([example.us for example in problem.examples])
    times = times.clip(max=times[np.isfinite(times)].max())  # A failure is as bad as the worst.
    return np.asarray(np.log(times / times.min() - 1 + NEAR_BEST))


def _trend(expected: Floats, owners: Any, candidates: int) -> Floats:
    """Return each expected cost beyond its problem's fastest. The process learns only the rest."""
    fastest = expected[candidates + np.searchsorted(owners[candidates:], owners)]
    if owners[candidates] != 0:  # Nothing is timed yet.
        fastest[:candidates] = expected[:candidates].min()
    return np.asarray(expected - fastest)


def _fit_weights(
    factors: Floats, groups: Any, rows: Floats, costs: Floats, noise: Floats
) -> Floats:
    """Move the logarithms of the weights' factors a few steps up the posterior's gradient."""
    costs = costs - costs.mean()
    for _ in range(_LEARNING_STEPS):
        scaled = rows * np.exp(factors / 2)[groups]
        decay = np.exp(-(distances := _distances(scaled, scaled)))
        precision = np.linalg.inv((1 + distances) * decay + noise)
        alpha = precision @ costs
        scale = costs @ alpha / len(costs) or 1
        slopes = (precision - np.outer(alpha, alpha) / scale) * decay
        by_column = slopes.sum(1) @ scaled**2 - (slopes @ scaled * scaled).sum(0)
        gradient = 1.5 * np.bincount(groups, by_column) - factors
        factors = factors + _LEARNING_RATE * gradient / np.hypot(1, gradient)
    return factors


def _distances(these: Floats, those: Floats) -> Floats:
    squares = (these**2).sum(1)[:, None] + (those**2).sum(1) - 2 * these @ those.T
    return np.asarray(np.sqrt(3 * squares.clip(0)))


def _matern32(these: Floats, those: Floats) -> Floats:
    distances = _distances(these, those)
    return np.asarray((1 + distances) * np.exp(-distances))


def _log_expected_improvement(gains: Floats, deviations: Floats) -> Floats:
    """Approximate the logarithm of the expected improvement."""
    z = gains / deviations
    losing = np.minimum(z, 0)
    tail = losing**2 / 2 + np.log(1 - 1.25 * losing + losing**2 / 2)
    return np.asarray(np.log(0.4 * deviations) + np.log1p(2 * (z - losing)) - tail)


@cache
def _thread_pools() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _one_thread() -> Any:
    """Limit BLAS to one thread: its threads would spin for cores that compiles are using."""
    return _thread_pools().limit(limits=1)
