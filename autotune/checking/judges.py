"""Judging one output: against a reference, or by a vote of the configs.

A judge may change its mind about a config as more of them are seen, so it is asked every time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from autotune.checking import mx
from autotune.checking.closeness import describe, mismatches
from autotune.checking.saved_tensors import Output
from autotune.checking.tensors import bits, comparable
from autotune.space.values import Point

QUORUM = 3
MAX_GROUPS = 6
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
        self._expected = mx.stored_as(output.values.dtype, self._expected)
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
class _Group:
    """Configs that agree with each other."""

    output: Output | None
    """Dropped once it is no longer needed."""
    written: int
    nans: int
    tolerance: float
    repeatable: bool = True
    votes: int = 0
    fault: str | None = None


class VoteJudge:
    """The first three configs to agree define the right answer."""

    def __init__(self, inputs_hold_nan: Callable[[], bool]) -> None:
        self._inputs_hold_nan = inputs_hold_nan
        self._groups: list[_Group] = []
        self._group_of: dict[Point, _Group] = {}
        self._majority: _Group | None = None

    def submit(
        self, point: Point, output: Output, tolerance: float, rerun: Callable[[], Output]
    ) -> None:
        group = next((each for each in self._groups if _agrees(output, each, tolerance)), None)
        if group is None:
            made_nan = output.written & comparable(output.values).isnan()
            counts = (int(mask.count_nonzero()) for mask in (output.written, made_nan))
            group = _Group(output, next(counts), next(counts), tolerance)
            group.repeatable = _agrees(rerun(), group, tolerance)
            self._groups.append(group)
        group.votes += 1
        self._group_of[point] = group
        self._settle()

    def _settle(self) -> None:
        """Judge the dissenters if there is a majority, and free the results no longer needed."""
        held = [group for group in self._groups if group.output]
        if self._majority is None or self._nan_fault(self._majority):
            able = (g for g in held if g.votes >= QUORUM and not self._nan_fault(g))
            self._majority = next(able, None)
        majority, others = self._majority, [group for group in held if group is not self._majority]
        for group in others:
            # Where only one side has NaN, later votes may still change which side is right.
            if majority and bool(group.nans) == bool(majority.nans):
                group.fault = _dissent(group, majority) if group.repeatable else None
                group.output = None
        if len(others := [group for group in others if group.output]) > MAX_GROUPS:
            min(others, key=lambda group: group.votes).output = None

    def _nan_fault(self, group: _Group) -> str | None:
        """NaN loses to no NaN, unless more configs make it and there is a reason why they do."""
        for other in (other for other in self._groups if bool(other.nans) != bool(group.nans)):
            with_nan, without = (group, other) if group.nans else (other, group)
            is_outvoted = with_nan.votes > without.votes
            if is_outvoted and (without.written < with_nan.written or self._inputs_hold_nan()):
                if group is without:
                    return f"lacks the {with_nan.nans:,} NaN that more configs compute"
            elif group is with_nan:
                return f"holds {group.nans:,} NaN where other configs make none"
        return None

    def fault(self, point: Point) -> str | None:
        group = self._group_of.get(point)
        return (self._nan_fault(group) or group.fault) if group else None

    def doubt(self, point: Point) -> str | None:
        group = self._group_of.get(point)
        if group and not group.repeatable:
            return "it differs between two runs of one config"
        if group in (None, self._majority) or len(self._groups) == 1:
            return None
        return "configs fill it differently, and no three that agree write the same elements"


def _agrees(output: Output, group: _Group, tolerance: float) -> bool:
    other = group.output
    if other is None or output.values.shape != other.values.shape:
        return False
    if None not in (output.skipped, other.skipped) and output.skipped != other.skipped:
        return False
    is_same = output.values.dtype not in mx.DTYPES and torch.equal(output.values, other.values)
    return is_same or not differences(output, other, max(tolerance, group.tolerance)).any()


def differences(output: Output, other: Output, tolerance: float) -> torch.Tensor:
    # What neither wrote may be garbage, which must not set the scale of the errors.
    touched = output.written | other.written
    if touched.all():
        return mismatches(output.values, other.values, tolerance)
    ours, theirs = (
        bits(each.values).where(touched, 0).view(each.values.dtype) for each in (output, other)
    )
    return mismatches(ours, theirs, tolerance)


def _dissent(group: _Group, majority: _Group) -> str | None:
    """A group's fault, or None if it may just lay out its results differently."""
    ours, theirs = group.output, majority.output
    if ours is None or theirs is None or ours.values.shape != theirs.values.shape:
        return None
    both, either = ours.written & theirs.written, ours.written | theirs.written
    wrong = both & differences(ours, theirs, max(group.tolerance, majority.tolerance))
    if wrong.any():
        if both.count_nonzero() < SAME_ELEMENTS * either.count_nonzero():
            return None
        examples = describe(ours.values, theirs.values, wrong)
        return f"differs from {QUORUM} configs that agree in {examples}"
    if unwritten := int((theirs.written & ~ours.written).count_nonzero()):
        return f"is left unwritten in {unwritten:,} elements that other configs write"
    return None
