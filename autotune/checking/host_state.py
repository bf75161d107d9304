"""What host code can change besides tensors' elements: attributes and random generators."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from autotune.checking.arguments import is_leaf, tensors_in, walk
from autotune.members import Names, members

_ABSENT = object()


class HostState:
    """Undoes `self.step += 1`, `state.total = state.total + x`, and the drawing of seeds."""

    def __init__(
        self, arguments: Any, function: FunctionType, names: Names, generators: Iterable[Any]
    ) -> None:
        """Besides `generators`, those that the arguments hold or the function names count."""
        self._names = names
        inside = [value for _, value in walk(arguments, "", names)]
        roots = [_Variables(function.__globals__), *(function.__closure__ or ())]
        outside = [value for _, value in walk(roots, "", names)]
        # Outside its arguments, a function keeps its other effects, such as a log or a count.
        self._holders = [
            (holder, members(holder, self._names), only_tensors)
            for only_tensors, values in ((False, inside), (True, outside))
            for holder in values
            if not (is_leaf(holder) or isinstance(holder, tuple | set | frozenset))
            and not (only_tensors and isinstance(holder, list))
        ]
        found = {id(each): each for each in (*generators, *inside, *outside)}
        self._generators = [access for each in found.values() if (access := _state_access(each))]
        self._drawn_from: dict[Callable[[Any], object], Any] = {}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo a run. A generator that no run draws from is left to the other threads."""
        states = [read() for read, _ in self._generators]
        try:
            yield
        finally:
            for (read, write), state in zip(self._generators, states, strict=True):
                if not _is_same(read(), state):
                    self._drawn_from.setdefault(write, state)
            self.restore()

    def restore(self, keep_new: bool = False) -> None:
        """With `keep_new`, what was made on first use stays, so that making it is not timed."""
        for write, state in self._drawn_from.items():
            write(state)
        for holder, before, only_tensors in self._holders:
            if isinstance(holder, list):
                holder[:] = before.values()
                continue
            now = members(holder, self._names)
            for key in before.keys() | now.keys():
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if old is new or (keep_new and (old is None or old is _ABSENT)):
                    continue
                if not only_tensors or any(map(_is_tensors, (old, new))):
                    _put(holder, key, old)


@contextmanager
def seeded(generators: Sequence[Any]) -> Iterator[None]:
    """Afterwards each generator goes on from where it was."""
    with ExitStack() as stack:
        for read, write in filter(None, map(_state_access, generators)):
            stack.callback(write, read())
        for each in generators:
            (each.manual_seed if isinstance(each, torch.Generator) else each.seed)(0)
        yield


class _Variables:
    """A module's variables, as an object's attributes."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


def _is_tensors(value: Any) -> bool:
    return isinstance(value, torch.Tensor | tuple) and bool(tensors_in(value))


def _put(holder: Any, key: Any, value: Any) -> None:
    if value is _ABSENT:
        holder.pop(key) if isinstance(holder, dict) else delattr(holder, key)
    elif isinstance(holder, dict):
        holder[key] = value
    else:
        setattr(holder, key, value)


def _state_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """If a value is a random generator, the functions that read and write its state."""
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is np.random or isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        source = value.bit_generator
        return lambda: source.state, lambda state: setattr(source, "state", state)
    return None


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return torch.equal(state, other)
    return pickle.dumps(state) == pickle.dumps(other)
