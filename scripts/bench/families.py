"""Four kinds of kernel that played no part in the search's design, and are there to judge it.

Each `data/NAME_GPU.csv.gz` was recorded by `autotune record families.py:NAME SHAPE...`, in this
folder. Its problems' names give the shapes. No space has a start, so nothing hints at the winner.
"""

import torch
import triton
import triton.language as tl

from autotune import Space, autotune

HEAD_SIZE, PAGE, QUERY_GROUP = 128, 16, 16


def _random(*shape: int, device: str) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device=device)


NORM = Space(
    {
        "ROWS": [1, 2, 4, 8, 16],
        "COLUMNS": [128, 256, 512, 1024, 2048, 4096, 8192],
        "num_warps": [1, 2, 4, 8, 16],
        "STAGES": [1, 3],
    },
    constraints=["ROWS * COLUMNS <= 4096 * num_warps", "COLUMNS <= next_pow2(width)"],
)


@autotune(space=NORM, key=["tokens", "width"])
@triton.jit
def rms_norm(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, width, COLUMNS, num_stages=STAGES):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < tokens) & (columns < width)
        values = tl.load(x + rows * width + columns, inside, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + 1e-6)
    for first in tl.range(0, width, COLUMNS, num_stages=STAGES):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < tokens) & (columns < width)
        values = tl.load(x + rows * width + columns, inside) * scale
        values *= tl.load(weights + columns, columns < width)
        tl.store(y + rows * width + columns, values, inside)


def norm(tokens: int, width: int, device: str) -> None:
    x, weights = _random(tokens, width, device=device), _random(width, device=device)
    rms_norm[lambda config: (triton.cdiv(tokens, config["ROWS"]),)](
        x, weights, torch.empty_like(x), tokens, width
    )


SCAN = Space(
    {
        "CHUNK": [16, 32, 64, 128],
        "KEYS": [16, 32, 64, 128],
        "VALUES": [32, 64, 128],
        "num_warps": [2, 4, 8],
        "num_stages": [1, 2, 4],
    },
    constraints=["KEYS * VALUES <= 4096 * num_warps"],
)


@autotune(space=SCAN, key=["heads", "tokens"])
@triton.jit(do_not_specialize=["heads"])
def decayed_states(
    k: tl.tensor,
    v: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Linear attention's scan. It saves the state after every 128 tokens."""
    head = tl.program_id(2)
    keys = tl.program_id(0) * KEYS + tl.arange(0, KEYS)[:, None]
    values = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]
    state = tl.zeros([KEYS, VALUES], tl.float32)
    for first in range(0, tokens, CHUNK):
        at = head * tokens + first + tl.arange(0, CHUNK)
        steps = tl.load(log_decays + at)
        whole = tl.sum(steps)
        decays = tl.exp(whole - tl.cumsum(steps))
        decayed = (tl.load(v + at[:, None] * SIZE + values) * decays[:, None]).to(tl.float16)
        state = tl.dot(tl.load(k + at[None, :] * SIZE + keys), decayed, state * tl.exp(whole))
        slot = (head * tokens + first) // 128
        tl.store(states + (slot * SIZE + keys) * SIZE + values, state, (first + CHUNK) % 128 == 0)


