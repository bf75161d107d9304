"""From points to launchable code: trace, compile, and drop what is too large or seen before."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from autotune.errors import one_line
from autotune.fingerprint import digest
from autotune.runtime.compiler.binary import Binary, Failure, too_large
from autotune.runtime.compiler.pool import POOL, key_of
from autotune.runtime.offer import Offer
from autotune.runtime.subject import Candidate
from autotune.runtime.trace import Trace, trace
from autotune.space.values import Point, canonical, changes, show


@dataclass(frozen=True)
class Build:
    candidate: Candidate
    trace: Trace = field(default_factory=Trace)
    binaries: Sequence[Binary] = ()
    failure: Failure | None = None
    same_as: Point | None = None

    @property
    def identity(self) -> str | None:
        """Equal for builds that run the same machine code, launched in the same way."""
        if not self.binaries:
            return None
        launches = zip(self.trace.launches, self.binaries, strict=True)
        described = [(binary.digest, each.grid, each.arguments) for each, binary in launches]
        return digest([described, self.trace.host_operations])


class Builder:
    """Builds the points of one offer, each once."""

    def __init__(
        self,
        offer: Offer,
        launch: Callable[[Candidate], object] | None = None,
        recompile: bool = False,
    ) -> None:
        self._offer = offer
        self._launch = launch or offer.launch
        self._recompile = recompile
        self._originals: dict[str, Point] = {}
        self._traced: dict[Point, Build] = {}
        self.builds: dict[Point, Build] = {}

    def build(self, points: Sequence[Point], deadline: float = float("inf")) -> dict[Point, Build]:
        """Build points in parallel. Past the deadline, only the first is waited for."""
        for point in self.compile_ahead(points, len(points), deadline):
            if point not in self.builds:
                self.builds[point] = self._judge(point, self._traced[point])
        return {point: self.builds[point] for point in points if point in self.builds}

    def compile_ahead(self, points: Sequence[Point], count: int, deadline: float) -> list[Point]:
        """Wait until the first point and `count` in all are compiled, and return all that are."""
        self._traced |= {point: self.trace(point) for point in points if point not in self._traced}
        sources = {point: self._traced[point].trace.sources for point in points}
        keys = {point: {*map(key_of, each)} for point, each in sources.items()}

        def ready() -> list[Point]:
            return [point for point in keys if keys[point] <= POOL.compiled.keys()]

        def is_enough() -> bool:
            found = ready()
            is_time = len(found) >= count or time.monotonic() >= deadline
            return is_time and found[:1] == [*points[:1]]

        wanted = itertools.chain.from_iterable(sources.values())
        POOL.compile(wanted, self._offer.target.lds_bytes, is_enough, self._recompile)
        if time.monotonic() >= deadline:
            POOL.abandon()
        return ready()

    def trace(self, point: Point) -> Build:
        """A build as far as it gets without compiling."""
        candidate = self._offer.candidate(point)
        try:
            found = trace(lambda: self._launch(candidate), self._offer.call.tensors.values())
        except Exception as error:
            return Build(candidate, failure=Failure("compile_error", one_line(error)))
        return Build(candidate, found)

    def _judge(self, point: Point, build: Build) -> Build:
        binaries = []
        for launch in build.trace.launches:
            code = launch.code
            made = code if isinstance(code, Binary) else POOL.compiled[key_of(code)]
            if isinstance(made, Failure):
                return replace(build, failure=made)
            if made.lds_bytes > (limit := self._offer.target.lds_bytes):
                return replace(build, failure=too_large(made.lds_bytes, limit))
            binaries.append(made)
        build = replace(build, binaries=binaries)
        identity = build.identity
        if identity is None or (original := self._originals.setdefault(identity, point)) == point:
            return build
        differences = changes(point.data, original.data)
        reason = f"the same code and launch as with {show(differences or original.data)}"
        return replace(build, failure=Failure("duplicate", reason), same_as=original)

    def inert_knobs(self) -> list[str]:
        """The knobs that were moved alone to each of their values, and never changed the code."""
        identities = {p: identity for p, b in self.builds.items() if (identity := b.identity)}
        return [
            axis
            for axis, choices in self._offer.domain.choices().items()
            if not self._offer.target.lacks(axis) and _is_inert(axis, choices, identities)
        ]


def _is_inert(axis: str, choices: int, identities: dict[Point, str]) -> bool:
    alike: defaultdict[str, list[Point]] = defaultdict(list)
    for point in identities:
        alike[canonical(point.data | {axis: None})].append(point)
    groups = [group for group in alike.values() if len(group) > 1]
    compared = {canonical(point.data.get(axis)) for group in groups for point in group}
    return len(compared) == choices and all(
        len({identities[point] for point in group}) == 1 for group in groups
    )
