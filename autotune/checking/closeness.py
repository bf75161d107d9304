"""Decides whether two results are equal, and tells rounding error from a fault.

`mismatches` compares tensors element by element, within the tolerance that their dtypes suggest.
No tolerance suits a sum that cancels, or a quantiser at a tie, so an element that misses it gets
a second chance. The trusted side runs again on inputs that `nudges` has moved by about one
rounding error. If that moves the element as far as it disagrees, `is_rounding` excuses it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from autotune.checking import fp4
from autotune.checking.tensors import E8M0, E8M0_NAN, FP4, MX_DTYPES

# These allow several units in the last place, and the effect of summing in any order.
_FLOAT64, _FLOAT32, _FLOAT16, _BFLOAT16 = 1e-9, 2e-4, 2**-7, 2**-5
_TOLERANCES = {
    torch.float64: _FLOAT64,
    torch.float32: _FLOAT32,
    torch.float16: _FLOAT16,
    torch.bfloat16: _BFLOAT16,
    torch.complex64: _FLOAT32,
    torch.complex128: _FLOAT64,
}
_MX_SHARE = 2**-4
"""The tolerance of an MX output is the share of its values that may be rounded the other way."""
_CHUNK = 2**24
"""Tensors are widened this many elements at a time, to bound the memory that comparing takes."""

_NUDGES = 8
"""Each random nudge is tried in both directions, so a value on a tie is sure to cross it."""
_NUDGE_SHARE = 1 / 4
"""A nudge is this share of the input's tolerance: one or two last places of a 16-bit number."""
_MOST_EXCUSED = 0.01
"""A 16-bit nudge can move a steep function a long way, so it excuses only this share of values."""


def tolerance_for(
    output: torch.dtype, operands: Iterable[torch.dtype], instructions: Iterable[str | None]
) -> float:
    """Return the relative error allowed in an output: that of the coarsest format on its way."""
    if not (output.is_floating_point or output.is_complex):
        return 0.0
    if output in MX_DTYPES:
        return _MX_SHARE
    own = _TOLERANCES.get(output) or 1.5 * torch.finfo(output).eps
    # 8-bit operands are exact in a reference; only the sums of their products are rounded.
    inputs = [_TOLERANCES.get(dtype, _BFLOAT16) for dtype in operands if dtype.is_floating_point]
    return max([own, *inputs, *map(_matrix_tolerance, filter(None, instructions))])


def _matrix_tolerance(instruction: str) -> float:
    """A float32 kernel may multiply in tf32, or in whatever it casts its operands to."""
    if any(coarse in instruction for coarse in ("bf16", "f8", "fp8", "e4m3", "e5m2")):
        return _BFLOAT16
    return _FLOAT16 if any(half in instruction for half in ("f16", "tf32", "xf32")) else 0.0


