"""The sequence that `Space.configs` returns. It holds a huge space as one number per config."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import triton
from numpy.typing import NDArray

from autotune.space.domain import MAX_LISTED, ProductDomain, list_points, to_config
from autotune.targets import Target

MAX_PRODUCT = 50_000_000


def all_configs(domains: Sequence[ProductDomain], target: Target) -> Sequence[triton.Config]:
    """Join the domains' configs without repeats. The result is a list unless it is too long."""
    if sum(domain.size for domain in domains) > MAX_PRODUCT:
        points = dict.fromkeys(point for domain in domains for point in list_points(domain))
        # With no point, asking for the start names the rule to blame.
        return [to_config(point, target) for point in points or [domains[0].start]]
    configs = _LazyConfigs(domains, target)
    return list(configs) if len(configs) <= MAX_LISTED else configs


class _LazyConfigs(Sequence[triton.Config]):
    """Makes each config when it is asked for."""

    def __init__(self, domains: Sequence[ProductDomain], target: Target) -> None:
        self._domains, self._target, self._numbers = domains, target, []
        for place, domain in enumerate(domains):
            mask = _held_by(domain, domain)
            for earlier in domains[:place]:
                if earlier.axes.keys() == domain.axes.keys():
                    mask &= ~_held_by(earlier, domain)
            self._numbers.append(np.flatnonzero(mask))
        self._firsts = [0, *itertools.accumulate(map(len, self._numbers))]

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, index: int) -> triton.Config: ...
    @overload
    def __getitem__(self, index: slice) -> list[triton.Config]: ...
    def __getitem__(self, index: int | slice) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[i] for i in position]
        part = bisect.bisect_right(self._firsts, position) - 1
        domain, number = self._domains[part], self._numbers[part][position - self._firsts[part]]
        place = np.unravel_index(number, [*domain.choices().values()])
        return to_config(domain.values_at(place), self._target)


def _held_by(domain: ProductDomain, grid: ProductDomain) -> NDArray[np.bool_]:
    """Say which points of `grid`'s product, which has the same axes, `domain` has and allows.

    Each rule is evaluated once for each combination that it reads and that earlier rules left.
    """
    mask = np.zeros([*grid.choices().values()], bool)
    shared = (
        [text in domain.positions[axis] for text in grid.positions[axis]] for axis in grid.axes
    )
    mask[np.ix_(*shared)] = True
    for rule in domain.constraints:
        unread = tuple(at for at, axis in enumerate(grid.axes) if axis not in rule.reads)
        holds = np.array(mask.any(unread, keepdims=True))
        for place in np.argwhere(holds).tolist():
            holds[tuple(place)] = rule.holds({**domain.scope, **grid.values_at(place)})
        mask &= holds
    return mask
