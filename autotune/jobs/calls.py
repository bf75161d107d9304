"""What `diff`, `explain` and `recheck` share.

Each of them runs a workload once and keeps its tuned calls. It can then launch a call again with
any config, time it, or read the machine code of its launches. With a target they only compile.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import triton
from msgspec import structs

from autotune.device import machine_code
from autotune.device.backend import Backend
from autotune.device.binary import Binary
from autotune.device.triton_api import LAUNCH_RECEIVER, KernelSource, Launch
from autotune.errors import AutotuneError, TuningError
from autotune.inputs.reading import shapes_from
from autotune.inputs.rows import Shape
from autotune.jobs.job import TuneOptions
from autotune.jobs.results import LaunchFigures
from autotune.jobs.workload import Workload, WorkloadJob, running_on
from autotune.runtime.lookup import start_that_fits
from autotune.search.bench import ROUND_SIZE
from autotune.search.descent import Budget
from autotune.space.domain import ListDomain
from autotune.space.values import Data, Point, canonical
from autotune.store.records import SHORTLIST, Problem, Record
from autotune.targets import target_named
from autotune.tuning.bench import KernelBench, checked_arms, launches_made
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, problem_of, with_config

ShapeLike = str | os.PathLike[str] | dict[str, int] | Shape
Shapes = ShapeLike | Iterable[ShapeLike]
"""Shapes as the command line takes them, or dicts of sizes."""


def read_shapes(given: Shapes) -> list[Shape]:
    shapes: list[Shape] = []
    for source in [given] if isinstance(given, str | os.PathLike | dict | Shape) else given:
        if isinstance(source, Shape | dict):
            shapes.append(Shape(source) if isinstance(source, dict) else source)
        else:
            shapes += shapes_from([os.fspath(source)], None, None, None)
    return shapes or shapes_from([], None, None, None)  # With none, this raises the usual error.


def read_options(target: str | None, budget: Budget | int | None, **others: Any) -> TuneOptions:
    """Convert the keywords that the three public functions share."""
    limit = Budget(budget) if isinstance(budget, int) else budget
    return TuneOptions(target=target_named(target) if target else None, budget=limit, **others)


def result_fields(job: WorkloadJob[Any, Any], shape: Shape, kernel: str) -> dict[str, Any]:
    """Return the fields of a `ShapeResult`, which say what ran and where."""
    backend, target = job.backend, job.backend.target
    source = "device" if backend.has_real_times else "interpreted"
    return {
        "workload": job.workload_name,
        "kernel": kernel,
        "shape": job.given_for(shape),
        "name": shape.name,
        "source": source if backend.runs else "compile-only",
        "device": target.name,
        "arch": target.arch,
        "cu_count": target.cu_count,
        "triton": triton.__version__,
        "date": job.began,
    }


@dataclass(frozen=True)
class TunedCall:
    bound: BoundCall
    point: Point
    record: Record | None = None
    """The record of the search that chose the point, if one did."""
    notes: Sequence[str] = ()


@dataclass
class WorkloadRun:
    again: Callable[[], object]
    """Runs the workload once more, with the same configs."""
    calls: list[TunedCall] = field(default_factory=list)
    """The first call of each problem and size, in the order that they were made."""
    rivals: dict[str, Callable[[], object]] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)


class StopWorkload(BaseException):
    """Ends a workload early. The workload's own `except Exception` does not catch it."""


def run_calls(
    workload: Workload, shape: Shape, backend: Backend, choose: Callable[[BoundCall], TunedCall]
) -> WorkloadRun:
    """Run a workload, and ask `choose` once for each distinct call. It may raise StopWorkload."""
    points: dict[str, Point] = {}

    def choose_once(bound: BoundCall) -> Point:
        if (identity := problem_of(bound).id + canonical(bound.sizes)) not in points:
            with LAUNCH_RECEIVER.set(None):
                call = choose(bound)
            points[identity] = call.point
            run.calls.append(call)
        return points[identity]

    def note(launch: Launch) -> Any:
        run.launches.append(launch)
        return launch.run() if backend.runs else None

    run = WorkloadRun(partial(workload.result_of, shape, backend, choose_once))
    with suppress(StopWorkload), LAUNCH_RECEIVER.set(note):
        rivals = workload.run(shape, backend, choose_once)
        # The library does the work of the whole function, so it is no rival to one call of several.
        run.rivals = rivals if len(run.calls) == 1 else {}
    return run


def first_call(workload: Workload, shape: Shape, backend: Backend) -> BoundCall | None:
    """Run a workload up to its first tuned call. An error is left for the shape's own turn."""
    calls: list[BoundCall] = []

    def stop(bound: BoundCall) -> TunedCall:
        calls.append(bound)
        raise StopWorkload

    with suppress(AutotuneError):
        run_calls(workload, shape, backend, stop)
    return calls[0] if calls else None


def compile_ahead(
    job: WorkloadJob[Any, Any],
    shapes: Iterable[Shape],
    likely_configs: Callable[[Shape], Iterable[tuple[BoundCall, Sequence[Point]]]],
) -> None:
    """Compile for all shapes at once, since one shape's few configs would leave most CPUs idle.

    On several GPUs the shapes already overlap, so nothing is done.
    """
    if job.gpus().count > 1 or not job.backend.compiles:
        return
    sources: list[KernelSource] = []
    with running_on(job.backend):
        for shape in {shape.text: shape for shape in shapes}.values():
            for bound, points in likely_configs(shape):
                for build in map(Builder(bound).trace, points):
                    sources += build.sources
    job.backend.compile_pool.compile(sources, job.backend.target.lds_bytes)


