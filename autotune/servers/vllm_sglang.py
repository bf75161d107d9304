"""vLLM and SGLang with their default options: the tuned files that they read, and their adapters.

Both tune a fused mixture of experts and a block-scaled fp8 GEMM. SGLang's kernels began as copies
of vLLM's, and its files' names differ in little but a space, so the two share base classes. The
adapters come first, then the servers, and last the reading of a file's name back from a log.
"""

import math
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from msgspec import structs

from autotune.errors import InputError, warn
from autotune.inputs.misses import FILE_NAME
from autotune.inputs.models import Mixture, Model, Projection
from autotune.inputs.quantisation import USUAL_GROUP_SIZE, Scheme
from autotune.servers.server import Adapter, Caveat, Server, TunedFile
from autotune.space.size_table import Nearest, SizeTable
from autotune.space.values import Data
from autotune.targets import KNOBS

if TYPE_CHECKING:
    from autotune.ops.moe import MoeInputs, MoeLayer

_VLLM_MOE = ".model_executor.layers.fused_moe"
_SGLANG_MOE = ".srt.layers.moe.moe_runner.triton_utils"
_PER_CHANNEL = ",per_channel_quant=True"
_LEAST_BLOCK = 32
MOE_DTYPES = None, "float32", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"
"""The experts that can be tuned. None means 16 bits."""


class BlockGemmAdapter(Adapter):
    space = "server_block_fp8.yaml"
    module: ClassVar[str]
    function: ClassVar[str]

    def __post_init__(self) -> None:
        self._module = self.server.find(f"{self.module}:")
        self._multiply = self.server.find(f"{self.module}:{self.function}")
        self._block = list(self.file.block_shape or ())

    def run(self, inputs: Iterable[object], entry: Data) -> object:
        # The launcher takes no config, so its lookup is made to find this one.
        with mock.patch.multiple(self._module, get_w8a8_block_fp8_configs=lambda *_: {1: entry}):
            return self._multiply(*inputs, self._block, self.layer.dtype)

    def table_today(self) -> SizeTable:
        look_up = self._module.get_w8a8_block_fp8_configs
        return look_up(self.layer.N, self.layer.K, *self._block) or {}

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

    def __post_init__(self) -> None:
        super().__post_init__()
        pad, (values, scales) = self._module._maybe_pad_fp8_weight, self.layer.weights
        self.layer.weights = pad(values), scales


class SglangBlockGemm(BlockGemmAdapter):
    module = ".kernels.ops.gemm.fp8_kernel"
    function = "w8a8_block_fp8_matmul_triton"


class MoeAdapter(Adapter):
    layer: "MoeLayer"
    space = "server_moe.yaml"

    @property
    def block_shape(self) -> list[int] | None:
        """The block that shares a scale, in the form that the servers pass."""
        if self.layer.group_size:
            return [0, self.layer.group_size]
        return list(self.file.block_shape) if self.file.block_shape else None

    @property
    def scales(self) -> dict[str, Any]:
        """The scales and zero points, by the names that both servers give them."""
        w1, w2 = self.layer.weights
        scales = {"w1_scale": w1.scales, "w2_scale": w2.scales, "block_shape": self.block_shape}
        return scales | {"w1_zp": w1.zeros, "w2_zp": w2.zeros}

    @property
    def has_row_scales(self) -> bool:
        return self.layer.weights[0].block == (1, self.layer.K)


