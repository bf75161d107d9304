"""What the launches of all bundled GEMM kernels share."""

import operator
from typing import NamedTuple

import torch
import triton.language as tl

from autotune.device.backend import current_target
from autotune.kernels.gemm_kernels import sum_splits
from autotune.space.values import cdiv, next_pow2

_FEW_SPLITS = 8
_SMALL_OPERAND_BYTES = 2**24
_LARGE_TILE = 128 * 192


class Product(NamedTuple):
    """`c = (a * a_scale) @ (b * b_scale) + bias`. A scale is one value, or a vector."""

    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    bias: torch.Tensor | None
    a_scale: torch.Tensor | None = None
    b_scale: torch.Tensor | None = None
    fast_accum: bool = True

    @property
    def scales_each(self) -> list[bool]:
        """Whether each row has a scale of its own, and whether each column has."""
        return [scale is not None and scale.numel() > 1 for scale in (self.a_scale, self.b_scale)]


def split_steps(K: int, block_k: int, most_splits: int) -> tuple[int, int]:
    """Return the steps along K of each split, and the number of splits that have work."""
    steps = cdiv(K, block_k)
    steps_per_split = cdiv(steps, most_splits)
    return steps_per_split, cdiv(steps, steps_per_split)


def as_rows(matrix: torch.Tensor, *block: int) -> tuple[torch.Tensor, list[int]]:
    """Return a matrix and a block's shape, both transposed if that makes rows contiguous."""
    return (matrix, [*block]) if matrix.stride(1) == 1 else (matrix.T, [*block[::-1]])


def strides_of(tensor: torch.Tensor) -> tuple[int | None, ...]:
    """Return the strides of the batch (None if there is none), the rows and the columns."""
    return (None, *tensor.stride())[-3:]


def index_type(*tensors: torch.Tensor) -> tl.dtype:
    extents = (sum(map(operator.mul, each.shape, each.stride())) for each in tensors)
    return tl.int64 if max(extents) >= 2**31 else tl.int32


def overlap_options() -> dict[str, bool]:
    """Return the options that let a kernel be set up while the one before it ends."""
    overlaps = current_target().overlaps_launches
    return {"OVERLAP": overlaps} | ({"launch_pdl": True} if overlaps else {})


def admits_next(M: int, N: int, row_bytes: int, block_m: int, block_n: int, splits: int) -> int:
    """Whether the next kernel's programs may be placed before this one's have ended.

    An idle GPU spreads a partial wave evenly, and gives consecutive programs to neighbouring SMs,
    whose equal loads from L2 are merged. Early programs take whichever SMs come free, which cost up
    to 25% on an H200. So they are admitted only where their place matters little.

    The answer is 0 or 1, since Triton 3.6's interpreter takes no bool as an argument.
    """
    is_next_a_sum = splits > 1
    is_brief = (M + N) * row_bytes <= _SMALL_OPERAND_BYTES
    is_one_full_row = block_m >= M and cdiv(N, block_n) > 0.9 * current_target().cu_count
    return int(is_next_a_sum or is_brief or is_one_full_row or block_m * block_n >= _LARGE_TILE)


def launch_sum(partials: torch.Tensor, c: torch.Tensor, splits: int, rows_each: int) -> None:
    """Add up split-K's partial sums, which begin every `rows_each` rows."""
    M, N = c.shape[-2:]
    # A thread adds up all splits of four columns. Many splits are better shared between threads.
    block = 16 * current_target().wave_size if splits <= _FEW_SPLITS else 256
    sum_splits[c.numel() // N * cdiv(N, block),](
        *(partials, c, rows_each, M, N, *strides_of(c), splits),
        MAX_SPLITS=next_pow2(splits),
        BLOCK=block,
        INDEX=index_type(partials, c),
        **overlap_options(),
    )
