"""A dry run of a call: what it would compile and launch.

Running host code with its launches left out, so that nothing keeps what they did not compute.

Host code may build a table with a kernel once, and keep it behind `lru_cache`. Such one-time work
shows as steps that a second run does not repeat, and those steps are then carried out for real.
Host code that reads a value which a skipped step would have written is stopped there.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime import Autotuner

from autotune.checking.access import access
from autotune.checking.observer import HostState, Observer
from autotune.checking.tensors import allocation_of, tensor_of, tensors_in
from autotune.device.backend import Backend
from autotune.device.compile import Binary
from autotune.device.triton_api import Launch, Source, ThreadOverride
from autotune.fingerprint import digest, fingerprint, own_fingerprint
from autotune.space.keys import is_number
from autotune.space.values import Point, encode, text_of
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.tunable import Call, Candidate, Tunable, constexprs_of

_MOST_CATCH_UPS = 4
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_ON_THE_CPU = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)

_STOCK_TIMING: ThreadOverride = ThreadOverride(
    lambda: Autotuner,
    "_bench",
    lambda original: lambda *args, **kwargs: (_STOCK_TIMING.get() or original)(*args, **kwargs),
)
"""Replaces the timing of Triton's own tuner, which would keep a winner among skipped launches."""


class Stop(BaseException):
    """Ends a rehearsal early, past the host code's own handlers."""


@dataclass(frozen=True)
class _Step:
    action: Any
    """A kernel or a torch operator."""
    tensors: list[torch.Tensor]
    writes: set[int]
    carry_out: Callable[[], object]


