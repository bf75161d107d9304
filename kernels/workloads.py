"""The bundled kernels as the command line runs them. A user's `FILE.py:FUNCTION` looks the same."""

from collections.abc import Callable

import torch

from autotune.errors import InputError, unknown
from autotune.hipblaslt.gemm import LAYOUTS
from autotune.kernels.gemm import matmul
from autotune.kernels.gluon_gemm import linear


def gemm(
    M: int,
    N: int,
    K: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "NT",
) -> Callable[[], object]:
    """Call the tuned GEMM, and return the vendor library's way to do the same."""
    if layout.upper() not in LAYOUTS:
        raise InputError(unknown("layout", layout, LAYOUTS))

    def operand(rows: int, columns: int, storage: str) -> torch.Tensor:
        if storage == "T":
            return operand(columns, rows, "N").T
        return torch.randn(rows, columns, dtype=dtype, device=device)

    a, b = operand(M, K, layout[0].upper()), operand(K, N, layout[1].upper())
    c = matmul(a, b)
    return lambda: torch.mm(a, b, out=c)


def gluon_gemm(
    M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> Callable[[], object]:
    x, w = (torch.randn(rows, K, dtype=dtype, device=device) for rows in (M, N))
    y = linear(x, w)
    return lambda: torch.mm(x, w.T, out=y)


WORKLOADS: dict[str, Callable[..., object]] = {"gemm": gemm, "gluon_gemm": gluon_gemm}
