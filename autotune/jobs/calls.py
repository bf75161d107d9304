"""What the three commands share as tasks: where they run, and how their results are labelled.

Starting from what an earlier search found: its winner, or a few of its configs.

The launches that a config makes, with the code that each runs.

How many of a kernel's programs a CU can hold at once, and which resource caps that.

The tuned calls that a workload makes for a shape, kept so that they can be launched again.
"""

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import triton
from msgspec import structs

from autotune.device.backend import Backend, CompileOnly
from autotune.device.compile import POOL, Binary
from autotune.device.gpu import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, Source
from autotune.errors import AutotuneError, TuningError
from autotune.inputs.reading import shapes_from
from autotune.inputs.shape import Shape
from autotune.jobs.job import Gpus, Value
from autotune.jobs.results import LaunchFigures
from autotune.jobs.tune import TritonTask
from autotune.ops.workload import Workload
from autotune.runtime.lookup import start_that_fits
from autotune.search.bench import ROUND_SIZE
from autotune.search.descent import Budget
from autotune.space.domain import ListDomain
from autotune.space.keys import cdiv
from autotune.space.space import Space
from autotune.space.values import Data, Point, canonical
from autotune.store.records import SHORTLIST, Problem, Record, now
from autotune.store.store import Store
from autotune.targets import INTERPRETER, KIB, Target
from autotune.tuning.bench import KernelBench
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import start_configs_used
from autotune.tuning.probe import without_memory
from autotune.tuning.problem import problem_of
from autotune.tuning.trials import Hooks, Trials


@dataclass(frozen=True)
class TunedCall:
    bound: BoundCall
    point: Point
    record: Record | None = None
    """Of the search that chose the point, if one did."""


@dataclass
class Run:
    calls: list[TunedCall] = field(default_factory=list)
    """One of each problem and size, in their order."""
    library: Callable[[], object] | None = None
    launched: set[str] = field(default_factory=set)
    """The names of all the kernels, tuned or not."""


class Stop(BaseException):
    """Ends a workload early, past its own handlers."""


def run_calls(
    workload: Workload, shape: Shape, backend: Backend, choose: Callable[[BoundCall], TunedCall]
) -> Run:
    """`choose` may raise `Stop`."""
    run, chosen = Run(), dict[str, TunedCall]()

    def choose_once(bound: BoundCall) -> Point:
        if (identity := problem_of(bound).id + canonical(bound.sizes)) not in chosen:
            with LAUNCH_RECEIVER.set(None):
                chosen[identity] = call = choose(bound)
            # A copy, since the original remembers the state from before the launch.
            run.calls.append(replace(call, bound=replace(bound)))
        return chosen[identity].point

    def note(launch: Launch) -> Any:
        run.launched.add(launch.kernel.__name__)
        return None if backend.device == "meta" else launch.run()

    with suppress(Stop), LAUNCH_RECEIVER.set(note):
        returned = workload.run(shape, backend, choose_once)
        # The library does the work of the whole function, so it is no rival to one call of several.
        run.library = returned if callable(returned) and len(run.calls) == 1 else None
    return run


def first_call(workload: Workload, shape: Shape, backend: Backend) -> BoundCall | None:
    """Nothing tuned is launched. What fails here is reported when the shape's turn comes."""
    calls: list[BoundCall] = []

    def stop(bound: BoundCall) -> TunedCall:
        calls.append(bound)
        raise Stop

    with suppress(AutotuneError):
        run_calls(workload, shape, backend, stop)
    return next(iter(calls), None)


@contextmanager
def checked(
    bound: BoundCall, points: Sequence[Point], isolate: bool = False
) -> Iterator[KernelBench]:
    """A bench that has checked some points. It restores the host's state as that is now."""
    with KernelBench(replace(bound)).open(isolate) as bench:
        bench.check(points)
        for arm in [*bench.arms.values()][:1]:
            arm.prepare()  # Another bench may be about to save the same tensors.
        yield bench


def without_check(bound: BoundCall) -> BoundCall:
    """For timing what has been checked already, on the workload's own tensors."""
    timed = bound.tunable.with_options(check=False, reference=None, in_place=True)
    return replace(bound, tunable=timed)


_SIMDS = 4
"""In a CU of CDNA, and in an SM. Each has its own registers."""
_CDNA_REGISTERS, _CDNA_WAVES = 512, 8
_NVIDIA_REGISTERS = 512
_NVIDIA_SLOTS = {
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_89": (48, 24),
    "sm_90": (64, 32),
    "sm_100": (64, 32),
}
"""The most warps, and the most programs, on an SM."""


