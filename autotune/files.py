"""Reading text however it was saved, and writing it so that a kill loses nothing."""

import codecs
import csv
import gzip
import io
import os
import re
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

from autotune.errors import InputError

MAX_BYTES = 256 * 2**20

_CODE_FENCE = re.compile(r"(?m)^```\w* *$")
_TOTALS = ("total", "totals", "grand total", "sum")

Row = tuple[int, list[str]]
"""A table row's line number and cells."""


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file's text: gzipped or plain, in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    text = _decode(data)
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_rows(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str
) -> tuple[list[str], list[Row]]:
    """A delimited file's header and rows, without titles, comments, totals or blanks.

    The header is the last line above the first number that satisfies `is_header`, and its
    commonest delimiter is the file's.
    """
    lines = read_text(path).split("\n")
    found = None
    try:
        for number, line in enumerate(lines[:50], 1):
            if line.lstrip().startswith("#"):
                continue
            delimiter = max(",;\t|", key=line.count)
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
        if not first or first.startswith("# ") or first.lower() in _TOTALS or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: more cells than the header has columns")
        kept.append((line, [cells[index] if index < len(cells) else "" for index in named]))
    return names, kept


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, gzipped if its name ends in `.gz`."""
    data = gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
