"""The tuned files that a server looks for, and what tuning them gained."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from autotune.servers.reads import Read
from autotune.servers.results import EntryResult, FileResult, Trial
from autotune.servers.tuned_files import TunedFile
from autotune.space.values import show
from autotune.terminal import duration, print_table, say


def print_tuned_files(files: Sequence[TunedFile], server: str) -> None:
    if not files:
        say(f"{server} reads no tuned file for this model. `autotune compare` takes its GEMMs.")
        return
    print_table(
        ["op", ">E", ">topk", ">N", ">K", "for", "file"],
        ((f.op, f.E, f.topk, f.N, f.K, ", ".join(f.projections) or None, f.file) for f in files),
    )


def print_file_results(results: Sequence[FileResult], server: str) -> None:
    if not results:
        print_tuned_files([], server)
    for result in (each for each in results if each.entries):
        say(result.path)
        say(f"{provenance(result)}. Gains are against {incumbent(result)}.")
        columns = [
            ">M",
            ">time",
            "cold cache",
            "warm cache",
            "worst in its range",
            "entry",
            "config",
        ]
        print_table(columns, map(_row, result.entries))
        say(summary(result))
        say()
    if steps := dict.fromkeys(each.install for each in results if each.is_written):
        say("For the server to read them:")
        for step in steps:
            say(f"  {step}")
        say("To check that it does: autotune verify -- CMD")


def _row(found: EntryResult) -> list[object]:
    cold, worst = found.at("cold"), found.worst
    return [
        found.M,
        duration(cold.us) if cold else "fails",
        *map(_gain, (cold, found.at("warm"))),
        worst and f"{worst.gain} at {worst.M}, {worst.cache}",
        f"new, for {found.reach}" if found.is_new else "kept",
        show(found.entry).replace("_SIZE", ""),
    ]


def _gain(trial: Trial | None) -> str | None:
    return None if trial is None else str(trial.gain or "today's fails")


def provenance(result: FileResult) -> str:
    return f"{result.software} on {result.device}, Triton {result.triton}"


def incumbent(result: FileResult) -> str:
    return "the file that it reads today" if result.against == "file" else "its default"


def summary(result: FileResult) -> str:
    verdicts = Counter(each.verdict for each in result.entries)
    counts = ", ".join(f"{n} {verdict}" for verdict, n in sorted(verdicts.items()))
    cold, warm = result.geomean("cold"), result.geomean("warm")
    gains = f"Geomean {cold:.2f}x cold and {warm:.2f}x warm. " if cold and warm else ""
    unwritten = "" if result.is_written else " Nothing was gained, so no file is written."
    return f"{gains}Entries: {counts}.{unwritten}"


def print_reads(reads: Sequence[Read]) -> None:
    if reads:
        rows = ((e.file, e.status, None if e.opened == e.file else e.opened) for e in reads)
        print_table(["file", "status", "opened as"], rows)


def file_json(result: FileResult) -> dict[str, Any]:
    entries = [structs.asdict(each) | {"verdict": each.verdict} for each in result.entries]
    return structs.asdict(result) | {"entries": entries}
