"""The `autotune` command."""

import io
import os
import sys
import warnings
from typing import NoReturn

import typer

from autotune.cli import (
    cache,
    capture,
    compare,
    export,
    probe,
    problems,
    race,
    record,
    replay,
    tensile,
    tune,
    verify,
)
from autotune.errors import AutotuneError, TuningError
from autotune.report.terminal import progress

app = typer.Typer(
    help="Find the fastest correct config of a Triton or Gluon kernel.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(tune.tune, probe.probe, record.record, replay.replay),
    *(capture.capture, problems.problems, race.race, compare.compare, verify.verify),
):
    app.command()(command)
app.add_typer(cache.app, name="cache")
app.add_typer(export.app, name="export")
app.add_typer(tensile.app, name="tensile")


def main() -> NoReturn:
    warnings.showwarning = lambda message, *details, **more: progress(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be plain ASCII.
    try:
        status = app(sys.argv[1:] or ["--help"], "autotune", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except (AutotuneError, OSError) as error:
        _fail(str(error), 1 if isinstance(error, TuningError) else 2)
    except Exception as error:
        # Typer's usage errors have no public class that all its releases share.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), 2)
    sys.exit(status)


def _fail(message: str, status: int) -> NoReturn:
    progress(f"autotune: {' '.join(message.splitlines())}")
    sys.exit(status)
