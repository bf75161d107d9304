"""The host code of the block-scaled GEMMs: it turns a config into launches."""

from typing import NamedTuple

import torch
import triton

from autotune.device.gpu import current_target
from autotune.errors import InputError
from autotune.kernels.block_kernels import block_scaled_gemm
from autotune.kernels.gemm import DTYPES
from autotune.kernels.gemm_launch import output_for
from autotune.kernels.product import (
    admits_next,
    index_type,
    launch_sum,
    overlap_options,
    split_steps,
)
from autotune.kernels.quantisation import Block
from autotune.space.keys import cdiv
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
    sizes = (min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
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
