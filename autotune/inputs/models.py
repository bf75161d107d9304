"""The GEMMs that one GPU runs for a language model.

`model_weights` gives the model's true matrices, and `quantisation` says how each is stored. What is
left is the server's own: `Model` fuses them and divides them between the GPUs, as vLLM does.
`scripts/check_models.py` compares the result with the models that vLLM builds.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from autotune.errors import InputError, warn
from autotune.inputs.gemm import QUANTS
from autotune.inputs.model_weights import WHERE_ELSE, ModelConfig, Weight, build
from autotune.inputs.quantisation import Quantisation, Scheme
from autotune.inputs.rows import ReadOptions, ShapeRow

VOCABULARY_MULTIPLE = 64

_CHECKED_FAMILIES = re.compile(
    "(llama4?|mistral4?|ministral3|mixtral|phi3?|granite|olmo[23e]|cohere|gpt(2|_neox|_oss)|opt"
    "|starcoder2|gemma[234]?|qwen2(_moe)?|qwen3(_5|_vl|_next)?(_moe)?|minimax_m(2|3_vl)|nemotron_h"
    "|deepseek_v(2|3|32|4)|glm(4_moe(_lite)?|_moe_dsa))(_text)?"
)
_FUSED_OTHERWISE = ("gpt_bigcode", "hrm_text", "inkling2", "laguna", "minicpm3")

_Split = Literal["N", "K", "keys", "qkv", "whole", "16-bit"]
"""What the GPUs divide. With fewer key heads than GPUs, each GPU has a copy of one head. Each has
all of a `whole` or `16-bit` weight, and the latter is never quantised."""

_ATTENTION = r"(self_att\w+|attention|attn|mixer)\."
_MLP, _SHARED = r"((mlp|feed_forward|mixer)\.)?", r"(\w+\.shared_experts?|shared_mlp)\."
_ROLES: dict[str, tuple[str, _Split] | None] = {
    _ATTENTION + "q_proj": ("qkv_proj", "N"),
    _ATTENTION + "(qkv_proj|query_key_value|c_attn)": ("qkv_proj", "qkv"),
    _ATTENTION + "([kv]_proj|indexer.q_proj)": ("qkv_proj", "keys"),
    _ATTENTION + "indexer.k_proj": ("qkv_proj", "whole"),
    r"(self_att\w+|attention|attn)\.(o_proj|o_b_proj|out_proj|dense|c_proj)": ("o_proj", "K"),
    "mixer.o_proj": ("o_proj", "K"),
    "self_attn.(q_a_proj|kv_a_proj_with_mqa|kv_proj)": ("qkv_a_proj", "whole"),
    "self_attn.q_b_proj": ("q_b_proj", "N"),
    "self_attn.kv_b_proj": ("kv_b_proj", "N"),
    ".*indexer.(wq_b|q_b_proj)": ("indexer_q_proj", "whole"),
    ".*indexer.(wk|(scorer.)?weights_proj)": ("indexer_k_proj", "16-bit"),
    ".*indexer.(kv|gate)_proj": ("indexer_compressor", "16-bit"),
    ".*compressor.(kv|gate)_proj": ("compressor", "16-bit"),
    "linear_attn.in_proj_(qkvz?|z)": ("in_proj_qkvz", "N"),
    "linear_attn.in_proj_(ba?|a)": ("in_proj_ba", "N"),
    "mixer.in_proj": ("in_proj", "N"),
    "(linear_attn|mixer).out_proj": ("out_proj", "K"),
    _MLP + "(gate_proj|up_proj|gate_up_proj|w[13]|fc1|fc_in|c_fc|dense_h_to_4h)": ("up_proj", "N"),
    _MLP + "(down_proj|w2|fc2|fc_out|c_proj|dense_4h_to_h)": ("down_proj", "K"),
    _SHARED + "(gate_proj|up_proj|gate_up_proj)": ("shared_up_proj", "N"),
    _SHARED + "down_proj": ("shared_down_proj", "K"),
    r"(\w+\.)?(gate|router|router.proj|router.gate)": ("router", "16-bit"),
    "mlp.shared_expert_gate": ("shared_gate", "16-bit"),
    "mixer.fc1_latent_proj": ("to_latent_proj", "whole"),
    "mixer.fc2_latent_proj": ("from_latent_proj", "whole"),
    "per_layer_input_gate": ("per_layer_input_gate", "whole"),
    "per_layer_projection": ("per_layer_projection", "whole"),
    "per_layer_model_projection": ("per_layer_model_projection", "N"),
    r"(\w+\.)?experts\.(gate_up|up|down)_proj|.*(bias|hc.fn|hc_fn|o_a_proj)|lm_head": None,
}
"""The projection that each weight becomes part of. None is for what is no plain GEMM of a layer."""
_NAMED_ALONE = ("q_proj", "kv_a_proj_with_mqa")


class Projection(NamedTuple):
    name: str
    N: int
    K: int
    scheme: Scheme | None
    has_bias: bool = False


class Mixture(Struct, frozen=True):
    """A layer's experts, or one GPU's share of them."""

    width: int
    scheme: Scheme | None
    among: int
    """How many experts the router chooses from, on all GPUs."""
    shared: int = 0
    """How many of them take every token."""
    is_gated: bool = True


class Model:
    """The weights that one of `tp` GPUs holds."""

    def __init__(self, config: ModelConfig, tp: int, is_expert_parallel: bool = False) -> None:
        self.config, self.tp, self.is_expert_parallel = config, tp, is_expert_parallel
        self.quantisation = Quantisation(config)
        fields, self.weights = build(config)
        self.family: str = fields["model_type"]
        self.dtype = "float16" if config.get("dtype", "torch_dtype") == "float16" else "bfloat16"
        """By default, servers run a float32 checkpoint in 16 bits."""
        if self.family.startswith(_FUSED_OTHERWISE):
            raise InputError(f"vLLM fuses {self.family} in a way of its own; {WHERE_ELSE}")
        if not _CHECKED_FAMILIES.fullmatch(self.family):
            warn(f"servers are assumed to fuse and divide {self.family} as usual; {WHERE_ELSE}")
        for name in ("num_attention_heads", "linear_num_key_heads", "n_groups"):
            self.shard(fields.get(name) or 0, name.replace("num_", "").replace("_", " "))
        names = "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"
        self.topk: int = next(filter(None, map(fields.get, names)), 0)
        self._query_heads: int = fields.get("num_attention_heads") or 0

        self.projections = Counter[Projection]()
        """How many layers have each. The last is `lm_head`."""
        self.experts: dict[Mixture, int] = {}
        """Each kind, with its K. They are undivided, as each server divides them in its own way."""
        for block in self._known_blocks():
            self.projections.update(self._fused(block))
            self.experts.update(self._experts_in(block))
        if not self.projections:
            raise InputError(f"{config.path}: no layer of {self.family} is known; {WHERE_ELSE}")
        (tokens, K), has_bias = self.weights[0].shape, self.weights[0].has_bias
        N = self.shard(-(-tokens // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE, "padded tokens")
        self.projections[Projection("lm_head", N, K, None, has_bias)] = 1

    def shard(self, size: int, what: str) -> int:
        if size % self.tp:
            path = self.config.path
            raise InputError(f"{path}: --tp {self.tp} does not divide its {size} {what}")
        return size // self.tp

    def _known_blocks(self) -> Iterator[list[Weight]]:
        """Yield each attention, MLP or the like. An unknown weight may be fused with any in it."""
        blocks, unknown = defaultdict[object, list[Weight]](list), dict[str, str]()
        for weight in self.weights:
            blocks[weight.layer, weight.name.partition(".")[0]].append(weight)
        for block in blocks.values():
            if strange := [weight.name for weight in block if _pattern_of(weight) is None]:
                unknown.setdefault(strange[0].partition(".")[0], strange[0])
            else:
                yield block
        for part, name in unknown.items():
            cause = f"we do not know how servers run {name}"
            warn(f"{self.config.path}: its {part} is left out, as {cause}; {WHERE_ELSE}")

    def _fused(self, block: list[Weight]) -> Iterator[Projection]:
        parts = defaultdict[str, list[tuple[Weight, _Split]]](list)
        for weight in block:
            if role := _ROLES[_pattern_of(weight) or ""]:
                parts[role[0]].append((weight, role[1]))
        named = {weight.name: weight for weight in block}
        if "self_attn.k_proj" in named and "self_attn.v_proj" not in named:  # Keys serve as values.
            parts["qkv_proj"].append((named["self_attn.k_proj"], "keys"))

        def rows(weight: Weight, split: _Split) -> int:
            N, keys = weight.shape[0], named.get(weight.name.replace("v_proj", "k_proj"), weight)
            if split not in ("keys", "qkv") or not (size := weight.head_size):
                is_divided = split in ("N", "keys", "qkv")
                return self.shard(N, f"rows of {weight.name}") if is_divided else N
            queries = self._query_heads * size if split == "qkv" else 0
            heads = (keys.shape[0] - queries) // (2 * size if queries else size) or 1
            own = self.shard(heads, "key-value heads") if self.tp % heads else 1
            return queries // self.tp + (N - queries) // heads * own

        for name, [(first, split), *others] in parts.items():
            N, K = sum(rows(*part) for part in parts[name]), first.shape[1]
            if name.endswith("up_proj") and (others or "gate" in first.name):
                name = name.replace("up_proj", "gate_up_proj")
            elif not others and (leaf := first.name.rpartition(".")[2]) in _NAMED_ALONE:
                name = leaf.removesuffix("_with_mqa")
            K = self.shard(K, f"columns of {first.name}") if split == "K" else K
            scheme = None if split == "16-bit" else self.quantisation.scheme_of(first)
            yield Projection(name, N, K, scheme, first.has_bias)

    def _experts_in(self, block: list[Weight]) -> Iterator[tuple[Mixture, int]]:
        stacks = {each.name.rpartition(".")[2]: each for each in block if len(each.shape) == 3}
        if down := stacks.get("down_proj"):
            (number, K, width), gate_up = down.shape, stacks.get("gate_up_proj")
            if gate_up and gate_up.shape[1] != 2 * width:  # Some families transpose them.
                K, width = width, K
            if not self.topk or type(self.topk) is not int:
                raise InputError(f"{self.config.path} does not give num_experts_per_tok")
            scheme = self.quantisation.scheme_of(down)
            yield Mixture(width, scheme, number, is_gated=gate_up is not None), K


def _pattern_of(weight: Weight) -> str | None:
    return next((pattern for pattern in _ROLES if re.fullmatch(pattern, weight.name)), None)


DEFAULT_BATCHES = (1, 16, 256, 2048)
MOST_SEQUENCES = 1024
"""vLLM's default limit for one step. It computes logits for about one token of each sequence."""
MOST_SKINNY_TOKENS = 5


