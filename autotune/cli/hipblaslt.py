"""The commands about a workload's GEMMs: `problems`, `capture`, `race` and `export`."""

import gc
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from autotune import settings
from autotune.amd import deploy, hipblaslt
from autotune.amd import deployment_files as formats
from autotune.amd.aiter import AITER_VARIABLE, AiterFile, find_aiter, tables_replaced_by
from autotune.amd.hipblaslt import KERNELS_VARIABLE, RUN_SECONDS, BenchProgram, working_bench
from autotune.amd.race import Race, race_gemm
from autotune.cli import arguments, gemm_views
from autotune.cli.arguments import Destination
from autotune.cli.export_python import export_python
from autotune.cli.view import View, display, source_of
from autotune.errors import InputError, TuningError
from autotune.inputs.gemm import Demand
from autotune.inputs.logs import is_log_text, log_text
from autotune.inputs.reading import NoGemms, demands_from
from autotune.jobs.job import Gpus, Job
from autotune.jobs.run import run_job
from autotune.programs import STOP_SIGNALS, signals_held
from autotune.servers.output import Merge, for_aiter, for_vllm, write_config_files
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import MIB, visible_rocm_gpus
from autotune.terminal import progress

Value = TypeVar("Value")
RunSeconds = Annotated[float, typer.Option(min=0.1, help="The limit of one run.")]
Raced = tuple[Demand, Race, bool]
"""The flag says whether the race was run now, and not found in the store."""

_MOST_RUNS = 200  # More runs of a tool than any GEMM takes.


@arguments.with_flags
def problems(gemms: arguments.GemmFlags, json: arguments.Json = False) -> None:
    """List the GEMMs in traces, logs, lists or models."""
    gc.set_threshold(100_000)  # Otherwise collection takes a third of the time on a long list.
    try:
        gemm_views.display_demands(gemms.read(), json)
    except NoGemms as no_gemms:
        try:  # A kernel that is no GEMM has sizes of its own.
            shapes = gemms.read_as_shapes()
        except InputError as error:
            raise InputError(f"{no_gemms}. As a list of other sizes, {error}") from None
        rows = [{"name": shape.name or None, "shape": shape.text} for shape in shapes]
        display(json, shapes, View(rows=rows))


