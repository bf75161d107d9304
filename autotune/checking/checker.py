"""Checking every output of one call, for each config.

Data on which a check cannot tell right from wrong, such as an empty batch, zeros or NaN.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from autotune.checking import closeness as mx
from autotune.checking.closeness import mismatches, tolerance_for
from autotune.checking.judges import Judge, ReferenceJudge, Reruns, VoteJudge
from autotune.checking.judges import differences as differences
from autotune.checking.tensors import argument_of, bits, comparable, copy_of, returned_tensors
from autotune.checking.trial_memory import Output, TrialMemory
from autotune.errors import InputError, unknown
from autotune.space.values import Point
from autotune.store.records import EMPTY

ZEROS, NAN = "is all zeros", "holds NaN"
RESULT = "the result"
"""Stands for all outputs together, beside the names of inputs."""


def flaw_of(tensor: torch.Tensor) -> str | None:
    """It takes one pass, and no memory of the tensor's size."""
    if not tensor.numel():
        return EMPTY
    if tensor.element_size() == 1 or not tensor.is_floating_point():
        return None if bits(tensor).any() else ZEROS
    largest = float(torch.linalg.vector_norm(tensor, torch.inf))
    return ZEROS if largest == 0 else None if largest == largest else NAN


def is_blank(output: Output) -> bool:
    values = comparable(output.values)
    return not (output.written & (values != 0) & values.isfinite()).any()


class Inputs:
    """The arguments that trials have read."""

    def __init__(self, restore: Callable[[], None]) -> None:
        """`restore` gives them the values that they arrived with."""
        self.read: dict[str, torch.Tensor] = {}
        self._restore = restore
        self._nan_mattered = False

    def hold_nan(self) -> bool:
        """Or an overflow, which soon becomes NaN. Minus infinity is a mask, and does not count.

        This is asked only when configs disagree about NaN.
        """
        self._restore()
        floats = (comparable(t) for t in self.read.values() if t.is_floating_point() and t.numel())
        self._nan_mattered = any(not tensor.amax() < torch.inf for tensor in floats)
        return self._nan_mattered

    def flaws(self, outputs: Mapping[str, Output]) -> dict[str, str]:
        """What made a check inconclusive, by the name of the input, or as `RESULT`.

        An accumulator starts as zeros, and unread padding may hold NaN, so neither counts.
        """
        self._restore()
        nans = {name: comparable(output.values).isnan() for name, output in outputs.items()}
        nan_matters = self._nan_mattered or any(mask.any() for mask in nans.values())
        flaws = {
            name: flaw
            for name, tensor in sorted(self.read.items())
            if (flaw := flaw_of(tensor)) and (nan_matters if flaw == NAN else name not in outputs)
        }
        if any((nans[name] & output.written).any() for name, output in outputs.items()):
            flaws[RESULT] = NAN
        elif all(map(is_blank, outputs.values())):
            flaws[RESULT] = ZEROS
        return flaws


RETURNED = "return"
"""The name of a tuned function's result."""

Tolerance = float | Mapping[str, float] | None
"""One relative error for all outputs, or one for each named output."""


@dataclass(frozen=True)
class Observation:
    """What one launch of a config did."""

    outputs: dict[str, Output]
    overruns: bool
    """Whether it writes beside a view that it is given."""


class Arguments(Protocol):
    """What a checker needs of a call."""

    @property
    def tensors(self) -> dict[str, torch.Tensor]: ...
    def stored_path(self, path: str) -> str: ...


class Runner(Protocol):
    """What launches the configs. `Trials` says what each method does."""

    def observe(self, point: Point) -> Observation: ...
    def nudged(self, point: Point | None) -> Iterator[dict[str, torch.Tensor]]: ...


def given_tolerance(tolerance: Tolerance, output: str) -> float | None:
    return tolerance.get(argument_of(output)) if isinstance(tolerance, Mapping) else tolerance


