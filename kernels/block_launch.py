"""The GEMMs whose scales change along K, fp8 and MXFP4: host code, then device code."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels.gemm import DTYPES
from autotune.kernels.gemm_kernels import (
    _multiply_add,
    _spread_over_chiplets,
    await_earlier_kernel,
    tile_position,
)
from autotune.kernels.gemm_launch import output_for
from autotune.kernels.product import (
    admits_next,
    index_type,
    launch_sum,
    overlap_options,
    split_steps,
)
from autotune.kernels.quantisation import Block
from autotune.space.values import cdiv
from autotune.targets import KNOBS, Work

_DEFAULT_KNOBS = {"GROUP_M": 1, "SPLIT_K": 1, "SWAP": 0, "SCALES_AHEAD": 0, "cache_modifier": ""}


class Operand(NamedTuple):
    """A matrix with K along its rows, and a scale for each block of its bytes."""

    values: torch.Tensor
    scales: torch.Tensor
    block: Block


def checked_output(
    x: Operand, w: Operand, scale_dtype: torch.dtype, out: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Check the operands of `x @ w.T`, and return `out` or a new tensor."""
    if dtype not in DTYPES:
        raise InputError(f"out_dtype must be bf16 or fp16, not {dtype}")
    device = x.values.device
    for name, (values, scales, block) in (("x", x), ("w", w)):
        if values.ndim != 2 or values.device != device:
            found = f"{list(values.shape)} on {values.device}"
            raise InputError(f"{name} must be a matrix on {device}, not {found}")
        shape = cdiv(len(values), block[0]), cdiv(values.shape[1], block[1])
        if (scales.shape, scales.dtype, scales.device) != (shape, scale_dtype, device):
            found = f"{scales.dtype} {list(scales.shape)} on {scales.device}"
            wanted = f"{scale_dtype} {list(shape)} on {device}"
            raise InputError(f"{name}_scale must be {wanted}, not {found}")
    return output_for(x.values, w.values.T, out, None, dtype)


