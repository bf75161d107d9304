"""Attention with split keys: the kernel of `data/attention_H200.csv.gz`, which is no GEMM.

Recorded by `autotune record attention.py:run data/attention_shapes.csv`, in this folder.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from autotune import Space, autotune

HEAD_SIZE = 128

SPACE = Space(
    {
        "QUERIES": [16, 32, 64, 128],
        "KEYS": [16, 32, 64, 128],
        "num_warps": [2, 4, 8],
        "num_stages": [1, 2, 3, 4],
        "SPLITS": [1, 2, 3, 4, 8, 16, 32],
    },
    constraints=[
        "QUERIES <= 32 * num_warps",
        "SPLITS <= cdiv(context, KEYS)",
        "SPLITS == 1 or heads * cdiv(tokens, QUERIES) * SPLITS <= 32 * cu_count",
    ],
    start={"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2, "SPLITS": 1},
)


@triton.jit(do_not_specialize=["tokens", "keys_per_split"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    context: tl.tensor,
    keys_per_split: tl.tensor,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, split = tl.program_id(1), tl.program_id(2)
    rows, lanes = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    queries = tl.load(q + (head * tokens + rows[:, None]) * SIZE + lanes, rows[:, None] < tokens)
    peak, weight = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, SIZE], tl.float32)
    end = min(context, (split + 1) * keys_per_split)
    for start in range(split * keys_per_split, end, KEYS):
        columns = start + tl.arange(0, KEYS)
        offsets, inside = (head * context + columns[:, None]) * SIZE + lanes, columns < end
        keys = tl.load(k + offsets, inside[:, None], 0.0)
        scores = tl.where(inside[None, :], tl.dot(queries, keys.T) * SIZE**-0.5, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + offsets, inside[:, None], 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    slots = (split * tl.num_programs(1) + head) * tokens + rows
    tl.store(parts + slots[:, None] * SIZE + lanes, total / weight[:, None], rows[:, None] < tokens)
    tl.store(log_sums + slots, peak + tl.log(weight), rows < tokens)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, SIZE)
    peak, weight, total = -1e30, 0.0, tl.zeros([SIZE], tl.float32)
    for split in range(splits):
        slot = split * tl.num_programs(0) + row
        log_sum = tl.load(log_sums + slot)
        new_peak = tl.maximum(peak, log_sum)
        share, decay = tl.exp(log_sum - new_peak), tl.exp(peak - new_peak)
        total = total * decay + share * tl.load(parts + slot * SIZE + lanes)
        peak, weight = new_peak, weight * decay + share
    tl.store(out + row * SIZE + lanes, total / weight)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> dict[str, torch.Tensor]:
    scores = q.float() @ k.float().mT * HEAD_SIZE**-0.5
    return {"out": scores.softmax(-1) @ v.float()}


@autotune(space=SPACE, key=["heads", "tokens", "context"], reference=reference)
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    heads: int,
    tokens: int,
    context: int,
    config: triton.Config,
) -> None:
    knobs = config.all_kwargs()
    steps = triton.cdiv(triton.cdiv(context, knobs["KEYS"]), knobs.pop("SPLITS"))
    keys_per_split = steps * knobs["KEYS"]
    splits = triton.cdiv(context, keys_per_split)
    parts = q.new_empty(splits, *q.shape) if splits > 1 else out
    log_sums = q.new_empty(splits, heads, tokens, dtype=torch.float32)
    grid = triton.cdiv(tokens, knobs["QUERIES"]), heads, splits
    attend[grid](q, k, v, parts, log_sums, tokens, context, keys_per_split, HEAD_SIZE, **knobs)
    if splits > 1:
        merge[heads * tokens,](parts, log_sums, out, splits, HEAD_SIZE, num_warps=1)


def run(heads: int, tokens: int, context: int, device: str) -> Callable[[], object]:
    q, k, v = (
        torch.randn(heads, length, HEAD_SIZE, dtype=torch.float16, device=device)
        for length in (tokens, context, context)
    )
    attention(q, k, v, torch.empty_like(q), heads, tokens, context)
    return lambda: torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])
