from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.errors import InputError
from autotune.inputs.arguments import shapes_from
from autotune.report.probes import print_probe, probe_json
from autotune.space.product_domain import ProductDomain
from autotune.space.yaml_file import write_space
from autotune.targets import target_named
from autotune.terminal import print_json, progress


def probe(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    target: Annotated[str, typer.Option(help="gfx942, gfx950, gfx1201, sm_90...")] = "gfx942",
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    limit: Annotated[int, typer.Option(min=1, help="Configs to compile, from the start.")] = 64,
    knobs: Annotated[
        bool, typer.Option("--knobs", help="Move one knob at a time, and say what each does.")
    ] = False,
    narrow: Annotated[
        Path | None, typer.Option(help="Do as --knobs, and write what is left of the space here.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Compile a kernel's space for a target, with no GPU, and show what is dropped and why."""
    todo, gpu = shapes_from(shapes, tp, batch, dtype), target_named(target)
    chosen_space = arguments.space_from(space)

    from autotune.campaign.probing import probe_shape
    from autotune.ops.workload import load_workload

    workload = load_workload(kernel, dtype, layout, space=chosen_space)
    found = []
    for shape in todo:
        progress(f"compiling {kernel} {shape.text} for {gpu.arch}")
        for each in probe_shape(workload, shape, gpu, limit, knobs or narrow is not None):
            found.append((shape, each))
            if not json:
                print_probe(shape, each)
    if json:
        print_json([probe_json(shape, each) for shape, each in found])
    if narrow is not None:
        last = found[-1][1]
        if len(found) > 1 or not isinstance(last.domain, ProductDomain):
            raise InputError("--narrow writes the space of one kernel for one shape")
        write_space(narrow, last.domain, {axis: knob.values for axis, knob in last.knobs.items()})
        progress(f"wrote {narrow}")
