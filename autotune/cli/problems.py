from collections.abc import Sequence

from autotune.cli import arguments
from autotune.hipblaslt.demand import Demand
from autotune.report.gemms import demand_json, print_demands
from autotune.report.terminal import print_json


def problems(
    sources: arguments.Gemms,
    dtype: arguments.ListDtype = "bf16",
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    json: arguments.Json = False,
) -> None:
    """Show the GEMMs in logs or lists of shapes, the most called first."""
    show_demands(arguments.demands_from(sources, dtype, layout)[:top], json)


def show_demands(demands: Sequence[Demand], json: bool) -> None:
    if json:
        print_json([demand_json(demand) for demand in demands])
    else:
        print_demands(demands)
