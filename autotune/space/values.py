"""Configs and their values as plain data, for YAML, the store and the terminal.

An axis may hold dtypes, functions or Gluon layouts. `encode` turns each into JSON data, and two
values count as equal when their data is.
"""

import dataclasses
import enum
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

from autotune.errors import InputError, describe_error, unknown_name
from autotune.fingerprint import fingerprint
from autotune.targets import KNOBS

Data = dict[str, Any]
"""Names and their encoded values, such as a config or a key."""

_LAYOUT_HOMES = ("language", "language.amd")
_to_sorted_json = json.JSONEncoder(sort_keys=True).encode


def encode(value: Any) -> Any:
    """Return a value as JSON data that is equal in every process."""
    if value is None or type(value) in (bool, int, str):
        return value
    kind = type(value)
    home = kind.__module__.partition(".")[0]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, enum.Enum):
        return {"object": f"{kind.__name__}.{value.name}"}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if home == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
        return encode(value.item())
    if home == "triton" and kind.__name__ == "constexpr":
        return encode(value.value)
    if home == "triton" and kind.__name__ == "dtype":
        return {"dtype": value.codegen_name()}
    if home == "torch" and kind.__name__ == "dtype":
        return {"torch_dtype": str(value).removeprefix("torch.")}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        tag = "layout" if home == "triton" else "object"
        return {tag: kind.__name__, **{name: encode(getattr(value, name)) for name in fields}}
    if callable(value) and hasattr(value, "__name__"):
        return {"function": value.__name__, "code": fingerprint(value)}
    return {"object": re.sub(r" at 0x[0-9a-f]+", "", repr(value))}


def decode(data: Any) -> Any:
    """Build the value that a YAML file means. Of objects, only dtypes and layouts can be built."""
    if isinstance(data, list):
        return tuple(decode(item) for item in data)
    if not isinstance(data, dict):
        return data
    if "layout" in data:
        return _layout(**{str(name): field for name, field in data.items()})
    for tag, library in (("dtype", "triton.language"), ("torch_dtype", "torch")):
        if set(data) == {tag}:
            module = import_module(library)
            members = vars(module).items()
            dtypes = {name: value for name, value in members if isinstance(value, module.dtype)}
            return _pick(tag, data[tag], dtypes)
    raise InputError(f"{data!r} is no value; a mapping must hold dtype, torch_dtype or layout")


def _layout(layout: Any, **fields: Any) -> Any:
    modules = [import_module(f"triton.experimental.gluon.{home}") for home in _LAYOUT_HOMES]
    members = (member for module in modules for member in vars(module).items())
    classes = {name: value for name, value in members if name.endswith("Layout")}
    build = _pick("layout", layout, classes)
    arguments = {
        name: decode(value) if isinstance(value, dict) else value for name, value in fields.items()
    }
    try:
        return build(**arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"cannot build {layout}: {describe_error(error)}") from None


def _pick(what: str, name: Any, choices: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in choices:
        raise InputError(unknown_name(what, name, choices))
    return choices[name]


def canonical(data: Any) -> str:
    """Write encoded data as text that tells `1` from `True` and `"1"`."""
    return _to_sorted_json(data)


def text_of(value: Any) -> str:
    """Return a text that two values share exactly when the store takes them for the same."""
    return canonical(encode(value))


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({text_of(value): value for value in values}.values())


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {axis: value for axis, value in after.items() if before.get(axis, ...) != value}


def show(data: Any) -> str:
    """Write encoded data for a person to read. A mapping becomes `A=1 B=2`."""
    if isinstance(data, dict):
        return " ".join(f"{name}={_show_value(value)}" for name, value in data.items())
    return _show_value(data)


def _show_value(data: Any) -> str:
    if isinstance(data, dict) and data:
        name, *fields = (_show_value(value) for value in data.values())
        return f"{name}({','.join(fields)})" if fields and "function" not in data else name
    if isinstance(data, list):
        return f"[{','.join(map(_show_value, data))}]"
    return str(data) or "''"


class Point(Mapping[str, Any]):
    """A config: one value for each axis. A point is hashable even when its values are not."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self.data = {axis: encode(value) for axis, value in values.items()}
        self.text = canonical(self.data)

    def __getitem__(self, axis: str) -> Any:
        return self._values[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, Point) else self._values == other

    def __repr__(self) -> str:
        return show(self.data)


QUORUM = 3
"""It takes this many configs that agree to outvote another."""


def tile_of(config: Data) -> Data:
    """Return a config's tile: the part that the kernel's code can see, without compiler knobs."""
    return {axis: value for axis, value in config.items() if axis not in {*KNOBS, "pre_hook"}}


def tiles_in(configs: Collection[Data]) -> set[str]:
    return {canonical(tile_of(config)) for config in configs}


def outvotes(voters: Collection[Data], others: Collection[Data]) -> bool:
    """Whether the configs that agree on one output outvote those that give another.

    Configs of one tile tend to err alike, so more distinct tiles win. Among configs of the same
    tiles, more configs win.
    """
    ours, theirs = tiles_in(voters), tiles_in(others)
    is_ahead = len(voters) > len(others) if ours == theirs else len(ours) > len(theirs)
    return is_ahead and len(voters) >= QUORUM
