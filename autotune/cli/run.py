import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from autotune import settings
from autotune.amd.deploy import Engagement, capture, engagements, exported_files
from autotune.cli import arguments
from autotune.cli.gemm_views import engagement_json, print_engagements
from autotune.cli.model import print_reads
from autotune.cli.tuning_views import print_uses, use_json
from autotune.errors import InputError, TuningError
from autotune.programs import PATCH, run_workload, startup_variables
from autotune.servers.output import Read, reads_watched
from autotune.settings import USAGE_LOG
from autotune.space.values import show
from autotune.store.misses import Use, read_uses
from autotune.terminal import print_json


def run(
    command: arguments.Command,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Run a program unedited, and tune its `triton.autotune` kernels in Triton's place."""
    for read in settings.CHECKED:
        read()
    variables = startup_variables(os.environ, PATCH, "json" if json else "text")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The program takes this process's place, so its signals and exit status are its own.
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None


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
    files, rows, environment = exported_files(exported or [], command), [], dict(os.environ)
    with tempfile.NamedTemporaryFile(prefix="autotune-") as log, reads_watched(environment) as seen:
        environment[USAGE_LOG] = log.name
        if files:
            captured = capture(command, environment)
            status, rows = captured.status, list(engagements(files, captured.demands))
        else:
            status = run_workload(command, environment)
        uses, reads = read_uses(Path(log.name)), seen()
    is_used = any(use.is_tuned for use in uses) or any(row.status == "engaged" for row in rows)
    if is_used and not any(each.opened for each in reads):
        reads = []  # The files are another workload's.
    if json:
        print_json([*map(use_json, uses), *map(engagement_json, rows), *reads])
    else:
        if uses:
            print_uses(uses)
        print_engagements(rows)
        print_reads(reads)
    if status:
        raise TuningError(f"the workload failed with exit status {status}")
    if fail_on_miss and (missed := [use for use in uses if use.lookup != "hit"]):
        first, reason = missed[0], missed[0].reason or "it was left to Triton's tuner"
        raise TuningError(
            f"{len(missed)} of {len(uses)} lookups missed; the first, "
            f"{first.kernel} {show(first.key)}, because {reason}"
        )
    if fault := _fault(uses, rows, reads):
        raise TuningError(fault)


def _fault(uses: Sequence[Use], rows: Sequence[Engagement], reads: Sequence[Read]) -> str | None:
    if missed := [each for each in reads if each.status != "read"]:
        return (
            f"the server did not read {len(missed)} of {len(reads)} files; unless it runs another "
            f"backend, it needs: {missed[0].install}"
        )
    statuses = [row.status for row in rows]
    if "ignored" in statuses:
        return (
            f"{statuses.count('ignored')} GEMM(s) did not run the solution in "
            f"{rows[statuses.index('ignored')].file}: the workload may not be told of the file, "
            "may load another build of hipBLASLt, or may call it by a path that skips the file"
        )
    if "not logged" in statuses:
        return "this hipBLASLt does not log which solution ran; that came with ROCm 6.4"
    if reads or "engaged" in statuses or any(use.is_tuned for use in uses):
        return None
    cause = "every key missed" if uses else "it called no kernel that has configs to choose from"
    return f"the workload used no tuned config: {cause}" + ", and no exported GEMM" * bool(rows)
