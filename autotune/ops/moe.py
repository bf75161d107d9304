"""A mixture of experts: M tokens of size K, each sent to `topk` of E experts of width N.

`MoeLayer` has the random inputs and the reference, for a server's kernel as for the bundled one.
The `OPERATIONS` run the bundled kernel beside torch's grouped GEMM.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch.nn.functional import silu

from autotune.device.timing import GRAPH_CALL
from autotune.errors import InputError
from autotune.inputs.quantisation import USUAL_GROUP_SIZE, Scheme
from autotune.kernels.moe import SCALE_BLOCK, TOLERANCE, fused_experts, mixture
from autotune.kernels.quantisation import Block, dequantise
from autotune.kernels.scaled_gemm import fp8_dtypes
from autotune.ops.operation import Arms, Operation

USUAL_SKEW = 0.35
SKEWS = (0.0, 0.3, 0.6)
"""The routings that servers are timed on: from even, to a favourite with 4 times its share.

With a warm cache only the first is timed, as by the servers' own scripts.
"""
_LARGEST = 4.5
"""The largest weight that a scale leaves room for, in standard deviations."""


class Weights(NamedTuple):
    """All experts' matrices for one of the layer's two GEMMs."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    block: Block = (1, 1)
    unsigned_bits: int = 0
    """4 or 8 for unsigned integers. Without `zeros`, their zero is the middle of their range."""
    zeros: torch.Tensor | None = None
    """Each group's zero point. Two of 4 bits share a byte, across rows."""

    def matrix(self, expert: int) -> torch.Tensor:
        """Return one expert's matrix in float32."""
        values = self.values[expert]
        if self.scales is None:
            return values.float()
        if self.unsigned_bits == 4:
            values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        if self.zeros is not None:
            zeros = self.zeros[expert]
            if self.unsigned_bits == 4:
                zeros = torch.stack([zeros & 15, zeros >> 4], 1).flatten(0, 1)
            values = values.float() - zeros.repeat_interleave(self.block[1], 1)
        elif self.unsigned_bits:
            values = values.float() - 2 ** (self.unsigned_bits - 1)
        return dequantise(values, self.scales[expert], self.block)


def random_weights(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: str,
    block: Block | None = None,
    unsigned_bits: int = 0,
) -> Weights:
    """Draw weights that keep the magnitude of their input, quantised if there is a `block`.

    The scales differ from block to block, so that reading the wrong one shows. The weights
    themselves are of one magnitude, so that one tolerance suits every element of a result.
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
    return Weights(values, spare * (deviation * _LARGEST / limit), block, unsigned_bits)


class Routing(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor


def random_routing(
    tokens: int, experts: int, topk: int, device: str, skew: float = USUAL_SKEW, shared: int = 0
) -> Routing:
    """Route tokens as a router might. The first `shared` of the experts take every token.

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


class MoeInputs(NamedTuple):
    x: torch.Tensor
    w1: Weights
    w2: Weights
    routings: list[Routing]

    @property
    def routing(self) -> Routing:
        """A graph's calls take the routings in turn. All run one code, so one check is enough."""
        return self.routings[GRAPH_CALL.get() % len(self.routings)]


