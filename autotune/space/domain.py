"""The points open to one call on one target, which is all that a search sees of a space.

A `ListDomain` comes from a list of `triton.Config`, and a `ProductDomain` from a `Space`. A product
may have millions of points, so it makes them only on demand.
"""

import heapq
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError
from autotune.fingerprint import digest
from autotune.space.rules import GaveUp, Rule, Solver
from autotune.space.values import (
    WARM_STARTS,
    Data,
    Point,
    canonical,
    distinct,
    encode,
    is_number,
    text_of,
)
from autotune.targets import Target

if TYPE_CHECKING:
    import triton

SCAN_LIMIT = 4096
"""The most points that one look around a centre visits, so that no space is built in full."""
COUNT_LIMIT = 50_000
"""Past this many combinations, what each rule removes is estimated from a sample."""
MOST_PROPOSED = 12
MOST_SOLVED = 256
MAX_LISTED = 200_000
"""The most points that are held at once."""

CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
"""The knobs that `triton.Config` takes by keyword. AMD's travel in its positional dict."""


@dataclass(frozen=True)
class RuleShares:
    """For each rule, the share of all points that it is the first to remove."""

    size: int
    removed: dict[str, float]
    exact: bool = True

    @property
    def removed_share(self) -> float:
        return sum(self.removed.values())


class Domain(ABC):
    """A set of points, some of which its rules reject."""

    size: int
    """The number of points, before any rule."""
    regime: str | None
    rounds: Mapping[str, tuple[str, ...]]

    @property
    @abstractmethod
    def axes(self) -> Mapping[str, Sequence[Any]]:
        """Each axis's values, in order."""

    @property
    @abstractmethod
    def start(self) -> Point: ...

    @property
    def proposed(self) -> Sequence[Point]:
        """The starts that the space's author worked out for this very call."""
        return []

    @property
    def starts(self) -> Sequence[Point]:
        """The start, and then other points that are known to be good for similar calls."""
        return [self.start]

    @cached_property
    def positions(self) -> dict[str, dict[str, int]]:
        """For each axis, where each value stands on it, by the value's text."""
        return {
            axis: {text_of(value): index for index, value in enumerate(values)}
            for axis, values in self.axes.items()
        }

    def place_of(self, point: Point) -> list[int]:
        """Return where each of a point's values stands on its axis."""
        return [at[canonical(point.data.get(axis))] for axis, at in self.positions.items()]

    def values_at(self, place: Iterable[Any]) -> dict[str, Any]:
        pairs = zip(self.axes.items(), place, strict=True)
        return {axis: values[at] for (axis, values), at in pairs}

    def point_at(self, place: Iterable[int]) -> Point:
        return Point(self.values_at(place))

    def choices(self) -> dict[str, int]:
        return {axis: len(values) for axis, values in self.axes.items()}

    @abstractmethod
    def sample(self, count: int, seed: int) -> Iterable[Point]:
        """Draw up to `count` points from anywhere, allowed or not."""

    @abstractmethod
    def points(self) -> Iterator[Point]:
        """Yield every point, allowed or not."""

    @abstractmethod
    def around(self, centre: Point, axes: Sequence[str] | None = None) -> Iterator[Point]:
        """Yield points that differ from `centre` only in `axes`, nearest first, allowed or not."""

    @abstractmethod
    def rejection(self, point: Point) -> str | None:
        """Return the reason why a point may not run, if there is one."""

    def broken_preferences(self, point: Point) -> int:
        """Count the rules of thumb that a point breaks. They order the search and drop nothing."""
        return 0

    @abstractmethod
    def find(self, data: Mapping[str, Any]) -> Point | None:
        """Return the allowed point that a stored config stands for, if there is one."""

    @abstractmethod
    def rule_shares(self) -> RuleShares: ...

    @abstractmethod
    def outline(self) -> dict[str, Any]:
        """Describe the domain for the store, so that a later run can tell whether it was edited."""

    @abstractmethod
    def was_in(self, outline: Mapping[str, Any], point: Point) -> bool:
        """Whether `point` is known to have been in the earlier domain that had this outline."""

    def find_all(self, configs: Iterable[Mapping[str, Any]]) -> list[Point]:
        """Return the distinct allowed points that stored configs stand for, in their order."""
        return list(dict.fromkeys(self._found(configs)))

    def _found(self, configs: Iterable[Mapping[str, Any]]) -> Iterator[Point]:
        return (point for point in map(self.find, configs) if point is not None)

    def allowed(self, points: Iterable[Point]) -> Iterator[Point]:
        return (point for point in points if self.rejection(point) is None)


def axes_of(points: Collection[Point]) -> dict[str, list[Any]]:
    """Gather the values that points have on each axis. A missing value counts as None."""
    names = dict.fromkeys(axis for point in points for axis in point)
    axes = {axis: distinct(point.get(axis) for point in points) for axis in names}
    for values in axes.values():
        values.sort(key=None if all(map(is_number, values)) else str)
    return axes


def sample_of(points: Collection[Point], count: int, seed: int) -> list[Point]:
    return random.Random(seed).sample(list(points), min(count, len(points)))


