"""Tuning a workload for one shape, and timing its winners beside the vendor library."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from autotune.backends.current import current_backend
from autotune.backends.timing import Arm
from autotune.campaign.triton_task import TritonTask
from autotune.errors import TuningError
from autotune.inputs.shape import Shape
from autotune.ops.comparison import compare
from autotune.runtime.choice import Choice
from autotune.search.verdict import judge
from autotune.space.keys import sizes_across
from autotune.space.values import Data, Point
from autotune.store.records import Measurement, Problem, Result
from autotune.store.store import Store
from autotune.targets import INTERPRETER, Work
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall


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
