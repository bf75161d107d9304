"""TensileLite as the descent's bench.

TensileLite derives whatever a candidate leaves free, and reports solutions by name alone. So a
sweep answers with each name pinned again, and a confirmation shows that the pin gives it back.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InputError, warn
from autotune.search.bench import Outcome
from autotune.search.verdict import LEAST_SAMPLES
from autotune.space.values import Point
from autotune.targets import family_of
from autotune.tensilelite.config import RunSetup, pinned
from autotune.tensilelite.names import decode
from autotune.tensilelite.runner import Run, Runner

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
