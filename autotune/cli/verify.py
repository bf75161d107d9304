"""`autotune verify`: it shows which of our results a program uses, and what they gain."""

import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Annotated, get_args

import typer
from msgspec import to_builtins

from autotune import programs
from autotune.amd.aiter import AITER_VARIABLE
from autotune.amd.deploy import Engagement, capture, engagements, exported_files
from autotune.amd.deployment_files import OVERRIDE_VARIABLE, TUNABLEOP_VARIABLE, DeploymentFile
from autotune.cli import arguments
from autotune.cli.gemm_views import engagement_json, engagement_view
from autotune.cli.model import reads_view
from autotune.cli.view import Row, View, display
from autotune.errors import InputError, TuningError, unknown_name
from autotune.inputs.metric import Direction, Metric
from autotune.programs import OFF, PATCH, startup_variables
from autotune.search.verdict import RUNS_CONFIDENCE, Gain, Verdict, judge_runs
from autotune.servers.output import FileRead, reads_watched
from autotune.settings import USAGE_LOG
from autotune.space.values import show
from autotune.store.misses import Use, read_uses
from autotune.store.store import Store
from autotune.terminal import progress

USUAL_REPEAT = 5
_FILE_VARIABLES = ("AUTOTUNE_TABLE", OVERRIDE_VARIABLE, TUNABLEOP_VARIABLE, AITER_VARIABLE)
_FOLDER_VARIABLES = ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR")
_LOOKUPS = {
    "hit": "hit",
    "raced": "missed, then tuned",
    "predicted": "MISSED, used a predicted config",
    "nearest": "MISSED, used the nearest winner",
    "untuned": "MISSED, ran untuned",
    "triton": "left to Triton's tuner",
}
_NOTES = {
    "compared": "Results compared",
    "not_hidden": "NOT COMPARED, since they could not be hidden",
    "missed": "Some keys had no stored winner",
    "unset": "Unset for the runs without",
    "untuned": "In the runs without, these ran their baseline or else their start",
}
"""The lists of names that `--metric` reports: the key of each in JSON, and its heading."""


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
        typer.Option(help="A file from `export`. By default the environment's, or else the last."),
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
    if metric:
        metrics, runs = _metrics(metric, better or []), repeat or USUAL_REPEAT
        _display_trial(json, *_run_in_turns(command, metrics, runs, files, fail_on_miss))
        return

    usage = _observe(command, os.environ, files)
    lookups = [{**to_builtins(use), "hit": use.lookup == "hit"} for use in usage.uses]
    views = [_lookups_view(usage.uses), engagement_view(usage.gemms), reads_view(usage.own_reads)]
    display(json, [*lookups, *map(engagement_json, usage.gemms), *usage.own_reads], views)
    if usage.status:
        raise TuningError(f"the workload failed with exit status {usage.status}")
    usage.require_used(fail_on_miss)


def _metrics(patterns: Sequence[str], better: Sequence[str]) -> list[Metric]:
    if unknown := [word for word in better if word not in get_args(Direction)]:
        raise InputError(f"--better: {unknown_name('direction', unknown[0], get_args(Direction))}")
    if better and len(better) != len(patterns):
        raise InputError("give --better once for each --metric, in the same order")
    return list(starmap(Metric, zip_longest(patterns, better)))


