"""A race: the search among hipBLASLt's solutions for one GEMM, and its stored result.

1. One run of the bench times every solution briefly. That only picks candidates.
2. The default and the fastest candidates are checked against the CPU.
3. Those that pass are replayed by index, in turns, to choose one challenger.
4. Fresh replays of the challenger and the default give the verdict.

A rebuild of the library moves its indices, so a stored race is checked before it serves.
"""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from autotune.amd.hipblaslt import BenchProgram, Library, kernels_digest, named_kernel_folder
from autotune.inputs.gemm import DATATYPES, OPERAND_TYPES, Demand, Gemm
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, spread
from autotune.space.values import holds_sizes
from autotune.store.records import (
    file_name,
    now,
    require_not_negative,
    require_positive,
)
from autotune.store.store import Store
from autotune.targets import family_of
from autotune.terminal import progress

RACES = "hipblaslt"
"""The races' folder in the store, and the name by which `cache` knows them."""

_FINALISTS, _FIRST_REPLAYS = 3, 3
_MOST_CHECKS = 32  # Up to half of the solutions can be wrong, and those that skip work rank first.
_NO_ROW = "the bench gave no time for this index"

Decision = Literal[
    "adopt", "keep the default", "no correct solution", "nothing to deploy", "failed"
]
Entrant = tuple[BenchProgram, int]
"""The index of a solution to replay, after the bench that loads its library."""


class Solution(Struct, frozen=True):
    index: int
    name: str = ""
    raced_us: float | None = None
    """Its time in the first run. The best of many short timings is too low to decide anything."""
    us: float | None = None
    """The median of its replays."""
    spread: float | None = None
    fault: str | None = None
    kernel: str = ""
    """The name of its code, which solutions that differ only in launch arguments share."""


class Race(Struct, frozen=True):
    PATTERN: ClassVar = f"{RACES}/*/*.json"
    kernel: ClassVar = RACES

    gemm: Gemm
    library: Library
    workspace: int
    date: str
    decision: Decision
    timed: int = 0
    """How many solutions the first run timed."""
    default: Solution | None = None
    challenger: Solution | None = None
    """The fastest correct solution other than the default."""
    gain: Gain | None = None
    """The challenger against the default, from replays that did not choose it."""
    others: list[Solution] = []
    """The other finalists, and the fast solutions that failed their check."""
    notes: list[str] = []

    def validate(self) -> None:
        gemm = self.gemm
        require_positive("a size", gemm.m, gemm.n, gemm.batch_count)
        require_not_negative("a size", gemm.k, self.workspace)
        types = {getattr(gemm, name) for name in OPERAND_TYPES}
        if strange := types.union(filter(None, [gemm.bias_type])) - DATATYPES.keys():
            raise ValueError(f"{min(strange)!r} is no datatype")
        for solution in filter(None, [self.default, self.challenger, *self.others]):
            require_positive("a time", solution.us, solution.raced_us)
        if self.decision == "adopt" and self.challenger is None:
            raise ValueError("it adopts no solution")

    @property
    def stem(self) -> str:
        return _stem(self.gemm, self.library)

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.gemm.torch_sizes, sizes)

    @property
    def adopted(self) -> Solution | None:
        return self.challenger if self.decision == "adopt" else None

    @property
    def winner(self) -> Solution | None:
        """The solution that should run, which may be the default."""
        return self.default if self.decision == "keep the default" else self.adopted

    @property
    def replayed(self) -> list[Solution]:
        """The correct solutions that have a reliable time, the fastest first."""
        solutions = filter(None, [self.challenger, self.default, *self.others])
        sound = [solution for solution in solutions if solution.us and not solution.fault]
        return sorted(sound, key=lambda solution: solution.us or 0)


def _stem(gemm: Gemm, library: Library) -> str:
    build = file_name(f"{library.gfx}-{library.git}-{library.id}")
    return f"{RACES}/{build}/{gemm.m}x{gemm.n}x{gemm.k}-{gemm.id}"


def race_gemm(
    demand: Demand, bench: BenchProgram, store: Store, retune: bool = False
) -> tuple[Race, bool]:
    """Return a GEMM's race, and whether it was run now rather than found in the store."""
    workspace = demand.workspace_bytes()
    # A race whose library lacks a digest matches on the other fields. `_is_current` checks it.
    stems = [_stem(demand.gemm, bench.library), _stem(demand.gemm, bench.library.with_kernels(""))]
    with store.lock(stems[0]):  # Whoever races the same GEMM waits, and takes this result.
        stored = next(filter(None, (store.find(Race, stem) for stem in stems)), None)
        if stored and not _is_current(stored, bench):
            progress("  hipBLASLt was rebuilt after its stored race")
            stored = None
        if stored and stored.decision != "failed" and stored.workspace == workspace and not retune:
            return stored, False
        # A log of a workload that already runs our winner says nothing about the default.
        is_ours = stored and stored.adopted and stored.adopted.index == demand.index
        race = _Racer(demand.gemm, bench, workspace).run(None if is_ours else demand.index)
        if not (stored and race.decision == "failed"):
            store.save(race)
    return race, True


