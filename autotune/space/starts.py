"""Where a search begins: at configs that won elsewhere, or that the space's author proposes."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.errors import InputError, unknown
from autotune.files.delimited import parse_value
from autotune.files.tables import read_table
from autotune.files.text import read_text
from autotune.space.keys import distance, is_number
from autotune.space.rules import required_parameters
from autotune.space.values import Data, Point

MAX_BYTES = 2**20
MAX_CELLS = 1_000_000

Propose = Callable[..., Iterable[Mapping[str, Any]]]


class Starts:
    """In each row, the axes make up a config. The other names are arguments or a target's facts."""

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        axes: Collection[str],
        propose: Propose | None = None,
    ) -> None:
        given = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, Mapping) for row in given):
            raise InputError("starts must be a list of mappings of names to values")
        if not (propose is None or callable(propose)):
            raise InputError(f"propose must be a function, not {propose!r}")
        self._axes, self._propose = axes, propose
        self._reads = required_parameters(propose) if propose else ()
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
        for name in (*self._names, *self._reads):
            if name not in names:
                raise InputError(f"starts: {unknown('name', name, [*names, *self._axes])}")

    def proposed(self, scope: Mapping[str, Any]) -> Iterator[Data]:
        """Nothing where an argument that the function reads is not known."""
        if self._propose is None or not scope.keys() >= {*self._reads}:
            return
        for config in self._propose(**{name: scope[name] for name in self._reads}):
            for name in config.keys() - {*self._axes}:
                raise InputError(f"propose: {unknown('axis', name, self._axes)}")
            yield Point(config).data

    def nearest_first(self, scope: Mapping[str, Any]) -> list[Data]:
        """Numbers may differ from the call's, and all else must be equal."""
        here = {name: _plain(scope[name]) for name in self._names if name in scope}

        def suits(won_for: Mapping[str, Any]) -> bool:
            exact = (name for name in won_for if name in here and not is_number(won_for[name]))
            return all(won_for[name] == here[name] for name in exact)

        suitable = [row for row in self._rows if suits(row[1])]
        return [config for config, _ in sorted(suitable, key=lambda row: distance(row[1], here))]


def read_starts(path: Path, axes: set[str]) -> list[dict[str, Any]]:
    def is_header(cells: list[str]) -> bool:
        return not axes.isdisjoint(cells)

    wanted = f"an axis of the space ({', '.join(sorted(axes))})"
    table = read_table(path, read_text(path, MAX_BYTES), is_header, wanted, MAX_CELLS)
    rows = {line: dict(zip(table.names, cells, strict=True)) for line, cells in table}
    if not rows:
        raise InputError(f"{path} holds no configs")
    numeric = {name for row in rows.values() for name in row if row[name][:1].isdigit()}
    for line, row in rows.items():
        for name in filter(numeric.__contains__, row):
            if _is_unclear_number(row[name]):
                raise InputError(f"{path}, line {line}: {name} is {row[name]!r}, no plain number")
    return [{n: parse_value(cell) for n, cell in row.items() if cell} for row in rows.values()]


def _is_unclear_number(cell: str) -> bool:
    """A spreadsheet may write 2880 as 2.880."""
    is_bare_text = cell != "" and parse_value(cell) == cell
    return is_bare_text or re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell) is not None


def _plain(value: Any) -> float | str:
    """A file can give a dtype only as text."""
    return value if is_number(value) else str(value)
