"""Split-K as a tuned Python function: its allocation, launch and sum are timed as one.

python split_k.py
autotune tune split_k.py:run 16x1024x16384
"""

import torch
import triton
import triton.language as tl

from autotune import Space, autotune


@triton.jit
def partial_products(x, w, parts, M, N, K, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    split = tl.program_id(2)
    total = tl.zeros([16, BLOCK_N], tl.float32)
    for start in range(split * BLOCK_K, K, tl.num_programs(2) * BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        w_tile = tl.load(w + columns * K + ks[:, None], (columns < N) & (ks[:, None] < K), 0.0)
        total = tl.dot(x_tile, w_tile, total)
    tl.store(parts + (split * M + rows) * N + columns, total, (rows < M) & (columns < N))


@autotune(
    space=Space(
        {"SPLIT_K": [1, 2, 4, 8, 16], "BLOCK_N": [32, 64, 128], "BLOCK_K": [64, 128, 256]},
        constraints={"each split has work": "SPLIT_K <= cdiv(K, BLOCK_K)"},
        start={"SPLIT_K": 1},
    ),
    key=["M", "N", "K"],
    reference=lambda x, w: {"return": x.float() @ w.float().T},
)
def split_k_linear(x, w, M, N, K, config):
    """Return `x @ w.T`. The tuner supplies `config`, which is a `triton.Config`."""
    knobs = config.all_kwargs()
    splits = knobs.pop("SPLIT_K")
    parts = x.new_empty(splits, M, N, dtype=torch.float32)
    grid = triton.cdiv(M, 16), triton.cdiv(N, knobs["BLOCK_N"]), splits
    partial_products[grid](x, w, parts, M, N, K, **knobs)
    return parts.sum(0).to(x.dtype)


def run(M, N, K, device):
    x = torch.randn(M, K, dtype=torch.float16, device=device)
    w = torch.randn(N, K, dtype=torch.float16, device=device)
    split_k_linear(x, w, M, N, K)
    return lambda: x @ w.T


if __name__ == "__main__":
    if torch.cuda.is_available():
        run(16, 1024, 16384, "cuda")
    else:
        run(16, 32, 128, "cpu")
    print(split_k_linear.best_config)
