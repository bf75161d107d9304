"""The memory that trials write, in place of the caller's.

Just before a trial first writes one of the caller's tensors, the tensor's whole allocation is
copied. From then on trials are given views of the copy, with the same aliases, strides and
alignment, so the caller's memory is never touched. Where a copy cannot stand in, trials write the
real tensor, which is saved first and restored afterwards.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from autotune.checking.observer import seeded as seeded
from autotune.checking.tensors import (
    Span,
    allocation_of,
    bits,
    comparable,
    copy_of,
    tensor_of,
    view_like,
    whole_allocation,
)

_MARK = -11  # Any bits will do: an element counts as skipped only if it keeps two different values.
_FILL = 0xA5
_ALIGNMENT = 256
_MAX_GUARDED_BYTES = 2**30
"""In a larger allocation, looking for writes beside its views would take too long."""
_PRIVATE_COPIES = 3
"""Room, in copies of an allocation, that keeping it private takes on the device."""
_WORKING_COPIES = 12
"""Room, in copies of an output, that comparing it may take on the device."""


@dataclass(frozen=True)
class Output:
    """What one launch left in a tensor."""

    values: torch.Tensor
    written: torch.Tensor
    skipped: int | None = None
    """How many elements kept a stale value, which could be right by luck. None if unknowable."""


class _PrivateCopy:
    """One allocation, as bytes: the caller's, as it arrived, and as trials leave it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.real = whole_allocation(tensor)
        self.pristine, self.working = self._clone(), self._clone()
        self.is_covered = False
        """Whether one view takes up all of it, so that nothing can be written beside that view."""
        self.was_overrun = False

    def _clone(self) -> torch.Tensor:
        real, padding = self.real, self.real.data_ptr() % _ALIGNMENT
        memory = real.new_empty(padding + len(real), pin_memory=real.is_pinned())
        return memory[padding:].copy_(real)

    @property
    def is_guarded(self) -> bool:
        return not self.is_covered and len(self.real) <= _MAX_GUARDED_BYTES


class _SavedView:
    """A view that trials write, and the values that it is reset to."""

    def __init__(self, tensor: torch.Tensor, private: _PrivateCopy | None, fits: bool) -> None:
        self.private, self.fits = private, fits
        self.values = view_like(tensor, *((private.real, private.working) if private else ()))
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        shape = [size if stride else 1 for size, stride in steps]  # A broadcast cannot be written.
        self.bits = bits(self.values.as_strided(shape, tensor.stride()))
        self.backup: torch.Tensor | None = None
        if private:
            self.backup = view_like(self.bits, private.working, private.pristine)
        elif fits:
            self.backup = self.bits.clone()
        is_plain = self.bits.shape == tensor.shape and not self.bits.is_complex()
        self.is_markable = is_plain and private is not None

    @cached_property
    def stale(self) -> torch.Tensor:
        """Zeros and infinities are left out: kernels rely on a caller to have filled those in."""
        values = comparable(self.values)
        return (values != 0) & values.isfinite() & (self.bits != _MARK)