def scan(heads: int, tokens: int, device: str) -> None:
    k, v = _random(2, heads, tokens, HEAD_SIZE, device=device)
    log_decays = -torch.rand(heads, tokens, device=device) / 32
    states = k.new_empty(heads, tokens // 128, HEAD_SIZE, HEAD_SIZE)
    decayed_states[
        lambda config: (HEAD_SIZE // config["KEYS"], HEAD_SIZE // config["VALUES"], heads)
    ](k, v, log_decays, states, heads, tokens, HEAD_SIZE)


EXPERTS = Space(
    {
        "BLOCK_M": [16, 32, 64, 128],
        "BLOCK_N": [32, 64, 128, 256],
        "BLOCK_K": [32, 64, 128, 256],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 5],
    }
)


@autotune(space=EXPERTS, key=["experts", "M", "N", "K"])
@triton.jit(do_not_specialize=["experts", "M"])
def grouped_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    routed: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`routed` lists the tokens by expert, `ends` bounds each expert's, and M is the most."""
    expert = tl.program_id(2)
    first, end = tl.load(ends + expert) + tl.program_id(0) * BLOCK_M, tl.load(ends + expert + 1)
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tokens, depths = tl.load(routed + rows, rows < end, 0), tl.arange(0, BLOCK_K)
    left = x + tokens * K + depths[None, :]
    right = weights + (expert * N + columns) * K + depths[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for depth in range(0, K, BLOCK_K):
        total = tl.dot(tl.load(left + depth), tl.load(right + depth), total)
    tl.store(y + rows * N + columns, total, rows < end)


def experts(experts: int, tokens: int, N: int, K: int, device: str) -> None:
    chosen = torch.randint(experts, (tokens,), generator=torch.Generator().manual_seed(0))
    counts = torch.bincount(chosen + 1, minlength=experts + 1)
    routed, ends = (values.int().to(device) for values in (chosen.argsort(), counts.cumsum(0)))
    x, weights = _random(tokens, K, device=device), _random(experts, N, K, device=device)
    M = int(counts.max())
    grouped_gemm[
        lambda config: (triton.cdiv(M, config["BLOCK_M"]), N // config["BLOCK_N"], experts)
    ](x, weights, x.new_empty(tokens, N), routed, ends, experts, M, N, K)


DECODE = Space(
    {
        "KEYS": [16, 32, 64, 128, 256],
        "SPLITS": [1, 2, 4, 8, 16, 32, 64],
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 2, 3, 4],
    },
    constraints=["SPLITS * KEYS <= context", "KEYS <= 64 * num_warps"],
)


@triton.jit
def attend_to_pages(
    q: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    share: tl.tensor,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A group of query heads attends to one split's `share` of a sequence's keys."""
    heads, lanes = tl.arange(0, GROUP), tl.arange(0, SIZE)[None, :]
    slot = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    queries = tl.load(q + (tl.program_id(1) * GROUP + heads[:, None]) * SIZE + lanes)
    peak, weight = tl.full([GROUP], -1e30, tl.float32), tl.zeros([GROUP], tl.float32)
    total = tl.zeros([GROUP, SIZE], tl.float32)
    for first in range(0, share, KEYS):
        at = slot * share + first + tl.arange(0, KEYS)[:, None]
        entries = cache + (tl.load(pages + at // PAGE) * PAGE + at % PAGE) * 2 * SIZE + lanes
        scores = tl.dot(queries, tl.load(entries).T) * SIZE**-0.5
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = tl.dot(shares.to(tl.float16), tl.load(entries + SIZE), total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    tl.store(parts + (slot * GROUP + heads[:, None]) * SIZE + lanes, total / weight[:, None])
    tl.store(log_sums + slot * GROUP + heads, peak + tl.log(weight))


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, each, lanes = tl.program_id(0), tl.arange(0, 64)[:, None], tl.arange(0, SIZE)
    slots = (row // GROUP * splits + each) * GROUP + row % GROUP
    logs = tl.load(log_sums + slots, each < splits, -1e30)
    shares = tl.exp(logs - tl.max(logs))
    total = tl.sum(shares * tl.load(parts + slots * SIZE + lanes[None, :], each < splits, 0.0), 0)
    tl.store(out + row * SIZE + lanes, total / tl.sum(shares))


@autotune(space=DECODE, key=["batch", "context"])
def paged_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    pages: torch.Tensor,
    out: torch.Tensor,
    batch: int,
    context: int,
    config: triton.Config,
) -> None:
    knobs = config.all_kwargs()
    splits = knobs.pop("SPLITS")
    parts = q.new_empty(batch, splits, QUERY_GROUP, HEAD_SIZE) if splits > 1 else out
    log_sums = q.new_empty(batch, splits, QUERY_GROUP, dtype=torch.float32)
    sizes = context // splits, HEAD_SIZE, PAGE, QUERY_GROUP
    attend_to_pages[splits, batch](q, cache, pages, parts, log_sums, *sizes, **knobs)
    if splits > 1:
        merge_splits[batch * QUERY_GROUP,](parts, log_sums, out, splits, HEAD_SIZE, QUERY_GROUP)


def decode(batch: int, context: int, device: str) -> None:
    q = _random(batch, QUERY_GROUP, HEAD_SIZE, device=device)
    cache = _random(batch * context, 2, HEAD_SIZE, device=device)
    pages = torch.randperm(batch * context // PAGE, dtype=torch.int32, device=device)
    paged_attention(q, cache, pages, torch.empty_like(q), batch, context)