class VllmMoe(MoeAdapter):
    """Runs the classes that vLLM's layer holds when it has chosen Triton."""

    accepts_triton_version = True

    def __post_init__(self) -> None:
        import torch

        def find(name: str) -> Any:
            return self.server.find(_VLLM_MOE + name)

        layer, config, activations = self.layer, find(".config:"), find(".activation:MoEActivation")
        self._activation = activations("silu" if layer.is_gated else "relu2_no_mul")
        sizes = config.FusedMoEConfig(
            *(layer.among, layer.topk, layer.K, layer.N, layer.E, layer.among, self._activation),
            device=layer.device,
            routing_method=config.RoutingMethodType.Default,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=layer.dtype,
        )
        if layer.scheme is None:
            pad = find(".unquantized_fused_moe_method:UnquantizedFusedMoEMethod._maybe_pad_weight")
            method = SimpleNamespace(moe=sizes, moe_kernel=None)
            w1, w2 = (each._replace(values=pad(method, each.values)) for each in layer.weights)
            layer.weights, quantisation = (w1, w2), config.FUSED_MOE_UNQUANTIZED_CONFIG
        elif layer.scheme.quantises_inputs:
            by_row, make = self.has_row_scales, config.FusedMoEQuantConfig.make
            quantisation = make(layer.weights[0].values.dtype, by_row, by_row, **self.scales)
        else:
            quantisation = find(f".config:{self.file.dtype}_moe_quant_config")(**self.scales)
        experts = find(f".experts.triton_moe:Triton{'WNA16' if layer.group_size else ''}Experts")
        prepare = find(".prepare_finalize:MoEPrepareAndFinalizeNoDPEPModular")()
        self._modular, self._lookups = find(".modular_kernel:"), find(".fused_moe:")
        self._kernel = self._modular.FusedMoEKernel(prepare, experts(sizes, quantisation))
        ids = torch.arange(layer.among, dtype=torch.int32, device=layer.device)
        self._expert_map = ids.where(ids < layer.E, -1) if layer.among > layer.E else None

    def run(self, inputs: "MoeInputs", entry: Data) -> object:
        def allocate(*wanted: Any) -> list[Any]:
            return [inputs.x.new_empty(shape, dtype=dtype) for shape, dtype in wanted]

        # Under vLLM's own override, the second GEMM would not take its shipped `_down` file.
        finding_ours = mock.patch.object(self._lookups, "get_moe_configs", lambda *_: {1: entry})
        memory = SimpleNamespace(get_simultaneous=allocate)
        in_own_memory = mock.patch.multiple(self._modular, current_workspace_manager=lambda: memory)
        tensors, among = (inputs.x, inputs.w1.values, inputs.w2.values), self.layer.among
        with finding_ours, in_own_memory:
            routing = *inputs.routing, self._activation, among, self._expert_map
            return self._kernel.apply(*tensors, *routing, apply_router_weight_on_input=False)

    def table_today(self) -> SizeTable:
        sizes = self.layer.E, self.layer.N, self.file.dtype, *(self.block_shape or (0, 0))
        return self._lookups.get_moe_configs(*sizes) or {}

    def entry_today(self, tokens: int) -> Data:
        choose = self._lookups.try_get_optimal_moe_config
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
        self._override = self.server.find(f"{_SGLANG_MOE}:override_config")
        self._lookups = self.server.find(f"{_SGLANG_MOE}.fused_moe_triton_config:")
        self._is_divided = self.layer.among > self.layer.E
        self._is_per_channel = _PER_CHANNEL in self.file.file
        self._arguments = self.scales | {"filter_expert": self._is_divided}
        if scheme := self.layer.scheme:
            self._arguments[f"use_{_dtype_of(scheme)}"] = True
            self._arguments["per_channel_quant"] = scheme.quantises_inputs and self.has_row_scales
            if scheme.block and scheme.block != (down := self.layer.weights[1].block):
                self._arguments["w2_block_shape"] = list(down)
        if not self.layer.is_gated:
            self._arguments |= {"is_gated": False, "activation": "relu2"}
        # The second GEMM may have a file of its own, and then takes only BLOCK_SIZE_M from ours.
        self._down_table = self.table_today(down_moe=True, reuse_up_config=False)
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

    def table_today(self, **which: bool) -> SizeTable:
        sizes = self.layer.E, self.file.N, self.file.dtype, *(self.block_shape or (0, 0))
        return self._lookups.get_moe_configs(*sizes, self._is_per_channel, **which) or {}

    def entry_today(self, tokens: int) -> Data:
        choose = self._lookups.try_get_optimal_moe_config
        shapes = (weights.values.shape for weights in self.layer.weights)
        scales = {"block_shape": self.block_shape, "per_channel_quant": self._is_per_channel}
        return dict(choose(*shapes, self.layer.topk, self.file.dtype, tokens, **scales))

    def destination(self) -> str:
        return "SGLANG_MOE_CONFIG_DIR"

    def path(self) -> str:
        import triton

        # SGLang crashes on a folder whose name has more than numbers, as in 3.6.0+rocm7.
        numbers = re.findall(r"\d+", triton.__version__)[:3]
        return f"configs/triton_{'_'.join(numbers)}/{self.file.file}"

    def companions(self) -> dict[str, SizeTable]:
        path = self.path().removesuffix(".json") + "_down.json"
        return {path: self._down_table} if self._down_table else {}


@cache
def _load_moe_module(server: Server) -> Any:
    """SGLang's MoE reads the options of a running server, so this first installs the defaults."""
    server.find(".srt.runtime_context:get_context")().override_server_args().install()
    parallel = server.find(".srt.runtime_context:get_parallel")()
    parallel.override_permanently(tp_group=SimpleNamespace(world_size=1))
    return server.find(f"{_SGLANG_MOE}.fused_moe:")


