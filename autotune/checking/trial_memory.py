"""Keeps trials from changing anything that the caller can see.

`TrialMemory` protects the elements of tensors. Just before a trial first writes one of the
caller's tensors, the tensor's whole allocation is copied. From then on trials are given views of
that private copy, with the same aliases, strides and alignment. Where no copy can stand in, for
lack of room or because a kernel finds the tensor by its address, trials write the real tensor,
which is saved first and restored afterwards. A config's `ProtectedRun` finds out what it writes.

`HostState` protects the rest: attributes, containers and random generators.
"""

import copy
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.checking.tensors import (
    LiveTensors,
    Observer,
    Span,
    allocation_of,
    bits,
    comparable,
    copy_of,
    is_leaf,
    kernel_access,
    rebased,
    tensor_of,
    tensors_in,
    walk,
    whole_allocation,
)
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.fingerprint import Names, members
from autotune.search.bench import Outcome

_MARK = -11  # Any bits will do: an element counts as skipped only if it keeps two different values.
_FILL = 0xA5
_ALIGNMENT = 256
_MAX_GUARDED_BYTES = 2**30
"""In a larger allocation, looking for writes beside its views would take too long."""
_PRIVATE_COPIES = 3
"""Keeping an allocation private takes room on the device for this many copies of it."""
_WORKING_COPIES = 12
"""Comparing an output may take room on the device for this many copies of it."""
_ABSENT = object()

Vet = Callable[[Launch], Outcome | None]
"""Says why a launch must not be made."""


@dataclass(frozen=True)
class Output:
    """What one trial left in a tensor."""

    values: torch.Tensor
    written: torch.Tensor
    """A mask of the elements that the trial wrote."""
    skipped: int | None = None
    """How many elements kept a stale value, which could be right by luck. None if unknowable."""


class Observation(NamedTuple):
    """What one trial of a config did."""

    outputs: dict[str, Output]
    overruns: bool
    """Whether it wrote beside a view that it was given."""


