"""Learns what a call would launch with a config, and compiles that before anything is launched.

A `Builder` turns configs into `Build`s. One fails if it does not compile, needs too much shared
memory (LDS), or is the same code as an earlier one. `ProgramCounter` finds only a config's grid.

Both have to run the call's *host code*: its grid, its heuristics, or the body of a tuned function.
A `Rehearsal` is one such run, in which launches and writes to the caller's tensors are skipped.
That leaves tensors without their values, which could do harm in two ways:

- Host code may read such a value, as with `.item()`. The rehearsal stops there, and is *partial*.
- Host code may keep such a tensor, such as a table behind `lru_cache`. That one-time work shows as
  steps that a second rehearsal does not repeat, and `rehearse` then carries them out for real.
"""

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources

from autotune.checking.tensors import Observer, allocation_of, kernel_access, tensor_of, tensors_in
from autotune.checking.trial_memory import HostState
from autotune.device.backend import Backend
from autotune.device.binary import Binary
from autotune.device.triton_api import KernelSource, Launch, ThreadOverride
from autotune.errors import describe_error
from autotune.fingerprint import digest, fingerprint, own_fingerprint
from autotune.search.bench import Figures, Outcome, Status
from autotune.space.values import Point, canonical, changes, encode, is_number, show, text_of
from autotune.targets import KNOBS
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.tunable import Call, Candidate, Tunable, constexprs_of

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

_kernel_fingerprint = functools.lru_cache(maxsize=1024)(fingerprint)


@dataclass
class Build:
    """What a config's dry run saw, and then its binaries. It holds none of the caller's tensors."""

    candidate: Candidate
    launches: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = field(default_factory=list)
    """Each launch's kernel, its grid, and its arguments other than tensors."""
    sources: list[KernelSource] = field(default_factory=list)
    """Each launch's code. This is empty under the interpreter, which compiles nothing."""
    steps: list[Any] = field(default_factory=list)
    """Each launch's grid and each torch operation, with their run-time arguments."""
    is_partial: bool = False
    """Whether a real run may make other launches, since the host needed an uncomputed value."""
    binaries: Sequence[Binary] = ()
    failure: Outcome | None = None
    error: Exception | None = None
    """What the host code raised in the dry run."""

    @property
    def identity(self) -> str | None:
        """A digest that builds share if they launch the same machine code in the same way."""
        is_broken = self.failure is not None and self.failure.status != "duplicate"
        if is_broken or self.is_partial or not self.binaries:
            return None
        return digest([[binary.digest for binary in self.binaries], self.steps])

    @property
    def matrix_instructions(self) -> list[str | None]:
        return [binary.matrix_instruction for binary in self.binaries]

    def largest(self, figure: str) -> int | None:
        """Return the most that any of its kernels has of a figure of `Binary`, such as spills."""
        values = (getattr(binary, figure) for binary in self.binaries)
        return max((value for value in values if value is not None), default=None)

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


