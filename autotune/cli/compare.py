from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.fleet.conduct import conduct
from autotune.campaign.standing import Standing
from autotune.cli import arguments
from autotune.errors import TuningError
from autotune.files.text import require_writable
from autotune.inputs.arguments import demands_from
from autotune.report.standings import print_standings, standing_json, write_csv
from autotune.runtime.processes import start_servers
from autotune.terminal import print_json


def compare(
    sources: arguments.Gemms,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    kernel: Annotated[
        str | None,
        typer.Option(help="FILE.py:FUNCTION, your own f(a, b), in place of the bundled GEMM."),
    ] = None,
    dtype: arguments.ListDtype = None,
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    space: arguments.SpaceFile = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    retune: arguments.Retune = False,
    isolate: arguments.Isolate = True,
    csv: Annotated[Path | None, typer.Option(help="Also write the table here.")] = None,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Time tuned Triton beside the vendor library, and beside a raced winner if one is stored."""
    demands = demands_from(sources, tp, batch, dtype, layout)[:top]
    limits = arguments.budget_from(budget, seconds)
    options = {"space": arguments.space_from(space), "budget": limits, "isolate": isolate}
    if csv is not None:
        require_writable(csv)
    if ray is None:
        start_servers(isolate)

    from autotune.campaign.compare import CompareTask
    from autotune.campaign.triton_task import locate_kernel

    def show(standings: list[Standing]) -> None:
        if csv is not None:
            write_csv(csv, standings)
        if json:
            print_json([standing_json(each) for each in standings])
        else:
            print_standings(standings)

    task = CompareTask(*locate_kernel(kernel or "gemm"), options, retune)
    standings = conduct(task, demands, ray, show)
    if failed := sum(standing.status == "failed" for standing in standings):
        raise TuningError(f"{failed} of {len(standings)} comparisons failed")
