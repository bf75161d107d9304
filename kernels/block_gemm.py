"""A tuned block-scaled fp8 `x @ w.T`, as in DeepSeek-V3 and in vLLM's and SGLang's fp8 models."""

import torch
import triton

from autotune.errors import InputError
from autotune.kernels.block_launch import Operand, checked_output, launch, work
from autotune.kernels.gemm import reference
from autotune.kernels.quantisation import Block, dequantise
from autotune.kernels.scaled_gemm import fp8_dtypes, refuse_miscompiled
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER

SPACE = Space.load(FOLDER / "block_gemm.yaml")


def block_matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    block: Block = (128, 128),
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x [M, K] @ w [N, K].T`, summed in float32. The first call of each shape tunes it.

    For a `block` of `(n, k)`, the float32 scales are `[M, ceil(K / k)]` for `x` and
    `[ceil(N / n), ceil(K / k)]` for `w`.
    """
    check_block(block)
    if not {x.dtype, w.dtype} <= {*(native := fp8_dtypes())}:
        found = f"{x.dtype} and {w.dtype}"
        raise InputError(f"operands must be {native[0]} or {native[1]} on this GPU, not {found}")
    refuse_miscompiled(x, w)
    operands = Operand(x, x_scale, (1, block[1])), Operand(w, w_scale, block)
    out = checked_output(*operands, torch.float32, out, out_dtype)
    if 0 in (*x.shape, len(w)):
        return out.zero_()
    block_gemm(x, w, x_scale, w_scale, out, *out.shape, x.shape[1], *block)
    return out


def check_block(block: Block) -> None:
    if len(block) != 2 or min(block) < 1 or block[1] % 32:
        raise InputError(f"a block is (n, k), both positive and k a multiple of 32, not {block}")


def block_reference(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    block_n: int,
    block_k: int,
) -> dict[str, torch.Tensor]:
    a, b = dequantise(x, x_scale, (1, block_k)), dequantise(w, w_scale, (block_n, block_k))
    return {"out": reference(a, b.T, None)["c"]}


@autotune(
    space=SPACE,
    key=["M", "N", "K", "block_n", "block_k"],
    buckets={"M": "pow2"},
    reference=block_reference,
    work=work,
    static=True,
)
def block_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    out: torch.Tensor,
    M: int,
    N: int,
    K: int,
    block_n: int,
    block_k: int,
    config: triton.Config,
) -> None:
    """Launch one config. `M` and `N` serve the key and the space's rules."""
    operands = Operand(x, x_scale, (1, block_k)), Operand(w, w_scale, (block_n, block_k))
    launch(*operands, out, K, config)