class ListDomain(Domain):
    """A fixed list of points, which a search never leaves.

    `reasons` says why this call rejects each point, if it does. `rules` is a digest of the pruners
    that decided so.
    """

    def __init__(
        self,
        listed: Iterable[Point],
        reasons: Mapping[Point, str | None],
        rules: str,
        regime: str | None = None,
    ) -> None:
        self.size, self.regime = len(reasons), regime
        self.rounds = {}
        self._reasons = reasons
        self._outline = {"list": sorted(digest(point.text) for point in listed), "rules": [rules]}
        self._by_text = {point.text: point for point in self.allowed(reasons)}

    @property
    def start(self) -> Point:
        for point in self._by_text.values():
            return point
        raise InputError(f"no config is left for this call: {next(iter(self._reasons.values()))}")

    @cached_property
    def axes(self) -> Mapping[str, Sequence[Any]]:
        return axes_of(self._reasons)

    def sample(self, count: int, seed: int) -> Iterable[Point]:
        return sample_of(self._by_text.values(), count, seed)

    def points(self) -> Iterator[Point]:
        return iter(self._reasons)

    def around(self, centre: Point, axes: Sequence[str] | None = None) -> Iterator[Point]:
        return self.points()

    def rejection(self, point: Point) -> str | None:
        return self._reasons.get(point, "not in the list")

    def find(self, data: Mapping[str, Any]) -> Point | None:
        return self._by_text.get(canonical(data))

    def rule_shares(self) -> RuleShares:
        counts = Counter(filter(None, self._reasons.values()))
        return RuleShares(self.size, {reason: counts[reason] / self.size for reason in counts})

    def outline(self) -> dict[str, Any]:
        return self._outline

    def was_in(self, outline: Mapping[str, Any], point: Point) -> bool:
        same_rules = outline.get("rules") == self._outline["rules"]
        return same_rules and digest(point.text) in outline.get("list", ())


Rounds = Mapping[str, Iterable[str]] | Iterable[Iterable[str]]


def named_rounds(rounds: Rounds) -> dict[str, tuple[str, ...]]:
    """Read rounds as the user gave them: a mapping of names to axes, or a list of groups."""
    if isinstance(rounds, str) or not isinstance(rounds, Iterable):
        raise InputError(f"rounds must be lists of axes, not {rounds!r}")
    if isinstance(rounds, Mapping):
        return {str(name): _group(axes) for name, axes in rounds.items()}
    return {"+".join(axes): axes for axes in map(_group, rounds)}


def _group(axes: Iterable[str]) -> tuple[str, ...]:
    group = tuple(axes) if isinstance(axes, list | tuple) else (axes,)
    return tuple(dict.fromkeys(map(str, group)))


