from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.inputs.arguments import shapes_from
from autotune.terminal import print_json, print_table, progress


def record(
    kernel: arguments.Kernel,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .csv or .csv.gz to add to.")],
    shapes: arguments.Shapes = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    samples: Annotated[int, typer.Option(min=1, help="Timings of each config.")] = 5,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Time every config of a space, as a landscape for `replay`. A stopped run resumes."""
    todo, chosen_space = shapes_from(shapes, tp, batch, dtype), arguments.space_from(space)

    from autotune.campaign.landscapes import LandscapeWriter
    from autotune.ops.workload import load_workload

    workload = load_workload(kernel, dtype, layout, space=chosen_space, isolate=isolate)
    writer = LandscapeWriter(output, samples, lambda name, n, of: progress(f"{name}: {n} of {of}"))
    for shape in todo:
        writer.add(workload, shape)
    summary = [
        {"problem": name, "points": len(r.timings), "failed": [*r.timings.values()].count(())}
        for name, r in writer.landscape.items()
    ]
    if json:
        print_json(summary)
    else:
        print_table(["problem", ">points", ">failed"], (list(row.values()) for row in summary))
