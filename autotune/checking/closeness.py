"""When two tensors count as equal: element by element, relative to their size and dtype."""

from collections.abc import Iterable

import torch

from autotune.checking import mx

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
    if output in mx.DTYPES:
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
    if actual.dtype in mx.DTYPES:
        return mx.mismatches(actual, expected, tolerance)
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
    return mx.show(element) if element.dtype in mx.DTYPES else f"{element.item():.6g}"
