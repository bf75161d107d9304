"""Learns what a call would launch with a config, before anything has been compiled.

The only way to know is to run the call's *host code*: its grid, its heuristics, or the body of a
tuned function. A `Rehearsal` is one such run, in which launches and writes to the caller's tensors
are skipped. `dry_run` rehearses a call and returns a `DryRunTrace` of its launches.

Skipped launches leave tensors without their values, which could do harm in two ways:

- Host code may read such a value, as with `.item()`. The rehearsal stops there, and is *partial*.
- Host code may keep such a tensor, such as a table behind `lru_cache`. That one-time work shows as
  steps that a second rehearsal does not repeat, and `rehearse` then carries them out for real.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import Autotuner

from autotune.checking.observer import Observer, kernel_access
from autotune.checking.tensors import allocation_of, tensor_of, tensors_in
from autotune.checking.trial_memory import HostState
from autotune.device.backend import Backend
from autotune.device.compile import Binary
from autotune.device.triton_api import KernelSource, Launch, ThreadOverride
from autotune.fingerprint import digest, fingerprint, own_fingerprint
from autotune.space.keys import is_number
from autotune.space.values import Point, encode, text_of
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.tunable import Call, Candidate, Tunable, constexprs_of

Interceptor = Callable[[Tunable, Call], Candidate | None]
"""Chooses the config of a tuned call in place of the tuner, or returns None to skip the call."""
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

_MOST_CATCH_UPS = 4
"""One-time work can hide more of it, behind a value that the host reads."""
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_ON_THE_CPU = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)

_TRITONS_TIMING: ThreadOverride = ThreadOverride(
    lambda: Autotuner,
    "_bench",
    lambda original: lambda *args, **kwargs: (_TRITONS_TIMING.get() or original)(*args, **kwargs),
)
"""Replaces the timing of Triton's own tuner, which would keep a winner among skipped launches."""

_kernel_fingerprint = functools.lru_cache(maxsize=1024)(fingerprint)


@dataclass
class DryRunTrace:
    """What a dry run saw. It holds none of the caller's tensors."""

    launches: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = field(default_factory=list)
    """Each launch's kernel, its grid, and its arguments other than tensors."""
    code: list[KernelSource | Binary] = field(default_factory=list)
    """Each launch's code. This is empty under the interpreter, which compiles nothing."""
    steps: list[Any] = field(default_factory=list)
    """Each launch's grid and each torch operation, with their run-time arguments."""
    is_partial: bool = False
    """Whether a real run may make other launches, since the host needed an uncomputed value."""

    @property
    def sources(self) -> list[KernelSource]:
        return [code for code in self.code if isinstance(code, KernelSource)]

    @property
    def specialisation(self) -> str:
        """A digest of how Triton specialises the kernels, such as for aligned arguments."""
        return digest([(source.kernel.__name__, source.key) for source in self.sources])

    @property
    def fingerprints(self) -> set[str]:
        return {_kernel_fingerprint(kernel) for kernel, _, _ in self.launches}

    def digests(self, bound: BoundCall, point: Point) -> tuple[str, str]:
        """Return digests of what a check vouches for: this code at any size, and this very launch.

        They change with whatever the host code works out, wherever its constants are held.
        """
        passed = list(filter(is_number, bound.call.values.values()))
        constexprs, derived = set(), []
        for kernel, grid, arguments in self.launches:
            untuned = constexprs_of(kernel.fn) & arguments.keys() - point.keys()
            constexprs.add(text_of([(name, arguments[name]) for name in sorted(untuned)]))
            numbers = filter(is_number, arguments.values())
            derived.append([grid, [number for number in numbers if number not in passed]])
        code = digest([own_fingerprint(bound.call.grid), sorted(constexprs)])
        return code, digest([code, point.text, bound.sizes, encode(derived)])


def dry_run(bound: BoundCall, state: HostState, host_code: Callable[[], object]) -> DryRunTrace:
    """Return what host code would launch. Its other effects are undone by restoring `state`."""
    runs: list[_Tracer] = []

    def new_run() -> _Tracer:
        runs.append(_Tracer(bound, state))
        return runs[-1]

    try:
        with start_configs_used(bound.backend):
            run, _ = rehearse(new_run, host_code)
    except Exception:
        # With no device a partial run goes on with made-up values, so its errors mean nothing.
        if not (run := runs[0]).is_partial:
            raise
    return replace(run.trace, is_partial=run.is_partial)


