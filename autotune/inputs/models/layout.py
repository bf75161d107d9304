"""What each of a model's layers is made of."""

from dataclasses import dataclass
from typing import Any

from autotune.errors import InputError
from autotune.inputs.models.config import ModelConfig

MAX_LAYERS = 1000

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_FEED_FORWARD = ("mlp", "moe")


@dataclass(frozen=True)
class Layer:
    index: int
    config: ModelConfig
    """With the sizes that are this layer's own."""
    mixer: str | None
    """What mixes its tokens, as `layer_types` calls it."""
    has_mlp: bool
    has_experts: bool
    reuses_keys: bool


def layers_of(config: ModelConfig) -> list[Layer]:
    kinds = _kinds(config)
    # In a Nemotron-H, a layer either mixes tokens or feeds forward.
    has_one_part = any(kind in _FEED_FORWARD for kind in kinds)
    first_reuser = len(kinds) - config.size("num_kv_shared_layers", 0)
    layers = []
    for index, kind in enumerate(kinds):
        if has_one_part:
            has_mlp, has_experts = kind == "mlp", kind == "moe"
        elif _is_gemma4(config):
            has_mlp, has_experts = True, config.get("enable_moe_block") is True
        else:
            has_experts = _is_sparse(config, index)
            has_mlp = not has_experts
        own = config.changed(_own_sizes(config, index, kind))
        mixer = None if kind in _FEED_FORWARD else kind
        layers.append(Layer(index, own, mixer, has_mlp, has_experts, index >= first_reuser))
    return layers


def _kinds(config: ModelConfig) -> list[str]:
    pattern = [
        _PATTERN.get(each, each) for each in str(config.get("hybrid_override_pattern") or "")
    ]
    listed = [*map(str, config.listed("layer_types"))] or pattern
    if (count := config.size("num_hidden_layers", len(listed) or None)) > MAX_LAYERS:
        raise InputError(f"{config.path} has more than the limit of {MAX_LAYERS:,} layers")
    if listed:
        return [listed[index % len(listed)] for index in range(count)]
    numbers = range(1, count + 1)
    if isinstance(linear := config.get("linear_attn_config"), dict):
        others = config.changed(linear).listed("kda_layers")
        return ["kda" if number in others else "full_attention" for number in numbers]
    if config.get("linear_num_value_heads"):
        other, step = "linear_attention", config.size("full_attention_interval", 4)
    else:
        other, step = "sliding_attention", 6 if _is_gemma4(config) else 1
    return [other if number % step else "full_attention" for number in numbers]


def _is_sparse(config: ModelConfig, index: int) -> bool:
    if not config.size("num_experts", 0):
        return False
    if marks := config.listed("mlp_layer_types") or config.listed("moe_layer_freq"):
        return marks[index % len(marks)] not in ("dense", 0)
    if config.get("moe_layers") is not None:
        return index in config.listed("moe_layers")
    return (
        index >= config.size("first_k_dense_replace", 0)
        and index not in config.listed("mlp_only_layers")
        and (index + 1) % config.size("decoder_sparse_step", 1) == 0
        and index % config.size("moe_layer_freq", 1) == 0
    )


def _own_sizes(config: ModelConfig, index: int, kind: str) -> dict[str, Any]:
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        own = (sizes for name, sizes in by_layer.items() if str(name).zfill(4) == f"{index:04}")
        return next((sizes for sizes in own if isinstance(sizes, dict)), {})
    if not (_is_gemma4(config) and kind == "full_attention"):
        return {}
    sizes = {"head_dim": config.size("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return sizes


def _is_gemma4(config: ModelConfig) -> bool:
    return config.family.startswith("gemma4")
