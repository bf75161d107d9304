"""vLLM: the tuned files that it looks for, and the adapters that run its kernels."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar
from unittest import mock

from autotune.inputs.models import Scheme
from autotune.servers.server import Deployment, Mixture, TunedFile
from autotune.servers.vllm_family import MOE_PARAMETERS, BlockGemmAdapter, MoeAdapter, VllmFamily
from autotune.space.size_table import SizeTable
from autotune.space.values import Data
from autotune.targets import Target

if TYPE_CHECKING:
    from autotune.ops.moe import MoeInputs

_MOE = ".model_executor.layers.fused_moe"
_LEAST_BLOCK = 32


class VllmBlockGemm(BlockGemmAdapter):
    module = ".model_executor.layers.quantization.utils.fp8_utils"
    function = "w8a8_triton_block_scaled_mm"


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
