"""A GEMM with AMD's compiler knobs, whose space has one variant for decode and one for prefill.

python amd_gemm.py
autotune tune amd_gemm.py:run 16x8192x4096 4096x8192x4096
autotune probe amd_gemm.py:run 16x8192x4096 --target gfx942
autotune compare 16x8192x4096 --kernel amd_gemm.py:matmul --dtype fp16
"""

import torch
import triton
import triton.language as tl

from autotune import Regime, Space, Work, autotune

SPACE = Space(
    {
        "BLOCK_M": [64, 128, 256],
        "BLOCK_N": [64, 128, 256],
        "BLOCK_K": [32, 64, 128],
        "num_warps": [4, 8],
        "num_stages": [1, 2, 3],
        # A GPU that lacks one of these knobs leaves it out.
        "waves_per_eu": [0, 2, 4],
        "matrix_instr_nonkdim": [16, 32],
        "kpack": [1, 2],
    },
    constraints={"at most 128 sums a thread": "BLOCK_M * BLOCK_N <= 128 * num_warps * wave_size"},
    start={"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "matrix_instr_nonkdim": 16},
    regimes=[
        Regime(
            "decode",
            "M <= 64",
            {"BLOCK_M": [16, 32, 64], "BLOCK_N": [16, 32, 64], "BLOCK_K": [128, 256]},
            start={"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256},
        ),
        Regime("prefill", "M > 64"),
    ],
)


@autotune(
    space=SPACE,
    key=["M", "N", "K"],
    buckets={"M": "pow2"},
    reference=lambda x, w: {"y": x.float() @ w.float().T},
    work=lambda x, w, y, M, N, K: Work(2 * M * N * K, x.nbytes + w.nbytes + y.nbytes),
)
@triton.jit
def linear_kernel(
    x, w, y, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        w_tile = tl.load(w + columns * K + ks[:, None], (columns < N) & (ks[:, None] < K), 0.0)
        total = tl.dot(x_tile, w_tile, total)
    tl.store(y + rows * N + columns, total, (rows < M) & (columns < N))


def linear(x, w):
    """Return `x @ w.T` for contiguous matrices."""
    (M, K), N = x.shape, w.shape[0]
    y = x.new_empty(M, N)

    def grid(config):
        return triton.cdiv(M, config["BLOCK_M"]), triton.cdiv(N, config["BLOCK_N"])

    linear_kernel[grid](x, w, y, M, N, K)
    return y


def matmul(a, b):
    """Return `a @ b` for a column-major `b`. This is the form that `autotune compare` calls."""
    return linear(a, b.T)


def run(M, N, K, device):
    """Call the kernel for one shape, and return the library's call to time beside it."""
    x = torch.randn(M, K, dtype=torch.float16, device=device)
    w = torch.randn(N, K, dtype=torch.float16, device=device)
    linear(x, w)
    return lambda: x @ w.T


if __name__ == "__main__":
    device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 32)
    for name, M in [("decode", 16), ("prefill", 4 * size)]:
        run(M, size, size, device)
        print(f"{name}: {linear_kernel.best_config}")