class Rehearsal(Observer):
    """Skips every launch, and every torch operation that would write to the caller's memory."""

    def __init__(
        self, bound: BoundCall, fill: float | None = 0, state: HostState | None = None
    ) -> None:
        super().__init__(fill)  # Zero is a safe index, where a skipped kernel would write one.
        self.bound = bound
        self.state = state or bound.snapshot()
        self.is_real = bound.backend.device != "meta"
        """Whether its tensors have values, and its steps can be carried out."""
        self.is_partial = False
        """Whether the host code needed a value that was not computed, and so may go otherwise."""
        self.keeps_tensors = False
        self._steps: list[_Step] = []
        self._unreal: set[int] = set()
        """The allocations that lack what a skipped step would have written."""

    def on_launch(self, launch: Launch) -> None:
        arguments, found = launch.arguments, access(launch.kernel, launch.arguments)
        written = [arguments[name] for name in found[1]] if found else self.bound.call.tensors
        writes = _allocations(written)
        self._unreal |= writes
        self._steps.append(_Step(launch.kernel, _tensors(arguments), writes, launch.run))

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if self.touches_no_data(operator):
            return run()
        to_host = operator is torch.ops.aten._to_copy.default and str(given.get("device")) == "cpu"
        if to_host or not _READS_DATA.isdisjoint(operator.tags):
            self._on_host_read(given)
        if self.callers(self.outputs(operator, given)):
            return self.skip(operator, given, run)
        return self._note(operator, given, run, run(), bool(self._unreal & _allocations(given)))

    def skip(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        """Returns what the operator would, without writing to its arguments."""
        outputs, returns = self.outputs(operator, given), operator._schema.returns
        if all(returned.alias_info for returned in returns):
            result = outputs[0] if len(returns) == 1 else tuple(outputs) if returns else None
        else:  # It also computes something new, so it has to run, on copies.
            result = run({name: _copied(value) for name, value in given.items()})
        return self._note(operator, given, run, result, is_unreal=True)

    def _note(
        self, operator: Any, given: dict[str, Any], run: Any, result: Any, is_unreal: bool
    ) -> Any:
        writes = _allocations([self.outputs(operator, given), result])
        self._unreal |= writes if is_unreal else set()
        carry_out = partial(_run_into, run, result)
        self._steps.append(_Step(operator, _tensors([given, result]), writes, carry_out))
        return result

    def _on_host_read(self, value: Any) -> None:
        if self._unreal & _allocations(value):
            self.is_partial = True
            if self.is_real:
                raise Stop

    def _on_stock_timing(self, *args: Any, **kwargs: Any) -> None:
        self.is_partial = True
        raise Stop

    def undone(self) -> AbstractContextManager[object]:
        """Undoes what a run does to attributes and random generators."""
        return self.state.restored()

    def _play(self, host_code: Callable[[], Any]) -> Any:
        is_on_cpu = self.bound.backend.device == "cpu"
        cpu_reads = _CpuReads(self._on_host_read) if is_on_cpu else nullcontext()
        with self.undone(), _STOCK_TIMING.set(self._on_stock_timing), cpu_reads:
            with suppress(Stop):
                return self.run(host_code)
            return None

    @property
    def _actions(self) -> tuple[int, ...]:
        return tuple(id(step.action) for step in self._steps)

    def _one_time_steps(self, again: "Rehearsal") -> list[_Step]:
        """Those that a second run does not repeat, with the earlier steps that they depend on."""
        lasting = _allocations(again.callers([step.tensors for step in again._steps]))

        def likeness(step: _Step) -> Hashable:
            places = ((t.shape, allocation_of(t)) for t in step.tensors)
            return id(step.action), *((shape, at in lasting and at) for shape, at in places)

        repeats, needed, found = Counter(map(likeness, again._steps)), set[int](), list[_Step]()
        for step in reversed(self._steps):
            repeats[likeness(step)] -= 1
            is_needed = step.writes & needed and step.writes <= self._allocated
            if repeats[likeness(step)] < 0 or is_needed:
                found.insert(0, step)
                needed |= _allocations(step.tensors)
        # A second run with steps of its own is no repeat, and so says nothing about the first.
        return [] if any(count > 0 for count in repeats.values()) else found


Kind = TypeVar("Kind", bound=Rehearsal)


def rehearse(make: Callable[[], Kind], host_code: Callable[[], Any]) -> tuple[Kind, Any]:
    """A run that had no one-time work left to do, and what the host code returned from it."""
    state = make().state

    def new() -> Kind:
        (made := make()).state = state
        return made

    for _ in range(_MOST_CATCH_UPS):
        rehearsal = new()
        caches = {cache: cache.cache_info().misses for cache in rehearsal.bound.tunable.caches}
        try:
            returned = rehearsal._play(host_code)
        except Exception:
            if not _catch_up(rehearsal, new, host_code, caches) or not rehearsal.is_real:
                raise
        else:
            if not _catch_up(rehearsal, new, host_code, caches) or not rehearsal.is_real:
                return rehearsal, returned
    return (rehearsal := new()), rehearsal._play(host_code)


def _catch_up(
    first: Rehearsal, new: Callable[[], Rehearsal], host_code: Callable[[], Any], caches: Any
) -> bool:
    """Carry out the one-time work that a run skipped, and say whether there was any."""
    tunable = first.bound.tunable
    is_harmless = not (first._unreal if first.is_real else first._steps)
    if is_harmless or first._actions in (*tunable.repeated_actions, (id(tunable.kernel),)):
        return False
    (second := new())._unreal = {*first._unreal}
    with suppress(Exception):
        second._play(host_code)
    if not (steps := first._one_time_steps(second)):
        tunable.repeated_actions.add(first._actions)
    elif first.is_real:
        for step in steps:
            step.carry_out()
    else:  # Nothing can be computed here, so the caches that took the results must forget them.
        first.keeps_tensors = True
        for cache, misses in caches.items():
            if cache.cache_info().misses > misses:
                cache.cache_clear()
    return bool(steps)


class _CpuReads(TorchFunctionMode):
    """Sees the reads of a CPU tensor that go through no operator."""

    def __init__(self, on_read: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_ON_THE_CPU:
            self._on_read(args[0])
        return func(*args, **(kwargs or {}))


def _run_into(run: Callable[[], Any], result: Any) -> None:
    """Run an operator again, and put its values in the tensors that it gave the first time."""
    with torch.no_grad():
        for old, new in zip(tree_leaves(result), tree_leaves(run()), strict=True):
            if isinstance(old, torch.Tensor) and old is not new:
                old.copy_(new)


def _tensors(value: Any) -> list[torch.Tensor]:
    """In the arguments or results of a launch or an operator. It is quicker than `tensors_in`."""
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if type(item) is not int for tensor in _tensors(item)]
    return [] if (tensor := tensor_of(value)) is None else [tensor]


def _allocations(value: Any) -> set[int]:
    return {allocation_of(tensor) for tensor in _tensors(value) if tensor.numel()}


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


Interceptor = Callable[[Tunable, Call], Candidate | None]

INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

_kernel_fingerprint = functools.lru_cache(maxsize=1024)(fingerprint)


@contextmanager
def calls_intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """Let `interceptor` choose the config of every tuned call, or return None to skip the call."""
    token = INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        INTERCEPTOR.reset(token)


def start_configs_used(backend: Backend) -> AbstractContextManager[None]:
    """For where nothing can be timed."""

    def start_config(tunable: Tunable, call: Call) -> Candidate:
        bound = bind(tunable, call, backend)
        return bound.candidate(bound.domain.start)

    return calls_intercepted(start_config)


@dataclass
class Trace:
    launches: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = field(default_factory=list)
    """Each one's kernel, its grid, and its arguments other than tensors."""
    code: list[Source | Binary] = field(default_factory=list)
    """For each launch. Empty under the interpreter, which compiles nothing."""
    steps: list[Any] = field(default_factory=list)
    """Each launch's grid and each torch operation, with their run-time arguments."""
    is_partial: bool = False
    """Whether the host read data that a skipped step may have changed, and so may go otherwise."""

    @property
    def sources(self) -> list[Source]:
        return [code for code in self.code if isinstance(code, Source)]

    @property
    def specialisation(self) -> str:
        return digest([(source.kernel.__name__, source.key) for source in self.sources])

    @property
    def fingerprints(self) -> set[str]:
        return {_kernel_fingerprint(kernel) for kernel, _, _ in self.launches}

    def digests(self, bound: BoundCall, point: Point) -> tuple[str, str]:
        """What a check of this trace vouches for: its code at any size, and this very launch.

        They change with whatever the host code works out, wherever its constants are held.
        """
        passed = [value for value in bound.call.values.values() if is_number(value)]
        constexprs, numbers = set(), []
        for kernel, grid, values in self.launches:
            fixed = {name: values[name] for name in constexprs_of(kernel.fn) & values.keys()}
            constexprs.add(text_of([(n, v) for n, v in sorted(fixed.items()) if n not in point]))
            numbers.append([grid, [v for v in values.values() if is_number(v) and v not in passed]])
        code = digest([own_fingerprint(bound.call.grid), sorted(constexprs)])
        return code, digest([code, point.text, bound.sizes, encode(numbers)])


def dry_run(bound: BoundCall, state: HostState, host_code: Callable[[], object]) -> Trace:
    """Run host code with its launches, and its writes to the caller's tensors, left out."""
    runs: list[_DryRun] = []

    def new_run() -> _DryRun:
        runs.append(_DryRun(bound, state))
        return runs[-1]

    try:
        with start_configs_used(bound.backend):
            run = rehearse(new_run, host_code)[0]
    except Exception:
        if not (run := runs[1]).is_partial:  # With no device, it went on with made-up values.
            raise
    return replace(run.trace, is_partial=run.is_partial)


class _DryRun(Rehearsal):
    def __init__(self, bound: BoundCall, state: HostState) -> None:
        super().__init__(bound, state=state)
        self.trace = Trace()

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        arguments, extent = launch.arguments, launch.extent
        plain = {name: value for name, value in arguments.items() if _is_plain(value)}
        self.trace.launches.append((launch.kernel, extent, plain))
        if code := self.bound.backend.code_for(launch):
            values = [arguments[p.name] for p in launch.kernel.params if not p.is_constexpr]
            self.trace.code.append(code)
            self.trace.steps.append([extent, _geometry(values)])

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        self.trace.steps.append([str(operator), _geometry(list(given.values()))])
        return super().on_operation(operator, given, run)


def _is_plain(value: Any) -> bool:
    return type(value) is int or not (torch.is_tensor(value) or tensors_in(value))


def _geometry(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    if (tensor := tensor_of(value)) is not None:
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
