"""Racing a GEMM's solutions. One quick run ranks them; checks and replays in turns decide.

Telling whether a stored race still describes the library, which may have been rebuilt.

The stored outcome of racing one GEMM's solutions, on one build and GPU.
"""

import dataclasses
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, structs
from msgspec.structs import replace

from autotune.amd import hipblaslt as kernel_files
from autotune.amd.hipblaslt import BenchProgram, Library, Run
from autotune.errors import warn
from autotune.inputs.bench_text import Row
from autotune.inputs.gemm import DATATYPES, OPERAND_TYPES, Demand, Gemm
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, spread
from autotune.space.keys import holds_sizes
from autotune.store.records import (
    file_name,
    now,
    require_not_negative,
    require_positive,
    require_possible,
)
from autotune.store.store import Store
from autotune.targets import family_of

RACES = "hipblaslt"
"""Their folder, and the name that `cache` knows them by."""

Decision = Literal[
    "adopt", "keep the default", "no correct solution", "nothing to deploy", "failed"
]


class Solution(Struct, frozen=True):
    index: int
    name: str = ""
    raced_us: float | None = None
    """From the race, where the best of many short timings is too low. It decides nothing."""
    us: float | None = None
    """The median of its replays."""
    spread: float | None = None
    fault: str | None = None
    kernel: str = ""
    """The name of its code, which several solutions can share."""


class Race(Struct, frozen=True):
    PATTERN: ClassVar = f"{RACES}/*/*.json"
    kernel: ClassVar = RACES

    gemm: Gemm
    library: Library
    workspace: int
    date: str
    decision: Decision
    timed: int = 0
    """How many solutions the race timed."""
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
        require_possible(self.gain)
        if self.decision == "adopt" and self.challenger is None:
            raise ValueError("it adopts no solution")

    @property
    def stem(self) -> str:
        return race_stem(self.gemm, self.library)

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.gemm.torch_sizes, sizes)

    @property
    def winner(self) -> Solution | None:
        """What should run."""
        return {"adopt": self.challenger, "keep the default": self.default}.get(self.decision)

    @property
    def replayed(self) -> list[Solution]:
        """The correct solutions that have a time to trust, the fastest first."""
        solutions = filter(None, [self.challenger, self.default, *self.others])
        return sorted((s for s in solutions if s.us and not s.fault), key=lambda s: s.us or 0)

    @property
    def adopted(self) -> Solution | None:
        return self.challenger if self.decision == "adopt" else None


def race_stem(gemm: Gemm, library: Library) -> str:
    build = file_name(f"{library.gfx}-{library.git}-{library.id}")
    return f"{RACES}/{build}/{gemm.m}x{gemm.n}x{gemm.k}-{gemm.id}"


def is_current(race: Race, bench: BenchProgram) -> bool:
    """By the library's files, or if either side's are unknown, by the names at its indices."""
    then, now = race.library, bench.library
    if then.git != now.git:
        return False
    if then.kernels and now.kernels:
        return then.kernels == now.kernels
    if kernel_files.named_folder():
        return False
    if now.is_committed and not (then.kernels or now.kernels):
        return True
    return all(
        each.name and each.name == bench.name_at(race.gemm, race.workspace, each.index)
        for each in filter(None, [race.challenger, race.default])
    )


def without_stale(races: Sequence[Race], bench: BenchProgram | None) -> list[Race]:
    """Of each build's races, those for its latest rebuild: the bench's, if it is of that build."""
    builds: defaultdict[Library, list[Race]] = defaultdict(list)
    for race in sorted(races, key=lambda race: race.date):
        builds[dataclasses.replace(race.library, kernels="")].append(race)
    kept: list[Race] = []
    for build, own in builds.items():
        if bench and bench.library.is_rebuild_of(build):
            kernels, current = bench.library.kernels, [r for r in own if is_current(r, bench)]
        else:
            kernels = kernel_files.kernels_loaded_by(None, build.gfx) or own[-1].library.kernels
            current = [race for race in own if race.library.kernels == kernels]
        library = dataclasses.replace(build, kernels=kernels)
        kept += {r.gemm.id: structs.replace(r, library=library) for r in current}.values()
    order = {race.gemm.id: place for place, race in enumerate(races)}
    return sorted(kept, key=lambda race: order[race.gemm.id])


