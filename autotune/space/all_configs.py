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

Mask = NDArray[np.bool_]
"""Says which points of a domain are allowed. It has a dimension for each axis."""


def all_configs(domains: Sequence[ProductDomain], target: Target) -> Sequence[triton.Config]:
    """Join the domains' configs without repeats. The result is a list unless it is too long."""
    if sum(domain.size for domain in domains) > MAX_PRODUCT:
        points = dict.fromkeys(point for domain in domains for point in list_points(domain))
        # With no point, asking for the start names the rule to blame.
        return [to_config(point, target) for point in points or [domains[0].start]]
    masks = [_allowed(domain) for domain in domains]
    for later, domain in enumerate(domains):
        for earlier in range(later):
            _remove_shared(domain, masks[later], domains[earlier], masks[earlier])
    configs = _LazyConfigs(domains, masks, target)
    return list(configs) if len(configs) <= MAX_LISTED else configs


class _LazyConfigs(Sequence[triton.Config]):
    """Makes each config when it is asked for."""

    def __init__(self, domains: Sequence[ProductDomain], masks: list[Mask], target: Target) -> None:
        self._domains, self._target = domains, target
        self._numbers = [np.flatnonzero(mask) for mask in masks]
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
        number, config = int(self._numbers[part][position - self._firsts[part]]), {}
        for axis, values in reversed([*self._domains[part].axes.items()]):
            number, at = divmod(number, len(values))
            config[axis] = values[at]
        return to_config(dict(reversed(config.items())), self._target)


def _allowed(domain: ProductDomain) -> Mask:
    """Evaluate each rule once for each combination that it reads and that earlier rules left."""
    mask = np.ones([*map(len, domain.axes.values())], bool)
    for rule in domain.constraints:
        unread = tuple(at for at, axis in enumerate(domain.axes) if axis not in rule.reads)
        holds = np.array(mask.any(unread, keepdims=True))
        for place in np.argwhere(holds).tolist():
            pairs = zip(domain.axes.items(), place, strict=True)
            config = {axis: values[at] for (axis, values), at in pairs}
            holds[tuple(place)] = rule.holds({**domain.scope, **config})
        mask &= holds
    return mask


def _remove_shared(domain: ProductDomain, mask: Mask, other: ProductDomain, taken: Mask) -> None:
    """Clear from `mask` the points that the `other` domain has already `taken`."""
    if domain.axes.keys() != other.axes.keys():
        return
    shared = {
        axis: [text for text in positions if text in other.positions[axis]]
        for axis, positions in domain.positions.items()
    }
    here, there = (
        np.ix_(*([side.positions[axis][text] for text in shared[axis]] for axis in domain.axes))
        for side in (domain, other)
    )
    mask[here] &= ~taken.transpose([[*other.axes].index(axis) for axis in domain.axes])[there]
