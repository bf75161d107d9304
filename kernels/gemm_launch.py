"""From a config of the bundled GEMMs to the launches that it calls for."""

from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.backends.current import current_target
from autotune.errors import InputError
from autotune.kernels.gemm_kernels import descriptor_gemm, pointer_gemm
from autotune.kernels.product import Product as Product
from autotune.kernels.product import (
    as_rows,
    cdiv,
    index_type,
    launch_sum,
    overlap_options,
    strides_of,
)
from autotune.kernels.warpgroup_launch import launch_warpgroups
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
    """`out` or a new tensor, once the shapes are known to agree."""
    left, right = tuple(a.shape), tuple(b.shape)  # Slices of a torch.Size are slow to make.
    is_paired = len(left) == len(right) and len(left) in (2, 3) and left[:-2] == right[:-2]
    if not is_paired or left[-1] != right[-2]:
        raise InputError(f"cannot multiply shapes {list(left)} and {list(right)}")
    whole = (*left[:-1], right[-1])
    for name, given, shape in (("out", out, whole), ("bias", bias, whole[-1:])):
        if given is None:
            continue
        if (given.shape, given.dtype, given.device) != (shape, dtype, a.device):
            raise InputError(f"{name} must be {dtype} of shape {list(shape)}, on {a.device}")
    return a.new_empty(whole, dtype=dtype) if out is None else out


def is_describable(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> bool:
    """Tensor descriptors need matrices whose contiguous rows start on 16-byte boundaries."""
    # A traced tensor has no address. If it proves misaligned, those configs fail and others run.
    is_traced = torch.compiler.is_dynamo_compiling()

    def fits(matrix: torch.Tensor, may_transpose: bool) -> bool:
        (pitch, step), (height, width) = matrix.stride(), matrix.shape
        if may_transpose and step != 1:  # As `as_rows` would, without the cost of a new tensor.
            pitch, step, width = step, pitch, height
        aligned = (is_traced or matrix.data_ptr() % 16 == 0) and pitch * matrix.itemsize % 16 == 0
        return aligned and step == 1 and pitch >= width

    return c.ndim == 2 and fits(c, False) and fits(a, True) and fits(b, True)


def work(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, K: int) -> Work:
    # A broadcast operand is smaller than its shape.
    sizes = (min(each.nbytes, each.untyped_storage().nbytes()) for each in (a, b, c))
    return Work(2 * c.numel() * K, sum(sizes), 8 * a.itemsize)


def launch(product: Product, config: triton.Config) -> None:
    knobs = _DEFAULT_KNOBS | config.all_kwargs()
    if knobs["TMA"] == "warpgroups":
        launch_warpgroups(product, knobs)
        return
    *batch, M, N = product.c.shape
    tiles_m = cdiv(M, knobs["BLOCK_M"])
    tiles = (batch[0] if batch else 1) * tiles_m * cdiv(N, knobs["BLOCK_N"])
    shared = {name: knobs[name] for name in knobs if name in KNOBS or name.startswith("BLOCK_")}
    shared |= dict(zip(("SCALE_ROWS", "SCALE_COLUMNS"), product.scales_each, strict=True))
    shared |= {
        "bias": product.bias,
        "a_scale": product.a_scale,
        "b_scale": product.b_scale,
        "group_m": min(knobs["GROUP_M"], tiles_m),
        "EXACT_EVERY": None if product.fast_accum else min(_EXACT_EVERY, knobs["BLOCK_K"]),
        **overlap_options(),
    }
    if knobs["TMA"] == "none":
        _launch_pointers(product, tiles, knobs["SPLIT_K"], knobs["cache_modifier"], shared)
    else:
        programs = min(tiles, knobs["PER_CU"] * current_target().cu_count)
        _launch_descriptors(product, programs, knobs["TMA"] == "halves", shared)


def _launch_pointers(
    product: Product, tiles: int, split_k: int, cache_modifier: str, shared: dict[str, Any]
) -> None:
    a, b, c = product[:3]
    (M, N), K, block_m = c.shape[-2:], a.shape[-1], shared["BLOCK_M"]
    steps = cdiv(K, shared["BLOCK_K"])
    steps_per_split = cdiv(steps, split_k)
    splits = cdiv(steps, steps_per_split)
    sums = c.new_empty(splits, *c.shape, dtype=torch.float32) if splits > 1 else c
    pointer_gemm[tiles, splits](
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
        rows = as_rows(matrix)
        return TensorDescriptor.from_tensor(rows, list(block if rows is matrix else block[::-1]))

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
