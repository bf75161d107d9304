"""Runs a call's *host code*, such as its grid or the body of a tuned function, but no launch.

A `Rehearsal` is one such run, in which launches and writes to the caller's tensors are skipped.
That leaves tensors without their values, which could do harm in two ways:

- Host code may read such a value, as with `.item()`. The rehearsal stops there, and is *partial*.
- Host code may keep such a tensor, such as a table behind `lru_cache`. That one-time work shows as
  steps that a second rehearsal does not repeat, and `rehearse` then carries them out for real.

`ProgramCounter` rehearses only far enough to find a config's grid.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import Autotuner

from autotune.checking.tensors import Observer, allocation_of, kernel_access, tensor_of
from autotune.checking.trial_memory import HostState
from autotune.device.backend import Backend
from autotune.device.triton_api import Launch, ThreadOverride
from autotune.space.values import Point, canonical
from autotune.targets import KNOBS
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.tunable import Call, Candidate, Tunable

Interceptor = Callable[[Tunable, Call], Candidate | None]
"""Chooses the config of a tuned call in place of the tuner, or returns None to skip the call."""
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
CALL_WATCHER: ContextVar[Callable[..., Any] | None] = ContextVar("call_watcher", default=None)
"""Makes each intercepted call. It gets the options, the call, its launcher and what that takes."""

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


class _StopRehearsal(BaseException):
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

    def __init__(self, bound: BoundCall, fill: int | None, state: HostState | None = None) -> None:
        super().__init__(fill)
        self.bound, self.state = bound, state or bound.snapshot()
        self.is_real = bound.backend.runs
        """Whether its tensors have values, so that its steps can be carried out."""
        self.is_partial = False
        self.keeps_tensors = False
        """Whether the host code has one-time work that could not be carried out."""
        self._steps: list[_Step] = []
        self._uncomputed: set[int] = set()
        """The allocations that lack what a skipped step would have written."""
        caches = bound.tunable.summary.caches
        self._misses_before = {cache: cache.cache_info().misses for cache in caches}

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
        outputs = self.outputs(operator, given)
        is_skipped = self._skips(operator, outputs)
        result = _as_if_run(operator, given, outputs, run) if is_skipped else run()
        writes = _allocations([outputs, result])
        if is_skipped or self._uncomputed & _allocations(given):
            self._uncomputed |= writes
        carry_out = partial(_run_into, run, result)
        self._steps.append(_Step(operator, _tensors([given, result]), writes, carry_out))
        return result

    def _skips(self, operator: Any, outputs: list[Any]) -> bool:
        return bool(self.callers(outputs))

    def _on_host_read(self, value: Any) -> None:
        if self._uncomputed & _allocations(value):
            self.is_partial = True
            if self.is_real:
                raise _StopRehearsal

    def _on_tritons_timing(self, *args: Any, **kwargs: Any) -> None:
        self.is_partial = True
        raise _StopRehearsal

    def _undone(self) -> AbstractContextManager[object]:
        """Return a context that undoes what a run does to attributes and random generators."""
        return self.state.restored()

    def _play(self, host_code: Callable[[], Any]) -> Any:
        is_on_cpu = self.bound.backend.device == "cpu"
        cpu_reads = _CpuReads(self._on_host_read) if is_on_cpu else nullcontext()
        timing = _TRITONS_TIMING.set(self._on_tritons_timing)
        with self._undone(), timing, cpu_reads, suppress(_StopRehearsal):
            return self.run(host_code)
        return None

    def _catch_up(self, new: Callable[[], "Rehearsal"], host_code: Callable[[], Any]) -> bool:
        """Carry out the one-time work that this run skipped. Returns whether to rehearse again."""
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
        for cache, count in self._misses_before.items():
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
        try:
            returned = rehearsal._play(host_code)
        except Exception:
            if not rehearsal._catch_up(new, host_code):
                raise
        else:
            if not rehearsal._catch_up(new, host_code):
                return rehearsal, returned
    rehearsal = new()
    return rehearsal, rehearsal._play(host_code)


class ProgramCounter:
    """Counts the grid of the first launch that takes a tuned parameter, or else of the first."""

    def __init__(self, bound: BoundCall, state: HostState | None = None) -> None:
        self._bound, self._state = bound, state or bound.snapshot()
        self._counts: dict[str, int | None] = {}

    def __call__(self, points: Sequence[Point]) -> list[int | None]:
        """A count is None where the host code fails, or computes something before it launches."""
        # Compiler knobs seldom change a grid, and multiply the number of points many times over.
        tiles = [
            canonical({axis: value for axis, value in point.data.items() if axis not in KNOBS})
            for point in points
        ]
        pairs = zip(tiles, points, strict=True)
        if new := {tile: point for tile, point in pairs if tile not in self._counts}:
            with self._state.restored(), start_configs_used(self._bound.backend):
                self._counts |= {tile: self._count(point) for tile, point in new.items()}
        return [self._counts[tile] for tile in tiles]

    def _count(self, point: Point) -> int | None:
        host_code = partial(self._bound.launch, self._bound.candidate(point))
        with suppress(Exception):
            run, _ = rehearse(partial(_UntilLaunch, self._bound, self._state, point), host_code)
            return run.programs
        return None


class _UntilLaunch(Rehearsal):
    """This computes nothing, so it is quick, and adds nothing to a graph that is being captured."""

    def __init__(self, bound: BoundCall, state: HostState, point: Point) -> None:
        super().__init__(bound, fill=None, state=state)
        self._axes = point.keys()
        self.programs: int | None = None

    def _undone(self) -> ExitStack:
        # Reading the generators' states is slow, so the counter does that once for many runs.
        undo = ExitStack()
        undo.callback(self.state.restore)
        return undo

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        is_tuned = not self._axes.isdisjoint(launch.kernel.arg_names)
        if is_tuned or self.programs is None:
            self.programs = launch.programs
        if is_tuned:
            raise _StopRehearsal

    def _skips(self, operator: Any, outputs: list[Any]) -> bool:
        # Operations in place can be skipped, such as `out.zero_()` or a sort of tokens by expert.
        if len(outputs) == 1 or not operator._schema.returns:
            return True
        raise _StopRehearsal


class _CpuReads(TorchFunctionMode):
    """Sees the reads of a CPU tensor that go through no operator."""

    def __init__(self, on_read: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_ON_THE_CPU:
            self._on_read(args[0])
        return func(*args, **(kwargs or {}))


def _as_if_run(operator: Any, given: dict[str, Any], outputs: list[Any], run: Any) -> Any:
    """Return what an operator would, without writing to its `outputs`."""
    if not (returns := operator._schema.returns):
        return None
    if all(returned.alias_info for returned in returns):
        return outputs[0] if len(returns) == 1 else tuple(outputs)
    # It also computes something new, so it has to run, on copies.
    return run(tree_map_only(torch.Tensor, lambda tensor: tensor.clone(), given))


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
