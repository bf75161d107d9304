"""Converts to and from e2m1, the format of MXFP4, which torch can store but not convert.

A value is a sign and one of eight magnitudes. Two share a byte, the even index in the low half.
The stored digest of the MXFP4 GEMM's reference covers the text `fp4.unpack`, so keep that name.
"""

import torch


def pack(values: torch.Tensor) -> torch.Tensor:
    """Round to e2m1, with ties to the even code. Returns half as many bytes in each row."""
    size = values.abs().clamp(max=6.0)
    # The magnitudes go up by 0.5 as far as 2, then by 1 as far as 4, then by 2.
    code = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round()
    halves = (code + 8 * values.signbit()).to(torch.uint8)
    return halves[..., ::2] | halves[..., 1::2] << 4


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Convert to float32, which gives twice as many values in each row."""
    pairs = packed.view(torch.uint8)
    halves = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-min(2, pairs.ndim + 1))
    code = (halves & 7).float()
    size = torch.maximum(torch.maximum(code / 2, code - 2), 2 * code - 8)
    return torch.where(halves < 8, size, -size)
