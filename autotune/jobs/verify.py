"""`autotune verify`: which of our results a workload uses, and whether they make it faster."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.amd.aiter import AITER_VARIABLE
from autotune.amd.deploy import Engagement, capture, engagements
from autotune.amd.deployment_files import OVERRIDE_VARIABLE, TUNABLEOP_VARIABLE, DeploymentFile
from autotune.errors import TuningError
from autotune.inputs.metric import Direction, Figure, Metric
from autotune.programs import (
    OFF,
    PATCH,
    Transcript,
    describe_exit,
    run_workload,
    startup_variables,
)
from autotune.search.verdict import Verdict, judge_runs
from autotune.servers.output import FileRead, reads_watched
from autotune.settings import USAGE_LOG
from autotune.store.misses import Use, read_uses
from autotune.store.store import Store
from autotune.terminal import progress

_FILE_VARIABLES = ("AUTOTUNE_TABLE", OVERRIDE_VARIABLE, TUNABLEOP_VARIABLE, AITER_VARIABLE)
_FOLDER_VARIABLES = ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR")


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
    def server_files(self) -> set[str]:
        return {str(read.opened) for read in self.reads if read.status == "read"}


def observe(
    command: Sequence[str],
    environment: Mapping[str, str],
    files: Sequence[DeploymentFile] = (),
    transcript: Transcript | None = None,
) -> Usage:
    """Run a workload once. If there are exported `files`, hipBLASLt logs its calls."""
    environment = dict(environment)
    gemms: list[Engagement] = []
    with (
        tempfile.NamedTemporaryFile(prefix="autotune-") as log,
        reads_watched(environment, Store()) as files_read,
    ):
        environment[USAGE_LOG] = log.name
        if files:
            captured = capture(command, environment)
            status, gemms = captured.status, list(engagements(files, captured.demands))
        else:
            status = run_workload(command, environment, transcript)
        return Usage(status, read_uses(Path(log.name)), gemms, files_read())


@dataclass(frozen=True)
class JudgedMetric:
    metric: str
    unit: str
    better: Direction
    with_results: list[float]
    without_results: list[float]
    speedup: float
    noise: float
    verdict: Verdict


@dataclass(frozen=True)
class Trial:
    """A workload's runs with and without our results."""

    metrics: list[JudgedMetric]
    compared: list[str]
    """The kernels and files whose results only one side used."""
    not_hidden: list[str]
    """Those that both sides used, of which the verdicts say nothing."""
    unset: list[str]
    """The variables that the runs without our results did not get."""
    missed: list[str]
    """The kernels that lacked a winner for some key, even with our results."""
    untuned: list[str]
    """The kernels that cannot run without us, and so ran their baseline or their start."""


@dataclass
class _Side:
    name: str
    environment: dict[str, str]
    runs: list[list[Figure]] = field(default_factory=list)
    usage: Usage = field(default_factory=lambda: Usage(0, [], [], []))

    def run(
        self, command: Sequence[str], metrics: Sequence[Metric], files: Sequence[DeploymentFile]
    ) -> None:
        gemms, transcript = self.usage.gemms, Transcript()
        if files and not self.runs:
            progress(f"a run {self.name} our results, not counted: hipBLASLt's log slows it")
            gemms = self._finished(observe(command, self.environment, files), "").gemms
        usage = observe(command, self.environment, transcript=transcript)
        self.usage = replace(self._finished(usage, transcript.text), gemms=gemms)
        self.runs.append([metric.read(transcript.text) for metric in metrics])
        for metric, figure in zip(metrics, self.runs[-1], strict=True):
            progress(f"run {len(self.runs)} {self.name} our results: {figure} for {metric.pattern}")

    def _finished(self, usage: Usage, output: str) -> Usage:
        if usage.status is None:
            raise TuningError("stopped before the last run, so there is no verdict")
        if usage.status:
            ending = describe_exit(usage.status, output)
            raise TuningError(f"the workload failed {self.name} our results, with {ending}")
        return usage


def run_in_turns(
    command: Sequence[str],
    metrics: Sequence[Metric],
    repeat: int,
    files: Sequence[DeploymentFile],
    require_used: Callable[[Usage], None],
) -> Trial:
    """Run a workload `repeat` times with our results, and as often without them.

    Both sides are frozen, or a kernel with our decorator would fill the empty store and tie.
    """
    frozen = os.environ | {"AUTOTUNE_FROZEN": "1"}
    ours = _Side("with", frozen | startup_variables(frozen, PATCH, "text"))
    # Ours goes first. A cold start then counts against us, and an idle result is found at once.
    ours.run(command, metrics, files)
    require_used(ours.usage)
    unset = _variables_naming_results(ours.usage)
    with tempfile.TemporaryDirectory(prefix="autotune-") as empty_store:
        kept = {name: value for name, value in frozen.items() if name not in (*unset, PATCH)}
        stock = _Side("without", kept | {OFF: "1", "AUTOTUNE_CACHE_DIR": empty_store})
        for turn in range(1, 2 * repeat):
            side = (ours, stock, stock, ours)[turn % 4]  # In this order, a steady drift cancels.
            side.run(command, metrics, files)
            require_used(ours.usage)
            used, leaked = (s.usage.winners | s.usage.server_files for s in (ours, stock))
            if used <= leaked:
                raise TuningError(
                    f"{min(used)} was tuned in both runs, so there is nothing to compare: a copy "
                    "in a server's tree, or a variable that the workload sets, cannot be hidden"
                )
    by_metric = zip(
        metrics, zip(*ours.runs, strict=True), zip(*stock.runs, strict=True), strict=True
    )
    return Trial(
        metrics=[_judged(*figures) for figures in by_metric],
        compared=sorted(used - leaked),
        not_hidden=sorted(leaked),
        unset=unset,
        missed=sorted({use.kernel for use in ours.usage.uses if use.reason}),
        untuned=sorted({use.kernel for use in stock.usage.uses if use.reason}),
    )


def _variables_naming_results(usage: Usage) -> list[str]:
    def holds_ours(folder: str) -> bool:
        """A folder of the user's own files is part of what the workload runs today."""
        paths = (Path(file).parent.resolve() for file in usage.server_files)
        return any(path.is_relative_to(Path(folder).resolve()) for path in paths)

    names = [name for name in _FILE_VARIABLES if os.environ.get(name)]
    if TUNABLEOP_VARIABLE in names:  # With no file, TunableOp would tune by itself.
        names.append("PYTORCH_TUNABLEOP_ENABLED")
    folders = {name: os.environ.get(name) for name in _FOLDER_VARIABLES}
    return names + [name for name, folder in folders.items() if folder and holds_ours(folder)]


def _judged(metric: Metric, ours: Sequence[Figure], stock: Sequence[Figure]) -> JudgedMetric:
    unit, better = ours[0].unit, ours[0].better
    values = [figure.value for figure in ours], [figure.value for figure in stock]
    times = [[value if better == "lower" else 1 / value for value in side] for side in values]
    rounding = min(figure.last_digit for figure in (*ours, *stock)) / min(map(min, values))
    speedup, noise, verdict = judge_runs(times[0], times[1], rounding)
    return JudgedMetric(metric.pattern, unit, better, *values, speedup, noise, verdict)
