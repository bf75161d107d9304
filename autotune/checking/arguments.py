"""Finding the tensors, flags and other values inside a call's arguments."""

import enum
from collections.abc import Iterator
from typing import Any

import torch

from autotune.fingerprint import digest
from autotune.members import EVERY_FIELD, Names, members

_NO_NAMES: Names = frozenset()


def is_leaf(value: Any) -> bool:
    """Whether a value counts whole, rather than by its members."""
    if isinstance(value, torch.Tensor | int | float | str | enum.Enum | None):
        return True
    is_library_value = type(value).__module__.startswith(("triton.", "numpy"))
    is_code = callable(value) and hasattr(value, "__name__")
    return is_library_value or is_code or isinstance(value, torch.dtype)


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def is_constant(value: Any) -> bool:
    """Whether it holds no tensor, and nothing that could be edited."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_leaf(value) and tensor_of(value) is None


def walk(
    value: Any, path: str = "", names: Names = _NO_NAMES, words: Names | None = None
) -> Iterator[tuple[str, Any]]:
    """A value and all that it holds, each with a path such as `state.sums[0]`.

    Given `words`, a path shows only a digest of any other key, which may be the caller's data.
    """
    return _walk(value, path, names, words, set())


def _walk(
    value: Any, path: str, names: Names, words: Names | None, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    yield path, value
    if not is_leaf(value) and id(value) not in seen:
        seen.add(id(value))
        is_container = isinstance(value, tuple | list | dict | set | frozenset)
        for key, member in members(value, names).items():
            is_shown = words is None or isinstance(key, int | enum.Enum) or key in words
            step = f"[{key if is_shown else digest(repr(key))[:8]}]" if is_container else f".{key}"
            yield from _walk(member, path + step, names, words, seen)
        if is_container:  # One may be passed twice, and then counts twice.
            seen.remove(id(value))


def tensor_of(value: Any) -> torch.Tensor | None:
    """A tensor, or the one behind a descriptor or `triton.reinterpret`."""
    if isinstance(value, torch.Tensor):
        return value
    base = getattr(value, "__dict__", {}).get("base")
    return base if isinstance(base, torch.Tensor) else None


def tensors_in(value: Any, path: str = "", names: Names = _NO_NAMES) -> dict[str, torch.Tensor]:
    found = ((at, tensor_of(member)) for at, member in walk(value, path, names))
    return {at: tensor for at, tensor in found if tensor is not None}


def returned_tensors(value: Any, path: str) -> dict[str, torch.Tensor]:
    return tensors_in(value, path, EVERY_FIELD)


def argument_of(path: str) -> str:
    """`xs` for `xs[0]`, and `state` for `state.total`."""
    return path.partition("[")[0].partition(".")[0]
