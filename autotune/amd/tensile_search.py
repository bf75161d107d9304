"""One GEMM's search for a new kernel, from the best shipped solutions to advice on deploying.

`pin_starts` turns solutions' names into kernels to start from. `search_kernel` then runs the same
descent as for a Triton kernel, with `Rounds` as its space and `TensileBench` as its bench. Last, it
compares the winner with what the library already has.
"""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.amd.race import Race, Solution
from autotune.amd.tensile_names import Decoded, decode, describe, pinned
from autotune.amd.tensile_problem import Part, fitted
from autotune.amd.tensile_rounds import candidates
from autotune.amd.tensile_runner import Runner, RunSetup, TensileRun, Tree
from autotune.errors import InputError, TuningError, warn
from autotune.files import write_atomically
from autotune.search.bench import Outcome
from autotune.search.descent import Budget, Round, descend
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, verdict_on
from autotune.space.values import Point
from autotune.targets import family_of
from autotune.terminal import duration, progress

WINNER_CONFIG = "winner.yaml"

_CONFIRM_ATTEMPTS, _MOST_HALVINGS = 2, 3
_TOOL_GAP = 0.15  # TensileLite's client has timed a kernel 12% faster than hipblaslt-bench did.
_SUSPICIOUS = 1.5  # Two tools that differ by this factor are not measuring the same thing.


def pin_starts(
    names: Sequence[str], draft: RunSetup, lean: bool, logic: Path | None, tree: Tree | None
) -> tuple[RunSetup, list[Point]]:
    """Pin those of the names that can be. The first of them gives `draft` its problem type."""
    if tree:
        draft = replace(draft, part=draft.part.as_known_to(tree.logic), types=tree.types())
    setup, arch, starts, refusals = None, draft.part.arch, [], []
    for name in names:
        try:
            decoded = decode(name, arch, logic)
            problem = fitted(decoded.problem_type, draft.gemm, arch, lean)
            proposed = setup or replace(draft, problem_type=problem)
            starts.append(_pin(decoded, proposed, tree))
            setup = proposed
        except InputError as error:
            refusals.append(f"cannot pin {name[:60]}...: {error}")
    if setup is None:
        raise InputError(refusals[0])
    for refusal in refusals:
        warn(refusal)
    return setup, starts


def _pin(decoded: Decoded, setup: RunSetup, tree: Tree | None) -> Point:
    kernel = Point(pinned(decoded, setup.part.arch))
    if tree is not None:
        ((kernel, built_name, reason),) = tree.screen(setup, [kernel])
        if reason:
            raise InputError(f"this TensileLite rejects it: {reason}")
        if built_name and (changes := decode(built_name).changes_from(decoded)):
            warn(f"this TensileLite derives another kernel from the pin: {changes}")
    if decoded.arch != setup.part.arch:
        warn(f"the kernel is for {decoded.arch}, and is pinned for {setup.part.arch}")
    if decoded.is_partial:
        warn(f"the pin may not be the very kernel ({'; '.join(decoded.caveats)}); try --logic")
    return kernel


@dataclass(frozen=True)
class RoundReport:
    round: str
    candidates: int
    timed: int
    us: float | None
    """The time of the best kernel after the round, which `kernel` describes."""
    adopted: bool
    kernel: str
    notes: list[str]


@dataclass(frozen=True)
class Trajectory:
    """A finished search. `start` and `winner` are solutions' names."""

    part: Part
    start: str
    winner: str
    us: float
    steps: list[RoundReport]
    gain: Gain | None
    """The winner against the start, unless the start turned out wrong."""
    against_library: list[Gain]
    """The winner against the race's default and adopted solutions, if there was a race."""
    doubts: list[str]
    """Where TensileLite and hipblaslt-bench disagree on a start's time."""
    is_shipped: bool
    logic: str | None
    """The winner's logic file, relative to the search's folder."""
    notes: list[str]

    @property
    def objection(self) -> str | None:
        """The reason not to deploy the winner, if there is one."""
        if self.is_shipped:
            return "the library already ships this kernel"
        if not self.against_library:
            return "it was not compared with the library's default, which takes a race"
        if self.doubts:
            return "its baseline is in doubt"
        for gain in self.against_library:
            if gain.verdict != "faster":
                return f"it does not beat the library's {gain.baseline} ({gain})"
        return None if self.logic else "TensileLite wrote no logic file"

    def advice(self, folder: Path) -> list[str]:
        if self.objection:
            return [f"Do not deploy this kernel: {self.objection}."]
        argument = shlex.quote(str(folder.absolute()))
        command = f"  autotune tensile deploy {argument} --tree YOUR_TENSILELITE"
        return [f"To deploy it, merge it into the logic in {self.part.logic_folder}:", command]


