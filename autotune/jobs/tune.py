"""An operation's arms against each other, with Triton's tuned first.

Tuning a workload for one shape, and timing its winners beside the vendor library.

What tuning and comparing share as tasks: a workload, its options, and torch's GPUs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from autotune.device.gpu import current_backend
from autotune.device.timing import Arm
from autotune.errors import DeviceLost, InputError, TuningError, one_line
from autotune.inputs.gemm import Demand
from autotune.inputs.shape import Shape
from autotune.jobs.job import Gpus, Item, Task, Value
from autotune.kernels.gemm import matmul
from autotune.ops.comparison import Setup, StoredComparison, compare
from autotune.ops.gemms import Inexpressible, Matmul, Multiply, operation_for, optional_parameters
from autotune.ops.operation import Operation, Vendor, forget_deployments, operations, use_deployed
from autotune.ops.workload import Workload, load_workload
from autotune.runtime.lookup import Choice
from autotune.runtime.resolve import Tuner
from autotune.search.descent import Round
from autotune.search.verdict import judge
from autotune.space.keys import sizes_across
from autotune.space.values import Data, Point, show
from autotune.store.records import Measurement, Problem, Result
from autotune.store.store import Store
from autotune.targets import INTERPRETER, Work
from autotune.terminal import duration, progress
from autotune.tuning.bench import KernelBench
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import calls_intercepted
from autotune.tuning.search import SearchOptions
from autotune.tuning.tunable import Candidate

_CODE = ("*.py", "*.yaml", "*.yml", "*starts.csv")


def locate_kernel(kernel: str) -> tuple[Path, str]:
    """A task's folder, and the kernel's name within it."""
    file, colon, function = kernel.rpartition(":")
    return (Path(file).parent, f"{Path(file).name}:{function}") if colon else (Path(), kernel)


@dataclass
class TritonTask(Task[Item, Value]):
    kernel: str
    options: dict[str, Any]
    """For `load_workload`."""
    retune: bool = False
    recompile: bool = False

    @cached_property
    def workload(self) -> Workload:
        name = str(self.folder / self.kernel) if ":" in self.kernel else self.kernel
        return load_workload(name, **self.options)

    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner()

    def prepare(self) -> None:
        _ = self.workload, current_backend()

    def given_for(self, shape: Shape) -> Data:
        """All that the workload is told for a shape, as the store can hold it."""
        settings = {
            name: value for name in ("dtype", "layout") if (value := self.options.get(name))
        }
        return shape.sizes | settings | shape.settings

    def winner_for(self, bound: BoundCall) -> Choice:
        """Stored or tuned now, and never a fallback."""
        choice = self._tuner.choose(bound, SearchOptions(self.retune, self.recompile, show_round))
        if choice.result is None:
            key = show(choice.problem.key)
            raise InputError(f"{key} is not stored, and AUTOTUNE_FROZEN forbids tuning it")
        return choice

    def gpus(self) -> Gpus:
        return Gpus(torch.cuda.device_count(), torch.version.hip is not None)

    def allowed_seconds(self) -> float:
        return getattr(self.options.get("budget"), "seconds", None) or 0

    def files(self, item: Item | None) -> Iterable[Path]:
        """The code and spaces beside the user's file, and in the packages there."""
        folders = [self.folder] if item is None and ":" in self.kernel else []
        for folder in folders:
            folders += [each.parent for each in folder.glob("*/__init__.py")]
            yield from (path for pattern in _CODE for path in folder.glob(pattern))


def show_round(step: Round) -> None:
    outcome = f"adopted {show(step.best)}" if step.adopted else "kept" if step.best else "none runs"
    progress(f"  {step.name:<10} {step.tried:>3} tried  {duration(step.us) or '':>10}  {outcome}")


@dataclass(frozen=True)
class TunedShape:
    shape: Shape
    problem: Problem
    result: Result
    work: Work
    is_fresh: bool