@dataclass(frozen=True)
class Usage:
    """What one run of a workload did with our results."""

    status: int | None
    """The exit status, or None if the user stopped the run."""
    uses: list[Use]
    gemms: list[Engagement]
    reads: list[FileRead]

    @property
    def winners(self) -> set[str]:
        """The kernels that ran a stored winner, and the exported files whose solutions ran."""
        files = {gemm.file for gemm in self.gemms if gemm.status == "engaged"}
        return files | {use.kernel for use in self.uses if use.is_tuned}

    @property
    def server_files(self) -> dict[str, Path]:
        """Our files that a server read, each with the path that it opened, which may be a copy."""
        return {read.file: Path(str(read.opened)) for read in self.reads if read.status == "read"}

    @property
    def results(self) -> set[str]:
        return self.winners | self.server_files.keys()

    @property
    def own_reads(self) -> list[FileRead]:
        """Leaves out a server's files if they were written for another workload."""
        return [] if self.winners and not any(read.opened for read in self.reads) else self.reads

    def require_used(self, fail_on_miss: bool) -> None:
        if fail_on_miss and (missed := [use for use in self.uses if use.lookup != "hit"]):
            first, reason = missed[0], missed[0].reason or "it was left to Triton's tuner"
            raise TuningError(
                f"{len(missed)} of {len(self.uses)} lookups missed; the first, "
                f"{first.kernel} {show(first.key)}, because {reason}"
            )
        if unread := [read for read in self.own_reads if read.status != "read"]:
            raise TuningError(
                f"the server did not read {len(unread)} of {len(self.reads)} files; unless it runs "
                f"another backend, it needs: {unread[0].install}"
            )
        if ignored := [gemm for gemm in self.gemms if gemm.status == "ignored"]:
            raise TuningError(
                f"{len(ignored)} GEMM(s) did not run the solution in {ignored[0].file}: the "
                "workload may not be told of the file, may load another build of hipBLASLt, or may "
                "call it by a path that skips the file"
            )
        if any(gemm.status == "not logged" for gemm in self.gemms):
            raise TuningError(
                "this hipBLASLt does not log which solution ran; that came with ROCm 6.4"
            )
        if not (self.reads or self.winners):
            no_kernel = "it called no kernel with configs to choose from"
            cause = "every key missed" if self.uses else no_kernel
            no_gemm = ", and no exported GEMM" if self.gemms else ""
            raise TuningError(f"the workload used no tuned config: {cause}{no_gemm}")


def _observe(
    command: Sequence[str],
    environment: Mapping[str, str],
    files: Sequence[DeploymentFile] = (),
    transcript: programs.Transcript | None = None,
) -> Usage:
    """Run a workload once. If there are exported `files`, hipBLASLt logs its calls."""
    with tempfile.NamedTemporaryFile(prefix="autotune-") as log:
        environment, gemms = {**environment, USAGE_LOG: log.name}, list[Engagement]()
        with reads_watched(environment, Store()) as files_read:
            if files:
                demands, status = capture(command, environment, transcript=transcript)
                gemms += engagements(files, demands)
            else:
                status = programs.run_workload(command, environment, transcript)
            return Usage(status, read_uses(Path(log.name)), gemms, files_read())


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


@dataclass(frozen=True)
class JudgedMetric:
    metric: str
    unit: str | None
    better: Direction | None
    with_results: list[float]
    without_results: list[float]
    speedup: float
    noise: float
    verdict: Verdict


class _Side:
    """The runs with our results, or those without."""

    def __init__(self, name: str, environment: dict[str, str], metrics: Sequence[Metric]) -> None:
        self.name, self.environment, self.usage = name, environment, Usage(None, [], [], [])
        self.samples = {metric: list[float]() for metric in metrics}

    def warm_up(self, command: Sequence[str], files: Sequence[DeploymentFile]) -> None:
        """Run once and take no sample. A first run is slow, since it compiles and checks."""
        progress(f"a first run {self.name} our results, which is not counted")
        self.usage, output = self._finished_run(command, files)
        for metric in self.samples:
            metric.read(output)  # A faulty expression should not cost a second run.

    def run(self, command: Sequence[str]) -> None:
        """Add a sample of each metric. hipBLASLt's log is off, since it would slow the run."""
        usage, output = self._finished_run(command)
        self.usage = replace(usage, gemms=self.usage.gemms)
        for metric, samples in self.samples.items():
            # One run's figures share a process, so they make one sample.
            samples.append(statistics.median(figures := metric.read(output)))
            shown = f"{samples[-1]:g} {metric.unit}".strip()
            shown += f" (the median of {len(figures)})" if figures[1:] else ""
            progress(f"run {len(samples)} {self.name} our results: {shown} for {metric.pattern}")

    def _finished_run(
        self, command: Sequence[str], files: Sequence[DeploymentFile] = ()
    ) -> tuple[Usage, str]:
        usage = _observe(command, self.environment, files, transcript := programs.Transcript())
        if usage.status is None:
            raise TuningError("stopped before the last run, so there is no verdict")
        if usage.status:
            ending = programs.describe_exit(usage.status, transcript.text)
            raise TuningError(f"the workload failed {self.name} our results, with {ending}")
        return usage, transcript.text


