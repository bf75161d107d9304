"""`autotune verify`: it shows which of our results a program uses, and what they gain."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, cast, get_args

import typer
from msgspec import to_builtins

from autotune.amd.deploy import Engagement, exported_files
from autotune.cli import arguments
from autotune.cli.gemm_views import engagement_json, engagement_view
from autotune.cli.model import reads_view
from autotune.cli.view import Row, View, display
from autotune.errors import InputError, TuningError, unknown_name
from autotune.inputs.metric import Direction, Metric
from autotune.jobs.verify import JudgedMetric, Trial, Usage, observe, run_in_turns
from autotune.search.verdict import RUNS_CONFIDENCE, Gain
from autotune.servers.output import FileRead
from autotune.space.values import show
from autotune.store.misses import Use

USUAL_REPEAT = 5


def verify(
    command: arguments.Command,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REGEX",
            help="Run with and without our results, and judge the printed figure that the first "
            "group matches. May be repeated.",
        ),
    ] = None,
    repeat: Annotated[
        int | None, typer.Option(min=2, help=f"Runs of each kind. By default {USUAL_REPEAT}.")
    ] = None,
    better: Annotated[
        list[str] | None,
        typer.Option(help="lower or higher, once for each metric. By default its unit decides."),
    ] = None,
    exported: Annotated[
        list[Path] | None,
        typer.Option(help="By default what the environment names, or else the last export."),
    ] = None,
    fail_on_miss: Annotated[
        bool, typer.Option("--fail-on-miss", help="Fail if any key had no stored winner.")
    ] = False,
    json: arguments.Json = False,
) -> None:
    """Run a workload, and show whether it uses the tuned configs, solutions and files."""
    if not metric and (repeat or better):
        raise InputError("--repeat and --better need a --metric")
    files = exported_files(exported or [], command)
    require_used = partial(_require_used, fail_on_miss=fail_on_miss)
    if metric:
        metrics = _metrics(metric, better or [])
        trial = run_in_turns(command, metrics, repeat or USUAL_REPEAT, files, require_used)
        display(json, _trial_json(trial), _trial_view(trial))
        return

    usage = _without_others_files(observe(command, os.environ, files))
    lookups = [{**to_builtins(use), "hit": use.lookup == "hit"} for use in usage.uses]
    views = [_lookups_view(usage.uses), engagement_view(usage.gemms), reads_view(usage.reads)]
    display(json, [*lookups, *map(engagement_json, usage.gemms), *usage.reads], views)
    if usage.status:
        raise TuningError(f"the workload failed with exit status {usage.status}")
    require_used(usage)


def _metrics(patterns: Sequence[str], better: Sequence[str]) -> list[Metric]:
    if not better:
        return list(map(Metric, patterns))
    if unknown := [word for word in better if word not in get_args(Direction)]:
        raise InputError(f"--better: {unknown_name('direction', unknown[0], get_args(Direction))}")
    if len(better) != len(patterns):
        raise InputError("give --better once for each --metric, in the same order")
    return list(map(Metric, patterns, cast(Sequence[Direction], better)))


def _without_others_files(usage: Usage) -> Usage:
    """Leave out a server's files if they were written for another workload."""
    is_for_another = usage.winners and not any(read.opened for read in usage.reads)
    return replace(usage, reads=[]) if is_for_another else usage


def _require_used(usage: Usage, fail_on_miss: bool) -> None:
    if fail_on_miss:
        _require_hits(usage.uses)
    _require_files_used(usage.gemms, _without_others_files(usage).reads)
    if not (usage.reads or usage.winners):
        no_kernel = "it called no kernel with configs to choose from"
        cause = "every key missed" if usage.uses else no_kernel
        no_gemm = ", and no exported GEMM" if usage.gemms else ""
        raise TuningError(f"the workload used no tuned config: {cause}{no_gemm}")


def _require_hits(uses: Sequence[Use]) -> None:
    if missed := [use for use in uses if use.lookup != "hit"]:
        first, reason = missed[0], missed[0].reason or "it was left to Triton's tuner"
        raise TuningError(
            f"{len(missed)} of {len(uses)} lookups missed; the first, "
            f"{first.kernel} {show(first.key)}, because {reason}"
        )


def _require_files_used(gemms: Sequence[Engagement], reads: Sequence[FileRead]) -> None:
    if unread := [read for read in reads if read.status != "read"]:
        raise TuningError(
            f"the server did not read {len(unread)} of {len(reads)} files; unless it runs another "
            f"backend, it needs: {unread[0].install}"
        )
    if ignored := [gemm for gemm in gemms if gemm.status == "ignored"]:
        raise TuningError(
            f"{len(ignored)} GEMM(s) did not run the solution in {ignored[0].file}: the workload "
            "may not be told of the file, may load another build of hipBLASLt, or may call it by "
            "a path that skips the file"
        )
    if any(gemm.status == "not logged" for gemm in gemms):
        raise TuningError("this hipBLASLt does not log which solution ran; that came with ROCm 6.4")


_LOOKUPS = {
    "hit": "hit",
    "raced": "missed, then tuned",
    "predicted": "MISSED, used a predicted config",
    "nearest": "MISSED, used the nearest winner",
    "untuned": "MISSED, ran untuned",
    "triton": "left to Triton's tuner",
}


def _lookups_view(uses: Sequence[Use]) -> View:
    rows = [
        {
            "kernel": use.kernel,
            "key": show(use.key),
            "device": use.device,
            "lookup": _LOOKUPS[use.lookup],
            "config": show(use.config),
        }
        for use in sorted(uses, key=lambda use: use.kernel)
    ]
    misses = [
        f"{use.kernel} {show(use.key)} missed because {use.reason}" for use in uses if use.reason
    ]
    return View(rows=rows, notes=list(dict.fromkeys(misses)))


def _trial_json(trial: Trial) -> dict[str, object]:
    """Of several metrics, a loss in any counts before a win, and the speed-up is the geomean."""
    verdicts = {judged.verdict for judged in trial.metrics}
    return {
        "verdict": next(verdict for verdict in ("slower", "faster", "tie") if verdict in verdicts),
        "speedup": statistics.geometric_mean(judged.speedup for judged in trial.metrics),
        "confidence": RUNS_CONFIDENCE,
        **asdict(trial),
    }


def _trial_view(trial: Trial) -> View:
    notes = {
        "Results compared": trial.compared,
        "NOT COMPARED, since they could not be hidden": trial.not_hidden,
        "Some keys had no stored winner": trial.missed,
        "Unset for the runs without": trial.unset,
        "In the runs without, these ran their baseline or else their start": trial.untuned,
    }
    runs = len(trial.metrics[0].with_results)
    return View(
        rows=[_metric_row(judged) for judged in trial.metrics],
        summary=f"Geomeans of {runs} runs each. A verdict has {RUNS_CONFIDENCE:.0%} confidence.",
        notes=[f"{note}: {', '.join(names)}" for note, names in notes.items() if names],
    )


def _metric_row(judged: JudgedMetric) -> Row:
    def mean(values: Sequence[float]) -> str:
        return f"{statistics.geometric_mean(values):.5g} {judged.unit}".strip()

    return {
        "metric": judged.metric,
        "better": judged.better,
        ">without": mean(judged.without_results),
        ">with": mean(judged.with_results),
        ">noise": f"{judged.noise:.1%}",
        "verdict": Gain("without", 0, judged.speedup, judged.noise, judged.verdict),
    }
