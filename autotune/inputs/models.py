"""The GEMMs that one GPU runs for a language model, worked out from its `config.json`.

`ModelConfig` gives the config's fields, however the model's family spells or nests them. `Model`
divides each layer's projections between the GPUs. `Quantisation` says how each projection's weights
are stored. `model_rows` lists the projections at each batch size.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct

from autotune.errors import InputError, warn
from autotune.inputs.gemm import QUANTS
from autotune.inputs.rows import ReadOptions, ShapeRow
from autotune.tables import parse_keyword, parse_size

MODEL_KEYS = {"model_type", "architectures", "num_attention_heads"}
"""A JSON file with any of these keys is a model's config."""

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token", "num_experts_per_token", "moe_k"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_intermediate_size": ("moe_shared_expert_intermediate_size",),
    "first_k_dense_replace": ("moe_layer_start_index",),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "layer_types": ("layers_block_type",),
    "hidden_act": ("hidden_activation", "activation_function", "mlp_hidden_act"),
    "dtype": ("torch_dtype",),
}
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEFAULTS = {
    **{name: {"head_dim": 128} for name in ("qwen3", "qwen3_vl_text", "llama4_text")},
    **{name: {"head_dim": 128} for name in ("ministral3", "minimax_m2")},
    **{name: {"head_dim": 256} for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | {"vocab_size": 256000},
    "gemma3_text": _GEMMA | {"vocab_size": 262208},
    "gpt_oss": {"head_dim": 64},
}
"""The defaults of `transformers`. A saved config may omit what equals them, as Gemma 3's do."""


class ModelConfig:
    """The fields of a config, or of its text part if the model is multimodal."""

    def __init__(self, path: Path, fields: Mapping[str, Any]) -> None:
        self.path, self._fields = path, dict(fields)
        for part in _TEXT_PARTS:
            if isinstance(inner := self._fields.pop(part, None), dict):
                self._fields |= {name: value for name, value in inner.items() if value is not None}
        self.family = str(self.get("model_type"))
        self._fields = _DEFAULTS.get(self.family, {}) | self._fields

    def get(self, name: str) -> Any:
        values = (self._fields.get(key) for key in (name, *_SPELLINGS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def size(self, name: str, default: int | None = None) -> int:
        """Return a positive whole number. Only a size whose default is 0 may be 0."""
        value = default if self.get(name) is None else self.get(name)
        if value is None:
            raise InputError(f"{self.path} does not give {name}; add it from the model's card")
        if value == 0 == default:
            return 0
        return parse_size(str(value)[:40], f"{self.path}, {name}")

    def listed(self, name: str) -> list[Any]:
        return value if isinstance(value := self.get(name), list) else []

    def changed(self, fields: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig(self.path, self._fields | dict(fields))


_ALL_BIASED = {"qkv_proj", "o_proj", "up_proj", "down_proj"}
_BIASED = {
    **dict.fromkeys(["gpt2", "gpt_neox", "opt", "starcoder2"], _ALL_BIASED),
    **dict.fromkeys(["qwen2", "qwen2_moe"], frozenset({"qkv_proj"})),
    "gpt_oss": {"router"},
    "phi": _ALL_BIASED | {"lm_head"},
}
_CHECKED_FAMILIES = (
    *_BIASED, "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text",
    "llama", "llama4_text", "mistral", "ministral3", "mistral4", "mixtral", "phi3", "granite",
    "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text", "olmo2", "olmo3", "olmoe",
    "gemma", "gemma2", "gemma3_text", "gemma4_text", "cohere", "minimax_m2", "kimi_k2",
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa",
)  # fmt: skip
"""These were checked against the weights that `transformers` builds, Kimi K2 as a DeepSeek V3."""


def _has_bias(config: ModelConfig, projection: str) -> bool:
    if projection in _BIASED.get(config.family, ()):
        return True
    if projection.endswith(("up_proj", "down_proj")):
        return config.get("mlp_bias") is True
    is_output = projection == "o_proj" and config.family != "glm4_moe"
    is_input = projection in ("qkv_proj", "qkv_a_proj", "kv_a_proj")
    return (is_input or is_output) and config.get("attention_bias") is True


MAX_LAYERS = 1000

_LAYER_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_FEED_FORWARD = ("mlp", "moe")


@dataclass(frozen=True)
class Layer:
    index: int
    config: ModelConfig
    """The model's config, with any sizes that this layer has of its own."""
    mixer: str | None
    """Its kind of attention or other mixing of tokens, as `layer_types` calls it."""
    has_mlp: bool
    has_experts: bool
    reuses_keys: bool


def _layers_of(config: ModelConfig) -> list[Layer]:
    kinds = _layer_kinds(config)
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


def _layer_kinds(config: ModelConfig) -> list[str]:
    letters = str(config.get("hybrid_override_pattern") or "")
    pattern = [_LAYER_LETTERS.get(letter, letter) for letter in letters]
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


USUAL_GROUP_SIZE = 128

_NEVER_QUANTISED = ("router", "shared_gate", "lm_head", "indexer_k_proj")
_EXCLUDING = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_LAYER_PREFIXES = ("model", "model.language_model", "language_model.model")
_MLP = ("mlp", "feed_forward")
_SHARED = ("mlp.shared_experts", "mlp.shared_expert", "feed_forward.shared_expert")
_MODULES = {
    "qkv_proj": ["self_attn.q_proj"],
    "qkv_a_proj": ["self_attn.q_a_proj"],
    "kv_a_proj": ["self_attn.kv_a_proj_with_mqa"],
    **{name: [f"self_attn.{name}"] for name in ("q_proj", "q_b_proj", "kv_b_proj", "o_proj")},
    "indexer_q_proj": ["self_attn.indexer.wq_b"],
    "in_proj_qkvz": ["linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv"],
    "in_proj_ba": ["linear_attn.in_proj_ba", "linear_attn.in_proj_b"],
    "out_proj": ["linear_attn.out_proj"],
    **{
        prefix + name: [f"{owner}.{name.removeprefix('gate_')}" for owner in owners]
        for prefix, owners in (("", _MLP), ("shared_", _SHARED))
        for name in ("gate_up_proj", "up_proj", "down_proj")
    },
    "experts": [*(f"{mlp}.experts.0.up_proj" for mlp in _MLP), "block_sparse_moe.experts.0.w1"],
}
"""What checkpoints call each projection, or one of the parts that are fused in it."""


@dataclass(frozen=True)
class Scheme:
    """How a projection's weights are stored."""

    weights: str
    """`fp8`, `int8`, `int4`, `mxfp4`, or the name of any other method."""
    quantises_inputs: bool = True
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale."""
    is_per_channel: bool = False
    group_size: int | None = None
    """How many integer weights along a row share a scale."""


_Size = Annotated[int, msgspec.Meta(gt=0)]
_Block = tuple[_Size, _Size]


class _CompressedTensors(Struct):
    """How compressed-tensors describes weights or activations."""

    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: _Block | None = None


class _CompressedGroup(Struct):
    targets: list[str] = []
    weights: _CompressedTensors | None = None
    input_activations: _CompressedTensors | None = None


class _QuarkTensors(Struct):
    dtype: str = ""
    qscheme: str | None = None


class _Quark(Struct):
    weight: _QuarkTensors
    input_tensors: _QuarkTensors | None = None


class _QuantizationConfig(Struct):
    quant_method: str = ""
    quant_algo: str | None = None
    bits: int | None = None
    group_size: int | None = None
    weight_block_size: _Block | None = None
    config_groups: dict[str, _CompressedGroup] | None = None
    global_quant_config: _Quark | None = None


class Quantisation:
    def __init__(self, config: ModelConfig) -> None:
        fields = config.get("quantization_config") or {}
        try:
            given = msgspec.convert(fields, _QuantizationConfig, strict=False)
            lists = msgspec.convert([fields.get(key) or [] for key in _EXCLUDING], list[list[str]])
            self._ignored = _Modules(chain(*lists))
            self._rules = list(_rules(given))
        except (msgspec.ValidationError, re.error) as error:
            raise InputError(f"{config.path}, quantization_config: {error}") from None

    def schemes(self, projection: str, layers: Iterable[int]) -> list[Scheme | None]:
        """Return the projection's distinct schemes in these layers. None is no quantisation."""
        found = (self._scheme(projection, layer) for layer in layers)
        return list(dict.fromkeys(found)) or [None]

    def _scheme(self, projection: str, layer: int) -> Scheme | None:
        modules = _MODULES.get(projection, [projection])
        names = [f"{root}.layers.{layer}.{name}" for root in _LAYER_PREFIXES for name in modules]
        if projection in _NEVER_QUANTISED or self._ignored.has(names):
            return None
        fitting = (scheme for targets, scheme in self._rules if not targets or targets.has(names))
        return next(fitting, None)


class _Modules:
    """Modules that are named in whole or in part, by a glob, or by a regex after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain, self._expressions = set[str](), list[re.Pattern[str]]()
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(pattern.removeprefix("re:")))
            elif "*" in pattern:
                globs = map(fnmatch.translate, (pattern, pattern + ".*"))
                self._expressions += map(re.compile, globs)
            else:
                self._plain.add(pattern)

    def has(self, names: Iterable[str]) -> bool:
        """Return whether a module with any of these names is among them."""
        for name in names:
            parts = name.split(".")
            runs = (parts[start:end] for start, end in combinations(range(len(parts) + 1), 2))
            is_named = not self._plain.isdisjoint(map(".".join, runs))
            if is_named or any(regex.match(name) for regex in self._expressions):
                return True
        return False


def _rules(given: _QuantizationConfig) -> Iterator[tuple[_Modules | None, Scheme]]:
    """Yield each scheme after its modules, or None for all. The first that fits applies."""
    method = (given.quant_algo or given.quant_method).lower()
    if given.config_groups:
        groups = given.config_groups.values()
        for group in sorted(groups, key=lambda group: "Linear" in group.targets):
            if group.weights:
                targets = None if "Linear" in group.targets else _Modules(group.targets)
                yield targets, _compressed(group.weights, group.input_activations is not None)
    elif quark := given.global_quant_config:
        weights = {"fp4": "mxfp4", "fp8_e4m3": "fp8"}.get(quark.weight.dtype, quark.weight.dtype)
        is_per_channel = quark.weight.qscheme == "per_channel"
        yield None, Scheme(weights, quark.input_tensors is not None, None, is_per_channel)
    elif method in ("fp8", "fbgemm_fp8"):
        yield None, Scheme("fp8", True, given.weight_block_size, method == "fbgemm_fp8")
    elif method in ("awq", "gptq", "auto-round"):
        group_size = given.group_size or USUAL_GROUP_SIZE  # -1 is a whole row.
        bits = f"int{given.bits or 4}"
        yield None, Scheme(bits, False, group_size=group_size if group_size > 0 else None)
    elif method == "mxfp4":
        yield _Modules(["experts"]), Scheme("mxfp4", quantises_inputs=False)
    elif method:
        yield None, Scheme(method)


def _compressed(weights: _CompressedTensors, quantises_inputs: bool) -> Scheme:
    name = f"{'fp' if weights.type == 'float' else 'int'}{weights.num_bits}"
    if weights.type == "float" and weights.group_size:
        name = ("mx" if weights.group_size == 32 else "nv") + name
    is_per_channel = weights.strategy == "channel"
    is_grouped = weights.type == "int" and (weights.group_size or 0) > 0
    group_size = weights.group_size if is_grouped else None
    return Scheme(name, quantises_inputs, weights.block_structure, is_per_channel, group_size)


VOCABULARY_MULTIPLE = 64

_SOFTMAX_ATTENTION = {"attention"} | {
    f"{kind}_attention" for kind in ("full", "sliding", "chunked", "indexed", "deepseek_sparse")
}

_Weight = tuple[str, int, int]
"""A name, N and K."""


class Projection(NamedTuple):
    name: str
    N: int
    K: int
    layers: tuple[int, ...]
    """The layers that have it. There are none if it stands outside the layers."""


class Experts(NamedTuple):
    """A layer's experts before they are divided between GPUs, which servers do differently."""

    number: int
    width: int
    topk: int
    shared_width: int


class Model:
    """The weights that one of `tp` GPUs holds, fused as vLLM fuses them."""

    def __init__(self, config: ModelConfig, tp: int) -> None:
        self.config, self.tp = config, tp
        if config.get("is_encoder_decoder"):
            raise InputError(
                f"{config.path}: {config.family} has an encoder, and only decoders are read"
            )
        self.hidden, self._layers = config.size("hidden_size"), _layers_of(config)
        if config.family not in _CHECKED_FAMILIES:
            warn(
                f"{config.path}: model type {config.family} is read as if it were built like "
                "Llama; any projection besides attention's, the MLP's and the experts' is left out"
            )
        linear = {"linear_attention"} if config.get("linear_num_value_heads") else set()
        self._known_mixers = _SOFTMAX_ATTENTION | linear
        for mixer, count in Counter(layer.mixer for layer in self._layers).items():
            if mixer is not None and mixer not in self._known_mixers:
                warn(f"{config.path}: the {mixer} part of {count} layers is left out")

    def projections(self) -> list[Projection]:
        """Return all but `lm_head`. One that is alike in several layers is listed once."""
        owners: dict[_Weight, list[int]] = defaultdict(list)
        for part in (self._mixer, self._dense_mlp, self._around_experts, self._layer_inputs):
            for layer in self._layers:
                for weight in part(layer):
                    owners[weight].append(layer.index)
        found = [Projection(*weight, tuple(layers)) for weight, layers in owners.items()]
        if width := self.config.size("hidden_size_per_layer_input", 0) * len(self._layers):
            own = self.shard(width, "per-layer inputs")
            found.append(Projection("per_layer_model_projection", own, self.hidden, ()))
        return found

    def head(self) -> list[Projection]:
        if self.config.get("vocab_size") is None:
            warn(f"{self.config.path} does not give vocab_size, so lm_head is left out")
            return []
        padded = -(-self.config.size("vocab_size") // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        return [Projection("lm_head", self.shard(padded, "padded tokens"), self.hidden, ())]

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        return tuple(layer.index for layer in self._layers if layer.has_experts)

    def experts(self) -> Experts:
        size = self.config.size
        is_own = self.config.get("moe_intermediate_size") is not None
        width = size("moe_intermediate_size" if is_own else "intermediate_size")
        number, topk = size("num_experts"), size("num_experts_per_tok")
        return Experts(number, width, topk, self._shared_width())

    def shard(self, size: int, what: str) -> int:
        if size % self.tp:
            path = self.config.path
            raise InputError(f"{path}: --tp {self.tp} does not divide its {size} {what}")
        return size // self.tp

    def _mixer(self, layer: Layer) -> Iterable[_Weight]:
        if layer.mixer in _SOFTMAX_ATTENTION:
            is_latent = self.config.get("kv_lora_rank")
            return self._latent_attention(layer) if is_latent else self._attention(layer)
        return self._linear_attention(layer) if layer.mixer in self._known_mixers else ()

    def _attention(self, layer: Layer) -> Iterator[_Weight]:
        size = layer.config.size
        all_heads = size("num_attention_heads")
        width = size("head_dim", self.hidden // all_heads)
        heads = self.shard(all_heads, "attention heads")
        shared = size("num_key_value_heads", all_heads)
        # With fewer key heads than GPUs, each GPU holds a copy of one.
        key_heads = 1 if self.tp % shared == 0 else self.shard(shared, "key-value heads")
        gates = heads if self.config.family.startswith(("qwen3_next", "qwen3_5", "qwen4")) else 0
        if layer.reuses_keys:
            yield "q_proj", heads * width, self.hidden
        else:
            yield "qkv_proj", (heads + gates + 2 * key_heads) * width, self.hidden
        yield "o_proj", self.hidden, heads * width

    def _latent_attention(self, layer: Layer) -> Iterator[_Weight]:
        size = layer.config.size
        heads = self.shard(size("num_attention_heads"), "attention heads")
        plain, rotary = size("qk_nope_head_dim"), size("qk_rope_head_dim")
        queries, keys, value = size("q_lora_rank", 0), size("kv_lora_rank"), size("v_head_dim")
        first, second = ("qkv_a_proj", "q_b_proj") if queries else ("kv_a_proj", "q_proj")
        yield first, queries + keys + rotary, self.hidden
        yield second, heads * (plain + rotary), queries or self.hidden
        yield "kv_b_proj", heads * (plain + value), keys
        yield "o_proj", self.hidden, heads * value
        reuses_index = self.config.listed("indexer_types")[layer.index :][:1] == ["shared"]
        if (index_heads := size("index_n_heads", 0)) and not reuses_index:
            yield "indexer_q_proj", index_heads * size("index_head_dim"), queries or self.hidden
            yield "indexer_k_proj", size("index_head_dim") + index_heads, self.hidden

    def _linear_attention(self, layer: Layer) -> Iterator[_Weight]:
        size = layer.config.size
        key_heads = self.shard(size("linear_num_key_heads"), "linear key heads")
        heads = self.shard(size("linear_num_value_heads"), "linear value heads")
        keys = key_heads * size("linear_key_head_dim")
        values = heads * size("linear_value_head_dim")
        yield "in_proj_qkvz", 2 * (keys + values), self.hidden
        yield "in_proj_ba", 2 * heads, self.hidden
        yield "out_proj", self.hidden, values

    def _dense_mlp(self, layer: Layer) -> Iterator[_Weight]:
        if layer.has_mlp:
            size = layer.config.size
            width = size("intermediate_size_mlp", size("intermediate_size", 4 * self.hidden))
            is_doubled = layer.reuses_keys and self.config.get("use_double_wide_mlp") is True
            yield from self._mlp("", 2 * width if is_doubled else width)

    def _around_experts(self, layer: Layer) -> Iterator[_Weight]:
        if layer.has_experts:
            yield "router", self.config.size("num_experts"), self.hidden
            if self.config.size("shared_expert_intermediate_size", 0):
                yield "shared_gate", 1, self.hidden
            if width := self._shared_width():
                yield from self._mlp("shared_", width)

    def _shared_width(self) -> int:
        size = self.config.size
        if self.config.family.startswith("llama4"):
            return size("intermediate_size")
        given = size("shared_expert_intermediate_size", 0) or size("shared_intermediate_size", 0)
        return given or size("n_shared_experts", 0) * size("moe_intermediate_size", 0)

    def _mlp(self, prefix: str, width: int) -> Iterator[_Weight]:
        activation = parse_keyword(str(self.config.get("hidden_act") or "silu"))
        own = self.shard(width, "intermediate columns")
        if activation == "silu" or self.config.family.startswith("gemma"):
            yield prefix + "gate_up_proj", 2 * own, self.hidden
        else:
            yield prefix + "up_proj", own, self.hidden
        yield prefix + "down_proj", self.hidden, own

    def _layer_inputs(self, layer: Layer) -> Iterator[_Weight]:
        if width := layer.config.size("hidden_size_per_layer_input", 0):
            yield "per_layer_input_gate", width, self.hidden
            yield "per_layer_projection", self.hidden, width


DEFAULT_BATCHES = (1, 16, 256, 2048)
MOST_SEQUENCES = 1024
"""vLLM's default limit for one step. It computes logits for about one token of each sequence."""
MOST_SKINNY_TOKENS = 5


def model_rows(config: ModelConfig, options: ReadOptions) -> Iterator[ShapeRow]:
    path, model = config.path, Model(config, options.tp)
    gemms = list(_gemm_fields(model, None if options.dtype else Quantisation(config)))
    if model.sparse_layers:
        warn(f"{path}: its routed experts are left out, as they run as one grouped GEMM")
    options.has_read_a_model = True
    dtype = options.dtype or ("fp16" if config.get("dtype") == "float16" else "")
    batches = options.batches or DEFAULT_BATCHES
    if min(batches) <= MOST_SKINNY_TOKENS and not all(gemm["quant"] for gemm in gemms):
        warn(
            f"{path}: on ROCm, vLLM runs 16-bit GEMMs of up to {MOST_SKINNY_TOKENS} tokens, and on "
            "gfx950 some of 10 to 128, with its own skinny kernels and not with hipBLASLt, unless "
            "VLLM_ROCM_USE_SKINNY_GEMM=0"
        )
    for tokens in batches:
        is_prefill = bool(options.batches) and tokens > MOST_SEQUENCES
        for gemm in gemms:
            if not (is_prefill and gemm["name"] == "lm_head"):
                fields = {"M": tokens, **gemm, "dtype": dtype}
                yield ShapeRow(f"{path}, {gemm['name']}", {key: str(fields[key]) for key in fields})


def _gemm_fields(model: Model, quantisation: Quantisation | None) -> Iterator[dict[str, object]]:
    """Yield each projection once for each way in which the layers store it."""
    config, unlisted = model.config, set()
    for name, N, K, layers in [*model.projections(), *model.head()]:
        schemes = [quantisation.schemes(name, [i])[0] if quantisation else None for i in layers]
        unlisted |= {scheme.weights for scheme in schemes if scheme and not _quant(scheme)}
        for quant, count in Counter(map(_quant, schemes or [None])).items():
            # After the other kinds, servers add a bias in a step of its own.
            bias = _has_bias(config, name) and quant in ("", "fp8", "fp8_row")
            yield {"name": name, "N": N, "K": K, "count": count, "quant": quant, "bias": bias}
    if unlisted:
        kinds = " and ".join(sorted(unlisted))
        warn(f"{config.path}: the library reads no {kinds} weights, so they are listed in 16 bits")


def _quant(scheme: Scheme | None) -> str:
    if scheme is None or not scheme.quantises_inputs or scheme.weights not in QUANTS:
        return ""
    if scheme.weights == "fp8" and scheme.block:
        return "fp8_{}x{}".format(*scheme.block)
    return "fp8_row" if scheme.weights == "fp8" and scheme.is_per_channel else scheme.weights
