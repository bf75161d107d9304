"""A logged GEMM as torch tensors, with its own strides, and torch's call for it."""

from dataclasses import dataclass, replace

import torch

from autotune.inputs.datatypes import DATATYPES
from autotune.inputs.gemm import Gemm


def why_inexpressible(gemm: Gemm, dtypes: tuple[torch.dtype, ...]) -> str | None:
    """What keeps `a @ b + bias` in one of these dtypes from being this very GEMM."""
    types = {gemm.a_type, gemm.b_type, gemm.c_type, gemm.d_type}
    types |= {gemm.bias_type} if gemm.bias_vector else set()
    if len(types) > 1:
        return f"it mixes the types {', '.join(sorted(types))}"
    if _dtype(gemm) not in dtypes:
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
    return None


@dataclass(frozen=True)
class Operands:
    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def of(cls, gemm: Gemm, device: str) -> "Operands":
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
        )

    def by_library(self) -> torch.Tensor:
        if self.bias is not None:
            return torch.addmm(self.bias, self.a, self.b, out=self.out)
        return (torch.bmm if self.a.ndim == 3 else torch.mm)(self.a, self.b, out=self.out)


def _dtype(gemm: Gemm) -> torch.dtype | None:
    dtype: torch.dtype | None = getattr(torch, DATATYPES[gemm.a_type].torch or "", None)
    return dtype
