"""The commands that work on one Triton kernel.

`tune` and `compare` search its space. `record` and `replay` study the space. `recheck` serves
someone who is editing the kernel.

Each checks its arguments before it imports its job, because that import loads torch and Triton.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from autotune import settings
from autotune.cli import arguments, gemm_views, tuning_views
from autotune.cli.arguments import Destination, GemmFlags, SearchFlags, ShapeFlags, with_flags
from autotune.cli.view import View, display
from autotune.device.fork_server import start_helpers
from autotune.errors import InputError, TuningError
from autotune.inputs.gemm import Demand
from autotune.inputs.reading import read_baseline
from autotune.inputs.rows import Shape
from autotune.jobs.job import TuneOptions, load_torch
from autotune.jobs.results import TOLERANCE, Rechecked, StoredComparison
from autotune.jobs.run import run_and_join, run_job
from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.replay import Replayer, read_landscape
from autotune.spaces import FOLDER
from autotune.store.records import Record
from autotune.store.store import Store, read_table


@with_flags
def tune(
    kernel: arguments.Kernel,
    shapes: ShapeFlags,
    search: SearchFlags,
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
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Tune a kernel over shapes, and store the winners."""
    items = shapes.read()
    options = replace(search.read_with(shapes), retune=retune, recompile=recompile)
    if baseline and re.search(r"\.py(:\w+)?$", baseline):  # Each worker imports it for itself.
        options = replace(options, baseline=str(Path(baseline).absolute()))
    elif baseline is not None:
        options = replace(options, baseline=read_baseline(Path(baseline)))
    if ray is None:
        _start_helpers_if_needed(kernel, [shape.sizes for shape in items], options)
    load_torch()

    from autotune.jobs.tune import TunedShape, TuneJob

    def show(tuned: list[TunedShape]) -> None:
        display(json, map(tuning_views.tuned_json, tuned), tuning_views.tuned_views(tuned))

    run_and_join(TuneJob(kernel, options, whole_buckets), items, show, ray)