class Builder:
    """Builds the points of one call, each once."""

    def __init__(
        self, bound: BoundCall, recompile: bool = False, state: HostState | None = None
    ) -> None:
        """Pass a `state` only during trials.

        Dry runs then restore that state, call the tuner's hooks as a trial would, and are not
        shared with the call's other builders.
        """
        self._bound, self._recompile, self._state = bound, recompile, state
        self._launch = bound.launch_between_hooks if state else bound.launch
        self._pool, self._lds_bytes = bound.backend.compile_pool, bound.backend.target.lds_bytes
        self._traced: dict[Point, Build] = {} if state else bound.dry_runs
        self._first_with_identity: dict[str, Point] = {}
        self.builds: dict[Point, Build] = {}

    def trace(self, point: Point) -> Build:
        """Return a point's build as far as a dry run takes it, without compiling."""
        if point not in self._traced:
            bound = self._bound
            candidate, state = bound.candidate(point), self._state or bound.snapshot()
            try:
                build = dry_run(bound, state, candidate, self._launch)
            except Exception as error:
                if bound.tunable.must_raise(error):
                    raise
                failure = failure_from(error, "compile_error")
                # Its traceback would keep the caller's tensors alive.
                build = Build(candidate, failure=failure, error=error.with_traceback(None))
            self._traced[point] = build
        return self._traced[point]

    def build(self, points: Sequence[Point]) -> dict[Point, Build]:
        built = dict(self.build_each(points, math.inf))
        return {point: built[point] for point in points}

    def build_each(self, points: Sequence[Point], deadline: float) -> Iterator[tuple[Point, Build]]:
        """Yield builds as they finish. Past the deadline, only the first point is waited for."""
        waiting, sources = list(dict.fromkeys(points)), self._prepare(points)

        def can_go_on() -> bool:
            is_late = waiting[0] != points[0] and time.monotonic() >= deadline
            return is_late or self._next_finished(waiting) is not None

        if deadline == math.inf:  # All will be compiled, and a slow one that starts last ends late.
            sources.sort(key=_compile_cost, reverse=True)
        while waiting:
            self._pool.compile(sources, self._lds_bytes, can_go_on, self._recompile)
            if (point := self._next_finished(waiting)) is None:
                break
            waiting.remove(point)
            if point not in self.builds:
                self.builds[point] = self._finish(point)
            yield point, self.builds[point]
        if time.monotonic() >= deadline:
            self._pool.cancel()

    def _next_finished(self, points: Sequence[Point]) -> Point | None:
        """Return a compiled point, unless an earlier one may yet prove to be the same code.

        So the order of the points, and not the speed of the workers, says which is the duplicate.
        """
        unfinished = []
        for point in points:
            build = self.trace(point)
            outline = [source.options["num_warps"] for source in build.sources], build.steps
            if not self._is_compiled(point):
                unfinished.append(outline)
            elif outline not in unfinished:
                return point
        return None

    def compile_ahead(
        self, points: Sequence[Point], count: int, deadline: float, likeliest: Sequence[Point] = ()
    ) -> list[Point]:
        """Return the points that are compiled, once the first is, and `count` in all.

        At most one of the `likeliest` is then still compiling.
        """

        def can_go_on() -> bool:
            ready = list(filter(self._is_compiled, points))
            is_enough = len(ready) >= count and len({*likeliest} - {*ready}) <= 1
            return (is_enough or time.monotonic() >= deadline) and ready[:1] == list(points[:1])

        self._pool.compile(self._prepare(points), self._lds_bytes, can_go_on, self._recompile)
        if time.monotonic() >= deadline:
            self._pool.cancel()
        return list(filter(self._is_compiled, points))

    def compile_unforeseen(self, launch: Launch) -> Outcome | None:
        """Compile a launch that a partial dry run missed. Returns why it must not be made."""
        if (source := self._bound.backend.code_for(launch)) is None:
            return None
        self._pool.compile([source], self._lds_bytes, recompile=self._recompile)
        return self._failure(self._pool.compiled[source.id])

    def _prepare(self, points: Sequence[Point]) -> list[KernelSource]:
        """Start building the points' launchers, and return the sources that need compiling."""
        sources = []
        for point in points:
            for source in self.trace(point).sources:
                self._bound.backend.prepare_launches(source)
                sources.append(source)
        return sources

    def _is_compiled(self, point: Point) -> bool:
        return all(source.id in self._pool.compiled for source in self.trace(point).sources)

    def _failure(self, made: Binary | Outcome) -> Outcome | None:
        if isinstance(made, Binary) and made.lds_bytes > self._lds_bytes:
            kind = "LDS" if self._bound.backend.target.vendor == "amd" else "shared memory"
            needs = f"needs {made.lds_bytes:,} bytes of {kind}"
            reason = f"{needs}, and the limit is {self._lds_bytes:,}"
            return Outcome("too_large", reason, figures=Figures(lds_bytes=made.lds_bytes))
        return made if isinstance(made, Outcome) else None

    def _finish(self, point: Point) -> Build:
        build = self.trace(point)
        wait(filter(None, map(self._bound.backend.prepare_launches, build.sources)))
        made = [self._pool.compiled[source.id] for source in build.sources]
        binaries = [binary for binary in made if isinstance(binary, Binary)]
        failure = next(filter(None, map(self._failure, made)), build.failure)
        build = replace(build, binaries=binaries, failure=failure)
        identity = build.identity
        original = self._first_with_identity.setdefault(identity, point) if identity else point
        if original == point:
            return build
        differences = changes(point.data, original.data)
        reason = f"the same code and launch as with {show(differences or original.data)}"
        return replace(build, failure=Outcome("duplicate", reason, same_as=original))

    def inert_knobs(self) -> list[str]:
        """Return the knobs that were moved alone to each of their values, to no effect."""
        builds = self.builds.items()
        identities = {point: identity for point, build in builds if (identity := build.identity)}
        return [
            axis
            for axis, choices in self._bound.domain.choices().items()
            if not self._bound.backend.target.lacks(axis) and _is_inert(axis, choices, identities)
        ]