class VllmFamily(Server):
    rule = Nearest()
    block_separator: ClassVar[str]
    """The text between a block's two sizes in a file's name."""

    @abstractmethod
    def expert_files(self, model: Model, share: Mixture, K: int, gpu: str) -> Iterator[TunedFile]:
        """The `share` has one GPU's width, and still all of the experts."""

    def projections(self, model: Model, device: str) -> Iterable[Projection]:
        return model.projections

    def files(self, model: Model, device: str) -> Iterator[TunedFile]:
        device = re.sub(r"[\s/]+", "_", device)
        for share, K in model.experts.items():
            if (scheme := share.scheme) and _dtype_of(scheme) not in MOE_DTYPES:
                path = model.config.path
                warn(f"{path}: its {scheme.weights} experts are left out, as we cannot tune them")
                continue
            N = share.width
            N = N if model.is_expert_parallel else model.shard(N, "columns of an expert")
            yield from self.expert_files(model, structs.replace(share, width=N), K, device)
        # Only block-scaled fp8 projections have files. Others run in a vendor's library.
        for name, N, K, scheme, _ in self.projections(model, device):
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


def _finer(size: int, width: int) -> int:
    """Servers make a block finer where it does not divide a GPU's share of an expert."""
    if (common := math.gcd(size, width)) < min(size, _LEAST_BLOCK):
        raise InputError(f"no server splits fp8 blocks for experts of {width} columns; add --ep")
    return common


def _is_on(variable: str, default: str = "") -> bool:
    return os.environ.get(variable, default).lower() in ("1", "true", "yes", "y", "on")


def _is_nvidia(gpu: str) -> bool:
    return "NVIDIA" in gpu or gpu.startswith("sm_")


def _is_amd(gpu: str) -> bool:
    return re.search(r"AMD|gfx|MI\d", gpu) is not None


def _aiter_runs(file: TunedFile) -> bool:
    """It may leave to Triton the experts that are ungated, of integers or in finer blocks."""
    if file.mixture is None:
        return True
    is_float = file.mixture.scheme is None or file.mixture.scheme.weights == "fp8"
    return file.mixture.is_gated and is_float and file.block_shape in (None, (128, 128))


