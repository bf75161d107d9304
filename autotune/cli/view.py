"""A `View` is a result as a person reads it, whatever it is then written on.

Each kind of result has one function that gives its views. `print_view` renders a view as text,
`markdown` as Markdown, and page.html as part of the report. Each renderer escapes all text, so a
view may hold a user's names as they are.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from autotune.jobs.results import terms_for
from autotune.space.values import show
from autotune.targets import INTERPRETER
from autotune.terminal import duration, print_json, print_table, printable, say

COMPILED_ONLY = "COMPILED ONLY, nothing ran"
REPLAY = "REPLAY of recorded timings; nothing ran on a GPU"

T = TypeVar("T")
Row = Mapping[str, object]
"""A cell for each column's name. A name that starts with `>` aligns its column to the right.

A cell is shown as its `str`, and None as a dash. A page also draws a `Gain` as a bar, a `Time` with
its spread, and a `Marked` with its style and link.
"""


class Time(msgspec.Struct, frozen=True):
    """A median time, with the interquartile range of its samples as a share of it."""

    us: float
    spread: float | None

    def __str__(self) -> str:
        return f"{duration(self.us)} ({self.spread or 0:.1%})"


class Marked(msgspec.Struct, frozen=True):
    """Text with additions that only a page can show."""

    text: str
    style: str = ""
    """A class in page.css, such as `code`, or a verdict for its colour."""
    search: str | None = None
    """The id of a problem. The text links to its search, if that is on the page."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class View:
    """At most one table, and the text around it. Parts that are empty are left out."""

    title: str = ""
    where: str = ""
    """Where the result was measured, as `provenance` says it."""
    intro: Sequence[str | Marked] = ()
    """Lines above the table."""
    rows: Sequence[Row] = ()
    summary: str = ""
    notes: Sequence[str] = ()
    """Lines below the table."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self.rows)))

    def columns_holding(self, kind: type) -> set[str]:
        return {name for row in self.rows for name, cell in row.items() if isinstance(cell, kind)}


def display(json: bool, data: object, views: View | Iterable[View], if_empty: str = "") -> None:
    """Print a command's result: `data` if JSON was asked for, and otherwise the views.

    Pass iterators, and only the form that is printed is computed, one item at a time.
    """
    if json:
        print_json(data)
        return
    has_printed = False
    for view in [views] if isinstance(views, View) else views:
        if any(vars(view).values()):
            if has_printed:
                say()
            print_view(view)
            has_printed = True
    if if_empty and not has_printed:
        say(if_empty)


def print_view(view: View) -> None:
    for line in filter(None, [_joined(view.title, view.where), *view.intro]):
        say(str(line))
    if columns := view.columns:
        timed = view.columns_holding(Time)
        headings = [f"{column} (spread)" if column in timed else column for column in columns]
        print_table(headings, ([*map(row.get, columns)] for row in view.rows))
    for line in filter(None, [view.summary, *view.notes]):
        say(line)


def markdown(view: View) -> str:
    def table_line(cells: Iterable[object]) -> str:
        texts = ("-" if cell is None else _escaped(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    columns = view.columns
    table = [
        table_line(column.lstrip(">") for column in columns),
        f"| {' | '.join('---:' if column.startswith('>') else '---' for column in columns)} |",
        *(table_line(map(row.get, columns)) for row in view.rows),
    ]
    paragraphs = [
        "## " + _joined(_escaped(view.title), _escaped(view.summary)),
        *map(_escaped, [view.where, *view.intro]),
        "\n".join(table) if columns else "",
        "\n".join(f"- {_escaped(note)}" for note in view.notes),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _escaped(text: object) -> str:
    """Escape Markdown's markup, and what GitHub would turn into a link, a mention or a formula."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@!:]|(?<=www)\.", r"\\\g<0>", printable(str(text)))


def _joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def provenance(*results: Any) -> str:
    """Say where results were measured, with a label in capitals if that was not on a GPU."""
    return "; ".join(dict.fromkeys(map(_origin, results)))


def _origin(result: Any) -> str:
    """Every kind of result names its `device`. Each has only some of the other attributes."""
    triton = f"Triton {result.triton}" if hasattr(result, "triton") else ""
    if source_of(result) == "interpreted":
        by_triton = triton and f" by {triton}"
        return f"INTERPRETED{by_triton} on the CPU; the times say nothing of a GPU"
    gpu: str = result.device
    if hasattr(result, "arch"):
        chip = f"{result.arch}, {result.cu_count} {terms_for(result.arch).units}"
        gpu = f"{gpu} ({chip})" if gpu else chip
    if hasattr(result, "software"):
        gpu = f"{result.software} on {gpu}"
    if switches := getattr(result, "switches", None):
        triton += f" with {show(switches)}"
    text = f"{gpu}, {triton}" if triton else gpu
    return text if source_of(result) == "device" else f"{text}: {COMPILED_ONLY}"


def source_of(result: Any) -> str:
    """Return what JSON gives as a result's `source`: device, interpreted or compile-only."""
    by_device = "interpreted" if result.device == INTERPRETER.name else "device"
    return getattr(result, "source", by_device)


def json_fields(result: object, but: Container[str]) -> dict[str, Any]:
    """Return a result's fields as plain data, without those that `but` names."""
    return {name: value for name, value in msgspec.to_builtins(result).items() if name not in but}


def grouped(results: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """Split results into groups with equal keys, keeping their order."""
    groups: dict[object, list[T]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return list(groups.values())
