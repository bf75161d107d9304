"""The correctness gate for one output: against a reference, or by a vote of the configs.

A judge may change its mind about a config as more of them are seen, so it is asked every time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from autotune.runtime.buffers import Output
from autotune.runtime.closeness import describe, mismatches
from autotune.space.values import Point

QUORUM = 3
MAX_CAMPS = 6
"""How many differing results are kept while no three agree."""
SAME_ELEMENTS = 0.9
"""Share of written elements that two configs must have in common to be held to the same values."""


class Judge(Protocol):
    def submit(
        self, point: Point, output: Output, tolerance: float, rerun: Callable[[], Output]
    ) -> None: ...

    def fault(self, point: Point) -> str | None:
        """Why a config must not win, if it must not."""

    def doubt(self, point: Point) -> str | None:
        """Why a config without a fault is still unchecked, if it is."""


class ReferenceJudge:
    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = expected
        self._faults: dict[Point, str] = {}
        self._skipped: dict[Point, int] = {}

    def submit(
        self, point: Point, output: Output, tolerance: float, rerun: Callable[[], Output]
    ) -> None:
        if output.values.shape != self._expected.shape:
            found, wanted = list(output.values.shape), list(self._expected.shape)
            self._faults[point] = f"has shape {found}, and the reference's is {wanted}"
        elif (wrong := mismatches(output.values, self._expected, tolerance)).any():
            examples = describe(output.values, self._expected, wrong)
            self._faults[point] = f"differs from the reference in {examples}"
        elif output.skipped is not None:
            self._skipped[point] = output.skipped

    def fault(self, point: Point) -> str | None:
        if point in self._skipped and (extra := self._skipped[point] - min(self._skipped.values())):
            return f"is left unwritten in {extra:,} elements that other configs write"
        return self._faults.get(point)

    def doubt(self, point: Point) -> str | None:
        return None


@dataclass(eq=False)
class _Camp:
    """Configs that agree with each other."""

    output: Output | None
    nans: int
    tolerance: float
    repeatable: bool = True
    votes: int = 0
    fault: str | None = None


class VoteJudge:
    """The first three configs to agree define the right answer."""

    def __init__(self) -> None:
        self._camps: list[_Camp] = []
        self._camp_of: dict[Point, _Camp] = {}
        self._majority: _Camp | None = None

    def submit(
        self, point: Point, output: Output, tolerance: float, rerun: Callable[[], Output]
    ) -> None:
        camp = next((c for c in self._camps if _agrees(output, c, tolerance)), None)
        if camp is None:
            made_nan = output.written & (output.values != output.values)
            camp = _Camp(output.copy(), int(made_nan.count_nonzero()), tolerance)
            camp.repeatable = _agrees(rerun(), camp, tolerance)
            self._camps.append(camp)
        camp.votes += 1
        self._camp_of[point] = camp
        if self._majority is None and camp.votes >= QUORUM and not self.fault(point):
            self._majority = camp
        self._settle()

    def _settle(self) -> None:
        """Judge the dissenters if there is a majority, and free the results no longer needed."""
        held = [camp for camp in self._camps if camp.output and camp is not self._majority]
        if self._majority is not None:
            for camp in held:
                camp.fault = _dissent(camp, self._majority) if camp.repeatable else None
                camp.output = None
        elif len(held) > MAX_CAMPS:
            min(held, key=lambda camp: camp.votes).output = None

    def fault(self, point: Point) -> str | None:
        camp = self._camp_of.get(point)
        if camp is None:
            return None
        if camp.nans and any(not other.nans for other in self._camps):
            return f"holds {camp.nans:,} NaN where other configs make none"
        if self._majority and self._majority.nans and not camp.nans:
            return None  # The majority was the faulty side.
        return camp.fault

    def doubt(self, point: Point) -> str | None:
        camp = self._camp_of.get(point)
        if camp is None:
            return None
        if not camp.repeatable:
            return "it differs between two runs of one config"
        if camp is self._majority or len(self._camps) == 1:
            return None
        return "configs fill it differently, and no three that agree write the same elements"


def _agrees(output: Output, camp: _Camp, tolerance: float) -> bool:
    other = camp.output
    if other is None or output.values.shape != other.values.shape:
        return False
    if None not in (output.skipped, other.skipped) and output.skipped != other.skipped:
        return False
    tolerance = max(tolerance, camp.tolerance)
    return (
        torch.equal(output.values, other.values) or not _differences(output, other, tolerance).any()
    )


def _differences(output: Output, other: Output, tolerance: float) -> torch.Tensor:
    # What neither wrote may be garbage, which must not set the scale of the errors.
    touched = output.written | other.written
    if touched.all():
        return mismatches(output.values, other.values, tolerance)
    blank = output.values.new_zeros(())
    ours, theirs = (each.values.where(touched, blank) for each in (output, other))
    return mismatches(ours, theirs, tolerance)


def _dissent(camp: _Camp, majority: _Camp) -> str | None:
    """A camp's fault, or None if it may just lay out its results differently."""
    ours, theirs = camp.output, majority.output
    if ours is None or theirs is None or ours.values.shape != theirs.values.shape:
        return None
    both, either = ours.written & theirs.written, ours.written | theirs.written
    wrong = both & _differences(ours, theirs, max(camp.tolerance, majority.tolerance))
    if wrong.any():
        if both.count_nonzero() < SAME_ELEMENTS * either.count_nonzero():
            return None
        examples = describe(ours.values, theirs.values, wrong)
        return f"differs from {QUORUM} configs that agree in {examples}"
    if unwritten := int((theirs.written & ~ours.written).count_nonzero()):
        return f"is left unwritten in {unwritten:,} elements that other configs write"
    return None
