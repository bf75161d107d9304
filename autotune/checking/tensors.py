"""Finds the tensors inside a call's arguments, and describes the memory that they cover.

Each value has a *path*, such as `state.sums[0]`, which names it in messages and in the store.
"""

import enum
import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.fingerprint import EVERY_FIELD, Names, digest, members

FP4, E8M0 = MX_DTYPES = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
"""The microscaling types of values and of scales. torch stores them but cannot compute on them."""
E8M0_NAN = 255

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def walk(
    value: Any, path: str = "", names: Names = frozenset(), words: Names | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a value and everything inside it, each with its path.

    Only the attributes in `names` are followed. If `words` is given, any other dictionary key may
    be the caller's data, so the path shows only its digest.
    """
    return _walk(value, path, names, words, set())


def _walk(
    value: Any, path: str, names: Names, words: Names | None, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    yield path, value
    if is_leaf(value) or id(value) in seen:
        return
    seen.add(id(value))
    is_container = isinstance(value, tuple | list | dict | set | frozenset)
    for key, member in members(value, names).items():
        is_shown = words is None or isinstance(key, int | enum.Enum) or key in words
        step = f"[{key if is_shown else digest(repr(key))[:8]}]" if is_container else f".{key}"
        yield from _walk(member, path + step, names, words, seen)
    if is_container:  # A container that is passed twice counts twice.
        seen.remove(id(value))


def is_leaf(value: Any) -> bool:
    """Return whether `walk` treats a value as a whole, and does not look inside it."""
    if isinstance(value, torch.Tensor | int | float | str | enum.Enum | None):
        return True
    is_library_value = type(value).__module__.startswith(("triton.", "numpy"))
    is_code = callable(value) and hasattr(value, "__name__")
    return is_library_value or is_code or isinstance(value, torch.dtype)


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def is_constant(value: Any) -> bool:
    """Return whether a value holds neither a tensor nor anything mutable."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_leaf(value) and tensor_of(value) is None


def tensor_of(value: Any) -> torch.Tensor | None:
    """Return the tensor that a value is, or that a descriptor or `triton.reinterpret` wraps."""
    if isinstance(value, torch.Tensor):
        return value
    base = getattr(value, "__dict__", {}).get("base")
    return base if isinstance(base, torch.Tensor) else None


def tensors_in(value: Any, path: str = "", names: Names = frozenset()) -> dict[str, torch.Tensor]:
    found = ((at, tensor_of(member)) for at, member in walk(value, path, names))
    return {at: tensor for at, tensor in found if tensor is not None}


def returned_tensors(value: Any, path: str) -> dict[str, torch.Tensor]:
    """Return the tensors in a function's result, of which the caller may read any field."""
    return tensors_in(value, path, EVERY_FIELD)


def argument_of(path: str) -> str:
    """Return `xs` for `xs[0]`, and `state` for `state.total`."""
    return path.partition("[")[0].partition(".")[0]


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
    """Return the address of the allocation that a tensor is a view of."""
    if tensor.is_meta:  # Every meta tensor is at address 0.
        return int(tensor.untyped_storage()._cdata)
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def whole_allocation(tensor: torch.Tensor) -> torch.Tensor:
    """Return all the bytes of the allocation that a tensor is a view of."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def rebased(view: torch.Tensor, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the view that lies in `target` as `view` lies in `source`, unknown to autograd."""
    offset = view.data_ptr() - source.data_ptr() + target.data_ptr() - allocation_of(target)
    place = offset // view.element_size(), view.shape, view.stride()
    return target.new_empty(0, dtype=view.dtype).set_(target.untyped_storage(), *place)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, which can be copied and compared exactly whatever its dtype."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    # Some builds of torch cannot clone a strided tensor of an MX type.
    return bits(tensor).clone().view(tensor.dtype) if tensor.dtype in MX_DTYPES else tensor.clone()


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with zeros and NaN in the same places, in a dtype that torch computes on."""
    if tensor.dtype == FP4:
        return (tensor.view(torch.uint8) & 0x77).float()  # The mask drops both sign bits.
    if tensor.dtype == E8M0:  # This type has no zero, so its least scale counts as one.
        codes = tensor.view(torch.uint8)
        return codes.float().masked_fill_(codes == E8M0_NAN, torch.nan)
    return tensor.float() if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def layout_of(tensor: torch.Tensor) -> str:
    """Describe a tensor's dtype and the order of its dimensions in memory, but not its sizes."""
    strides = tensor.stride()
    axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    order = sorted(axes, key=lambda axis: -strides[axis])
    if order == axes:
        layout = "row-major"
    else:
        layout = "column-major" if tensor.ndim == 2 else "order " + ",".join(map(str, order))
    if order and strides[order[-1]] != 1 and 1 not in strides:
        layout += ", strided"
    return f"{str(tensor.dtype).removeprefix('torch.')} {tensor.ndim}D {layout}"


class LiveTensors:
    """Finds the tensors that a kernel, such as a grouped GEMM, is given only by their addresses."""

    @cached_property
    def _spans(self) -> list[tuple[Span, torch.Tensor]]:
        """Every tensor that the garbage collector knows, the largest first."""
        spans = []
        for tensor in filter(is_plain_tensor, gc.get_objects()):
            if not tensor.is_meta:
                with suppress(RuntimeError):  # A sparse or a traced tensor has no address.
                    spans.append((Span.of(tensor), tensor))
        return sorted(spans, key=lambda pair: pair[0].start - pair[0].end)

    def addressed_by(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Return the tensors that integers point into, each named after one, as in `table[2]`."""
        found: dict[str, torch.Tensor] = {}
        tables = [table for name in arguments for table in _address_tables(name, arguments[name])]
        for path, addresses in tables:
            for span, tensor in self._spans:
                inside = (span.start <= addresses) & (addresses < span.end)
                if inside.any() and (name := f"{path}[{inside.argmax()}]") not in found:
                    if all(tensor is not other for other in found.values()):
                        tables += _address_tables(name, tensor)  # It may hold addresses too.
                    found[name] = tensor
        return found


def _address_tables(name: str, argument: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, value in walk(argument, name):
        if (tensor := tensor_of(value)) is not None and tensor.dtype in (torch.int64, torch.uint64):
            yield path, tensor.cpu().numpy().ravel()
        elif type(value) is int:
            yield path, np.array([value])