@dataclass
class TuneTask(TritonTask[Shape, list[TunedShape]]):
    whole_buckets: bool = False

    def check(self, items: Sequence[Shape]) -> None:
        for shape in items:
            self.workload.arguments(shape, "cuda")

    def cost(self, item: Shape) -> float:
        return math.prod(item.sizes.values())

    def run(self, item: Shape) -> list[TunedShape]:
        """One entry for each problem that the workload poses for this shape."""
        tuned, others = self._tune(item)
        for shape in others if self.whole_buckets else ():
            tuned += self._tune(shape, only_fresh=True)[0]
        return tuned

    def _tune(self, item: Shape, only_fresh: bool = False) -> tuple[list[TunedShape], list[Shape]]:
        """Also gives shapes from across the buckets that this one fell in."""
        chosen: dict[str, tuple[BoundCall, Choice]] = {}

        def choose(bound: BoundCall) -> Point:
            choice = self.winner_for(bound)
            # A copy, since the original remembers the state from before the winner's launch.
            chosen.setdefault(choice.problem.id, (replace(bound), choice))
            return choice.point

        returned = self.workload.run(item, backend := current_backend(), choose)
        # The library does the work of the whole function, so it is no rival to one call of several.
        is_rival = callable(returned) and len(chosen) == 1 and backend.target is not INTERPRETER
        library: Any = returned if is_rival else None
        shown = [e for e in chosen.values() if not only_fresh or e[1].lookup == "raced"]
        others = [shape for bound, _ in chosen.values() for shape in _across_buckets(item, bound)]
        return [
            _tuned_shape(item, self.given_for(item), *entry, library) for entry in shown
        ], others


def _across_buckets(shape: Shape, bound: BoundCall) -> Iterator[Shape]:
    """Only a size that the kernel is passed as it is, under the same name, can be varied."""
    for name, bucket in bound.options.bucket_functions.items():
        for given, size in shape.sizes.items():
            if given.lower() == name.lower() and bound.sizes.get(name) == size:
                for other in sizes_across(bucket, size):
                    yield replace(shape, sizes=shape.sizes | {given: other})


def _tuned_shape(
    shape: Shape,
    given: Data,
    bound: BoundCall,
    choice: Choice,
    library: Callable[[], object] | None,
) -> TunedShape:
    result = choice.result
    assert result is not None
    is_this_call = result.sizes == bound.sizes and result.config == choice.point.data
    if not is_this_call or (library is not None and result.library is None):
        result = timed_again(bound, choice, result, library)
    stored_shape = result.shape or (given if is_this_call else None)
    result = structs.replace(result, name=shape.name or result.name, shape=stored_shape)
    if is_this_call and result != choice.result:
        with Store().editing(choice.problem) as record:
            if (
                stored := record.result_for(result.space, result.baseline)
            ) and stored.config == result.config:
                record.adopt(structs.replace(result, flaws=stored.flaws))
    return TunedShape(shape, choice.problem, result, bound.work, choice.lookup == "raced")


def timed_again(
    bound: BoundCall, choice: Choice, result: Result, library: Callable[[], object] | None
) -> Result:
    """A result with fresh figures for this very call."""
    start = bound.find(result.start) or bound.domain.start
    # Only what the search has survived is launched here, so this needs no isolation.
    has_start = result.gain is not None and start.data == result.start != choice.point.data
    points = {"winner": choice.point} | ({"start": start} if has_start else {})
    with KernelBench(bound).open() as bench:
        bench.check([*points.values()])
        if failure := bench.failure(choice.point):
            if failure.status == "wrong":
                with Store().editing(choice.problem) as record:
                    record.add([Measurement(choice.point.data, "wrong", failure.reason)])
            raise TuningError(f"the stored config {choice.point} fails here: {failure.reason}")
        arms = {name: bench.arms[p] for name, p in points.items() if not bench.failure(p)}
        comparison = compare(arms | ({"library": Arm(library)} if library else {}), bench.timer)
    winner = comparison.arms[0]
    tie = judge(winner.samples, winner.samples) if start == choice.point else None
    return structs.replace(
        result,
        config=choice.point.data,
        sizes=bound.sizes,
        us=winner.us,
        spread=winner.spread,
        start=start.data,
        gain=tie or comparison.gain("winner", "start"),
        against=result.against if start.data == result.start else "start",
        library=comparison.gain("winner", "library"),
    )


