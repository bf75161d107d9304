from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.report.results import print_tuned, show_round, tuned_json
from autotune.report.terminal import print_json, progress


def tune(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    retune: arguments.Retune = False,
    recompile: Annotated[
        bool, typer.Option("--recompile", help="Race again, and bypass Triton's binary cache.")
    ] = False,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Tune a kernel over shapes, and store the winners."""
    todo = arguments.shapes_from(shapes)
    limits = arguments.budget_from(budget, seconds)
    chosen_space = arguments.space_from(space)

    from autotune.campaign.tune import tune_shape
    from autotune.campaign.workload import load_workload
    from autotune.runtime.race import Effort

    workload = load_workload(
        kernel, dtype, layout, space=chosen_space, budget=limits, isolate=isolate
    )
    effort = Effort(retune, recompile, show_round)
    for shape in todo:
        workload.arguments(shape, "cuda")  # A bad last shape should not wait for the others.
    tuned = []
    for number, shape in enumerate(todo, 1):
        progress(f"[{number}/{len(todo)}] {kernel} {shape}")
        tuned += tune_shape(workload, shape, effort)
    if json:
        print_json([tuned_json(each) for each in tuned])
    else:
        print_tuned(tuned)
