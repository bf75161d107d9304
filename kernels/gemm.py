"""A tuned bf16 and fp16 GEMM for any sizes and operand layouts, with a batch and a bias."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.errors import InputError
from autotune.kernels.gemm_kernels import descriptor_gemm, pointer_gemm, sum_splits
from autotune.runtime.decorator import autotune
from autotune.runtime.device import current_target
from autotune.space.space import Space
from autotune.spaces import FOLDER
from autotune.targets import KNOBS, Work

SPACE = Space.load(FOLDER / "gemm.yaml")
DTYPES = (torch.bfloat16, torch.float16)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b + bias`, summed in float32. The first call of each shape tunes it.

    The operands are two matrices or two batches of them. A bias has one value for each column.
    """
    is_paired = a.ndim == b.ndim and a.ndim in (2, 3) and a.shape[:-2] == b.shape[:-2]
    if not is_paired or a.shape[-1] != b.shape[-2]:
        raise InputError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in DTYPES or a.device != b.device:
        operands = " and ".join(f"{operand.dtype} on {operand.device}" for operand in (a, b))
        raise InputError(f"operands must be both bf16 or both fp16, on one device, not {operands}")
    (*batch, M, K), N = a.shape, b.shape[-1]
    for name, given, shape in (("out", out, (*batch, M, N)), ("bias", bias, (N,))):
        wanted = (shape, a.dtype, a.device)
        if given is not None and (given.shape, given.dtype, given.device) != wanted:
            raise InputError(f"{name} must be {a.dtype} of shape {list(shape)}, on {a.device}")
    if out is None:
        out = a.new_empty(*batch, M, N)
    if 0 in (*batch, M, N, K):
        return out.zero_() if bias is None else out.copy_(bias)
    describable = not batch and all(map(_is_describable, (out, _as_rows(a), _as_rows(b))))
    bias = None if bias is None else bias.contiguous()
    gemm(a, b, out, bias, math.prod(batch), M, N, K, describable)
    return out


def _as_rows(matrix: torch.Tensor) -> torch.Tensor:
    """A matrix, or its transpose if that is what has contiguous rows."""
    return matrix if matrix.stride(1) == 1 else matrix.T


def _is_describable(matrix: torch.Tensor) -> bool:
    """Tensor descriptors need contiguous rows that start on 16-byte boundaries."""
    pitch, step = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and pitch * matrix.itemsize % 16 == 0
    return aligned and step == 1 and pitch >= matrix.shape[1]


def reference(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    with torch.autocast(a.device.type, enabled=False):
        product = a.float() @ b.float()
    return {"c": product if bias is None else product.add_(bias)}


def _work(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, K: int) -> Work:
    # A broadcast operand is smaller than its shape.
    sizes = (min(each.nbytes, each.untyped_storage().nbytes()) for each in (a, b, c))
    return Work(flops=2 * c.numel() * K, bytes=sum(sizes))


@autotune(
    space=SPACE,
    key=["B", "M", "N", "K"],
    buckets={"B": "pow2", "M": "pow2"},
    reference=reference,
    work=_work,
)
def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    bias: torch.Tensor | None,
    B: int,
    M: int,
    N: int,
    K: int,
    describable: bool,
    config: triton.Config,
) -> None:
    """Write `a @ b + bias` to `c`, by the kernels that `config` calls for."""
    knobs = _DEFAULT_KNOBS | config.all_kwargs()
    tiles_m = triton.cdiv(M, knobs["BLOCK_M"])
    tiles = B * tiles_m * triton.cdiv(N, knobs["BLOCK_N"])
    group_m = min(knobs["GROUP_M"], tiles_m)
    shared = {name: knobs[name] for name in knobs if name in KNOBS or name.startswith("BLOCK_")}
    common = (a, b, c, bias, tiles, group_m)
    if knobs["TMA"] != "none":
        _launch_descriptors(*common, knobs["TMA"] == "halves", shared)
    else:
        _launch_pointers(*common, knobs["SPLIT_K"], knobs["cache_modifier"], shared)


_DEFAULT_KNOBS = {"TMA": "none", "GROUP_M": 1, "SPLIT_K": 1, "cache_modifier": ""}


def _launch_pointers(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    bias: torch.Tensor | None,
    tiles: int,
    group_m: int,
    split_k: int,
    cache_modifier: str,
    shared: dict[str, Any],
) -> None:
    (M, N), K = c.shape[-2:], a.shape[-1]
    steps = triton.cdiv(K, shared["BLOCK_K"])
    steps_per_split = triton.cdiv(steps, split_k)
    splits = triton.cdiv(steps, steps_per_split)
    sums = c.new_empty(splits, *c.shape, dtype=torch.float32) if splits > 1 else c
    index = tl.int64 if max(map(_extent, (a, b, c, sums))) >= 2**31 else tl.int32
    pointer_gemm[tiles, splits](
        *(a, b, sums, bias, M, N, K, *_strides(a), *_strides(b)),
        *((c.numel(), *_strides(sums[0])) if splits > 1 else (0, *_strides(c))),
        *(group_m, steps_per_split),
        EVEN_K=K % shared["BLOCK_K"] == 0,
        INDEX=index,
        CHIPLETS=current_target().chiplets,
        B_CACHE=cache_modifier,
        **shared,
    )
    if splits > 1:
        block, all_rows = 256, c.numel() // N
        sum_splits[all_rows * triton.cdiv(N, block),](
            *(sums, c, all_rows, M, N, *_strides(c), splits),
            MAX_SPLITS=triton.next_power_of_2(splits),
            BLOCK=block,
            INDEX=index,
        )


def _strides(tensor: torch.Tensor) -> tuple[int | None, ...]:
    """Along the batch, if there is one, the rows and the columns."""
    return (None, *tensor.stride())[-3:]


def _extent(tensor: torch.Tensor) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _launch_descriptors(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    bias: torch.Tensor | None,
    tiles: int,
    group_m: int,
    store_halves: bool,
    shared: dict[str, Any],
) -> None:
    def describe(matrix: torch.Tensor, *block: int) -> TensorDescriptor:
        rows = _as_rows(matrix)
        return TensorDescriptor.from_tensor(rows, list(block if rows is matrix else block[::-1]))

    block_m, block_n, block_k = (shared[f"BLOCK_{size}"] for size in "MNK")
    descriptor_gemm[min(tiles, current_target().cu_count),](
        describe(a, block_m, block_k),
        describe(b, block_k, block_n),
        describe(c, block_m, block_n // 2 if store_halves else block_n),
        *(bias, *c.shape, a.shape[1], group_m),
        A_TRANSPOSED=a.stride(1) != 1,
        B_TRANSPOSED=b.stride(1) != 1,
        STORE_HALVES=store_halves,
        **shared,
    )