def search_kernel(
    runner: Runner, tree: Tree | None, race: Race | None, starts: list[Point], names: list[str]
) -> Trajectory:
    """Descend from the fastest of the starts, through the rounds that have these `names`."""
    bench, setup = TensileBench(runner), runner.setup
    if not (begun := bench.measure("starts", starts)):
        raise TuningError(f"no start can be built and run: {'; '.join(bench.notes)}")
    start = min(begun, key=lambda point: begun[point].time)
    # TensileLite itself named this start, so the name shows how old a release it is.
    rounds = Rounds(setup, start, names, tree, is_old="StreamKForceDPOnly" not in start)
    steps: list[RoundReport] = []

    def record(done: Round) -> None:
        count = len(starts) if done.name == "start" else rounds.enumerated.get(done.name, 0)
        best, notes = describe(done.best or start), list(dict.fromkeys(bench.notes))
        steps.append(RoundReport(done.name, count, done.tried, done.us, done.adopted, best, notes))
        bench.notes.clear()
        for line in [f"{done.tried} timed; the best is {duration(done.us)}, {best}", *notes]:
            progress(f"{done.name}: {line}")

    record(Round("start", len(begun), start.data, begun[start].time, False))
    doubts = _doubts({bench.names[point]: begun[point].time for point in begun}, race)
    descent = descend(rounds, bench, Budget(), once=True, on_round=record)
    record(descent.rounds[-1])

    best, us = descent.best, descent.outcomes[descent.best].time
    shipped = {"default": race.default, "raced winner": race.adopted} if race else {}
    rivals = {label: rival for label, rival in shipped.items() if rival and rival.us}
    against_library = [_against(bench, label, rival, best, us) for label, rival in rivals.items()]
    return Trajectory(
        setup.part,
        bench.names[start],
        bench.names[best],
        us,
        steps,
        descent.gain,
        against_library,
        doubts,
        is_shipped=any(rival.name == bench.names[best] for rival in rivals.values()),
        logic=_write_logic(runner, best, bench.notes),
        notes=bench.notes,
    )


def _doubts(us_by_name: Mapping[str, float], race: Race | None) -> list[str]:
    """Check the starts' times against the race's. A slow start makes any kernel look a gain."""
    if not (rivals := race.replayed if race else []):
        return []
    pairs = [(us_by_name[rival.name], rival.us) for rival in rivals if rival.name in us_by_name]
    doubts = []
    # A start that was rebuilt under another name should still be near the library's best.
    for ours, theirs in pairs or [(min(us_by_name.values()), rivals[0].us)]:
        if theirs and max(ours / theirs, theirs / ours) > _SUSPICIOUS:
            doubts.append(
                f"THE BASELINE IS IN DOUBT: {ours:.1f} us in TensileLite and {theirs:.1f} us "
                "in hipblaslt-bench; the GPU may be shared, or the pin another kernel"
            )
            warn(doubts[-1])
    return doubts


def _against(bench: "TensileBench", label: str, rival: Solution, best: Point, us: float) -> Gain:
    """Compare in turns if TensileLite has built the rival itself, or else across the two tools."""
    twin = next((point for point, name in bench.names.items() if name == rival.name), None)
    if twin is not None:
        timed = bench.measure("library", [*dict.fromkeys([twin, best])])
        if {twin, best} <= timed.keys():
            return judge(timed[best].samples, timed[twin].samples, label)
    assert rival.us is not None
    verdict = verdict_on(math.log(rival.us / us), math.log1p(_TOOL_GAP))
    return Gain(f"{label} in hipblaslt-bench", rival.us, rival.us / us, _TOOL_GAP, verdict)


