"""A server's kernel for one tuned file, in the form that the search takes.

aiter's Triton GEMMs: 16-bit, block-scaled fp8 and MXFP4.

SGLang's fused MoE and block-scaled GEMM.

vLLM's fused MoE and block-scaled GEMM.

What vLLM's and SGLang's kernels have in common, since one began as a copy of the other.

What tuning asks of a server.
"""

import inspect
import os
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch
import triton
from torch.nn.functional import pad

from autotune.device.backend import Backend
from autotune.device.gpu import current_target
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.errors import AutotuneError, InputError, one_line
from autotune.search.descent import Budget
from autotune.servers.layers import Experts, GemmInputs, Layer, MoeInputs, layer_for
from autotune.servers.server import TunedFile
from autotune.servers.tables import Bounds, Entry, Nearest, Rule, Table
from autotune.space.domain import to_config
from autotune.space.space import Space
from autotune.space.values import Point
from autotune.spaces import FOLDER
from autotune.targets import KNOBS
from autotune.tuning.call import BoundCall, bind, point_of
from autotune.tuning.options import Options
from autotune.tuning.tunable import Function

Run = Callable[[Any, Entry], object]
"""Takes a layer's inputs and an entry, and gives what the layer's reference does."""


class Adapter(ABC):
    package: ClassVar[str]
    known_version: ClassVar[str]
    """The release that the adapter was written from."""
    rule: ClassVar[Rule] = Nearest()
    spaces: ClassVar[dict[str, str]]
    """The bundled space's file for each `op`."""

    def find(self, name: str, *parameters: str) -> Any:
        """A member of the server, as `module:name` within its package, if it is as expected."""
        if find_spec(self.package) is None:
            raise InputError(f"{self.package} is not installed for this Python; --list needs none")
        whole = self.package + name
        expected = f"expected {whole}, as in {self.package} {self.known_version}"
        try:
            with redirect_stdout(sys.stderr):  # vLLM logs to whatever stdout is at its import.
                member = pkgutil.resolve_name(whole)
        except Exception as error:
            raise InputError(f"{expected}: {one_line(error)}") from None
        if lacking := [p for p in parameters if p not in inspect.signature(member).parameters]:
            raise InputError(f"{expected}, with a parameter {lacking[0]}")
        return member

    @contextmanager
    def failures_named(self) -> Iterator[None]:
        """A server that has changed in a way that `find` cannot see still gets one line."""
        try:
            yield
        except AutotuneError:
            raise
        except Exception as error:
            expected = f"expected {self.package} {self.known_version}"
            raise InputError(f"{expected}, and {self.version} fails: {one_line(error)}") from None

    @cached_property
    def version(self) -> str:
        return str(getattr(self.find(":"), "__version__", "of unknown version"))

    @abstractmethod
    def device_name(self) -> str:
        """The current GPU, as the server names it."""

    @abstractmethod
    def runner(self, layer: Layer) -> Run:
        """The whole layer, through the server's own functions."""

    @abstractmethod
    def table_today(self, layer: Layer) -> Table:
        """The file that the server reads now. It is empty if there is none."""

    @abstractmethod
    def entry_today(self, layer: Layer, tokens: int) -> Entry:
        """From that file, or else the server's default."""

    @abstractmethod
    def other_backend(self, layer: Layer) -> str | None:
        """Why the server may not run the kernel that the file is for."""

    def path(self, layer: Layer) -> str:
        """Of the file, within the output folder."""
        return layer.file.file

    @abstractmethod
    def destination(self, layer: Layer) -> str | Path:
        """The variable that must name the output folder, or else where the file must be copied."""

    def companions(self, layer: Layer) -> dict[str, Table]:
        """Files that the server reads now, and would miss unless they were beside ours."""
        return {}

    def fixed_keys(self, layer: Layer) -> Entry:
        """What every entry must hold, and no search varies."""
        return {}

    def names_triton(self, layer: Layer) -> bool:
        """Whether the file may say which Triton it was tuned with."""
        return False


