import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.cli.destination import Destination
from autotune.cli.problems import show_demands
from autotune.errors import TuningError
from autotune.hipblaslt.capture import capture_into
from autotune.inputs.logs import is_log_text, log_text
from autotune.programs.workloads import STOP_SIGNALS, signals_held
from autotune.terminal import progress


def capture(
    command: arguments.Command,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, a new gemms.log.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Run a workload, and log the GEMMs that it asks of hipBLASLt. Ctrl-C keeps what was seen."""
    if output:
        destination = Destination(output, is_log_text)
    else:  # An earlier capture may be of another workload.
        destination = Destination(Path("gemms.log"), lambda text: False, is_default=True)
    # A hang-up often comes twice, and the second must not fall between the workload and the write.
    with signals_held(*STOP_SIGNALS), _folder_kept_on_failure() as folder:
        captured = capture_into(folder, command)
        if captured.demands:
            try:
                progress(f"wrote {destination.write(log_text(captured.demands))}")
            finally:
                show_demands(captured.demands, json)
    if not captured.demands:
        raise TuningError(f"nothing was captured: {captured.why_empty}")
    if captured.status:
        raise TuningError(f"the workload failed with exit status {captured.status}")


@contextmanager
def _folder_kept_on_failure() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="autotune-"))
    try:
        yield folder
    except BaseException:
        if any(folder.iterdir()):
            progress(f"the workload's own logs are kept; name them as {folder}/*.log")
        else:
            folder.rmdir()
        raise
    shutil.rmtree(folder, ignore_errors=True)
