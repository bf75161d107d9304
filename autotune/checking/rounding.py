"""Telling rounding from a fault, by seeing how far the output moves when the inputs barely do.

A tolerance that suits most elements is too tight for a sum that cancels, or for a quantiser at a
tie. So when outputs disagree, the trusted side runs again on inputs that are nudged by about one
rounding error. An element that moves as far as it disagrees is at the mercy of rounding.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from autotune.checking import mx
from autotune.checking.closeness import FLOAT32_TOLERANCE, tolerance_for

NUDGES = 8
"""Each is tried in both directions, so a value on a tie is sure to cross it."""
_NUDGE_SHARE = 1 / 4
"""Of the input's tolerance. For a 16-bit input that is one or two units in the last place."""
_RARE = 0.01
"""A 16-bit nudge can move a steep function a long way, so it excuses only this share of values."""


def nudges(
    inputs: Sequence[torch.Tensor], instructions: Sequence[str | None]
) -> Iterator[Callable[[], None]]:
    """Functions that each nudge all the inputs in place, from the values that those have now."""
    # Whole numbers are exact, and may be masks or indices. So are 8-bit floats.
    inexact = [t for t in inputs if t.element_size() > 1 and t.frac().nan_to_num().any()]
    coarsest = min((tensor.element_size() for tensor in inexact), default=0)

    def nudge_all(seed: int, direction: int) -> None:
        for place, tensor in enumerate(inexact):
            multiplied_by = instructions if tensor.element_size() == coarsest else ()
            size = _NUDGE_SHARE * tolerance_for(tensor.dtype, [], multiplied_by)
            _nudge(tensor, direction * size, seed * len(inexact) + place)

    for seed in range(NUDGES if inexact else 0):
        yield from (partial(nudge_all, seed, direction) for direction in (1, -1))


def _nudge(tensor: torch.Tensor, size: float, seed: int) -> None:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    signs = torch.empty_like(tensor).bernoulli_(generator=generator).mul_(2).sub_(1)
    nudged = tensor.addcmul(tensor, signs, value=size)
    # A value that grew past all the others could index past the end of a table.
    largest = tensor.nan_to_num(0, 0, 0).abs().max()
    tensor.copy_(nudged.where(nudged.abs() <= largest, tensor))


def is_rounding(
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
    tolerance: float,
    nudged: Iterable[torch.Tensor],
) -> bool:
    """Whether rounding explains all the `wrong` elements. `nudged` are other runs of `expected`."""
    if actual.dtype in mx.DTYPES or actual.is_complex():
        return False
    if tolerance > FLOAT32_TOLERANCE and wrong.count_nonzero() > max(1, _RARE * wrong.numel()):
        return False

    def suspects(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(wrong.device).double()[wrong]

    wanted = suspects(expected)
    error = (suspects(actual) - wanted).abs()
    if not error.isfinite().all():
        return False
    # Nudges are random, and may by chance move a float less than its rounding did.
    reach = 2 if actual.is_floating_point() else 1
    is_explained = torch.zeros_like(error, dtype=torch.bool)
    for other in nudged:
        if other.shape != expected.shape:
            return False
        moved = (suspects(other) - wanted).abs().nan_to_num(0, 0, 0)
        is_explained |= (moved > 0) & (error <= reach * moved)
        if is_explained.all():
            return True
    return False
