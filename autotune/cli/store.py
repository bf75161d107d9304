"""The commands that show what the store holds: `cache` and `report`.

`cache` also clears, exports and imports it. `report` writes one HTML page, with no script and
nothing to fetch. The page has the same views as the commands that stored the results, and then each
search in detail. page.html renders both, and escapes all text.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import jinja2
import typer
from msgspec import to_builtins

from autotune import settings
from autotune.amd.race import RACES, Race
from autotune.cli import arguments
from autotune.cli.arguments import KINDS, Destination, KernelName, stored_items
from autotune.cli.editing import diff_view, explanation_views, recheck_view
from autotune.cli.gemm_views import comparison_views, race_json, race_views, tally
from autotune.cli.model import file_view
from autotune.cli.profile import profile_view
from autotune.cli.view import Marked, Row, Time, View, display, grouped, provenance, source_of
from autotune.errors import InputError, warn
from autotune.files import require_writable
from autotune.inputs.profile import Profile
from autotune.jobs.results import Diff, Explanation, Rechecked, ShapeDiff, StoredComparison
from autotune.search.verdict import Gain
from autotune.servers.output import FileResult
from autotune.space.values import Data, changes, is_number, show
from autotune.store.records import Record, knobs_of, now
from autotune.store.store import DAMAGE, Item, Store, Stored, add_to_table, read_table
from autotune.terminal import duration, printable, progress

_RENDERING_ERRORS = (*DAMAGE, jinja2.UndefinedError)
_WIDEST_RATIO = 1.5
"""A bar is full at this speed-up, or at its inverse."""

cache = typer.Typer(help="The store of measurements and winners.", rich_markup_mode=None)


@cache.command("list")
def list_winners(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """List the stored winners."""
    summaries = [_summary_json(record) for _, record in stored_items(Record, kernel, shape)]
    _display_with_races(json, summaries, [_summaries_view(summaries)], kernel, shape)


@cache.command("show")
def show_searches(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Show the rounds of each search, and every config's time or the reason it has none."""
    records = stored_items(Record, kernel, shape)  # Only one of the two generators below reads it.
    data = ({"source": source_of(record.problem), **to_builtins(record)} for _, record in records)
    views = (view for path, record in records for view in _record_views(path, record))
    _display_with_races(json, data, views, kernel, shape)