def _is_current(race: Race, bench: BenchProgram) -> bool:
    """Tell whether a race's indices still mean the same solutions in the bench's library."""
    raced, present = race.library, bench.library
    if raced.git != present.git:
        return False
    if raced.kernels and present.kernels:
        return raced.kernels == present.kernels
    if bench.kernel_folder:
        return False
    if present.is_committed and not (raced.kernels or present.kernels):
        return True

    def keeps_its_name(solution: Solution) -> bool:
        rows = bench.run_once(race.gemm, race.workspace, solution.index).rows
        return any(row.index == solution.index and row.name == solution.name != "" for row in rows)

    return all(map(keeps_its_name, filter(None, [race.challenger, race.default])))


def without_stale(races: Sequence[Race], bench: BenchProgram | None) -> list[Race]:
    """Keep the races of each build's latest rebuild, which is the bench's if it is that build."""
    by_build: defaultdict[Library, list[Race]] = defaultdict(list)
    for race in sorted(races, key=lambda race: race.date):
        by_build[race.library.with_kernels("")].append(race)
    kept: list[Race] = []
    for build, raced in by_build.items():
        if bench and bench.library.is_rebuild_of(build):
            kernels = bench.library.kernels
            current = [race for race in raced if _is_current(race, bench)]
        else:
            kernels = kernels_digest(named_kernel_folder(), build.gfx) or raced[-1].library.kernels
            current = [race for race in raced if race.library.kernels == kernels]
        library = build.with_kernels(kernels)
        kept += {race.gemm.id: replace(race, library=library) for race in current}.values()
    return kept


def replay_in_turns(
    gemm: Gemm, workspace: int, entrants: Sequence[Entrant], us: float, turns: int = LEAST_SAMPLES
) -> tuple[dict[Entrant, list[float]], dict[Entrant, str]]:
    """Time each entrant once a turn, in shuffled order. `us` is roughly what one call takes.

    Returns the samples of those that never failed, and the reason for each of the others.
    """
    samples: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
    faults = {}
    for _ in range(turns):
        for entrant in random.Random().sample(list(samples), len(samples)):
            bench, index = entrant
            output = bench.replay(gemm, workspace, index, us)
            row = output.row_for(index)
            if row is None or row.us is None:
                faults[entrant] = output.failure or _NO_ROW
            elif row.us < family_of(bench.library.gfx).fastest_possible_us(gemm.work):
                faults[entrant] = f"{row.us} us is less than the hardware's peak allows"
            else:
                samples[entrant].append(row.us)
                continue
            del samples[entrant]
    return samples, faults


class _Undecided(Exception):
    """The bench failed in a way that leaves the race without a decision."""


