"""Shapes, typed as `16x8192x4096` or `M=16,N=8192`, or listed in a table."""

import re
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError, warn
from autotune.files import parse_size, read_rows
from autotune.space.values import show

_NAME_COLUMNS = ("name", "label")


@dataclass(frozen=True)
class Shape:
    sizes: dict[str, int]
    name: str = ""

    def __str__(self) -> str:
        return show(self.sizes)


def parse_shape(text: str) -> Shape:
    where = f"shape {text!r}"
    if "=" in text:
        pairs = [part.partition("=") for part in re.split(r"[,;\s]+", _tight(text).strip(",; "))]
        if all(name.isidentifier() and size for name, _, size in pairs):
            return Shape({name: parse_size(size, where) for name, _, size in pairs})
    elif len(sizes := re.split("[xX*\N{MULTIPLICATION SIGN}]", text)) == 3:
        return Shape(
            {name: parse_size(size, where) for name, size in zip("MNK", sizes, strict=True)}
        )
    raise InputError(f"{where} is neither MxNxK nor NAME=SIZE,NAME=SIZE")


def read_shapes(path: Path) -> list[Shape]:
    """A table with one column for each size, and perhaps a `name`."""
    header, rows = read_rows(path, _is_header, "the names of the sizes, such as M,N,K")
    if not rows:
        raise InputError(f"{path} lists no shapes")
    columns = dict(zip(header, zip(*(cells for _, cells in rows), strict=True), strict=True))
    names = [column for column in header if column.lower() in _NAME_COLUMNS]
    numeric = [c for c in header if c not in names and any(x[:1].isdigit() for x in columns[c])]
    shapes = []
    for line, cells in rows:
        row = dict(zip(header, cells, strict=True))
        sizes = {c: parse_size(row[c], f"{path}, line {line}, column {c}") for c in numeric}
        shapes.append(Shape(sizes, " ".join(" ".join(row[column] for column in names).split())))
    for column in header:
        if column not in names + numeric and any(columns[column]):
            warn(f"{path}: column {column} holds no sizes, so it is ignored")
    return shapes


def _is_header(cells: list[str]) -> bool:
    return all(cell.isidentifier() for cell in cells)


def _tight(text: str) -> str:
    return re.sub(r"\s*=\s*", "=", text)
