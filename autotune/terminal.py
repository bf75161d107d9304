"""All that is written to a terminal: text, tables and JSON on stdout, and progress on stderr.

Control characters in text are escaped, since names come from users' files. If the reader of either
stream goes away, the work goes on and its results are still stored.
"""

import errno
import itertools
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import msgspec

_COLUMN_GAP = "   "
_NARROWEST_COLUMN = 8
_READER_LEFT = (errno.EPIPE, errno.EIO)
"""A pipe was closed, as by `head`, or the terminal hung up."""


def say(line: str = "") -> None:
    print_text(printable(line) + "\n")


def print_text(text: str) -> None:
    """Write text to stdout as it is, with nothing escaped and no newline added."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if error.errno not in _READER_LEFT:
            raise OSError(error.errno, error.strerror, "stdout") from None


def progress(line: str) -> None:
    try:
        if sys.stderr:
            print(printable(line), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Redirect a broken stream to /dev/null, or its buffer would fail again at exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def print_json(data: object) -> None:
    """Print indented JSON. An iterator is printed as a list, with one item in memory at a time."""
    if not isinstance(data, Iterator):
        print_text(_as_json(data) + "\n")
        return
    separator = "["
    for item in data:
        print_text(separator + _as_json([item]).removeprefix("[").removesuffix("\n]"))
        separator = ","
    print_text("[]\n" if separator == "[" else "\n]\n")


def _as_json(data: object) -> str:
    return json.dumps(msgspec.to_builtins(data, enc_hook=str), indent=2)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table that fits the terminal. A column whose name starts with `>` is right-aligned.

    It is laid out here, since rich takes about a millisecond for each row.
    """
    header = [printable(column.lstrip(">")) for column in columns]
    body = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(header, *body, strict=True)]
    gaps = len(_COLUMN_GAP) * (len(columns) - 1)
    if sys.stdout and sys.stdout.isatty():
        widths = _narrowed(widths, shutil.get_terminal_size().columns - gaps)

    def lines_of(row: Sequence[str]) -> Iterator[str]:
        for cells in itertools.zip_longest(*map(_folded, row, widths), fillvalue=""):
            yield _COLUMN_GAP.join(map(_padded, cells, widths, columns)).rstrip()

    is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
    rule = ("─" if is_unicode else "-") * (sum(widths) + gaps)
    lines = [*lines_of(header), rule, *(line for row in body for line in lines_of(row))]
    print_text("\n".join(lines) + "\n")


def _narrowed(widths: Sequence[int], room: int) -> list[int]:
    """Narrow the widest columns until all fit in `room`."""
    limit = room
    while limit > _NARROWEST_COLUMN and sum(min(width, limit) for width in widths) > room:
        limit -= 1
    return [min(width, max(limit, _NARROWEST_COLUMN)) for width in widths]


def _folded(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_on_hyphens=False)


def _padded(cell: str, width: int, column: str) -> str:
    return cell.rjust(width) if column.startswith(">") else cell.ljust(width)


def printable(text: str) -> str:
    """Replace each control character with its escape sequence, as Python writes it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def csv_cell(text: str) -> str:
    """Escape a CSV cell, which a terminal may print and a spreadsheet may run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return printable(f"'{text}" if is_formula else text)


def duration(us: float | None) -> str | None:
    if us is None:
        return None
    return f"{us:.1f} us" if us < 10_000 else f"{us / 1000:.1f} ms"
