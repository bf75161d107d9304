"""Finding the tensors in arguments, and the memory that they cover."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a value, in order: also inside containers, descriptors and `reinterpret`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{name}[{key}]")
    elif isinstance(base := getattr(value, "base", None), torch.Tensor):
        yield name, base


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
