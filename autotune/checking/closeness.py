"""Telling rounding from a fault, by seeing how far the output moves when the inputs barely do.

A tolerance that suits most elements is too tight for a sum that cancels, or for a quantiser at a
tie. So when outputs disagree, the trusted side runs again on inputs that are nudged by about one
rounding error. An element that moves as far as it disagrees is at the mercy of rounding.

When two tensors count as equal: element by element, relative to their size and dtype.

Judging tensors of the MX types, e2m1 pairs and e8m0, on which torch does no arithmetic.

The e2m1 format of MXFP4, which torch can store but not convert.

A value is a sign and one of eight sizes. Two share a byte, the even index in the low half.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

LARGEST = 6.0


def pack_fp4(values: torch.Tensor) -> torch.Tensor:
    """Bytes, half as many along the last dimension. Ties round to the even code."""
    size = values.abs().clamp(max=LARGEST)
    # The sizes go up by 0.5 as far as 2, then by 1 as far as 4, then by 2.
    code = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round()
    halves = (code + 8 * values.signbit()).to(torch.uint8)
    return halves[..., ::2] | halves[..., 1::2] << 4


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """float32, twice as many along the last dimension."""
    pairs = packed.view(torch.uint8)
    halves = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-min(2, pairs.ndim + 1))
    code = (halves & 7).float()
    size = torch.maximum(torch.maximum(code / 2, code - 2), 2 * code - 8)
    return torch.where(halves < 8, size, -size)


FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
DTYPES = (FP4, E8M0)

_NAN = 255


def mx_stored_as(dtype: torch.dtype, expected: torch.Tensor) -> torch.Tensor:
    """A reference's tensor as an output of `dtype` would hold it, if either is of an MX type."""
    if dtype not in DTYPES and (dtype != torch.uint8 or expected.dtype not in DTYPES):
        return expected
    if expected.dtype in (*DTYPES, torch.uint8):
        return expected.view(dtype)
    if dtype == E8M0:
        return expected.float().to(E8M0)
    is_paired = expected.ndim and expected.shape[-1] % 2 == 0
    return pack_fp4(expected.float()).view(FP4) if is_paired else expected


def mx_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """A float for each byte: zero where it holds only zeros or the least scale, and NaN for NaN."""
    codes = tensor.view(torch.uint8)
    if tensor.dtype == FP4:
        return (codes & 0x77).float()
    return codes.float().masked_fill_(codes == _NAN, torch.nan)


def mx_mismatches(actual: torch.Tensor, expected: torch.Tensor, share: float) -> torch.Tensor:
    """A mask of the bytes that differ. Up to a `share` of the values may be off by a factor of two.

    That is what a sum in another order does to a block whose scale is on the edge of rounding.
    It is rare, and a config that does it often is wrong.
    """
    distance = (_ranks(actual) - _ranks(expected)).abs()
    is_rare = distance.count_nonzero() <= share * distance.numel()
    doubling = 2 if actual.dtype == FP4 else 1
    return (distance > (doubling if is_rare else 0)).any(-1)


def _ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Each value's place among those of its type, with a last dimension for a byte's values."""
    codes = tensor.view(torch.uint8).to(torch.int16)[..., None]
    if tensor.dtype == E8M0:
        return codes.masked_fill(codes == _NAN, -_NAN)
    halves = torch.cat([codes & 15, codes >> 4], -1)
    return torch.where(halves < 8, halves, 8 - halves)


def show_mx(element: torch.Tensor) -> str:
    if element.dtype == E8M0:
        return f"{element.float().item():.6g}"
    return "({:g}, {:g})".format(*unpack_fp4(element).tolist())


_CHUNK = 2**24

FLOAT32_TOLERANCE, _HALF, _BFLOAT = 2e-4, 2**-7, 2**-5
_MX_SHARE = 2**-4
"""Of an MX output's values, how many may have been rounded the other way."""
# Several units in the last place, and for float32 and float64 the effect of summing in any order.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: FLOAT32_TOLERANCE,
    torch.float16: _HALF,
    torch.bfloat16: _BFLOAT,
    torch.complex64: FLOAT32_TOLERANCE,
    torch.complex128: 1e-9,
}


