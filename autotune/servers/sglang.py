"""SGLang with its default options: the tuned files that it looks for, and its adapters."""

import os
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.servers.server import Deployment, Mixture, Server, TunedFile
from autotune.servers.vllm import MOE_PARAMETERS, BlockGemmAdapter, MoeAdapter, VllmFamily
from autotune.space.size_table import SizeTable
from autotune.space.values import Data
from autotune.targets import Target

if TYPE_CHECKING:
    from torch import Tensor

    from autotune.ops.moe import MoeInputs

_MOE = ".srt.layers.moe.moe_runner.triton_utils"
_CONFIGS = f"{_MOE}.fused_moe_triton_config"
_PER_CHANNEL = ",per_channel_quant=True"


class SglangBlockGemm(BlockGemmAdapter):
    module = ".kernels.ops.gemm.fp8_kernel"
    function = "w8a8_block_fp8_matmul_triton"


class SglangMoe(MoeAdapter):
    def __post_init__(self) -> None:
        self._module = _load_moe_module(self.server)
        self._override = self.server.find(f"{_MOE}:override_config", "down_config")
        self._is_divided = self.layer.among > self.layer.E
        self._is_per_channel = _PER_CHANNEL in self.file.file
        self._arguments = self.quantisation_arguments() | {"filter_expert": self._is_divided}
        # The second GEMM may have a file of its own, and then takes only BLOCK_SIZE_M from ours.
        self._down_table = self._table(down_moe=True, reuse_up_config=False)
        self._weights = [self._padded(weights.values) for weights in self.layer.weights]

    def _padded(self, weights: "Tensor") -> "Tensor":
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
        look_up = self.server.find(f"{_CONFIGS}:get_moe_configs", "down_moe", "reuse_up_config")
        sizes = self.layer.E, self.file.N, self.file.dtype, *(self.block_shape or (0, 0))
        return look_up(*sizes, self._is_per_channel, **which) or {}

    def entry_today(self, tokens: int) -> Data:
        choose = self.server.find(f"{_CONFIGS}:try_get_optimal_moe_config", "per_channel_quant")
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
    server.find(f"{_MOE}.fused_moe:fused_experts_impl", *MOE_PARAMETERS, "filter_expert")
    return server.find(f"{_MOE}.fused_moe:")


class Sglang(VllmFamily):
    package, title, known_version = "sglang", "SGLang", "1.0"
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
            topk, suffix = experts.topk + fused, _PER_CHANNEL if is_per_channel else ""
            yield self.moe_file(device, dtype, mixture, E + fused, N, model.hidden, topk, suffix)
        dense = (
            projection
            for projection in model.projections()
            if not (fused and projection.name.startswith("shared"))
        )
        yield from self.block_gemm_files(deployment, device, dense)

    def device_name(self) -> str:
        return str(self.find(".srt.utils:get_device_name")())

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