class Occupancy(NamedTuple):
    programs: int
    capped_by: str


def occupancy(binary: Binary, target: Target) -> Occupancy | None:
    """None for an architecture whose limits are not listed here."""
    warps, registers, lds_bytes = binary.warps, binary.registers, binary.lds_bytes
    if not warps or not registers:
        return None
    if target.arch in _NVIDIA_SLOTS:
        most_warps, most_programs = _NVIDIA_SLOTS[target.arch]
        limits = {
            "warp slots": min(most_warps // warps, most_programs),
            "registers": _SIMDS * (_NVIDIA_REGISTERS // _rounded_up(registers, 8)) // warps,
            # The driver keeps 1 KiB for each program.
            "LDS": (target.lds_bytes + KIB) // _rounded_up(lds_bytes + KIB, 128),
        }
    elif target.arch.startswith("gfx9") and binary.waves_per_simd:
        limits = {
            "warp slots": _SIMDS * _CDNA_WAVES // warps,
            "registers": _SIMDS * (_CDNA_REGISTERS // _rounded_up(registers, 8)) // warps,
            "LDS": target.lds_bytes // max(lds_bytes, 1),
            "waves_per_eu or scalar registers": _SIMDS * binary.waves_per_simd // warps,
        }
    else:
        return None
    cap = min(limits, key=limits.__getitem__)
    return Occupancy(limits[cap], cap)


def _rounded_up(count: int, step: int) -> int:
    return cdiv(count, step) * step


@dataclass(frozen=True)
class CompiledLaunch:
    launch: Launch
    source: Source | None
    binary: Binary | None
    figures: LaunchFigures


def launches_of(call: TunedCall) -> list[CompiledLaunch]:
    bound, launches = replace(call.bound), list[Launch]()
    if bound.backend.device != "meta":
        with (trials := Trials(bound)).open():
            launches = trials.launches(call.point)
    elif failure := Builder(bound).build([call.point])[call.point].failure:
        raise TuningError(f"{bound.tunable.name} fails with {call.point}: {failure.reason}")
    else:
        inner_calls = start_configs_used(bound.backend)
        with bound.host_state.restored(), inner_calls, LAUNCH_RECEIVER.set(launches.append):
            Hooks(bound).launch(bound, bound.candidate(call.point))
    return [_compiled(launch, bound.backend) for launch in launches]


def _compiled(launch: Launch, backend: Backend) -> CompiledLaunch:
    target, programs, code = backend.target, launch.programs, backend.code_for(launch)
    last_wave = programs and (programs - 1) % target.cu_count + 1
    figures = LaunchFigures(kernel=launch.kernel.__name__, programs=programs, last_wave=last_wave)
    if source := code if isinstance(code, Source) else None:
        POOL.compile([source], target.lds_bytes)
    if not isinstance(binary := POOL.compiled[source.id] if source else code, Binary):
        return CompiledLaunch(launch, None, None, figures)
    resident, capped_by = occupancy(binary, target) or (None, None)
    read = ("warps", "registers", "spills", "lds_bytes", "load_bytes", "matrix_instruction")
    figures = structs.replace(
        figures,
        **{name: getattr(binary, name) for name in read},
        occupancy=resident,
        capped_by=capped_by,
        code=binary.digest[:16],
    )
    return CompiledLaunch(launch, source, binary, figures)


def among(bound: BoundCall, configs: Iterable[Data]) -> BoundCall:
    """The call, with only a round's worth of the configs open to it. The first is the incumbent.

    The winner is stored for that list, so an ordinary call still searches the rest of the space.
    """
    points = bound.domain.find_all(configs)[:ROUND_SIZE]
    if not points:
        return bound
    points += [] if bound.baseline is None or bound.is_outside(bound.baseline) else [bound.baseline]
    reasons: dict[Point, str | None] = dict.fromkeys(points)
    domain = ListDomain(reasons, reasons, SHORTLIST, bound.domain.regime)
    return replace(bound, domain=domain, tunable=bound.tunable.with_options(budget=Budget()))


def is_same_call(one: Problem, other: Problem) -> bool:
    """Whatever the GPU, Triton and the kernel's version, which may have other arguments."""
    ours, theirs = (each.operands | each.constants for each in (one, other))
    shared = (name for name in ours.keys() & theirs.keys() if not _is_code(ours[name]))
    is_same_key = (one.kernel, one.key) == (other.kernel, other.key)
    return is_same_key and all(ours[name] == theirs[name] for name in shared)


def _is_code(constant: object) -> bool:
    return isinstance(constant, dict) and "function" in constant


def stored_or_start(bound: BoundCall) -> TunedCall:
    """With no GPU: a winner for this call from any GPU of the architecture, or else the start."""
    problem = problem_of(bound)
    for each in Store().nearest(problem):
        is_alike = each.problem.arch == problem.arch and is_same_call(each.problem, problem)
        if is_alike and each.winner and (point := bound.domain.find(each.winner)):
            return TunedCall(bound, point, each.record())
    return TunedCall(bound, start_that_fits(bound))


def provenance_of(call: TunedCall) -> str:
    """Of what `stored_or_start` gave."""
    if call.record is None:
        is_start = call.point == call.bound.domain.start
        config = "its start config" if is_start else "the first config that fits"
        return f"{call.bound.tunable.name} has no stored winner here, so this is {config}"
    stored = call.record.problem
    return (
        f"the config won on {stored.device}, with Triton {stored.triton} and version "
        f"{stored.version} of {stored.kernel}"
    )


ShapeLike = str | os.PathLike[str] | dict[str, int] | Shape
Shapes = ShapeLike | Iterable[ShapeLike]
"""As on the command line, or sizes by name."""
Wanted = Iterable[tuple[BoundCall, Sequence[Point]]]


def read_shapes(given: Shapes) -> list[Shape]:
    def read(each: ShapeLike) -> list[Shape]:
        if isinstance(each, Shape | dict):
            return [each if isinstance(each, Shape) else Shape(each)]
        return shapes_from([os.fspath(each)], None, None, None)

    several = [given] if isinstance(given, str | os.PathLike | dict | Shape) else given
    return [shape for each in several for shape in read(each)] or shapes_from([], None, None, None)


def workload_options(
    space: Space | None,
    dtype: str | None,
    layout: str | None,
    budget: Budget | int | None,
    isolate: bool,
) -> dict[str, Any]:
    limit = Budget(budget) if isinstance(budget, int) else budget
    return {"space": space, "dtype": dtype, "layout": layout, "budget": limit, "isolate": isolate}


@dataclass
class AuthoringTask(TritonTask[Shape, Value]):
    target: Target | None = None
    """If it is given, kernels are compiled for it and nothing runs."""
    began: str = field(default_factory=now)

    @cached_property
    def backend(self) -> Backend:
        return current_backend() if self.target is None else CompileOnly(self.target)

    @property
    def workload_name(self) -> str:
        return str(self.folder / self.kernel) if ":" in self.kernel else self.kernel

    def gpus(self) -> Gpus:
        return super().gpus() if self.target is None else Gpus(0, is_amd=False)

    def check(self, items: Sequence[Shape]) -> None:
        for shape in items:
            self.workload.arguments(shape, "cuda")

    def prepare(self) -> None:
        _ = self.workload, self.backend

    def cost(self, item: Shape) -> float:
        return math.prod(item.sizes.values())

    def run(self, item: Shape) -> Value:
        with self._selected():
            return self.examine(item)

    @abstractmethod
    def examine(self, shape: Shape) -> Value: ...

    @contextmanager
    def _selected(self) -> Iterator[None]:
        with self.backend.selected(), nullcontext() if self.target is None else without_memory():
            yield

    def tuned(self, bound: BoundCall) -> TunedCall:
        choice = self.winner_for(bound)
        return TunedCall(bound, choice.point, self._tuner.record_of(choice))

    def compile_ahead(
        self, shapes: Iterable[Shape], configs_for: Callable[[Shape], Wanted]
    ) -> None:
        """One shape's few configs would leave most workers idle. Several GPUs keep them busy."""
        if not self.backend.compiles or self.gpus().count > 1:
            return
        sources: list[Source] = []
        with self._selected():
            for shape in {shape.text: shape for shape in shapes}.values():
                for bound, points in configs_for(shape):
                    builds = map(Builder(bound).trace, points)
                    sources += [source for build in builds for source in build.trace.sources]
        POOL.compile(sources, self.backend.target.lds_bytes)

    def labels(self, shape: Shape, kernel: str) -> dict[str, Any]:
        """The fields that every result has."""
        target = self.backend.target
        source = "interpreted" if target is INTERPRETER else "device"
        return {
            "workload": self.workload_name,
            "kernel": kernel,
            "shape": self.given_for(shape),
            "name": shape.name,
            "source": source if self.target is None else "compile-only",
            "device": target.name,
            "arch": target.arch,
            "cu_count": target.cu_count,
            "triton": triton.__version__,
            "date": self.began,
        }
