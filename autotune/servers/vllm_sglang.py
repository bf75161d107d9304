"""vLLM and SGLang with their default options: the tuned files that they read, and their adapters.

Both tune a fused mixture of experts and a block-scaled fp8 GEMM. SGLang's kernels began as copies
of vLLM's, and its files' names differ in little but a space, so the two share base classes. The
adapters come first, then the servers, and last the reading of a file's name back from a log.
"""

import math
import os
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from autotune.errors import InputError, warn
from autotune.inputs.models import USUAL_GROUP_SIZE, Projection, Scheme
from autotune.servers.server import Adapter, Deployment, Mixture, Server, TunedFile
from autotune.space.size_table import Nearest, SizeTable
from autotune.space.values import Data
from autotune.targets import KNOBS, Target

if TYPE_CHECKING:
    from autotune.ops.moe import MoeInputs, MoeLayer

_VLLM_MOE = ".model_executor.layers.fused_moe"
_SGLANG_MOE = ".srt.layers.moe.moe_runner.triton_utils"
_SGLANG_CONFIGS = f"{_SGLANG_MOE}.fused_moe_triton_config"
_PER_CHANNEL = ",per_channel_quant=True"
_LEAST_BLOCK = 32


class BlockGemmAdapter(Adapter):
    space = "server_block_fp8.yaml"
    module: ClassVar[str]
    function: ClassVar[str]
    _LOOKUP = "get_w8a8_block_fp8_configs"

    def __post_init__(self) -> None:
        find, module = self.server.find, self.module
        self._look_up = find(f"{module}:{self._LOOKUP}", "N", "K", "block_n", "block_k")
        self._module = find(f"{module}:")
        parameters = "A", "B", "As", "Bs", "block_size", "output_dtype"
        self._multiply = find(f"{module}:{self.function}", *parameters)
        self._block = list(self.file.block_shape or ())

    def run(self, inputs: Iterable[object], entry: Data) -> object:
        # The launcher takes no config, so its lookup is made to find this one.
        with mock.patch.object(self._module, self._LOOKUP, lambda *sizes: {1: entry}):
            return self._multiply(*inputs, self._block, self.layer.dtype)

    def table_today(self) -> SizeTable:
        return self._look_up(self.layer.N, self.layer.K, *self._block) or {}

    def entry_today(self, tokens: int) -> Data:
        from autotune.checking.tensors import record_launches

        if table := self.table_today():
            return self.server.rule.entry_for(tokens, table)
        # The default is written inside the launcher, so it is read from a launch.
        with record_launches() as launches:
            self._multiply(*self.layer.inputs(tokens), self._block, self.layer.dtype)
        given = launches[0].kwargs
        return {name: given[name] for name in given if "_SIZE_" in name or name in KNOBS}

    def destination(self) -> Path:
        return Path(str(self._module.__file__)).resolve().parent / "configs" / self.file.file


class VllmBlockGemm(BlockGemmAdapter):
    module = ".model_executor.layers.quantization.utils.fp8_utils"
    function = "w8a8_triton_block_scaled_mm"


class SglangBlockGemm(BlockGemmAdapter):
    module = ".kernels.ops.gemm.fp8_kernel"
    function = "w8a8_block_fp8_matmul_triton"


_MOE_FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
_MOE_PARAMETERS = (*_MOE_FLAGS, "per_channel_quant", "w1_scale", "w2_scale", "block_shape")
"""The parameters of `fused_experts_impl` that describe quantised weights."""


class MoeAdapter(Adapter):
    layer: "MoeLayer"
    space = "server_moe.yaml"

    @property
    def block_shape(self) -> list[int] | None:
        """The block that shares a scale, in the form that the servers pass."""
        if self.layer.group_size:
            return [0, self.layer.group_size]
        return list(self.file.block_shape) if self.file.block_shape else None

    def quantisation_arguments(self) -> dict[str, Any]:
        """Return the layer's values for `_MOE_PARAMETERS`."""
        if (scheme := self.layer.scheme) is None:
            return {}
        dtype = _dtype_of(scheme)
        if f"use_{dtype}" not in _MOE_FLAGS:
            raise InputError(f"{self.file.file}: `fused_experts_impl` cannot run {dtype}")
        w1, w2 = self.layer.weights
        has_row_scales = w1.block == (1, self.layer.K)
        return {
            f"use_{dtype}": True,
            "w1_scale": w1.scales,
            "w2_scale": w2.scales,
            "block_shape": self.block_shape,
            "per_channel_quant": scheme.quantises_inputs and has_row_scales,
        }


