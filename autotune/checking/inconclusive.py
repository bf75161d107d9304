"""Data on which a check cannot tell right from wrong, such as an empty batch, zeros or NaN."""

from collections.abc import Collection, Mapping

import torch

from autotune.checking.saved_tensors import Output
from autotune.checking.tensors import bits, comparable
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


def holds_nan(tensors: Collection[torch.Tensor]) -> bool:
    """Or an overflow, which soon becomes NaN. Minus infinity is a mask, and does not count."""
    floats = (comparable(t) for t in tensors if t.is_floating_point() and t.numel())
    return any(not tensor.amax() < torch.inf for tensor in floats)


def is_blank(output: Output) -> bool:
    values = comparable(output.values)
    return not (output.written & (values != 0) & values.isfinite()).any()


def flaws_in(
    inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, Output], saw_nan: bool
) -> dict[str, str]:
    """What made a check inconclusive, by the name of the input, or as `RESULT`.

    An accumulator starts as zeros, and unread padding may hold NaN, so neither counts.
    """
    nans = {name: comparable(output.values).isnan() for name, output in outputs.items()}
    saw_nan = saw_nan or any(mask.any() for mask in nans.values())
    flaws = {
        name: flaw
        for name, tensor in inputs.items()
        if (flaw := flaw_of(tensor)) and (saw_nan if flaw == NAN else name not in outputs)
    }
    if any((nans[name] & output.written).any() for name, output in outputs.items()):
        flaws[RESULT] = NAN
    elif all(map(is_blank, outputs.values())):
        flaws[RESULT] = ZEROS
    return flaws
