"""A tuned mixture of SwiGLU experts, with 16-bit or block-scaled fp8 weights."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from autotune.errors import InputError
from autotune.kernels.gemm import DTYPES
from autotune.kernels.gemm_kernels import _multiply_add
from autotune.kernels.quantisation import dequantise
from autotune.kernels.scaled_gemm import fp8_dtypes
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER
from autotune.targets import Work

SPACE = Space.load(FOLDER / "moe.yaml")
SCALE_BLOCK = 128
TOLERANCE = 2**-4
"""This allows for two GEMMs in a row, each with a rounded result."""


def fused_experts(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sum each token's experts' results, weighted. The first call of each shape tunes it.

    `x` is `[M, K]`, `w1` is `[E, 2N, K]` with the gate's rows first, and `w2` is `[E, K, N]`. The
    router's weights and ids are `[M, topk]`, and an id outside the experts adds nothing. fp8
    weights have a float32 scale for each block of 128 by 128.
    """
    _check(x, topk_weights, topk_ids, w1, w2, w1_scale, w2_scale)
    (M, topk), (E, K, N) = topk_ids.shape, w2.shape
    if 0 in (M, topk, E, K, N):
        return torch.zeros_like(x)
    # The last bound is E itself, which a narrow type may not hold.
    ids = topk_ids if topk_ids.dtype in (torch.int32, torch.int64) else topk_ids.long()
    if topk_ids.dtype in (torch.uint16, torch.uint32, torch.uint64):
        topk_ids = ids  # Few of the reference's operations take these types.
    experts, pairs = ids.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(E + 1, dtype=experts.dtype, device=x.device))
    weights = w1, w2, w1_scale, w2_scale
    inputs = (
        tensor if tensor is None else tensor.contiguous() for tensor in (x, *weights, topk_weights)
    )
    out: torch.Tensor = moe(*inputs, topk_ids, pairs, bounds, M, E, N, K, topk)
    return out


def _check(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    *scales: torch.Tensor | None,
) -> None:
    tensors = x, w1, w2, topk_weights, topk_ids
    shapes = [list(tensor.shape) for tensor in tensors]
    E, K, N = shapes[2] if w2.ndim == 3 else (0, 0, 0)
    M, topk = shapes[4] if topk_ids.ndim == 2 else (0, 0)
    if shapes != [[M, K], [E, 2 * N, K], [E, K, N], [M, topk], [M, topk]]:
        wanted = "[M, K], [E, 2N, K], [E, K, N], [M, topk] and [M, topk]"
        raise InputError(f"the shapes must be {wanted}, not {shapes}")
    if x.dtype not in DTYPES or topk_ids.is_floating_point() or topk_ids.is_complex():
        raise InputError("x must be bf16 or fp16, and topk_ids must be integers")
    if len({tensor.device for tensor in (*tensors, *scales) if tensor is not None}) > 1:
        raise InputError("all tensors must be on one device")
    for w, scale in zip((w1, w2), scales, strict=True):
        blocks = [E, *(triton.cdiv(size, SCALE_BLOCK) for size in w.shape[1:])]
        if w.dtype != (dtype := x.dtype if scale is None else fp8_dtypes()[0]):
            raise InputError(f"weights {'without' if scale is None else 'with'} scales are {dtype}")
        if scale is not None and (list(scale.shape), scale.dtype) != (blocks, torch.float32):
            raise InputError(f"the scales of {list(w.shape)} must be float32 of shape {blocks}")


