"""The inputs and the float32 result of the layer that a tuned file is for."""

import math
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch

from autotune.device.sandbox import CONSTANTS
from autotune.device.timing import GRAPH_CALL
from autotune.errors import InputError
from autotune.inputs.models import USUAL_GROUP_SIZE
from autotune.kernels.moe import TOLERANCE, mixture
from autotune.kernels.quantisation import (
    MX_BLOCK,
    dequantise,
    dequantise_mxfp4,
    quantise,
    quantise_mxfp4,
    uneven_normal,
)
from autotune.kernels.scaled_gemm import fp8_dtypes
from autotune.ops.moe import Routing, Weights, random_routing, random_weights
from autotune.servers.server import TunedFile

SKEWS = (0.0, 0.3, 0.6)
"""Of the routings that are timed together: from even, to a favourite with 4 times its share.

With a warm cache only the first is timed, as by the servers' own scripts.
"""


class Layer(ABC):
    """Its weights are made once, and serve every batch size."""

    variations: ClassVar[int]
    """How many calls, each with other data, it takes to time the layer once."""
    graph_calls: ClassVar[int]
    """How many calls a search times together. The first finds the cache cold, and others warm."""

    def __init__(self, file: TunedFile, device: str) -> None:
        self.file, self.device = file, device
        self.N, self.K = file.N, file.K or 0
        self.dtype: torch.dtype = getattr(torch, file.activations)

    @abstractmethod
    def inputs(self, tokens: int) -> Any: ...

    @abstractmethod
    def reference(self, inputs: Any) -> torch.Tensor: ...

    @property
    @abstractmethod
    def tolerance(self) -> float: ...

    @property
    def sizes(self) -> dict[str, int]:
        """The search's key, less M. A `block_k` of 0 means that no step along K has two scales."""
        return {"N": self.N, "K": self.K, "block_k": (self.file.block_shape or (0, 0))[1]}

    @property
    def quantisation(self) -> str:
        """Whatever selects a server's code, and is no size or dtype."""
        return f"{self.file.activations}, blocks of {self.file.block_shape}"


class GemmInputs(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    x_scale: torch.Tensor | None
    w_scale: torch.Tensor | None


class Projection(Layer):
    """`x @ w.T` in 16 bits, block-scaled fp8 or MXFP4."""

    variations, graph_calls = 1, 2
    tolerance = 2**-5

    def inputs(self, tokens: int) -> GemmInputs:
        (x, x_scale), (w, w_scale) = self._operand(tokens, 1), self._weights
        return GemmInputs(x, w, x_scale, w_scale)

    def reference(self, inputs: GemmInputs) -> torch.Tensor:
        x = self._in_float32(inputs.x, inputs.x_scale, 1)
        return x @ self._in_float32(inputs.w, inputs.w_scale, self._block[0]).T

    @property
    def _block(self) -> tuple[int, int]:
        return self.file.block_shape or (1, MX_BLOCK)

    @cached_property
    def _weights(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._operand(self.N, self._block[0])

    def _operand(self, rows: int, block_rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.file.op == "gemm":
            return torch.randn(rows, self.K, dtype=self.dtype, device=self.device), None
        values = uneven_normal(rows, self.K, block := (block_rows, self._block[1]), self.device)
        is_mxfp4 = self.file.op == "mxfp4"
        return quantise_mxfp4(values) if is_mxfp4 else quantise(values, block, fp8_dtypes()[0])

    def _in_float32(
        self, values: torch.Tensor, scales: torch.Tensor | None, block_rows: int
    ) -> torch.Tensor:
        if scales is None:
            return values.float()
        if self.file.op == "mxfp4":
            return dequantise_mxfp4(values, scales)
        return dequantise(values, scales, (block_rows, self._block[1]))


class MoeInputs(NamedTuple):
    x: torch.Tensor
    w1: Weights
    w2: Weights
    routings: list[Routing]

    @property
    def routing(self) -> Routing:
        """A timer's calls take each in turn. They run one code, so only the first is checked."""
        return self.routings[GRAPH_CALL.get() % len(self.routings)]


class Experts(Layer):
    """One GPU's part of a mixture of experts. It holds the first E of the router's experts."""

    variations = graph_calls = len(SKEWS)

    def __init__(self, file: TunedFile, device: str) -> None:
        super().__init__(file, device)
        assert file.mixture and file.E and file.topk
        self.E, self.topk, self.mixture = file.E, file.topk, file.mixture
        self.N, self.scheme = file.mixture.width, file.mixture.scheme
        if self.topk > self.mixture.among:
            raise InputError(f"topk is {self.topk}, and {file.file} has fewer experts")

    @property
    def sizes(self) -> dict[str, int]:
        return {**super().sizes, "E": self.E, "topk": self.topk, "among": self.mixture.among}

    @property
    def quantisation(self) -> str:
        return f"{self.scheme}, {self.mixture.shared} shared"

    @property
    def tolerance(self) -> float:
        """Servers round both GEMMs' inputs to 8 bits in ways of their own. We do not follow."""
        if self.scheme is None or not self.scheme.quantises_inputs:
            return TOLERANCE
        return 0.5 if self.scheme.weights == "fp8" else 0.25

    def inputs(self, tokens: int) -> MoeInputs:
        x = torch.randn(tokens, self.K, dtype=self.dtype, device=self.device)
        route = partial(random_routing, tokens, self.mixture.among, self.topk, self.device)
        return MoeInputs(x, *self.weights, [route(skew, self.mixture.shared) for skew in SKEWS])

    def reference(self, inputs: MoeInputs) -> torch.Tensor:
        def weights_of(expert: int) -> tuple[torch.Tensor, torch.Tensor]:
            return inputs.w1.matrix(expert), inputs.w2.matrix(expert)

        return mixture(inputs.x, weights_of, self.E, *inputs.routing)

    @cached_property
    def weights(self) -> tuple[Weights, Weights]:
        both = self._matrices(2 * self.N, self.K), self._matrices(self.K, self.N)
        CONSTANTS.update({each.values.data_ptr(): each.values for each in both})
        return both

    @property
    def group_size(self) -> int | None:
        """Of unsigned integers. Servers halve it until it divides a GPU's part of an expert."""
        scheme = self.scheme
        if scheme is None or not (scheme.group_size or scheme.weights == "int4"):
            return None
        return math.gcd(scheme.group_size or USUAL_GROUP_SIZE, self.N, self.K)

    def _matrices(self, rows: int, columns: int) -> Weights:
        shape, scheme = (self.E, rows, columns), self.scheme
        if scheme is None:
            return random_weights(shape, self.dtype, self.device)
        if self.group_size:
            bits = int(scheme.weights[-1])
            return random_weights(shape, torch.uint8, self.device, (1, self.group_size), bits)
        is_fp8 = scheme.weights == "fp8"
        block = scheme.block or (rows if is_fp8 and not scheme.is_per_channel else 1, columns)
        return random_weights(shape, fp8_dtypes()[0] if is_fp8 else torch.int8, self.device, block)


def layer_for(file: TunedFile, device: str) -> Layer:
    return (Experts if file.op == "moe" else Projection)(file, device)
