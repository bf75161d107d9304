"""Finding the tensors that a kernel is given only by their addresses, as a grouped GEMM is.

The memory that a tensor covers, and its layout.

Finding the tensors, flags and other values inside a call's arguments.
"""

import enum
import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.checking import closeness as mx
from autotune.fingerprint import EVERY_FIELD, Names, digest, members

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


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    start: int
    end: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Span":
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        return cls(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


def allocation_of(tensor: torch.Tensor) -> int:
    """The address of the allocation that it is a view of."""
    if tensor.is_meta:  # All of those are at address 0.
        return int(tensor.untyped_storage()._cdata)
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def whole_allocation(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def view_like(
    tensor: torch.Tensor, source: torch.Tensor | None = None, target: torch.Tensor | None = None
) -> torch.Tensor:
    """The view of `target` that `tensor` is of `source`, or else the same view again.

    Autograd does not link it to any of them.
    """
    if source is None or target is None:
        source = target = tensor
    offset = tensor.data_ptr() - source.data_ptr() + target.data_ptr() - allocation_of(target)
    place = offset // tensor.element_size(), tensor.shape, tensor.stride()
    return target.new_empty(0, dtype=tensor.dtype).set_(target.untyped_storage(), *place)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Some builds of torch cannot copy a strided tensor of an MX type."""
    return bits(tensor).clone().view(tensor.dtype) if tensor.dtype in mx.DTYPES else tensor.clone()


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """For finding zeros and NaN. torch does little arithmetic on 8-bit floats."""
    if tensor.dtype in mx.DTYPES:
        return mx.mx_sizes(tensor)
    return tensor.float() if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def layout_of(tensor: torch.Tensor) -> str:
    """A tensor's dtype and the order of its dimensions in memory, whatever their sizes."""
    strides = tensor.stride()
    moving = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    order = sorted(moving, key=lambda axis: -strides[axis])
    if order == moving:
        layout = "row-major"
    else:
        layout = "column-major" if tensor.ndim == 2 else "order " + ",".join(map(str, order))
    if order and strides[order[-1]] != 1 and 1 not in strides:
        layout += ", strided"
    return f"{str(tensor.dtype).removeprefix('torch.')} {tensor.ndim}D {layout}"


class LiveTensors:
    """The program's tensors, as the garbage collector knows them when they are first needed."""

    @cached_property
    def _spans(self) -> list[tuple[Span, torch.Tensor]]:
        spans = []
        for tensor in filter(is_plain_tensor, gc.get_objects()):
            with suppress(RuntimeError):  # A sparse or a traced tensor has no address.
                spans += [] if tensor.is_meta else [(Span.of(tensor), tensor)]
        return sorted(spans, key=lambda pair: pair[0].start - pair[0].end)  # The largest first.

    def addressed_by(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each is named after the first integer that points into it, such as `table[2]`."""
        found: dict[str, torch.Tensor] = {}
        tables = [table for name in arguments for table in _tables(name, arguments[name])]
        for path, addresses in tables:
            for span, tensor in self._spans:
                inside = (span.start <= addresses) & (addresses < span.end)
                if inside.any() and (name := f"{path}[{inside.argmax()}]") not in found:
                    is_new = all(tensor is not other for other in found.values())
                    found[name] = tensor
                    tables += _tables(name, tensor) if is_new else ()  # It may hold addresses too.
        return found


def _tables(name: str, argument: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, value in walk(argument, name):
        if (tensor := tensor_of(value)) is not None and tensor.dtype in (torch.int64, torch.uint64):
            yield path, tensor.cpu().numpy().ravel()
        elif type(value) is int:
            yield path, np.array([value])
