"""The jobs of `autotune tune` and `autotune compare`.

Both tune whatever is not yet stored. `TuneJob` reports each winner, with its gain over the start
config and the library. `CompareJob` checks and times all the ways to compute one operation.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from msgspec import structs

from autotune.device.timing import Arm, compare
from autotune.errors import DeviceLost, InputError, TuningError, describe_error
from autotune.inputs.gemm import Demand
from autotune.inputs.rows import Shape
from autotune.jobs.results import ComparisonSetup, StoredComparison
from autotune.jobs.rivals import UNCHECKED, rival_faults
from autotune.jobs.workload import WorkloadJob
from autotune.kernels.gemm import matmul
from autotune.ops.gemms import OPERATIONS as GEMMS
from autotune.ops.gemms import Inexpressible, Multiply, operation_for, optional_parameters
from autotune.ops.operation import (
    Arms,
    Operation,
    VendorLibrary,
    forget_deployments,
    use_deployed,
)
from autotune.runtime.lookup import Choice
from autotune.search.verdict import Gain
from autotune.space.values import Point, sizes_across
from autotune.store.records import Measurement, Problem, SearchResult
from autotune.store.store import Store
from autotune.targets import Work
from autotune.tuning.bench import checked_arms
from autotune.tuning.call import BoundCall
from autotune.tuning.rehearsal import calls_intercepted
from autotune.tuning.tunable import Candidate

Gains = dict[str, Gain | None]
"""A winner's gain over each rival. One that has failed its check has no call, and so no gain."""


@dataclass(frozen=True)
class TunedShape:
    shape: Shape
    problem: Problem
    result: SearchResult
    rivals: Gains
    work: Work
    is_fresh: bool
    """Whether it was tuned just now, and not found in the store."""


@dataclass
class TuneJob(WorkloadJob[Shape, list[TunedShape]]):
    """Gives a `TunedShape` for each problem that the workload poses for a shape."""

    whole_buckets: bool = False
    """Whether to try sizes across each bucket too, and report those that needed a search."""

    def run(self, item: Shape) -> list[TunedShape]:
        tuned, bucket_shapes = self._tune(item)
        if self.whole_buckets:
            for shape in bucket_shapes:
                tuned += self._tune(shape, only_fresh=True)[0]
        return tuned

    def _tune(self, shape: Shape, only_fresh: bool = False) -> tuple[list[TunedShape], list[Shape]]:
        """Return a shape's results, and other shapes from across the buckets that it fell in."""
        chosen: dict[str, tuple[BoundCall, Choice]] = {}

        def choose(bound: BoundCall) -> Point:
            choice = self.winner_for(bound)
            chosen.setdefault(choice.problem.id, (bound, choice))
            return choice.point

        rivals = self.workload.run(shape, self.backend, choose)
        # The library does the work of the whole function, so it is no rival to one call of several.
        if len(chosen) > 1 or not self.backend.has_real_times:
            rivals = {}
        tuned, bucket_shapes = list[TunedShape](), list[Shape]()
        for bound, choice in chosen.values():
            bucket_shapes += _across_buckets(shape, bound)
            is_fresh = choice.was_tuned
            if is_fresh or not only_fresh:
                timed = self._result_for(shape, bound, choice, rivals)
                tuned.append(TunedShape(shape, choice.problem, *timed, bound.work, is_fresh))
        return tuned, bucket_shapes

    def _result_for(
        self, shape: Shape, bound: BoundCall, choice: Choice, rivals: Arms
    ) -> tuple[SearchResult, Gains]:
        """Complete a stored result with the shape and the first rival's time, for `recheck`.

        Rivals are always timed afresh, since nothing tells whether they have changed. A result from
        another size of the bucket is timed again for the report, and not stored.
        """
        result, point, gains = choice.result, choice.point, Gains()
        assert result is not None
        is_this_call = result.sizes == bound.sizes and result.config == point.data
        # A bundled operation's library has a tolerance of its own, to which `compare` holds it.
        faults = rival_faults(rivals, bound, point) if rivals and ":" in self.kernel else {}
        if rivals or not is_this_call:
            right = rivals | {name: None for name in faults if faults[name] != UNCHECKED}
            result, gains = timed_again(bound, point, result, right, choice.problem, self.store)
        stored_shape = result.shape or (self.given_for(shape) if is_this_call else None)
        result = structs.replace(result, name=shape.name or result.name, shape=stored_shape)
        if is_this_call and result != choice.result:
            with self.store.editing(choice.problem) as record:
                stored = record.result_for(result.space, result.baseline)
                if stored and stored.config == result.config:
                    record.adopt(structs.replace(result, flaws=stored.flaws))
        notes = result.notes + [f"{name} {fault}" for name, fault in faults.items()]
        library = result.library if rivals else None
        return structs.replace(result, notes=notes, library=library), gains


def _across_buckets(shape: Shape, bound: BoundCall) -> Iterator[Shape]:
    """Vary each bucketed size that the kernel is passed as it is, and under the same name."""
    for name, bucket in bound.options.bucket_functions.items():
        for given, size in shape.sizes.items():
            if given.lower() == name.lower() and bound.sizes.get(name) == size:
                for other in sizes_across(bucket, size):
                    yield replace(shape, sizes=shape.sizes | {given: other})