class VllmMoe(MoeAdapter):
    accepts_triton_version = True

    def __post_init__(self) -> None:
        import torch

        find, layer = self.server.find, self.layer
        parameters = *_MOE_PARAMETERS, "global_num_experts", "expert_map"
        self._fused_experts = find(f"{_VLLM_MOE}.fused_moe:fused_experts_impl", *parameters)
        find(f"{_VLLM_MOE}:_config")
        self._package, self._arguments = find(f"{_VLLM_MOE}:"), self.quantisation_arguments()
        if layer.among > layer.E:
            experts = torch.arange(layer.among, dtype=torch.int32, device=layer.device)
            self._arguments["global_num_experts"] = layer.among
            self._arguments["expert_map"] = experts.where(experts < layer.E, -1)

    def run(self, inputs: "MoeInputs", entry: Data) -> object:
        weights = inputs.w1.values, inputs.w2.values
        # vLLM's own `override_config` would keep our config after an exception.
        with mock.patch.object(self._package, "_config", entry):
            return self._fused_experts(inputs.x, *weights, *inputs.routing, **self._arguments)

    def table_today(self) -> SizeTable:
        look_up = self.server.find(f"{_VLLM_MOE}.fused_moe:get_moe_configs", "block_n", "block_k")
        block = self.block_shape or (0, 0)
        return look_up(self.layer.E, self.layer.N, self.file.dtype, *block) or {}

    def entry_today(self, tokens: int) -> Data:
        choose = self.server.find(
            f"{_VLLM_MOE}.fused_moe:try_get_optimal_moe_config", "w2_shape", "M"
        )
        shapes = (weights.values.shape for weights in self.layer.weights)
        entry = choose(*shapes, self.layer.topk, self.file.dtype, tokens, self.block_shape)
        return {name: value for name, value in entry.items() if name != "SPLIT_K"}

    def destination(self) -> str:
        return "VLLM_TUNED_CONFIG_FOLDER"

    def fixed_knobs(self) -> Data:
        # The kernel for grouped integers needs this knob. The other kernel's launcher sets it.
        return {"SPLIT_K": 1} if self.layer.group_size else {}