class _PrivateCopy:
    """The bytes of one allocation: the caller's own, as they arrived, and as trials leave them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.real = whole_allocation(tensor)
        self.pristine, self.working = self._clone(), self._clone()
        self.is_covered = False
        """Whether one view takes up all of it, so that nothing can be written beside that view."""

    def _clone(self) -> torch.Tensor:
        real, padding = self.real, self.real.data_ptr() % _ALIGNMENT
        memory = real.new_empty(padding + len(real), pin_memory=real.is_pinned())
        return memory[padding:].copy_(real)

    @property
    def is_guarded(self) -> bool:
        """Whether to look for overruns, which are writes beside the views that trials are given."""
        return not self.is_covered and len(self.real) <= _MAX_GUARDED_BYTES


class _SavedView:
    """A view that trials write, in a private copy if there is one, and its original values."""

    def __init__(self, tensor: torch.Tensor, private: _PrivateCopy | None, fits: bool) -> None:
        """`fits` says whether the device has room to compare the view."""
        self.private, self.fits = private, fits
        source, target = (private.real, private.working) if private else (tensor, tensor)
        self.values = rebased(tensor, source, target)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        shape = [size if stride else 1 for size, stride in steps]  # A broadcast cannot be written.
        self.bits = bits(self.values.as_strided(shape, tensor.stride()))
        self.backup: torch.Tensor | None = None
        if private:
            self.backup = rebased(self.bits, private.working, private.pristine)
        elif fits:
            self.backup = self.bits.clone()
        is_plain = self.bits.shape == tensor.shape and not self.bits.is_complex()
        self.is_markable = is_plain and private is not None

    @cached_property
    def stale(self) -> torch.Tensor:
        """A mask of the elements to mark. Kernels rely on callers to fill in zeros or infinity."""
        values = comparable(self.values)
        return (values != 0) & values.isfinite() & (self.bits != _MARK)


class TrialMemory:
    """`save` a tensor before it is written, `redirect` to its copy, and `reset` between trials."""

    def __init__(self, arguments: dict[str, torch.Tensor], has_room: Callable[[int], bool]) -> None:
        self.arguments = arguments
        self.named = {name: tensor for name, tensor in arguments.items() if tensor.numel()}
        """The tensors that can be checked, by path. Others are only protected."""
        self.inputs: dict[str, torch.Tensor] = {}
        """Those of them that trials have read."""
        self.has_read_nan: bool | None = None
        """This stays None unless configs disagree about NaN."""
        self.copies: list[_PrivateCopy] = []
        self._overrun: set[_PrivateCopy] = set()
        self._may_copy = True
        self._has_room = has_room
        self._saved: dict[object, _SavedView] = {}
        self._outputs: dict[str, _SavedView] = {}
        self._reshaped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def save(self, tensor: torch.Tensor, is_read: bool = True, in_place: bool = False) -> None:
        """Protect a tensor that is about to be written. With `in_place`, make no private copy."""
        tensor = self._real(tensor)
        names = sorted(self.names_of([tensor]))
        self._outputs |= {name: self._save(self.named[name], is_read, in_place) for name in names}
        if tensor.numel() and not any(_covers(self.named[name], tensor) for name in names):
            self._save(tensor, is_read, in_place)

    def _save(self, tensor: torch.Tensor, is_read: bool, in_place: bool) -> _SavedView:
        if (saved := self._saved.get(_place(tensor))) is None:
            private = self._copy_for(tensor) or (None if in_place else self._new_copy(tensor))
            size = min(tensor.nbytes, len(whole_allocation(tensor)))
            saved = _SavedView(tensor, private, fits=self._has_room(_WORKING_COPIES * size))
            self._saved[_place(tensor)] = saved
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

    def save_shape(self, tensor: torch.Tensor) -> None:
        """Protect a tensor from an operation such as `t_` or `resize_`."""
        self._reshaped.setdefault(id(tensor), (tensor, tensor.data))

    def stop_copying(self) -> None:
        """Drop the private copies. From now on trials write the real tensors."""
        self._may_copy, self.copies, self._overrun = False, [], set()
        self._saved = {place: saved for place, saved in self._saved.items() if not saved.private}
        self._outputs = {name: saved for name, saved in self._outputs.items() if not saved.private}

    def private_elements(self, name: str) -> torch.Tensor | None:
        """Return a copy of an argument that trials read, and that may be edited until a reset."""
        tensor = self.named[name]
        fits = self._has_room(_WORKING_COPIES * tensor.nbytes)
        if not (fits and (self._copy_for(tensor) or self._new_copy(tensor))):
            return None
        return self._save(tensor, is_read=True, in_place=False).bits.view(tensor.dtype)

    def redirect(self, value: Any) -> Any:
        """Return a value with its tensors moved to the private copies, or itself if none moves."""
        if isinstance(value, tuple | list):
            items = list(map(self.redirect, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if (tensor := tensor_of(value)) is None or (private := self._copy_for(tensor)) is None:
            return value
        moved = rebased(tensor, private.real, private.working)
        if value is tensor:
            return moved
        descriptor = copy.copy(value)
        descriptor.base = moved
        return descriptor

    def _copy_for(self, tensor: torch.Tensor) -> _PrivateCopy | None:
        return next((private for private in self.copies if _holds(private.real, tensor)), None)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the caller's tensor that a redirected one stands for."""
        for private in self.copies:
            if _holds(private.working, tensor):
                return rebased(tensor, private.working, private.real)
        return tensor

    def names_of(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """Return the arguments that are these very views, or else that may overlap them."""
        places = {name: _place(tensor) for name, tensor in self.named.items()}
        found = set()
        for tensor in map(self._real, tensors):
            same = {name for name, place in places.items() if place == _place(tensor)}
            found |= same or self._overlapping([tensor])
        return found

    def _overlapping(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        spans = [Span.of(self._real(tensor)) for tensor in tensors]
        return {name for name, own in self.named.items() if any(map(Span.of(own).overlaps, spans))}

    def reads_nan(self) -> bool:
        """Return whether an input holds NaN or +inf, which soon gives NaN. -inf is only a mask."""
        if self.has_read_nan is None:
            self.reset()
            floats = (tensor for tensor in self.inputs.values() if tensor.is_floating_point())
            self.has_read_nan = any(not comparable(tensor).amax() < torch.inf for tensor in floats)
        return self.has_read_nan

    def unwritten_allocations(self) -> set[int]:
        written = {allocation_of(self._real(saved.values)) for saved in self._saved.values()}
        return set(map(allocation_of, self.named.values())) - written

    @property
    def oversized(self) -> list[str]:
        """The outputs that the device has no room to compare."""
        return [name for name, saved in self._outputs.items() if not saved.fits]

    def reset(self, is_final: bool = False) -> None:
        """Undo a trial. A backup on the host is slow to bring back, so it waits for `is_final`."""
        self._reset_views(is_final)
        for private in self._overrun:
            private.working.copy_(private.pristine)
        for tensor, original in self._reshaped.values():
            tensor.data = original

    def _reset_views(self, is_final: bool = False) -> None:
        # Go in reverse, since a later backup may hold a trial's writes to an overlapping view.
        for saved in reversed(self._saved.values()):
            if saved.backup is not None and (saved.private or saved.fits or is_final):
                saved.bits.copy_(saved.backup)

    def take_outputs(
        self, run_again: Callable[[], object], written: list[Any], read: list[Any]
    ) -> Observation:
        """Return what a trial has just left in the arguments, and whether it wrote beside them.

        An output often holds the right answer already, from an earlier call. So where the trial
        never reads an output, a second run over marked memory finds the elements that it skips.
        """
        self.inputs |= {name: self.named[name] for name in self.names_of(read)}
        saved = {name: view for name, view in self._outputs.items() if view.fits}
        values = {name: copy_of(view.values) for name, view in saved.items()}
        overruns = self._reset_and_compare({private: private.pristine for private in self.copies})
        changed = {name: bits(values[name]) != bits(view.values) for name, view in saved.items()}
        write_only = (self.names_of(written) - self._overlapping(read)) & saved.keys()
        marked = {name: saved[name] for name in write_only if saved[name].is_markable}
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
            overruns |= self._reset_and_compare(filled)
            for private in filled:
                private.working.copy_(private.pristine)
        outputs = {name: Output(values[name], changed[name], skipped.get(name)) for name in saved}
        return Observation(outputs, overruns)

    def _fill_beside_views(self, but_not: Sequence[Any]) -> dict[_PrivateCopy, torch.Tensor]:
        """Put a pattern around the views, to show stray writes that repeat what memory held."""
        read = {self._copy_for(self._real(tensor)) for tensor in but_not}
        unread = [private for private in self.copies if private.is_guarded and private not in read]
        for private in unread:
            private.working.fill_(_FILL)
        self._reset_views()
        return {private: private.working.clone() for private in unread}

    def _reset_and_compare(self, before: Mapping[_PrivateCopy, torch.Tensor]) -> bool:
        """Undo a trial, and return whether any byte beside the views differed from `before`."""
        self._reset_views()
        guarded = (private for private in before if private.is_guarded)
        overrun = [private for private in guarded if not private.working.equal(before[private])]
        self._overrun.update(overrun)
        self.reset()
        return bool(overrun)


def room_needed(written: Iterable[torch.Tensor]) -> int:
    """Return the bytes that it takes to keep these outputs private, and to compare them."""
    sizes = [(tensor.untyped_storage().nbytes(), tensor.nbytes) for tensor in written]
    return sum(_PRIVATE_COPIES * whole + _WORKING_COPIES * min(whole, own) for whole, own in sizes)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _holds(memory: torch.Tensor, tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and 0 <= tensor.data_ptr() - memory.data_ptr() < len(memory)


def _covers(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Return whether every element of `tensor` is certainly an element of `view`."""
    outer, inner = Span.of(view), Span.of(tensor)
    has_no_gaps = view.nbytes == outer.end - outer.start and 0 not in view.stride()
    is_within = outer.start <= inner.start and inner.end <= outer.end
    return (has_no_gaps and is_within) or _place(view) == _place(tensor)


class Refused(BaseException):
    """Carries the `Outcome` of a launch that must not be made past a function's own handlers."""


class CopiesDropped(BaseException):
    """Unwinds a run that began on private copies, and has to begin again without them."""


class Redirecting(Observer):
    """Gives each launch and torch operation the private copies of the tensors that have one."""

    def __init__(self, memory: TrialMemory, fill: float | None = None) -> None:
        super().__init__(fill)
        self.memory = memory
        self.has_redirected = False
        self._pass_on = LAUNCH_RECEIVER.get() or Launch.run

    def on_launch(self, launch: Launch) -> Any:
        return self._pass_on(self.redirected(launch))

    def redirected(self, launch: Launch) -> Launch:
        kwargs = {name: self._redirect(value) for name, value in launch.kwargs.items()}
        return replace(launch, args=self._redirect(launch.args), kwargs=kwargs)

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        # A view of the caller's tensor stays one, and is redirected where it is used.
        if self.touches_no_data(operator) or torch.Tag.inplace_view in operator.tags:
            return run()
        moved = {name: self._redirect(value) for name, value in given.items()}
        # An operation in place returns its argument, and the host code must get the original back.
        pairs = zip(tree_leaves(moved), tree_leaves(given), strict=True)
        originals = {id(new): old for new, old in pairs}
        return tree_map_only(torch.Tensor, lambda made: originals.get(id(made), made), run(moved))

    def _redirect(self, value: Any) -> Any:
        moved = self.memory.redirect(value)
        self.has_redirected |= moved is not value
        return moved


class ProtectedRun(Redirecting):
    """Also notes what a config reads and writes, and protects each tensor before it is written."""

    def __init__(self, memory: TrialMemory, live: LiveTensors, vet: Vet) -> None:
        super().__init__(memory, fill=float("nan"))  # New memory may hold the last right answer.
        self._live, self._vet = live, vet
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.launches: list[Launch] = []

    def on_launch(self, launch: Launch) -> Any:
        arguments = launch.arguments
        if found := kernel_access(launch.kernel, arguments):
            reads = [arguments[name] for name in found.reads]
            self._protect(reads, writes=[arguments[name] for name in found.writes])
        else:
            self._protect_everything(arguments)
        launch = self.redirected(launch)
        self.launches.append(launch)
        if failure := self._vet(launch):
            raise Refused(failure)
        return launch.run()

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            for tensor in self.callers(self.outputs(operator, given)):
                self.memory.save_shape(tensor)
        elif not self.touches_no_data(operator):
            self._protect(reads=given, writes=self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _protect(self, reads: Any, writes: Any) -> None:
        self.read += self.callers(reads)
        read = {tensor.untyped_storage().data_ptr() for tensor in self.read}
        for tensor in self.callers(writes):
            self.written.append(tensor)
            self.memory.save(tensor, is_read=tensor.untyped_storage().data_ptr() in read)

    def _protect_everything(self, arguments: Mapping[str, Any]) -> None:
        """Prepare for a kernel that writes through raw addresses, where no copy can stand in."""
        memory, had_copies = self.memory, bool(self.memory.copies)
        memory.stop_copying()
        if had_copies:
            raise CopiesDropped
        for name, tensor in self._live.addressed_by(arguments).items():
            if self.callers(tensor) and not memory.names_of([tensor]):
                memory.named[name] = tensor
            self._protect(reads=tensor, writes=tensor)
        everything = [arguments, memory.named]
        self._protect(reads=everything, writes=everything)


class HostState:
    """A snapshot that undoes `self.step += 1`, `state.total = state.total + x` and random draws."""

    def __init__(
        self, arguments: Any, function: FunctionType, names: Names, generators: Iterable[Any]
    ) -> None:
        """Save what the arguments hold, and what the function reaches by the `names` in its code.

        Generators that are found there are saved along with the given `generators`.
        """
        self._names = names
        inside = [value for _, value in walk(arguments, "", names)]
        roots = [_Globals(function.__globals__), *(function.__closure__ or ())]
        outside = [value for _, value in walk(roots, "", names)]
        # Outside the arguments only tensors are restored, so that a log or a count keeps growing.
        self._holders = [
            (holder, members(holder, names), only_tensors)
            for only_tensors, values in ((False, inside), (True, outside))
            for holder in values
            if not (is_leaf(holder) or isinstance(holder, tuple | set | frozenset))
            and not (only_tensors and isinstance(holder, list))
        ]
        distinct = {id(value): value for value in (*generators, *inside, *outside)}
        self._generators = list(filter(None, map(_state_accessors, distinct.values())))
        self._drawn_from: dict[Callable[[Any], object], Any] = {}
        """For each generator that a run has drawn from, its state before that run, by setter."""

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo a run. A generator that no run draws from is left to the other threads."""
        states = [get_state() for get_state, _ in self._generators]
        try:
            yield
        finally:
            for (get_state, set_state), state in zip(self._generators, states, strict=True):
                if not _is_same_state(get_state(), state):
                    self._drawn_from.setdefault(set_state, state)
            self.restore()

    def restore(self, keep_new: bool = False) -> None:
        """With `keep_new`, what was made on first use stays, so that making it is not timed."""
        for set_state, state in self._drawn_from.items():
            set_state(state)
        for holder, before, only_tensors in self._holders:
            if isinstance(holder, list):
                holder[:] = before.values()
                continue
            now = members(holder, self._names)
            for key in before.keys() | now.keys():
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if old is new or (keep_new and (old is None or old is _ABSENT)):
                    continue
                if not only_tensors or _has_tensors(old) or _has_tensors(new):
                    _set_member(holder, key, old)


class _Globals:
    """Presents a module's variables as attributes, so that `walk` follows only the named ones."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


def _has_tensors(value: Any) -> bool:
    return isinstance(value, torch.Tensor | tuple) and bool(tensors_in(value))


def _set_member(holder: Any, key: Any, value: Any) -> None:
    if value is _ABSENT:
        holder.pop(key) if isinstance(holder, dict) else delattr(holder, key)
    elif isinstance(holder, dict):
        holder[key] = value
    else:
        setattr(holder, key, value)


@contextmanager
def seeded(generators: Sequence[Any]) -> Iterator[None]:
    """Seed the generators with 0. Afterwards each goes on from where it was."""
    with ExitStack() as stack:
        for get_state, set_state in filter(None, map(_state_accessors, generators)):
            stack.callback(set_state, get_state())
        for generator in generators:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(0)
        yield


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """If a value is a random generator, return the functions that get and set its state."""
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is np.random or isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        source = value.bit_generator
        return lambda: source.state, lambda state: setattr(source, "state", state)
    return None


def _is_same_state(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return torch.equal(state, other)
    return pickle.dumps(state) == pickle.dumps(other)
