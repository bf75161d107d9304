from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli import arguments
from autotune.cli.arguments import Destination
from autotune.cli.gemm_views import comparison_json, csv_text, is_csv_text, print_comparisons
from autotune.cli.tuning_views import (
    print_probe,
    print_replays,
    print_tuned,
    probe_json,
    replay_json,
    tuned_json,
)
from autotune.errors import InputError, TuningError
from autotune.inputs.gemm import Demand
from autotune.inputs.models import DEFAULT_BATCHES
from autotune.inputs.reading import batches_from, demands_from, shapes_from
from autotune.inputs.shape import Shape
from autotune.jobs.job import load_torch, start_helpers_if_needed
from autotune.jobs.run import run_campaign
from autotune.ops.comparison import StoredComparison
from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.replay import Replayer, read_landscape
from autotune.servers.listing import SERVERS, config_in, wanted_for_model
from autotune.space.domain import ProductDomain
from autotune.space.space import is_space_text, space_text
from autotune.spaces import FOLDER
from autotune.targets import target_named
from autotune.terminal import print_json, print_table, progress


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

    from autotune.jobs.tune import TunedShape, TuneTask, locate_kernel

    def show(outcomes: list[list[TunedShape]]) -> None:
        tuned = [each for outcome in outcomes for each in outcome]
        if json:
            print_json([tuned_json(each) for each in tuned])
        else:
            print_tuned(tuned)

    task = TuneTask(*locate_kernel(kernel), options, retune, recompile, whole_buckets)
    run_campaign(task, todo, ray, show)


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

    from autotune.jobs.tune import CompareTask, locate_kernel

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

        from autotune.jobs.survey import probe_server

        probes = probe_server(wanted, batches, chosen_space, *how)
    else:
        if ep:
            raise InputError("--ep is for a server's kernels")
        todo = shapes_from(shapes, tp, batch, dtype)

        from autotune.jobs.survey import probe_shapes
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

    from autotune.jobs.survey import LandscapeWriter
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


def replay(
    file: Annotated[
        Path | None, typer.Argument(help="A landscape. By default, a small one from an H100.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=0, help="Configs to try for each problem. With 0, it is predicted."),
    ] = None,
    history: Annotated[
        Path | None, typer.Option(help="A landscape whose other problems are searched first.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Picks which recorded timings the search sees.")] = 0,
    json: arguments.Json = False,
) -> None:
    """Run the search on recorded timings, with no GPU."""
    landscape = read_landscape(file or FOLDER / "gemm_H100.csv.gz")
    earlier = read_landscape(history) if history else {}
    if budget == 0 and earlier.keys() <= landscape.keys():
        raise InputError("--budget 0 predicts, which takes a --history of other problems")
    replayer = Replayer(seed)
    for problem in earlier:
        if problem not in landscape:
            replayer.search(problem, earlier[problem], Budget(DEFAULT_CONFIGS))
    limit = Budget(budget) if budget else None
    replays = [
        replayer.predict(*each) if budget == 0 else replayer.search(*each, limit)
        for each in landscape.items()
    ]
    if json:
        print_json([replay_json(each) for each in replays])
    else:
        print_replays(replays)
