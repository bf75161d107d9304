"""The caller's tensors during trials: saved before their first write, and restored after each."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from autotune.runtime.tensors import Span

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MARK = -11  # Any bits will do: an element counts as skipped only if it keeps two different values.

_WORKING_COPIES = 12
"""Room, in copies of an output, that saving and comparing it may take on the device."""


@dataclass(frozen=True)
class Output:
    """What one launch left in a tensor."""

    values: torch.Tensor
    written: torch.Tensor
    skipped: int | None = None
    """How many elements kept a stale value, which could be right by luck. None if unknowable."""

    def copy(self) -> "Output":
        return Output(self.values.clone(), self.written, self.skipped)


class _Saved:
    """A tensor, seen through aliases that autograd does not watch, and a copy of its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        span = Span.of(tensor)
        offset = int(tensor.storage_offset()) * tensor.element_size()
        self.memory = tensor.new_empty(0, dtype=torch.uint8)
        self.memory.set_(tensor.untyped_storage(), offset, (span.end - span.start,), (1,))
        self.fits = _has_room(tensor.device, _WORKING_COPIES * self.memory.numel())
        self.backup = self.memory.clone() if self.fits else self.memory.cpu()
        self.values, self.original = (
            memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            for memory in (self.memory, self.backup)
        )
        self.markable = 0 not in tensor.stride() and tensor.element_size() in _BITS

    @cached_property
    def stale(self) -> torch.Tensor:
        """Zeros and infinities are left out: kernels rely on a caller to have filled those in."""
        values = self.original.float() if self.original.element_size() == 1 else self.original
        return (values != 0) & values.isfinite() & (_bits(self.original) != _MARK)


def _has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size <= torch.cuda.mem_get_info(device)[0] + cached


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS.get(tensor.element_size(), tensor.dtype))


class Buffers:
    """Trials run on the caller's own tensors, so aliases, strides and alignment are real."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
        self._spans = {name: Span.of(tensor) for name, tensor in self._tensors.items()}
        self._saved: dict[str, _Saved] = {}

    def save(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._tensors and name not in self._saved:
                # It may overlap a tensor that a trial has written.
                for other in self.overlapping([self._spans[name]]) & self._saved.keys():
                    self._saved[other].memory.copy_(self._saved[other].backup)
                self._saved[name] = _Saved(self._tensors[name])

    def overlapping(self, spans: Collection[Span]) -> set[str]:
        return {name for name, own in self._spans.items() if any(map(own.overlaps, spans))}

    def untouched(self) -> set[int]:
        """The addresses of the allocations that no trial has written to."""
        addresses = {n: t.untyped_storage().data_ptr() for n, t in self._tensors.items()}
        return {*addresses.values()} - {addresses[name] for name in self._saved}

    @property
    def oversized(self) -> list[str]:
        """Tensors whose copy is on the host. They are restored once, and not compared."""
        return [name for name, saved in self._saved.items() if not saved.fits]

    def reset(self) -> None:
        """Prepare for the next trial."""
        for saved in self._saved.values():
            if saved.fits:
                saved.memory.copy_(saved.backup)

    def restore(self) -> None:
        for saved in self._saved.values():
            saved.memory.copy_(saved.backup)

    def observe(self, run: Callable[[], object], write_only: Iterable[str]) -> dict[str, Output]:
        """What `run` leaves in the saved tensors. The values are good until the next trial.

        An output often holds the right answer already, from an earlier call. So where the kernel
        never reads one, a first run over marked memory finds the elements that it skips.
        """
        saved = {name: each for name, each in self._saved.items() if each.fits}
        stale = {n: saved[n].stale for n in write_only if n in saved and saved[n].markable}
        marked = {}
        if stale:
            self.reset()
            for name, mask in stale.items():
                _bits(saved[name].values).masked_fill_(mask, _MARK)
            run()
            marked = {name: _bits(saved[name].values) == _MARK for name in stale}
        self.reset()
        run()
        outputs = {}
        for name, each in saved.items():
            written, skipped = _bits(each.values) != _bits(each.original), None
            if name in stale:
                written |= stale[name] & ~marked[name]
                skipped = int((stale[name] & ~written).count_nonzero())
            outputs[name] = Output(each.values, written, skipped)
        return outputs
