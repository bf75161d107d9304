"""One GEMM's trajectory: from the best start, through the rounds, to a kernel worth deploying."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune.errors import TuningError, warn
from autotune.files.writing import require_ours, write_atomically
from autotune.hipblaslt.race import Race, Solution
from autotune.search.bench import Outcome
from autotune.search.descent import Budget, Round, descend
from autotune.search.verdict import Gain, judge, verdict_on
from autotune.space.values import Point
from autotune.tensilelite.bench import PASSES, TensileBench
from autotune.tensilelite.config import RunSetup, is_config
from autotune.tensilelite.logic import with_header_for
from autotune.tensilelite.names import describe
from autotune.tensilelite.parts import Part
from autotune.tensilelite.rounds import Rounds, Screen
from autotune.tensilelite.runner import Runner
from autotune.tensilelite.stream_k import with_known_modes
from autotune.tensilelite.tree import Tree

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