@cache.command()
def clear(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Delete stored results, so that they are measured again."""
    store, cleared = Store(), 0
    for kind in KINDS.values():
        for path, result in stored_items(kind, kernel, shape):
            store.delete({path: result})
            cleared += 1
    _display_count(json, "cleared", cleared)


@cache.command("export")
def export_table(
    file: Path, kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Add stored winners to one file, to commit and ship. Its other winners are kept."""
    require_writable(file)
    tuned = (record for _, record in stored_items(Record, kernel, shape) if record.is_tuned)
    if (first := next(tuned, None)) is None:
        raise InputError(f"there are no winners to export in {Store().root}")
    exported, kept = add_to_table(file, itertools.chain([first], tuned))
    if kept:
        progress(f"kept {kept} more that {file} already held")
    _display_count(json, "exported", exported)


@cache.command("import")
def import_table(file: Path, json: arguments.Json = False) -> None:
    """Add an exported file's results to the store."""
    records, store = read_table(file), Store()
    for record in records.values():
        store.merge(record)
    _display_count(json, "imported", len(records))


def _display_with_races(
    json: bool, data: Iterable[object], views: Iterable[View], kernel: str | None, shape: str | None
) -> None:
    races = [race for _, race in stored_items(Race, kernel, shape)]
    display(
        json,
        itertools.chain(data, ({"kernel": RACES, **race_json(race)} for race in races)),
        itertools.chain(views, race_views(races)),
        if_empty=f"Nothing found in {Store().root}",
    )


def _display_count(json: bool, verb: str, count: int) -> None:
    noun = "result" if count == 1 else "results"
    display(json, {verb: count}, View(summary=f"{verb.capitalize()} {count} {noun}."))


def _summary_json(record: Record) -> dict[str, Any]:
    """Keep only what a listing needs, since a large store's records do not all fit in memory."""
    result = record.results[0] if record.results else None
    return {
        "source": source_of(record.problem),
        **to_builtins(record.problem),
        "version": record.problem.version,
        "date": result and result.date,
        "is_shortlist": bool(result and result.is_shortlist),
        "config": result and result.config,
        "us": result and result.us,
        "measurements": len(record.measurements),
    }


def _summaries_view(summaries: list[dict[str, Any]]) -> View:
    """List each kernel's winners together, ending with the one that was tuned last."""

    def row_of(summary: dict[str, Any]) -> Row:
        winner = "unfinished" if summary["config"] is None else show(summary["config"])
        return {
            "kernel": summary["kernel"],
            "version": summary["version"],
            "key": show(summary["key"]),
            "device": summary["device"],
            "triton": summary["triton"],
            "tuned (UTC)": summary["date"] and summary["date"][:16].replace("T", " "),
            ">time": duration(summary["us"]),
            "winner": f"{winner} (of a shortlist)" if summary["is_shortlist"] else winner,
        }

    ordered = sorted(summaries, key=lambda summary: (summary["kernel"], summary["date"] or ""))
    return View(rows=[row_of(summary) for summary in ordered])


def _record_views(path: Path, record: Record) -> Iterator[View]:
    """Yield the problem and its latest winner, the rounds of that search, and every config."""
    problem = record.problem
    intro = [
        str(path),
        f"{problem.kernel}, version {problem.version}, {show(problem.key | problem.constants)}",
        provenance(problem),
        "; ".join(f"{name}: {layout}" for name, layout in problem.operands.items()),
    ]
    rounds = []
    if record.results:
        result = record.results[0]
        gain = f"against the {result.against}, {result.gain or 'which fails'}"
        time = f"{duration(result.us)}, spread {result.spread:.1%}"
        intro += [f"winner: {show(result.config)}", f"{time}; {gain}", *result.remarks]
        rounds = result.trajectory
    yield View(intro=intro)
    yield View(
        rows=[
            {
                "round": step.name,
                ">tried": step.tried,
                ">time": duration(step.us),
                "best so far": step.best and show(step.best),
            }
            for step in rounds
        ]
    )
    fastest_first = sorted(
        record.measurements, key=lambda tried: (tried.time is None, tried.time, tried.status)
    )
    yield View(
        rows=[
            {
                "config": show(tried.config),
                "status": tried.status,
                ">time": duration(tried.time),
                "reason": tried.reason,
            }
            for tried in fastest_first
        ]
    )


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
        path: found
        for kind in KINDS.values()
        for path, found in stored_items(kind, kernel, shape)
        if not isinstance(found, Record) or found.results
    }
    results = list(stored.values())
    try:
        page = _page(results)
    except _RENDERING_ERRORS:
        results = [result for path, result in stored.items() if _can_show(path, result)]
        page = _page(results)
    if not results:
        raise InputError(f"nothing to report in {settings.cache_dir()}; run tune, compare or race")
    written = destination.write(page)
    counts = {name: len(_of_kind(kind, results)) for name, kind in KINDS.items()}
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
    searches, comparisons = _of_kind(Record, results), _of_kind(StoredComparison, results)
    searches.sort(key=lambda record: (record.kernel, _numbers(record.problem.key)))
    # A search that `compare` began is named by its comparison, and shown in that table.
    compared = {problem: found.name for found in comparisons for problem in found.problems}
    others = [record for record in searches if record.problem.id not in compared]
    profiles = sorted(_of_kind(Profile, results), key=lambda found: found.date)
    return _template().render(
        date=now()[:10],
        views=[
            *map(profile_view, reversed(profiles)),
            *_editing_views(results),
            *map(_file_view, _of_kind(FileResult, results)),
            *comparison_views(sorted(comparisons, key=lambda found: _numbers(found.sizes))),
            *_library_views([record for record in others if record.results[0].library]),
            *race_views(_of_kind(Race, results)),
        ],
        searches=searches,
        anchors={record.problem.id for record in searches},
        names=compared,
        environment=_environment_view(searches),
    )


def _timed_sizes(record: Record) -> str:
    """Show a record's key, with the sizes that were timed in place of their buckets."""
    timed, key = record.results[0].sizes, record.problem.key
    return show({name: timed.get(name, key[name]) for name in key})


def _numbers(sizes: Data) -> list[float]:
    return [size for size in sizes.values() if is_number(size)]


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


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"changes": changes, "knobs_of": knobs_of}
    environment.globals |= {"Gain": Gain, "Marked": Marked, "Time": Time}
    environment.filters |= {"duration": duration, "show": show, "sizes": _timed_sizes}
    environment.filters["position"] = _position
    environment.tests["a"] = isinstance
    return environment.get_template("page.html")


def _position(speedup: float) -> float:
    """Return where a speed-up lies on a bar from 0 to 100, with a tie at 50."""
    return round(50 + 50 * max(-1, min(1, math.log(speedup, _WIDEST_RATIO))), 1)