_MOE_FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
MOE_PARAMETERS = (*_MOE_FLAGS, "per_channel_quant", "w1_scale", "w2_scale", "block_shape")

_BLOCK_LOOKUP = "get_w8a8_block_fp8_configs"


class TritonServer(Adapter):
    spaces: ClassVar = {"moe": "server_moe.yaml", "block_fp8": "server_block_fp8.yaml"}
    block_module: ClassVar[str]
    block_function: ClassVar[str]

    @abstractmethod
    def moe_runner(self, layer: Experts) -> Run: ...

    @abstractmethod
    def moe_table(self, layer: Experts) -> Table | None: ...

    @abstractmethod
    def moe_entry(self, layer: Experts, tokens: int) -> Entry: ...

    def runner(self, layer: Layer) -> Run:
        if isinstance(layer, Experts):
            return self.moe_runner(layer)
        module, multiply = self._block_module(), self._block_gemm(layer)

        def run(inputs: GemmInputs, entry: Entry) -> torch.Tensor:
            # The launcher takes no config, so its lookup is given one.
            with mock.patch.object(module, _BLOCK_LOOKUP, lambda *sizes: {1: entry}):
                return multiply(inputs)

        return run

    def table_today(self, layer: Layer) -> Table:
        if isinstance(layer, Experts):
            return self.moe_table(layer) or {}
        look_up = getattr(self._block_module(), _BLOCK_LOOKUP)
        return look_up(layer.N, layer.K, *layer.file.block_shape or ()) or {}

    def entry_today(self, layer: Layer, tokens: int) -> Entry:
        if isinstance(layer, Experts):
            return self.moe_entry(layer, tokens)
        if table := self.table_today(layer):
            return self.rule.entry_for(tokens, table)
        # The default is written inside the launcher, so it is read from a launch.
        launches: list[Launch] = []
        with LAUNCH_RECEIVER.set(launches.append):
            self._block_gemm(layer)(layer.inputs(tokens))
        given = launches[0].kwargs
        return {name: given[name] for name in given if "_SIZE_" in name or name in KNOBS}

    def block_configs(self, layer: Layer) -> Path:
        """No variable moves these files."""
        return (
            Path(str(self._block_module().__file__)).resolve().parent / "configs" / layer.file.file
        )

    def _block_module(self) -> ModuleType:
        self.find(f"{self.block_module}:{_BLOCK_LOOKUP}", "N", "K", "block_n", "block_k")
        module: ModuleType = self.find(f"{self.block_module}:")
        return module

    def _block_gemm(self, layer: Layer) -> Callable[[GemmInputs], torch.Tensor]:
        name = f"{self.block_module}:{self.block_function}"
        multiply = self.find(name, "A", "B", "As", "Bs", "block_size", "output_dtype")
        return lambda inputs: multiply(*inputs, list(layer.file.block_shape or ()), layer.dtype)


def block_shape(layer: Experts) -> list[int] | None:
    """As the servers pass it."""
    if layer.group_size:
        return [0, layer.group_size]
    return list(layer.file.block_shape) if layer.file.block_shape else None


def quantisation_arguments(layer: Experts) -> dict[str, Any]:
    """Of `fused_experts_impl`."""
    if (scheme := layer.scheme) is None:
        return {}
    name = f"{scheme.weights}_w{scheme.weights[-1]}a{8 if scheme.quantises_inputs else 16}"
    if f"use_{name}" not in _MOE_FLAGS:
        raise InputError(f"{layer.file.file}: `fused_experts_impl` cannot run {name}")
    w1, w2 = layer.weights
    has_row_scales = w1.block == (1, layer.K)
    return {
        f"use_{name}": True,
        "w1_scale": w1.scales,
        "w2_scale": w2.scales,
        "block_shape": block_shape(layer),
        "per_channel_quant": scheme.quantises_inputs and has_row_scales,
    }


