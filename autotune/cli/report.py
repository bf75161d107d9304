"""`autotune report`: what the store holds, as one HTML page with no script and nothing to fetch.

The page shows the same views as the commands that stored the results, and then each search in
detail. page.html renders both, and escapes all text.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated

import jinja2
import typer

from autotune import settings
from autotune.amd.race import Race
from autotune.cli import arguments
from autotune.cli.arguments import Destination, KernelName, stored_items
from autotune.cli.gemm_views import comparison_view, race_views, tally
from autotune.cli.model import file_view
from autotune.cli.tuning_views import diff_view, explanation_views, recheck_view
from autotune.cli.view import Marked, Row, Time, View, display, grouped, provenance
from autotune.errors import InputError, warn
from autotune.jobs.results import Diff, Explanation, Rechecked, ShapeDiff
from autotune.ops.comparison import StoredComparison
from autotune.search.verdict import Gain
from autotune.servers.output import FileResult
from autotune.space.keys import is_number
from autotune.space.values import changes, show
from autotune.store.records import Measurement, Record, knobs_of, now
from autotune.store.store import DAMAGE, Item, Stored
from autotune.terminal import duration, printable

_KINDS: dict[str, type[Stored]] = {
    "searches": Record,
    "comparisons": StoredComparison,
    "races": Race,
    "files": FileResult,
    "diffs": ShapeDiff,
    "explanations": Explanation,
    "rechecks": Rechecked,
}
"""What the page shows, by the names under which the command counts it."""
_ALWAYS_COUNTED = ("searches", "comparisons", "races")
_RENDERING_ERRORS = (*DAMAGE, jinja2.UndefinedError)
_WIDEST_RATIO = 1.5
"""A bar is full at this speed-up, or at its inverse."""


def report(
    kernel: KernelName = None,
    shape: arguments.Key = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. By default, report.html.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Write the stored searches, comparisons, races and other results as one HTML page."""
    destination = Destination(output or Path("report.html"), _is_page, is_default=output is None)
    stored = {
        path: found for kind in _KINDS.values() for path, found in stored_items(kind, kernel, shape)
    }
    results = list(stored.values())
    try:
        page = _page(results)
    except _RENDERING_ERRORS:
        results = [result for path, result in stored.items() if _can_show(path, result)]
        page = _page(results)
    finished = [result for result in results if not isinstance(result, Record) or result.results]
    if not finished:
        raise InputError(f"nothing to report in {settings.cache_dir()}; run tune, compare or race")
    written = destination.write(page)
    counts = {name: len(_of_kind(kind, finished)) for name, kind in _KINDS.items()}
    counts = {name: count for name, count in counts.items() if count or name in _ALWAYS_COUNTED}
    listed = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
    display(json, {"page": str(written), **counts}, View(summary=f"Wrote {written}: {listed}"))


def _is_page(text: str) -> bool:
    return "\n<title>autotune report</title>\n" in text[:1000]


def _can_show(path: Path, result: Stored) -> bool:
    """Render one result alone, and warn if it holds a value that no measurement could give."""
    try:
        _page([result])
    except _RENDERING_ERRORS as error:
        warn(f"cannot show {path}: it is damaged ({error}); the file is kept")
        return False
    return True


def _of_kind(kind: type[Item], results: Collection[Stored]) -> list[Item]:
    return [result for result in results if isinstance(result, kind)]


def _page(results: Collection[Stored]) -> str:
    records, comparisons = _of_kind(Record, results), _of_kind(StoredComparison, results)
    searches = [record for record in records if record.results]
    searches.sort(key=lambda record: (record.kernel, _numbers(record.problem.key.values())))
    # A search that `compare` began is named by its comparison, and shown in that table.
    compared = {problem: found.name for found in comparisons for problem in found.problems}
    others = [record for record in searches if record.problem.id not in compared]
    return _template().render(
        date=now()[:10],
        views=[
            *_editing_views(results),
            *map(_file_view, _of_kind(FileResult, results)),
            *_comparison_views(comparisons),
            *_library_views([record for record in others if record.results[0].library]),
            *race_views(_of_kind(Race, results)),
        ],
        searches=searches,
        anchors={record.problem.id for record in searches},
        names=compared,
        unfinished=len(records) - len(searches),
        environment=_environment_view(searches),
    )


def _timed_sizes(record: Record) -> str:
    """Show a record's key, with the sizes that were timed in place of their buckets."""
    timed, key = record.results[0].sizes, record.problem.key
    return show({name: timed.get(name, key[name]) for name in key})


def _numbers(values: Collection[object]) -> list[float]:
    return [value for value in values if is_number(value)]


