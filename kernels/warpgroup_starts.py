"""The tiles of Hopper's GEMM that a search tries first.

Its time jumps wherever the tiles need one more wave, so a search by small steps would miss the
best. A rough model of the time finds the few tiles that fill the GPU well.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from autotune.kernels.warpgroup_launch import WARPGROUPS, can_multiply, hides_reads, pieces_of
from autotune.space.values import cdiv

HEIGHTS = [*range(16, 225, 16), 256]
SPLITS = [1, 2, 3, 4, 6, 8]
_WITH_TWO_DEPTHS = 3
"""How many of the likeliest tiles are proposed with a second BLOCK_K."""

# These were fitted to an H200's times.
_CYCLES_A_US = 1650
_LEAST_PIECE = 48
"""A lower piece takes as long as one of this height."""
_EXTRA_ROWS = 6
"""What such a piece costs beyond its own height instead, where `b` is read into registers."""
_L2_BYTES_A_CYCLE = 72
"""This is the bandwidth of one SM."""
_MEMORY_BYTES_A_US = 4.8e6
_STEP_CYCLES = 48
"""A step's barriers take this long, whatever its size."""
_SUM_US = 4


def likely_tiles(
    a: torch.Tensor, b: torch.Tensor, describable: bool, arch: str, cu_count: int
) -> Iterator[dict[str, Any]]:
    """Yield configs, the likeliest winner first. The space's rules remove any that cannot run."""
    if not (describable and arch == "sm_90" and can_multiply(a, b)):
        return
    (M, K), N = a.shape, b.shape[1]

    def us(tile: tuple[int, int, int]) -> float:
        return estimated_us(M, N, K, a.itemsize, *tile, cu_count)

    tiles = sorted(itertools.product(HEIGHTS, WARPGROUPS, SPLITS), key=us)
    for place, (height, width, splits) in enumerate(tiles):
        is_one_wave = cdiv(M, height) * cdiv(N, width) * splits <= cu_count
        for row_bytes in _depths(height + width, a.itemsize)[: 1 + (place < _WITH_TWO_DEPTHS)]:
            yield {
                "TMA": "warpgroups",
                "BLOCK_M": height,
                "BLOCK_N": width,
                "BLOCK_K": row_bytes // a.itemsize,
                "SPLIT_K": splits,
                # About 16 neighbouring SMs merge their loads, and do best on 4 x 4 tiles.
                **({"GROUP_M": 4} if is_one_wave and M > 64 else {}),
                "num_warps": 4 if width == 64 else 8,
                "num_stages": 8,
            }


def _depths(rows: int, itemsize: int) -> list[int]:
    """List the bytes per row of a step: a small tile needs many, and a large one has no room."""
    if rows <= 96:
        return [512, 256]
    if rows <= (256 if itemsize == 1 else 160):
        return [256, 128]
    return [128, 256] if rows <= 288 else [128]


def estimated_us(
    M: int, N: int, K: int, itemsize: int, height: int, width: int, splits: int, cu_count: int
) -> float:
    tasks, row_bytes = cdiv(M, height) * cdiv(N, width) * splits, K * itemsize
    pieces = pieces_of(height, 256)
    if itemsize > 1 and hides_reads(height, width):
        rows = height + _EXTRA_ROWS * sum(piece < _LEAST_PIECE for piece in pieces)
    else:
        rows = sum(max(piece, _LEAST_PIECE) for piece in pieces)
    multiplying = width / 32 * rows
    loading = (height + width) * 128 / _L2_BYTES_A_CYCLE
    step = _STEP_CYCLES + max(multiplying, loading)
    cycles = cdiv(row_bytes, 128 * splits) * step + height * width / 20
    in_waves = cdiv(tasks, cu_count) * cycles / _CYCLES_A_US
    from_memory = (M + N) * row_bytes / _MEMORY_BYTES_A_US
    summing = (splits > 1) * (_SUM_US + splits * M * N * 8 / _MEMORY_BYTES_A_US)
    return math.pow(in_waves**4 + from_memory**4, 1 / 4) + summing