class SglangMoe(MoeAdapter):
    def __post_init__(self) -> None:
        self._module = _load_moe_module(self.server)
        self._override = self.server.find(f"{_SGLANG_MOE}:override_config", "down_config")
        self._is_divided = self.layer.among > self.layer.E
        self._is_per_channel = _PER_CHANNEL in self.file.file
        self._arguments = self.quantisation_arguments() | {"filter_expert": self._is_divided}
        # The second GEMM may have a file of its own, and then takes only BLOCK_SIZE_M from ours.
        self._down_table = self._table(down_moe=True, reuse_up_config=False)
        self._weights = [self._padded(weights.values) for weights in self.layer.weights]

    def _padded(self, weights: Any) -> Any:
        """Pad 8-bit weights as SGLang does under SGLANG_MOE_PADDING, which ROCm's images set."""
        import torch

        scheme, module = self.layer.scheme, self._module
        is_plain = scheme and scheme.quantises_inputs and not scheme.block
        if not is_plain or module._use_aiter or not module.padding_size:
            return weights
        padded = torch.nn.functional.pad(weights.view(torch.int8), (0, module.padding_size))
        return padded.view(weights.dtype)

    def run(self, inputs: "MoeInputs", entry: Data) -> object:
        x, (topk_weights, ids), table = inputs.x, inputs.routing, self._down_table
        down = self.server.rule.entry_for(len(x), table) if table else entry
        if self._is_divided:
            ids = ids.where(ids < self.layer.E, -1)
        # SGLang would make the two tiles equally high by itself, but with a warning.
        with self._override(entry, down | {"BLOCK_SIZE_M": entry["BLOCK_SIZE_M"]}):
            fused_experts = self._module.fused_experts_impl
            return fused_experts(x, *self._weights, topk_weights, ids, **self._arguments)

    def table_today(self) -> SizeTable:
        return self._table()

    def _table(self, **which: bool) -> SizeTable:
        look_up = self.server.find(
            f"{_SGLANG_CONFIGS}:get_moe_configs", "down_moe", "reuse_up_config"
        )
        sizes = self.layer.E, self.file.N, self.file.dtype, *(self.block_shape or (0, 0))
        return look_up(*sizes, self._is_per_channel, **which) or {}

    def entry_today(self, tokens: int) -> Data:
        choose = self.server.find(
            f"{_SGLANG_CONFIGS}:try_get_optimal_moe_config", "per_channel_quant"
        )
        shapes = (weights.values.shape for weights in self.layer.weights)
        scales = {"block_shape": self.block_shape, "per_channel_quant": self._is_per_channel}
        return dict(choose(*shapes, self.layer.topk, self.file.dtype, tokens, **scales))

    def destination(self) -> str:
        return "SGLANG_MOE_CONFIG_DIR"

    def path(self) -> str:
        import triton

        return f"configs/triton_{triton.__version__.replace('.', '_')}/{self.file.file}"

    def companions(self) -> dict[str, SizeTable]:
        path = self.path().removesuffix(".json") + "_down.json"
        return {path: self._down_table} if self._down_table else {}


@cache
def _load_moe_module(server: Server) -> Any:
    """SGLang's MoE reads the options of a running server, so this first installs the defaults."""
    server.find(".srt.runtime_context:get_context")().override_server_args().install()
    parallel = server.find(".srt.runtime_context:get_parallel")()
    parallel.override_permanently(tp_group=SimpleNamespace(world_size=1))
    server.find(f"{_SGLANG_MOE}.fused_moe:fused_experts_impl", *_MOE_PARAMETERS, "filter_expert")
    return server.find(f"{_SGLANG_MOE}.fused_moe:")


class VllmFamily(Server):
    rule = Nearest()
    block_separator: ClassVar[str]
    """The text between a block's two sizes in a file's name."""
    moe_dtypes: ClassVar[Container[str | None]]
    """The experts that the server has tuned files for. None means 16 bits."""

    def tuned_experts(self, deployment: Deployment) -> Iterator[tuple[Scheme | None, str | None]]:
        """Yield each scheme of a model's experts with its dtype, or warn that it has no file."""
        config, layers = deployment.model.config, deployment.model.sparse_layers
        unquantised = "float32" if config.get("dtype") == "float32" else None
        for scheme in deployment.quantisation.schemes("experts", layers) if layers else ():
            if (dtype := _dtype_of(scheme) if scheme else unquantised) in self.moe_dtypes:
                yield scheme, dtype
            else:
                experts = f"its {scheme.weights if scheme else 'unquantised'} experts are left out"
                warn(f"{config.path}: {experts}: {self.package} has no tuned file for them")

    def block_gemm_files(
        self, deployment: Deployment, device: str, projections: Iterable[Projection]
    ) -> Iterator[TunedFile]:
        """Only block-scaled fp8 projections have files. Others run in a vendor's library."""
        for (name, N, K, _), scheme in deployment.with_schemes(projections):
            if scheme and scheme.weights == "fp8" and scheme.quantises_inputs and scheme.block:
                dtype, block = "fp8_w8a8", scheme.block
                file = f"N={N},K={K},{self.labels(device, dtype, block)}.json"
                yield TunedFile("block_fp8", file, N, K, None, None, dtype, block, (name,))

    def labels(self, device: str, dtype: str | None, block: tuple[int, int] | None) -> str:
        """Return the part of a file's name that follows the sizes."""
        parts = [f"device_name={device}", dtype and f"dtype={dtype}"]
        parts.append(block and f"block_shape=[{block[0]}{self.block_separator}{block[1]}]")
        return ",".join(filter(None, parts))


