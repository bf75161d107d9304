import gc
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from autotune import targets as rocm
from autotune.amd import aiter
from autotune.amd import deployment_files as override
from autotune.amd import deployment_files as tunableop
from autotune.amd import hipblaslt as kernel_files
from autotune.amd.aiter import find_aiter
from autotune.amd.deploy import (
    ParseFile,
    Selection,
    capture_into,
    network_file_system,
    remember_export,
    select_races,
)
from autotune.amd.hipblaslt import SECONDS, working_bench
from autotune.cli import arguments
from autotune.cli.arguments import Destination, each
from autotune.cli.gemm_views import (
    placement_json,
    print_demands,
    print_demands_as_json,
    print_placements,
    print_races,
    race_json,
)
from autotune.cli.tuning_views import source_of
from autotune.errors import InputError, TuningError, warn
from autotune.inputs.gemm import Demand
from autotune.inputs.logs import is_log_text, log_text
from autotune.inputs.reading import NoGemms, demands_from, shapes_from
from autotune.jobs.race import Raced, RaceTask
from autotune.jobs.run import run_campaign
from autotune.programs import STOP_SIGNALS, signals_held
from autotune.servers.tables import Written, for_aiter, for_vllm, write_config_files
from autotune.store.records import Record
from autotune.terminal import print_json, print_table, progress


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
    gc.set_threshold(100_000)  # Or a third of a long list's time goes in looking for cycles.
    try:
        show_demands(demands_from(sources, tp, batch, dtype, layout)[:top], json)
    except NoGemms as no_gemms:
        try:  # A kernel that is no GEMM has sizes of its own.
            shapes = shapes_from(sources, tp, batch, dtype)[:top]
        except InputError as error:
            raise InputError(f"{no_gemms}. As a list of other sizes, {error}") from None
        if json:
            print_json(shapes)
        else:
            print_table(["name", "shape"], ((shape.name or None, shape.text) for shape in shapes))


def show_demands(demands: Sequence[Demand], json: bool) -> None:
    if json:
        print_demands_as_json(demands)
    else:
        print_demands(demands)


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
        captured = capture_into(folder, command)
        if captured.demands:
            try:
                progress(f"wrote {destination.write(log_text(captured.demands))}")
            finally:
                show_demands(captured.demands, json)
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
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = SECONDS,
    device: arguments.Device = None,
    retune: arguments.Retune = False,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Race hipBLASLt's solutions for each GEMM, then check and replay the best."""
    demands = demands_from(sources, tp, batch, dtype, layout)[:top]
    device, limit = arguments.device_from(device, ray), arguments.workspace_from(workspace)

    def show(results: list[Raced]) -> None:
        if json:
            print_json([race_json(r) | {"count": d.count, "raced": new} for d, r, new in results])
        else:
            print_races([each.race for each in results])

    results = run_campaign(
        RaceTask(Path(), bench, device, seconds, limit, retune), demands, ray, show
    )
    if all(each.race.decision == "failed" for each in results):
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
def override_(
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
    selection = _select(only, tp, batch, build, bench)
    parse = partial(override.OverrideFile, library=selection.library)
    if kind := network_file_system(out):
        warn(f"{out} is on {kind}, and hipBLASLt may reopen it for each GEMM: use a local disk")
    _export(selection, [out], parse, replace, json, {override.OVERRIDE_VARIABLE: out.absolute()})


@export.command("tunableop")
def tunableop_(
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
    selection, name = _select(only, tp, batch, build, bench), out.absolute()
    target = (
        tunableop.read_validators(validators) if validators else tunableop.ask_validators(python)
    )
    count = devices or len(rocm.visible_gpus()) or 8
    paths = [tunableop.device_path(name, device) for device in range(count)]
    parse = partial(tunableop.TunableOpFile, validators=target)
    switches = {"PYTORCH_TUNABLEOP_ENABLED": 1, "PYTORCH_TUNABLEOP_TUNING": 0}
    _export(
        selection, paths, parse, replace, json, {**switches, tunableop.TUNABLEOP_VARIABLE: name}
    )


@export.command("aiter")
def aiter_(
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
    selection = _select(only, tp, batch, build, bench)
    if not (cu_count := cu_count or selection.library.cu_count):
        raise InputError("aiter's rows need the GPU's CU count; give it with --cu-count")
    gfx, replaced = selection.library.gfx, aiter.tables_replaced_by(out, find_aiter(package))
    parse = partial(aiter.AiterFile, gfx=gfx, cu_count=cu_count, replaced=replaced, padded=padded)
    _export(selection, [out], parse, replace, json, {aiter.VARIABLE: out.absolute()})


def _select(
    only: list[str] | None,
    tp: int | None,
    batch: list[str] | None,
    build: str | None,
    bench: Path | None,
) -> Selection:
    gemms = [demand.gemm for demand in demands_from(only or [], tp, batch)]
    return select_races(gemms or None, build, working_bench(bench))


def _export(
    selection: Selection,
    paths: Sequence[Path],
    parse: ParseFile,
    replace: bool,
    json: bool,
    environment: dict[str, object],
) -> None:
    placements, written = selection.export(paths, parse, replace)
    for path in written:
        progress(f"wrote {path}")
    if json:
        print_json([*map(placement_json, placements)])
    else:
        print_placements(placements)
    if any(placed.outcome in ("written", "already there") for placed in placements):
        remember_export(paths[0])
        if folder := kernel_files.named_folder():
            environment = {kernel_files.VARIABLE: folder.absolute(), **environment}
        variables = (f"{name}={shlex.quote(str(value))}" for name, value in environment.items())
        progress(
            f"check it, and time the whole workload: {' '.join(variables)} autotune verify -- CMD"
        )
    else:
        progress("nothing was written")


@export.command("aiter-triton")
def aiter_triton(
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
def vllm(
    out: Template,
    kernel: Kernel,
    by: By = "M",
    shape: arguments.Key = None,
    replace: Replace = False,
    json: arguments.Json = False,
) -> None:
    """A tuned Triton kernel's winners by token count, as vLLM reads."""
    _print_written(write_config_files(out, _winners(kernel, shape), by, for_vllm, replace), json)


def _winners(kernel: str, shape: arguments.Key) -> list[Record]:
    stored = (Record(r.problem, r.results[:1]) for _, r in each(Record, kernel, shape))
    if records := [r for r in stored if r.results and source_of(r.problem) == "device"]:
        return records
    raise InputError(f"no winner of {kernel} on a GPU is stored")


def _print_written(tables: Sequence[Written], json: bool) -> None:
    if json:
        print_json([asdict(table) for table in tables])
    else:
        rows = ((t.path, " ".join(t.written) or None, " ".join(t.kept) or None) for t in tables)
        print_table(["file", "written", "kept as they were"], rows)