def tolerance_for(
    output: torch.dtype, operands: Iterable[torch.dtype], instructions: Iterable[str | None]
) -> float:
    """The relative error allowed in an output: that of the coarsest format on its way."""
    if not (output.is_floating_point or output.is_complex):
        return 0.0
    if output in DTYPES:
        return _MX_SHARE
    own = _TOLERANCES.get(output) or 1.5 * torch.finfo(output).eps
    # 8-bit operands are exact in a reference; only the sums of their products are rounded.
    inputs = [_TOLERANCES.get(dtype, _BFLOAT) for dtype in operands if dtype.is_floating_point]
    return max([own, *inputs, *(_matrix_tolerance(each) for each in instructions if each)])


def _matrix_tolerance(instruction: str) -> float:
    """A float32 kernel may multiply in tf32, or in whatever it casts its operands to."""
    if any(coarse in instruction for coarse in ("bf16", "f8", "fp8", "e4m3", "e5m2")):
        return _BFLOAT
    return _HALF if any(half in instruction for half in ("f16", "tf32", "xf32")) else 0.0


def mismatches(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    """A mask of the elements that differ. NaN and infinity match only themselves.

    An element may be off by `tolerance` times its own size plus the typical size, since a sum
    that cancels to nearly nothing keeps the rounding error of its terms.
    """
    if actual.dtype in DTYPES:
        return mx_mismatches(actual, expected, tolerance)
    exact = not (actual.is_floating_point() or actual.is_complex())
    if exact and not tolerance:
        return actual != expected
    wide = torch.float64 if exact or actual.element_size() >= 8 else torch.float32
    wide = torch.complex128 if actual.is_complex() else wide
    found, wanted = actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK)
    typical = _typical_size(wanted, wide)
    # Below the smallest normal number, precision is absolute.
    floor = 0.0 if exact else torch.finfo(actual.dtype).tiny
    masks = []
    for a, e in zip(found, wanted, strict=True):
        # A reference in a wider type may hold a value at which the output rightly overflows.
        overflows = a.isinf() & (a == e.to(a.dtype)) if a.dtype == torch.float16 else False
        a, e = a.to(wide), e.to(wide)
        close = (a - e).abs() <= tolerance * (e.abs() + typical + floor)
        masks.append(~(close & e.isfinite() | overflows | (a == e) | a.isnan() & e.isnan()))
    return torch.cat(masks).view(actual.shape)


def _typical_size(chunks: Iterable[torch.Tensor], wide: torch.dtype) -> torch.Tensor:
    """The geometric mean of the elements' sizes, doubled: for normal data, their deviation.

    Unlike a plain mean, it is not swamped by a few huge values such as an attention mask's.
    """
    logs = (chunk.to(wide).abs().log() for chunk in chunks)
    sums = [torch.stack([log.nan_to_num(0, 0, 0).sum(), log.isfinite().sum()]) for log in logs]
    total, count = torch.stack(sums).sum(0)
    return torch.nan_to_num(2 * (total / count).exp(), 0)


def describe(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> str:
    first = int(wrong.reshape(-1).to(torch.uint8).argmax())
    index: list[int] = []
    for size in reversed(wrong.shape):
        first, position = divmod(first, size)
        index.insert(0, position)
    found, wanted = (_show(tensor[tuple(index)]) for tensor in (actual, expected))
    return (
        f"{int(wrong.count_nonzero()):,} of {wrong.numel():,} elements, "
        f"such as {found} for {wanted} at {index}"
    )


def _show(element: torch.Tensor) -> str:
    return show_mx(element) if element.dtype in DTYPES else f"{element.item():.6g}"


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
    if actual.dtype in DTYPES or actual.is_complex():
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
