"""`autotune run`: it starts a user's program with Triton patched."""

import os
import signal
from typing import Annotated

import typer

from autotune import settings
from autotune.cli import arguments
from autotune.errors import InputError
from autotune.programs import PATCH, startup_variables
from autotune.space.knobs import NamedKnob


def run(
    command: arguments.Command,
    tunes_all: Annotated[
        bool, typer.Option("--all", help="Also tune the kernels that have no tuner.")
    ] = False,
    knob: Annotated[
        list[str] | None,
        typer.Option(metavar="KERNEL:NAME[=V,V...]", help="Tune this constexpr of such a kernel."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Run a program unedited, and tune its Triton kernels."""
    for read_setting in settings.CHECKED:  # A bad value is refused before the program starts.
        read_setting()
    variables = startup_variables(os.environ, PATCH, "json" if json else "text")
    if tunes_all:
        variables[settings.ALL] = "1"
    if knob:
        for text in knob:
            NamedKnob.parse(text)
        variables[settings.KNOBS] = "\n".join(" ".join(text.split()) for text in knob)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The program takes this process's place, so its signals and exit status are its own.
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
