"""Finding what constraints allow, where that is too rare to be met nearby or by chance."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.errors import InputError
from autotune.space.rules import Rule

STEPS = 100_000
MOST_STEPS = 2_000_000
"""For a search that may well end, since no rule reads more than half as many combinations."""


class GaveUp(Exception):
    """The steps ran out, so more may be allowed than was found."""


class Solver:
    """Gives values to the axes that rules read, one by one, and turns back once a rule fails."""

    def __init__(
        self, axes: Mapping[str, Sequence[Any]], rules: Sequence[Rule], scope: Mapping[str, Any]
    ) -> None:
        self._axes = axes
        self._scope = {name: value for name, value in scope.items() if name not in axes}
        self._readers = {axis: [rule for rule in rules if axis in rule.reads] for axis in axes}
        self._rules = rules
        self._order: list[str] = []
        self._shared: list[list[int]] = []
        """For each depth, the earlier ones whose values still matter to some rule."""
        self._dead_ends: set[tuple[int, ...]] = set()
        widest = max(map(self._open_combinations, rules), default=1)
        self._steps = MOST_STEPS if widest <= MOST_STEPS / 2 else STEPS
        while unfinished := [*filter(self._open_axes, rules)]:
            read = {name for rule in unfinished for name in rule.reads}
            self._shared.append([at for at, axis in enumerate(self._order) if axis in read])
            self._order.append(self._open_axes(min(unfinished, key=self._open_combinations))[0])

    def _open_axes(self, rule: Rule) -> list[str]:
        return [name for name in rule.reads if name in self._axes and name not in self._order]

    def _open_combinations(self, rule: Rule) -> int:
        return math.prod(len(self._axes[axis]) for axis in self._open_axes(rule))

    def solutions(self) -> Iterator[dict[str, Any]]:
        """In the order of the axes' values. A rule that raises is left for the caller to meet."""
        if self._may_hold(self._rules):
            yield from self._extend(())

    def _extend(self, places: tuple[int, ...]) -> Iterator[dict[str, Any]]:
        if (depth := len(places)) == len(self._order):
            yield {axis: self._scope[axis] for axis in self._order}
            return
        if (state := (depth, *(places[at] for at in self._shared[depth]))) in self._dead_ends:
            return
        axis, is_dead = self._order[depth], True
        for place, value in enumerate(self._axes[axis]):
            self._scope[axis], self._steps = value, self._steps - 1
            if self._steps < 0:
                raise GaveUp
            if self._may_hold(self._readers[axis]):
                for solution in self._extend((*places, place)):
                    is_dead = False
                    yield solution
        del self._scope[axis]
        if is_dead:
            self._dead_ends.add(state)

    def _may_hold(self, rules: Sequence[Rule]) -> bool:
        for rule in rules:
            try:
                if rule.decide(self._scope) is False:
                    return False
            except InputError:  # An earlier rule may guard it, as against a division by 0.
                continue
        return True
