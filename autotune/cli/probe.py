from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.cli.destination import Destination
from autotune.errors import InputError
from autotune.inputs.arguments import batches_from, shapes_from
from autotune.inputs.models.entries import DEFAULT_BATCHES
from autotune.report.probes import print_probe, probe_json
from autotune.servers.listing import SERVERS, config_in, wanted_for_model
from autotune.space.product_domain import ProductDomain
from autotune.space.yaml_file import is_space_text, space_text
from autotune.targets import target_named
from autotune.terminal import print_json, progress


def probe(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    tp: arguments.Tp = None,
    ep: arguments.Ep = False,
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
    """Compile a kernel's space for a target, with no GPU, and show what is dropped and why.

    KERNEL may also be vllm, sglang or aiter, with a model's config.json as its shape.
    """
    gpu, chosen_space = target_named(target), arguments.space_from(space)
    how = gpu, limit, knobs or narrow is not None
    destination = Destination(narrow, is_space_text) if narrow else None
    if kernel in SERVERS:
        if len(shapes or ()) != 1 or dtype or layout:
            raise InputError(
                f"probe {kernel} takes one model's config.json, --tp, --ep and --batch"
            )
        wanted = wanted_for_model(config_in(Path(*shapes or ())), kernel, tp or 1, ep)
        batches = batches_from(batch) or DEFAULT_BATCHES

        from autotune.campaign.probing import probe_server

        probes = probe_server(wanted, batches, chosen_space, *how)
    else:
        if ep:
            raise InputError("--ep is for a server's kernels")
        todo = shapes_from(shapes, tp, batch, dtype)

        from autotune.campaign.probing import probe_shapes
        from autotune.ops.workload import load_workload

        probes = probe_shapes(load_workload(kernel, dtype, layout, space=chosen_space), todo, *how)
    found = []
    for shape, each in probes:
        found.append((shape, each))
        if not json:
            print_probe(shape, each)
    if json:
        print_json([probe_json(shape, each) for shape, each in found])
    if destination:
        last = found[0][1] if len(found) == 1 else None
        if last is None or not isinstance(last.domain, ProductDomain):
            raise InputError("--narrow writes the space of one kernel for one shape")
        narrowed = {axis: knob.values for axis, knob in last.knobs.items()}
        progress(f"wrote {destination.write(space_text(last.domain, narrowed))}")