def _editing_views(results: Collection[Stored]) -> Iterator[View]:
    """Yield the diffs, rechecks and explanations. The results of one run share their date."""

    def dated(view: View, date: str) -> View:
        return replace(view, where=f"{view.where}, {date[:10]}") if view.where else view

    runs = grouped(_of_kind(ShapeDiff, results), lambda shape: shape.date)
    for shapes in sorted(runs, key=lambda shapes: shapes[0].date, reverse=True):
        yield dated(diff_view(Diff(shapes)), shapes[0].date)
    rechecks = _of_kind(Rechecked, results)
    for winners in grouped(rechecks, lambda row: (row.workload, row.table, provenance(row))):
        # Earlier runs may have checked winners that the table no longer holds.
        latest = max(winner.date for winner in winners)
        yield dated(recheck_view([winner for winner in winners if winner.date == latest]), latest)
    for explanation in _of_kind(Explanation, results):
        yield from (dated(view, explanation.date) for view in explanation_views([explanation]))


def _file_view(result: FileResult) -> View:
    view, install = file_view(result), f"For the server to read it: {result.install}"
    return replace(view, notes=[*view.notes, install]) if result.is_written else view


def _comparison_views(comparisons: Sequence[StoredComparison]) -> Iterator[View]:
    def by_batch_then_name(comparison: StoredComparison) -> tuple[list[float], str, list[float]]:
        sizes = _numbers(comparison.sizes.values())
        return sizes[:1], comparison.name, sizes

    ordered = sorted(comparisons, key=by_batch_then_name)
    return map(comparison_view, grouped(ordered, lambda comparison: comparison.setup))


def _library_views(records: Sequence[Record]) -> Iterator[View]:
    """Yield a table for each kernel and GPU, of winners that `tune` timed beside a library."""

    def where(record: Record) -> str:
        return f"{record.kernel} version {record.problem.version}, {provenance(record.problem)}"

    def row_of(record: Record) -> Row:
        result, gain = record.results[0], record.results[0].library
        assert gain is not None
        return {
            "name": result.name or "",
            "shape": Marked(_timed_sizes(record), search=record.problem.id),
            ">triton": Time(result.us, result.spread),
            ">library": Time(gain.baseline_us, gain.baseline_spread),
            "speed-up": gain,
            "winner": {"faster": "triton", "slower": "library"}.get(gain.verdict, "tie"),
        }

    for group in grouped(records, where):
        yield View(
            title="Triton against the library",
            where=where(group[0]),
            rows=[row_of(record) for record in group],
            summary=tally(record.results[0].library for record in group),
        )


def _environment_view(records: Sequence[Record]) -> View:
    def environment(record: Record) -> tuple[str, str, str]:
        software = (record.results[0].software or {}).items()
        versions = ", ".join(f"{name} {version}" for name, version in software)
        return provenance(record.problem), versions, record.problem.timer

    rows = [
        {">searches": count, "device": device, "software": versions, "timer": timer}
        for (device, versions, timer), count in Counter(map(environment, records)).items()
    ]
    return View(title="Environment", rows=rows)


_CAUSES = {
    "duplicate": "the same code as another",
    "too_large": "too large for the GPU",
    "compile_error": "did not compile",
    "launch_error": "did not launch",
    "aborted": "crashed",
    "timeout": "ran out of time",
    "wrong": "gave a wrong result",
    "pruned": "ruled out",
}


def dropped_configs(record: Record) -> list[tuple[int, str, Measurement]]:
    """Return a count, a cause and an example for each way that configs failed, commonest first."""

    def without_numbers(dropped: Measurement) -> tuple[str, str]:
        wording = "" if dropped.same_as else re.sub(r"-?\d[\d,.]*|nan", "", dropped.reason)
        return dropped.status, wording

    failures = [tried for tried in record.measurements if tried.status != "ok"]
    groups = sorted(grouped(failures, without_numbers), key=len, reverse=True)
    return [(len(group), _CAUSES[group[0].status], group[0]) for group in groups]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"changes": changes, "knobs_of": knobs_of, "dropped": dropped_configs}
    environment.filters |= {"duration": duration, "show": show, "sizes": _timed_sizes}
    environment.filters |= {"heading": _heading, "marked": _marked, "position": _position}
    environment.tests["time"] = lambda cell: isinstance(cell, Time)
    return environment.get_template("page.html")


def _heading(column: str) -> str:
    """Capitalise a column's name, unless its first word has capitals of its own, as cuBLAS has."""
    name = column.lstrip(">")
    return name[:1].upper() + name[1:] if name.partition(" ")[0].islower() else name


def _marked(cell: object) -> Marked:
    """Give every kind of cell the one form that the template draws."""
    if isinstance(cell, Gain):
        return Marked(str(cell), gain=cell)
    return cell if isinstance(cell, Marked) else Marked("-" if cell is None else str(cell))


def _position(speedup: float) -> float:
    """Return where a speed-up lies on a bar from 0 to 100, with a tie at 50."""
    return round(50 + 50 * max(-1, min(1, math.log(speedup, _WIDEST_RATIO))), 1)