def timed_again(
    bound: BoundCall,
    winner: Point,
    result: SearchResult,
    rivals: Mapping[str, Callable[[], object] | None],
    problem: Problem,
    store: Store,
) -> tuple[SearchResult, Gains]:
    """Time a winner on this very call, against the start config and its rivals."""
    if taken := rivals.keys() & {"winner", "start", "baseline", "time", "rate"}:
        raise InputError(f"a rival cannot be called {min(taken)!r}, which the report uses")
    start = bound.find(result.start) or bound.domain.start
    points = {"winner": winner}
    # Only configs that the search has survived are launched here, so this needs no isolation.
    if start == winner or (result.gain is not None and start.data == result.start):
        points["start"] = start
    with checked_arms(bound, [*dict.fromkeys(points.values())]) as bench:
        if failure := bench.failure(winner):
            if failure.status == "wrong":
                with store.editing(problem) as record:
                    record.add([Measurement(winner.data, "wrong", failure.reason)])
            raise TuningError(f"the stored config {winner} fails here: {failure.reason}")
        arms = {
            name: bench.arms[point] for name, point in points.items() if not bench.failure(point)
        }
        arms |= {name: Arm(call) for name, call in rivals.items() if call}
        times = compare(arms, bench.timer)
    gains = {name: times.gain("winner", name) for name in rivals}
    return structs.replace(
        result,
        config=winner.data,
        sizes=bound.sizes,
        us=times.arms[0].us,
        spread=times.arms[0].spread,
        start=start.data,
        gain=times.gain("winner", "start"),
        against=result.against if start.data == result.start else "start",
        library=next(iter(gains.values()), None),
    ), gains


class CompareJob(WorkloadJob[Demand | Shape, StoredComparison]):
    """Its items are logged GEMMs for `gemm` or a user's function, and shapes for other kernels."""

    @property
    def _multiply(self) -> Multiply:
        return self.workload.function if ":" in self.kernel else matmul

    def prepare(self) -> None:
        forget_deployments()
        optional_parameters(self._multiply)  # Refuses a function that cannot take two matrices.
        self._vendor = VendorLibrary(self.backend.target, self.store)
        self._timer = self.backend.new_timer()

    def cost(self, item: Demand | Shape) -> float:
        return item.gemm.work.flops if isinstance(item, Demand) else super().cost(item)

    def receive(self, value: StoredComparison) -> None:
        self.store.save(value)

    def run(self, item: Demand | Shape) -> StoredComparison:
        target, device = self.backend.target, self.backend.device
        library = self._vendor.name if ":" in self.kernel or self.kernel in GEMMS else "torch"
        setup = ComparisonSetup(self.kernel, library, target.name, target.arch, target.cu_count)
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
        except torch.OutOfMemoryError as error:
            return structs.replace(failed, notes=[describe_error(error)])
        except (InputError, TuningError) as error:
            return structs.replace(failed, notes=[str(error)])

    def _compare(self, operation: Operation, blank: StoredComparison) -> StoredComparison:
        """Fill in a comparison. If hipBLASLt was raced for this GEMM, its winner is an arm too."""
        arms = {name: Arm(run) for name, run in operation.arms.items()}
        arms["triton"], choices = self._tuned_arm(arms["triton"].run)
        with self._vendor.deployed(blank.gemm if "library" in arms else None) as (race, remark):
            if race is not None:
                arms = {
                    name: replace(arm, prepare=partial(use_deployed, name == "raced"))
                    for name, arm in (arms | {"raced": arms["library"]}).items()
                }
            faults = operation.faults(arms)
            correct = {name: arm for name, arm in arms.items() if name not in faults}
            times = compare(correct, self._timer)
        notes = [remark] if remark else []
        if self.kernel == "gemm" and blank.gemm and blank.gemm.activation_type != "none":
            notes.append("triton's time includes a separate pass for the activation")
        notes += [f"{name} is wrong: {fault}" for name, fault in faults.items()]
        status = "compared" if len(correct) > 1 and "library" not in faults else "failed"
        if len(arms) == 1:
            status = "failed" if faults else "inexpressible"
            notes.append("torch has no call for it here, so there is nothing to compare it with")
        return structs.replace(
            blank,
            status=status,
            arms=times.arms,
            configs=[choice.point.data for choice in choices],
            problems=[choice.problem.id for choice in choices],
            solution=race.adopted if race else None,
            notes=notes,
        )

    def _tuned_arm(self, host_code: Callable[[], object]) -> tuple[Arm, list[Choice]]:
        """Tune some host code's calls. Return an arm that launches the winners, and the winners."""
        choices: list[Choice] = []
        candidates: list[Candidate] = []

        def choose(bound: BoundCall) -> Point:
            choices.append(choice := self.winner_for(bound))
            candidates.append(bound.candidate(choice.point))
            return choice.point

        def launch_winners() -> object:
            winners = iter(candidates)
            with calls_intercepted(lambda tunable, call: next(winners)):
                return host_code()

        self.workload.call(host_code, self.backend, choose)
        return Arm(launch_winners), choices