_VLLM_MOE = ".model_executor.layers.fused_moe"


class Vllm(TritonServer):
    package = "vllm"
    known_version = "0.36"
    block_module = ".model_executor.layers.quantization.utils.fp8_utils"
    block_function = "w8a8_triton_block_scaled_mm"

    def device_name(self) -> str:
        return str(self.find(".utils.platform_utils:get_device_name_as_file_name")())

    def moe_runner(self, layer: Experts) -> Run:
        name = f"{_VLLM_MOE}.fused_moe:fused_experts_impl"
        fused_experts = self.find(name, *MOE_PARAMETERS, "global_num_experts", "expert_map")
        # Its `override_config` would keep our config after an exception.
        self.find(f"{_VLLM_MOE}:_config")
        package, arguments = self.find(f"{_VLLM_MOE}:"), quantisation_arguments(layer)
        if (among := layer.mixture.among) > layer.E:
            local = torch.arange(among, dtype=torch.int32, device=layer.device)
            arguments |= {
                "global_num_experts": among,
                "expert_map": local.where(local < layer.E, -1),
            }

        def run(inputs: MoeInputs, entry: Entry) -> object:
            weights = inputs.w1.values, inputs.w2.values
            with mock.patch.object(package, "_config", entry):
                return fused_experts(inputs.x, *weights, *inputs.routing, **arguments)

        return run

    def moe_table(self, layer: Experts) -> Table | None:
        look_up = self.find(f"{_VLLM_MOE}.fused_moe:get_moe_configs", "block_n", "block_k")
        table: Table | None = look_up(
            layer.E, layer.N, layer.file.dtype, *block_shape(layer) or (0, 0)
        )
        return table

    def moe_entry(self, layer: Experts, tokens: int) -> Entry:
        choose = self.find(f"{_VLLM_MOE}.fused_moe:try_get_optimal_moe_config", "w2_shape", "M")
        shapes = (each.values.shape for each in layer.weights)
        entry: dict[str, Any] = choose(
            *shapes, layer.topk, layer.file.dtype, tokens, block_shape(layer)
        )
        return {name: value for name, value in entry.items() if name != "SPLIT_K"}

    def fixed_keys(self, layer: Layer) -> Entry:
        # The kernel for grouped integers needs this key. The other's launcher sets it.
        return {"SPLIT_K": 1} if isinstance(layer, Experts) and layer.group_size else {}

    def destination(self, layer: Layer) -> str | Path:
        is_moe = isinstance(layer, Experts)
        return "VLLM_TUNED_CONFIG_FOLDER" if is_moe else self.block_configs(layer)

    def names_triton(self, layer: Layer) -> bool:
        return isinstance(layer, Experts)

    def other_backend(self, layer: Layer) -> str | None:
        variables, is_moe = self.find(".envs:"), isinstance(layer, Experts)
        flag = "--moe-backend triton" if is_moe else "--linear-backend triton"
        if variables.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT is set, so vLLM reads no tuned file"
        if current_target().vendor == "amd":
            is_aiter = variables.VLLM_ROCM_USE_AITER
            return (
                f"VLLM_ROCM_USE_AITER is set, so vLLM runs aiter's kernel without {flag}"
                if is_aiter
                else None
            )
        return f"on NVIDIA, vLLM may run DeepGEMM, FlashInfer, CUTLASS or Marlin without {flag}"


_SGLANG_MOE = ".srt.layers.moe.moe_runner.triton_utils"
_CONFIGS = f"{_SGLANG_MOE}.fused_moe_triton_config"