@contextmanager
def calls_intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    token = INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        INTERCEPTOR.reset(token)


def start_configs_used(backend: Backend) -> AbstractContextManager[None]:
    """Give every tuned call its start config, for where nothing can be timed."""

    def start_config(tunable: Tunable, call: Call) -> Candidate:
        bound = bind(tunable, call, backend)
        return bound.candidate(bound.domain.start)

    return calls_intercepted(start_config)


class StopRehearsal(BaseException):
    """Ends a rehearsal early, past the host code's own handlers."""


class _Step(NamedTuple):
    """A launch or a torch operation that a rehearsal has seen."""

    action: Any
    """The kernel or the operator."""
    tensors: list[torch.Tensor]
    writes: set[int]
    carry_out: Callable[[], object]


class Rehearsal(Observer):
    """Skips every launch, and every torch operation that would write to the caller's memory."""

    def __init__(
        self, bound: BoundCall, fill: float | None = 0, state: HostState | None = None
    ) -> None:
        super().__init__(fill)  # Zero is a safe index, where a skipped kernel would write one.
        self.bound, self.state = bound, state or bound.snapshot()
        self.is_real = bound.backend.runs
        """Whether its tensors have values, so that its steps can be carried out."""
        self.is_partial = False
        self.keeps_tensors = False
        """Whether the host code has one-time work that could not be carried out."""
        self._steps: list[_Step] = []
        self._uncomputed: set[int] = set()
        """The allocations that lack what a skipped step would have written."""

    def on_launch(self, launch: Launch) -> None:
        arguments = launch.arguments
        found = kernel_access(launch.kernel, arguments)
        written = [arguments[name] for name in found.writes] if found else self.bound.call.tensors
        writes = _allocations(written)
        self._uncomputed |= writes
        self._steps.append(_Step(launch.kernel, _tensors(arguments), writes, launch.run))

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if self.touches_no_data(operator):
            return run()
        to_host = operator is torch.ops.aten._to_copy.default and str(given.get("device")) == "cpu"
        if to_host or not _READS_DATA.isdisjoint(operator.tags):
            self._on_host_read(given)
        if self.callers(self.outputs(operator, given)):
            return self.skip(operator, given, run)
        result, is_computed = run(), self._uncomputed.isdisjoint(_allocations(given))
        return self._add_step(operator, given, run, result, is_computed)

    def skip(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        """Return what an operator would, without writing to its arguments."""
        outputs, returns = self.outputs(operator, given), operator._schema.returns
        if not returns:
            result = None
        elif all(returned.alias_info for returned in returns):
            result = outputs[0] if len(returns) == 1 else tuple(outputs)
        else:  # It also computes something new, so it has to run, on copies.
            result = run(tree_map_only(torch.Tensor, lambda tensor: tensor.clone(), given))
        return self._add_step(operator, given, run, result, is_computed=False)

    def _add_step(
        self, operator: Any, given: dict[str, Any], run: Any, result: Any, is_computed: bool
    ) -> Any:
        writes = _allocations([self.outputs(operator, given), result])
        if not is_computed:
            self._uncomputed |= writes
        carry_out = partial(_run_into, run, result)
        self._steps.append(_Step(operator, _tensors([given, result]), writes, carry_out))
        return result

    def _on_host_read(self, value: Any) -> None:
        if self._uncomputed & _allocations(value):
            self.is_partial = True
            if self.is_real:
                raise StopRehearsal

    def _on_tritons_timing(self, *args: Any, **kwargs: Any) -> None:
        self.is_partial = True
        raise StopRehearsal

    def undone(self) -> AbstractContextManager[object]:
        """Return a context that undoes what a run does to attributes and random generators."""
        return self.state.restored()

    def _play(self, host_code: Callable[[], Any]) -> Any:
        is_on_cpu = self.bound.backend.device == "cpu"
        cpu_reads = _CpuReads(self._on_host_read) if is_on_cpu else nullcontext()
        timing = _TRITONS_TIMING.set(self._on_tritons_timing)
        with self.undone(), timing, cpu_reads, suppress(StopRehearsal):
            return self.run(host_code)
        return None

    def _catch_up(
        self,
        new: Callable[[], "Rehearsal"],
        host_code: Callable[[], Any],
        misses: Mapping[Any, int],
    ) -> bool:
        """Carry out the one-time work that this run skipped. Returns whether to rehearse again.

        `misses` holds the count of each `lru_cache` from before this run.
        """
        tunable = self.bound.tunable
        actions = tuple(id(step.action) for step in self._steps)
        is_harmless = not (self._uncomputed if self.is_real else self._steps)
        if is_harmless or actions == (id(tunable.kernel),) or actions in tunable.repeated_actions:
            return False
        second = new()
        second._uncomputed = set(self._uncomputed)
        with suppress(Exception):
            second._play(host_code)
        if not (steps := self._one_time_steps(second)):
            tunable.repeated_actions.add(actions)
            return False
        if self.is_real:
            for step in steps:
                step.carry_out()
            return True
        # Nothing can be computed here, so the caches that took the results must forget them.
        self.keeps_tensors = True
        for cache, count in misses.items():
            if cache.cache_info().misses > count:
                cache.cache_clear()
        return False

    def _one_time_steps(self, second: "Rehearsal") -> list[_Step]:
        """Return the steps that a second run does not repeat, with those that they depend on."""
        lasting = _allocations(second.callers([step.tensors for step in second._steps]))

        def signature(step: _Step) -> Hashable:
            # Scratch tensors have other addresses in each run, so only their shapes are compared.
            places = ((tensor.shape, allocation_of(tensor)) for tensor in step.tensors)
            return id(step.action), *((shape, at in lasting and at) for shape, at in places)

        repeats = Counter(map(signature, second._steps))
        needed, found = set[int](), list[_Step]()
        for step in reversed(self._steps):
            repeats[signature(step)] -= 1
            is_needed = step.writes & needed and step.writes <= self._allocated
            if repeats[signature(step)] < 0 or is_needed:
                found.insert(0, step)
                needed |= _allocations(step.tensors)
        # A second run with steps of its own is no repeat, and so says nothing about the first.
        return [] if any(count > 0 for count in repeats.values()) else found


AnyRehearsal = TypeVar("AnyRehearsal", bound=Rehearsal)


def rehearse(
    new: Callable[[], AnyRehearsal], host_code: Callable[[], Any]
) -> tuple[AnyRehearsal, Any]:
    """Rehearse until no one-time work is left. Returns the last run, and the host code's result."""
    for _ in range(_MOST_CATCH_UPS):
        rehearsal = new()
        misses = {cache: cache.cache_info().misses for cache in rehearsal.bound.tunable.caches}
        try:
            returned = rehearsal._play(host_code)
        except Exception:
            if not rehearsal._catch_up(new, host_code, misses):
                raise
        else:
            if not rehearsal._catch_up(new, host_code, misses):
                return rehearsal, returned
    rehearsal = new()
    return rehearsal, rehearsal._play(host_code)


class _Tracer(Rehearsal):
    def __init__(self, bound: BoundCall, state: HostState) -> None:
        super().__init__(bound, state=state)
        self.trace = DryRunTrace()

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        arguments, extent = launch.arguments, launch.extent
        plain = {name: value for name, value in arguments.items() if _has_no_tensor(value)}
        self.trace.launches.append((launch.kernel, extent, plain))
        if code := self.bound.backend.code_for(launch):
            run_time = (param.name for param in launch.kernel.params if not param.is_constexpr)
            self.trace.code.append(code)
            self.trace.steps.append([extent, _geometry([arguments[name] for name in run_time])])

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        self.trace.steps.append([str(operator), _geometry(list(given.values()))])
        return super().on_operation(operator, given, run)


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
    """This is a quicker `tensors_in`, for the arguments and results of launches and operators."""
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if type(item) is not int for tensor in _tensors(item)]
    return [] if (tensor := tensor_of(value)) is None else [tensor]


def _allocations(value: Any) -> set[int]:
    return {allocation_of(tensor) for tensor in _tensors(value) if tensor.numel()}


def _has_no_tensor(value: Any) -> bool:
    return type(value) is int or not (torch.is_tensor(value) or tensors_in(value))


def _geometry(value: Any) -> Any:
    """Encode a value as JSON, with each tensor reduced to its dtype, shape and strides."""
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    if (tensor := tensor_of(value)) is not None:
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
