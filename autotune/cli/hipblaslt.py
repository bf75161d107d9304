"""The commands about a workload's GEMMs: `problems`, `capture`, `race` and `export`."""

import gc
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from autotune.amd.aiter import AITER_VARIABLE, AiterFile, find_aiter, tables_replaced_by
from autotune.amd.deploy import (
    SelectedRaces,
    capture_into,
    export_winners,
    network_file_system,
    remember_export,
    select_races,
)
from autotune.amd.deployment_files import (
    OVERRIDE_VARIABLE,
    TUNABLEOP_VARIABLE,
    DeploymentFile,
    OverrideFile,
    TunableOpFile,
    find_validators,
    tunableop_path,
)
from autotune.amd.hipblaslt import KERNELS_VARIABLE, RUN_SECONDS, named_kernel_folder, working_bench
from autotune.cli import arguments
from autotune.cli.arguments import Destination
from autotune.cli.gemm_views import (
    display_demands,
    placement_json,
    placement_view,
    race_json,
    race_views,
)
from autotune.cli.view import View, display, source_of
from autotune.errors import InputError, TuningError, warn
from autotune.inputs.logs import is_log_text, log_text
from autotune.inputs.reading import NoGemms, demands_from, shapes_from
from autotune.jobs.race import Raced, RaceJob
from autotune.jobs.run import run_job
from autotune.programs import STOP_SIGNALS, signals_held
from autotune.servers.export import Written, for_aiter, for_vllm, write_config_files
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import visible_rocm_gpus
from autotune.terminal import progress


def problems(
    sources: arguments.Gemms,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    dtype: arguments.ListDtype = None,
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    json: arguments.Json = False,
) -> None:
    """Show the GEMMs in traces, logs, lists of shapes or models, by GPU time or else by calls."""
    gc.set_threshold(100_000)  # Otherwise collection takes a third of the time on a long list.
    try:
        display_demands(demands_from(sources, tp, batch, dtype, layout)[:top], json)
    except NoGemms as no_gemms:
        try:  # A kernel that is no GEMM has sizes of its own.
            shapes = shapes_from(sources, tp, batch, dtype)[:top]
        except InputError as error:
            raise InputError(f"{no_gemms}. As a list of other sizes, {error}") from None
        rows = [{"name": shape.name or None, "shape": shape.text} for shape in shapes]
        display(json, shapes, View(rows=rows))


