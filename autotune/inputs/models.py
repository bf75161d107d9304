"""The projection GEMMs of a Hugging Face `config.json`, fused and sharded as vLLM serves them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError, warn
from autotune.files.delimited import parse_size
from autotune.inputs.entry import Entry

DEFAULT_BATCHES = (1, 16, 256, 2048)
VOCABULARY_MULTIPLE = 64

_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("hidden_activation", "activation_function"),
    "dtype": ("torch_dtype",),
}
_ALL_BIASED = {"qkv_proj", "o_proj", "up_proj", "down_proj"}
_BIASED = {
    **dict.fromkeys(["gpt2", "gpt_neox", "opt", "starcoder2"], _ALL_BIASED),
    **dict.fromkeys(["qwen2", "qwen2_moe"], frozenset({"qkv_proj"})),
    "gpt_oss": {"router"},
    "phi": _ALL_BIASED | {"lm_head"},
}
_CHECKED = (
    *_BIASED,
    *("llama", "mistral", "mixtral", "phi3", "qwen3", "qwen3_moe", "olmo2", "granite", "cohere"),
    *("gemma", "gemma2", "gemma3_text", "deepseek_v2", "deepseek_v3", "glm4_moe"),
)


@dataclass
class Serving:
    """How a model will be served."""

    tp: int = 1
    batches: tuple[int, ...] = DEFAULT_BATCHES
    """Tokens in one step."""
    dtype: str | None = None
    """In place of the model's own."""
    models: int = 0
    """How many have been read."""


class Projection(NamedTuple):
    name: str
    N: int
    K: int
    layers: int


def is_model(keys: Iterable[str]) -> bool:
    return not {"model_type", "architectures", "num_attention_heads"}.isdisjoint(keys)


def model_entries(path: Path, config: dict[str, Any], serving: Serving) -> Iterator[Entry]:
    model = _Model(path, config, serving.tp)
    projections = [each for each in model.projections() if each.layers and each.N and each.K]
    serving.models += 1
    dtype = serving.dtype or ("fp16" if model.get("dtype") == "float16" else "")
    for tokens in serving.batches:
        for name, N, K, layers in projections:
            fields = {"name": name, "M": tokens, "N": N, "K": K, "count": layers, "dtype": dtype}
            fields["bias"] = model.has_bias(name)
            yield Entry(f"{path}, {name}", {key: str(value) for key, value in fields.items()})


class _Model:
    def __init__(self, path: Path, config: dict[str, Any], tp: int) -> None:
        self._path, self._tp = path, tp
        inner = config.get("text_config")
        self._config = config | inner if isinstance(inner, dict) else config
        self._type = str(self.get("model_type"))
        if self.get("is_encoder_decoder"):
            raise InputError(f"{path}: {self._type} has an encoder, and only decoders are read")
        self._hidden, self._layers = self._size("hidden_size"), self._size("num_hidden_layers")
        if self._type not in _CHECKED:
            warn(f"{path}: model type {self._type} is read as if it were built like Llama")
        if self.get("quantization_config"):
            warn(f"{path}: the model is quantised, and its GEMMs are listed as if it were not")

    def get(self, name: str) -> Any:
        values = (self._config.get(each) for each in (name, *_SPELLINGS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def _size(self, name: str, default: int | None = None) -> int:
        value = default if self.get(name) is None else self.get(name)
        if value is None:
            raise InputError(f"{self._path} does not give {name}; add it from the model's card")
        if value == 0 == default:
            return 0
        return parse_size(str(value)[:40], f"{self._path}, {name}")

    def _shard(self, size: int, what: str) -> int:
        if size % self._tp:
            raise InputError(f"{self._path}: --tp {self._tp} does not divide its {size} {what}")
        return size // self._tp

    def has_bias(self, name: str) -> bool:
        if name in _BIASED.get(self._type, ()):
            return True
        if name.endswith(("up_proj", "down_proj")):
            return self.get("mlp_bias") is True
        is_output = name == "o_proj" and self._type != "glm4_moe"
        is_input = name in ("qkv_proj", "qkv_a_proj", "kv_a_proj")
        return (is_input or is_output) and self.get("attention_bias") is True

    def projections(self) -> Iterator[Projection]:
        yield from self._latent_attention() if self.get("kv_lora_rank") else self._attention()
        sparse = self._sparse_layers()
        if dense := self._layers - sparse:
            yield from self._mlp("", self._size("intermediate_size", 4 * self._hidden), dense)
        if sparse:
            yield from self._experts(sparse)
        padded = -(-self._size("vocab_size") // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        yield Projection("lm_head", self._shard(padded, "padded tokens"), self._hidden, 1)

    def _attention(self) -> Iterator[Projection]:
        all_heads = self._size("num_attention_heads")
        width = self._size("head_dim", self._hidden // all_heads)
        heads = self._shard(all_heads, "attention heads")
        shared = self._size("num_key_value_heads", all_heads)
        # With fewer key heads than GPUs, each GPU holds a copy of one.
        key_heads = 1 if self._tp % shared == 0 else self._shard(shared, "key-value heads")
        yield Projection("qkv_proj", (heads + 2 * key_heads) * width, self._hidden, self._layers)
        yield Projection("o_proj", self._hidden, heads * width, self._layers)

    def _latent_attention(self) -> Iterator[Projection]:
        heads = self._shard(self._size("num_attention_heads"), "attention heads")
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        queries, keys = self._size("q_lora_rank", 0), self._size("kv_lora_rank")
        value = self._size("v_head_dim")
        first, second = ("qkv_a_proj", "q_b_proj") if queries else ("kv_a_proj", "q_proj")
        for name, N, K in (
            (first, queries + keys + rotary, self._hidden),
            (second, heads * (plain + rotary), queries or self._hidden),
            ("kv_b_proj", heads * (plain + value), keys),
            ("o_proj", self._hidden, heads * value),
        ):
            yield Projection(name, N, K, self._layers)

    def _mlp(self, prefix: str, width: int, layers: int) -> Iterator[Projection]:
        is_gated = self._type.startswith("gemma") or self.get("hidden_act") in ("silu", None)
        own = self._shard(width, "intermediate columns")
        name = "gate_up_proj" if is_gated else "up_proj"
        yield Projection(prefix + name, own * (1 + is_gated), self._hidden, layers)
        yield Projection(prefix + "down_proj", self._hidden, own, layers)

    def _sparse_layers(self) -> int:
        if not self._size("num_experts", 0):
            return 0
        listed = self.get("mlp_only_layers")
        dense = self._size("first_k_dense_replace", 0) + (
            len(listed) if type(listed) is list else 0
        )
        return max(0, self._layers // self._size("decoder_sparse_step", 1) - dense)

    def _experts(self, layers: int) -> Iterator[Projection]:
        warn(f"{self._path}: its routed experts are left out, as they run as one grouped GEMM")
        yield Projection("router", self._size("num_experts"), self._hidden, layers)
        if self._size("shared_expert_intermediate_size", 0):
            yield Projection("shared_gate", 1, self._hidden, layers)
        shared = self._size("n_shared_experts", 0) * self._size("moe_intermediate_size", 0)
        yield from self._mlp(
            "shared_", self._size("shared_expert_intermediate_size", shared), layers
        )
