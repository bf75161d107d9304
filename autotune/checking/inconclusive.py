"""Data on which a check cannot tell right from wrong, such as an empty batch, zeros or NaN."""

from collections.abc import Callable, Mapping

import torch

from autotune.checking.tensors import bits, comparable
from autotune.checking.trial_memory import Output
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
