from autotune.campaign.head_start import load_torch
from autotune.cli import arguments
from autotune.inputs.arguments import shapes_from
from autotune.report.explanations import print_explanations
from autotune.terminal import print_json


def explain(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    target: arguments.CompileFor = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Say what limits a kernel's winner, and what to try."""
    todo, chosen = shapes_from(shapes, None, None, dtype), arguments.space_from(space)
    limit = arguments.budget_from(budget, seconds)
    load_torch()

    from autotune.authoring import explain

    explain.explain(
        *(kernel, todo),
        target=target,
        space=chosen,
        dtype=dtype,
        layout=layout,
        budget=limit,
        isolate=isolate,
        show=print_json if json else print_explanations,
    )
