"""One GEMM's trajectory: from the best start, through the rounds, to a kernel worth deploying.

TensileLite as the descent's bench.

TensileLite derives whatever a candidate leaves free, and reports solutions by name alone. So a
sweep answers with each name pinned again, and a confirmation shows that the pin gives it back.

The kernels that a search may start from, pinned for one GEMM.
"""

import itertools
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autotune.amd.race import Race, Solution
from autotune.amd.tensile_config import RunSetup, complete, is_config, pinned, with_header_for
from autotune.amd.tensile_names import TYPES, Decoded, decode, describe, with_known_modes
from autotune.amd.tensile_problem import Part, fitted
from autotune.amd.tensile_rounds import Rounds, Screen
from autotune.amd.tensile_runner import Run, Runner, Tree
from autotune.errors import InputError, TuningError, warn
from autotune.files import require_ours, write_atomically
from autotune.inputs.gemm import Gemm
from autotune.search.bench import Outcome
from autotune.search.descent import Budget, Round, descend
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, verdict_on
from autotune.space.values import Point
from autotune.targets import family_of


def read_name(name: str, arch: str | None, logic: Path | None) -> Decoded:
    decoded = decode(name, arch)
    return complete(decoded, logic) if logic and decoded.is_partial else decoded


def pin_starts(
    names: Sequence[str],
    gemm: Gemm,
    part: Part,
    *,
    workspace: int,
    device: int = 0,
    lean: bool = False,
    logic: Path | None = None,
    tree: Tree | None = None,
) -> tuple[RunSetup, list[Point]]:
    """The names that can be pinned. The first of them decides the problem type."""
    setup, starts, accepted, refusals = None, [], [], []
    part, types = (part.as_known_to(tree.logic), tree.types) if tree else (part, TYPES)
    for name in names:
        try:
            decoded = read_name(name, part.arch, logic)
            problem = fitted(decoded.problem_type, gemm, part.arch, lean)
        except InputError as error:
            refusals.append(f"cannot pin {name[:60]}...: {error}")
            continue
        own = setup or RunSetup(gemm, problem, part, workspace, device, types)
        kernel = Point(pinned(decoded, part.arch))
        if tree is not None:
            (screened,) = tree.screen(own, [kernel])
            if screened.reason:
                refusals.append(f"this TensileLite rejects {name[:60]}...: {screened.reason}")
                continue
            kernel = screened.kernel
            if screened.name and (changed := changes(decoded, decode(screened.name))):
                warn(f"this TensileLite derives another kernel from the pin: {changed}")
        setup = own
        starts.append(kernel)
        accepted.append(decoded)
    if setup is None:
        raise InputError(
            refusals[0] if refusals else "the race left no named solution to start from"
        )
    for refusal in refusals:
        warn(refusal)
    for decoded in accepted:
        if decoded.arch != part.arch:
            warn(f"the kernel is for {decoded.arch}, and is pinned for {part.arch}")
        if decoded.is_partial:
            warn(f"the pin may not be the very kernel ({'; '.join(decoded.caveats)}); try --logic")
    return setup, starts


def changes(asked: Decoded, built: Decoded) -> str:
    """How two names differ, in what both give. Empty if they can be one solution's."""
    names = {"UseCustomMainLoopSchedule", *(asked.parameters.keys() & built.parameters.keys())}
    # A name's K is only a guess, and its tile shows in other parameters too.
    names -= {"MatrixInstruction", "ISA"}
    pairs = {name: (asked.parameters.get(name, 0), built.parameters.get(name, 0)) for name in names}
    return ", ".join(
        f"{n} {new} for {old}" for n, (old, new) in sorted(pairs.items()) if old != new
    )


PASSES = LEAST_SAMPLES
ATTEMPTS = 2
HALVINGS = 3


