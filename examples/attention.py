"""Causal attention. Sequence lengths share a winner up to each power of two.

python attention.py
autotune tune attention.py:run heads=32,tokens=4096
autotune explain attention.py:run heads=32,tokens=4096 --target gfx942
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention

from autotune import Space, autotune


def reference(q, k, v):
    return {"out": scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)}


@autotune(
    space=Space(
        {
            "BLOCK_M": [32, 64, 128, 256],
            "BLOCK_N": [32, 64, 128],
            "num_warps": [4, 8],
            "num_stages": [1, 2, 3],
            "waves_per_eu": [0, 2],
        }
    ),
    key=["heads", "tokens"],
    buckets={"tokens": "pow2"},
    baseline={"BLOCK_M": 64, "BLOCK_N": 64},
    reference=reference,
)
@triton.jit
def attention_kernel(
    q, k, v, out, heads, tokens, SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    head = tl.program_id(1) * tokens * SIZE + tl.arange(0, SIZE)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    queries = tl.load(q + head + rows * SIZE, rows < tokens, 0.0)
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    weight = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, SIZE], tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BLOCK_M, tokens), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        keys = tl.load(k + head + columns[:, None] * SIZE, columns[:, None] < tokens, 0.0)
        values = tl.load(v + head + columns[:, None] * SIZE, columns[:, None] < tokens, 0.0)
        scores = tl.dot(queries, keys.T) * SIZE**-0.5
        scores = tl.where(columns[None, :] <= rows, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = tl.dot(shares.to(values.dtype), values, total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    tl.store(out + head + rows * SIZE, total / weight[:, None], rows < tokens)


def attention(q, k, v):
    """Attend over contiguous tensors of shape `[1, heads, tokens, size]`."""
    _, heads, tokens, size = q.shape
    out = torch.empty_like(q)

    def grid(config):
        return triton.cdiv(tokens, config["BLOCK_M"]), heads

    attention_kernel[grid](q, k, v, out, heads, tokens, size)
    return out


def run(heads, tokens, device):
    q, k, v = torch.randn(3, 1, heads, tokens, 64, dtype=torch.float16, device=device)
    attention(q, k, v)
    return lambda: scaled_dot_product_attention(q, k, v, is_causal=True)


if __name__ == "__main__":
    if torch.cuda.is_available():
        run(32, 4096, "cuda")
    else:
        run(1, 48, "cpu")
    print(attention_kernel.best_config)