def _write_logic(runner: Runner, best: Point, notes: list[str]) -> str | None:
    """Run the winner alone to get its logic file, and return that file's relative path."""
    write_atomically(runner.folder / WINNER_CONFIG, runner.setup.config([best], logic=True))
    run, folder = runner.run("logic", [best], logic=True)
    made = next(folder.glob("out/3_LibraryLogic/*.yaml"), None)
    if made is None or not run.timings.us:
        notes.append(f"no logic file ({run.failure}); see {folder / 'tensile.log'}")
        return None
    # It gets a folder of its own, as TensileLite's merge takes a whole one and may rewrite it.
    kept = runner.folder / f"logic-{folder.name.rpartition('-')[2]}" / made.name
    kept.parent.mkdir(exist_ok=True)
    write_atomically(kept, runner.setup.part.with_header(made.read_text()))
    return str(kept.relative_to(runner.folder))


@dataclass
class Rounds:
    """The rounds as a space for `descend`. Each is one axis, whose values are whole changes."""

    setup: RunSetup
    start: Point
    names: Sequence[str]
    tree: Tree | None
    is_old: bool = False
    """Whether TensileLite surely has Stream-K's modes 1 and 2, which later releases abort on."""
    enumerated: dict[str, int] = field(default_factory=dict)
    """How many candidates each round had before they were screened."""

    @property
    def rounds(self) -> Mapping[str, tuple[str, ...]]:
        return {name: (name,) for name in self.names}

    def around(self, centre: Point, axes: Sequence[str] | None = None) -> list[Point]:
        (name,) = axes or ()
        points = candidates(self.setup, centre, name)
        self.enumerated[name] = len(points)
        if self.tree is None:
            modes = {centre.get("StreamK", 0)} | ({0, 1, 2, 3} if self.is_old else {0, 3})
            return [point for point in points if point.get("StreamK", 0) in modes]
        # The centre goes first, so that a candidate which would get its name is dropped.
        by_name: dict[object, Point] = {}
        for kernel, built_name, reason in self.tree.screen(self.setup, [centre, *points]):
            if reason is None:
                by_name.setdefault(built_name or kernel, kernel)
        return [kernel for kernel in by_name.values() if kernel != centre]

    def rejection(self, point: Point) -> None:
        return None

    def broken_preferences(self, point: Point) -> int:
        return 0