def failure_from(error: Exception, otherwise: Status) -> Outcome:
    status = "too_large" if isinstance(error, OutOfResources) else otherwise
    return Outcome(status, describe_error(error))


def _compile_cost(source: KernelSource) -> float:
    """Guess a compile's length, for ordering only. It grows with a thread's share of the tile."""
    sizes = [value for value in source.constants.values() if isinstance(value, int) and value > 1]
    return sum(map(math.log2, sizes)) - math.log2(source.options["num_warps"])


def _is_inert(axis: str, choices: int, identities: dict[Point, str]) -> bool:
    otherwise_equal: defaultdict[str, list[Point]] = defaultdict(list)
    for point in identities:
        otherwise_equal[canonical(point.data | {axis: None})].append(point)
    groups = [group for group in otherwise_equal.values() if len(group) > 1]
    compared = {canonical(point.data.get(axis)) for group in groups for point in group}
    return len(compared) == choices and all(
        len({identities[point] for point in group}) == 1 for group in groups
    )


def dry_run(
    bound: BoundCall, state: HostState, candidate: Candidate, run: Callable[[Candidate], object]
) -> Build:
    """Note what `run(candidate)` would launch. Its other effects are undone through `state`."""
    with start_configs_used(bound.backend):
        tracer, _ = rehearse(partial(_Tracer, bound, state, candidate), partial(run, candidate))
    return replace(tracer.build, is_partial=tracer.is_partial)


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


class _Tracer(Rehearsal):
    def __init__(self, bound: BoundCall, state: HostState, candidate: Candidate) -> None:
        super().__init__(bound, fill=0, state=state)  # Zero is safe if it is used as an index.
        self.build = Build(candidate)

    def run(self, host_code: Callable[[], Any]) -> Any:
        try:
            return super().run(host_code)
        except Exception:
            if not self.is_partial:  # With no device, a partial run goes on with made-up values.
                raise

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        arguments, extent = launch.arguments, launch.extent
        plain = {name: value for name, value in arguments.items() if _has_no_tensor(value)}
        self.build.launches.append((launch.kernel, extent, plain))
        if source := self.bound.backend.code_for(launch):
            run_time = (param.name for param in launch.kernel.params if not param.is_constexpr)
            self.build.sources.append(source)
            self.build.steps.append([extent, _geometry([arguments[name] for name in run_time])])

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        self.build.steps.append([str(operator), _geometry(list(given.values()))])
        return super().on_operation(operator, given, run)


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


def _has_no_tensor(value: Any) -> bool:
    return type(value) is int or not (torch.is_tensor(value) or tensors_in(value))


def _geometry(value: Any) -> Any:
    """Encode a value as JSON, with each tensor reduced to its dtype, shape and strides."""
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    if (tensor := tensor_of(value)) is not None:
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
