"""A dry run of a call: what it would compile and launch, and which memory it would touch."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.fingerprint import digest
from autotune.runtime.access import access
from autotune.runtime.compiler import triton_api
from autotune.runtime.compiler.binary import Binary, summarise
from autotune.runtime.compiler.triton_api import Source
from autotune.runtime.tensors import Span, tensors_in
from autotune.space.values import encode

REHEARSING = ContextVar("rehearsing", default=False)

_signature = functools.lru_cache(maxsize=1024)(inspect.signature)

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(frozen=True)
class Launch:
    code: Source | Binary
    """Already a binary only where Triton offers no way to compile elsewhere."""
    grid: tuple[int, ...]
    arguments: list[Any]
    """The run-time arguments, with tensors reduced to their geometry."""


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    """Empty under the interpreter, which compiles nothing."""
    host_operations: list[Any] = field(default_factory=list)
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)

    @property
    def sources(self) -> list[Source]:
        return [launch.code for launch in self.launches if isinstance(launch.code, Source)]

    @property
    def specialisation(self) -> str:
        return digest([(source.kernel.__name__, source.key) for source in self.sources])

    def add_launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Any) -> None:
        arguments, extent = bind_launch(kernel, grid, args, kwargs)
        reads, writes = access(kernel, arguments)
        self.reads += _spans([arguments[name] for name in reads])
        self.writes += _spans([arguments[name] for name in writes])
        if not triton.knobs.runtime.interpret:
            source = triton_api.specialise(kernel, args, kwargs)
            code = source or summarise(triton_api.compile_here(kernel, args, kwargs))
            values = [arguments[p.name] for p in kernel.params if not p.is_constexpr]
            self.launches.append(Launch(code, extent, _geometry(values)))


def bind_launch(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], tuple[int, ...]]:
    """A launch's arguments by name, in order, and its grid in three dimensions."""
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = _signature(kernel.fn).bind(*args, **own)
    bound.apply_defaults()
    extent = grid(bound.arguments) if callable(grid) else grid
    return bound.arguments, (*map(int, extent), 1, 1)[:3]


def trace(run: Callable[[], object], protected: Iterable[torch.Tensor]) -> Trace:
    """Run host code with its launches, and its writes to the `protected` tensors, left out."""
    found = Trace()
    dry_run = _DryRun(found, _spans(list(protected)))
    with rehearsal(), triton_api.launches_diverted(found.add_launch), dry_run:
        run()
    return found


@contextmanager
def rehearsal() -> Iterator[None]:
    """A span in which tuned kernels take their start config, since they cannot be timed."""
    token = REHEARSING.set(True)
    try:
        yield
    finally:
        REHEARSING.reset(token)


@contextmanager
def fresh_memory_poisoned() -> Iterator[None]:
    """Fill `torch.empty` with NaN: it tends to return the last config's right answer."""
    with _FilledAllocations(float("nan")):
        yield


class _FilledAllocations(TorchDispatchMode):
    def __init__(self, fill: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first operation spends seconds on importing Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATORS:
            result.fill_(self._fill if result.is_floating_point() else 0)
        return result


class _DryRun(_FilledAllocations):
    """Notes torch operations. New memory is zeroed, since skipped kernels may owe it indices."""

    def __init__(self, found: Trace, protected: list[Span]) -> None:
        super().__init__(0)
        self._found = found
        self._protected = protected

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formals = func._schema.arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        self._found.host_operations.append([str(func), _geometry(list(given.values()))])
        if func.is_view or func.overloadpacket.__name__ in _ALLOCATORS:
            return super().__torch_dispatch__(func, types, args, kwargs)
        outputs = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
        written = _spans(outputs)
        self._found.reads += _spans(given)
        self._found.writes += written
        if not any(span.overlaps(other) for span in written for other in self._protected):
            return func(*args, **(kwargs or {}))
        if not func._schema.returns:
            return None
        if all(returned.alias_info for returned in func._schema.returns):
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        # It also computes something new, so it has to run, on copies.
        return func(**{name: _copied(value) for name, value in given.items()})


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _spans(values: Any) -> list[Span]:
    return [Span.of(tensor) for _, tensor in tensors_in(values)]


def _geometry(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    for _, tensor in tensors_in(value):
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
