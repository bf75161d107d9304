"""`autotune cache`: list, show, clear, export and import what the store holds."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from msgspec import to_builtins

from autotune.amd.race import RACES, Race
from autotune.cli import arguments
from autotune.cli.arguments import OTHER_RESULTS, KernelName, stored_items
from autotune.cli.gemm_views import race_json, race_views
from autotune.cli.view import Row, View, display, provenance, source_of
from autotune.errors import InputError
from autotune.files import require_writable
from autotune.space.values import show
from autotune.store.records import Record
from autotune.store.store import Store, Stored, add_to_table, read_table
from autotune.terminal import duration, progress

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
    kinds: list[type[Stored]] = [Record, Race, *OTHER_RESULTS]
    for kind in kinds:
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
    """List each version of a kernel together, ending with the version that was tuned last."""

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

    by_date = sorted(summaries, key=lambda summary: summary["date"] or "")
    last_tuned = {summary["code"]: place for place, summary in enumerate(by_date)}
    ordered = sorted(
        summaries, key=lambda summary: (summary["kernel"], last_tuned[summary["code"]])
    )
    return View(rows=[row_of(summary) for summary in ordered])


def _record_views(path: Path, record: Record) -> Iterator[View]:
    """Yield the problem and its latest winner, the rounds of that search, and every config."""
    problem = record.problem
    intro = [
        str(path),
        f"{problem.kernel} {show(problem.key | problem.constants)}: {provenance(problem)}",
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
                "incumbent": step.best and show(step.best),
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
