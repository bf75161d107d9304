"""Running host code while seeing each of its launches and torch operations.

What host code can change besides tensors' elements: attributes and random generators.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.checking import closeness as mx
from autotune.checking.access import access as access
from autotune.checking.tensors import allocation_of, bits, is_leaf, tensors_in, walk
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, ThreadOverride
from autotune.fingerprint import Names, members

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
        self._generators = [*filter(None, map(_state_access, found.values()))]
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


_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_EVAL_FRAME = "torch._dynamo.eval_frame"
_RUNS_EAGERLY: ThreadOverride = ThreadOverride(
    lambda: sys.modules[_EVAL_FRAME],
    "_callback_from_stance",
    lambda original: lambda callback: None if _RUNS_EAGERLY.get() else original(callback),
)
"""As `torch.compiler.set_stance("force_eager")`, for one thread. Compiled code would write memory
unseen, and Dynamo would give up for good on a function that it first met under an observer."""


class Observer(TorchDispatchMode):
    """Memory that the observed run did not allocate is the caller's, wherever it is held."""

    def __init__(self, fill: float | None) -> None:
        """Unless `fill` is None, new floating-point memory gets it, and other new memory zeros."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill
        self._allocated: set[int] = set()

    def on_launch(self, launch: Launch) -> Any:
        raise NotImplementedError

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        """`given` holds the operator's arguments by name. `run` may be given others."""
        raise NotImplementedError

    def run(self, host_code: Callable[[], Any]) -> Any:
        # On a GPU, a backward pass would launch from another thread, which has no receiver.
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        eagerly = _RUNS_EAGERLY.set(_EVAL_FRAME in sys.modules or None)
        with in_this_thread, eagerly, LAUNCH_RECEIVER.set(self.on_launch), self:
            return host_code()

    def callers(self, value: Any) -> list[torch.Tensor]:
        """Those of the tensors in a value that are the caller's."""
        return [t for t in tensors_in(value).values() if allocation_of(t) not in self._allocated]

    @staticmethod
    def outputs(operator: Any, given: dict[str, Any]) -> list[Any]:
        """The arguments that an operator writes to."""
        formals = operator._schema.arguments
        return [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]

    @staticmethod
    def touches_no_data(operator: Any) -> bool:
        return bool(operator.is_view) or operator.overloadpacket.__name__ in _ALLOCATORS

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first operation spends seconds on importing Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if LAUNCH_RECEIVER.get() != self.on_launch:  # It is our own work, or a nested search's.
            return func(*args, **kwargs)
        positional = [formal.name for formal in func._schema.arguments[: len(args)]]
        given = dict(zip(positional, args, strict=True)) | kwargs

        def run(values: Mapping[str, Any] = given) -> Any:
            return func(*map(values.get, positional), **{name: values[name] for name in kwargs})

        name = func.overloadpacket.__name__
        # `torch.tensor` hands its new memory to `lift_fresh`.
        old = {allocation_of(t) for t in tensors_in(given).values() if name != "lift_fresh"}
        result = self.on_operation(func, given, run)
        self._allocated |= {*map(allocation_of, tensors_in(result).values())} - old
        if name in _ALLOCATORS and self._fill is not None:
            _fill(result, self._fill)
        return result


def _fill(tensor: torch.Tensor, value: float) -> None:
    if tensor.dtype in mx.DTYPES:  # All ones are NaN as a scale, and -6 as e2m1, which has no NaN.
        bits(tensor).fill_(-1 if value else 0)
    else:
        tensor.fill_(value if tensor.is_floating_point() else 0)


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect this thread's kernel launches in a list, and run none of them."""
    launches: list[Launch] = []
    with LAUNCH_RECEIVER.set(launches.append):
        yield launches
