"""Landscape files: every config of a space, timed on a real GPU.

A landscape is a CSV file, gzipped or plain, with the columns `problem`, one for each axis, and
`us_1`, `us_2`... A row with no timing is a config that failed. A combination with no row is
outside the space. The optional columns `info_programs` and `info_cus` give each row's grid size
and the GPU's number of CUs.
"""

import csv
import io
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files.delimited import parse_value
from autotune.files.tables import read_table
from autotune.files.text import read_text
from autotune.files.writing import write_atomically
from autotune.space.values import Point, show
from autotune.terminal import printable, text_cell

Timings = dict[Point, tuple[float, ...]]

MAX_CELLS = 20_000_000

_PROGRAMS, _CUS = "info_programs", "info_cus"


@dataclass
class Recording:
    """One problem's rows."""

    timings: Timings = field(default_factory=dict)
    """In microseconds."""
    programs: dict[Point, int] = field(default_factory=dict)
    cus: int | None = None


Landscape = dict[str, Recording]


def read_landscape(path: Path) -> Landscape:
    rows = read_table(path, read_text(path), _is_header, "the columns problem and us_1", MAX_CELLS)
    header = rows.names
    timed = [index for index, name in enumerate(header) if _is_timing(name)]
    timed.sort(key=lambda index: int(re.sub(r"\D", "", header[index])))
    own = {n.lower(): i for i, n in enumerate(header) if n.lower() in ("problem", _PROGRAMS, _CUS)}
    axes = {name: i for i, name in enumerate(header) if i not in (*own.values(), *timed)}
    if not axes:
        raise InputError(f"{path} holds no axes")
    landscape: Landscape = {}
    for line, cells in rows:
        where, given = f"{path}, line {line}", {n: cells[i] for n, i in own.items() if cells[i]}
        if "problem" not in given:
            raise InputError(f"{where}: the row names no problem")
        for axis, i in axes.items():
            if cells[i][:1].isdigit() and isinstance(parse_value(cells[i]), str):
                raise InputError(f"{where}: {axis} is {cells[i]!r}, which is no number")
        point = Point({axis: parse_value(cells[i]) for axis, i in axes.items() if cells[i]})
        recording = landscape.setdefault(given["problem"], Recording())
        samples = tuple(_time(cells[i], where) for i in timed if cells[i])
        recording.timings[point] = recording.timings.get(point, ()) + samples
        if _PROGRAMS in given:
            recording.programs[point] = _count(_PROGRAMS, given[_PROGRAMS], where)
        if _CUS in given:
            recording.cus = _count(_CUS, given[_CUS], where)
    if not landscape:
        raise InputError(f"{path} holds no configs")
    return landscape


def write_landscape(path: Path, landscape: Landscape) -> None:
    rows = [(name, each, point) for name, each in landscape.items() for point in each.timings]
    axes = list(dict.fromkeys(axis for _, _, point in rows for axis in point))
    columns = max([1, *(len(each.timings[point]) for _, each, point in rows)])
    info = (
        [_PROGRAMS, _CUS] if any(each.programs or each.cus for each in landscape.values()) else []
    )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["problem", *map(text_cell, axes), *info, *(f"us_{n + 1}" for n in range(columns))]
    )
    for problem, recording, point in rows:
        values = [_cell(point.data[axis]) if axis in point else "" for axis in axes]
        grid = [recording.programs.get(point), recording.cus] if info else []
        times = [f"{sample:.6g}" for sample in recording.timings[point]]
        writer.writerow(
            [text_cell(problem), *values, *grid, *times, *[""] * (columns - len(times))]
        )
    write_atomically(path, text.getvalue())


def as_recorded(point: Point) -> Point:
    """A point as it reads back from a file, where layouts and dtypes are text."""
    return Point({axis: parse_value(_cell(value)) for axis, value in point.data.items()})


def sizes_of(problem: str) -> Mapping[str, Any]:
    """The sizes in a problem's name, such as `M=16 N=128`."""
    return {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", problem)}


def _is_timing(name: str) -> bool:
    return re.fullmatch(r"us[_ ]?\d+", name, re.IGNORECASE) is not None


def _is_header(cells: list[str]) -> bool:
    return "problem" in map(str.lower, cells) and any(map(_is_timing, cells))


def _cell(data: Any) -> str:
    if isinstance(data, str):
        # Quotes keep text from being read as a number here, or as a formula by a spreadsheet.
        return (
            data
            if re.fullmatch(r"[A-Za-z_.][\w.]*", data) and parse_value(data) == data
            else f"'{printable(data)}'"
        )
    return printable(show([data])[1:-1])


def _count(column: str, cell: str, where: str) -> int:
    if type(count := parse_value(cell)) is not int or count < 0:
        raise InputError(f"{where}: {column} is {cell!r}, which is no count")
    return count


def _time(cell: str, where: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{where}: {cell!r} is ambiguous; write times with a point and no commas")
    with suppress(ValueError):
        if 0 < (time := float(cell.replace(",", "."))) < math.inf:
            return time
    raise InputError(f"{where}: {cell!r} is not a time in microseconds")