def capture(
    command: arguments.Command,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, a new gemms.log.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Run a workload, and log the GEMMs that it asks of hipBLASLt. Ctrl-C keeps what was seen."""
    if output:
        destination = Destination(output, is_log_text)
    else:  # An earlier capture may be of another workload.
        destination = Destination(Path("gemms.log"), lambda text: False, is_default=True)
    # A hang-up often comes twice, and the second must not fall between the workload and the write.
    with signals_held(*STOP_SIGNALS), _folder_kept_on_failure() as folder:
        captured = capture_into(folder, command, os.environ)
        if captured.demands:
            try:
                progress(f"wrote {destination.write(log_text(captured.demands))}")
            finally:
                display_demands(captured.demands, json)
    if not captured.demands:
        raise TuningError(f"nothing was captured: {captured.why_empty}")
    if captured.status:
        raise TuningError(f"the workload failed with exit status {captured.status}")


@contextmanager
def _folder_kept_on_failure() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="autotune-"))
    try:
        yield folder
    except BaseException:
        if any(folder.iterdir()):
            progress(f"the workload's own logs are kept; name them as {folder}/*.log")
        else:
            folder.rmdir()
        raise
    shutil.rmtree(folder, ignore_errors=True)


def race(
    sources: arguments.Gemms,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    bench: arguments.BenchPath = None,
    dtype: arguments.ListDtype = None,
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    workspace: arguments.Workspace = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = RUN_SECONDS,
    device: arguments.Device = None,
    retune: arguments.Retune = False,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Race hipBLASLt's solutions for each GEMM, then check and replay the best."""
    demands = demands_from(sources, tp, batch, dtype, layout)[:top]
    device, limit = arguments.device_from(device, ray), arguments.workspace_from(workspace)

    def show(results: list[Raced]) -> None:
        listed = (
            race_json(race) | {"count": demand.count, "raced": is_fresh}
            for demand, race, is_fresh in results
        )
        display(json, listed, race_views(result.race for result in results))

    results = run_job(RaceJob(bench, device, seconds, limit, retune), demands, show, ray)
    if all(result.race.decision == "failed" for result in results):
        raise TuningError(f"no race could be decided: {results[0].race.notes[-1]}")


export = typer.Typer(help="Write winners in the form that a workload reads.", rich_markup_mode=None)

Output = Annotated[Path, typer.Argument(metavar="OUT", help="Rows that it has are kept.")]
Only = Annotated[
    list[str] | None,
    typer.Argument(metavar="[GEMMS]...", help="Only the GEMMs in these logs or lists."),
]
Build = Annotated[str | None, typer.Option(help="A hash or architecture, if several were raced.")]
Replace = Annotated[bool, typer.Option("--replace", help="Replace rows that have the same key.")]
AiterFolder = Annotated[
    Path | None, typer.Option("--aiter", help="The server's aiter, if it is not this Python's.")
]
Template = Annotated[str, typer.Argument(metavar="OUT", help="It may hold {N}, {K}, {device}...")]
Kernel = Annotated[str, typer.Option(help="The kernel, as `cache list` names it.")]
By = Annotated[str, typer.Option(help="The key that counts tokens.")]


@export.command("override")
def export_override(
    out: Output,
    only: Only = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    build: Build = None,
    bench: arguments.BenchPath = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """hipBLASLt's own override file, for ROCm 6.4 and later."""
    selected = _select(only, tp, batch, build, bench)
    if kind := network_file_system(out):
        warn(f"{out} is on {kind}, and hipBLASLt may reopen it for each GEMM: use a local disk")
    file_format = partial(OverrideFile, library=selected.library)
    _export(selected, [out], file_format, {OVERRIDE_VARIABLE: out.absolute()}, replace, json)


@export.command("tunableop")
def export_tunableop(
    out: Output,
    only: Only = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    python: Annotated[str, typer.Option(help="The workload's, to ask its torch.")] = sys.executable,
    validators: Annotated[
        Path | None, typer.Option(help="Or a results file that the workload's torch wrote.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, help="By default the GPUs here, or 8.")
    ] = None,
    build: Build = None,
    bench: arguments.BenchPath = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """PyTorch TunableOp's results, a file for each device: OUT.csv becomes OUT0.csv and so on."""
    selected, name = _select(only, tp, batch, build, bench), out.absolute()
    file_format = partial(TunableOpFile, validators=find_validators(validators, python))
    paths = [
        tunableop_path(name, device) for device in range(devices or len(visible_rocm_gpus()) or 8)
    ]
    switches = {"PYTORCH_TUNABLEOP_ENABLED": 1, "PYTORCH_TUNABLEOP_TUNING": 0}
    _export(selected, paths, file_format, {**switches, TUNABLEOP_VARIABLE: name}, replace, json)


@export.command("aiter")
def export_aiter(
    out: Output,
    only: Only = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    cu_count: arguments.CuCount = None,
    package: AiterFolder = None,
    padded: Annotated[
        bool, typer.Option("--padded", help="Let a row serve the M that aiter pads to its own.")
    ] = False,
    build: Build = None,
    bench: arguments.BenchPath = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """aiter's table of tuned GEMMs: all of its own rows, and the winners."""
    selected = _select(only, tp, batch, build, bench)
    if not (cu_count := cu_count or selected.library.cu_count):
        raise InputError("aiter's rows need the GPU's CU count; give it with --cu-count")
    gfx, replaced = selected.library.gfx, tables_replaced_by(out, find_aiter(package))
    file_format = partial(AiterFile, gfx=gfx, cu_count=cu_count, replaced=replaced, padded=padded)
    _export(selected, [out], file_format, {AITER_VARIABLE: out.absolute()}, replace, json)


def _select(
    only: list[str] | None,
    tp: int | None,
    batch: list[str] | None,
    build: str | None,
    bench: Path | None,
) -> SelectedRaces:
    gemms = [demand.gemm for demand in demands_from(only or [], tp, batch)]
    return select_races(Store(), gemms, build, working_bench(bench))


def _export(
    selected: SelectedRaces,
    paths: Sequence[Path],
    file_format: Callable[[Path, str], DeploymentFile],
    variables: dict[str, object],
    replace: bool,
    json: bool,
) -> None:
    """Write the files, and tell the user the `variables` that make a workload read them."""
    placements, written = export_winners(selected, paths, file_format, replace)
    for path in written:
        progress(f"wrote {path}")
    display(json, map(placement_json, placements), placement_view(placements))
    if not any(placement.outcome in ("written", "already there") for placement in placements):
        progress("nothing was written")
        return
    remember_export(paths[0])
    if folder := named_kernel_folder():
        variables = {KERNELS_VARIABLE: folder.absolute(), **variables}
    prefix = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    progress(f"check it, and time the whole workload: {prefix} autotune verify -- CMD")


@export.command("aiter-triton")
def export_aiter_triton(
    out: Template,
    kernel: Kernel,
    by: By = "M",
    shape: arguments.Key = None,
    package: AiterFolder = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """A tuned Triton kernel's winners by token count, as aiter reads."""
    layout = partial(for_aiter, find_aiter(package))
    _print_written(write_config_files(out, _winners(kernel, shape), by, layout, replace), json)


@export.command("vllm")
def export_vllm(
    out: Template,
    kernel: Kernel,
    by: By = "M",
    shape: arguments.Key = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """A tuned Triton kernel's winners by token count, as vLLM reads."""
    _print_written(write_config_files(out, _winners(kernel, shape), by, for_vllm, replace), json)


def _winners(kernel: str, shape: str | None) -> list[Record]:
    records = [
        Record(record.problem, record.results[:1])
        for _, record in arguments.stored_items(Record, kernel, shape)
        if record.results and source_of(record.problem) == "device"
    ]
    if not records:
        raise InputError(f"no winner of {kernel} on a GPU is stored")
    return records


def _print_written(tables: Sequence[Written], json: bool) -> None:
    rows = [
        {
            "file": table.path,
            "written": " ".join(table.written) or None,
            "kept as they were": " ".join(table.kept) or None,
        }
        for table in tables
    ]
    display(json, tables, View(rows=rows))
