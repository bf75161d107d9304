"""A model as a list of shapes: each projection at each batch size."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.errors import warn
from autotune.inputs.entry import Entry
from autotune.inputs.models.config import ModelConfig
from autotune.inputs.models.families import has_bias
from autotune.inputs.models.model import Model

DEFAULT_BATCHES = (1, 16, 256, 2048)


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


def model_entries(config: ModelConfig, serving: Serving) -> Iterator[Entry]:
    path, model = config.path, Model(config, serving.tp)
    projections = [*model.projections(), *model.head()]
    if config.get("quantization_config"):
        warn(f"{path}: the model is quantised, and its GEMMs are listed as if it were not")
    if model.sparse_layers:
        warn(f"{path}: its routed experts are left out, as they run as one grouped GEMM")
    serving.models += 1
    dtype = serving.dtype or ("fp16" if config.get("dtype") == "float16" else "")
    for tokens in serving.batches:
        for name, N, K, layers in projections:
            fields = {"name": name, "M": tokens, "N": N, "K": K, "count": len(layers) or 1}
            fields |= {"dtype": dtype, "bias": has_bias(config, name)}
            yield Entry(f"{path}, {name}", {key: str(value) for key, value in fields.items()})