class ProductDomain(Domain):
    """The product of axes, less what constraints forbid. `scope` is all else that rules read."""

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
        self._axes, self.regime = axes, regime
        self.size = math.prod(map(len, axes.values()))
        self._starts, self._proposals = starts, proposed
        self.constraints, self.preferences = constraints, preferences
        self.scope = scope or {}
        self.rounds = {
            name: movable
            for name, group in (rounds or {}).items()
            if (movable := tuple(axis for axis in group if len(axes.get(axis, ())) > 1))
        }
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        middle = {axis: _middle(values) for axis, values in axes.items()}
        self.declared_start = self.point_at(self.place_of(Point({**middle, **(start or {})})))

    @property
    def axes(self) -> Mapping[str, Sequence[Any]]:
        return self._axes

    @cached_property
    def start(self) -> Point:
        given = itertools.chain(self._proposals(), self._starts)
        return next(self._found(given), None) or self._own_start

    @cached_property
    def proposed(self) -> Sequence[Point]:
        return [*itertools.islice(self._found(self._proposals()), MOST_PROPOSED)]

    @property
    def starts(self) -> Sequence[Point]:
        nearest = itertools.islice(self._found(self._starts), WARM_STARTS)
        return [*dict.fromkeys([*self.proposed, *nearest, self._own_start])]

    @cached_property
    def _own_start(self) -> Point:
        """The declared start if this call allows it, or else the nearest point that it allows."""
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
        """Yield the allowed values of the axes that constraints read. This may raise GaveUp."""
        moves = {axis: self._moves(axis, self.declared_start) for axis in self.axes}
        nearest_first = {axis: [value for _, value in moves[axis]] for axis in moves}
        return Solver(nearest_first, self.constraints, self.scope).solutions()

    def few_points(self) -> list[Point]:
        """List the points that the solver leaves, or refuse if they may be too many."""
        free = [axis for axis in self.axes if axis not in self._constrained]
        most = MAX_LISTED // math.prod(len(self.axes[axis]) for axis in free)
        with suppress(GaveUp):
            if len(solved := list(itertools.islice(self.solutions(), most + 1))) <= most:
                rows = (values | rest for values in solved for rest in self._product(free))
                return [Point({axis: row[axis] for axis in self.axes}) for row in rows]
        raise InputError(
            f"the space has {self.size:,} points, too many to list unless its constraints are "
            f"found to leave at most {MAX_LISTED:,}; narrow it, or let @autotune(space=) search it"
        )

    @cached_property
    def _solved(self) -> tuple[list[dict[str, Any]], bool]:
        """The first solutions, and whether the solver found them without giving up."""
        found: list[dict[str, Any]] = []
        with suppress(GaveUp):
            found.extend(itertools.islice(self.solutions(), MOST_SOLVED))
            return found, True
        # A rule that reads many axes often leaves only their ends, or else a scattering.
        ends = itertools.product(*((values[0], values[-1]) for values in self.axes.values()))
        corners = (dict(zip(self.axes, corner, strict=True)) for corner in ends)
        guesses = itertools.chain(itertools.islice(corners, SCAN_LIMIT), self._draws([*self.axes]))
        found += itertools.islice(itertools.filterfalse(self.rejection, guesses), MOST_SOLVED)
        return found, False

    def sample(self, count: int, seed: int) -> Iterable[Point]:
        return map(Point, self._draws(list(self.axes), count, seed))

    def points(self) -> Iterator[Point]:
        return map(Point, self._product(list(self.axes)))

    def around(
        self, centre: Point, axes: Sequence[str] | None = None, limit: int = SCAN_LIMIT
    ) -> Iterator[Point]:
        """Scan near `centre`. If all axes may move, go on to allowed points beyond the scan."""
        seen = set()
        for point in self._scan(centre, list(self.axes if axes is None else axes), limit):
            seen.add(point)
            yield point
        if axes is None and self.size > limit and self.constraints:
            yield from (point for point in self._solved_points(centre) if point not in seen)

    def _solved_points(self, centre: Point) -> Iterable[Point]:
        """List the solver's solutions, nearest first, and then again as the free axes vary."""
        here = self.place_of(centre)
        solved = [Point({**centre, **values}) for values in self._solved[0]]
        solved.sort(key=lambda point: sum(map(_move_cost, here, self.place_of(point))))
        free = [axis for axis in self.axes if axis not in self._constrained]
        varied = (self._scan(point, free, SCAN_LIMIT // len(solved)) for point in solved)
        return dict.fromkeys(itertools.chain(solved, *varied))

    @cached_property
    def _constrained(self) -> list[str]:
        return [axis for axis in self.axes if any(axis in rule.reads for rule in self.constraints)]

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
        """List an axis's values with the costs of moving to them, the cheapest first."""
        here = self.positions[axis][canonical(centre.data[axis])]
        moves = [(_move_cost(here, there), value) for there, value in enumerate(self.axes[axis])]
        return sorted(moves, key=lambda move: move[0])

    def rejection(self, point: Mapping[str, Any]) -> str | None:
        return next((rule.name for rule in self.constraints if not self._holds(rule, point)), None)

    def broken_preferences(self, point: Point) -> int:
        return sum(not self._holds(rule, point) for rule in self.preferences)

    def _holds(self, rule: Rule, point: Mapping[str, Any]) -> bool:
        key = (rule, repr([point[name] for name in rule.reads if name in self.axes]))
        if key not in self._verdicts:
            self._verdicts[key] = rule.holds({**self.scope, **point})
        return self._verdicts[key]

    def find(self, data: Mapping[str, Any]) -> Point | None:
        """Any axis that the stored config lacks takes its start value."""
        values = dict(self.declared_start)
        for axis in data.keys() & self.axes.keys():
            position = self.positions[axis].get(canonical(data[axis]))
            if position is None:
                return None
            values[axis] = self.axes[axis][position]
        return next(self.allowed([Point(values)]), None)

    def rule_shares(self) -> RuleShares:
        # Axes that no constraint reads multiply every count alike, so they are left out.
        read = self._constrained
        exact = math.prod(len(self.axes[axis]) for axis in read) <= COUNT_LIMIT
        reasons = Counter(map(self.rejection, self._product(read) if exact else self._draws(read)))
        removed = {rule.name: reasons[rule.name] / reasons.total() for rule in self.constraints}
        return RuleShares(self.size, removed, exact)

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
            and set(outline.get("rules", ())) <= {rule.code for rule in self.constraints}
        )


def _move_cost(here: int, there: int) -> float:
    """Return the cost of a move along one axis. One long move costs less than two short."""
    return 0.0 if there == here else 0.75 + abs(there - here) / 4


def _middle(values: Sequence[Any]) -> Any:
    return values[(len(values) - 1) // 2] if all(map(is_number, values)) else values[0]


def list_points(domain: Domain) -> list[Point]:
    """List the allowed points in the product's order. A huge product must allow only a few."""
    if domain.size > MAX_LISTED and isinstance(domain, ProductDomain):
        return sorted(domain.allowed(domain.few_points()), key=domain.place_of)
    return list(domain.allowed(domain.points()))


def to_config(point: Mapping[str, Any], target: Target) -> "triton.Config":
    import triton

    fields = {"num_stages": target.default_stages}
    fields |= {name: point[name] for name in (*CONFIG_FIELDS, "pre_hook") if name in point}
    others = {axis: value for axis, value in point.items() if axis not in fields}
    return triton.Config(others, **fields)