def best_config(job: WorkloadJob[Any, Any], bound: BoundCall) -> TunedCall:
    """Check the config that `--config` names, or else find or tune a call's winner.

    Where nothing runs, take a stored winner from any GPU of the architecture, or else the start.
    """
    if job.options.config:
        only = with_config(bound, job.options.config)
        with bench_with(only, only.domain.start) if job.backend.runs else nullcontext():
            return TunedCall(bound, only.domain.start)
    if job.backend.runs:
        choice = job.winner_for(bound)
        notes = choice.result.remarks if choice.result else []
        return TunedCall(bound, choice.point, choice.record, notes)
    problem = problem_of(bound)
    for stored in job.store.nearest(problem):
        is_alike = (won := stored.problem).arch == problem.arch and is_same_call(won, problem)
        if is_alike and stored.winner and (point := bound.domain.find(stored.winner)):
            note = f"the config won on {won.device}, in version {won.version} of {won.kernel}"
            return TunedCall(bound, point, stored.record(), [note])
    note = f"{problem.kernel} has no stored winner; this is the first config that fits"
    return TunedCall(bound, start_that_fits(bound), notes=[note])


def is_same_call(one: Problem, other: Problem) -> bool:
    """Compare two problems' calls, whatever their GPU, Triton or version of the kernel.

    Versions may take different arguments, so only those that both have are compared.
    """
    ours, theirs = one.operands | one.constants, other.operands | other.constants
    shared = (name for name in ours.keys() & theirs.keys() if not _is_code(ours[name]))
    is_same_key = (one.kernel, one.key) == (other.kernel, other.key)
    return is_same_key and all(ours[name] == theirs[name] for name in shared)


def _is_code(constant: object) -> bool:
    return isinstance(constant, dict) and "function" in constant


def shortlisted(bound: BoundCall, configs: Iterable[Data]) -> BoundCall:
    """Restrict a call to one round's worth of configs, of which the first is the incumbent.

    The winner is stored for that list, so an ordinary call still searches the rest of the space.
    """
    points = bound.domain.find_all(configs)[:ROUND_SIZE]
    if not points:
        return bound
    if bound.baseline is not None and not bound.is_outside(bound.baseline):
        points.append(bound.baseline)
    reasons: dict[Point, str | None] = dict.fromkeys(points)
    domain = ListDomain(reasons, reasons, SHORTLIST, bound.domain.regime)
    return replace(bound, domain=domain, tunable=bound.tunable.with_options(budget=Budget()))


class WrongResult(TuningError):
    """A config ran, and failed its own check."""


@contextmanager
def bench_with(bound: BoundCall, point: Point) -> Iterator[KernelBench]:
    """Open a bench on which one config is ready to be timed, or raise why it cannot be."""
    with checked_arms(bound, [point]) as bench:
        if failure := bench.failure(point):
            kind = WrongResult if failure.status == "wrong" else TuningError
            raise kind(f"{point} fails: {failure.reason}")
        yield bench


def without_check(bound: BoundCall) -> BoundCall:
    """Make a call that has been checked already run on the workload's own tensors, for timing."""
    timed = bound.tunable.with_options(check=False, reference=None, in_place=True)
    return replace(bound, tunable=timed)


@dataclass(frozen=True)
class CompiledLaunch:
    """The interpreter compiles nothing, so it gives neither a source nor a binary."""

    launch: Launch
    source: KernelSource | None
    binary: Binary | None
    figures: LaunchFigures


def launches_of(bound: BoundCall, point: Point) -> list[CompiledLaunch]:
    return [compiled(launch, bound.backend) for launch in launches_made(bound, point)]


def described(launch: CompiledLaunch) -> LaunchFigures:
    """Add the main loop to a launch's figures. NVIDIA's code is slow to disassemble."""
    if launch.source is None or not launch.figures.code:
        return launch.figures
    texts = machine_code.listings(launch.source)
    loop = machine_code.main_loop(texts.get("amdgcn") or texts.get("sass", ""))
    return structs.replace(launch.figures, main_loop=loop)


def compiled(launch: Launch, backend: Backend) -> CompiledLaunch:
    target, programs, code = backend.target, launch.programs, backend.code_for(launch)
    last_wave = programs and (programs - 1) % target.cu_count + 1
    figures = LaunchFigures(kernel=launch.kernel.__name__, programs=programs, last_wave=last_wave)
    source = code if isinstance(code, KernelSource) else None
    if source:
        backend.compile_pool.compile([source], target.lds_bytes)
    binary = backend.compile_pool.compiled[source.id] if source else code
    if not isinstance(binary, Binary):
        return CompiledLaunch(launch, None, None, figures)
    # A kernel that cannot fit was never compiled to the end, and has no digest.
    amd = machine_code.amd_figures(source) if source and binary.digest else {}
    resident, capped_by = machine_code.occupancy(binary, target, **amd) or (None, None)
    copied = ("warps", "registers", "spills", "lds_bytes", "load_bytes", "matrix_instruction")
    figures = structs.replace(
        figures,
        **{name: getattr(binary, name) for name in copied},
        **{name: amd.get(name) for name in ("vgprs", "agprs", "sgprs")},
        occupancy=resident,
        capped_by=capped_by,
        code=binary.digest[:16],
    )
    return CompiledLaunch(launch, source, binary, figures)
