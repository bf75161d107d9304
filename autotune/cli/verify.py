"""`autotune verify`: it runs a user's program, and shows which of our results that used."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from msgspec import to_builtins

from autotune.amd.deploy import Engagement, capture, engagements, exported_files
from autotune.cli import arguments
from autotune.cli.gemm_views import engagement_json, engagement_view
from autotune.cli.model import reads_view
from autotune.cli.view import View, display
from autotune.errors import TuningError
from autotune.programs import run_workload
from autotune.servers.output import FileRead, reads_watched
from autotune.settings import USAGE_LOG
from autotune.space.values import show
from autotune.store.misses import Use, read_uses
from autotune.store.store import Store


def verify(
    command: arguments.Command,
    exported: Annotated[
        list[Path] | None,
        typer.Option(help="By default what the environment names, or else the last export."),
    ] = None,
    fail_on_miss: Annotated[
        bool, typer.Option("--fail-on-miss", help="Fail if any key had no stored winner.")
    ] = False,
    json: arguments.Json = False,
) -> None:
    """Run a workload, and show whether it uses the tuned configs, solutions and files."""
    files, environment = exported_files(exported or [], command), dict(os.environ)
    gemms: list[Engagement] = []
    with (
        tempfile.NamedTemporaryFile(prefix="autotune-") as log,
        reads_watched(environment, Store()) as files_read,
    ):
        environment[USAGE_LOG] = log.name
        if files:
            captured = capture(command, environment)
            status, gemms = captured.status, list(engagements(files, captured.demands))
        else:
            status = run_workload(command, environment)
        uses, reads = read_uses(Path(log.name)), files_read()
    used_a_winner = any(use.is_tuned for use in uses)
    used_a_winner |= any(gemm.status == "engaged" for gemm in gemms)
    if used_a_winner and not any(read.opened for read in reads):
        reads = []  # The server's files were written for another workload.

    lookups = [{**to_builtins(use), "hit": use.lookup == "hit"} for use in uses]
    views = [_lookups_view(uses), engagement_view(gemms), reads_view(reads)]
    display(json, [*lookups, *map(engagement_json, gemms), *reads], views)

    if status:
        raise TuningError(f"the workload failed with exit status {status}")
    if fail_on_miss:
        _require_hits(uses)
    _require_files_used(gemms, reads)
    if not (reads or used_a_winner):
        cause = "every key missed" if uses else "it called no kernel with configs to choose from"
        no_gemm = ", and no exported GEMM" if gemms else ""
        raise TuningError(f"the workload used no tuned config: {cause}{no_gemm}")


def _require_hits(uses: Sequence[Use]) -> None:
    if missed := [use for use in uses if use.lookup != "hit"]:
        first, reason = missed[0], missed[0].reason or "it was left to Triton's tuner"
        raise TuningError(
            f"{len(missed)} of {len(uses)} lookups missed; the first, "
            f"{first.kernel} {show(first.key)}, because {reason}"
        )


def _require_files_used(gemms: Sequence[Engagement], reads: Sequence[FileRead]) -> None:
    if unread := [read for read in reads if read.status != "read"]:
        raise TuningError(
            f"the server did not read {len(unread)} of {len(reads)} files; unless it runs another "
            f"backend, it needs: {unread[0].install}"
        )
    if ignored := [gemm for gemm in gemms if gemm.status == "ignored"]:
        raise TuningError(
            f"{len(ignored)} GEMM(s) did not run the solution in {ignored[0].file}: the workload "
            "may not be told of the file, may load another build of hipBLASLt, or may call it by "
            "a path that skips the file"
        )
    if any(gemm.status == "not logged" for gemm in gemms):
        raise TuningError("this hipBLASLt does not log which solution ran; that came with ROCm 6.4")


_LOOKUPS = {
    "hit": "hit",
    "raced": "missed, then tuned",
    "predicted": "MISSED, used a predicted config",
    "nearest": "MISSED, used the nearest winner",
    "untuned": "MISSED, ran untuned",
    "triton": "left to Triton's tuner",
}


def _lookups_view(uses: Sequence[Use]) -> View:
    rows = [
        {
            "kernel": use.kernel,
            "key": show(use.key),
            "device": use.device,
            "lookup": _LOOKUPS[use.lookup],
            "config": show(use.config),
        }
        for use in sorted(uses, key=lambda use: use.kernel)
    ]
    misses = [
        f"{use.kernel} {show(use.key)} missed because {use.reason}" for use in uses if use.reason
    ]
    return View(rows=rows, notes=list(dict.fromkeys(misses)))
