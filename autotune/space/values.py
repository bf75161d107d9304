"""Configs and keys as plain data, for YAML, the store and the terminal.

An axis may hold dtypes, functions or Gluon layouts. `encode` turns each into JSON data, and two
values count as equal when their data is.

A key is the values of a call that decide which config it gets. A bucket is a range of a key's
values that share one winner. The distance between two keys picks the stored winners that a new
search starts from.
"""

import bisect
import dataclasses
import enum
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, TypeGuard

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
        return " ".join(f"{name}={show_value(value)}" for name, value in data.items())
    return show_value(data)


def show_value(data: Any) -> str:
    if isinstance(data, dict) and data:
        name, *fields = (show_value(value) for value in data.values())
        return f"{name}({','.join(fields)})" if fields and "function" not in data else name
    if isinstance(data, list):
        return f"[{','.join(map(show_value, data))}]"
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


Bucket = str | Iterable[int] | Callable[[Any], Any]

WARM_STARTS = 4
"""How many of the nearest shapes' winners a search begins with."""


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_pow2(value: int) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def bucket_function(name: str, bucket: Bucket) -> Callable[[Any], Any]:
    """Return the function that maps a value of argument `name` to its bucket."""
    if callable(bucket):
        return bucket
    if isinstance(bucket, str) and bucket == "pow2":
        return next_pow2
    bounds: list[Any] = list(bucket) if isinstance(bucket, Iterable) else []
    if not bounds or not all(is_number(bound) for bound in bounds):
        raise InputError(
            f"the bucket of {name} must be 'pow2', a list of upper bounds or a function, "
            f"not {bucket!r}"
        )
    bounds.sort()
    # Values past the last bound share one bucket, so that retuning stays bounded.
    labels = [*bounds, bounds[-1] + 1]
    return lambda value: labels[bisect.bisect_left(bounds, value)]


def sizes_across(bucket: Callable[[Any], Any], size: int, count: int = 8) -> list[int]:
    """Pick other sizes from all over a size's bucket, largest first, within a factor of two."""
    own = bucket(size)
    below, above = range(-(-size // 2), size + 1), range(size, 2 * size + 1)
    low = below[bisect.bisect_left(below, True, key=lambda other: bucket(other) == own)]
    high = above[bisect.bisect_left(above, True, key=lambda other: bucket(other) != own) - 1]
    spread = (high - (high - low + 1) * step // count for step in range(count))
    return [other for other in dict.fromkeys(spread) if other != size]


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Count the doublings between two keys. Any other difference counts as one doubling."""
    total = 0.0
    for name in one.keys() | other.keys():
        ours, theirs = one.get(name), other.get(name)
        if is_number(ours) and is_number(theirs) and ours > 0 and theirs > 0:
            total += abs(math.log2(ours / theirs))
        else:
            total += ours != theirs
    return total


def holds_sizes(key: Mapping[str, Any], sizes: Mapping[str, int]) -> bool:
    """Whether a key has these sizes. Letter case is ignored, unless the key has the exact name."""
    by_lowercase = {name.lower(): value for name, value in key.items()}
    return all(key.get(n, by_lowercase.get(n.lower())) == size for n, size in sizes.items())
