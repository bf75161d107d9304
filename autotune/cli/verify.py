import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.errors import InputError, TuningError
from autotune.report.results import print_uses, use_json
from autotune.report.terminal import print_json
from autotune.settings import USAGE_LOG
from autotune.store.usage import read_uses


def verify(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The workload.")],
    json: arguments.Json = False,
) -> None:
    """Run a workload, and show which keys hit and missed. Fails if it used no tuned config."""
    with tempfile.NamedTemporaryFile(prefix="autotune-") as log:
        environment = os.environ | {USAGE_LOG: log.name}
        try:
            status = subprocess.call(command, env=environment, stdout=sys.stderr)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        uses = read_uses(Path(log.name))
    if json:
        print_json([use_json(use) for use in uses])
    elif uses:
        print_uses(uses)
    if status != 0:
        raise TuningError(f"the workload failed with exit status {status}")
    if not any(use.is_tuned for use in uses):
        cause = (
            "every key missed" if uses else "it called no kernel that has configs to choose from"
        )
        raise TuningError(f"the workload used no tuned config: {cause}")
