"""`autotune model`, and the views of a server's files: their names, their gains, and their use."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from autotune.cli import arguments
from autotune.cli.view import Marked, Row, View, display, provenance
from autotune.device.fork_server import start_helpers
from autotune.errors import InputError, warn
from autotune.files import require_folder
from autotune.inputs.reading import batches_from
from autotune.jobs.job import load_torch
from autotune.servers.listing import SERVERS, config_in, missed_in_log, wanted_for_model
from autotune.servers.output import Cache, EntryResult, EntryTiming, FileRead, FileResult
from autotune.servers.server import ANY_DEVICE, TunedFile
from autotune.space.values import show
from autotune.terminal import duration


@arguments.with_flags
def model(
    source: Annotated[
        Path, typer.Argument(help="A model's config.json or its folder, or a server's log.")
    ],
    search: arguments.SearchFlags,
    server: Annotated[
        str | None, typer.Option("--for", help=f"One of {', '.join(SERVERS)}. By default vllm.")
    ] = None,
    tp: arguments.Tp = None,
    ep: arguments.Ep = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder for the server's files.")
    ] = None,
    batch: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N...", help="Tokens a step. By default the server's usual ones."),
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="Only the files whose op or name holds this, such as moe.")
    ] = None,
    hidden: Annotated[int | None, typer.Option(min=1, help="For a log: the hidden size.")] = None,
    topk: Annotated[int | None, typer.Option(min=1, help="For a log: experts a token.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Name the files; tune none.")] = False,
    device_name: Annotated[
        str | None, typer.Option(help="For --list: the GPU, such as AMD_Instinct_MI300X.")
    ] = None,
    retune: arguments.Retune = False,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Tune a server's own kernels for a model."""
    path = config_in(source)
    if wanted := missed_in_log(path, server, hidden, topk):
        if tp or ep or device_name or server not in (None, wanted.server):
            ignored = "--for, --tp, --ep or --device-name"
            warn(f"{path} is a log, whose files do not depend on {ignored}")
    elif hidden or topk:
        raise InputError(f"--hidden and --topk are for a server's log, and {path} is none")
    else:
        wanted = wanted_for_model(path, server or "vllm", tp or 1, ep)
    wanted = replace(wanted, only=only)
    if_empty = (
        f"{wanted.server} reads no tuned file for this model. `autotune compare` takes its GEMMs."
    )
    if only_list:
        files = wanted.files(ANY_DEVICE if device_name is None else device_name)
        notes = dict.fromkeys(f"{file.read}: {file.reason}." for file in files if file.reason)
        display(json, files, View(rows=[*map(_listed_row, files)], notes=[*notes]), if_empty)
        return
    if output is None:
        raise InputError("name a folder for the files with -o, or add --list")
    if device_name is not None:
        raise InputError("--device-name is for --list; when tuning, the server names its GPU")
    require_folder(output)
    batches, options = batches_from(batch), search.read(retune=retune)
    if ray is None:
        start_helpers(search.isolate)
    load_torch()

    from autotune.jobs.model import tune_model

    def show_results(results: list[FileResult]) -> None:
        display(json, map(_file_json, results), _tuned_views(results), if_empty)

    tune_model(wanted, output, batches, options, show_results, ray)


def _listed_row(file: TunedFile) -> Row:
    sizes = {">E": file.E, ">topk": file.topk, ">N": file.N, ">K": file.K}
    names = ", ".join(file.projections) or None
    return {"op": file.op, **sizes, "for": names, "read": file.read, "file": file.file}


def _file_json(result: FileResult) -> dict[str, Any]:
    entries = [structs.asdict(found) | {"verdict": found.verdict} for found in result.entries]
    return structs.asdict(result) | {"entries": entries}


def _tuned_views(results: Sequence[FileResult]) -> Iterator[View]:
    yield from (file_view(result) for result in results if result.entries)
    if steps := dict.fromkeys(f"  {result.install}" for result in results if result.is_written):
        check = "To check that it does: autotune verify -- CMD"
        yield View(notes=["For the server to read them:", *steps, check])


def file_view(result: FileResult) -> View:
    incumbent = "the file that it reads today" if result.against == "file" else "its default"
    return View(
        title=f"{result.kernel} against {incumbent}",
        where=provenance(result),
        intro=[Marked(result.path, "code")],
        rows=[_entry_row(found) for found in result.entries],
        summary=_summary(result),
    )


def _entry_row(found: EntryResult) -> Row:
    cold, warm = _at_key(found, "cold"), _at_key(found, "warm")
    judged = [trial for trial in found.trials if trial.gain]
    worst = min(judged, key=lambda trial: trial.gain.speedup if trial.gain else 0, default=None)
    return {
        ">M": Marked(str(found.M), search=found.problem),
        ">time": duration(cold.us) if cold else "fails",
        "cold cache": cold and (cold.gain or "today's fails"),
        "warm cache": warm and (warm.gain or "today's fails"),
        "worst in its range": worst and f"{worst.gain} at {worst.M}, {worst.cache}",
        "entry": Marked(f"new, for {found.reach}" if found.is_new else "kept", found.verdict),
        "config": Marked(show(found.entry).replace("_SIZE", ""), "code"),
    }


def _at_key(found: EntryResult, cache: Cache) -> EntryTiming | None:
    return {(trial.M, trial.cache): trial for trial in found.trials}.get((found.M, cache))


def _summary(result: FileResult) -> str:
    def geomean(cache: Cache) -> str:
        trials = (_at_key(found, cache) for found in result.entries)
        speedups = [trial.gain.speedup for trial in trials if trial and trial.gain]
        return f"{statistics.geometric_mean(speedups):.2f}x" if speedups else "unknown"

    if not result.is_written:
        return "Nothing was gained, so no file is written."
    return f"Geomean {geomean('cold')} cold and {geomean('warm')} warm."


def reads_view(reads: Sequence[FileRead]) -> View:
    rows = [{"file": read.file, "status": read.status, "opened as": read.opened} for read in reads]
    return View(rows=rows)