def capture(
    command: arguments.Command,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The log. By default a new gemms.log.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Log the GEMMs that a workload asks of hipBLASLt.

    Ctrl-C keeps what was seen.
    """
    if output:
        destination = Destination(output, is_log_text)
    else:  # An earlier capture may be of another workload.
        destination = Destination(Path("gemms.log"), lambda text: False, is_default=True)
    # A hang-up often comes twice, and the second must not fall between the workload and the write.
    with signals_held(*STOP_SIGNALS):
        folder, is_saved = Path(tempfile.mkdtemp(prefix="autotune-")), False
        try:
            demands, status = deploy.capture(command, os.environ, folder)
            if demands:
                try:
                    progress(f"wrote {destination.write(log_text(demands))}")
                finally:
                    gemm_views.display_demands(demands, json)
            is_saved = True
        finally:
            if (has_logs := any(folder.iterdir())) and not is_saved:
                progress(f"the workload's own logs are kept; name them as {folder}/*.log")
            else:
                shutil.rmtree(folder, ignore_errors=True)
    if status:
        when = "" if demands else " before any GEMM"
        raise TuningError(f"the workload failed with exit status {status}{when}")
    if has_logs and not demands:
        raise TuningError("hipBLASLt logged no GEMM: it is older than ROCm 6.1, or ran none")
    if not demands:
        raise TuningError(
            "no process called hipBLASLt: it needs an AMD GPU, torch may need "
            "TORCH_BLAS_PREFER_HIPBLASLT=1, and the log does not reach into a container or sudo"
        )


@dataclass(frozen=True)
class RunFlags:
    """Where and how AMD's tools are run."""

    bench: arguments.BenchPath = None
    workspace: arguments.Workspace = None
    device: arguments.Device = None
    retune: arguments.Retune = False
    ray: arguments.Ray = None

    def __post_init__(self) -> None:
        if self.device is not None and self.ray is not None:
            raise InputError("--device names a GPU of this machine, but --ray chooses its own")

    def with_workspace(self, demand: Demand) -> Demand:
        return demand if self.workspace is None else replace(demand, workspace=self.workspace * MIB)


@dataclass
class GemmJob(Job[Demand, Value]):
    """Runs one of AMD's tools for each GEMM. `seconds` limits each run."""

    flags: RunFlags
    seconds: float

    def gpus(self) -> Gpus:
        return Gpus(len(visible_rocm_gpus()) if self.flags.device is None else 1, is_amd=True)

    def cost(self, item: Demand) -> float:
        return item.gemm.work.flops

    def allowed_seconds(self) -> float:
        return _MOST_RUNS * self.seconds


class RaceJob(GemmJob[Raced]):
    @cached_property
    def _bench(self) -> BenchProgram:
        return BenchProgram(self.flags.bench, self.flags.device or 0, self.seconds)

    def prepare(self) -> None:
        _ = self._bench

    def run(self, item: Demand) -> Raced:
        retune = self.flags.retune or settings.retune()
        race, is_fresh = race_gemm(item, self._bench, self.store, retune)
        progress(f"  {race.decision}" if is_fresh else f"  {race.decision} (stored)")
        return item, race, is_fresh


@arguments.with_flags
def race(
    gemms: arguments.GemmFlags,
    flags: RunFlags,
    seconds: RunSeconds = RUN_SECONDS,
    json: arguments.Json = False,
) -> None:
    """Find hipBLASLt's fastest correct solution for each GEMM."""

    def show(results: list[Raced]) -> None:
        listed = (
            gemm_views.race_json(race) | {"count": demand.count, "raced": is_fresh}
            for demand, race, is_fresh in results
        )
        display(json, listed, gemm_views.race_views(race for _, race, _ in results))

    # `--top` goes first to the GEMMs whose winners a file can name.
    ranked = replace(gemms, top=None).read()
    chosen = sorted(ranked, key=lambda demand: not demand.gemm.is_deployable)[: gemms.top]
    demands = [*map(flags.with_workspace, chosen if gemms.top else ranked)]
    races = [race for _, race, _ in run_job(RaceJob(flags, seconds), demands, show, flags.ray)]
    if all(race.decision == "failed" for race in races):
        raise TuningError(f"no race could be decided: {races[0].notes[-1]}")


export = typer.Typer(help="Write winners in the form that a workload reads.", rich_markup_mode=None)
export.command("python")(export_python)

Replace = Annotated[bool, typer.Option("--replace", help="Replace rows that have the same key.")]
AiterFolder = Annotated[
    Path | None, typer.Option("--aiter", help="The server's aiter, if it is not this Python's.")
]


@dataclass(frozen=True)
class RaceExport:
    """The options and the steps of every export of hipBLASLt's solutions."""

    out: Annotated[Path, typer.Argument(metavar="OUT", help="Rows that it has are kept.")]
    only: Annotated[
        list[str] | None, typer.Argument(metavar="[GEMMS]...", help="Export only these GEMMs.")
    ] = None
    tp: arguments.Tp = None
    batch: arguments.Batch = None
    build: Annotated[str | None, typer.Option(help="Which raced build: a hash or gfx name.")] = None
    bench: arguments.BenchPath = None
    replace: Replace = False
    json: arguments.Json = False

    @cached_property
    def selected(self) -> deploy.SelectedRaces:
        gemms = [demand.gemm for demand in demands_from(self.only or [], self.tp, self.batch)]
        return deploy.select_races(Store(), gemms, self.build, working_bench(self.bench))

    def write(
        self, file_format: deploy.FileFormat, variable: str, paths: Sequence[Path] = ()
    ) -> None:
        """Write OUT, or else the `paths`, which a workload reads if `variable` names OUT."""
        paths = paths or [self.out]
        placements = deploy.export_winners(self.selected, paths, file_format, self.replace)
        listed = map(gemm_views.result_json, placements)
        display(self.json, listed, gemm_views.placement_view(placements))
        if not any(placement.is_deployed for placement in placements):
            progress("nothing was written")
            return
        setting = f"{variable}={shlex.quote(str(self.out.absolute()))}"
        if variable == formats.TUNABLEOP_VARIABLE:
            setting += " PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0"
        if folder := hipblaslt.named_kernel_folder():
            setting += f" {KERNELS_VARIABLE}={shlex.quote(str(folder.absolute()))}"
        progress(f"check it, and time the whole workload: {setting} autotune verify -- CMD")


@export.command("override")
@arguments.with_flags
def export_override(flags: RaceExport) -> None:
    """Write hipBLASLt's override file, for ROCm 6.4 and later.

    Keep it off network file systems, as the library may reopen it for each GEMM.
    """
    file_format = partial(formats.OverrideFile, library=flags.selected.library)
    flags.write(file_format, formats.OVERRIDE_VARIABLE)


@export.command("tunableop")
@arguments.with_flags
def export_tunableop(
    flags: RaceExport,
    python: Annotated[
        str, typer.Option(help="The workload's Python, whose torch names its versions.")
    ] = sys.executable,
    validators: Annotated[
        Path | None, typer.Option(help="A file from that torch, in place of --python.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(min=1, help="Files to write. By default one for each GPU here, or 8."),
    ] = None,
) -> None:
    """Write a PyTorch TunableOp file for each device.

    OUT.csv becomes OUT0.csv, OUT1.csv and so on.
    """
    count = devices or len(visible_rocm_gpus()) or 8
    paths = [formats.tunableop_path(flags.out.absolute(), device) for device in range(count)]
    versions = formats.find_validators(validators, python)
    file_format = partial(formats.TunableOpFile, validators=versions)
    flags.write(file_format, formats.TUNABLEOP_VARIABLE, paths)


@export.command("aiter")
@arguments.with_flags
def export_aiter(
    flags: RaceExport,
    cu_count: arguments.CuCount = None,
    package: AiterFolder = None,
    padded: Annotated[
        bool, typer.Option("--padded", help="Let a row serve the M that aiter pads to its own.")
    ] = False,
) -> None:
    """Write aiter's table of GEMMs: its own rows and the winners."""
    if not (cu_count := cu_count or flags.selected.library.cu_count):
        raise InputError("aiter's rows need the GPU's CU count; give it with --cu-count")
    gfx, replaced = flags.selected.library.gfx, tables_replaced_by(flags.out, find_aiter(package))
    file_format = partial(AiterFile, gfx=gfx, cu_count=cu_count, replaced=replaced, padded=padded)
    flags.write(file_format, AITER_VARIABLE)


@dataclass(frozen=True)
class KernelExport:
    """The options and the steps of every export of a Triton kernel's winners."""

    out: Annotated[str, typer.Argument(metavar="OUT", help="It may hold {N}, {K}, {device}...")]
    kernel: Annotated[str, typer.Option(help="The kernel, as `cache list` names it.")]
    by: Annotated[str, typer.Option(help="The key that counts tokens.")] = "M"
    shape: arguments.Key = None
    replace: Replace = False
    json: arguments.Json = False

    def write(self, merge: Merge) -> None:
        records = [
            Record(record.problem, record.results[:1])
            for _, record in arguments.stored_items(Record, self.kernel, self.shape)
            if record.results and source_of(record.problem) == "device"
        ]
        if not records:
            raise InputError(f"no winner of {self.kernel} on a GPU is stored")
        tables = write_config_files(self.out, records, self.by, merge, self.replace)
        rows = [
            {"file": table.path, "written": " ".join(table.written), "kept": " ".join(table.kept)}
            for table in tables
        ]
        display(self.json, tables, View(rows=rows))


@export.command("aiter-triton")
@arguments.with_flags
def export_aiter_triton(flags: KernelExport, package: AiterFolder = None) -> None:
    """Write a Triton kernel's winners as aiter reads them."""
    flags.write(partial(for_aiter, find_aiter(package)))


@export.command("vllm")
@arguments.with_flags
def export_vllm(flags: KernelExport) -> None:
    """Write a Triton kernel's winners as vLLM reads them."""
    flags.write(for_vllm)