class Sglang(TritonServer):
    package = "sglang"
    known_version = "1.0"
    block_module = ".kernels.ops.gemm.fp8_kernel"
    block_function = "w8a8_block_fp8_matmul_triton"

    def device_name(self) -> str:
        return str(self.find(".srt.utils:get_device_name")())

    @cached_property
    def _moe_module(self) -> Any:
        """Its functions read the options of a running server, so this gives them the defaults."""
        self.find(".srt.runtime_context:get_context")().override_server_args().install()
        parallel = self.find(".srt.runtime_context:get_parallel")()
        parallel.override_permanently(tp_group=SimpleNamespace(world_size=1))
        self.find(f"{_SGLANG_MOE}.fused_moe:fused_experts_impl", *MOE_PARAMETERS, "filter_expert")
        return self.find(f"{_SGLANG_MOE}.fused_moe:")

    def moe_runner(self, layer: Experts) -> Run:
        fused_experts = self._moe_module.fused_experts_impl
        override = self.find(f"{_SGLANG_MOE}:override_config", "down_config")
        is_divided = layer.mixture.among > layer.E
        arguments = quantisation_arguments(layer) | {"filter_expert": is_divided}
        down_table = self._down_table(layer)
        w1, w2 = (self._padded(each.values, layer) for each in layer.weights)

        def run(inputs: MoeInputs, entry: Entry) -> object:
            down = self.rule.entry_for(len(inputs.x), down_table) if down_table else entry
            down = down | {"BLOCK_SIZE_M": entry["BLOCK_SIZE_M"]}  # As it would, with a warning.
            weights, ids = inputs.routing
            ids = ids.where(ids < layer.E, -1) if is_divided else ids
            with override(entry, down):
                return fused_experts(inputs.x, w1, w2, weights, ids, **arguments)

        return run

    def _padded(self, weights: torch.Tensor, layer: Experts) -> torch.Tensor:
        """As SGLANG_MOE_PADDING has it, which ROCm's images set."""
        is_plain = layer.scheme and layer.scheme.quantises_inputs and not layer.scheme.block
        if not is_plain or self._moe_module._use_aiter or not self._moe_module.padding_size:
            return weights
        return pad(weights.view(torch.int8), (0, self._moe_module.padding_size)).view(weights.dtype)

    def moe_table(self, layer: Experts, **down: bool) -> Table | None:
        _ = self._moe_module
        look_up = self.find(f"{_CONFIGS}:get_moe_configs", "down_moe", "reuse_up_config")
        sizes = layer.E, layer.file.N, layer.file.dtype, *(block_shape(layer) or (0, 0))
        table: Table | None = look_up(*sizes, _is_per_channel(layer), **down)
        return table

    def _down_table(self, layer: Experts) -> Table | None:
        """The second GEMM keeps a file of its own, and takes only BLOCK_SIZE_M from ours."""
        return self.moe_table(layer, down_moe=True, reuse_up_config=False)

    def moe_entry(self, layer: Experts, tokens: int) -> Entry:
        _ = self._moe_module
        choose = self.find(f"{_CONFIGS}:try_get_optimal_moe_config", "per_channel_quant")
        shapes = (each.values.shape for each in layer.weights)
        scales = {"block_shape": block_shape(layer), "per_channel_quant": _is_per_channel(layer)}
        return dict(choose(*shapes, layer.topk, layer.file.dtype, tokens, **scales))

    def path(self, layer: Layer) -> str:
        folder = f"configs/triton_{triton.__version__.replace('.', '_')}/"
        return folder * isinstance(layer, Experts) + layer.file.file

    def companions(self, layer: Layer) -> dict[str, Table]:
        table = self._down_table(layer) if isinstance(layer, Experts) else None
        return {self.path(layer).removesuffix(".json") + "_down.json": table} if table else {}

    def destination(self, layer: Layer) -> str | Path:
        return "SGLANG_MOE_CONFIG_DIR" if isinstance(layer, Experts) else self.block_configs(layer)

    def other_backend(self, layer: Layer) -> str | None:
        is_moe = isinstance(layer, Experts)
        flag = "--moe-runner-backend triton" if is_moe else "--fp8-gemm-backend triton"
        if current_target().vendor != "amd":
            return f"on NVIDIA, SGLang may run DeepGEMM, FlashInfer or CUTLASS without {flag}"
        if os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "true"):
            return f"SGLANG_USE_AITER is set, so SGLang runs aiter's kernel without {flag}"
        return None


