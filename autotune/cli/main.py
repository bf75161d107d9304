"""The entry point: it finds the command, and turns an error into one line and an exit status."""

import io
import sys
import warnings
from importlib import import_module
from typing import NoReturn

import typer

from autotune.errors import AutotuneError, TuningError
from autotune.programs import unwinding_on_signals
from autotune.terminal import print_text, progress

COMMANDS = {
    "tune": "tune",
    "probe": "tune",
    "record": "tune",
    "replay": "tune",
    "cache": "cache",
    "model": "model",
    "run": "run",
    "diff": "tune",
    "explain": "tune",
    "recheck": "tune",
    "capture": "hipblaslt",
    "problems": "hipblaslt",
    "race": "hipblaslt",
    "compare": "tune",
    "export": "hipblaslt",
    "verify": "run",
    "tensile": "tensile",
    "report": "report",
    "doctor": "doctor",
}
"""Each command, and the module of this package that defines it under the same name."""


def build_app(wanted: str) -> typer.Typer:
    """Load only the wanted command, to start quickly. If it is unknown, load all, for the help."""
    app = typer.Typer(
        help="Find the fastest correct config of a Triton or Gluon kernel.",
        callback=lambda: None,  # Without one, typer runs a lone command without its name.
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        command = getattr(import_module(f"autotune.cli.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def main() -> NoReturn:
    """Exit with status 1 if the work failed, and 2 if the input was bad."""
    warnings.showwarning = lambda message, *details, **more: progress(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be plain ASCII.
    try:
        arguments = sys.argv[1:] or ["--help"]
        with unwinding_on_signals():
            status = build_app(arguments[0])(arguments, "autotune", standalone_mode=False)
        print_text("")  # Flushes what a user's own code has printed.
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
