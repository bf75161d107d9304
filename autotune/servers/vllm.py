"""vLLM: the tuned files that it looks for, and the adapters that run its kernels.

vLLM tunes a fused mixture of experts and a block-scaled fp8 GEMM. SGLang's kernels began as copies
of these, and its files' names differ in little but a space. `VllmFamily`, `BlockGemmAdapter` and
`MoeAdapter` therefore hold what `sglang.py` shares. The last part reads such names back from a log.
"""

import math
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from autotune.errors import InputError, warn
from autotune.inputs.models import USUAL_GROUP_SIZE, Projection, Scheme
from autotune.servers.server import Adapter, Deployment, Mixture, Server, TunedFile
from autotune.space.size_table import Nearest, SizeTable
from autotune.space.values import Data
from autotune.targets import KNOBS, Target

if TYPE_CHECKING:
    from autotune.ops.gemms import LinearInputs
    from autotune.ops.moe import MoeInputs, MoeLayer

_MOE = ".model_executor.layers.fused_moe"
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

    def run(self, inputs: "LinearInputs", entry: Data) -> object:
        # The launcher takes no config, so its lookup is made to find this one.
        with mock.patch.object(self._module, self._LOOKUP, lambda *sizes: {1: entry}):
            return self._multiply(*inputs, self._block, self.layer.dtype)

    def table_today(self) -> SizeTable:
        return self._look_up(self.layer.N, self.layer.K, *self._block) or {}

    def entry_today(self, tokens: int) -> Data:
        from autotune.checking.observer import record_launches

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


_MOE_FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
MOE_PARAMETERS = (*_MOE_FLAGS, "per_channel_quant", "w1_scale", "w2_scale", "block_shape")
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
        """Return the layer's values for `MOE_PARAMETERS`."""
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
    names_triton = True

    def __post_init__(self) -> None:
        import torch

        find, layer = self.server.find, self.layer
        parameters = *MOE_PARAMETERS, "global_num_experts", "expert_map"
        self._fused_experts = find(f"{_MOE}.fused_moe:fused_experts_impl", *parameters)
        find(f"{_MOE}:_config")
        self._package, self._arguments = find(f"{_MOE}:"), self.quantisation_arguments()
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
        look_up = self.server.find(f"{_MOE}.fused_moe:get_moe_configs", "block_n", "block_k")
        return (
            look_up(self.layer.E, self.layer.N, self.file.dtype, *self.block_shape or (0, 0)) or {}
        )

    def entry_today(self, tokens: int) -> Data:
        choose = self.server.find(f"{_MOE}.fused_moe:try_get_optimal_moe_config", "w2_shape", "M")
        shapes = (weights.values.shape for weights in self.layer.weights)
        entry = choose(*shapes, self.layer.topk, self.file.dtype, tokens, self.block_shape)
        return {name: value for name, value in entry.items() if name != "SPLIT_K"}

    def destination(self) -> str:
        return "VLLM_TUNED_CONFIG_FOLDER"

    def fixed_knobs(self) -> Data:
        # The kernel for grouped integers needs this knob. The other kernel's launcher sets it.
        return {"SPLIT_K": 1} if self.layer.group_size else {}


class VllmFamily(Server):
    rule = Nearest()
    title: ClassVar[str]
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
                experts = (
                    f"{config.path}: its {scheme.weights if scheme else 'unquantised'} experts"
                )
                warn(f"{experts} are left out: {self.title} has no tuned file for them")

    def moe_file(
        self,
        device: str,
        dtype: str | None,
        mixture: Mixture,
        E: int,
        N: int,
        K: int,
        topk: int,
        suffix: str = "",
    ) -> TunedFile:
        block = mixture.scheme.block if mixture.scheme else None
        name = f"E={E},N={N},{self._ending(device, dtype, block)}{suffix}.json"
        return TunedFile("moe", name, N, K, E, topk, dtype, block, ("experts",), mixture)

    def block_gemm_files(
        self, deployment: Deployment, device: str, projections: Iterable[Projection]
    ) -> Iterator[TunedFile]:
        """Only block-scaled fp8 projections have files. Others run in a vendor's library."""
        for (name, N, K, _), scheme in deployment.with_schemes(projections):
            if scheme and scheme.weights == "fp8" and scheme.quantises_inputs and scheme.block:
                dtype, block = "fp8_w8a8", scheme.block
                file = f"N={N},K={K},{self._ending(device, dtype, block)}.json"
                yield TunedFile("block_fp8", file, N, K, None, None, dtype, block, (name,))

    def _ending(self, device: str, dtype: str | None, block: tuple[int, int] | None) -> str:
        parts = [f"device_name={device}", dtype and f"dtype={dtype}"]
        parts.append(block and f"block_shape=[{block[0]}{self.block_separator}{block[1]}]")
        return ",".join(filter(None, parts))


def _dtype_of(scheme: Scheme) -> str:
    """Name a scheme as the servers do, such as `fp8_w8a8` or `int4_w4a16`."""
    return f"{scheme.weights}_w{scheme.weights[-1:]}a{8 if scheme.quantises_inputs else 16}"


class Vllm(VllmFamily):
    package, title, known_version = "vllm", "vLLM", "0.36"
    adapters: ClassVar = {"moe": VllmMoe, "block_fp8": VllmBlockGemm}
    block_separator = ","
    moe_dtypes = None, "float32", "fp8_w8a8", "fp8_w8a16", "int8_w8a8", "int8_w8a16", "int4_w4a16"

    def files(self, deployment: Deployment, device: str) -> Iterator[TunedFile]:
        model, device = deployment.model, re.sub(r"[\s/]+", "_", device)
        moe_device = "NVIDIA_H200" if "H200" in device.split("_") else device
        for scheme, dtype in self.tuned_experts(deployment):
            experts = model.experts()
            if (
                deployment.is_expert_parallel
            ):  # If they do not divide, the first GPUs hold one more.
                counts = {-(-experts.number // model.tp), experts.number // model.tp} - {0}
                N = experts.width
            else:
                counts, N = {experts.number}, model.shard(experts.width, "columns of an expert")
            fitted = scheme and replace(scheme, block=_fitted_block(scheme, N, model.hidden))
            mixture = Mixture(N, fitted, experts.number)
            named = None if dtype == "int8_w8a8" else dtype  # It shares the file of 16 bits.
            for E in sorted(counts):
                yield self.moe_file(moe_device, named, mixture, E, N, model.hidden, experts.topk)
        yield from self.block_gemm_files(deployment, device, model.projections())

    def device_name(self) -> str:
        return str(self.find(".utils.platform_utils:get_device_name_as_file_name")())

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


def _fitted_block(scheme: Scheme, N: int, K: int) -> tuple[int, int] | None:
    """vLLM makes blocks smaller where they do not divide a GPU's share of an expert."""
    if scheme.block is None or not any(N % size for size in scheme.block):
        return scheme.block
    size = math.gcd(*scheme.block, N, K)
    return (size, size) if size >= _LEAST_BLOCK else scheme.block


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