@with_flags
def compare(
    gemms: GemmFlags,
    search: SearchFlags,
    kernel: Annotated[
        str, typer.Option(help="A bundled kernel, or FILE.py:FUNCTION, your own f(a, b).")
    ] = "gemm",
    retune: arguments.Retune = False,
    csv: Annotated[Path | None, typer.Option(help="Also write the table here.")] = None,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Time tuned Triton beside the vendor's library, and beside what `race` found."""
    items: Sequence[Demand | Shape]
    if kernel == "gemm" or ":" in kernel:  # Each GEMM carries its own dtype and layout.
        items, options = gemms.read(), search.read(retune=retune)
    else:
        items, layout = gemms.read_as_shapes(), None if gemms.layout == "NT" else gemms.layout
        options = search.read(retune=retune, dtype=gemms.dtype, layout=layout)
    destination = Destination(csv, gemm_views.is_comparisons_csv) if csv else None
    if ray is None:
        sizes = [item.sizes if isinstance(item, Shape) else item.gemm.torch_sizes for item in items]
        _start_helpers_if_needed(kernel, sizes, options)
    load_torch()

    from autotune.jobs.tune import CompareJob

    def show(found: list[StoredComparison]) -> None:
        try:
            if destination:
                destination.write(gemm_views.comparisons_csv(found))
        finally:
            views = gemm_views.comparison_views(found)
            display(json, map(gemm_views.comparison_json, found), views)

    comparisons = run_job(CompareJob(kernel, options), items, show, ray)
    if failed := sum(comparison.status == "failed" for comparison in comparisons):
        raise TuningError(f"{failed} of {len(comparisons)} comparisons failed")


@with_flags
def record(
    kernel: arguments.Kernel,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .csv or .csv.gz to add to.")],
    shapes: ShapeFlags,
    space: arguments.SpaceFile = None,
    samples: Annotated[int, typer.Option(min=1, help="Timings of each config.")] = 5,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Time every config of a space, for `replay`. A stopped run resumes."""
    items, options = shapes.read(), SearchFlags(space, isolate=isolate).read_with(shapes)

    from autotune.jobs.survey import RecordJob

    run_job(job := RecordJob(kernel, options, output, samples), items)
    summary, rows = [], []
    for problem, recording in job.writer.landscape.items():
        points, failed = len(recording.timings), [*recording.timings.values()].count(())
        summary.append({"problem": problem, "points": points, "failed": failed})
        rows.append({"problem": problem, ">points": points, ">failed": failed})
    display(json, summary, View(rows=rows))


def replay(
    file: Annotated[
        Path | None, typer.Argument(help="What `record` wrote. By default, an H100's GEMM.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=0, help="Configs to try for each problem. With 0, it is predicted."),
    ] = None,
    history: Annotated[
        Path | None, typer.Option(help="Recorded timings of other shapes, to search first.")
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
    for problem, recording in earlier.items():
        if problem not in landscape:
            replayer.search(problem, recording, Budget(DEFAULT_CONFIGS))
    if budget == 0:
        replays = [replayer.predict(problem, landscape[problem]) for problem in landscape]
    else:
        limit = Budget(budget) if budget else None
        replays = [replayer.search(problem, landscape[problem], limit) for problem in landscape]
    display(json, map(tuning_views.replay_json, replays), tuning_views.replay_view(replays))


@with_flags
def recheck(
    kernel: arguments.Kernel,
    table: Annotated[Path, typer.Option(metavar="FILE", help="What `cache export` wrote.")],
    shapes: ShapeFlags,
    search: SearchFlags,
    update: Annotated[
        bool, typer.Option("--update", help="Rewrite the table, tuning only what needs it.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(help="The share of a lead that may be lost, beyond the noise.")
    ] = TOLERANCE,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a summary here.")
    ] = None,
    target: arguments.CompileFor = None,
    json: arguments.Json = False,
) -> None:
    """Check that a table's winners are still found, and still compile, fit, agree and win.

    Without SHAPE, the shapes are those that the table was tuned for.
    """
    if not shapes.shapes and (shapes.tp or shapes.batch):
        raise InputError("--tp and --batch are for a model's config.json, and no shape names one")
    named, options = shapes.read() if shapes.shapes else None, search.read_with(shapes, target)
    read_table(table)  # This refuses a bad table at once.
    if markdown and markdown.exists() and markdown.samefile(table):
        raise InputError(f"--markdown would replace the table, {table}")
    destination = None
    # Each command of a GitHub step appends to the step's one summary. Any other file is replaced.
    if markdown and markdown != Path(os.environ.get("GITHUB_STEP_SUMMARY", "")):
        destination = Destination(markdown, tuning_views.is_recheck_markdown)
    start_helpers(search.isolate and target is None)
    load_torch()

    from autotune.jobs.recheck import RecheckJob, run_recheck

    def show(rows: list[Rechecked]) -> None:
        try:
            if destination:
                destination.write(tuning_views.recheck_markdown(rows))
            elif markdown:
                with markdown.open("a", encoding="utf-8") as summary:
                    gap = "\n" if summary.tell() else ""
                    summary.write(gap + tuning_views.recheck_markdown(rows))
        finally:
            display(json, rows, tuning_views.recheck_view(rows))

    rows = run_recheck(RecheckJob(kernel, options, table, named, tolerance, update), show)
    if failed := sum(not row.passes for row in rows):
        raise TuningError(f"{failed} of {len(rows)} winners in {table} do not pass")


def _start_helpers_if_needed(
    kernel: str, sizes: list[dict[str, int]], options: TuneOptions
) -> None:
    """Start the compile and sandbox servers early, if the store's file names foretell a search."""
    names = " ".join(path.name for path in Store().paths(Record.PATTERN))
    # The bundled kernels' keys hold N and K as they are. A user's key could be anything.
    exact = [] if ":" in kernel else [shape for shape in sizes if shape.keys() >= {"N", "K"}]
    is_new = not names or any("N={N},K={K}".format(**shape) not in names for shape in exact)
    retunes = options.retune or options.recompile or settings.retune()
    if not settings.frozen() and (retunes or (is_new and not settings.table())):
        start_helpers(bool(options.isolate))
