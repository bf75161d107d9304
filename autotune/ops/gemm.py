"""`a @ b + bias` in bf16 or fp16, from sizes or as a log shows it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from autotune.errors import InputError
from autotune.inputs.datatypes import DATATYPES
from autotune.inputs.gemm import Gemm, torch_gemm
from autotune.kernels.gemm import DTYPES, matmul, reference
from autotune.kernels.gluon_gemm import linear
from autotune.ops.operation import Operation

Multiply = Callable[..., object]
"""Takes `a` and `b`, and may take `out` and `bias`."""


@dataclass
class Matmul(Operation):
    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    bias: torch.Tensor | None
    multiply: Multiply = matmul

    name = "gemm"
    calls_blas = True

    @classmethod
    def from_sizes(
        cls,
        M: int,
        N: int,
        K: int,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
        layout: str = "NT",
        batch: int = 1,
        bias: bool = False,
    ) -> "Matmul":
        gemm = torch_gemm(M, N, K, str(dtype), layout, batch_count=batch, bias_vector=bias)
        return cls.from_log(gemm, device)

    @classmethod
    def from_log(cls, gemm: Gemm, device: str, multiply: Multiply = matmul) -> "Matmul":
        """With the logged strides."""

        def matrix(rows: int, columns: int, trans: str, pitch: int, stride: int) -> torch.Tensor:
            shape, strides = [rows, columns], [pitch, 1] if trans == "N" else [1, pitch]
            if gemm.batch_count > 1:
                shape, strides = [gemm.batch_count, *shape], [stride, *strides]
            extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            return torch.randn(extent, dtype=_dtype(gemm), device=device).as_strided(shape, strides)

        M, N, K = gemm.torch_sizes.values()
        return cls(
            matrix(M, K, gemm.transB, gemm.ldb, gemm.stride_b),
            matrix(K, N, gemm.transA, gemm.lda, gemm.stride_a),
            matrix(M, N, "N", gemm.ldd, gemm.stride_d),
            torch.randn(N, dtype=_dtype(gemm), device=device) if gemm.bias_vector else None,
            multiply,
        )

    def arms(self) -> dict[str, Callable[[], object]]:
        optional = {name: getattr(self, name) for name in optional_parameters(self.multiply)}
        return {
            "triton": partial(self.multiply, self.a, self.b, **optional),
            "library": self.by_library,
        }

    def by_library(self) -> torch.Tensor:
        is_batch = self.a.ndim == 3
        if self.bias is None:
            return (torch.bmm if is_batch else torch.mm)(self.a, self.b, out=self.out)
        return (torch.baddbmm if is_batch else torch.addmm)(self.bias, self.a, self.b, out=self.out)

    def reference(self) -> torch.Tensor:
        return reference(self.a, self.b, self.bias)["c"]


class GluonMatmul(Matmul):
    name = "gluon_gemm"

    @classmethod
    def from_sizes(  # type: ignore[override]
        cls, M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> Matmul:
        return cls.from_log(torch_gemm(M, N, K, str(dtype)), device, lambda a, b: linear(a, b.T))


def optional_parameters(multiply: Multiply) -> list[str]:
    signature = inspect.signature(multiply)
    names = [name for name in ("out", "bias") if name in signature.parameters]
    try:
        signature.bind("a", "b", **dict.fromkeys(names))
    except TypeError:
        name = multiply.__name__
        raise InputError(f"{name} must take two operands, and may take out and bias") from None
    return names


def why_inexpressible(gemm: Gemm, multiply: Multiply = matmul) -> str | None:
    """What keeps a function from computing this very GEMM, beside torch's call for it."""
    types = {gemm.a_type, gemm.b_type, gemm.c_type, gemm.d_type}
    types |= {gemm.bias_type} if gemm.bias_vector else set()
    if len(types) > 1:
        return f"it mixes the types {', '.join(sorted(types))}"
    if _dtype(gemm) not in (DTYPES if multiply is matmul else (*DTYPES, torch.float32)):
        return f"the kernel takes no {gemm.a_type}"
    if extras := replace(gemm, batch_count=1, bias_vector=False).features:
        return f"it has {', '.join(extras)}"
    if gemm.bias_vector and (gemm.batch_count > 1 or gemm.ldd != gemm.m):
        return "torch cannot ask the library for a bias on a batched or sliced output"
    if gemm.k == 0:
        return "it multiplies nothing"
    is_short = any(getattr(gemm, name) < least for name, least in gemm.least_leading.items())
    # A batch's results may lie side by side in each row, as attention heads do.
    is_apart = gemm.stride_d >= gemm.ldd * (gemm.n - 1) + gemm.m
    is_apart |= gemm.m <= gemm.stride_d <= (gemm.ldd - gemm.m) / max(1, gemm.batch_count - 1)
    if is_short or (gemm.batch_count > 1 and not is_apart):
        return "its rows or its results overlap"
    if gemm.bias_vector and "bias" not in optional_parameters(multiply):
        return "the kernel takes no bias"
    return None


def _dtype(gemm: Gemm) -> torch.dtype | None:
    dtype: torch.dtype | None = getattr(torch, DATATYPES[gemm.a_type].torch or "", None)
    return dtype
