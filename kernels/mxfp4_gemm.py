"""A tuned MXFP4 `x @ w.T`. gfx950 multiplies it natively, and Hopper by way of bf16."""

import torch
import triton

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels.block_launch import Operand, checked_output, launch, work
from autotune.kernels.gemm import reference
from autotune.kernels.quantisation import MX_BLOCK, dequantise_mxfp4
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER
from autotune.targets import Target

SPACE = Space.load(FOLDER / "mxfp4_gemm.yaml")
_BYTES_A_SCALE = 1, MX_BLOCK // 2


def mxfp4_matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x [M, K] @ w [N, K].T`, summed in float32. The first call of each shape tunes it.

    An operand is `[rows, K / 2]` of `float4_e2m1fn_x2`, and its scales are `[rows, ceil(K / 32)]`
    of `float8_e8m0fnu`, not shuffled. Any of them may be given as uint8.
    """
    if reason := why_unsupported(current_target()):
        raise InputError(reason)
    x, w = (_as_bytes(tensor, torch.float4_e2m1fn_x2, "operands") for tensor in (x, w))
    x_scale, w_scale = (_as_bytes(s, torch.float8_e8m0fnu, "scales") for s in (x_scale, w_scale))
    operands = Operand(x, x_scale, _BYTES_A_SCALE), Operand(w, w_scale, _BYTES_A_SCALE)
    out = checked_output(*operands, torch.uint8, out, out_dtype)
    if 0 in (*x.shape, len(w)):
        return out.zero_()
    mxfp4_gemm(x, w, x_scale, w_scale, out, *out.shape, 2 * x.shape[1])
    return out


def why_unsupported(target: Target) -> str | None:
    """Triton 3.6 cannot compile MXFP4 for gfx942, and later releases only emulate it."""
    if target.vendor == "amd" and target.arch != "gfx950":
        return f"{target.arch} has no MXFP4 instructions; of AMD's GPUs, mxfp4_gemm needs gfx950"
    return None


def _as_bytes(tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    if tensor.dtype not in (dtype, torch.uint8):
        raise InputError(f"{what} must be {dtype} or torch.uint8, not {tensor.dtype}")
    return tensor.view(torch.uint8)


def mxfp4_reference(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> dict[str, torch.Tensor]:
    a, b = dequantise_mxfp4(x, x_scale), dequantise_mxfp4(w, w_scale)
    return {"out": reference(a, b.T, None)["c"]}


@autotune(
    space=SPACE,
    key=["M", "N", "K"],
    buckets={"M": "pow2"},
    reference=mxfp4_reference,
    work=work,
    static=True,
)
def mxfp4_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    out: torch.Tensor,
    M: int,
    N: int,
    K: int,
    config: triton.Config,
) -> None:
    """Launch one config. `M` and `N` serve the key and the space's rules."""
    launch(Operand(x, x_scale, _BYTES_A_SCALE), Operand(w, w_scale, _BYTES_A_SCALE), out, K, config)