@dataclass
class _Racer:
    """One race in progress. Solutions are referred to by their indices."""

    gemm: Gemm
    bench: BenchProgram
    workspace: int
    solutions: dict[int, Solution] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    timed: int = 0
    rough_us: float = 0.0

    def run(self, logged: int | None) -> Race:
        """`logged` is the solution that the workload's log shows it running."""
        if self.gemm.is_grouped:
            return self._result("nothing to deploy", "no deployment format holds a grouped GEMM")
        if self.gemm.scale_block:
            return self._result("nothing to deploy", "hipBLASLt takes no float32 scales for blocks")
        try:
            first = self.bench.default(self.gemm, self.workspace)
            if first.failure or first.rows[0].us is None:
                raise _Undecided(f"the default does not run: {first.failure or 'it has no time'}")
            pick, self.rough_us = first.rows[0], first.rows[0].us
            self._time_all()
            # RocRoller, a second generator that makes MX kernels, has negative or hidden indices.
            if self.gemm.is_mx or pick.index is None or pick.index < 0:
                return self._result("nothing to deploy", "no file can name its solutions")
            self.solutions.setdefault(
                pick.index, Solution(pick.index, pick.name, kernel=pick.kernel)
            )
            return self._challenge(self._default(pick.index, logged))
        except _Undecided as cause:
            return self._result("failed", str(cause))

    def _time_all(self) -> None:
        progress("  racing every solution")
        output = self.bench.race(self.gemm, self.workspace, self.rough_us)
        rows = [row for row in output.rows if row.us is not None]
        self.timed = len(rows)
        for row in rows:
            if (index := row.index or 0) > 0:  # No deployment format takes a lower index.
                self.solutions[index] = Solution(index, row.name, row.us, kernel=row.kernel)
        if output.failure and not rows:
            raise _Undecided(f"the race failed: {output.failure}")
        if output.failure:
            count = f"{len(rows)} of {output.number_after('Is supported') or 'its'}"
            self.notes.append(f"the race ended after {count} solutions: {output.failure}")
        copies = output.number_after("Needed block count:") or math.inf
        if copies * self.gemm.work.bytes < family_of(self.bench.library.gfx).cache_bytes:
            self.notes.append("its operands stayed in the cache, so its times are warm")

    def _default(self, pick: int, logged: int | None) -> int:
        """Prefer what the workload really ran to the bench's own pick, if this build has it."""
        if logged is None or logged == pick:
            return pick
        row = self.bench.replay(self.gemm, self.workspace, logged, self.rough_us).row_for(logged)
        if row is None:
            self.notes.append(
                f"the workload ran solution {logged}, which this bench cannot run: if they load "
                "different builds of the library, no index from this race will work there"
            )
            return pick
        self.notes.append(f"the workload ran solution {logged}, though this bench picks {pick}")
        self.solutions.setdefault(logged, Solution(logged, row.name, kernel=row.kernel))
        return logged

    def _challenge(self, default: int) -> Race:
        progress("  checking the default and the fastest against the CPU")
        baseline = [default] if self._is_correct(default) else []
        by_time = sorted(self.solutions.values(), key=lambda rival: rival.raced_us or math.inf)
        rivals = [rival.index for rival in by_time if rival.index != default][:_MOST_CHECKS]
        finalists = list(islice(filter(self._is_correct, rivals), _FINALISTS))

        progress(f"  replaying {len(baseline + finalists)} solutions in turns")
        first = self._replay(baseline + finalists, _FIRST_REPLAYS)
        ranked = sorted(first.keys() - {default}, key=lambda index: statistics.median(first[index]))
        for challenger in ranked:
            final = self._replay([*baseline, challenger], LEAST_SAMPLES)
            if challenger not in final:
                continue
            if default not in final:
                note = f"the default fails: {self.solutions[default].fault}"
                return self._result("adopt", note, default, challenger)
            gain = judge(final[challenger], final[default], "default")
            decision: Decision = "adopt" if gain.verdict == "faster" else "keep the default"
            return replace(self._result(decision, None, default, challenger), gain=gain)
        if default in first:
            return self._result("keep the default", "it has no correct rival", default)
        return self._result("no correct solution", "all that were checked fail", default)

    def _is_correct(self, index: int) -> bool:
        """Check in a process of its own, where a solution cannot pass on another's output."""
        output = self.bench.run_once(self.gemm, self.workspace, index, verify="true")
        row = output.row_for(index)
        if output.timed_out:
            raise _Undecided(f"the check against the CPU was {output.failure}; raise --seconds")
        if row is not None and row.error is None:
            raise _Undecided("this bench printed no check against the CPU")
        fault = row.fault(self.gemm) if row else output.failure or _NO_ROW
        self.solutions[index] = replace(self.solutions[index], fault=fault)
        return fault is None

    def _replay(self, indices: list[int], turns: int) -> dict[int, list[float]]:
        entrants = [(self.bench, index) for index in indices]
        samples, faults = replay_in_turns(self.gemm, self.workspace, entrants, self.rough_us, turns)
        for (_, index), fault in faults.items():
            self.solutions[index] = replace(self.solutions[index], fault=fault)
        for (_, index), times in samples.items():
            median = statistics.median(times)
            self.solutions[index] = replace(self.solutions[index], us=median, spread=spread(times))
        return {index: times for (_, index), times in samples.items()}

    def _result(self, decision: Decision, note: str | None, *indices: int) -> Race:
        """`indices` are the default's and then the challenger's, as far as they are known."""
        others = dict(self.solutions)
        roles = dict(zip(["default", "challenger"], map(others.pop, indices), strict=False))
        race = Race(self.gemm, self.bench.library, self.workspace, now(), decision, self.timed)
        tried = [solution for solution in others.values() if solution.us or solution.fault]
        notes = [*self.notes, note] if note else self.notes
        return replace(race, **roles, others=tried, notes=notes)
