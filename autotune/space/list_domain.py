"""A list of configs as one call sees it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from autotune.errors import InputError
from autotune.fingerprint import digest
from autotune.space.domain import Domain, RuleShares, axes_of, sample_of
from autotune.space.values import Point, canonical


class ListDomain(Domain):
    """A fixed list of points, which a search never leaves."""

    def __init__(
        self,
        listed: Iterable[Point],
        reasons: Mapping[Point, str | None],
        rules: str,
        regime: str | None = None,
    ) -> None:
        """`reasons` holds each point's rejection for this call; `rules` names what decided it."""
        self.regime = regime
        self._reasons = reasons
        self._outline = {"list": sorted(digest(point.text) for point in listed), "rules": [rules]}
        self._by_text = {point.text: point for point in self.allowed(reasons)}

    @property
    def size(self) -> int:
        return len(self._reasons)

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
        return RuleShares(
            self.size, {reason: count / self.size for reason, count in counts.items()}
        )

    def outline(self) -> dict[str, Any]:
        return self._outline

    def was_in(self, outline: Mapping[str, Any], point: Point) -> bool:
        same_rules = outline.get("rules") == self._outline["rules"]
        return same_rules and digest(point.text) in outline.get("list", ())
