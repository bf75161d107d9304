"""The commands that search a kernel's space, `tune` and `compare`, and those that study it.

Each reads its arguments before it imports its job, because that import loads torch and Triton.
"""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autotune import settings
from autotune.cli import arguments, gemm_views
from autotune.cli.arguments import Destination, GemmFlags, SearchFlags, ShapeFlags, with_flags
from autotune.cli.view import REPLAY, Row, Time, View, display, json_fields, provenance, source_of
from autotune.device.fork_server import start_helpers
from autotune.errors import InputError, TuningError
from autotune.inputs.gemm import Demand
from autotune.inputs.reading import read_baseline
from autotune.inputs.rows import Shape
from autotune.jobs.job import TuneOptions, load_torch
from autotune.jobs.results import StoredComparison
from autotune.jobs.run import run_and_join, run_job
from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.replay import Replay, Replayer, read_landscape
from autotune.space.values import show
from autotune.spaces import FOLDER
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import peak_rates
from autotune.terminal import duration

if TYPE_CHECKING:  # These load torch and Triton.
    from autotune.jobs.tune import TunedShape

COMPUTE_BOUND = 100
"""The operations per byte above which a rate is shown in TFLOPS rather than GB/s."""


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
        display(json, map(tuned_json, tuned), tuned_views(tuned))

    run_and_join(TuneJob(kernel, options, whole_buckets), items, show, ray)


def tuned_views(shapes: Sequence["TunedShape"]) -> Iterator[View]:
    """Yield a table of the winners' times, and then one of their configs."""
    has_several_kernels = len({tuned.problem.kernel for tuned in shapes}) > 1
    names = dict.fromkeys(name for tuned in shapes for name in tuned.rivals) or ["library"]
    times: list[Row] = []
    winners: list[Row] = []
    notes = []
    for tuned in shapes:
        result, rivals = tuned.result, dict[str, object]()
        for name in names:
            gain = tuned.rivals.get(name)
            rivals |= {f">{name}": gain and duration(gain.baseline_us), f"vs {name}": gain}
        label = f"{tuned.problem.kernel} {tuned.shape}" if has_several_kernels else str(tuned.shape)
        times.append(
            {
                "shape": label,
                ">time": Time(result.us, result.spread),
                ">rate": _rate_text(tuned),
                f"vs {result.against}": result.gain or "start not timed",
                **rivals,
                ">tuned in": f"{result.seconds:.1f} s" if tuned.is_fresh else "stored",
            }
        )
        winners.append({"shape": label, "winner": show(result.config)})
        notes += [f"{label}: {remark}" for remark in result.remarks]
    yield View(where=provenance(*(tuned.problem for tuned in shapes)), rows=times)
    yield View(rows=winners, notes=notes)


def tuned_json(tuned: "TunedShape") -> dict[str, Any]:
    return {
        "kernel": tuned.problem.kernel,
        "shape": tuned.shape.sizes,
        "regime": tuned.problem.regime,
        "source": source_of(tuned.problem),
        "device": tuned.problem.device,
        "triton": tuned.problem.triton,
        "raced": tuned.is_fresh,
        **_rates(tuned),
        **json_fields(tuned.result, but=("space", "specialisation", "kernels", "shape")),
        "name": tuned.shape.name,
        "rivals": tuned.rivals,
    }


def _rates(tuned: "TunedShape") -> dict[str, float | None]:
    """A rate above the GPU's peak is None: it counts work not done, such as an idle expert's."""
    problem, work, us = tuned.problem, tuned.work, tuned.result.us or math.inf
    rates = {"tflops": work.flops / us / 1e6, "gbps": work.bytes / us / 1e3}
    peaks = peak_rates(problem.arch, problem.device, work.operand_bits)
    return {
        name: rate if source_of(problem) == "device" and 0 < rate <= peak else None
        for (name, rate), peak in zip(rates.items(), peaks, strict=True)
    }


def _rate_text(tuned: "TunedShape") -> str | None:
    rates = _rates(tuned)
    if rates["tflops"] and tuned.work.flops > COMPUTE_BOUND * tuned.work.bytes:
        return f"{rates['tflops']:.1f} TFLOPS"
    return f"{rates['gbps']:.0f} GB/s" if rates["gbps"] else None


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
    display(json, map(replay_json, replays), replay_view(replays))


def replay_view(replays: Sequence[Replay]) -> View:
    ratios = [replay.time / replay.best_time for replay in replays]
    rows = [
        {
            "problem": replay.problem,
            ">tried": f"{replay.tried} of {replay.points}",
            ">time": duration(replay.time),
            "vs start": (replay.descent.gain or "start fails") if replay.descent else "predicted",
            ">over the best": f"{ratio:.3f}x",
            "pick": replay.pick,
        }
        for replay, ratio in zip(replays, ratios, strict=True)
    ]
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    summary = f"Picks take {mean:.3f}x the best recorded time (geomean), and {worst:.3f}x at worst."
    return View(where=REPLAY, rows=rows, summary=summary)


def replay_json(replay: Replay) -> dict[str, Any]:
    return {
        "problem": replay.problem,
        "source": "replay",
        "best": replay.pick.data,
        "tried": replay.tried,
        "points": replay.points,
        "us": replay.time,
        "best_recorded_us": replay.best_time,
        "trajectory": replay.descent.rounds if replay.descent else [],
    }