class TrialMemory:
    def __init__(self, named: Mapping[str, torch.Tensor], has_room: Callable[[int], bool]) -> None:
        """`named` are the tensors among the arguments. Others are protected, but not checked."""
        self.named = {name: tensor for name, tensor in named.items() if tensor.numel()}
        self.copies: list[_PrivateCopy] = []
        self._may_copy = True
        self._has_room = has_room
        self._saved: dict[object, _SavedView] = {}
        self._outputs: dict[str, _SavedView] = {}
        self._reshaped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def redirect(self, value: Any) -> Any:
        """A value with its tensors moved to the private copies, or the value itself if none is."""
        if isinstance(value, tuple | list):
            items = [*map(self.redirect, value)]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if (tensor := tensor_of(value)) is None or (private := self._copy_for(tensor)) is None:
            return value
        moved = view_like(tensor, private.real, private.working)
        if value is tensor:
            return moved
        (descriptor := copy.copy(value)).base = moved
        return descriptor

    def _copy_for(self, tensor: torch.Tensor) -> _PrivateCopy | None:
        return next((private for private in self.copies if _holds(private.real, tensor)), None)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undoes `redirect`."""
        for private in self.copies:
            if _holds(private.working, tensor):
                return view_like(tensor, private.working, private.real)
        return tensor

    def names_of(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """The arguments that are these very views, or else that may share memory with them."""
        places = {name: _place(tensor) for name, tensor in self.named.items()}
        found = set()
        for tensor in map(self._real, tensors):
            same = {name for name, place in places.items() if place == _place(tensor)}
            found |= same or self._overlapping([tensor])
        return found

    def _overlapping(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        spans = [Span.of(self._real(tensor)) for tensor in tensors]
        return {name for name, own in self.named.items() if any(map(Span.of(own).overlaps, spans))}

    def save(self, tensor: torch.Tensor, is_read: bool = True, in_place: bool = False) -> None:
        """Protect a tensor that is about to be written."""
        tensor = self._real(tensor)
        names = sorted(self.names_of([tensor]))
        self._outputs |= {name: self._save(self.named[name], is_read, in_place) for name in names}
        if tensor.numel() and not any(_covers(self.named[name], tensor) for name in names):
            self._save(tensor, is_read, in_place)

    def _save(self, tensor: torch.Tensor, is_read: bool, in_place: bool) -> _SavedView:
        if (saved := self._saved.get(_place(tensor))) is None:
            private = self._copy_for(tensor) or (None if in_place else self._new_copy(tensor))
            fits = self._has_room(
                _WORKING_COPIES * min(tensor.nbytes, len(whole_allocation(tensor)))
            )
            saved = self._saved[_place(tensor)] = _SavedView(tensor, private, fits)
            if private:
                private.is_covered |= _covers(tensor, private.real)
        # With no room at all, a mere output is left for the winner to overwrite, as Triton does.
        if saved.backup is None and is_read:
            saved.backup = saved.bits.to("cpu", copy=True)
        return saved

    def _new_copy(self, tensor: torch.Tensor) -> _PrivateCopy | None:
        in_place = (saved.values for saved in self._saved.values() if not saved.private)
        if not self._may_copy or allocation_of(tensor) in map(allocation_of, in_place):
            return None
        if not self._has_room(_PRIVATE_COPIES * tensor.untyped_storage().nbytes()):
            return None
        self.copies.append(_PrivateCopy(tensor))
        return self.copies[-1]

    def stop_copying(self) -> None:
        """No copy can stand in for a tensor that code reaches by its address."""
        self._may_copy, self.copies = False, []
        self._saved = {place: saved for place, saved in self._saved.items() if not saved.private}
        self._outputs = {name: saved for name, saved in self._outputs.items() if not saved.private}

    def save_shape(self, tensor: torch.Tensor) -> None:
        """Before an operation such as `t_` or `resize_`."""
        self._reshaped.setdefault(id(tensor), (tensor, tensor.data))

    def private_elements(self, name: str) -> torch.Tensor | None:
        """An argument's elements, each once, in a copy that may be edited until the next reset."""
        tensor = self.named[name]
        if not self._has_room(_WORKING_COPIES * tensor.nbytes):
            return None
        if not (self._copy_for(tensor) or self._new_copy(tensor)):
            return None
        return self._save(tensor, is_read=True, in_place=False).bits.view(tensor.dtype)

    def unwritten_allocations(self) -> set[int]:
        written = {allocation_of(self._real(saved.values)) for saved in self._saved.values()}
        return {*map(allocation_of, self.named.values())} - written

    @property
    def oversized(self) -> list[str]:
        """The outputs that the device has no room to compare."""
        return [name for name, saved in self._outputs.items() if not saved.fits]

    def reset(self, is_final: bool = False) -> None:
        """Undo a trial. A backup on the host is slow to bring back, so it waits for the end."""
        self._reset_views(is_final)
        for private in self.copies:
            if private.was_overrun:
                private.working.copy_(private.pristine)
        for tensor, original in self._reshaped.values():
            tensor.data = original

    def _reset_views(self, is_final: bool = False) -> None:
        # In reverse, since a later backup may hold a trial's writes to an overlapping view.
        for saved in reversed(self._saved.values()):
            if saved.backup is not None and (saved.private or saved.fits or is_final):
                saved.bits.copy_(saved.backup)

    def take_outputs(
        self, run_again: Callable[[], object], written: Sequence[Any], read: Sequence[Any]
    ) -> tuple[dict[str, Output], bool]:
        """What a trial has just left in the saved arguments, and whether it wrote beside them.

        An output often holds the right answer already, from an earlier call. So where the trial
        never reads one, a second run over marked memory finds the elements that it skips.
        """
        saved = {name: view for name, view in self._outputs.items() if view.fits}
        values = {name: copy_of(view.values) for name, view in saved.items()}
        overruns = self._was_overrun({private: private.pristine for private in self.copies})
        changed = {name: bits(values[name]) != bits(view.values) for name, view in saved.items()}
        write_only = self.names_of(written) - self._overlapping(read)
        marked = {
            name: saved[name] for name in write_only & saved.keys() if saved[name].is_markable
        }
        skipped = {}
        if marked:
            filled = self._fill_beside_views(but_not=read)
            stale = {name: view.stale for name, view in marked.items()}
            for name, view in marked.items():
                view.bits.masked_fill_(stale[name], _MARK)
            run_again()
            for name, view in marked.items():
                changed[name] |= stale[name] & (view.bits != _MARK)
                skipped[name] = int((stale[name] & ~changed[name]).count_nonzero())
            overruns |= self._was_overrun(filled)
            for private in filled:
                private.working.copy_(private.pristine)
        outputs = {name: Output(values[name], changed[name], skipped.get(name)) for name in saved}
        return outputs, overruns

    def _fill_beside_views(self, but_not: Sequence[Any]) -> dict[_PrivateCopy, torch.Tensor]:
        """A fill shows the stray writes that happen to repeat what memory holds, such as zeros."""
        read = {self._copy_for(self._real(tensor)) for tensor in but_not}
        unread = [private for private in self.copies if private.is_guarded and private not in read]
        for private in unread:
            private.working.fill_(_FILL)
        self._reset_views()
        return {private: private.working.clone() for private in unread}

    def _was_overrun(self, before: Mapping[_PrivateCopy, torch.Tensor]) -> bool:
        """Whether anything but the views differs from `before`. It also undoes the trial."""
        self._reset_views()
        guarded = (private for private in before if private.is_guarded)
        overrun = [private for private in guarded if not private.working.equal(before[private])]
        for private in overrun:
            private.was_overrun = True
        self.reset()
        return bool(overrun)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _holds(memory: torch.Tensor, tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and 0 <= tensor.data_ptr() - memory.data_ptr() < len(memory)


def _covers(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    outer, inner = Span.of(view), Span.of(tensor)
    has_no_gaps = view.nbytes == outer.end - outer.start and 0 not in view.stride()
    is_within = outer.start <= inner.start and inner.end <= outer.end
    return (has_no_gaps and is_within) or _place(view) == _place(tensor)
