"""The bundled kernels as the command line runs them. A user's `FILE.py:FUNCTION` looks the same."""

from collections.abc import Callable
from functools import partial

import torch

from autotune.errors import InputError, unknown
from autotune.inputs.gemm import LAYOUTS
from autotune.kernels.gemm import matmul
from autotune.kernels.gluon_gemm import linear
from autotune.kernels.scaled_gemm import fp8_dtypes, scaled_matmul


def gemm(
    M: int,
    N: int,
    K: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "NT",
    batch: int = 1,
    bias: bool = False,
) -> Callable[[], object]:
    """Call the tuned GEMM, and return the vendor library's way to do the same."""
    if layout.upper() not in LAYOUTS:
        raise InputError(unknown("layout", layout, LAYOUTS))

    def operand(rows: int, columns: int, storage: str) -> torch.Tensor:
        if storage == "T":
            return operand(columns, rows, "N").mT
        return torch.randn(batch, rows, columns, dtype=dtype, device=device).squeeze(0)

    a, b = operand(M, K, layout[0].upper()), operand(K, N, layout[1].upper())
    added = torch.randn(N, dtype=dtype, device=device) if bias else None
    c = matmul(a, b, bias=added)
    if added is None:
        return partial(torch.bmm if batch > 1 else torch.mm, a, b, out=c)
    return partial(torch.baddbmm if batch > 1 else torch.addmm, added, a, b, out=c)


def scaled_gemm(
    M: int,
    N: int,
    K: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Callable[[], object] | None:
    """fp8 `x @ w.T` with one scale for each, giving `dtype`."""
    x, w = (torch.randn(rows, K, device=device).to(fp8_dtypes()[0]) for rows in (M, N))
    x_scale, w_scale = (torch.full((), value, device=device) for value in (0.5, 0.25))
    y = scaled_matmul(x, w.T, x_scale, w_scale, out_dtype=dtype, fast_accum=fast_accum)
    if N % 16 or K % 16:  # torch refuses these.
        return None
    return lambda: torch._scaled_mm(
        x, w.T, x_scale, w_scale, out_dtype=dtype, use_fast_accum=fast_accum, out=y
    )


def gluon_gemm(
    M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> Callable[[], object]:
    x, w = (torch.randn(rows, K, dtype=dtype, device=device) for rows in (M, N))
    y = linear(x, w)
    return lambda: torch.mm(x, w.T, out=y)


WORKLOADS: dict[str, Callable[..., object]] = {
    "gemm": gemm,
    "scaled_gemm": scaled_gemm,
    "scaled_gemm_fast": partial(scaled_gemm, fast_accum=True),
    "gluon_gemm": gluon_gemm,
}
