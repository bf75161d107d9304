"""A server's kernel for one tuned file, as a function that the search can tune.

`ServerKernel` joins three things: a layer from `autotune.ops`, which has the inputs and the
reference; the server's adapter, which runs them; and what the server runs today, as the baseline.
"""

from functools import cache
from typing import Any

import torch
import triton

from autotune.device.backend import Backend
from autotune.device.sandbox import mark_constant
from autotune.errors import InputError
from autotune.ops.gemms import LinearLayer
from autotune.ops.moe import SKEWS, MoeLayer
from autotune.search.descent import Budget
from autotune.servers.listing import SERVERS
from autotune.servers.server import TunedFile
from autotune.space.domain import to_config
from autotune.space.space import Space
from autotune.space.values import Data, Point
from autotune.spaces import FOLDER
from autotune.tuning.call import BoundCall, bind, point_of
from autotune.tuning.tunable import Options, TunableFunction


class ServerKernel:
    def __init__(
        self,
        server: str,
        file: TunedFile,
        backend: Backend,
        space: Space | None = None,
        isolate: bool | None = None,
    ) -> None:
        self.server, self.backend, self.name = SERVERS[server], backend, f"{server}_{file.op}"
        self.layer = layer = _layer_for(file, backend.device)
        self.adapter = adapter = self.server.adapters[file.op](self.server, file, layer)
        self.entry_today = cache(lambda M: adapter.entry_today(M))
        self._fixed = adapter.fixed_knobs()
        self.sizes = {"N": layer.N, "K": layer.K, "block_k": (file.block_shape or (0, 0))[1]}
        """The search's key, less M. A `block_k` of 0 means that no step along K has two scales."""
        self.variations = 1
        """How many calls, each with other data, it takes to time the layer once."""
        quantisation = f"{file.activations}, blocks of {file.block_shape}"
        if isinstance(layer, MoeLayer):
            self.sizes |= {"E": layer.E, "topk": layer.topk, "among": layer.among}
            self.variations, quantisation = len(SKEWS), f"{layer.scheme}, {layer.shared} shared"
            for weights in layer.weights:
                mark_constant(weights.values)
        self._labels = {"op": file.op, "version": self.server.version, "quantisation": quantisation}

        def tuned(
            inputs: Any,
            op: str,
            version: str,
            quantisation: str,
            M: int,
            N: int,
            K: int,
            block_k: int,
            E: int = 1,
            topk: int = 1,
            among: int = 1,
            *,
            config: triton.Config,
        ) -> Any:
            """The labels and sizes are here only for the store's key and the space's rules."""
            return adapter.run(inputs, self.entry_of(point_of(config)))

        def reference(inputs: Any) -> torch.Tensor:
            return layer.reference(inputs)

        # A stored problem knows autotune's own functions by their qualified names, so these are
        # part of the store's format and must not follow a renaming.
        tuned.__name__, tuned.__qualname__ = self.name, "ServerKernel.__init__.<locals>.tuned"
        reference.__qualname__ = "Experts.reference" if file.op == "moe" else "Projection.reference"
        options = Options(
            space=space or Space.load(FOLDER / adapter.space),
            key=["M", *self.sizes],
            reference=reference,
            tolerance=layer.tolerance,
            isolate=bool(isolate),
            baseline=self.entry_today,
            # A graph's first call finds the cache cold, and at least one more finds it warm.
            graph_calls=max(2, self.variations),
        )
        self._tunable = TunableFunction(tuned, options)
        self._tunable.constexprs |= {*self._labels}  # The store keeps no other text.

    def bound(self, tokens: int, budget: Budget | None = None) -> BoundCall:
        """Return a call of the kernel on fresh inputs for a batch."""
        tunable = self._tunable.with_options(budget=budget)
        call = tunable.call((self.layer.inputs(tokens), *self._labels.values(), tokens), self.sizes)
        return bind(tunable, call, self.backend)

    def point_of(self, entry: Data) -> Point:
        """Convert a file's entry to a config, with Triton's defaults for what it leaves out."""
        varied = {name: value for name, value in entry.items() if name not in self._fixed}
        return point_of(to_config(Point(varied), self.backend.target))

    def entry_of(self, point: Point) -> Data:
        return point.data | self._fixed


def _layer_for(file: TunedFile, device: str) -> LinearLayer | MoeLayer:
    dtype, K, mixture = getattr(torch, file.activations), file.K or 0, file.mixture
    if file.op != "moe":
        return LinearLayer(file.op, file.N, K, device, dtype, file.block_shape)
    assert mixture and file.E and file.topk
    if file.topk > mixture.among:
        raise InputError(f"topk is {file.topk}, and {file.file} has fewer experts")
    N, among = mixture.width, mixture.among
    return MoeLayer(file.E, N, K, file.topk, among, device, dtype, mixture.scheme, mixture.shared)
