"""Compare the shapes and file names that autotune lists with those of vLLM's own models.

Each folder holds a model's `config.json`, and any side files. With vLLM installed, and no GPU:

    python -m tests.stand_ins.bare_servers vllm scripts.check_models FOLDER...

vLLM is told that it has an MI355X, and builds the first GPU's part of each model on the meta
device. Its own lookups then name the files. The status is 1 if anything listed is not vLLM's.
"""

import logging
import pkgutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

import torch

from autotune.errors import InputError, describe_error
from autotune.inputs.reading import demands_from
from autotune.servers.listing import wanted_for_model

DEVICE = "AMD_Instinct_MI355X"
SPLITS = ((1, False), (2, False), (8, False), (4, True))
"""How many GPUs there are, and whether each holds whole experts."""


class Gemm(NamedTuple):
    N: int
    K: int
    weights: str
    has_bias: bool


class Listing(NamedTuple):
    gemms: Counter[Gemm]
    files: set[tuple[str, int | None, int | None]]
    """Each name, with the K and the topk that it is tuned for."""


def vllm(name: str) -> Any:
    return pkgutil.resolve_name(f"vllm.{name}")


def built_by_vllm(folder: Path, tp: int, is_expert_parallel: bool) -> Listing:
    config, state = vllm("config:"), vllm("distributed.parallel_state:")
    for name in ("_TP", "_EP", "_PP", "_DP", "_DCP", "_PCP"):
        size = tp if name in ("_TP", "_EP") else 1
        group = MagicMock(world_size=size, rank=0, rank_in_group=0)
        group.device_group.size.return_value, group.device_group.rank.return_value = size, 0
        setattr(state, name, group)
    model = config.ModelConfig(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, language_model_only=True
    )
    parallel = config.ParallelConfig(
        tensor_parallel_size=tp,
        enable_expert_parallel=is_expert_parallel,
        distributed_executor_backend="mp",
    )
    whole = config.VllmConfig(
        model_config=model, parallel_config=parallel, device_config=config.DeviceConfig("meta")
    )
    in_dtype = vllm("utils.torch_utils:set_default_torch_dtype")(model.dtype)
    with in_dtype, torch.device("meta"), config.set_current_vllm_config(whole):
        found = Listing(Counter(), set())
        built = vllm("model_executor.model_loader.utils:initialize_model")(whole)
        for name, layer in built.named_modules():
            # The first two are only loaded, to be fused, and the third is a batch of GEMMs.
            is_fused = name.endswith(("indexer.wk", "indexer.weights_proj")) and hasattr(
                built.get_submodule(name.rpartition(".")[0]), "wk_weights_proj"
            )
            if not (is_fused or name.endswith("wo_a")):
                _add_projection(found, layer)
            _add_experts(found, layer, model.dtype)
        kinds = vllm("model_executor.layers.vocab_parallel_embedding:")
        tables = [
            each for each in built.modules() if isinstance(each, kinds.VocabParallelEmbedding)
        ]
        if not any(isinstance(table, kinds.ParallelLMHead) for table in tables):
            tied = tables[0]
            found.gemms[Gemm(len(tied.weight), tied.embedding_dim, "other", False)] += 1
        return found


def _add_projection(found: Listing, layer: Any) -> None:
    if isinstance(layer, vllm("model_executor.layers.vocab_parallel_embedding:ParallelLMHead")):
        N, K = layer.num_embeddings_per_partition, layer.embedding_dim
    elif isinstance(layer, vllm("model_executor.layers.linear:LinearBase")):
        N = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
        K = getattr(layer, "input_size_per_partition", layer.input_size)
    elif isinstance(layer, torch.nn.Linear):
        N, K = layer.weight.shape
    else:
        return
    weight = getattr(layer, "weight", None)
    if weight is not None and weight.ndim > 2:
        return  # A convolution.
    is_fp8 = weight is not None and weight.is_floating_point() and weight.element_size() == 1
    block = getattr(layer, "weight_block_size", None) if is_fp8 else None
    weights = "block fp8" if block and block[0] > 1 else "fp8" if is_fp8 else "other"
    has_bias = getattr(layer, "bias", None) is not None and weights != "block fp8"
    found.gemms[Gemm(N, K, weights, has_bias)] += 1
    if block and weights == "block fp8":
        look_up = vllm("model_executor.layers.quantization.utils.fp8_utils:")
        name = _looked_for(look_up.get_w8a8_block_fp8_configs, N, K, *block)
        found.files.add((name, K, None))