def _run_in_turns(
    command: Sequence[str],
    metrics: Sequence[Metric],
    repeat: int,
    files: Sequence[DeploymentFile],
    fail_on_miss: bool,
) -> tuple[list[JudgedMetric], dict[str, list[str]]]:
    """Run a workload `repeat` times with our results, and as often without them.

    Both sides are frozen, or a kernel with our decorator would fill the empty store and tie.
    """
    frozen = os.environ | {"AUTOTUNE_FROZEN": "1"}
    ours = _Side("with", frozen | startup_variables(frozen, PATCH, "text"), metrics)
    ours.warm_up(command, files)
    ours.usage.require_used(fail_on_miss)
    unset = _variables_naming_results(ours.usage)
    kept = {name: value for name, value in frozen.items() if name not in (*unset, PATCH)}
    with tempfile.TemporaryDirectory(prefix="autotune-") as empty_store:
        stock = _Side("without", kept | {OFF: "1", "AUTOTUNE_CACHE_DIR": empty_store}, metrics)
        stock.warm_up(command, files)
        _require_hidden(ours.usage, stock.usage)
        for turn in range(2 * repeat):
            (ours, stock, stock, ours)[turn % 4].run(command)  # In this order, a drift cancels.
            ours.usage.require_used(fail_on_miss)
            _require_hidden(ours.usage, stock.usage)
    return [_judged(each, ours.samples[each], stock.samples[each]) for each in metrics], {
        "compared": sorted(ours.usage.results - stock.usage.results),
        "not_hidden": sorted(stock.usage.results),
        "unset": unset,
        "missed": sorted({use.kernel for use in ours.usage.uses if use.reason}),
        "untuned": sorted({use.kernel for use in stock.usage.uses if use.reason}),
    }


def _require_hidden(ours: Usage, stock: Usage) -> None:
    if ours.results <= stock.results:
        raise TuningError(
            f"{min(ours.results)} was tuned in both runs, so there is nothing to compare: a copy "
            "in a server's tree, or a variable that the workload sets, cannot be hidden"
        )


def _variables_naming_results(usage: Usage) -> list[str]:
    def holds_ours(folder: str) -> bool:
        """A folder of the user's own files is part of what the workload runs today."""
        paths = (file.parent.resolve() for file in usage.server_files.values())
        return any(path.is_relative_to(Path(folder).resolve()) for path in paths)

    names = [name for name in _FILE_VARIABLES if os.environ.get(name)]
    if TUNABLEOP_VARIABLE in names:  # With no file, TunableOp would tune by itself.
        names.append("PYTORCH_TUNABLEOP_ENABLED")
    folders = {name: os.environ.get(name) for name in _FOLDER_VARIABLES}
    return names + [name for name, folder in folders.items() if folder and holds_ours(folder)]


def _judged(metric: Metric, ours: list[float], stock: list[float]) -> JudgedMetric:
    power = 1 if metric.better == "lower" else -1
    with_ours, without = ([value**power for value in side] for side in (ours, stock))
    judged = judge_runs(with_ours, without, metric.last_digit / min(ours + stock))
    return JudgedMetric(metric.pattern, metric.unit, metric.better, ours, stock, *judged)


def _display_trial(json: bool, metrics: list[JudgedMetric], names: dict[str, list[str]]) -> None:
    """Of several metrics, a loss in any counts before a win, and the speed-up is the geomean."""
    verdicts, runs = {judged.verdict for judged in metrics}, len(metrics[0].with_results)
    overall = {
        "verdict": next(verdict for verdict in ("slower", "faster", "tie") if verdict in verdicts),
        "speedup": statistics.geometric_mean(judged.speedup for judged in metrics),
        "confidence": RUNS_CONFIDENCE,
    }
    view = View(
        rows=[_metric_row(judged) for judged in metrics],
        summary=f"Geomeans of {runs} runs each. A verdict has {RUNS_CONFIDENCE:.0%} confidence.",
        notes=[f"{note}: {', '.join(names[key])}" for key, note in _NOTES.items() if names[key]],
    )
    display(json, {**overall, "metrics": metrics, **names}, view)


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