class TensileBench:
    def __init__(self, setup: RunSetup, runner: Runner) -> None:
        self.names: dict[Point, str] = {}
        self.notes: list[str] = []
        self._setup = setup
        self._runner = runner
        self._latest: dict[Point, Outcome] = {}
        self._wrong: set[str] = set()
        self._least_us = family_of(setup.part.arch).fastest_possible_us(setup.gemm.work)

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """All of them, since starting TensileLite costs more than any one kernel."""
        return list(itertools.islice(candidates, most))

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        outcomes = self._sweep(points[0], points[1:], HALVINGS)
        return outcomes | {points[0]: self._incumbent(points[0], outcomes)}

    def _sweep(self, best: Point, rivals: Sequence[Point], halvings: int) -> dict[Point, Outcome]:
        """One kernel can crash the code generator, which no screening foresees. Save the rest."""
        run = self._run("sweep", [best, *rivals], 1)
        if not (run.aborted and halvings and len(rivals) > 1):
            return self._outcomes(run, [best, *rivals], 1)
        half = len(rivals) // 2
        first = self._sweep(best, rivals[:half], halvings - 1)
        return first | self._sweep(best, rivals[half:], halvings - 1)

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        for _ in range(ATTEMPTS):
            timed = self.measure("confirm", points, PASSES)
            if points[0] in timed or self._is_wrong(points[0]):
                break
        else:  # Nothing may replace an incumbent that it was not timed beside.
            timed = {}
        absent = Outcome("pruned", "pinned by itself, it was not timed")
        outcomes = {point: timed.get(point, absent) for point in points}
        return outcomes | {points[0]: self._incumbent(points[0], timed)}

    def measure(self, label: str, points: Sequence[Point], passes: int) -> dict[Point, Outcome]:
        """The solutions that these points became, each with as many samples as the others."""
        return self._outcomes(self._run(label, points, passes), points, passes)

    def _run(self, label: str, points: Sequence[Point], passes: int) -> Run:
        run, folder = self._runner.run(label, self._setup, self._setup.config(points, passes))
        self._note_trouble(run, folder)
        return run

    def _outcomes(self, run: Run, points: Sequence[Point], passes: int) -> dict[Point, Outcome]:
        fewest = min(map(len, run.timings.us.values()), default=0)
        if fewest < passes:
            return {}
        outcomes = {}
        for name, times in run.timings.us.items():
            if min(times) < self._least_us:
                self.notes.append(f"{min(times):.1f} us is beyond the hardware's peak: {name}")
                self._wrong.add(name)
            if name not in self._wrong and (point := self._resolve(name, points)):
                self.names[point] = name
                outcomes[point] = Outcome(samples=tuple(times[:fewest]))
        self._latest |= outcomes
        return outcomes

    def _is_wrong(self, point: Point) -> bool:
        """One failure is final, since a kernel with a data race passes most of the time."""
        return self.names.get(point) in self._wrong

    def _incumbent(self, point: Point, outcomes: dict[Point, Outcome]) -> Outcome:
        """Its earlier time stands if a run loses it, or else anything at all would replace it."""
        if self._is_wrong(point):
            self.notes.append("THE INCUMBENT GAVE A WRONG RESULT")
            return Outcome("wrong", "it differs from the CPU's result")
        if point not in outcomes:
            self.notes.append("THE INCUMBENT WAS NOT TIMED in one of the runs")
            warn(f"TensileLite rejected or lost the incumbent, {self.names[point]}")
        return self._latest[point]

    def _note_trouble(self, run: Run, folder: Path) -> None:
        wrong = {name for name, fault in run.timings.faults.items() if fault == "FAILED"}
        self._wrong |= wrong
        if wrong:
            self.notes.append(f"{len(wrong)} kernel(s) gave wrong results and were dropped")
        if run.failure and not (wrong and run.failure == "exit status 1"):
            kept = f"; {len(run.timings.us)} timed kernel(s) were kept" * bool(run.timings.us)
            self.notes.append(f"{run.failure}{kept}; see {folder / 'tensile.log'}")

    def _resolve(self, name: str, points: Sequence[Point]) -> Point | None:
        """A name pinned again. What names hide, such as K, comes from the most similar point."""
        try:
            named = pinned(decode(name), self._setup.part.arch)
        except InputError as error:
            self.notes.append(f"cannot read {name}: {error}")
            return None

        def differences(point: Point) -> tuple[bool, int]:
            is_other_tile = _without_depth(point) != _without_depth(named)
            return is_other_tile, sum(point.get(n, value) != value for n, value in named.items())

        source = min(points, key=differences)
        if "MatrixInstruction" in source and not differences(source)[0]:
            named["MatrixInstruction"] = source["MatrixInstruction"]
        if "UseCustomMainLoopSchedule" in source:
            named.setdefault("UseCustomMainLoopSchedule", 0)
        return Point({**source, **named})


