"""A tuned bf16 and fp16 GEMM for any sizes and operand layouts, with a batch and a bias."""

import torch
import triton

from autotune.errors import InputError
from autotune.kernels.gemm_launch import Product, is_describable, launch, output_for, work
from autotune.kernels.warpgroup_starts import likely_tiles
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER

SPACE = Space.load(FOLDER / "gemm.yaml", propose=likely_tiles)
DTYPES = (torch.bfloat16, torch.float16)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `a @ b + bias`, summed in float32. The first call of each shape tunes it.

    The operands are two matrices or two batches of them. A bias has one value for each column.
    """
    if a.dtype != b.dtype or a.dtype not in DTYPES or a.device != b.device:
        operands = " and ".join(f"{operand.dtype} on {operand.device}" for operand in (a, b))
        raise InputError(f"operands must be both bf16 or both fp16, on one device, not {operands}")
    out = output_for(a, b, out, bias, a.dtype)
    (B, M, N), K = (1, *out.shape)[-3:], a.shape[-1]
    if 0 in (B, M, N, K):
        return out.zero_() if bias is None else out.copy_(bias)
    bias = None if bias is None else bias.contiguous()
    gemm(a, b, out, bias, B, M, N, K, is_describable(a, b, out))
    return out


def reference(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    with torch.autocast(a.device.type, enabled=False):
        product = a.float() @ b.float()
    return {"c": product if bias is None else product.add_(bias)}


@autotune(
    space=SPACE,
    key=["B", "M", "N", "K"],
    buckets={"B": "pow2", "M": "pow2"},
    reference=reference,
    work=work,
    static=True,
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
    """Launch one config. The sizes and `describable` serve the key and the space's rules."""
    launch(Product(a, b, c, bias), config)