class Checker:
    def __init__(
        self,
        call: Arguments,
        chosen: bool | Collection[str],
        tolerance: Tolerance,
        inputs_hold_nan: Callable[[], bool],
    ) -> None:
        self._call, self._chosen, self._tolerance = call, chosen, tolerance
        self._inputs_hold_nan = functools.cache(inputs_hold_nan)
        self._judges: dict[str, Judge] = {}
        self._has_reference = False
        self._overruns: dict[Point, bool] = {}
        self.expected_arguments: list[torch.Tensor] = []
        """Those that the reference gives values for."""

    def by_output(self, returned: Any) -> dict[str, torch.Tensor]:
        """What the reference returned, under the names of the outputs."""
        named = returned if isinstance(returned, Mapping) else {RETURNED: returned}
        found = (returned_tensors(value, name) for name, value in named.items())
        return {self._call.stored_path(path): t for paths in found for path, t in paths.items()}

    def expect(self, reference: Callable[[], Any]) -> None:
        """Judge by a reference in place of the vote."""
        tensors = self._call.tensors
        versions = {name: t._version for name, t in tensors.items() if not t.is_inference()}
        expected = self.by_output(reference())
        for name, version in versions.items():
            if tensors[name]._version != version:
                raise InputError(f"the reference changed {name}; it must work on a clone")
        if not expected:
            raise InputError("the reference must return {argument name: expected tensor}")
        for name, tensor in expected.items():
            tensor = mx.mx_stored_as(tensors.get(name, tensor).dtype, tensor)
            if name in tensors and tensor.shape != tensors[name].shape:
                shapes = f"{list(tensor.shape)}, and the argument's is {list(tensors[name].shape)}"
                raise InputError(f"the reference's {name} has shape {shapes}")
            if name not in tensors and argument_of(name) != RETURNED:
                raise InputError(f"the reference returns an {unknown('tensor', name, tensors)}")
            # A copy, since the reference may return one of the arguments that trials overwrite.
            self._judges[name] = ReferenceJudge(
                copy_of(tensor).to(tensors.get(name, tensor).device)
            )
        self._has_reference = True
        self.expected_arguments = [tensors[name] for name in expected if name in tensors]

    def submit(self, point: Point, instructions: list[str | None], runner: Runner) -> None:
        """`instructions` are the matrix instructions of the config's code."""
        seen, again = runner.observe(point), functools.lru_cache(maxsize=1)(runner.observe)
        missing = {*map(argument_of, self._judges.keys() - seen.outputs.keys())}
        if self._has_reference and RETURNED in missing:
            raise InputError(
                "the reference gives a result that the kernel does not return; "
                "for outputs among the arguments, return {argument name: expected tensor}"
            )
        self._overruns[point] = seen.overruns
        operands = {tensor.dtype for tensor in self._call.tensors.values()}

        def judge(name: str, output: Output) -> None:
            def nudged(source: Point | None) -> Iterator[torch.Tensor]:
                if given is None:  # The user's own tolerance is the last word.
                    yield from (outputs[name] for outputs in runner.nudged(source))

            given = given_tolerance(self._tolerance, name)
            usual = tolerance_for(output.values.dtype, operands, instructions)
            reruns = Reruns(lambda other: again(other).outputs[name], nudged)
            self._judges[name].submit(point, output, usual if given is None else given, reruns)

        for name, output in seen.outputs.items():
            is_chosen = self._chosen is True or argument_of(name) in (self._chosen or ())
            if is_chosen and not self._has_reference and name not in self._judges:
                self._judges[name] = VoteJudge(self._inputs_hold_nan)
            if name in self._judges:
                judge(name, output)

    @property
    def judged(self) -> Collection[str]:
        """The outputs that the reference names, or else that are voted on."""
        return self._judges.keys()

    def fault(self, point: Point) -> str | None:
        """Why a config must not win, if it must not."""
        if fault := self._output_fault(point):
            return fault
        within = (other for other, overruns in self._overruns.items() if not overruns)
        if self._overruns.get(point) and not all(map(self._output_fault, within)):
            return "it writes beside a view that other configs stay within"
        return None

    def _output_fault(self, point: Point) -> str | None:
        faults = ((name, judge.fault(point)) for name, judge in self._judges.items())
        return next((f"{name} {fault}" for name, fault in faults if fault), None)

    def doubts(self, point: Point) -> dict[str, str]:
        """The outputs on which a config without a fault is still unchecked, with the reasons."""
        doubts = ((name, judge.doubt(point)) for name, judge in self._judges.items())
        return {name: doubt for name, doubt in doubts if doubt}


@functools.cache
def load_checking_kernels(dtype: torch.dtype, device: torch.device) -> None:
    """torch loads each of its kernels on first use. Have that happen while the workers start."""
    with suppress(RuntimeError):  # torch does no arithmetic on some dtypes.
        tensor = torch.ones(64, 64, dtype=dtype, device=device)
        (memory := TrialMemory({"": tensor}, lambda size: True)).save(tensor)
        output = memory.take_outputs(lambda: None, [tensor], [])[0][""]
        mismatches(output.values, tensor, 0.1).any()
        is_blank(output)
        flaw_of(tensor)
