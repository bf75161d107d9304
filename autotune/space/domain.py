"""The points open to one call on one target. This is all that a search sees of a space."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.space.keys import is_number
from autotune.space.values import Point, distinct, text_of


@dataclass(frozen=True)
class RuleShares:
    """The share of all points that each rule removes, of those that earlier rules left."""

    size: int
    removed: dict[str, float]
    exact: bool = True

    @property
    def removed_share(self) -> float:
        return sum(self.removed.values())


class Domain(ABC):
    regime: str | None = None

    @property
    @abstractmethod
    def axes(self) -> Mapping[str, Sequence[Any]]:
        """Each axis's values, in order."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of points, before any rule."""

    @property
    @abstractmethod
    def start(self) -> Point: ...

    @property
    def proposed(self) -> Sequence[Point]:
        """The starts that the space's author worked out for this very call."""
        return []

    @property
    def starts(self) -> Sequence[Point]:
        """The start, and then other points that are known to be good for calls like this."""
        return [self.start]

    @property
    def rounds(self) -> Mapping[str, tuple[str, ...]]:
        return {}

    @cached_property
    def positions(self) -> dict[str, dict[str, int]]:
        """For each axis, where each value stands on it, by the value's text."""
        return {
            axis: {text_of(value): index for index, value in enumerate(values)}
            for axis, values in self.axes.items()
        }

    def choices(self) -> dict[str, int]:
        return {axis: len(values) for axis, values in self.axes.items()}

    @abstractmethod
    def sample(self, count: int, seed: int) -> Iterable[Point]:
        """Up to `count` points from anywhere, allowed or not."""

    @abstractmethod
    def points(self) -> Iterator[Point]:
        """Every point, allowed or not."""

    @abstractmethod
    def around(self, centre: Point, axes: Sequence[str] | None = None) -> Iterator[Point]:
        """Points that differ from `centre` in `axes` only, nearest first, allowed or not."""

    @abstractmethod
    def rejection(self, point: Point) -> str | None:
        """The reason why a point may not run, if there is one."""

    def broken_preferences(self, point: Point) -> int:
        """How many rules of thumb a point breaks. They order the search and drop nothing."""
        return 0

    @abstractmethod
    def find(self, data: Mapping[str, Any]) -> Point | None:
        """The allowed point that a stored config stands for."""

    @abstractmethod
    def rule_shares(self) -> RuleShares: ...

    @abstractmethod
    def outline(self) -> dict[str, Any]:
        """What to store so that a later run can tell whether the space was edited."""

    @abstractmethod
    def was_in(self, outline: Mapping[str, Any], point: Point) -> bool:
        """Whether `point` is known to have been in an earlier version of the space."""

    def find_all(self, configs: Iterable[Mapping[str, Any]]) -> list[Point]:
        """The distinct allowed points that stored configs stand for, in their order."""
        points = map(self.find, configs)
        return list(dict.fromkeys(point for point in points if point is not None))

    def allowed(self, points: Iterable[Point]) -> Iterator[Point]:
        return (point for point in points if self.rejection(point) is None)


def axes_of(points: Collection[Point]) -> dict[str, list[Any]]:
    """The values that points have. A point that lacks an axis counts as having None."""
    names = dict.fromkeys(axis for point in points for axis in point)
    axes = {axis: distinct(point.get(axis) for point in points) for axis in names}
    return {a: sorted(v, key=None if all(map(is_number, v)) else str) for a, v in axes.items()}


def sample_of(points: Collection[Point], count: int, seed: int) -> list[Point]:
    return random.Random(seed).sample(list(points), min(count, len(points)))