def mismatches(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Return a mask of the elements that differ. NaN and infinity match only themselves.

    An element may be off by `tolerance` times its own size plus the typical size, since a sum
    that cancels to nearly nothing keeps the rounding error of its terms.
    """
    if actual.dtype in MX_DTYPES:
        return _mx_mismatches(actual, expected, tolerance)
    is_integer = not (actual.is_floating_point() or actual.is_complex())
    if is_integer and not tolerance:
        return actual != expected
    wide = torch.float64 if is_integer or actual.element_size() >= 8 else torch.float32
    wide = torch.complex128 if actual.is_complex() else wide
    expected_chunks = expected.reshape(-1).split(_CHUNK)
    typical = _typical_size(expected_chunks, wide)
    # Below the smallest normal number, precision is absolute.
    floor = 0.0 if is_integer else torch.finfo(actual.dtype).tiny
    is_half, masks = actual.dtype == torch.float16, []
    for found, wanted in zip(actual.reshape(-1).split(_CHUNK), expected_chunks, strict=True):
        # A reference in a wider type may hold a value at which the output rightly overflows.
        overflows = found.isinf() & (found == wanted.to(found.dtype)) if is_half else False
        found, wanted = found.to(wide), wanted.to(wide)
        close = (found - wanted).abs() <= tolerance * (wanted.abs() + typical + floor)
        same = (found == wanted) | found.isnan() & wanted.isnan()
        masks.append(~(close & wanted.isfinite() | overflows | same))
    return torch.cat(masks).view(actual.shape)


def _typical_size(chunks: Iterable[torch.Tensor], wide: torch.dtype) -> torch.Tensor:
    """Return twice the geometric mean of the magnitudes, which for normal data is the deviation.

    Unlike a plain mean, it is not swamped by a few huge values such as an attention mask's.
    """
    logs = (chunk.to(wide).abs().log() for chunk in chunks)
    sums = [torch.stack([log.nan_to_num(0, 0, 0).sum(), log.isfinite().sum()]) for log in logs]
    total, count = torch.stack(sums).sum(0)
    return torch.nan_to_num(2 * (total / count).exp(), 0)


def describe_mismatches(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> str:
    """Say how many elements are `wrong`, and show the first of them."""
    first = int(wrong.reshape(-1).to(torch.uint8).argmax())
    index = tuple(map(int, np.unravel_index(first, wrong.shape)))
    return (
        f"{int(wrong.count_nonzero()):,} of {wrong.numel():,} elements, "
        f"such as {_show(actual[index])} for {_show(expected[index])} at {list(index)}"
    )


def _show(element: torch.Tensor) -> str:
    if element.dtype == FP4:
        return "({:g}, {:g})".format(*fp4.unpack(element).tolist())
    return f"{(element.float() if element.dtype == E8M0 else element).item():.6g}"


def is_rounding(
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
    tolerance: float,
    nudged: Iterable[torch.Tensor],
) -> bool:
    """Return whether rounding explains all the `wrong` elements.

    `nudged` yields what `expected` becomes on nudged inputs, and is read only as far as needed.
    """
    if actual.dtype in MX_DTYPES or actual.is_complex():
        return False
    if tolerance > _FLOAT32 and wrong.count_nonzero() > max(1, _MOST_EXCUSED * wrong.numel()):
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
    for rerun in nudged:
        if rerun.shape != expected.shape:
            return False
        moved = (suspects(rerun) - wanted).abs().nan_to_num(0, 0, 0)
        is_explained |= (moved > 0) & (error <= reach * moved)
        if is_explained.all():
            return True
    return False


def nudges(
    inputs: Sequence[torch.Tensor], instructions: Sequence[str | None]
) -> Iterator[Callable[[], None]]:
    """Yield functions that each move all the inputs, in place, by about one rounding error."""
    # Whole numbers are exact, and may be masks or indices. So are 8-bit floats.
    wide = (tensor for tensor in inputs if tensor.element_size() > 1)
    inexact = [tensor for tensor in wide if tensor.frac().nan_to_num().any()]
    coarsest = min((tensor.element_size() for tensor in inexact), default=0)

    def nudge_all(seed: int, direction: int) -> None:
        for i, tensor in enumerate(inexact):
            multiplied_by = instructions if tensor.element_size() == coarsest else ()
            size = _NUDGE_SHARE * tolerance_for(tensor.dtype, [], multiplied_by)
            _nudge(tensor, direction * size, seed * len(inexact) + i)

    for seed in range(_NUDGES if inexact else 0):
        yield from (partial(nudge_all, seed, direction) for direction in (1, -1))


def _nudge(tensor: torch.Tensor, size: float, seed: int) -> None:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    signs = torch.empty_like(tensor).bernoulli_(generator=generator).mul_(2).sub_(1)
    nudged = tensor.addcmul(tensor, signs, value=size)
    # A value that grew past all the others could index past the end of a table.
    largest = tensor.nan_to_num(0, 0, 0).abs().max()
    tensor.copy_(nudged.where(nudged.abs() <= largest, tensor))


def mx_stored_as(dtype: torch.dtype, expected: torch.Tensor) -> torch.Tensor:
    """Convert a reference's tensor to an output's `dtype`, if either of them has an MX type."""
    if dtype not in MX_DTYPES and (dtype != torch.uint8 or expected.dtype not in MX_DTYPES):
        return expected
    if expected.dtype in (*MX_DTYPES, torch.uint8):
        return expected.view(dtype)
    if dtype == E8M0:
        return expected.float().to(E8M0)
    is_paired = expected.ndim and expected.shape[-1] % 2 == 0
    return fp4.pack(expected.float()).view(FP4) if is_paired else expected


def _mx_mismatches(actual: torch.Tensor, expected: torch.Tensor, share: float) -> torch.Tensor:
    """Return a mask of the bytes that differ. A `share` of values may be off by a factor of two.

    That is what a sum in another order does to a block whose scale is on the edge of rounding.
    It is rare, and a config that does it often is wrong.
    """
    distance = (_mx_ranks(actual) - _mx_ranks(expected)).abs()
    is_rare = distance.count_nonzero() <= share * distance.numel()
    doubling = 2 if actual.dtype == FP4 else 1
    return (distance > (doubling if is_rare else 0)).any(-1)


def _mx_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Return each value's rank within its type. A new last dimension holds one byte's values."""
    codes = tensor.view(torch.uint8).to(torch.int16)[..., None]
    if tensor.dtype == E8M0:
        return codes.masked_fill(codes == E8M0_NAN, -E8M0_NAN)
    halves = torch.cat([codes & 15, codes >> 4], -1)
    return torch.where(halves < 8, halves, 8 - halves)
