"""Rounds: the groups of axes that a search opens together."""

import re
from collections.abc import Collection, Iterable, Mapping

from autotune.errors import InputError

Rounds = Mapping[str, Iterable[str]] | Iterable[Iterable[str]]

# In order of impact. Depth is in two rounds: it trades against the tile, and against the stages.
_MECHANISMS = {
    "tile": r"block|tile|^b[a-z]$|num_warps",
    "split": r"split",
    "pipeline": r"stages|(block|tile)(_size)?_?k$|^bk$|num_warps",
    "matrix": r"^(matrix_instr_nonkdim|kpack|waves_per_eu|maxnreg)$",
    "order": r"group|swizzle|xcd|cache|evict|num_ctas",
}


def named_rounds(rounds: Rounds) -> dict[str, tuple[str, ...]]:
    """Rounds as the user gave them: a mapping of names to axes, or a list of groups."""
    if isinstance(rounds, str) or not isinstance(rounds, Iterable):
        raise InputError(f"rounds must be lists of axes, not {rounds!r}")
    if isinstance(rounds, Mapping):
        return {str(name): _group(axes) for name, axes in rounds.items()}
    return {"+".join(axes): axes for axes in map(_group, rounds)}


def _group(axes: Iterable[str]) -> tuple[str, ...]:
    group = tuple(axes) if isinstance(axes, list | tuple) else (axes,)
    return tuple(dict.fromkeys(map(str, group)))


def complete_rounds(
    given: Mapping[str, tuple[str, ...]], axes: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """The given rounds over `axes`, then the axes that they leave out, grouped by mechanism."""
    rounds = {name: tuple(axis for axis in group if axis in axes) for name, group in given.items()}
    for mechanisms in (_MECHANISMS, {"other": ""}):
        left = [axis for axis in axes if not any(axis in group for group in rounds.values())]
        for name, pattern in mechanisms.items():
            matching = tuple(axis for axis in left if re.search(pattern, axis, re.IGNORECASE))
            rounds[name] = rounds.get(name, ()) + matching
    return {name: group for name, group in rounds.items() if group}
