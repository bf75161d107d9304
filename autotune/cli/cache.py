import itertools
from pathlib import Path

import typer

from autotune.amd.race import RACES, Race
from autotune.cli import arguments
from autotune.cli.arguments import OTHER_RESULTS, KernelName, each, select
from autotune.cli.gemm_views import print_races, race_json
from autotune.cli.tuning_views import print_record, print_summaries, record_json, summary_json
from autotune.errors import InputError
from autotune.files import require_writable
from autotune.store.records import Record
from autotune.store.store import Store, Stored, add_to_table, read_table
from autotune.terminal import print_json, progress, say

cache = typer.Typer(help="The store of measurements and winners.", rich_markup_mode=None)


@cache.command("list")
def list_(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """List the stored winners."""
    summaries = [summary_json(record) for _, record in each(Record, kernel, shape)]
    races = list(select(Race, kernel, shape).values())
    if json:
        print_json([*summaries, *map(_race_json, races)])
        return
    if summaries:
        print_summaries(summaries)
    print_races(races)
    if not summaries and not races:
        say(f"Nothing found in {Store().root}")


def _race_json(race: Race) -> dict[str, object]:
    return {"kernel": RACES, **race_json(race)}


@cache.command()
def show(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Show the rounds of each search, and every config's time or the reason it has none."""
    records, races = each(Record, kernel, shape), list(select(Race, kernel, shape).values())
    if json:
        shown = (record_json(record) for _, record in records)
        print_json(itertools.chain(shown, map(_race_json, races)))
        return
    is_empty = not races
    for path, record in records:
        is_empty = False
        say(str(path))
        print_record(record)
        say()
    print_races(races)
    if is_empty:
        say(f"Nothing found in {Store().root}")


@cache.command()
def clear(
    kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Delete stored results, so that they are measured again."""
    store, cleared = Store(), 0
    kinds: list[type[Stored]] = [Record, Race, *OTHER_RESULTS]
    for kind in kinds:
        for path, result in each(kind, kernel, shape):
            store.delete({path: result})
            cleared += 1
    _count("cleared", cleared, json)


@cache.command("export")
def export_table(
    file: Path, kernel: KernelName = None, shape: arguments.Key = None, json: arguments.Json = False
) -> None:
    """Add stored winners to one file, to commit and ship. Its other winners are kept."""
    require_writable(file)
    tuned = (record for _, record in each(Record, kernel, shape) if record.is_tuned)
    if (first := next(tuned, None)) is None:
        raise InputError(f"there are no winners to export in {Store().root}")
    exported, kept = add_to_table(file, itertools.chain([first], tuned))
    if kept:
        progress(f"kept {kept} more that {file} already held")
    _count("exported", exported, json)


@cache.command("import")
def import_(file: Path, json: arguments.Json = False) -> None:
    """Add an exported file's results to the store."""
    records, store = read_table(file), Store()
    for record in records.values():
        store.merge(record)
    _count("imported", len(records), json)


def _count(what: str, count: int, json: bool) -> None:
    if json:
        print_json({what: count})
    else:
        say(f"{what.capitalize()} {count} result{'s' * (count != 1)}.")
