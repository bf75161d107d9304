from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.campaign.head_start import load_torch, start_helpers_if_needed
from autotune.campaign.run import run_campaign
from autotune.cli import arguments
from autotune.cli.destination import Destination
from autotune.errors import TuningError
from autotune.inputs.arguments import demands_from, shapes_from
from autotune.inputs.demand import Demand
from autotune.inputs.shape import Shape
from autotune.ops.comparison import StoredComparison
from autotune.report.comparisons import comparison_json, csv_text, is_csv_text, print_comparisons
from autotune.terminal import print_json


def compare(
    sources: arguments.Gemms,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    kernel: Annotated[
        str, typer.Option(help="A bundled kernel, or FILE.py:FUNCTION, your own f(a, b).")
    ] = "gemm",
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
    limits = arguments.budget_from(budget, seconds)
    options: dict[str, Any] = {
        "space": arguments.space_from(space),
        "budget": limits,
        "isolate": isolate,
    }
    items: Sequence[Demand | Shape]
    if kernel == "gemm" or ":" in kernel:
        items = demands_from(sources, tp, batch, dtype, layout)[:top]
    else:
        items = shapes_from(sources, tp, batch, dtype)[:top]
        options |= {"dtype": dtype, "layout": None if layout == "NT" else layout}
    destination = Destination(csv, is_csv_text) if csv else None
    if ray is None:
        sizes = (each.sizes if isinstance(each, Shape) else each.gemm.torch_sizes for each in items)
        start_helpers_if_needed(kernel, sizes, retune, isolate)
    load_torch()

    from autotune.campaign.compare_task import CompareTask
    from autotune.campaign.triton_task import locate_kernel

    def show(comparisons: list[StoredComparison]) -> None:
        try:
            if destination:
                destination.write(csv_text(comparisons))
        finally:
            if json:
                print_json([comparison_json(each) for each in comparisons])
            else:
                print_comparisons(comparisons)

    task = CompareTask(*locate_kernel(kernel), options, retune)
    comparisons = run_campaign(task, items, ray, show)
    if failed := sum(comparison.status == "failed" for comparison in comparisons):
        raise TuningError(f"{failed} of {len(comparisons)} comparisons failed")
