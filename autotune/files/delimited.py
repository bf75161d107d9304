"""Delimited text as spreadsheets and terminals leave it, and the values in its cells."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files.text import read_text

_NO_ROW = re.compile(r"(?is)|# .*|(grand )?totals?|sum|:?[-=\u2500]{2,}:?")
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0", "")

Row = tuple[int, list[str]]
"""A table row's line number and cells."""


def read_rows(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str
) -> tuple[list[str], list[Row]]:
    return split_rows(path, read_text(path), is_header, wanted)


def split_rows(
    path: Path, text: str, is_header: Callable[[list[str]], bool], wanted: str
) -> tuple[list[str], list[Row]]:
    """A delimited file's header and rows, without titles, comments, totals or blanks.

    The header is the last line above the first number that satisfies `is_header`, and its
    commonest delimiter is the file's.
    """
    lines = text.split("\n")
    found = None
    try:
        for number, line in enumerate(lines[:50], 1):
            if line.lstrip().startswith("#"):
                continue
            delimiter = max(",;\t|", key=line.count)
            if delimiter not in line and " " in line.strip():  # Columns copied from a terminal.
                delimiter = " "
            cells = _split([line], delimiter)[0][1]
            if any(cells) and is_header([cell for cell in cells if cell]):
                found = cells, delimiter, number
            elif found and any(cell[:1].isdigit() for cell in cells):
                break
        if found is None:
            raise InputError(f"{path}: found no header row with {wanted}")
        header, delimiter, number = found
        return _aligned(path, header, _split(lines[number:], delimiter, number))
    except csv.Error as error:
        raise InputError(f"{path}: {error}") from None


def _split(lines: list[str], delimiter: str, lines_before: int = 0) -> list[Row]:
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    return [(lines_before + reader.line_num, [cell.strip() for cell in row]) for row in reader]


def _aligned(path: Path, header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    named = [index for index, name in enumerate(header) if name]
    names = [header[index] for index in named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}: the header has two columns called {repeated[0]!r}")
    kept = []
    for line, cells in rows:
        first = next(filter(None, cells), "")
        if _NO_ROW.fullmatch(first) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: more cells than the header has columns")
        kept.append((line, [cells[index] if index < len(cells) else "" for index in named]))
    return names, kept


def parse_size(text: str, where: str) -> int:
    """A positive whole number, also as a spreadsheet writes it: `4,096` or `4096.0`."""
    text = text.strip()
    if not text:
        raise InputError(f"{where}: it has no value")
    # A spreadsheet rounds what it shows as 1.64E+04.
    if re.fullmatch(r"[1-9]\d{0,2}\.000|[\d.,]+[eE]\+?\d+", text):
        raise InputError(f"{where}: {text!r} is ambiguous; write the size as plain digits")
    grouped = re.fullmatch(r"([1-9]\d{0,2}([,.' _\u202f])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?", text)
    plain = re.fullmatch(r"(\d{1,18})(?:[.,]0+)?", text)
    if (match := grouped or plain) and (size := int(re.sub(r"\D", "", match[1]))):
        return size
    raise InputError(f"{where}: {text!r} is not a positive whole number")


def parse_value(cell: str) -> Any:
    """A number, a boolean, None or text. What is in single quotes is text."""
    if len(cell) > 1 and cell[0] == cell[-1] == "'":
        return cell[1:-1]
    with suppress(ValueError):
        if math.isfinite(number := float(cell)):
            return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": None}.get(cell.lower(), cell)


def parse_switch(text: str, where: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise InputError(f"{where}: {text!r} is neither True nor False")
    return text.lower() in _YES


def number_in(cell: str) -> float | None:
    """A cell of a tool's output, where `nan` is a number and other words are not."""
    try:
        return float(cell)
    except ValueError:
        return None


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)  # So that both are quoted in a cell.
    return line.getvalue().removesuffix("\r\n") + "\n"