def _without_depth(kernel: Mapping[str, Any]) -> list[int]:
    instruction = list(kernel.get("MatrixInstruction", []))
    return instruction[:2] + instruction[3:]


TOOL_GAP = 0.15
"""TensileLite's client has been seen to time a kernel 12% faster than `hipblaslt-bench` does."""
SUSPICIOUS = 1.5
"""Two tools that differ by this factor are not measuring the same thing."""


@dataclass(frozen=True)
class Step:
    round: str
    candidates: int
    timed: int
    us: float | None
    adopted: bool
    kernel: str
    notes: list[str]


@dataclass(frozen=True)
class Trajectory:
    start: str
    winner: str
    us: float
    steps: list[Step]
    gain: Gain | None
    """Against the start, unless that turned out wrong."""
    against_library: list[Gain]
    """Against the default and, if that lost its race, the winner. Empty if there was no race."""
    doubts: list[str]
    """Where the two tools disagree on a start."""
    is_shipped: bool
    config: Path
    logic: Path | None
    notes: list[str]

    @property
    def objection(self) -> str | None:
        """Why it should not be deployed."""
        if self.is_shipped:
            return "the library already ships this kernel"
        if not self.against_library:
            return "it was not compared with the library's default, which takes a race"
        if self.doubts:
            return "its baseline is in doubt"
        for each in self.against_library:
            if each.verdict != "faster":
                return f"it does not beat the library's {each.baseline} ({each})"
        return None if self.logic else "TensileLite wrote no logic file"


