"""The host code of Hopper's GEMM: it turns a tile's size into a plan, and launches it."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels.product import Product, admits_next, as_rows, launch_sum, split_steps
from autotune.kernels.warpgroup_kernel import Plan, warpgroup_gemm
from autotune.space.values import cdiv

WARPGROUPS = {64: 1, 128: 2, 192: 3, 256: 2}
"""The number of warpgroups for each width of a tile."""
_BARRIER_BYTES = 512
_ENOUGH_STAGES = 5
"""Beyond this many stages, shared memory is better spent on the result."""


def launch_warpgroups(product: Product, knobs: dict[str, Any]) -> None:
    a, b, c = product[:3]
    (M, N), K, target = c.shape, a.shape[1], current_target()
    block_m, block_n, block_k = (knobs[f"BLOCK_{size}"] for size in "MNK")
    if not can_multiply(a, b):
        raise InputError("Hopper's fp8 instruction needs both operands to be contiguous along K")
    steps_per_split, splits = split_steps(K, block_k, knobs["SPLIT_K"])
    tiles_m = cdiv(M, block_m)
    rows = tiles_m * block_m
    sums = c.new_empty(splits * rows, N, dtype=torch.float32) if splits > 1 else c

    groups, row_bytes = WARPGROUPS[block_n], block_k * a.itemsize
    stages, held = _share_memory(block_m, block_n, row_bytes, sums.itemsize, target.lds_bytes)
    box = min(held, block_m & -block_m)
    heights = pieces_of(block_m, 256 if product.fast_accum and groups < 3 else 128)
    scale_rows, scale_columns = product.scales_each
    plan = Plan(
        block_m=block_m,
        block_k=block_k,
        operand_bytes=a.itemsize,
        warpgroups=groups,
        blocks_each=block_n // 64 // groups,
        stages=min(stages, knobs["num_stages"]),
        store_slots=held // box,
        a_transposed=a.stride(1) != 1,
        b_transposed=b.stride(1) != 1,
        scale_rows=scale_rows,
        scale_columns=scale_columns,
        method=_method(heights, block_n, row_bytes, product.fast_accum),
    )
    tasks = tiles_m * cdiv(N, block_n) * splits
    warpgroup_gemm[min(tasks, target.cu_count),](
        *(*[_describe(a, height, block_k) for height in heights], None, None)[:3],
        *(_describe(b, block_k, 64), _describe(sums, box, 64)),
        *(M, N, K, steps_per_split, tasks, min(knobs["GROUP_M"], tiles_m)),
        admits_next(M, N, K * a.itemsize, block_m, block_n, splits),
        *(product.bias, product.a_scale, product.b_scale, Plan(*map(gl.constexpr, plan))),
        launch_pdl=True,
    )
    if splits > 1:
        launch_sum(sums, c, splits, rows)


def can_multiply(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.itemsize > 1 or (a.stride(1) == 1 and b.stride(1) != 1)


def _method(heights: list[int], block_n: int, row_bytes: int, fast_accum: bool) -> str:
    """Choose `Plan.method`. The limits are where each was measured to be faster, on an H200."""
    block_m, groups = sum(heights), WARPGROUPS[block_n]
    blocks = block_n // 64 // groups
    if fast_accum:
        has_small_piece = len(heights) > 1 and min(heights) < 64
        has_room = blocks * (block_m // 2 + row_bytes // 8) <= 208
        is_worth_it = has_small_piece and hides_reads(block_m, block_n) and has_room
        return "from registers" if is_worth_it else "queued"
    registers = block_m // 2 * (blocks + row_bytes // 128)
    return "exact" if registers <= (192 if groups < 3 else 128) else "exact in turn"


def hides_reads(block_m: int, block_n: int) -> bool:
    """Whether one warpgroup's step is long enough to hide another's read of `b` into registers."""
    return block_m * block_n > 112 * 128


def pieces_of(height: int, most: int) -> list[int]:
    """Split `height` into powers of two. A piece above `most` would need too many registers.

    The smallest come first, which was up to 15% faster than the reverse. Pieces of 8 rows gained
    nothing over padding to 16.
    """
    rest = height % most
    return [piece for piece in (16, 32, 64, 128) if rest & piece] + [most] * (height // most)


def _share_memory(
    block_m: int, block_n: int, row_bytes: int, sum_bytes: int, lds_bytes: int
) -> tuple[int, int]:
    """Divide shared memory: return the stages of loads, and the result's rows per warpgroup."""

    def stages(held: int) -> int:
        free = lds_bytes - _BARRIER_BYTES - WARPGROUPS[block_n] * held * 64 * sum_bytes
        return free // ((block_m + block_n) * row_bytes)

    options = [rows for rows in (128, 64, 32, 16) if rows <= min(block_m, 256 // sum_bytes)]
    held = max(options, key=lambda rows: min(stages(rows), _ENOUGH_STAGES))
    return max(stages(held), 2), held


def _describe(matrix: torch.Tensor, *block: int) -> TensorDescriptor:
    rows, shape = as_rows(matrix, *block)
    swizzle = min(128, shape[1] * rows.itemsize)
    return TensorDescriptor.from_tensor(
        rows, shape, gl.NVMMASharedLayout(swizzle, 8 * rows.itemsize, 2)
    )
