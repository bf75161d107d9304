"""Configs that won elsewhere, each with the call and the GPU that it won for."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autotune.errors import InputError, unknown
from autotune.space.keys import distance, is_number
from autotune.space.values import Data, Point


class Starts:
    """In each row, the axes make up a config. The other names are arguments or a target's facts."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], axes: Collection[str]) -> None:
        given = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, Mapping) for row in given):
            raise InputError("starts must be a list of mappings of names to values")
        self._axes = axes
        self._rows = [
            (
                Point({name: value for name, value in row.items() if name in axes}).data,
                {name: _plain(value) for name, value in row.items() if name not in axes},
            )
            for row in given
        ]
        self._names = list(dict.fromkeys(name for _, won_for in self._rows for name in won_for))

    def require(self, names: Collection[str]) -> None:
        """Refuse a name that is no axis and none of `names`."""
        for name in self._names:
            if name not in names:
                raise InputError(f"starts: {unknown('name', name, [*names, *self._axes])}")

    def nearest_first(self, scope: Mapping[str, Any]) -> list[Data]:
        """Numbers may differ from the call's, and all else must be equal."""
        here = {name: _plain(scope[name]) for name in self._names if name in scope}

        def suits(won_for: Mapping[str, Any]) -> bool:
            exact = (name for name in won_for if name in here and not is_number(won_for[name]))
            return all(won_for[name] == here[name] for name in exact)

        suitable = [row for row in self._rows if suits(row[1])]
        return [config for config, _ in sorted(suitable, key=lambda row: distance(row[1], here))]


def _plain(value: Any) -> float | str:
    """A file can give a dtype only as text."""
    return value if is_number(value) else str(value)
