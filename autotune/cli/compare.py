from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.standing import Standing
from autotune.cli import arguments
from autotune.errors import TuningError
from autotune.files import require_writable
from autotune.report.results import show_round
from autotune.report.standings import print_standings, standing_json, write_csv
from autotune.report.terminal import print_json, progress


def compare(
    sources: arguments.Gemms,
    kernel: Annotated[
        str | None,
        typer.Option(help="FILE.py:FUNCTION, your own f(a, b), in place of the bundled GEMM."),
    ] = None,
    dtype: arguments.ListDtype = "bf16",
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    space: arguments.SpaceFile = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    retune: arguments.Retune = False,
    isolate: arguments.Isolate = True,
    csv: Annotated[Path | None, typer.Option(help="Also write the table here.")] = None,
    json: arguments.Json = False,
) -> None:
    """Time tuned Triton beside the vendor library, and beside a raced winner if one is stored."""
    demands = arguments.demands_from(sources, dtype, layout)[:top]
    overrides = {"space": arguments.space_from(space), "isolate": isolate}
    limits = arguments.budget_from(budget, seconds)
    if csv is not None:
        require_writable(csv)

    from autotune.campaign.compare import Comparer
    from autotune.campaign.vendor import forget_deployments
    from autotune.runtime.race import Effort

    forget_deployments()
    comparer = Comparer(kernel, Effort(retune, on_round=show_round), budget=limits, **overrides)
    standings: list[Standing] = []
    try:
        for number, demand in enumerate(demands, 1):
            progress(f"[{number}/{len(demands)}] {demand.name or demand.gemm}")
            standings.append(comparer.compare(demand))
            if csv is not None:
                write_csv(csv, standings, comparer.target)
    finally:  # What was measured is shown, whatever ends the run.
        if standings and json:
            print_json([standing_json(each, comparer.target) for each in standings])
        elif standings:
            print_standings(standings, comparer.target, comparer.vendor.name)
    if failed := sum(standing.status == "failed" for standing in standings):
        raise TuningError(f"{failed} of {len(standings)} comparisons failed")