def _is_per_channel(layer: Experts) -> bool:
    return "per_channel_quant" in layer.file.file


_LOOKUP = ".ops.triton.utils.gemm_config_utils"


class _Family(NamedTuple):
    function: str
    configs: str


_FAMILIES = {
    "gemm": _Family("gemm_a16w16", "GEMM-A16W16"),
    "block_fp8": _Family("gemm_a8w8_blockscale", "GEMM-A8W8_BLOCKSCALE"),
    "mxfp4": _Family("gemm_afp4wfp4", "GEMM-AFP4WFP4"),
}


class Aiter(Adapter):
    package = "aiter"
    known_version = "of August 2026"
    rule = Bounds()
    spaces: ClassVar = dict.fromkeys(_FAMILIES, "aiter_gemm.yaml")

    def device_name(self) -> str:
        return str(self.find(".ops.triton.utils._triton.arch_info:get_arch")())

    def runner(self, layer: Layer) -> Run:
        name = _FAMILIES[layer.file.op].function
        multiply = self.find(f".ops.triton.gemm.basic.{name}:{name}", "dtype", "config")
        module = self.find(f".ops.triton.gemm.basic.{name}:")
        complete = self.find(f"{_LOOKUP}:compute_splitk_params")

        def run(inputs: GemmInputs, entry: Entry) -> torch.Tensor:
            # It edits a config, and for 16 bits its lookup would have added to one.
            config = complete(dict(entry), layer.K) if layer.file.op == "gemm" else dict(entry)
            with _without_operator(module, f"{name}_"):
                operands = (each for each in inputs if each is not None)
                result: torch.Tensor = multiply(*operands, dtype=layer.dtype, config=config)
            return result

        return run

    def table_today(self, layer: Layer) -> Table:
        keys = self.rule.keys_for((), ())
        is_tuned = any(self._look_up(layer, key)[1] for key in keys)
        return {key: self.entry_today(layer, key) for key in keys} if is_tuned else {}

    def entry_today(self, layer: Layer, tokens: int) -> Entry:
        return self._look_up(layer, tokens)[0]

    def _look_up(self, layer: Layer, tokens: int) -> tuple[Entry, bool]:
        look_up = self.find(f"{_LOOKUP}:get_gemm_config", "config_name", "M", "N", "K")
        entry, is_tuned = look_up(_FAMILIES[layer.file.op].configs, tokens, layer.N, layer.K)
        return entry, is_tuned

    def path(self, layer: Layer) -> str:
        """Beside the family's default file. Families are moving into folders of their own."""
        family, arch = _FAMILIES[layer.file.op].configs, self.device_name()
        folder = f"{arch}/triton/gemm/{family.lower().replace('-', '_')}"
        has_moved = (self._configs() / folder / "DEFAULT.json").exists()
        return (
            f"{f'{folder}/' if has_moved else f'gemm/{arch}-'}{family}-N={layer.N}-K={layer.K}.json"
        )

    def destination(self, layer: Layer) -> Path:
        return self._configs() / self.path(layer)

    def _configs(self) -> Path:
        return Path(self.find(".ops.triton.utils.core:AITER_TRITON_CONFIGS_PATH"))

    def other_backend(self, layer: Layer) -> str | None:
        if layer.file.op == "block_fp8" and current_target().arch != "gfx942":
            return "with this file, vLLM moves from aiter's CK kernel to this one; compare them"
        return "a server may run aiter's CK, assembly or hipBLASLt kernel in place of this one"


def _without_operator(module: object, name: str) -> AbstractContextManager[object]:
    """Call the function behind a torch operator, whose allocations a search could not see."""
    if not hasattr(torch.ops.aiter, name):
        return nullcontext()
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # It has one function for all.
    function = partial(getattr(torch.ops.aiter, name).default.redispatch, on_cpu)
    return mock.patch.object(module, name, function)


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
