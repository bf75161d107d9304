"""Tuning a workload for one shape, and timing its winners beside the vendor library."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from autotune.campaign.triton_task import TritonTask
from autotune.campaign.workload import Workload
from autotune.errors import InputError, TuningError
from autotune.inputs.shape import Shape
from autotune.runtime.bench import KernelBench
from autotune.runtime.device import current_target, tensor_device
from autotune.runtime.options import call_by_name
from autotune.runtime.race import Effort
from autotune.runtime.subject import Call, Candidate
from autotune.runtime.tuner import Choice, Tuner
from autotune.search.verdict import judge, spread
from autotune.space.values import Point, show
from autotune.store.records import Problem, Result
from autotune.store.store import Store
from autotune.targets import INTERPRETER, Work


@dataclass(frozen=True)
class TunedShape:
    shape: Shape
    problem: Problem
    result: Result
    work: Work
    raced: bool


class TuneTask(TritonTask[Shape, list[TunedShape]]):
    def check(self, items: Sequence[Shape]) -> None:
        for shape in items:
            self.workload.arguments(shape, "cuda")

    def prepare(self) -> None:
        _ = self.workload, current_target()

    def run(self, item: Shape) -> list[TunedShape]:
        return tune_shape(self.workload, item, self.effort)

    def cost(self, item: Shape) -> float:
        return math.prod(item.sizes.values())

    def label(self, item: Shape) -> str:
        return item.label


def tune_shape(workload: Workload, shape: Shape, effort: Effort) -> list[TunedShape]:
    """One entry for each problem that the workload poses for this shape."""
    chosen: dict[str, tuple[Tuner, Call, Choice]] = {}

    def choose(tuner: Tuner, call: Call) -> Candidate:
        choice = tuned_choice(tuner, call, effort)
        chosen.setdefault(choice.problem.id, (tuner, call, choice))
        return choice.candidate

    returned = workload.run(shape, tensor_device(), choose)
    # The library does the work of the whole function, so it is no rival to one call of several.
    is_rival = callable(returned) and len(chosen) == 1 and current_target() is not INTERPRETER
    library: Any = returned if is_rival else None
    return [_report(shape, *entry, library) for entry in chosen.values()]


def tuned_choice(tuner: Tuner, call: Call, effort: Effort) -> Choice:
    """A call's winner, stored or raced now, and never a stopgap."""
    choice = tuner.choose(tuner.offer(call), effort)
    if choice.result is None:
        key = show(choice.problem.key)
        raise InputError(f"{key} is not stored, and AUTOTUNE_FROZEN forbids tuning it")
    return choice


def _report(
    shape: Shape, tuner: Tuner, call: Call, choice: Choice, library: Callable[[], object] | None
) -> TunedShape:
    problem, result, winner = choice.problem, choice.result, choice.point
    assert result is not None
    is_this_call = result.sizes == call.sizes(tuner.options.key) and result.config == winner.data
    if not is_this_call or (library is not None and result.library is None):
        result = _measured(tuner, call, winner, result, library)
    result = structs.replace(result, name=shape.name or result.name)
    if is_this_call and result != choice.result:
        _update(problem, result)
    if tuner.options.work is None:
        work = Work(bytes=sum(tensor.nbytes for tensor in call.tensors.values()))
    else:
        work = call_by_name(tuner.options.work, call.named)
    return TunedShape(shape, problem, result, work, choice.lookup == "raced")


def _measured(
    tuner: Tuner, call: Call, winner: Point, result: Result, library: Callable[[], object] | None
) -> Result:
    """A result with fresh figures for this very call, all taken in turns."""
    offer = tuner.offer(call)
    start = offer.domain.find(result.start) or offer.domain.start
    # Only what the race has survived is launched here, so this needs no isolation.
    points = (
        [winner, start] if result.gain and start.data == result.start != winner.data else [winner]
    )
    with KernelBench(offer, replace(tuner.options, isolate=False)).open() as bench:
        rival, outcomes = (
            bench.against(library, points) if library else (None, bench.confirm(points))
        )
    best, floor = outcomes[winner], outcomes.get(start)
    if not best.ok:
        raise TuningError(f"the stored config {winner} fails on this call: {best.reason}")
    return structs.replace(
        result,
        config=winner.data,
        sizes=call.sizes(tuner.options.key),
        us=best.time,
        spread=spread(best.samples),
        start=start.data,
        gain=judge(best.samples, floor.samples) if floor and floor.ok else None,
        library=judge(best.samples, rival.samples, "library") if rival else None,
    )


def _update(problem: Problem, result: Result) -> None:
    store = Store()
    with store.lock(problem), suppress(OSError):  # The race has warned of an unwritable store.
        record = store.load(problem)
        stored = record.result_for(result.space)
        if stored is not None and stored.config == result.config:
            record.adopt(result)
            store.write(record)
