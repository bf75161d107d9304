from typing import Annotated

import typer

from autotune.campaign.head_start import load_torch, start_helpers_if_needed
from autotune.campaign.run import run_campaign
from autotune.cli import arguments
from autotune.inputs.arguments import shapes_from
from autotune.report.records import print_tuned, tuned_json
from autotune.terminal import print_json


def tune(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="What you run today: a config or a table by size in JSON, or FILE.py:FUNCTION.",
        ),
    ] = None,
    whole_buckets: Annotated[
        bool,
        typer.Option("--whole-buckets", help="Also tune other sizes of a bucket that need it."),
    ] = False,
    retune: arguments.Retune = False,
    recompile: Annotated[
        bool, typer.Option("--recompile", help="Tune again, and bypass Triton's binary cache.")
    ] = False,
    isolate: arguments.Isolate = True,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Tune a kernel over shapes, and store the winners."""
    todo = shapes_from(shapes, tp, batch, dtype)
    options = {
        "dtype": dtype,
        "layout": layout,
        "isolate": isolate,
        "space": arguments.space_from(space),
        "budget": arguments.budget_from(budget, seconds),
        "baseline": arguments.baseline_from(baseline),
    }
    if ray is None:
        start_helpers_if_needed(
            kernel, (shape.sizes for shape in todo), retune or recompile, isolate
        )
    load_torch()

    from autotune.campaign.triton_task import locate_kernel
    from autotune.campaign.tune_task import TunedShape, TuneTask

    def show(outcomes: list[list[TunedShape]]) -> None:
        tuned = [each for outcome in outcomes for each in outcome]
        if json:
            print_json([tuned_json(each) for each in tuned])
        else:
            print_tuned(tuned)

    task = TuneTask(*locate_kernel(kernel), options, retune, recompile, whole_buckets)
    run_campaign(task, todo, ray, show)
