"""A tuned fp8 GEMM with scales, which takes what `torch._scaled_mm` takes, in any layout."""

import torch
import triton

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels.gemm import DTYPES, reference
from autotune.kernels.gemm_launch import Product, is_describable, launch, output_for, work
from autotune.kernels.warpgroup_starts import likely_tiles
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER

SPACE = Space.load(FOLDER / "scaled_gemm.yaml", propose=likely_tiles)


def fp8_dtypes() -> tuple[torch.dtype, torch.dtype]:
    """Return the e4m3 and e5m2 types that this GPU's matrix cores multiply."""
    if current_target().arch == "gfx942":
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


def refuse_miscompiled(a: torch.Tensor, b: torch.Tensor) -> None:
    """Refuse types that Triton miscompiles, since a frozen call may launch unchecked."""
    is_mixed_on_gfx942 = a.dtype != b.dtype and current_target().arch == "gfx942"
    if is_mixed_on_gfx942 and triton.__version__.startswith("3.6."):
        raise InputError("Triton 3.6 miscompiles e4m3 times e5m2 on gfx942; use 3.7 or later")


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> torch.Tensor:
    """`(a * a_scale) @ (b * b_scale) + bias`. The first call of each shape tunes it.

    A scale is float32, with one value, or of shape `[M, 1]` for `a` and `[1, N]` for `b`.
    `fast_accum` lets Hopper keep the whole sum in its matrix cores, with about 14 bits.
    """
    _check(a, b, a_scale, b_scale, out_dtype)
    out = output_for(a, b, out, bias, out_dtype)
    (M, K), N = a.shape, b.shape[1]
    if 0 in (M, N, K):
        return out.zero_() if bias is None else out.copy_(bias)
    bias = None if bias is None else bias.contiguous()
    scaled_gemm(
        *(a, b, out, bias, a_scale.contiguous(), b_scale.contiguous(), M, N, K),
        *(a_scale.numel() > 1 or b_scale.numel() > 1, fast_accum, is_describable(a, b, out)),
    )
    return out


def _check(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    out_dtype: torch.dtype,
) -> None:
    native = fp8_dtypes()
    if not all(x.ndim == 2 and x.dtype in native and x.device == a.device for x in (a, b)):
        operands = " and ".join(f"{x.dtype} {list(x.shape)} on {x.device}" for x in (a, b))
        kinds = f"{native[0]} or {native[1]} on {current_target().arch}"
        raise InputError(f"operands must be matrices of {kinds}, on one device, not {operands}")
    refuse_miscompiled(a, b)
    if out_dtype not in DTYPES:
        raise InputError(f"out_dtype must be bf16 or fp16, not {out_dtype}")
    for name, scale, shape in (("a", a_scale, (len(a), 1)), ("b", b_scale, (1, b.shape[1]))):
        fits = scale.shape in ((), (1,), (1, 1), shape)
        if not fits or (scale.dtype, scale.device) != (torch.float32, a.device):
            wanted = f"float32 on {a.device}, with one value or of shape {list(shape)}"
            raise InputError(f"{name}_scale must be {wanted}")


def scaled_reference(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
) -> dict[str, torch.Tensor]:
    return reference(a.float() * a_scale, b.float() * b_scale, bias)


@autotune(
    space=SPACE,
    key=["M", "N", "K", "rowwise", "fast_accum"],
    buckets={"M": "pow2"},
    reference=scaled_reference,
    tolerance=2**-3,  # Fast accumulation can lose several percent over a long K.
    work=work,
    static=True,
)
def scaled_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    bias: torch.Tensor | None,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    M: int,
    N: int,
    K: int,
    rowwise: bool,
    fast_accum: bool,
    describable: bool,
    config: triton.Config,
) -> None:
    """Launch one config. The sizes and flags serve the key and the space's rules."""
    launch(Product(a, b, c, bias, a_scale, b_scale, fast_accum), config)