def warn_if_unchecked(library: Library, bench: BenchProgram | None) -> None:
    """Races may be exported on another machine than their own, so this is no error."""
    if bench and not bench.library.is_rebuild_of(library):
        warn(f"the races ran on {library}, and their indices do not fit {bench.library} here")
    elif not (bench or library.is_committed or kernel_files.named_folder()):
        warn(
            f"{library} may have been rebuilt since the races, which would move its indices; "
            "name its bench with --bench to check"
        )


FINALISTS = 3
MOST_CHECKS = 32
"""Up to half of a GEMM's solutions can be wrong, and those that skip work rank first."""
FIRST_REPLAYS = 3
FINAL_REPLAYS = LEAST_SAMPLES


def race_gemm(
    demand: Demand,
    bench: BenchProgram,
    workspace: int | None = None,
    retune: bool = False,
    report: Callable[[str], None] = lambda step: None,
) -> tuple[Race, bool]:
    """A GEMM's race on this build, and whether it was run now rather than found in the store."""
    workspace = demand.workspace_bytes(workspace)
    store, stem = Store(), race_stem(demand.gemm, bench.library)
    with store.lock_item(stem):  # Whoever races the same GEMM waits, and takes this result.
        # A race from when the library's files were not known is filed without them.
        unknown = race_stem(demand.gemm, dataclasses.replace(bench.library, kernels=""))
        stored = store.find(Race, stem) or store.find(Race, unknown)
        if stored and not is_current(stored, bench):
            report("hipBLASLt was rebuilt after its stored race")
            stored = None
        if stored and stored.decision != "failed" and stored.workspace == workspace and not retune:
            return stored, False
        # A log of a workload that already runs our winner says nothing about the default.
        is_ours = stored and stored.adopted and stored.adopted.index == demand.index
        race = _Racer(demand, bench, workspace, report).run(None if is_ours else demand.index)
        if not (stored and race.decision == "failed"):
            store.save(race)
    return race, True


class _Undecided(Exception):
    """The race cannot be decided."""


