"""The memory that a tensor covers, and its layout."""

from typing import NamedTuple

import torch

from autotune.checking import mx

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
        return mx.sizes(tensor)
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
