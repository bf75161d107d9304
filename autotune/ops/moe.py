"""A mixture of SwiGLU experts: M tokens of size K, each sent to `topk` of E experts of width N.

Random weights and routings for a mixture of experts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from autotune.errors import InputError
from autotune.kernels.moe import SCALE_BLOCK, TOLERANCE, fused_experts, moe_reference
from autotune.kernels.quantisation import Block, dequantise
from autotune.kernels.scaled_gemm import fp8_dtypes
from autotune.ops.operation import Operation

_LARGEST = 4.5
"""In standard deviations, the largest weight that a scale leaves room for."""


class Weights(NamedTuple):
    """All experts' matrices for one of the layer's two GEMMs."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    block: Block = (1, 1)
    unsigned_bits: int = 0
    """4 or 8 for unsigned integers whose zero is the middle of their range, as GPTQ's are."""

    def matrix(self, expert: int) -> torch.Tensor:
        """In float32."""
        values = self.values[expert]
        if self.scales is None:
            return values.float()
        if self.unsigned_bits == 4:
            values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        if self.unsigned_bits:
            values = values.float() - 2 ** (self.unsigned_bits - 1)
        return dequantise(values, self.scales[expert], self.block)


def random_weights(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: str,
    block: Block | None = None,
    unsigned_bits: int = 0,
) -> Weights:
    """Weights that keep the size of their input, quantised if there is a `block`.

    The scales differ from block to block, so that reading the wrong one shows. The weights
    themselves are of one size throughout, so that one tolerance suits every element of a result.
    """
    experts, rows, columns = shape
    deviation = 1 / math.sqrt(columns)
    if block is None:
        return Weights(torch.empty(shape, dtype=dtype, device=device).normal_(0, deviation))
    is_float = dtype.is_floating_point
    limit = torch.finfo(dtype).max if is_float else 2 ** ((unsigned_bits or 8) - 1) - 1
    blocks = experts, -(-rows // block[0]), -(-columns // block[1])
    spare = torch.empty(blocks, device=device).uniform_(0, 3 if is_float else 1).exp2()
    width = columns // 2 if unsigned_bits == 4 else columns
    values = torch.empty(experts, rows, width, dtype=dtype, device=device)
    for expert in range(0 if values.is_meta else experts):  # All at once could exhaust the memory.
        normal = torch.randn(rows, columns, device=device)
        drawn = dequantise(normal, limit / _LARGEST / spare[expert], block).clamp_(-limit, limit)
        drawn = drawn if is_float else drawn.round_() + (limit + 1 if unsigned_bits else 0)
        values[expert] = drawn[:, ::2] + 16 * drawn[:, 1::2] if unsigned_bits == 4 else drawn
    scales = spare * (deviation * _LARGEST / limit)
    return Weights(values, scales.bfloat16() if unsigned_bits else scales, block, unsigned_bits)


class Routing(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor


def random_routing(
    tokens: int, experts: int, topk: int, device: str, skew: float = 0.35, shared: int = 0
) -> Routing:
    """As a router would give it. The first `shared` of the experts take every token.

    An expert's popularity is log-normal, with a deviation of `skew`. The first token always has
    the first expert, so that the first GPU of several has work.
    """
    # With Gumbel noise, the largest logits are a draw without replacement by popularity.
    logits = -torch.empty(tokens, experts, device=device).exponential_().log()
    logits += skew * torch.randn(experts, device=device)
    logits[:, :shared] = logits[:1, 0] = math.inf
    ids = logits.topk(topk).indices.int()
    weights = torch.empty(tokens, topk, device=device).uniform_(1, 3)
    return Routing(weights / weights.sum(1, keepdim=True), ids)


@dataclass
class Moe(Operation):
    x: torch.Tensor
    w1: Weights
    w2: Weights
    routing: Routing
    out: torch.Tensor

    name = "moe"
    tolerance = TOLERANCE
    has_fp8_weights = False

    @classmethod
    def from_sizes(
        cls,
        M: int,
        E: int,
        N: int,
        K: int,
        topk: int,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "Moe":
        if topk > E:
            raise InputError(f"topk is {topk}, and there are only {E} experts")
        stored = fp8_dtypes()[0] if cls.has_fp8_weights else dtype
        block = (SCALE_BLOCK, SCALE_BLOCK) if cls.has_fp8_weights else None
        w1, w2 = (random_weights(s, stored, device, block) for s in ((E, 2 * N, K), (E, K, N)))
        x = torch.randn(M, K, dtype=dtype, device=device)
        return cls(x, w1, w2, random_routing(M, E, topk, device), torch.empty_like(x))

    def arms(self) -> dict[str, Callable[[], object]]:
        w1, w2 = self.w1, self.w2
        inputs = self.x, w1.values, w2.values, *self.routing, w1.scales, w2.scales
        arms: dict[str, Callable[[], object]] = {"triton": partial(fused_experts, *inputs)}
        is_aligned = not any(size % 8 for size in w2.values.shape[1:])
        if w1.values.dtype == torch.bfloat16 and is_aligned:  # torch refuses others.
            arms["library"] = self.by_library
        return arms

    def by_library(self) -> torch.Tensor:
        """With torch's grouped GEMM."""
        (weights, ids), w1, w2 = self.routing, self.w1.values, self.w2.values
        experts, pairs = ids.flatten().sort()
        all_experts = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
        ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(self.x[pairs // ids.shape[1]], w1.mT, ends).chunk(2, 1)
        in_order = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, ends)
        results = torch.empty_like(in_order).index_copy_(0, pairs, in_order).unflatten(0, ids.shape)
        return torch.sum(results * weights.to(results.dtype)[..., None], 1, out=self.out)

    def reference(self) -> torch.Tensor:
        w1, w2 = self.w1, self.w2
        return moe_reference(self.x, w1.values, w2.values, w1.scales, w2.scales, *self.routing)


class BlockMoe(Moe):
    name = "block_moe"
    has_fp8_weights = True
