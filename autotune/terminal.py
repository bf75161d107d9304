"""Tables and JSON on stdout, progress on stderr. A reader that leaves never stops the work."""

import errno
import itertools
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import msgspec

_GAP = "   "
_NARROWEST = 8
_READER_LEFT = (errno.EPIPE, errno.EIO)
"""A pipe was closed, as by `head`, or the terminal hung up."""


def say(text: str = "") -> None:
    print_text(printable(text) + "\n")


def print_text(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if error.errno not in _READER_LEFT:
            raise OSError(error.errno, error.strerror, "stdout") from None


def progress(text: str) -> None:
    try:
        if sys.stderr:
            print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Or what is still in its buffer would fail again at exit, and change the status."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def print_json(data: Any) -> None:
    print_text(_as_json(data) + "\n")


def print_json_list(items: Iterable[Any]) -> None:
    """As `print_json` prints a list, but with one item in memory at a time."""
    is_empty = True
    for item in items:
        print_text(("[" if is_empty else ",") + _as_json([item])[1:-2])
        is_empty = False
    print_text("[]\n" if is_empty else "\n]\n")


def _as_json(data: Any) -> str:
    return json.dumps(msgspec.to_builtins(data, enc_hook=str), indent=2)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with `>` is aligned to the right.

    Laid out here, since rich takes about a millisecond for each row.
    """
    header = [printable(column.lstrip(">")) for column in columns]
    body = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, cells)) for cells in zip(header, *body, strict=True)]
    gaps = len(_GAP) * (len(columns) - 1)
    if sys.stdout and sys.stdout.isatty():
        widths = _narrowed(widths, shutil.get_terminal_size().columns - gaps)

    def lines_of(row: Sequence[str]) -> Iterator[str]:
        folded = (_folded(cell, width) for cell, width in zip(row, widths, strict=True))
        for cells in itertools.zip_longest(*folded, fillvalue=""):
            yield _GAP.join(map(_padded, cells, widths, columns)).rstrip()

    is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
    rule = ("─" if is_unicode else "-") * (sum(widths) + gaps)
    lines = [*lines_of(header), rule, *(line for row in body for line in lines_of(row))]
    print_text("\n".join(lines) + "\n")


def _narrowed(widths: Sequence[int], room: int) -> list[int]:
    """The widest columns give way until all fit."""
    limits = range(room, _NARROWEST, -1)
    most = next((n for n in limits if sum(min(w, n) for w in widths) <= room), _NARROWEST)
    return [min(width, most) for width in widths]


def _folded(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_on_hyphens=False)


def _padded(cell: str, width: int, column: str) -> str:
    padding = " " * (width - _width(cell))
    return padding + cell if column.startswith(">") else cell + padding


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Imported here, since few tables need wait for it.

    return cell_len(text)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def text_cell(text: str) -> str:
    """For a CSV file, which a terminal may print and a spreadsheet may run as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def duration(us: float | None) -> str | None:
    if us is None:
        return None
    return f"{us:.1f} us" if us < 10_000 else f"{us / 1000:.1f} ms"
