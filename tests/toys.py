"""Small kernels that several tests tune."""

import torch
import triton
import triton.language as tl

from tests.support import DEVICE


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    values = 2 * tl.load(x + offsets, mask)
    if FAULT == "nan":
        values = tl.where(offsets == 3, float("nan"), values)
    if FAULT == "edge":
        values = tl.where(offsets == n - 1, values + 1, values)
    if FAULT == "skip":
        mask = offsets < n - 5
    tl.store(y + offsets, values, mask)


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + offsets, offsets < n, other=0.0)))


@triton.jit
def plain_gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        depths = start + tl.arange(0, BK)
        x = tl.load(a + rows * K + depths[None, :], (rows < M) & (depths[None, :] < K), 0.0)
        y = tl.load(b + columns * K + depths[:, None], (columns < N) & (depths[:, None] < K), 0.0)
        total = tl.dot(x, y, total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def blocks(*sizes, **more):
    return [triton.Config({"BLOCK": size, **more}) for size in sizes]


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def run_double(kernel, n=100, dtype=torch.float32, **kwargs):
    """Launch a tuned `double`, and check its result."""
    x = torch.rand(n, device=DEVICE).to(dtype) + 1
    y = torch.zeros_like(x)
    kernel[over(n)](x, y, n, **kwargs)
    assert torch.equal(y, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