def _add_experts(found: Listing, layer: Any, dtype: torch.dtype) -> None:
    experts = getattr(getattr(layer, "quant_method", None), "experts_cls", None)
    if experts is None or experts.__name__ not in ("TritonExperts", "TritonWNA16Experts"):
        return
    if not hasattr(layer, "w2_weight"):  # Packed integers get their last shape once loaded.
        layer.quant_method.process_weights_after_loading(layer)
    quantisation, sizes = layer.quant_method.get_fused_moe_quant_config(layer), layer.moe_config
    look_up = vllm("model_executor.layers.fused_moe.fused_moe:get_moe_configs")
    block = quantisation.block_shape or (0, 0)
    E, N = sizes.num_local_experts, sizes.intermediate_size_per_partition
    name = _looked_for(look_up, E, N, quantisation.config_name(dtype), *block)
    found.files.add((name, sizes.hidden_dim, sizes.experts_per_token))


def _looked_for(look_up: Any, *sizes: object) -> str:
    look_up.cache_clear()
    with patch("os.path.exists", return_value=False) as exists:
        look_up(*sizes)
    return Path(exists.call_args_list[0].args[0]).name


def listed_by_us(folder: Path, tp: int, is_expert_parallel: bool) -> Listing:
    files = wanted_for_model(folder / "config.json", "vllm", tp, is_expert_parallel).files(DEVICE)
    found = Listing(Counter(), {(file.file, file.K, file.topk) for file in files})
    for demand in demands_from([str(folder)], tp, ["16"]):
        gemm, options = demand.gemm, demand.gemm.options()
        is_fp8 = gemm.a_type.startswith("f8")
        weights = "block fp8" if "scale_block" in options else "fp8"
        weights = weights if is_fp8 else "other"
        found.gemms[Gemm(gemm.m, gemm.k, weights, gemm.bias_vector)] += demand.count
    return found


def compare(folder: Path, build: Callable[[Path, int, bool], Listing]) -> tuple[str, str]:
    """Return a verdict and its reason. A split that either side refuses is passed over."""
    verdict, left_out = ("", ""), set[object]()
    for tp, is_expert_parallel in SPLITS:
        try:
            ours = listed_by_us(folder, tp, is_expert_parallel)
        except InputError as error:
            verdict = verdict if verdict[0] else ("refused", str(error))
            continue
        try:
            theirs = build(folder, tp, is_expert_parallel)
        except Exception as error:
            verdict = verdict if verdict[0] else ("not built by vLLM", describe_error(error))
            continue
        if wrong := [*(ours.gemms - theirs.gemms).items(), *(ours.files - theirs.files)]:
            instead = [*(theirs.gemms - ours.gemms).items(), *(theirs.files - ours.files)]
            return "WRONG", f"--tp {tp} lists {wrong}, and vLLM has {instead}"
        left_out |= {*(theirs.gemms - ours.gemms), *(theirs.files - ours.files)}
        verdict = ("agrees, but lists less", f"{left_out}") if left_out else ("agrees", "")
    return verdict


def without_a_gpu() -> ExitStack:
    """Replace what vLLM's models take from a GPU as they are built, none of which has weights."""
    stack, platform = ExitStack(), type(vllm("platforms:current_platform"))
    vllm("model_executor.layers.linear:")  # Its imports ask which compiled operators exist.
    for name in ("Stream", "Event", "current_stream", "current_device"):
        stack.enter_context(patch.object(torch.cuda, name))
    stack.enter_context(patch.object(platform, "get_mla_prefill_backend_cls", create=True))
    stack.enter_context(patch.object(vllm("v1.worker.workspace:"), "_manager"))
    workspace = vllm("v1.worker.workspace:_manager")
    workspace.get_simultaneous = lambda *wanted: [MagicMock() for _ in wanted]
    registry = vllm("model_executor.models.registry:")
    stack.enter_context(patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()))
    stack.enter_context(patch.object(torch.ops, "_C"))
    return stack


def main(folders: list[Path], build: Callable[[Path, int, bool], Listing] = built_by_vllm) -> int:
    logging.getLogger("vllm").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdicts = Counter[str]()
    with without_a_gpu():
        for folder in folders:
            verdict, reason = compare(folder, build)
            verdicts[verdict] += 1
            print(f"{folder.name}: {verdict}. {reason}", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in verdicts.most_common()), sep="; ")
    return int("WRONG" in verdicts)


if __name__ == "__main__":
    sys.exit(main([*map(Path, sys.argv[1:])]))