class KernelSearch:
    def __init__(
        self, setup: RunSetup, runner: Runner, tree: Tree | None, race: Race | None, folder: Path
    ) -> None:
        self._setup, self._runner, self._tree = setup, runner, tree
        self._race, self._folder = race, folder
        self._bench = TensileBench(setup, runner)
        self._steps: list[Step] = []

    def run(
        self, starts: Sequence[Point], names: Sequence[str], report: Callable[[Step], None]
    ) -> Trajectory:
        bench = self._bench
        begun = bench.measure("starts", starts, PASSES)
        if not begun:
            raise TuningError(f"no start can be built and run: {'; '.join(bench.notes)}")
        start = min(begun, key=lambda point: begun[point].time)
        rounds = Rounds(self._setup, start, names, _screen(self._setup, self._tree, printed=start))

        def record(done: Round, candidates: int) -> None:
            kernel, notes = describe(dict(done.best or start)), list(dict.fromkeys(bench.notes))
            bench.notes.clear()
            step = Step(done.name, candidates, done.tried, done.us, done.adopted, kernel, notes)
            self._steps.append(step)
            report(step)

        def on_round(done: Round) -> None:
            candidates = rounds.enumerated.pop(done.name, 0)
            for name, count in rounds.enumerated.items():  # These had nothing left to run.
                last = self._steps[-1]
                self._steps.append(Step(name, count, 0, last.us, False, last.kernel, []))
            rounds.enumerated.clear()
            record(done, candidates)

        record(Round("start", len(begun), start.data, begun[start].time, False), len(starts))
        doubts = self._doubts(start, begun)
        descent = descend(rounds, bench, Budget(), once=True, on_round=on_round)
        on_round(descent.rounds[-1])
        best, final = descent.best, descent.outcomes
        rivals = self._rivals()
        against_library = [
            self._against(label, rival, best, final[best]) for label, rival in rivals
        ]
        config, logic = self._write_winner(best)
        return Trajectory(
            bench.names[start],
            bench.names[best],
            final[best].time,
            self._steps,
            descent.gain,
            against_library,
            doubts,
            bench.names[best] in (rival.name for _, rival in rivals),
            config,
            logic,
            bench.notes,
        )

    def _rivals(self) -> list[tuple[str, Solution]]:
        race = self._race
        named = [("default", race.default), ("raced winner", race.adopted)] if race else []
        return [(label, rival) for label, rival in named if rival and rival.us]

    def _doubts(self, start: Point, begun: dict[Point, Outcome]) -> list[str]:
        """An inflated baseline would make any kernel look like a gain, so it is timed twice."""
        here = {self._bench.names[point]: outcome.time for point, outcome in begun.items()}
        rivals = self._race.replayed if self._race else []
        if not rivals:
            return []
        # A start that was rebuilt under another name should still be near the library's best.
        pairs = [(here[rival.name], rival.us) for rival in rivals if rival.name in here]
        doubts = []
        for ours, theirs in pairs or [(begun[start].time, rivals[0].us)]:
            if theirs and abs(math.log(ours / theirs)) > math.log(SUSPICIOUS):
                doubts.append(
                    f"THE BASELINE IS IN DOUBT: {ours:.1f} us in TensileLite and {theirs:.1f} us "
                    "in hipblaslt-bench; the GPU may be shared, or the pin another kernel"
                )
                warn(doubts[-1])
        return doubts

    def _against(self, label: str, rival: Solution, best: Point, ours: Outcome) -> Gain:
        """In turns if TensileLite rebuilt that very kernel, or else across the two tools."""
        twin = next((p for p, name in self._bench.names.items() if name == rival.name), None)
        if twin is not None:
            timed = self._bench.measure("library", [*dict.fromkeys([twin, best])], PASSES)
            if {twin, best} <= timed.keys():
                return judge(timed[best].samples, timed[twin].samples, label)
        assert rival.us is not None
        speedup = rival.us / ours.time
        verdict = verdict_on(math.log(speedup), math.log1p(TOOL_GAP))
        return Gain(f"{label} in hipblaslt-bench", rival.us, speedup, TOOL_GAP, verdict)

    def _write_winner(self, best: Point) -> tuple[Path, Path | None]:
        config = self._setup.config([best], logic=True)
        write_atomically(self._folder / "winner.yaml", config)
        run, folder = self._runner.run("logic", self._setup, config)
        made = next(folder.glob("out/3_LibraryLogic/*.yaml"), None)
        if made is None or not run.timings.us:
            self._bench.notes.append(f"no logic file ({run.failure}); see {folder / 'tensile.log'}")
            return self._folder / "winner.yaml", None
        # A folder of its own, as the merge takes a whole one and may rewrite what is in it.
        kept = self._folder / f"logic-{folder.name.rpartition('-')[2]}"
        kept.mkdir(exist_ok=True)
        write_atomically(kept / made.name, with_header_for(self._setup.part, made.read_text()))
        return self._folder / "winner.yaml", kept / made.name


def _screen(setup: RunSetup, tree: Tree | None, printed: Point | None) -> Screen:
    return partial(tree.distinct, setup) if tree else partial(with_known_modes, printed=printed)


class RoundConfig(NamedTuple):
    round: str
    candidates: int
    kept: int
    """By the tree's screening."""
    config: str


def write_rounds(
    setup: RunSetup, start: Point, names: Sequence[str], tree: Tree | None, folder: Path
) -> list[RoundConfig]:
    """Each round's config as if the start were still the best."""
    rounds = Rounds(setup, start, names, _screen(setup, tree, printed=None))
    written = []
    for name in names:
        kernels, path = list(rounds.around(start, [name])), folder / f"{name}.yaml"
        require_ours(path, is_config)
        write_atomically(path, setup.config([start, *kernels]))
        written.append(RoundConfig(name, rounds.enumerated[name], len(kernels), str(path)))
    return written


def advice(trajectory: Trajectory, part: Part) -> list[str]:
    if trajectory.objection or trajectory.logic is None:
        return [f"Do not deploy this kernel: {trajectory.objection}."]
    folder = shlex.quote(str(trajectory.config.parent.absolute()))
    return [
        f"To deploy it, merge it into the logic in {part.logic_folder}:",
        f"  autotune tensile deploy {folder} --tree YOUR_TENSILELITE",
        "That prints the steps which build a library with your ROCm, and confirm it by a race.",
    ]
