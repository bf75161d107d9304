"""`x @ w.T` as an author might first write it: one file, and no reference."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from autotune import Space, Work, autotune

SPACE = Space(
    {
        "ROWS": [32, 64, 128, 256],
        "COLUMNS": [32, 64, 128, 256],
        "DEPTH": [32, 64, 128],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
    },
    constraints=["ROWS * COLUMNS <= 128 * num_warps * wave_size"],
    start={"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 2},
)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, K, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        across, down = depths[None, :], depths[:, None]
        left = tl.load(x + rows * K + across, (rows < M) & (across < K), 0.0)
        right = tl.load(w + columns * K + down, (columns < N) & (down < K), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def work(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor, K: int) -> Work:
    return Work(2 * out.numel() * K, x.nbytes + w.nbytes + out.nbytes)


@autotune(space=SPACE, key=["M", "N", "K"], work=work)
def plain_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    out: torch.Tensor,
    M: int,
    N: int,
    K: int,
    config: triton.Config,
) -> None:
    knobs = config.all_kwargs()
    grid = triton.cdiv(M, knobs["ROWS"]), triton.cdiv(N, knobs["COLUMNS"])
    multiply_tile[grid](x, w, out, M, N, K, **knobs)


def run(M: int, N: int, K: int, device: str) -> Callable[[], object]:
    x, w = (torch.randn(rows, K, dtype=torch.float16, device=device) for rows in (M, N))
    plain_gemm(x, w, out := x.new_empty(M, N), M, N, K)
    return lambda: torch.mm(x, w.T, out=out)
