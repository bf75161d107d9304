"""The entry point: it finds the command, and turns an error into one line and an exit status."""

import io
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from autotune import __version__
from autotune.errors import AutotuneError, TuningError
from autotune.programs import unwinding_on_signals
from autotune.terminal import print_text, progress, say

TASKS = {
    "Tune a kernel": {"tune": "tune", "probe": "probe", "record": "tune", "replay": "tune"},
    "Edit a kernel": dict.fromkeys(["explain", "diff", "check", "recheck"], "editing"),
    "Tune a program or a served model": {
        "profile": "profile",
        "run": "run",
        "model": "model",
        "verify": "verify",
    },
    "Tune the vendor's GEMMs": {
        **dict.fromkeys(["capture", "problems", "race", "export"], "hipblaslt"),
        "compare": "tune",
        "tensile": "tensile",
    },
    "See results, and check the machine": {
        "cache": "store",
        "report": "store",
        "doctor": "doctor",
    },
}
"""The headings of the help. Under each is a command, with the module that defines it."""
COMMANDS = {name: module for commands in TASKS.values() for name, module in commands.items()}


class _CommandsByTask(TyperGroup):
    """Lists commands under headings, and wraps the summaries that typer would cut short."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {"Commands": self.commands} if ctx.parent else TASKS
        for heading, names in sections.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name, self.commands[name].get_short_help_str(200)) for name in names]
                )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"autotune {__version__}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find the fastest correct config of a Triton or Gluon kernel."""


def build_app(wanted: str) -> typer.Typer:
    """Load only the wanted command, to start quickly. If it is unknown, load all, for the help."""
    app = typer.Typer(
        cls=_CommandsByTask,
        callback=_global_options,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        command = getattr(import_module(f"autotune.cli.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, cls=_CommandsByTask)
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
