"""A space as one call sees it: axes, and the rules over them."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from autotune.errors import InputError
from autotune.space.domain import Domain, RuleShares
from autotune.space.keys import WARM_STARTS, is_number
from autotune.space.rounds import complete_rounds
from autotune.space.rules import Rule
from autotune.space.solving import GaveUp, Solver
from autotune.space.values import Data, Point, canonical, encode, text_of

SCAN_LIMIT = 4096
"""The most points that one look around a centre visits, so that no space is built in full."""
COUNT_LIMIT = 50_000
MOST_PROPOSED = 12
MOST_SOLVED = 256


class ProductDomain(Domain):
    """The product of axes, less what constraints forbid. Points are made only on demand."""

    def __init__(
        self,
        axes: Mapping[str, Sequence[Any]],
        *,
        constraints: Sequence[Rule] = (),
        preferences: Sequence[Rule] = (),
        scope: Mapping[str, Any] | None = None,
        rounds: Mapping[str, tuple[str, ...]] | None = None,
        start: Mapping[str, Any] | None = None,
        starts: Sequence[Data] = (),
        proposed: Callable[[], Iterable[Data]] = tuple,
        regime: str | None = None,
    ) -> None:
        self._axes = axes
        self.regime = regime
        self._starts, self._proposals = starts, proposed
        self.constraints = constraints
        self.preferences = preferences
        self._scope = scope or {}
        self.given_rounds = rounds or {}
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        declared = Point(
            {axis: _middle(values) for axis, values in axes.items()} | dict(start or {})
        )
        self.declared_start = Point(
            {axis: axes[axis][self._position(axis, declared)] for axis in axes}
        )

    def _position(self, axis: str, point: Point) -> int:
        return self.positions[axis][canonical(point.data[axis])]

    @property
    def axes(self) -> Mapping[str, Sequence[Any]]:
        return self._axes

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    @cached_property
    def start(self) -> Point:
        given = itertools.chain(self._all_proposed(), self._starts)
        return next(self._allowed(given), None) or self._own_start

    @cached_property
    def proposed(self) -> Sequence[Point]:
        return [*itertools.islice(self._allowed(self._all_proposed()), MOST_PROPOSED)]

    @property
    def starts(self) -> Sequence[Point]:
        nearest = itertools.islice(self._allowed(self._starts), WARM_STARTS)
        return [*dict.fromkeys([*self.proposed, *nearest, self._own_start])]

    def _all_proposed(self) -> Iterator[Data]:
        """Those that name another regime's axes are not meant for this one."""
        return (config for config in self._proposals() if config.keys() <= self.axes.keys())

    def _allowed(self, configs: Iterable[Data]) -> Iterator[Point]:
        return filter(None, map(self.find, configs))

    @cached_property
    def _own_start(self) -> Point:
        """The start config if this call allows it, else the nearest point that it does allow."""
        for point in self.allowed(self.around(self.declared_start)):
            return point
        near = self._scan(self.declared_start, list(self.axes), SCAN_LIMIT)
        [(culprit, _)] = Counter(map(self.rejection, near)).most_common(1)
        if self.size <= SCAN_LIMIT or self._solved[1]:
            raise InputError(
                f"the constraints leave no config for this call; {culprit!r} removes most"
            )
        raise InputError(
            f"gave up looking for an allowed config among {self.size:,} points, though there may "
            f"be one; {culprit!r} removes most, so split that rule, narrow the axes or give a start"
        )

    def solutions(self) -> Iterator[dict[str, Any]]:
        """The allowed values of the axes that constraints read. It may raise GaveUp."""
        moves = {axis: self._moves(axis, self.declared_start) for axis in self.axes}
        nearest_first = {axis: [value for _, value in each] for axis, each in moves.items()}
        return Solver(nearest_first, self.constraints, self._scope).solutions()

    @cached_property
    def _solved(self) -> tuple[list[dict[str, Any]], bool]:
        """The first of the solutions, and whether they were found without giving up."""
        found: list[dict[str, Any]] = []
        with suppress(GaveUp):
            found.extend(itertools.islice(self.solutions(), MOST_SOLVED))
            return found, True
        # A rule that reads many axes often leaves only their ends, or else a scattering.
        ends = itertools.product(*((values[0], values[-1]) for values in self.axes.values()))
        corners = (dict(zip(self.axes, each, strict=True)) for each in ends)
        guesses = itertools.chain(itertools.islice(corners, SCAN_LIMIT), self._draws([*self.axes]))
        found += itertools.islice((g for g in guesses if not self.rejection(g)), MOST_SOLVED)
        return found, False

    @cached_property
    def rounds(self) -> Mapping[str, tuple[str, ...]]:
        return complete_rounds(self.given_rounds, [a for a, v in self.axes.items() if len(v) > 1])

    def sample(self, count: int, seed: int) -> Iterable[Point]:
        return map(Point, self._draws(list(self.axes), count, seed))

    def points(self) -> Iterator[Point]:
        return map(Point, self._product(list(self.axes)))

    def around(
        self, centre: Point, axes: Sequence[str] | None = None, limit: int = SCAN_LIMIT
    ) -> Iterator[Point]:
        """If all axes may move, allowed points from beyond the scan follow it."""
        seen = set()
        for point in self._scan(centre, list(self.axes if axes is None else axes), limit):
            seen.add(point)
            yield point
        if axes is None and self.size > limit and self.constraints:
            yield from (point for point in self._beyond(centre) if point not in seen)

    def _beyond(self, centre: Point) -> Iterable[Point]:
        """Each solution, the nearest first, and then each again as the axes of no rule vary."""
        costs = {a: {text_of(v): cost for cost, v in self._moves(a, centre)} for a in self.axes}
        solved = [Point({**centre, **values}) for values in self._solved[0]]
        solved.sort(key=lambda point: sum(costs[a][text_of(v)] for a, v in point.items()))
        free = [a for a in self.axes if not any(a in rule.reads for rule in self.constraints)]
        varied = (self._scan(point, free, SCAN_LIMIT // len(solved)) for point in solved)
        return dict.fromkeys(itertools.chain(solved, *varied))

    def _scan(self, centre: Point, opened: Sequence[str], limit: int) -> Iterator[Point]:
        moves = [self._moves(axis, centre) for axis in opened]
        # Best-first over each axis's moves. Advancing only from the last advanced axis onward
        # reaches every combination exactly once.
        frontier = [(0.0, (0,) * len(opened), 0)]
        for _ in range(limit):
            if not frontier:
                return
            cost, steps, last = heapq.heappop(frontier)
            moved = {axis: moves[i][steps[i]][1] for i, axis in enumerate(opened)}
            yield Point({**centre, **moved})
            for i in range(last, len(opened)):
                if steps[i] + 1 < len(moves[i]):
                    extra = moves[i][steps[i] + 1][0] - moves[i][steps[i]][0]
                    advanced = (*steps[:i], steps[i] + 1, *steps[i + 1 :])
                    heapq.heappush(frontier, (cost + extra, advanced, i))

    def _moves(self, axis: str, centre: Point) -> list[tuple[float, Any]]:
        """An axis's values by cost. A few long steps on one axis cost less than moving two."""
        here = self._position(axis, centre)
        costs = [
            (0.0 if index == here else 0.75 + abs(index - here) / 4, value)
            for index, value in enumerate(self.axes[axis])
        ]
        return sorted(costs, key=lambda move: move[0])

    def rejection(self, point: Mapping[str, Any]) -> str | None:
        return next((rule.name for rule in self.constraints if not self.holds(rule, point)), None)

    def broken_preferences(self, point: Point) -> int:
        return sum(not self.holds(rule, point) for rule in self.preferences)

    def holds(self, rule: Rule, point: Mapping[str, Any]) -> bool:
        key = (rule, repr([point[name] for name in rule.reads if name in self.axes]))
        if key not in self._verdicts:
            self._verdicts[key] = rule.holds({**self._scope, **point})
        return self._verdicts[key]

    def find(self, data: Mapping[str, Any]) -> Point | None:
        """Axes that the stored config lacks, being new or another GPU's, take their start value."""
        values = dict(self.declared_start)
        for axis in data.keys() & self.axes.keys():
            position = self.positions[axis].get(canonical(data[axis]))
            if position is None:
                return None
            values[axis] = self.axes[axis][position]
        return next(self.allowed([Point(values)]), None)

    def rule_shares(self) -> RuleShares:
        # Axes that no constraint reads multiply every count alike, so they are left out.
        read = [axis for axis in self.axes if any(axis in r.reads for r in self.constraints)]
        exact = math.prod(len(self.axes[axis]) for axis in read) <= COUNT_LIMIT
        reasons = Counter(map(self.rejection, self._product(read) if exact else self._draws(read)))
        names = [rule.name for rule in self.constraints]
        return RuleShares(
            self.size, {name: reasons[name] / reasons.total() for name in names}, exact
        )

    def _product(self, axes: list[str]) -> Iterator[dict[str, Any]]:
        combinations = itertools.product(*(self.axes[axis] for axis in axes))
        return (dict(zip(axes, values, strict=True)) for values in combinations)

    def _draws(
        self, axes: list[str], count: int = COUNT_LIMIT, seed: int = 0
    ) -> Iterator[dict[str, Any]]:
        draw = random.Random(seed).choice
        return ({axis: draw(self.axes[axis]) for axis in axes} for _ in range(count))

    def outline(self) -> dict[str, Any]:
        return {
            "axes": {axis: encode(list(values)) for axis, values in self.axes.items()},
            "rules": sorted(rule.code for rule in self.constraints),
        }

    def was_in(self, outline: Mapping[str, Any], point: Point) -> bool:
        axes = outline.get("axes", {})
        # A rule that is gone or edited may have kept any point out.
        return (
            axes.keys() == point.keys()
            and all(value in axes[axis] for axis, value in point.data.items())
            and set(outline.get("rules", ())) <= self._rule_codes
        )

    @cached_property
    def _rule_codes(self) -> set[str]:
        return {rule.code for rule in self.constraints}


def _middle(values: Sequence[Any]) -> Any:
    return values[(len(values) - 1) // 2] if all(map(is_number, values)) else values[0]