@dataclass
class MoeLayer:
    """One GPU's part of a mixture. Its weights are made once, and serve every batch size."""

    E: int
    N: int
    K: int
    topk: int
    among: int
    """How many experts the router chooses from. This GPU holds the first E of them."""
    device: str
    dtype: torch.dtype
    scheme: Scheme | None
    shared: int = 0
    """How many of the experts take every token."""
    is_gated: bool = True
    """Whether the activation is SwiGLU, or else a squared ReLU as in Nemotron."""

    def inputs(self, tokens: int, skews: Sequence[float] = SKEWS) -> MoeInputs:
        x = torch.randn(tokens, self.K, dtype=self.dtype, device=self.device)
        route = partial(random_routing, tokens, self.among, self.topk, self.device)
        return MoeInputs(x, *self.weights, [route(skew, self.shared) for skew in skews])

    def reference(self, inputs: MoeInputs) -> torch.Tensor:
        def weights_of(expert: int) -> tuple[torch.Tensor, torch.Tensor]:
            w1 = inputs.w1.matrix(expert)
            if not self.is_gated:  # In float32 so steep a SiLU is a ReLU, and the gate squares it.
                w1 = torch.cat([w1 * 2**20, w1 / 2**20])
            return w1, inputs.w2.matrix(expert)

        return mixture(inputs.x, weights_of, self.E, *inputs.routing)

    @property
    def tolerance(self) -> float:
        """In fp8, a sum in another order sends some of the second GEMM's inputs a whole step."""
        return 2 * TOLERANCE if self.scheme and self.scheme.weights == "fp8" else TOLERANCE

    @property
    def group_size(self) -> int | None:
        """How many unsigned integers share a scale. Servers halve it until it divides N and K."""
        scheme = self.scheme
        if scheme is None or not (scheme.group_size or scheme.weights == "int4"):
            return None
        return math.gcd(scheme.group_size or USUAL_GROUP_SIZE, self.N, self.K)

    @cached_property
    def weights(self) -> tuple[Weights, Weights]:
        """A block that was made finer to fit N is so along N in both GEMMs."""
        block = self.scheme.block if self.scheme else None
        up = self._matrices((2 if self.is_gated else 1) * self.N, self.K, block)
        down = (block[1], block[0]) if block and self.N % block[1] else block
        return up, self._matrices(self.K, self.N, down)

    def _matrices(self, rows: int, columns: int, block: Block | None) -> Weights:
        shape, scheme = (self.E, rows, columns), self.scheme
        if scheme is None:
            return random_weights(shape, self.dtype, self.device)
        if self.group_size:
            bits = int(scheme.weights[-1])
            made = random_weights(shape, torch.uint8, self.device, (1, self.group_size), bits)
            assert made.scales is not None
            # Each zero point is the middle of the range, or one less.
            middle, groups = 2 ** (bits - 1), made.scales.shape
            zeros = torch.randint(middle - 1, middle + 1, groups, device=self.device).byte()
            zeros = zeros[:, ::2] + 16 * zeros[:, 1::2] if bits == 4 else zeros
            scales = made.scales.to(self.dtype)
            return made._replace(scales=scales, zeros=zeros if scheme.has_zero_points else None)
        is_fp8 = scheme.weights == "fp8"
        block = block or (rows if is_fp8 and not scheme.is_per_channel else 1, columns)
        return random_weights(shape, fp8_dtypes()[0] if is_fp8 else torch.int8, self.device, block)


def _experts(
    scheme: Scheme | None,
    M: int,
    E: int,
    N: int,
    K: int,
    topk: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
) -> Operation:
    if topk > E:
        raise InputError(f"topk is {topk}, and there are only {E} experts")
    layer = MoeLayer(E, N, K, topk, E, device, dtype, scheme)
    x, w1, w2, [routing] = inputs = layer.inputs(M, [USUAL_SKEW])
    operands, out = (x, w1.values, w2.values, *routing), torch.empty_like(x)
    arms: Arms = {"triton": partial(fused_experts, *operands, w1.scales, w2.scales)}
    if w1.values.dtype == torch.bfloat16 and N % 8 == K % 8 == 0:  # torch refuses all others.
        arms["library"] = partial(_by_grouped_gemm, inputs, out)
    return Operation(arms, partial(layer.reference, inputs), out, TOLERANCE)


def _by_grouped_gemm(inputs: MoeInputs, out: torch.Tensor) -> torch.Tensor:
    (weights, ids), w1, w2 = inputs.routing, inputs.w1.values, inputs.w2.values
    experts, pairs = ids.flatten().sort()
    all_experts = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(inputs.x[pairs // ids.shape[1]], w1.mT, ends).chunk(2, 1)
    in_order = torch._grouped_mm(silu(gate) * up, w2.mT, ends)
    results = torch.empty_like(in_order).index_copy_(0, pairs, in_order).unflatten(0, ids.shape)
    return torch.sum(results * weights.to(results.dtype)[..., None], 1, out=out)


OPERATIONS = {
    "moe": partial(_experts, None),
    "block_moe": partial(_experts, Scheme("fp8", block=(SCALE_BLOCK, SCALE_BLOCK))),
}
