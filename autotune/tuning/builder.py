"""From points to launchable code: trace, compile, and drop what is too large or seen before.

How many programs a config launches, found without compiling or running anything.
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

from autotune.checking.observer import HostState
from autotune.device.compile import POOL, Binary
from autotune.device.triton_api import Launch, Source
from autotune.errors import one_line
from autotune.fingerprint import digest
from autotune.search.bench import Figures, Outcome, Status
from autotune.space.values import Point, canonical, changes, show
from autotune.targets import KNOBS
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import Rehearsal, Stop, Trace, dry_run, rehearse, start_configs_used
from autotune.tuning.tunable import Candidate


class ProgramCounter:
    """Counts the grid of the first launch that takes a tuned parameter, or else of the first."""

    def __init__(self, bound: BoundCall, state: HostState | None = None) -> None:
        self._bound, self._state = bound, state or bound.snapshot()
        self._counts: dict[str, int | None] = {}

    def __call__(self, points: Sequence[Point]) -> list[int | None]:
        """None where the host code fails, or computes something before it launches."""
        # Compiler knobs seldom change a grid, and multiply the number of points many times over.
        texts = [canonical({a: v for a, v in p.data.items() if a not in KNOBS}) for p in points]
        new = {text: p for text, p in zip(texts, points, strict=True) if text not in self._counts}
        if new:
            with self._state.restored(), start_configs_used(self._bound.backend):
                self._counts |= {text: self._count(point) for text, point in new.items()}
        return [self._counts[text] for text in texts]

    def _count(self, point: Point) -> int | None:
        bound, run = self._bound, partial(self._bound.launch, self._bound.candidate(point))
        with suppress(Exception):
            return rehearse(partial(_UntilLaunch, bound, self._state, point), run)[0].programs
        return None


class _UntilLaunch(Rehearsal):
    """It computes nothing, so it is quick, and adds nothing to a graph that is being captured."""

    def __init__(self, bound: BoundCall, state: HostState, point: Point) -> None:
        super().__init__(bound, None, state)
        self._axes = point.keys()
        self.programs: int | None = None

    def undone(self) -> ExitStack:
        """Reading the generators' states is slow, so the counter does that once for many runs."""
        (undo := ExitStack()).callback(self.state.restore)
        return undo

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        is_tuned = not self._axes.isdisjoint(launch.kernel.arg_names)
        if is_tuned or self.programs is None:
            self.programs = launch.programs
        if is_tuned:
            raise Stop

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if self.touches_no_data(operator):
            return run()
        # These are such as `out.zero_()`, and a server's sort of tokens by expert.
        if len(self.outputs(operator, given)) == 1 or not operator._schema.returns:
            return self.skip(operator, given, run)
        raise Stop


@dataclass(frozen=True)
class Build:
    candidate: Candidate
    trace: Trace = field(default_factory=Trace)
    binaries: Sequence[Binary] = ()
    failure: Outcome | None = None
    error: Exception | None = None
    """What the host code raised."""

    @property
    def identity(self) -> str | None:
        """Equal for builds that run the same machine code, launched in the same way."""
        is_broken = self.failure is not None and self.failure.status != "duplicate"
        if is_broken or self.trace.is_partial or not self.binaries:
            return None
        return digest([[binary.digest for binary in self.binaries], self.trace.steps])