def _dtype_of(scheme: Scheme) -> str:
    """Name a scheme as the servers do, such as `fp8_w8a8` or `int4_w4a16`."""
    return f"{scheme.weights}_w{scheme.weights[-1:]}a{8 if scheme.quantises_inputs else 16}"


class Vllm(VllmFamily):
    package, known_version = "vllm", "0.36"
    device_function = ".utils.platform_utils:get_device_name_as_file_name"
    adapters: ClassVar = {"moe": VllmMoe, "block_fp8": VllmBlockGemm}
    block_separator = ","
    moe_dtypes = None, "float32", "fp8_w8a8", "fp8_w8a16", "int8_w8a8", "int8_w8a16", "int4_w4a16"

    def files(self, deployment: Deployment, device: str) -> Iterator[TunedFile]:
        model, device = deployment.model, re.sub(r"[\s/]+", "_", device)
        moe_device = "NVIDIA_H200" if "H200" in device.split("_") else device
        for scheme, dtype in self.tuned_experts(deployment):
            experts = model.experts()
            if deployment.is_expert_parallel:
                # If the experts do not divide evenly, the first GPUs hold one more.
                counts = {-(-experts.number // model.tp), experts.number // model.tp} - {0}
                N = experts.width
            else:
                counts, N = {experts.number}, model.shard(experts.width, "columns of an expert")
            K, topk, block = model.hidden, experts.topk, _fitted_block(scheme, N, model.hidden)
            mixture = Mixture(N, scheme and replace(scheme, block=block), experts.number)
            named = None if dtype == "int8_w8a8" else dtype  # It shares the file of 16 bits.
            for E in sorted(counts):
                file = f"E={E},N={N},{self.labels(moe_device, named, block)}.json"
                yield TunedFile("moe", file, N, K, E, topk, named, block, ("experts",), mixture)
        yield from self.block_gemm_files(deployment, device, model.projections())

    def other_backend(self, op: str, target: Target) -> str | None:
        variables = self.find(".envs:")
        flag = "--moe-backend triton" if op == "moe" else "--linear-backend triton"
        if variables.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT is set, so vLLM reads no tuned file"
        if target.vendor != "amd":
            return f"on NVIDIA, vLLM may run DeepGEMM, FlashInfer, CUTLASS or Marlin without {flag}"
        if variables.VLLM_ROCM_USE_AITER:
            return f"VLLM_ROCM_USE_AITER is set, so vLLM runs aiter's kernel without {flag}"
        return None


def _fitted_block(scheme: Scheme | None, N: int, K: int) -> tuple[int, int] | None:
    """vLLM makes blocks smaller where they do not divide a GPU's share of an expert."""
    block = scheme.block if scheme else None
    if block is None or not any(N % size for size in block):
        return block
    size = math.gcd(*block, N, K)
    return (size, size) if size >= _LEAST_BLOCK else block


class Sglang(VllmFamily):
    package, known_version = "sglang", "1.0"
    device_function = ".srt.utils:get_device_name"
    adapters: ClassVar = {"moe": SglangMoe, "block_fp8": SglangBlockGemm}
    block_separator = ", "
    moe_dtypes = None, "float32", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"

    def files(self, deployment: Deployment, device: str) -> Iterator[TunedFile]:
        model, device = deployment.model, device.replace(" ", "_")
        fused = 1 if _fuses_shared_expert(deployment, is_nvidia="NVIDIA" in device) else 0
        for scheme, dtype in self.tuned_experts(deployment):
            experts = model.experts()
            if deployment.is_expert_parallel:
                E, N = model.shard(experts.number, "experts"), experts.width
            else:
                E, N = experts.number, model.shard(experts.width, "columns of an expert")
            mixture = Mixture(N, scheme, experts.number + fused, fused)
            if dtype == "int4_w4a16":
                N //= 2  # The file's name counts bytes.
            is_per_channel = scheme and scheme.is_per_channel and scheme.quantises_inputs
            suffix = _PER_CHANNEL if is_per_channel else ""
            block = scheme.block if scheme else None
            E, K, topk = E + fused, model.hidden, experts.topk + fused
            file = f"E={E},N={N},{self.labels(device, dtype, block)}{suffix}.json"
            yield TunedFile("moe", file, N, K, E, topk, dtype, block, ("experts",), mixture)
        dense = model.projections()
        if fused:
            dense = [projection for projection in dense if not projection.name.startswith("shared")]
        yield from self.block_gemm_files(deployment, device, dense)

    def other_backend(self, op: str, target: Target) -> str | None:
        flag = "--moe-runner-backend triton" if op == "moe" else "--fp8-gemm-backend triton"
        if target.vendor != "amd":
            return f"on NVIDIA, SGLang may run DeepGEMM, FlashInfer or CUTLASS without {flag}"
        if os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "true"):
            return f"SGLANG_USE_AITER is set, so SGLang runs aiter's kernel without {flag}"
        return None


def _fuses_shared_expert(deployment: Deployment, is_nvidia: bool) -> bool:
    """Whether SGLang runs the shared expert as one more routed expert."""
    model, quantisation = deployment.model, deployment.quantisation
    if not (layers := model.sparse_layers):
        return False
    experts, schemes = model.experts(), quantisation.schemes("experts", layers)
    is_alike = quantisation.schemes("shared_down_proj", layers) == schemes
    if experts.shared_width != experts.width or not is_alike:
        return False
    has_all_experts = not deployment.is_expert_parallel
    match model.config.family:
        case "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa":
            is_int4 = any(scheme and scheme.weights == "int4" for scheme in schemes)
            return experts.number == 256 and not is_int4 and (has_all_experts or not is_nvidia)
        case "glm4_moe":
            return has_all_experts or not is_nvidia
        case "glm4_moe_lite":
            return has_all_experts and is_nvidia
        case family:
            return family == "qwen3_next" and is_nvidia


FILE_NAME = re.compile(
    r"(?<![^/\s])(?:E=(?P<E>\d{1,9}),)?N=(?P<N>\d{1,9})(?:,K=(?P<K>\d{1,9}))?"
    r",device_name=(?P<device>[^,/]*?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<n>\d{1,9}), ?(?P<k>\d{1,9})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json"
)


def files_named_in(line: str) -> Iterator[TunedFile]:
    """Read the file names in a line of text. SGLang's optional `_down` files are passed over."""
    for match in FILE_NAME.finditer(line):
        E, K, block_n, block_k = (int(match[name]) if match[name] else None for name in "EKnk")
        N, dtype = int(match["N"]), match["dtype"]
        block = (block_n, block_k) if block_n and block_k else None
        if match["down"]:
            continue
        if E:
            scheme = _scheme_named(dtype, block, bool(match["per_channel"]))
            counts_bytes = dtype == "int4_w4a16" and server_that_logged(line) == "sglang"
            mixture = Mixture(2 * N if counts_bytes else N, scheme, E)
            activations = "float32" if dtype == "float32" else "bfloat16"
            yield TunedFile("moe", match[0], N, K, E, None, dtype, block, (), mixture, activations)
        elif K:
            yield TunedFile("block_fp8", match[0], N, K, None, None, dtype, block)


def server_that_logged(line: str) -> str:
    """Tell from its wording which server wrote a line about a missing file."""
    return "sglang" if re.search(r"MoE\skernel|block_shape=\[\d+, ", line) else "vllm"


def _scheme_named(
    dtype: str | None, block: tuple[int, int] | None, is_per_channel: bool
) -> Scheme | None:
    if dtype is None or dtype == "float32":
        return None
    weights = dtype.partition("_")[0]
    group_size = USUAL_GROUP_SIZE if weights == "int4" else None
    return Scheme(weights, dtype.endswith("a8"), block, is_per_channel, group_size)
