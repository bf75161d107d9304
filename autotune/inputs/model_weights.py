"""A language model's matrices, as `transformers` builds them on the meta device.

Only the classes that `transformers` ships are used. No code of a model's own is ever run.
"""

import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError, describe_error

MODEL_KEYS = {"model_type", "architectures", "num_attention_heads"}
"""A JSON file with any of these keys is a model's config."""
MAX_LAYERS = 1000
WHERE_ELSE = "the server's log or `autotune profile` shows what it runs"

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_BUILT_AS = {"kimi_k2": "deepseek_v3"}
_INFINITY = re.compile(r'\{"__float__": "Infinity"\}|"Infinity"')
_WHOLE_SIZE = re.compile(
    r'((?:size|heads|layers|experts|per_tok|dim|rank)": )"?(\d+)(?:\.0|")(?=[,}])'
)
"""Such as 4096.0 or "4096", which an editor may leave and `transformers` refuses."""
_EXPERTS_WIDTH = re.compile(r"\w*(expert|moe)_\w*(hidden|intermediate|latent)_size")


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    fields: dict[str, Any]

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The fields, after those of the text part if the model is multimodal."""
        parts = [self.fields]
        for name in _TEXT_PARTS:
            if isinstance(inner := parts[0].get(name), dict):
                parts.insert(0, inner)
        return parts

    def get(self, *names: str) -> Any:
        values = (part.get(name) for part in self.parts for name in names)
        return next((value for value in values if value is not None), None)


class Weight(NamedTuple):
    layer: int | None
    """None if it stands outside the layers."""
    name: str
    """Its path within the layer, such as `self_attn.q_proj`."""
    shape: tuple[int, ...]
    """A matrix is N by K."""
    has_bias: bool
    head_size: int | None
    """That of the attention which it belongs to."""


def build(config: ModelConfig) -> tuple[dict[str, Any], list[Weight]]:
    """Return the text model's fields, with its family's defaults, and its weights."""
    if find_spec("transformers") is None:
        raise InputError(f"reading {config.path} needs `pip install transformers`")
    counts = (str(part.get(name)) for part in config.parts for name in _LAYER_COUNTS)
    if any(count.isdecimal() and int(count) > MAX_LAYERS for count in counts):
        raise InputError(f"{config.path} has more than the limit of {MAX_LAYERS:,} layers")
    try:
        with _quietly_and_without_hub_kernels():
            text = _text_config(config)
            weights = [*_weights_of(_on_meta_device(text))]
        # A multimodal family ignores the sizes of a config that has no text part.
        for key in ("hidden_size", "vocab_size"):
            if (size := config.parts[0].get(key)) and float(size) != getattr(text, key):
                raise InputError(f"it ignores the {key}")
        # A model with code of its own may have a size that its relative here does not read.
        if any(weight.name.endswith("experts.down_proj") for weight in weights):
            sizes = {size for weight in weights for size in weight.shape}
            for key, size in config.parts[0].items():
                if type(size) is int and size not in (0, *sizes) and _EXPERTS_WIDTH.fullmatch(key):
                    raise InputError(f"no weight has its {key}")
    except Exception as error:
        cause = error if isinstance(error, InputError) else describe_error(error)
        builder = f"transformers {import_module('transformers').__version__}"
        raise InputError(f"{builder} cannot build {config.path} ({cause}); {WHERE_ELSE}") from None
    fields = vars(text) | {name: vars(text).get(own) for name, own in text.attribute_map.items()}
    return fields | {"model_type": text.model_type}, weights


@contextmanager
def _quietly_and_without_hub_kernels() -> Iterator[None]:
    """Hide the package `kernels`, through which a model could download code and run it."""
    modules: dict[str, Any] = sys.modules
    hidden, modules["kernels"] = modules.get("kernels"), None
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
        del modules["kernels"]
        modules |= {"kernels": hidden} if hidden else {}


def _text_config(config: ModelConfig) -> Any:
    classes = import_module("transformers").CONFIG_MAPPING
    for part in config.parts:
        family = _BUILT_AS.get(family := str(part.get("model_type")), family)
        if family in classes:
            written = _INFINITY.sub("Infinity", _WHOLE_SIZE.sub(r"\1\2", json.dumps(part)))
            whole = classes[family](**json.loads(written) | {"model_type": family})
            if whole.is_encoder_decoder:
                raise InputError("it has an encoder, and only decoders are read")
            return whole.get_text_config(decoder=True)
    raise InputError(f"it has no model_type {config.get('model_type')}")


def _on_meta_device(text: Any) -> Any:
    text._attn_implementation = "eager"  # The config may name one that is not installed.
    kind = import_module("transformers").MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None)
    if kind is None:  # The text part of a multimodal model has a class beside its config's.
        module = import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
        models = (each for name, each in vars(module).items() if name.endswith("TextModel"))
        kind = next(each for each in models if getattr(each, "config_class", None) is type(text))
    with import_module("torch").device("meta"):
        return kind(text)


def _weights_of(model: Any) -> Iterator[Weight]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    has_bias = getattr(head, "bias", None) is not None
    yield Weight(None, "lm_head", tuple(embedding.weight.shape), has_bias, None)
    for path, weight in model.base_model.named_parameters():
        module = model.base_model.get_submodule(path.rpartition(".")[0])
        kind, path = type(module).__name__, path.removesuffix(".weight")
        is_matrix = weight.ndim > 1 and weight.numel() and not re.search("Embedding|Conv1d", kind)
        if is_matrix and module is not head:
            owner = model.base_model.get_submodule(path.rpartition(".")[0])
            head_size = getattr(owner, "head_dim", None) or getattr(owner, "head_size", None)
            shape = tuple(weight.T.shape if kind == "Conv1D" else weight.shape)  # GPT-2's linear.
            inside = re.search(r"\b(?:layers|h)\.(\d+)\.(.+)", path)
            layer, name = (int(inside[1]), inside[2]) if inside else (None, path)
            yield Weight(layer, name, shape, getattr(module, "bias", None) is not None, head_size)