def model_rows(config: ModelConfig, options: ReadOptions) -> Iterator[ShapeRow]:
    path, model = config.path, Model(config, options.tp)
    options.has_read_a_model = True
    if model.experts:
        warn(f"{path}: its routed experts are left out, as they run as one grouped GEMM")
    schemes = {each.scheme for each in model.projections if not options.dtype}
    if unlisted := sorted({scheme.weights for scheme in schemes if scheme and not _quant(scheme)}):
        kinds = " and ".join(unlisted)
        warn(f"{path}: the library reads no {kinds} weights, so they are listed in 16 bits")
    dtype = options.dtype or ("fp16" if model.dtype == "float16" else "")
    batches = options.batches or DEFAULT_BATCHES
    if min(batches) <= MOST_SKINNY_TOKENS:
        warn(
            f"{path}: on ROCm, vLLM runs 16-bit GEMMs of up to {MOST_SKINNY_TOKENS} tokens, and on "
            "gfx950 some of 10 to 128, with its own skinny kernels and not with hipBLASLt, unless "
            "VLLM_ROCM_USE_SKINNY_GEMM=0"
        )
    for tokens in batches:
        is_prefill = bool(options.batches) and tokens > MOST_SEQUENCES
        for (name, N, K, scheme, has_bias), count in model.projections.items():
            quant = "" if options.dtype else _quant(scheme)
            # After the other kinds, servers add a bias in a step of its own.
            bias = has_bias and quant in ("", "fp8", "fp8_row")
            sizes = {"M": tokens, "name": name, "N": N, "K": K, "count": count}
            fields = sizes | {"quant": quant, "bias": bias, "dtype": dtype}
            if not (is_prefill and name == "lm_head"):
                yield ShapeRow(f"{path}, {name}", {key: str(fields[key]) for key in fields})


def _quant(scheme: Scheme | None) -> str:
    if scheme is None or not scheme.quantises_inputs or scheme.weights not in QUANTS:
        return ""
    if scheme.weights == "fp8" and scheme.block:
        return "fp8_{}x{}".format(*scheme.block)
    return "fp8_row" if scheme.weights == "fp8" and scheme.is_per_channel else scheme.weights
