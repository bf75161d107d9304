from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.race_task import Raced, RaceTask
from autotune.campaign.run import run_campaign
from autotune.cli import arguments
from autotune.errors import TuningError
from autotune.hipblaslt.program import SECONDS
from autotune.inputs.arguments import demands_from
from autotune.report.gemms import print_races, race_json
from autotune.terminal import print_json


def race(
    sources: arguments.Gemms,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    bench: arguments.BenchPath = None,
    dtype: arguments.ListDtype = None,
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    workspace: arguments.Workspace = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = SECONDS,
    device: arguments.Device = None,
    retune: arguments.Retune = False,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Race hipBLASLt's solutions for each GEMM, then check and replay the best."""
    demands = demands_from(sources, tp, batch, dtype, layout)[:top]
    device, limit = arguments.device_from(device, ray), arguments.workspace_from(workspace)

    def show(results: list[Raced]) -> None:
        if json:
            print_json([race_json(r) | {"count": d.count, "raced": new} for d, r, new in results])
        else:
            print_races([each.race for each in results])

    results = run_campaign(
        RaceTask(Path(), bench, device, seconds, limit, retune), demands, ray, show
    )
    if all(each.race.decision == "failed" for each in results):
        raise TuningError(f"no race could be decided: {results[0].race.notes[-1]}")
