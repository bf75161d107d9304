"""A server's kernel for one tuned file, in the form that the search takes."""

from functools import cache
from typing import Any

import triton

from autotune.backends.backend import Backend
from autotune.search.descent import Budget
from autotune.servers.adapters.adapter import Adapter
from autotune.servers.adapters.aiter import Aiter
from autotune.servers.adapters.sglang import Sglang
from autotune.servers.adapters.vllm import Vllm
from autotune.servers.layers import layer_for
from autotune.servers.tables import Entry
from autotune.servers.tuned_files import TunedFile
from autotune.space.listing import to_config
from autotune.space.space import Space
from autotune.space.values import Point
from autotune.spaces import FOLDER
from autotune.tuning.bound_call import BoundCall, bind, point_of
from autotune.tuning.options import Options
from autotune.tuning.tunable import Function

ADAPTERS: dict[str, Adapter] = {each.package: each for each in (Vllm(), Sglang(), Aiter())}


class ServerKernel:
    def __init__(self, server: str, file: TunedFile, backend: Backend, **options: Any) -> None:
        """`options` are the decorator's, such as `space`."""
        self.adapter, self.backend = ADAPTERS[server], backend
        self.layer = layer = layer_for(file, backend.device)
        self.name = f"{server}_{file.op}"
        self.entry_today = cache(lambda M: self.adapter.entry_today(layer, M))
        self._fixed = self.adapter.fixed_keys(layer)
        run = self.adapter.runner(layer)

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
            """The names and sizes are there for the store's key and the space's rules."""
            return run(inputs, self.entry_of(point_of(config)))

        tuned.__name__ = self.name
        defaults: dict[str, Any] = {
            "space": Space.load(FOLDER / self.adapter.spaces[file.op]),
            "key": ["M", *layer.sizes],
            "reference": layer.reference,
            "tolerance": layer.tolerance,
            "baseline": self.entry_today,
            "graph_calls": layer.graph_calls,
        }
        given = {name: value for name, value in options.items() if value is not None}
        self._tunable = Function(tuned, Options(**defaults | given))
        self._tunable.constexprs |= {"op", "version", "quantisation"}  # Other text is not stored.

    def bound(self, tokens: int, budget: Budget | None = None) -> BoundCall:
        layer, tunable = self.layer, self._tunable.with_options(budget=budget)
        names = layer.file.op, self.adapter.version, layer.quantisation
        call = tunable.call((layer.inputs(tokens), *names, tokens), layer.sizes)
        return bind(tunable, call, self.backend)

    def point_of(self, entry: Entry) -> Point:
        """With Triton's defaults for what the entry leaves out."""
        varied = {name: value for name, value in entry.items() if name not in self._fixed}
        return point_of(to_config(Point(varied), self.backend.target))

    def entry_of(self, point: Point) -> Entry:
        return point.data | self._fixed
