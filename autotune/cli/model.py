"""The tuned files that a server looks for, and what tuning them gained."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from autotune.cli import arguments
from autotune.device.fork_server import start_helpers
from autotune.errors import InputError, warn
from autotune.files import require_folder
from autotune.inputs.reading import batches_from
from autotune.jobs.job import load_torch
from autotune.servers.files import ANY_DEVICE, TunedFile
from autotune.servers.listing import Wanted, config_in, missed_in_log, wanted_for_model
from autotune.servers.output import EntryResult, FileResult, Read, Trial
from autotune.space.values import show
from autotune.terminal import duration, print_json, print_table, say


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


def model(
    source: Annotated[
        Path, typer.Argument(help="A model's config.json or its folder, or a server's log.")
    ],
    server: Annotated[
        str | None, typer.Option("--for", help="vllm, the default, sglang or aiter.")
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
    space: arguments.SpaceFile = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    retune: arguments.Retune = False,
    isolate: arguments.Isolate = True,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Tune a server's own kernels for a model, and write the files that it loads."""
    path = config_in(source)
    if wanted := missed_in_log(path, hidden, topk):
        if tp or ep or device_name or server not in (None, wanted.server):
            warn(
                f"{path} is a log, whose files do not depend on --for, --tp, --ep or --device-name"
            )
    elif hidden or topk:
        raise InputError(f"--hidden and --topk are for a server's log, and {path} is none")
    else:
        wanted = wanted_for_model(path, server or "vllm", tp or 1, ep)
    wanted = replace(wanted, only=only)
    if only_list:
        _list(wanted, ANY_DEVICE if device_name is None else device_name, json)
        return
    if output is None:
        raise InputError("name a folder for the files with -o, or add --list")
    if device_name is not None:
        raise InputError("--device-name is for --list; when tuning, the server names its GPU")
    wanted.require_sizes()
    require_folder(output)
    batches, limits = batches_from(batch), arguments.budget_from(budget, seconds)
    options = {"space": arguments.space_from(space), "budget": limits, "isolate": isolate}
    if ray is None:
        start_helpers(isolate)
    load_torch()

    from autotune.jobs.model import tune_model

    def show(results: list[FileResult]) -> None:
        if json:
            print_json([file_json(each) for each in results])
        else:
            print_file_results(results, wanted.server)

    tune_model(wanted, output, batches, options, retune, ray, show)


def _list(wanted: Wanted, device: str, json: bool) -> None:
    if json:
        print_json(wanted.files(device))
    else:
        print_tuned_files(wanted.files(device), wanted.server)