class Vllm(VllmFamily):
    package, known_version = "vllm", "0.36"
    device_function = ".utils.platform_utils:get_device_name_as_file_name"
    adapters: ClassVar = {"moe": VllmMoe, "block_fp8": VllmBlockGemm}
    block_separator = ","

    def expert_files(self, model: Model, share: Mixture, K: int, gpu: str) -> Iterator[TunedFile]:
        N, scheme, gpus = share.width, share.scheme, model.tp if model.is_expert_parallel else 1
        if (block := scheme.block if scheme else None) and any(N % size for size in block):
            block = (_finer(math.gcd(*block, K), N),) * 2
        share = structs.replace(share, scheme=scheme and replace(scheme, block=block))
        dtype = _dtype_of(scheme) if scheme else None
        dtype = None if dtype == "int8_w8a8" else dtype  # It shares the file of 16 bits.
        labels = self.labels("NVIDIA_H200" if "H200" in gpu.split("_") else gpu, dtype, block)
        # If the experts do not divide evenly, the first GPUs hold one more.
        for E in sorted({-(-share.among // gpus), share.among // gpus} - {0}):
            file = f"E={E},N={N},{labels}.json"
            yield TunedFile("moe", file, N, K, E, model.topk, dtype, block, ("experts",), share)

    def caveat(self, file: TunedFile, gpu: str) -> Caveat | None:
        part = "moe" if file.op == "moe" else "linear"
        switch, scheme = f"VLLM_ROCM_USE_AITER_{part.upper()}", file.mixture and file.mixture.scheme
        if _is_on("VLLM_BATCH_INVARIANT"):
            return "no", "VLLM_BATCH_INVARIANT is set, so vLLM reads no tuned file"
        if _is_on("VLLM_ROCM_USE_AITER") and _is_on(switch, "1") and not _is_nvidia(gpu):
            cause = f"VLLM_ROCM_USE_AITER is set, so vLLM prefers aiter's kernel unless {switch}=0"
            return "no" if _aiter_runs(file) else "maybe", cause
        if _is_amd(gpu):
            is_torch = gpu == "gfx1250" and part == "linear"
            return ("no", "on gfx1250, vLLM runs block-fp8 GEMMs in torch") if is_torch else None
        if scheme and scheme.has_zero_points:
            return "maybe", "on NVIDIA, vLLM runs AWQ experts in Marlin wherever that can"
        others = "DeepGEMM, FlashInfer, CUTLASS or Marlin"
        return "maybe", f"on NVIDIA, vLLM may run {others} without --{part}-backend triton"


class Sglang(VllmFamily):
    package, known_version = "sglang", "1.0"
    device_function = ".srt.utils:get_device_name"
    adapters: ClassVar = {"moe": SglangMoe, "block_fp8": SglangBlockGemm}
    block_separator = ", "

    def expert_files(self, model: Model, share: Mixture, K: int, gpu: str) -> Iterator[TunedFile]:
        N, scheme, fused = share.width, share.scheme, int(_fuses_shared_expert(model, gpu))
        E = model.shard(share.among, "experts") if model.is_expert_parallel else share.among
        if (block := scheme.block if scheme else None) and N % block[0]:
            block = _finer(block[0], N), block[1]
        dtype = _dtype_of(scheme) if scheme else None
        fitted = scheme and replace(scheme, block=block)
        share = structs.replace(share, scheme=fitted, among=share.among + fused, shared=fused)
        E, N = E + fused, N // 2 if dtype == "int4_w4a16" else N  # The file's name counts bytes.
        is_per_channel = scheme and scheme.is_per_channel and scheme.quantises_inputs
        suffix = _PER_CHANNEL if is_per_channel else ""
        file = f"E={E},N={N},{self.labels(gpu, dtype, block)}{suffix}.json"
        yield TunedFile("moe", file, N, K, E, model.topk + fused, dtype, block, ("experts",), share)

    def projections(self, model: Model, device: str) -> Iterable[Projection]:
        is_fused = _fuses_shared_expert(model, device)
        yield from (each for each in model.projections if not (is_fused and "shared" in each.name))
        # The sparse indexer's keys stay apart, and so quantised, unless NVIDIA's kernel fuses them.
        if not (_is_nvidia(device) and model.config.get("indexer_rope_interleave")):
            for keys in (weight for weight in model.weights if weight.name.endswith("indexer.wk")):
                N, K = keys.shape
                yield Projection("indexer_wk", N, K, model.quantisation.scheme_of(keys))

    def caveat(self, file: TunedFile, gpu: str) -> Caveat | None:
        if _is_on("SGLANG_USE_AITER") and not _is_nvidia(gpu):
            return "no" if _aiter_runs(file) else "maybe", (
                "SGLANG_USE_AITER is set, so SGLang prefers aiter's kernels. Unset it to tune and "
                "serve with Triton's; a backend flag alone can corrupt the model's output"
            )
        flag = "--moe-runner-backend" if file.op == "moe" else "--fp8-gemm-backend"
        cause = f"on NVIDIA, SGLang may run DeepGEMM, FlashInfer or CUTLASS without {flag} triton"
        return None if _is_amd(gpu) else ("maybe", cause)


def _fuses_shared_expert(model: Model, device: str) -> bool:
    """Whether SGLang, with aiter off, runs the shared expert as one more routed expert."""
    shared = {(each.K, each.scheme) for each in model.projections if "shared_down" in each.name}
    if len(shared) != 1 or shared != {(e.width // model.tp, e.scheme) for e in model.experts}:
        return False
    experts, is_nvidia = next(iter(model.experts)), _is_nvidia(device)
    has_all_experts = not model.is_expert_parallel
    match model.family:
        case "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa":
            is_int4 = experts.scheme and experts.scheme.weights == "int4"
            return experts.among == 256 and not is_int4 and (has_all_experts or not is_nvidia)
        case "glm4_moe":
            return has_all_experts or not is_nvidia
        case "glm4_moe_lite":
            return has_all_experts and is_nvidia
        case "minimax_m3_vl_text":
            return has_all_experts and (is_nvidia or bool(re.search("MI35|gfx950", device)))
    return model.family == "qwen3_next" and is_nvidia


def file_named(name: str, server: str) -> TunedFile | None:
    """Read back what a file's name says, if it is that of a kernel which can be tuned."""
    if not (match := FILE_NAME.search(name)) or (dtype := match["dtype"]) not in MOE_DTYPES:
        return None
    E, K, block_n, block_k = (int(match[part]) if match[part] else None for part in "EKnk")
    N, block = int(match["N"]), (block_n, block_k) if block_n and block_k else None
    if not E:
        return TunedFile("block_fp8", match[0], N, K, None, None, dtype, block) if K else None
    weights, is_per_channel = str(dtype).partition("_")[0], bool(match["per_channel"])
    group_size = USUAL_GROUP_SIZE if weights == "int4" else None
    scheme = Scheme(weights, str(dtype).endswith("a8"), block, is_per_channel, group_size)
    width = 2 * N if weights == "int4" and server == "sglang" else N
    mixture = Mixture(width, scheme if "_" in str(dtype) else None, E)
    return TunedFile("moe", match[0], N, K, E, None, dtype, block, (), mixture)