def mixture(
    x: torch.Tensor,
    weights_of: Callable[[int], tuple[torch.Tensor, torch.Tensor]],
    experts: int,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> torch.Tensor:
    """Compute the mixture in float32. `weights_of` gives one expert's two matrices."""
    out, ids = torch.zeros_like(x, dtype=torch.float32), topk_ids.flatten()
    routed, counts = (each.tolist() for each in ids.unique(return_counts=True))
    with torch.autocast(x.device.type, enabled=False):
        for expert, pairs in zip(routed, ids.argsort().split(counts), strict=True):
            if 0 <= expert < experts:
                (w1, w2), tokens = weights_of(expert), pairs // topk_ids.shape[1]
                gate, up = (x[tokens].float() @ w1.T).chunk(2, 1)
                hidden = torch.nn.functional.silu(gate) * up * topk_weights.flatten()[pairs, None]
                out.index_add_(0, tokens, hidden @ w2.T)
    return out


def moe_reference(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> torch.Tensor:
    def matrix(w: torch.Tensor, scale: torch.Tensor | None, expert: int) -> torch.Tensor:
        if scale is None:
            return w[expert].float()
        return dequantise(w[expert], scale[expert], (SCALE_BLOCK, SCALE_BLOCK))

    def weights_of(expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        return matrix(w1, w1_scale, expert), matrix(w2, w2_scale, expert)

    return mixture(x, weights_of, len(w1), topk_weights, topk_ids)


def work(w1: torch.Tensor, bounds: torch.Tensor, N: int, K: int) -> Work:
    """Count the work. Only the weights of experts that have tokens are read."""
    counts = bounds.diff()
    pairs, used = int(counts.sum()), int(counts.count_nonzero())
    return Work(6 * pairs * N * K, 3 * used * N * K * w1.itemsize)


@autotune(
    space=SPACE,
    key=["M", "E", "N", "K", "topk"],
    buckets={"M": "pow2"},
    reference=moe_reference,
    tolerance=TOLERANCE,
    work=work,
)
def moe(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    pairs: torch.Tensor,
    bounds: torch.Tensor,
    M: int,
    E: int,
    N: int,
    K: int,
    topk: int,
    config: triton.Config,
) -> torch.Tensor:
    """`pairs` sorts the flattened ids, and `bounds` says where each expert's run of them begins."""
    knobs = config.all_kwargs()
    hidden, results = x.new_empty(M * topk, N), x.new_zeros(M, topk, K)
    # No routing needs more tiles than this, since each expert has one partial tile at most.
    row_tiles = M * topk // knobs["BLOCK_M"] + min(E, M * topk)
    for a, w, scale, c, router_weights in (
        (x, w1, w1_scale, hidden, None),
        (hidden, w2, w2_scale, results, topk_weights),
    ):
        expert_gemm[row_tiles * triton.cdiv(c.shape[-1], knobs["BLOCK_N"]),](
            *(a, w, scale, c, router_weights, pairs, bounds, topk, E, c.shape[-1], a.shape[1]),
            EXPERTS=triton.next_power_of_2(E),
            SCALE_BLOCK=SCALE_BLOCK,
            **knobs,
        )
    return results.sum(1)


@triton.jit
def _add_step(
    a: tl.tensor,
    w: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    height: tl.constexpr,
    K: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Multiply by some rows of an expert's weights, over the stretch of K that `a` holds."""
    depths = start + tl.arange(0, a.shape[1])[:, None]
    w += expert.to(tl.int64) * (height * K) + rows * K + depths
    tile = tl.load(w, depths < K, other=0.0)
    if scale is None:
        total = _multiply_add(a, tile, total, None)
    else:
        block_row = expert * tl.cdiv(height, SCALE_BLOCK) + rows // SCALE_BLOCK
        scales = tl.load(scale + block_row * tl.cdiv(K, SCALE_BLOCK) + start // SCALE_BLOCK)
        total += _multiply_add(a, tile.to(a.dtype), tl.zeros_like(total), None) * scales
    return total


@triton.jit
def expert_gemm(
    a: tl.tensor,
    w: tl.tensor,
    scale: tl.tensor,
    c: tl.tensor,
    router_weights: tl.tensor,
    pairs: tl.tensor,
    bounds: tl.tensor,
    topk: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A tile of one expert's pairs: `silu(gate) * up`, or with `router_weights` the down GEMM."""
    GATED: tl.constexpr = router_weights is None
    HEIGHT: tl.constexpr = 2 * N if GATED else N
    tile_m, tile_n = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)

    # Each program finds its expert from the bounds, so the sort does not depend on the config.
    experts = tl.arange(0, EXPERTS)
    firsts = tl.load(bounds + experts, experts < E, other=0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < E, other=0) - firsts, BLOCK_M)
    is_earlier = tl.cumsum(tiles) <= tile_m
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= E:
        return
    within = tile_m - tl.sum(tl.where(is_earlier, tiles, 0))
    places = tl.load(bounds + expert) + within * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_pair = places < tl.load(bounds + expert + 1)
    pair = tl.load(pairs + places, is_pair, other=0)

    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    rows, depths = tl.minimum(columns, N - 1), tl.arange(0, BLOCK_K)[None, :]
    a += (pair // topk if GATED else pair) * K + depths
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, K, BLOCK_K):
        tile = tl.load(a + start, is_pair & (start + depths < K), other=0.0)
        total = _add_step(tile, w, scale, total, expert, rows, start, HEIGHT, K, SCALE_BLOCK)
        if GATED:
            up = _add_step(tile, w, scale, up, expert, rows + N, start, HEIGHT, K, SCALE_BLOCK)
    if GATED:
        total *= tl.sigmoid(total) * up
    else:
        total *= tl.load(router_weights + pair, is_pair, other=0.0).to(tl.float32)
    tl.store(c + pair * N + columns, total.to(c.dtype.element_ty), is_pair & (columns < N))
