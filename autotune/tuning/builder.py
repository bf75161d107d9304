"""Turns configs into code that can be launched, and drops those that need not be tried.

A `Builder` dry-runs a config to find its kernels, and has the backend's worker processes compile
them. The resulting `Build` fails if it does not compile, needs too much shared memory (LDS), or is
the same code as an earlier config's. `ProgramCounter` finds only a config's grid, far sooner.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from triton.runtime.errors import OutOfResources

from autotune.checking.trial_memory import HostState
from autotune.device.compile import Binary
from autotune.device.triton_api import KernelSource, Launch
from autotune.errors import describe_error
from autotune.fingerprint import digest
from autotune.search.bench import Figures, Outcome, Status
from autotune.space.values import Point, canonical, changes, show
from autotune.targets import KNOBS
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import (
    DryRunTrace,
    Rehearsal,
    StopRehearsal,
    dry_run,
    rehearse,
    start_configs_used,
)
from autotune.tuning.tunable import Candidate


@dataclass(frozen=True)
class Build:
    candidate: Candidate
    trace: DryRunTrace = field(default_factory=DryRunTrace)
    binaries: Sequence[Binary] = ()
    failure: Outcome | None = None
    error: Exception | None = None
    """What the host code raised in the dry run."""

    @property
    def identity(self) -> str | None:
        """A digest that builds share if they launch the same machine code in the same way."""
        is_broken = self.failure is not None and self.failure.status != "duplicate"
        if is_broken or self.trace.is_partial or not self.binaries:
            return None
        return digest([[binary.digest for binary in self.binaries], self.trace.steps])

    @property
    def matrix_instructions(self) -> list[str | None]:
        return [binary.matrix_instruction for binary in self.binaries]

    def largest(self, figure: str) -> int | None:
        """Return the most that any of its kernels has of a figure of `Binary`, such as spills."""
        values = (getattr(binary, figure) for binary in self.binaries)
        return max((value for value in values if value is not None), default=None)


class Builder:
    """Builds the points of one call, each once."""

    def __init__(
        self,
        bound: BoundCall,
        launch: Callable[[Candidate], object] | None = None,
        recompile: bool = False,
        state: HostState | None = None,
    ) -> None:
        """Trials pass a `launch` that calls the user's hooks, and the `state` that they restore."""
        self._bound, self._recompile, self._state = bound, recompile, state
        self._launch = launch or bound.launch
        self._pool, self._lds_bytes = bound.backend.compile_pool, bound.backend.target.lds_bytes
        self._traced: dict[Point, Build] = bound.dry_runs if launch is None else {}
        self._first_with_identity: dict[str, Point] = {}
        self.builds: dict[Point, Build] = {}

    def trace(self, point: Point) -> Build:
        """Return a point's build as far as a dry run takes it, without compiling."""
        if point not in self._traced:
            bound = self._bound
            candidate, state = bound.candidate(point), self._state or bound.snapshot()
            try:
                build = Build(candidate, dry_run(bound, state, partial(self._launch, candidate)))
            except Exception as error:
                if bound.tunable.must_raise(error):
                    raise
                is_too_large = isinstance(error, OutOfResources)
                status: Status = "too_large" if is_too_large else "compile_error"
                # Its traceback would keep the caller's tensors alive.
                error = error.with_traceback(None)
                build = Build(
                    candidate, failure=Outcome(status, describe_error(error)), error=error
                )
            self._traced[point] = build
        return self._traced[point]

    def build(self, points: Sequence[Point]) -> dict[Point, Build]:
        return dict(self.build_each(points, math.inf))

    def build_each(self, points: Sequence[Point], deadline: float) -> Iterator[tuple[Point, Build]]:
        """Yield builds in order, while the later ones go on compiling.

        Past the deadline, only the first is waited for.
        """

        def can_go_on(point: Point) -> bool:
            return self._is_compiled(point) or (point != points[0] and time.monotonic() >= deadline)

        sources = self._prepare(points)
        if deadline == math.inf:  # All will be compiled, and a slow one that starts last ends late.
            sources.sort(key=_compile_cost, reverse=True)
        for point in dict.fromkeys(points):
            if not can_go_on(point):
                until = partial(can_go_on, point)
                self._pool.compile(sources, self._lds_bytes, until, self._recompile)
            if self._is_compiled(point):
                if point not in self.builds:
                    self.builds[point] = self._finish(point)
                yield point, self.builds[point]
        if time.monotonic() >= deadline:
            self._pool.cancel()

    def compile_ahead(self, points: Sequence[Point], count: int, deadline: float) -> list[Point]:
        """Wait until the first point and `count` in all are compiled, and return all that are."""

        def can_go_on() -> bool:
            ready = list(filter(self._is_compiled, points))
            is_time = len(ready) >= count or time.monotonic() >= deadline
            return is_time and ready[:1] == list(points[:1])

        self._pool.compile(self._prepare(points), self._lds_bytes, can_go_on, self._recompile)
        if time.monotonic() >= deadline:
            self._pool.cancel()
        return list(filter(self._is_compiled, points))

    def compile_unforeseen(self, launch: Launch) -> Outcome | None:
        """Compile a launch that a partial dry run missed. Returns why it must not be made."""
        code = self._bound.backend.code_for(launch)
        if isinstance(code, KernelSource):
            self._pool.compile([code], self._lds_bytes, recompile=self._recompile)
        return self._failure(self._compiled(code)) if code else None

    def _prepare(self, points: Sequence[Point]) -> list[KernelSource]:
        """Start building the points' launchers, and return the sources that need compiling."""
        for point in points:
            self._launcher_builds(point)
        return [source for point in points for source in self.trace(point).trace.sources]

    def _launcher_builds(self, point: Point) -> list[Future[None]]:
        sources = self.trace(point).trace.sources
        return list(filter(None, map(self._bound.backend.prepare_launches, sources)))

    def _is_compiled(self, point: Point) -> bool:
        return all(source.id in self._pool.compiled for source in self.trace(point).trace.sources)

    def _compiled(self, code: KernelSource | Binary) -> Binary | Outcome:
        return code if isinstance(code, Binary) else self._pool.compiled[code.id]

    def _failure(self, made: Binary | Outcome) -> Outcome | None:
        if isinstance(made, Binary) and made.lds_bytes > self._lds_bytes:
            needs = f"needs {made.lds_bytes:,} bytes of LDS, and the limit is {self._lds_bytes:,}"
            return Outcome("too_large", needs, figures=Figures(lds_bytes=made.lds_bytes))
        return made if isinstance(made, Outcome) else None

    def _finish(self, point: Point) -> Build:
        wait(self._launcher_builds(point))
        build = self.trace(point)
        made = list(map(self._compiled, build.trace.code))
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

    def fingerprints(self) -> set[str]:
        """Return the fingerprints of all the kernels that the builds launch."""
        return set().union(*(build.trace.fingerprints for build in self.builds.values()))

    def inert_knobs(self) -> list[str]:
        """Return the knobs that were moved alone to each of their values, to no effect."""
        builds = self.builds.items()
        identities = {point: identity for point, build in builds if (identity := build.identity)}
        return [
            axis
            for axis, choices in self._bound.domain.choices().items()
            if not self._bound.backend.target.lacks(axis) and _is_inert(axis, choices, identities)
        ]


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

    def undone(self) -> ExitStack:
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
            raise StopRehearsal

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if self.touches_no_data(operator):
            return run()
        # Operations in place can be skipped, such as `out.zero_()` or a sort of tokens by expert.
        if len(self.outputs(operator, given)) == 1 or not operator._schema.returns:
            return self.skip(operator, given, run)
        raise StopRehearsal