def work(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    out: torch.Tensor,
    K: int,
) -> Work:
    tensors = x, w, x_scale, w_scale, out
    sizes = (min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    return Work(2 * out.numel() * K, sum(sizes), 8 * x.shape[1] // K)


def launch(x: Operand, w: Operand, out: torch.Tensor, K: int, config: triton.Config) -> None:
    knobs, target = _DEFAULT_KNOBS | config.all_kwargs(), current_target()
    steps_per_split, splits = split_steps(K, knobs["BLOCK_K"], knobs["SPLIT_K"])
    sums = out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out[None]

    # Hopper's fp8 instruction has 64 rows, so a small batch is best made its columns.
    sides = [(x, knobs["BLOCK_M"], ""), (w, knobs["BLOCK_N"], knobs["cache_modifier"])]
    (a, block_m, a_cache), (b, block_n, b_cache) = sides[::-1] if knobs["SWAP"] else sides
    c = sums.mT if knobs["SWAP"] else sums
    tensors, (_, M, N), width = (*a[:2], *b[:2], c), c.shape, x.values.shape[1]
    tiles_m = cdiv(M, block_m)
    block_scaled_gemm[tiles_m * cdiv(N, block_n), splits](
        *(*tensors, *(tensor.stride() for tensor in tensors), M, N, width),
        *(steps_per_split, min(knobs["GROUP_M"], tiles_m)),
        admits_next(len(out), len(w.values), width, knobs["BLOCK_M"], knobs["BLOCK_N"], splits),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        STEP=knobs["BLOCK_K"] * width // K,
        SCALE_M=a.block[0],
        SCALE_N=b.block[0],
        SCALE_WIDTH=a.block[1],
        A_CACHE=a_cache,
        B_CACHE=b_cache,
        SCALE_STAGES=knobs["num_stages"] if knobs["SCALES_AHEAD"] else None,
        EVEN_K=K % knobs["BLOCK_K"] == 0,
        INDEX=index_type(*x[:2], *w[:2], out, sums),
        CHIPLETS=target.chiplets,
        **overlap_options(),
        **{name: knobs[name] for name in knobs if name in KNOBS},
    )
    if splits > 1:
        launch_sum(sums, out, splits, len(out))


# Triton 3.6's interpreter has no `dot_scaled`.
_DECODE_MXFP4 = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _scale_rows(
    first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, SHARED_BY: tl.constexpr
) -> tl.tensor:
    """Return the row of scales for each row of a tile, or a single row if it serves them all."""
    rows = first if SHARED_BY % BLOCK == 0 else tl.minimum(first + tl.arange(0, BLOCK), size - 1)
    return rows // SHARED_BY


@triton.jit
def _add_scaled(
    total: tl.tensor, product: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor
) -> tl.tensor:
    """Where one scale is a scalar, an element costs a single multiply-add."""
    if len(a_scale.shape) > 0:
        a_scale = a_scale[:, None]
    if len(b_scale.shape) > 0:
        b_scale = b_scale[None, :]
    return tl.fma(product, tl.broadcast_to(a_scale * b_scale, total.shape), total)


@triton.jit
def _decoded(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Decode the low halves of a tile's bytes, of which 16 share a scale."""
    code = (codes & 7).to(tl.float32)
    size = tl.maximum(tl.maximum(code / 2, code - 2), 2 * code - 8)
    blocks = tl.where(codes & 8 == 0, size, -size).reshape(scales.shape[0], scales.shape[1], 16)
    powers = tl.where(scales == 255, float("nan"), tl.exp2(scales.to(tl.float32) - 127))
    return (blocks * powers[:, :, None]).reshape(codes.shape)


@triton.jit
def _add_mxfp4(
    total: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor
) -> tl.tensor:
    if _DECODE_MXFP4:
        total = tl.dot(_decoded(a, a_scales), _decoded(b.T, b_scales).T, total)
        total = tl.dot(_decoded(a >> 4, a_scales), _decoded(b.T >> 4, b_scales).T, total)
    else:
        total = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1", total)
    return total


@triton.jit(do_not_specialize=["group_m", "admits_next", "steps_per_split"])
def block_scaled_gemm(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    c: tl.tensor,
    a_strides: tl.tuple,
    a_scale_strides: tl.tuple,
    b_strides: tl.tuple,
    b_scale_strides: tl.tuple,
    c_strides: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    steps_per_split: tl.tensor,
    group_m: tl.tensor,
    admits_next: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    SCALE_M: tl.constexpr,
    SCALE_N: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    A_CACHE: tl.constexpr,
    B_CACHE: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    EVEN_K: tl.constexpr,
    INDEX: tl.constexpr,
    CHIPLETS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of `a @ b.T` over one split of K. Split `s` is written to `c[s]`.

    `width`, `STEP` and `SCALE_WIDTH` count bytes along K. A scale of `a` covers `SCALE_M` rows,
    and one of `b` covers `SCALE_N`. Operands of uint8 are MXFP4.
    """
    await_earlier_kernel(OVERLAP, admits_next)
    tile, split = tl.program_id(0), tl.program_id(1)
    if CHIPLETS > 1:
        tile = _spread_over_chiplets(tile, tl.num_programs(0), CHIPLETS)
    tile_m, tile_n = tile_position(tile, tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), group_m)
    row, column = tile_m.to(INDEX) * BLOCK_M, tile_n.to(INDEX) * BLOCK_N
    first = split.to(INDEX) * steps_per_split * STEP
    last = tl.minimum(first + steps_per_split.to(INDEX) * STEP, width)

    rows, columns = row + tl.arange(0, BLOCK_M)[:, None], column + tl.arange(0, BLOCK_N)[None, :]
    depths = tl.arange(0, STEP).to(INDEX)
    a += rows * a_strides[0] + (first + depths[None, :]) * a_strides[1]
    b += columns * b_strides[0] + (first + depths[:, None]) * b_strides[1]
    a_scale += _scale_rows(row, M, BLOCK_M, SCALE_M) * a_scale_strides[0]
    b_scale += _scale_rows(column, N, BLOCK_N, SCALE_N) * b_scale_strides[0]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # Only a loop that states its stages also has its scales fetched ahead.
    for depth in tl.range(first, last, STEP, num_stages=SCALE_STAGES):
        a_mask, b_mask = rows < M, columns < N
        if not EVEN_K:
            a_mask &= depths[None, :] < width - depth
            b_mask &= depths[:, None] < width - depth
        a_tile = tl.load(a, a_mask, other=0.0, cache_modifier=A_CACHE)
        b_tile = tl.load(b, b_mask, other=0.0, cache_modifier=B_CACHE)
        block = depth // SCALE_WIDTH
        if a_tile.dtype == tl.uint8:
            blocks = block + tl.arange(0, STEP // SCALE_WIDTH)[None, :]
            if not EVEN_K:  # Past the edge the values are zeros, and any finite scale will do.
                blocks = tl.minimum(blocks, (width - 1) // SCALE_WIDTH)
            a_scales = tl.load(a_scale[:, None] + blocks * a_scale_strides[1])
            b_scales = tl.load(b_scale[:, None] + blocks * b_scale_strides[1])
            total = _add_mxfp4(total, a_tile, a_scales, b_tile, b_scales)
        else:
            a_scales = tl.load(a_scale + block * a_scale_strides[1])
            b_scales = tl.load(b_scale + block * b_scale_strides[1])
            product = _multiply_add(a_tile, b_tile, None, None)
            total = _add_scaled(total, product, a_scales, b_scales)
        a += tl.cast(a_strides[1], INDEX) * STEP
        b += tl.cast(b_strides[1], INDEX) * STEP

    c += split.to(INDEX) * c_strides[0] + rows * c_strides[1] + columns * c_strides[2]
    tl.store(c, total.to(c.dtype.element_ty), (rows < M) & (columns < N))