class TensileBench:
    """TensileLite as the descent's bench.

    TensileLite derives whatever a candidate leaves at `AUTO`, and reports solutions by name alone.
    So this bench answers with each name pinned again, and not with the points that it was given.
    The confirmation of a pin then shows that it gives the same kernel back.
    """

    def __init__(self, runner: Runner) -> None:
        self.names: dict[Point, str] = {}
        self.notes: list[str] = []
        self._runner, self._arch = runner, runner.setup.part.arch
        self._least_us = family_of(self._arch).fastest_possible_us(runner.setup.gemm.work)
        self._latest: dict[Point, Outcome] = {}
        # One failure is final, since a kernel with a data race passes most of the time.
        self._wrong: set[str] = set()

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """Take all the candidates, since starting TensileLite costs more than any one kernel."""
        return list(itertools.islice(candidates, most))

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        outcomes = self._sweep(points[0], points[1:], _MOST_HALVINGS)
        return outcomes | {points[0]: self._incumbent(points[0], outcomes)}

    def _sweep(self, best: Point, rivals: Sequence[Point], halvings: int) -> dict[Point, Outcome]:
        """Split the sweep if one kernel crashes the code generator, which no screening foresees."""
        run = self._run("sweep", [best, *rivals], 1)
        if not (run.aborted and halvings and len(rivals) > 1):
            return self._outcomes(run, [best, *rivals], 1)
        half = len(rivals) // 2
        first = self._sweep(best, rivals[:half], halvings - 1)
        return first | self._sweep(best, rivals[half:], halvings - 1)

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        for _ in range(_CONFIRM_ATTEMPTS):
            timed = self.measure("confirm", points)
            if points[0] in timed or self.names.get(points[0]) in self._wrong:
                break
        else:  # Nothing may replace an incumbent that it was not timed beside.
            timed = {}
        absent = Outcome("pruned", "pinned by itself, it was not timed")
        outcomes = {point: timed.get(point, absent) for point in points}
        return outcomes | {points[0]: self._incumbent(points[0], timed)}

    def measure(self, label: str, points: Sequence[Point]) -> dict[Point, Outcome]:
        """Time the solutions that these points become, in turns, often enough for a verdict."""
        return self._outcomes(self._run(label, points, LEAST_SAMPLES), points, LEAST_SAMPLES)

    def _run(self, label: str, points: Sequence[Point], passes: int) -> TensileRun:
        run, folder = self._runner.run(label, points, passes)
        wrong = {name for name, fault in run.timings.faults.items() if fault == "FAILED"}
        self._wrong |= wrong
        if wrong:
            self.notes.append(f"{len(wrong)} kernel(s) gave wrong results and were dropped")
        if run.failure and not (wrong and run.failure == "exit status 1"):
            kept = f"; {len(run.timings.us)} timed kernel(s) were kept" if run.timings.us else ""
            self.notes.append(f"{run.failure}{kept}; see {folder / 'tensile.log'}")
        return run

    def _outcomes(
        self, run: TensileRun, points: Sequence[Point], passes: int
    ) -> dict[Point, Outcome]:
        fewest = min(map(len, run.timings.us.values()), default=0)
        if fewest < passes:
            return {}
        # Only these parameters tell the points apart. Comparing all hundred would take seconds.
        first, keys, outcomes = points[0], set(itertools.chain(*points)), {}
        varied = {key for key in keys if any(point.get(key) != first.get(key) for point in points)}
        for name, times in run.timings.us.items():
            if min(times) < self._least_us:
                self.notes.append(f"{min(times):.1f} us is beyond the hardware's peak: {name}")
                self._wrong.add(name)
            if name not in self._wrong and (point := self._pin_again(name, points, varied)):
                self.names[point] = name
                outcomes[point] = Outcome(samples=tuple(times[:fewest]))
        self._latest |= outcomes
        return outcomes

    def _incumbent(self, point: Point, outcomes: dict[Point, Outcome]) -> Outcome:
        """Keep the incumbent's earlier time if a run loses it, or anything would replace it."""
        if self.names.get(point) in self._wrong:
            self.notes.append("THE INCUMBENT GAVE A WRONG RESULT")
            return Outcome("wrong", "it differs from the CPU's result")
        if point not in outcomes:
            self.notes.append("THE INCUMBENT WAS NOT TIMED in one of the runs")
            warn(f"TensileLite rejected or lost the incumbent, {self.names[point]}")
        return self._latest[point]

    def _pin_again(self, name: str, points: Sequence[Point], varied: set[str]) -> Point | None:
        """Pin a name. What names hide, such as k, comes from the most similar of the points."""
        try:
            named = pinned(decode(name), self._arch)
        except InputError as error:
            self.notes.append(f"cannot read {name}: {error}")
            return None
        instruction = _instruction_without_k(named)
        alike = [point for point in points if _instruction_without_k(point.data) == instruction]
        compared = [(key, named[key]) for key in varied & named.keys()]
        source = min(
            alike or points,
            key=lambda point: sum(point.data.get(key, value) != value for key, value in compared),
        )
        if alike and "MatrixInstruction" in source:
            named["MatrixInstruction"] = source["MatrixInstruction"]
        if "UseCustomMainLoopSchedule" in source:
            named.setdefault("UseCustomMainLoopSchedule", 0)
        return Point({**source, **named})


def _instruction_without_k(kernel: Mapping[str, Any]) -> list[int]:
    instruction = list(kernel.get("MatrixInstruction", []))
    return instruction[:2] + instruction[3:]
