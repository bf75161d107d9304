"""The GEMMs and the routed experts that one GPU runs for a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autotune.errors import InputError, warn
from autotune.inputs.models import families
from autotune.inputs.models.config import ModelConfig
from autotune.inputs.models.layout import Layer, layers_of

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
    """Empty for one that stands outside the layers."""


class Experts(NamedTuple):
    """Before they are divided between GPUs, which each server does in its own way."""

    number: int
    width: int
    topk: int
    shared_width: int


class Model:
    def __init__(self, config: ModelConfig, tp: int) -> None:
        self.config, self.tp = config, tp
        if config.get("is_encoder_decoder"):
            raise InputError(
                f"{config.path}: {config.family} has an encoder, and only decoders are read"
            )
        self.hidden, self._layers = config.size("hidden_size"), layers_of(config)
        if config.family not in families.CHECKED:
            warn(
                f"{config.path}: model type {config.family} is read as if it were built like "
                "Llama; any projection besides attention's, the MLP's and the experts' is left out"
            )
        unread = Counter(each.mixer for each in self._layers if not self._reader_of(each))
        for mixer, count in unread.items():
            if mixer is not None:
                warn(f"{config.path}: the {mixer} part of {count} layers is left out")

    def projections(self) -> list[Projection]:
        """All but the head. Those that are alike in several layers come once."""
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

    def _reader_of(self, layer: Layer) -> Callable[[Layer], Iterator[_Weight]] | None:
        if layer.mixer in _SOFTMAX_ATTENTION:
            return self._latent_attention if self.config.get("kv_lora_rank") else self._attention
        is_read = layer.mixer == "linear_attention" and self.config.get("linear_num_value_heads")
        return self._linear_attention if is_read else None

    def _mixer(self, layer: Layer) -> Iterator[_Weight]:
        if read := self._reader_of(layer):
            yield from read(layer)

    def _attention(self, layer: Layer) -> Iterator[_Weight]:
        size = layer.config.size
        all_heads = size("num_attention_heads")
        width = size("head_dim", self.hidden // all_heads)
        heads = self.shard(all_heads, "attention heads")
        shared = size("num_key_value_heads", all_heads)
        # With fewer key heads than GPUs, each GPU holds a copy of one.
        key_heads = 1 if self.tp % shared == 0 else self.shard(shared, "key-value heads")
        gates = heads * families.has_gated_attention(self.config)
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
        keys, values = (
            key_heads * size("linear_key_head_dim"),
            heads * size("linear_value_head_dim"),
        )
        yield "in_proj_qkvz", 2 * (keys + values), self.hidden
        yield "in_proj_ba", 2 * heads, self.hidden
        yield "out_proj", self.hidden, values

    def _dense_mlp(self, layer: Layer) -> Iterator[_Weight]:
        if layer.has_mlp:
            size = layer.config.size
            width = size("intermediate_size_mlp", size("intermediate_size", 4 * self.hidden))
            is_doubled = layer.reuses_keys and self.config.get("use_double_wide_mlp") is True
            yield from self._mlp("", width * (1 + is_doubled))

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
        is_gated = families.has_gated_mlp(self.config)
        own = self.shard(width, "intermediate columns")
        yield (
            prefix + ("gate_up_proj" if is_gated else "up_proj"),
            own * (1 + is_gated),
            self.hidden,
        )
        yield prefix + "down_proj", self.hidden, own

    def _layer_inputs(self, layer: Layer) -> Iterator[_Weight]:
        if width := layer.config.size("hidden_size_per_layer_input", 0):
            yield "per_layer_input_gate", width, self.hidden
            yield "per_layer_projection", self.hidden, width
