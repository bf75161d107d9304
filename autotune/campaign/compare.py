"""Tuned Triton against the vendor library: the same operands and the same timer, in turns."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from autotune.campaign.operands import Operands, why_inexpressible
from autotune.campaign.standing import Arm, Standing, Venue
from autotune.campaign.triton_task import TritonTask
from autotune.campaign.tune import tuned_choice
from autotune.campaign.vendor import Vendor, forget_deployments, use_deployed
from autotune.campaign.workload import Workload
from autotune.errors import DeviceLost, InputError, TuningError, one_line
from autotune.inputs.demand import Demand
from autotune.inputs.shape import Shape
from autotune.kernels.gemm import DTYPES, matmul, reference
from autotune.runtime.closeness import describe, mismatches, tolerance_for
from autotune.runtime.device import current_target, tensor_device
from autotune.runtime.race import Effort
from autotune.runtime.subject import Call, Candidate
from autotune.runtime.timer import Timed, make_timer
from autotune.runtime.tuned import calls_intercepted
from autotune.runtime.tuner import Choice, Tuner
from autotune.store.store import Store


class CompareTask(TritonTask[Demand, Standing]):
    def prepare(self) -> None:
        forget_deployments()
        self._comparer = Comparer(self.workload, self.effort)

    def run(self, item: Demand) -> Standing:
        return self._comparer.compare(item)

    def receive(self, outcome: Standing) -> None:
        Store().save(outcome)

    def cost(self, item: Demand) -> float:
        return item.gemm.work.flops


class Comparer:
    def __init__(self, workload: Workload, effort: Effort) -> None:
        """The workload is the bundled GEMM, or a function like the bundled `matmul`."""
        self._workload = workload
        is_bundled = self._workload.name == "gemm"
        self._function: Callable[..., Any] = matmul if is_bundled else self._workload.function
        self._dtypes = DTYPES if is_bundled else (*DTYPES, torch.float32)
        self._signature = inspect.signature(self._function)
        try:
            self._signature.bind("a", "b", **dict.fromkeys(self._takes("out", "bias")))
        except TypeError:
            raise InputError(
                f"{workload.name} must take two operands, and may take out and bias"
            ) from None
        self._effort = effort
        target = current_target()
        self._vendor, self._timer = Vendor(target), make_timer(target)
        kernel = Path(workload.name).name
        self._venue = Venue(kernel, self._vendor.name, target.name, target.arch, target.cu_count)

    def _takes(self, *names: str) -> list[str]:
        return [name for name in names if name in self._signature.parameters]

    def compare(self, demand: Demand) -> Standing:
        failed = Standing(demand.gemm, demand.name, demand.count, self._venue, "failed")
        obstacle = why_inexpressible(demand.gemm, self._dtypes)
        if demand.gemm.bias_vector and not self._takes("bias"):
            obstacle = obstacle or "the kernel takes no bias"
        if obstacle:
            return structs.replace(failed, status="inexpressible", notes=[obstacle])
        try:
            return self._measure(failed, Operands.of(demand.gemm, tensor_device()))
        except DeviceLost:
            raise
        except (InputError, TuningError, torch.OutOfMemoryError) as error:
            cause = one_line(error) if isinstance(error, torch.OutOfMemoryError) else str(error)
            return structs.replace(failed, notes=[cause])

    def _measure(self, blank: Standing, operands: Operands) -> Standing:
        by_triton, choices = self._tune(operands)
        with self._vendor.deployed(blank.gemm) as (race, remark):
            timed = {"triton": Timed(by_triton), "library": Timed(operands.by_library)}
            if race is not None:
                timed["raced"] = timed["library"]
                timed = {
                    name: replace(each, prepare=partial(use_deployed, name == "raced"))
                    for name, each in timed.items()
                }
            faults = _faults(timed, operands)
            sound = {name: each for name, each in timed.items() if name not in faults}
            for each in sound.values():
                self._timer.warm_up(each)
            samples = self._timer.measure(sound, self._timer.confirm_samples)
        wrong = [f"{arm} is wrong: {why}" for arm, why in faults.items()]
        return structs.replace(
            blank,
            status="compared" if "library" in sound and len(sound) > 1 else "failed",
            arms=[Arm(name, list(times)) for name, times in samples.items()],
            configs=[choice.point.data for choice in choices],
            problems=[choice.problem.id for choice in choices],
            solution=race.adopted if race else None,
            notes=[*filter(None, [remark]), *wrong],
        )

    def _tune(self, operands: Operands) -> tuple[Callable[[], object], list[Choice]]:
        """A function that launches the winners for these operands, and what they are."""
        optional = {name: getattr(operands, name) for name in self._takes("out", "bias")}
        choices: list[Choice] = []

        def multiply() -> object:
            returned = self._function(operands.a, operands.b, **optional)
            return operands.out if returned is None else returned

        def choose(tuner: Tuner, call: Call) -> Candidate:
            choices.append(tuned_choice(tuner, call, self._effort))
            return choices[-1].candidate

        def launch_winners() -> object:
            winners = iter(choices)
            with calls_intercepted(lambda tuner, call: next(winners).candidate):
                return multiply()

        workload: Workload = replace(self._workload, function=multiply)
        workload.run(Shape({}), tensor_device(), choose)
        return launch_winners, choices


def _faults(timed: dict[str, Timed], operands: Operands) -> dict[str, str]:
    """The arms that are wrong at the real size. What one leaves unwritten stays NaN."""
    expected = reference(operands.a, operands.b, operands.bias)["c"]
    tolerance = tolerance_for(operands.out.dtype, [operands.a.dtype], ["tf32"])
    faults = {}
    for name, each in timed.items():
        operands.out.fill_(float("nan"))
        each.prepare()
        try:
            result = each.run()
        except RuntimeError as error:  # As when TunableOp does not know a solution.
            faults[name] = one_line(error)
            continue
        if not isinstance(result, torch.Tensor) or result.shape != expected.shape:
            faults[name] = f"it returns no tensor of shape {list(expected.shape)}"
        elif (wrong := mismatches(result, expected, tolerance)).any():
            faults[name] = describe(result, expected, wrong)
    return faults
