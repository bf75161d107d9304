"""Block-scaled fp8 and int8, and MXFP4, in plain torch: for making inputs and for references."""

import torch
from torch.nn.functional import pad

from autotune.checking import fp4
from autotune.errors import InputError

MX_BLOCK = 32
"""How many values along K share one e8m0 scale."""

Block = tuple[int, int]


def quantise(
    values: torch.Tensor, block: Block, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise to fp8 or int8, with a float32 scale for each block of the last two dimensions.

    Blocks at the edges may be partial.
    """
    limit = (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max
    scales = (_largest(values, block) / limit).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = (values / _spread(scales, block, values.shape)).clamp_(-limit, limit)
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), scales


def dequantise(quantised: torch.Tensor, scales: torch.Tensor, block: Block) -> torch.Tensor:
    return quantised.float() * _spread(scales.float(), block, quantised.shape)


def quantise_mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return e2m1 pairs `[..., K / 2]` and e8m0 scales `[..., ceil(K / 32)]`, both as uint8."""
    if values.shape[-1] % 2:
        raise InputError(f"MXFP4 packs values in pairs, so K must be even, not {values.shape[-1]}")
    # e8m0 has float32's exponent. OCP's rule gives a block's largest value e2m1's top exponent, 2.
    exponents = _largest(values, (1, MX_BLOCK)).view(torch.int32) >> 23
    scales = (exponents - 2).clamp(min=0).to(torch.uint8)
    return fp4.pack(values / _spread(_powers(scales), (1, MX_BLOCK), values.shape)), scales


def dequantise_mxfp4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return dequantise(fp4.unpack(packed), _powers(scales), (1, MX_BLOCK))


def uneven_normal(rows: int, columns: int, block: Block, device: str) -> torch.Tensor:
    """Draw values whose size varies 16-fold between blocks, so that a misread scale shows."""
    blocks = -(-rows // block[0]), -(-columns // block[1])
    sizes = torch.exp2(-4 * torch.rand(blocks, device=device))
    return dequantise(torch.randn(rows, columns, device=device), sizes, block)


def _powers(e8m0: torch.Tensor) -> torch.Tensor:
    return e8m0.view(torch.float8_e8m0fnu).float()


def _largest(values: torch.Tensor, block: Block) -> torch.Tensor:
    (rows, columns), (height, width) = values.shape[-2:], block
    sizes = pad(values.abs(), (0, -columns % width, 0, -rows % height))
    blocks = torch.unflatten(sizes.unflatten(-1, (-1, width)), -3, (-1, height))
    return blocks.amax((-3, -1)).float()


def _spread(scales: torch.Tensor, block: Block, shape: torch.Size) -> torch.Tensor:
    """Repeat each block's scale for all of the block's elements."""
    by_row = scales.repeat_interleave(block[0], -2)[..., : shape[-2], :]
    return by_row.repeat_interleave(block[1], -1)[..., : shape[-1]]