class Builder:
    """Builds the points of one call, each once."""

    def __init__(
        self,
        bound: BoundCall,
        launch: Callable[[Candidate], object] | None = None,
        recompile: bool = False,
        state: HostState | None = None,
    ) -> None:
        self._bound, self._state = bound, state or bound.snapshot()
        self._lds_bytes = bound.backend.target.lds_bytes
        self._launch = launch or bound.launch
        self._recompile = recompile
        self._originals: dict[str, Point] = {}
        self._traced: dict[Point, Build] = bound.dry_runs if launch is None else {}
        self.builds: dict[Point, Build] = {}

    def build(self, points: Sequence[Point]) -> dict[Point, Build]:
        return dict(self.build_each(points, math.inf))

    def build_each(self, points: Sequence[Point], deadline: float) -> Iterator[tuple[Point, Build]]:
        """Yield builds in order, while the later ones go on compiling.

        Past the deadline, only the first is waited for.
        """

        def is_enough(point: Point) -> bool:
            return self.is_compiled(point) or (point != points[0] and time.monotonic() >= deadline)

        sources = self._sources(points)
        if deadline == math.inf:  # All will be compiled. A slow one that starts last ends late.
            sources.sort(key=_compile_cost, reverse=True)
        for point in dict.fromkeys(points):
            if not is_enough(point):
                POOL.compile(sources, self._lds_bytes, partial(is_enough, point), self._recompile)
            if self.is_compiled(point):
                if point not in self.builds:
                    self.builds[point] = self._finish(point, self._traced[point])
                yield point, self.builds[point]
        if time.monotonic() >= deadline:
            POOL.cancel()

    def compile_ahead(self, points: Sequence[Point], count: int, deadline: float) -> list[Point]:
        """Wait until the first point and `count` in all are compiled, and return all that are."""

        def is_enough() -> bool:
            ready = [*filter(self.is_compiled, points)]
            is_time = len(ready) >= count or time.monotonic() >= deadline
            return is_time and ready[:1] == [*points[:1]]

        POOL.compile(self._sources(points), self._lds_bytes, is_enough, self._recompile)
        if time.monotonic() >= deadline:
            POOL.cancel()
        return [*filter(self.is_compiled, points)]

    def _sources(self, points: Sequence[Point]) -> list[Source]:
        """Of points that are about to be compiled."""
        for point in points:
            self._preparations(point)
        return [source for point in points for source in self.trace(point).trace.sources]

    def is_compiled(self, point: Point) -> bool:
        return all(source.id in POOL.compiled for source in self.trace(point).trace.sources)

    def _preparations(self, point: Point) -> list[Future[None]]:
        sources = self.trace(point).trace.sources
        return [*filter(None, map(self._bound.backend.prepare_launches, sources))]

    def trace(self, point: Point) -> Build:
        """A build as far as it gets without compiling."""
        if point not in self._traced:
            candidate = self._bound.candidate(point)
            try:
                build = Build(
                    candidate, dry_run(self._bound, self._state, lambda: self._launch(candidate))
                )
            except Exception as error:
                if self._bound.tunable.must_raise(error):
                    raise
                status: Status = (
                    "too_large" if isinstance(error, OutOfResources) else "compile_error"
                )
                # Its traceback would keep the caller's tensors alive.
                error = error.with_traceback(None)
                build = Build(candidate, failure=Outcome(status, one_line(error)), error=error)
            self._traced[point] = build
        return self._traced[point]

    def compile_unforeseen(self, launch: Launch) -> Outcome | None:
        """Compile a launch that the dry run may have missed. Returns why it must not be made."""
        code = self._bound.backend.code_for(launch)
        if isinstance(code, Source):
            POOL.compile([code], self._lds_bytes, recompile=self._recompile)
        return self._failure(self._compiled(code)) if code else None

    def _compiled(self, code: Source | Binary) -> Binary | Outcome:
        return code if isinstance(code, Binary) else POOL.compiled[code.id]

    def _failure(self, made: Binary | Outcome) -> Outcome | None:
        if isinstance(made, Binary) and made.lds_bytes > self._lds_bytes:
            needs = f"needs {made.lds_bytes:,} bytes of LDS, and the limit is {self._lds_bytes:,}"
            return Outcome("too_large", needs, figures=Figures(lds_bytes=made.lds_bytes))
        return made if isinstance(made, Outcome) else None

    def _finish(self, point: Point, build: Build) -> Build:
        wait(self._preparations(point))
        made = [*map(self._compiled, build.trace.code)]
        failure = next(filter(None, map(self._failure, made)), build.failure)
        build = replace(build, binaries=[m for m in made if isinstance(m, Binary)], failure=failure)
        identity = build.identity
        if identity is None or (original := self._originals.setdefault(identity, point)) == point:
            return build
        differences = changes(point.data, original.data)
        reason = f"the same code and launch as with {show(differences or original.data)}"
        return replace(build, failure=Outcome("duplicate", reason, same_as=original))

    def fingerprints(self) -> set[str]:
        """Of all the kernels that the builds launch."""
        return {each for build in self.builds.values() for each in build.trace.fingerprints}

    def inert_knobs(self) -> list[str]:
        """The knobs that were moved alone to each of their values, and never changed the code."""
        identities = {p: identity for p, b in self.builds.items() if (identity := b.identity)}
        return [
            axis
            for axis, choices in self._bound.domain.choices().items()
            if not self._bound.backend.target.lacks(axis) and _is_inert(axis, choices, identities)
        ]


def _compile_cost(source: Source) -> float:
    """A guess, for ordering only: compile time grows with a thread's share of the tile."""
    sizes = [value for value in source.constants.values() if isinstance(value, int) and value > 1]
    return sum(map(math.log2, sizes)) - math.log2(source.options["num_warps"])


def _is_inert(axis: str, choices: int, identities: dict[Point, str]) -> bool:
    alike: defaultdict[str, list[Point]] = defaultdict(list)
    for point in identities:
        alike[canonical(point.data | {axis: None})].append(point)
    groups = [group for group in alike.values() if len(group) > 1]
    compared = {canonical(point.data.get(axis)) for group in groups for point in group}
    return len(compared) == choices and all(
        len({identities[point] for point in group}) == 1 for group in groups
    )
