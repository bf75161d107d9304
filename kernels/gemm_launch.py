"""The host code of the 16-bit and fp8 GEMMs: it picks a config's kernel and launches it."""

from typing import Any

import torch
import triton
from torch.compiler import is_dynamo_compiling
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels.gemm_kernels import descriptor_gemm, pointer_gemm
from autotune.kernels.product import Product as Product
from autotune.kernels.product import (
    admits_next,
    as_rows,
    index_type,
    launch_sum,
    overlap_options,
    split_steps,
    strides_of,
)
from autotune.kernels.warpgroup_launch import launch_warpgroups
from autotune.space.values import cdiv
from autotune.targets import KNOBS, Work

_DEFAULT_KNOBS = {"TMA": "none", "GROUP_M": 1, "SPLIT_K": 1, "PER_CU": 1, "cache_modifier": ""}
_EXACT_EVERY = 128
"""Hopper sums fp8 products in about 14 bits. cuBLAS moves the sum to float32 this often."""


def output_for(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Check that the shapes agree, and return `out` or a new tensor."""
    # All of this is on the path of every call, where each attribute of a tensor takes 0.1 us.
    (*batch, K), right = a.shape or (None,), [*b.shape]
    if len(batch) not in (1, 2) or right[:-1] != [*batch[:-1], K]:
        raise InputError(f"cannot multiply shapes {list(a.shape)} and {right}")
    if bias is not None:
        _require("bias", bias, right[-1:], dtype, a.device)
    if out is not None:
        _require("out", out, [*batch, right[-1]], dtype, a.device)
        return out
    if dtype == a.dtype:
        return a.new_empty(*batch, right[-1])
    return a.new_empty(*batch, right[-1], dtype=dtype)


def _require(
    name: str, given: torch.Tensor, shape: list[Any], dtype: torch.dtype, device: torch.device
) -> None:
    if ([*given.shape], given.dtype, given.device) != (shape, dtype, device):
        raise InputError(f"{name} must be {dtype} of shape {shape}, on {device}")


def is_describable(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> bool:
    """Whether tensor descriptors can be used: they need contiguous rows aligned to 16 bytes."""
    if c.ndim != 2:
        return False
    (M, N), (pitch, step), K, itemsize = c.shape, c.stride(), a.shape[1], a.itemsize
    # A store writes 16 bytes at a time, even past the end of a row.
    if step != 1 or pitch < N or pitch * c.itemsize % 16 or N * c.itemsize % 16:
        return False
    for (pitch, step), height, width in ((a.stride(), M, K), (b.stride(), K, N)):
        if step != 1:  # As `as_rows` would, without the cost of a new tensor.
            pitch, step, width = step, pitch, height
        if step != 1 or pitch < width or pitch * itemsize % 16:
            return False
    # A traced tensor has no address. If it proves misaligned, those configs fail and others run.
    return is_dynamo_compiling() or (a.data_ptr() | b.data_ptr() | c.data_ptr()) % 16 == 0


def work(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, K: int) -> Work:
    # A broadcast operand is smaller than its shape.
    sizes = (min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (a, b, c))
    return Work(2 * c.numel() * K, sum(sizes), 8 * a.itemsize)


def launch(product: Product, config: triton.Config) -> None:
    knobs = _DEFAULT_KNOBS | config.all_kwargs()
    if knobs["TMA"] == "warpgroups":
        launch_warpgroups(product, knobs)
        return
    (*batch, M, N), K = product.c.shape, product.a.shape[-1]
    tile = knobs["BLOCK_M"], knobs["BLOCK_N"]
    steps_per_split, splits = split_steps(K, knobs["BLOCK_K"], knobs["SPLIT_K"])
    tiles_m = cdiv(M, knobs["BLOCK_M"])
    tiles = (batch[0] if batch else 1) * tiles_m * cdiv(N, knobs["BLOCK_N"])
    shared = {name: knobs[name] for name in knobs if name in KNOBS or name.startswith("BLOCK_")}
    shared |= dict(zip(("SCALE_ROWS", "SCALE_COLUMNS"), product.scales_each, strict=True))
    shared |= {
        "bias": product.bias,
        "a_scale": product.a_scale,
        "b_scale": product.b_scale,
        "group_m": min(knobs["GROUP_M"], tiles_m),
        "admits_next": admits_next(M, N, K * product.a.itemsize, *tile, splits),
        "EXACT_EVERY": None if product.fast_accum else min(_EXACT_EVERY, knobs["BLOCK_K"]),
        **overlap_options(),
    }
    if knobs["TMA"] == "none":
        _launch_pointers(product, (tiles, splits), steps_per_split, knobs["cache_modifier"], shared)
    else:
        programs = min(tiles, knobs["PER_CU"] * current_target().cu_count)
        _launch_descriptors(product, programs, knobs["TMA"] == "halves", shared)


def _launch_pointers(
    product: Product,
    grid: tuple[int, int],
    steps_per_split: int,
    cache_modifier: str,
    shared: dict[str, Any],
) -> None:
    (a, b, c), splits = product[:3], grid[1]
    (M, N), K, block_m = c.shape[-2:], a.shape[-1], shared["BLOCK_M"]
    sums = c.new_empty(splits, *c.shape, dtype=torch.float32) if splits > 1 else c
    pointer_gemm[grid](
        *(a, b, sums, M, N, K, *strides_of(a), *strides_of(b)),
        *((c.numel(), *strides_of(sums[0])) if splits > 1 else (0, *strides_of(c))),
        steps_per_split,
        LOWER_M=block_m - (1 << block_m.bit_length() - 1),
        EVEN_K=K % shared["BLOCK_K"] == 0,
        INDEX=index_type(a, b, c, sums),
        CHIPLETS=current_target().chiplets,
        B_CACHE=cache_modifier,
        **shared,
    )
    if splits > 1:
        launch_sum(sums, c, splits, c.numel() // N)


def _launch_descriptors(
    product: Product, programs: int, store_halves: bool, shared: dict[str, Any]
) -> None:
    def describe(matrix: torch.Tensor, *block: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(*as_rows(matrix, *block))

    a, b, c = product[:3]
    block_m, block_n, block_k = (shared[f"BLOCK_{size}"] for size in "MNK")
    descriptor_gemm[programs,](
        describe(a, block_m, block_k),
        describe(b, block_k, block_n),
        describe(c, block_m, block_n // 2 if store_halves else block_n),
        *(*c.shape, a.shape[1]),
        A_TRANSPOSED=a.stride(1) != 1,
        B_TRANSPOSED=b.stride(1) != 1,
        STORE_HALVES=store_halves,
        **shared,
    )