class CompareTask(TritonTask[Demand | Shape, StoredComparison]):
    """Its items are logged GEMMs for `gemm` or a user's function, and shapes for any other."""

    def check(self, items: Sequence[Demand | Shape]) -> None:
        for shape in (item for item in items if isinstance(item, Shape)):
            self.workload.arguments(shape, "cuda")

    def prepare(self) -> None:
        forget_deployments()
        optional_parameters(self._multiply)
        self._backend = current_backend()
        self._vendor, self._timer = Vendor(self._backend.target), self._backend.new_timer()

    @property
    def _multiply(self) -> Multiply:
        return self.workload.function if ":" in self.kernel else matmul

    def cost(self, item: Demand | Shape) -> float:
        return item.gemm.work.flops if isinstance(item, Demand) else math.prod(item.sizes.values())

    def receive(self, value: StoredComparison) -> None:
        Store().save(value)

    def run(self, item: Demand | Shape) -> StoredComparison:
        target, device = self._backend.target, self._backend.device
        library = self._vendor.name if operations().get(self.kernel, Matmul).calls_blas else "torch"
        setup = Setup(self.kernel, library, target.name, target.arch, target.cu_count)
        failed = StoredComparison(name=item.name, setup=setup, status="failed")
        if isinstance(item, Shape):
            failed = structs.replace(failed, shape=item.sizes | item.settings)
            make = partial(self.workload.function, **self.workload.arguments(item, device))
        else:
            failed = structs.replace(failed, gemm=item.gemm, count=item.count)
            make = partial(operation_for, item.gemm, device, self._multiply)
        try:
            return self._compare(make(), failed)
        except Inexpressible as obstacle:
            return structs.replace(failed, status="inexpressible", notes=[str(obstacle)])
        except DeviceLost:
            raise
        except (InputError, TuningError, torch.OutOfMemoryError) as error:
            cause = one_line(error) if isinstance(error, torch.OutOfMemoryError) else str(error)
            return structs.replace(failed, notes=[cause])

    def _compare(self, operation: Operation, blank: StoredComparison) -> StoredComparison:
        arms = {name: Arm(run) for name, run in operation.arms().items()}
        arms["triton"], choices = self._tuned(arms["triton"].run)
        with self._vendor.deployed(blank.gemm if "library" in arms else None) as (race, remark):
            if race is not None:
                arms = {
                    name: replace(arm, prepare=partial(use_deployed, name == "raced"))
                    for name, arm in (arms | {"raced": arms["library"]}).items()
                }
            faults = operation.faults(arms)
            correct = {name: arm for name, arm in arms.items() if name not in faults}
            timed = compare(correct, self._timer).arms
        notes = [
            *filter(None, [remark]),
            *(f"{arm} is wrong: {why}" for arm, why in faults.items()),
        ]
        status = "compared" if len(correct) > 1 and "library" not in faults else "failed"
        if len(arms) == 1:
            status = "failed" if faults else "inexpressible"
            notes.append("torch has no call for it here, so there is nothing to compare it with")
        return structs.replace(
            blank,
            status=status,
            arms=timed,
            configs=[choice.point.data for choice in choices],
            problems=[choice.problem.id for choice in choices],
            solution=race.adopted if race else None,
            notes=notes,
        )

    def _tuned(self, host_code: Callable[[], object]) -> tuple[Arm, list[Choice]]:
        """An arm that launches the winners of some host code's tuned calls, and what they are."""
        choices: list[Choice] = []
        candidates: list[Candidate] = []

        def choose(bound: BoundCall) -> Point:
            choices.append(self.winner_for(bound))
            candidates.append(bound.candidate(choices[-1].point))
            return choices[-1].point

        def launch_winners() -> object:
            winners = iter(candidates)
            with calls_intercepted(lambda tunable, call: next(winners)):
                return host_code()

        self.workload.call(host_code, self._backend, choose)
        return Arm(launch_winners), choices
