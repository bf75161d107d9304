"""A baseline file: a config or a table of configs by size, in JSON or YAML."""

from pathlib import Path
from typing import Any

from autotune.errors import InputError, errors_at
from autotune.files.text import read_text
from autotune.files.yaml_nodes import compose, construct, errors_located
from autotune.space.values import decode

MAX_BYTES = 2**20

_TAGS = {"layout", "dtype", "torch_dtype"}


def read_baseline(path: Path) -> dict[Any, Any]:
    text = read_text(path, MAX_BYTES)
    with errors_located(path):
        content = construct(compose(text))
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no config, and no table of configs")
    with errors_at(path):
        return _decoded(content)


def _decoded(content: dict[Any, Any]) -> dict[Any, Any]:
    def is_config(value: Any) -> bool:
        return isinstance(value, dict) and _TAGS.isdisjoint(value)

    return {name: _decoded(v) if is_config(v) else decode(v) for name, v in content.items()}
