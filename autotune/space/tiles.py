"""Counting votes by tile, since configs that differ only in compiler knobs tend to err alike."""

from collections.abc import Collection

from autotune.space.values import Data, canonical
from autotune.targets import KNOBS

QUORUM = 3
"""It takes this many configs that agree to outvote another."""


def tile_of(config: Data) -> Data:
    """The part of a config that the kernel's own code can see."""
    return {axis: value for axis, value in config.items() if axis not in {*KNOBS, "pre_hook"}}


def tiles_in(configs: Collection[Data]) -> set[str]:
    return {canonical(tile_of(config)) for config in configs}


def outvotes(voters: Collection[Data], others: Collection[Data]) -> bool:
    """More distinct tiles win. Among configs of the same tiles, more configs win."""
    ours, theirs = tiles_in(voters), tiles_in(others)
    is_ahead = len(voters) > len(others) if ours == theirs else len(ours) > len(theirs)
    return is_ahead and len(voters) >= QUORUM