class _Racer:
    def __init__(
        self, demand: Demand, bench: BenchProgram, workspace: int, report: Callable[[str], None]
    ) -> None:
        self.gemm = demand.gemm
        self.bench = bench
        self.workspace = workspace
        self.report = report
        self.target = family_of(bench.library.gfx)
        self.solutions: dict[int, Solution] = {}
        self.notes: list[str] = []
        self.timed = 0
        self.rough_us = 0.0

    def run(self, logged: int | None) -> Race:
        if self.gemm.is_grouped:
            return self._result("nothing to deploy", "no deployment format holds a grouped GEMM")
        if self.gemm.scale_block:
            return self._result("nothing to deploy", "hipBLASLt takes no float32 scales for blocks")
        try:
            return self._decide(logged)
        except _Undecided as cause:
            return self._result("failed", str(cause))

    def _decide(self, logged: int | None) -> Race:
        first = self.bench.default(self.gemm, self.workspace)
        if first.failure or first.rows[0].us is None:
            raise _Undecided(f"the default does not run: {first.failure or 'it has no time'}")
        pick, self.rough_us = first.rows[0], first.rows[0].us
        ranking = self._time_all()
        if self.gemm.is_mx or pick.index is None or pick.index < 0:
            return self._result("nothing to deploy", _without_indices(ranking))
        self._enter([pick, *ranking])
        default = self._baseline(pick.index, logged)

        self.report("checking the default and the fastest against the CPU")
        is_correct = self._check(default)
        rivals = sorted(set(self.solutions) - {default}, key=self._raced_us)[:MOST_CHECKS]
        finalists: list[int] = []
        for index in rivals:
            if len(finalists) < FINALISTS and self._check(index):
                finalists.append(index)

        self.report(f"replaying {len(finalists) + is_correct} solutions in turns")
        baseline = [default] * is_correct
        first_times = self._replay([*baseline, *finalists], FIRST_REPLAYS)
        for challenger in sorted(
            set(first_times) - {default}, key=lambda i: statistics.median(first_times[i])
        ):
            final = self._replay([*baseline, challenger], FINAL_REPLAYS)
            if challenger in final:
                return self._judge(default, challenger, final)
        if default in first_times:
            return self._result("keep the default", "it has no correct rival", default)
        checked = len(rivals) + 1
        return self._result("no correct solution", f"all {checked} that were checked fail", default)

    def _time_all(self) -> list[Row]:
        self.report("racing every solution")
        run = self.bench.race(self.gemm, self.workspace, self.rough_us)
        rows = [row for row in run.rows if row.us is not None]
        self.timed = len(rows)
        if run.failure and not rows:
            raise _Undecided(f"the race failed: {run.failure}")
        if run.failure:
            of = f" of {run.offered}" if run.offered else ""
            self.notes.append(f"the race ended after {len(rows)}{of} solutions: {run.failure}")
        if (
            run.rotated_copies
            and run.rotated_copies * self.gemm.work.bytes < self.target.cache_bytes
        ):
            self.notes.append(
                "its operands could not be rotated out of the cache, so times are warm"
            )
        return rows

    def _enter(self, rows: Sequence[Row]) -> None:
        for row in rows:
            # No deployment format takes an index below 1.
            if row.index is not None and (row.index > 0 or row is rows[0]):
                raced_us = None if row is rows[0] else row.us
                self.solutions[row.index] = Solution(
                    row.index, row.name, raced_us, kernel=row.kernel
                )

    def _baseline(self, pick: int, logged: int | None) -> int:
        """What the workload really ran is the default, if this build has it."""
        if logged is None or logged == pick:
            return pick
        row = _row_of(self.bench.replay(self.gemm, self.workspace, logged, self.rough_us), logged)
        if row is None:
            self.notes.append(
                f"the workload ran solution {logged}, which this bench cannot run: if they load "
                "different builds of the library, no index from this race will work there"
            )
            return pick
        self.notes.append(f"the workload ran solution {logged}, though this bench picks {pick}")
        self.solutions.setdefault(logged, Solution(logged, row.name, kernel=row.kernel))
        return logged

    def _raced_us(self, index: int) -> float:
        return self.solutions[index].raced_us or math.inf

    def _check(self, index: int) -> bool:
        run = self.bench.verify(self.gemm, self.workspace, index)
        row = _row_of(run, index)
        if run.timed_out:
            raise _Undecided(f"the check against the CPU was {run.failure}; raise --seconds")
        if row is not None and row.error is None:
            raise _Undecided("this bench printed no check against the CPU")
        fault = _why_not(run) if row is None else row.fault(self.gemm)
        self._update(index, fault=fault)
        return fault is None

    def _replay(self, indices: list[int], times: int) -> dict[int, list[float]]:
        """Samples of those that never fail. Each is a process, since the bench gives one mean."""
        samples: dict[int, list[float]] = {index: [] for index in indices}
        least_us = self.target.fastest_possible_us(self.gemm.work)
        for _ in range(times):
            for index in random.Random().sample(list(samples), len(samples)):
                run = self.bench.replay(self.gemm, self.workspace, index, self.rough_us)
                row = _row_of(run, index)
                us = row.us if row else None
                if us is not None and us >= least_us:
                    samples[index].append(us)
                    continue
                del samples[index]
                too_fast = f"{us} us is less than the hardware's peak allows"
                self._update(index, fault=_why_not(run) if us is None else too_fast)
        for index, each in samples.items():
            self._update(index, us=statistics.median(each), spread=spread(each))
        return samples

    def _judge(self, default: int, challenger: int, final: dict[int, list[float]]) -> Race:
        baseline = self.solutions[default]
        if default not in final:
            return self._result(
                "adopt", f"the default fails: {baseline.fault}", default, challenger
            )
        gain = judge(final[challenger], final[default], "default")
        decision: Decision = "adopt" if gain.verdict == "faster" else "keep the default"
        return replace(self._result(decision, None, default, challenger), gain=gain)

    def _update(self, index: int, **changes: Any) -> None:
        self.solutions[index] = replace(self.solutions[index], **changes)

    def _result(
        self,
        decision: Decision,
        note: str | None,
        default: int | None = None,
        challenger: int | None = None,
    ) -> Race:
        others = [s for i, s in self.solutions.items() if i not in (default, challenger)]
        return Race(
            self.gemm,
            self.bench.library,
            self.workspace,
            now(),
            decision,
            self.timed,
            None if default is None else self.solutions[default],
            None if challenger is None else self.solutions[challenger],
            others=[solution for solution in others if solution.us or solution.fault],
            notes=[*self.notes, *filter(None, [note])],
        )


def _row_of(run: Run, index: int) -> Row | None:
    """Exit status 0 proves nothing: only a row for the very index asked for does."""
    return None if run.failure else next((row for row in run.rows if row.index == index), None)


def _why_not(run: Run) -> str:
    return run.failure or "the bench gave no time for this index"


def _without_indices(ranking: Sequence[Row]) -> str:
    times = [row.us or math.inf for row in ranking]
    place = sum(us < times[0] for us in times) + 1 if times else 1
    return (
        f"the library's own pick came {place} of {len(times)} in the race, and these solutions "
        "have no index that a file could name"
    )
