"""Reading text however it was saved, and writing it so that a kill loses nothing."""

import codecs
import csv
import errno
import gzip
import io
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from autotune.errors import InputError

MAX_BYTES = 256 * 2**20

_CODE_FENCE = re.compile(r"(?m)^```\w* *$")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NO_ROW = re.compile(r"(?is)|# .*|(grand )?totals?|sum|:?[-=\u2500]{2,}:?")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0", "")

Row = tuple[int, list[str]]
"""A table row's line number and cells."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A stream of a file that may be too large to hold: gzipped or plain, in UTF-8 or UTF-16."""
    with _open_bytes(path) as file:
        encoding = "utf-16" if file.peek(2).startswith(_UTF16_MARKS) else "utf-8-sig"
        yield io.TextIOWrapper(file, encoding, errors="replace")


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file's text: gzipped or plain, in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    with _open_bytes(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    text = decode_text(data)
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    return text


def decode_text(data: bytes) -> str:
    text = (
        _decode(data).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")
    )
    text = uncoloured(text)
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text


def uncoloured(text: str) -> str:
    """Without the codes that text keeps when it is saved from a terminal."""
    return _COLOUR.sub("", text) if "\x1b" in text else text


def _decode(data: bytes) -> str:
    if data.startswith(_UTF16_MARKS):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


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


def require_writable(path: Path) -> None:
    """Fail before the work whose result would have nowhere to go."""
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write a file at {path}")


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, gzipped if its name ends in `.gz`."""
    data = gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode()
    real = path.resolve()  # A link stays a link.
    draft = real.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if real.is_file():
            shutil.copymode(real, draft)
        elif real.exists():
            raise OSError(errno.EINVAL, "it is not a regular file")
        draft.replace(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
