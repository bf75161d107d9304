"""Learns what a call would launch with a config, and compiles that before anything is launched.

A `Builder` turns configs into `Build`s. One fails if it does not compile, needs too much shared
memory (LDS), or is the same code as an earlier one. Its *dry run* is a rehearsal of the call that
notes each launch.
"""

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from autotune.checking.tensors import tensor_of, tensors_in
from autotune.checking.trial_memory import HostState
from autotune.device.binary import Binary
from autotune.device.triton_api import KernelSource, Launch
from autotune.errors import describe_error
from autotune.fingerprint import digest, fingerprint, own_fingerprint
from autotune.search.bench import Figures, Outcome, Status
from autotune.space.values import Point, canonical, changes, encode, is_number, show, text_of
from autotune.tuning.call import BoundCall
from autotune.tuning.rehearsal import Rehearsal, rehearse, start_configs_used
from autotune.tuning.tunable import Candidate, constexprs_of

HEAVY_SPILLS = 16
"""In registers per thread. NVIDIA also counts the small stack of `sin` and `cos` as spills."""
SIMDS = 4
"""A compute unit has four SIMDs, so using fewer warps than that frees no registers."""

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
    def is_short_of_registers(self) -> bool:
        """Whether its one kernel spills heavily, and fewer warps would get no more registers."""
        spills, warps = self.largest("spills") or 0, self.largest("warps") or 0
        return len(self.sources) == 1 and spills >= HEAVY_SPILLS and warps <= SIMDS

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
        waiting = list(dict.fromkeys(points))
        queue = [(source, point) for point in waiting for source in self._prepare([point])]

        def can_go_on() -> bool:
            is_late = waiting[0] != points[0] and time.monotonic() >= deadline
            return is_late or self._next_finished(waiting) is not None

        if deadline == math.inf:  # All will be compiled, and a slow one that starts last ends late.
            queue.sort(key=lambda pair: _compile_cost(pair[0]), reverse=True)
        while waiting:
            sources = [source for source, point in queue if point not in self.builds]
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

        Of two configs with the same code, the later in the list is then always the duplicate.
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

    def give_up_on_fewer_warps(self, spilling: Build, points: Sequence[Point]) -> None:
        """Stop compiling the same kernel with fewer warps. That would only spill more."""
        spills, warps = spilling.largest("spills"), spilling.largest("warps")
        reason = f"the kernel spills {spills:,} registers a thread even with {warps} warps"
        for point in itertools.filterfalse(self._is_compiled, points):
            build = self.trace(point)
            if all(_has_fewer_warps(source, *spilling.sources) for source in build.sources):
                self.builds[point] = replace(build, failure=Outcome("pruned", reason))
                self._pool.cancel(*build.sources)

    def compile_ahead(
        self, points: Sequence[Point], count: int, deadline: float, likeliest: Sequence[Point] = ()
    ) -> list[Point]:
        """Wait for some of the points to compile, and return all that have.

        The wait is for the first point, for `count` in all, and for all but one of the `likeliest`.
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
        return [source for source in sources if source.id not in self._pool.compiled]

    def _is_compiled(self, point: Point) -> bool:
        sources = self.trace(point).sources
        return point in self.builds or all(source.id in self._pool.compiled for source in sources)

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


def _has_fewer_warps(twin: KernelSource, source: KernelSource) -> bool:
    """Whether `twin` is `source` with fewer warps, and with no other difference."""
    warps = source.options["num_warps"]
    widened = replace(twin, key=source.key, options=twin.options | {"num_warps": warps})
    return bool(twin.options["num_warps"] < warps and widened == source)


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


def _has_no_tensor(value: Any) -> bool:
    return type(value) is int or not (torch.is_tensor(value) or tensors_in(value))


def _geometry(value: Any) -> Any:
    """Encode a value as JSON, with each tensor reduced to its dtype, shape and strides."""
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    if (tensor := tensor_of(value)) is not None:
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
