"""Tables and JSON on stdout, progress on stderr. Text from users is never read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

_UNWRAPPED = 10_000


def say(text: str = "") -> None:
    print(printable(text))


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(data: Any) -> None:
    print(json.dumps(msgspec.to_builtins(data, enc_hook=str), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with `>` is aligned to the right."""
    # Imported here, since `--json` and errors need not wait for it.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        justify: Any = "right" if column.startswith(">") else "left"
        table.add_column(Text(printable(column.lstrip(">"))), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(us: float | None) -> str | None:
    if us is None:
        return None
    return f"{us:.1f} us" if us < 10_000 else f"{us / 1000:.1f} ms"
