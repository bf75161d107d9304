"""Judging one output: against a reference, or by a vote of the configs.

A judge may change its mind about a config as more of them are seen, so it is asked every time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from autotune.checking import closeness as mx
from autotune.checking.closeness import describe, is_rounding, mismatches
from autotune.checking.tensors import bits, comparable
from autotune.checking.trial_memory import Output
from autotune.space.values import Data, Point, outvotes, tiles_in

MAX_HELD = 6
"""How many differing results are kept, for later configs to agree with."""
SAME_ELEMENTS = 0.9
"""Share of written elements that two configs must have in common to be held to the same values."""


@dataclass(frozen=True)
class Reruns:
    """How a judge gets its output again."""

    plain: Callable[[Point], Output]
    nudged: Callable[[Point | None], Iterable[torch.Tensor]]
    """On nudged inputs, of a config or else of the reference."""


class Judge(Protocol):
    def submit(self, point: Point, output: Output, tolerance: float, reruns: Reruns) -> None: ...

    def fault(self, point: Point) -> str | None:
        """Why a config must not win, if it must not."""

    def doubt(self, point: Point) -> str | None:
        """Why a config without a fault is still unchecked, if it is."""


class ReferenceJudge:
    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = expected
        self._faults: dict[Point, str] = {}
        self._skipped: dict[Point, int] = {}

    def submit(self, point: Point, output: Output, tolerance: float, reruns: Reruns) -> None:
        actual = output.values
        expected = self._expected = mx.mx_stored_as(actual.dtype, self._expected)
        if actual.shape != expected.shape:
            found, wanted = list(actual.shape), list(expected.shape)
            self._faults[point] = f"has shape {found}, and the reference's is {wanted}"
        elif (wrong := mismatches(actual, expected, tolerance)).any() and not is_rounding(
            actual, expected, wrong, tolerance, reruns.nudged(None)
        ):
            examples = describe(actual, expected, wrong)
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
    """That of the first of them. It is dropped to make room."""
    written: int
    nans: int
    tolerance: float
    points: list[Point] = field(default_factory=list)
    repeatable: bool = True
    dissents: dict[Point, str | None] = field(default_factory=dict)
    """Its fault if another group is right, by the first point of each group that has led."""

    @property
    def configs(self) -> list[Data]:
        return [point.data for point in self.points]

    @property
    def votes(self) -> tuple[int, int]:
        return len(tiles_in(self.configs)), len(self.points)


class VoteJudge:
    """The result that the most distinct tiles give is right, whatever their order."""

    def __init__(self, inputs_hold_nan: Callable[[], bool]) -> None:
        self._inputs_hold_nan = inputs_hold_nan
        self._groups: list[_Group] = []
        self._group_of: dict[Point, _Group] = {}
        self._leader: _Group | None = None

    def submit(self, point: Point, output: Output, tolerance: float, reruns: Reruns) -> None:
        held = sorted((g for g in self._groups if g.output), key=lambda g: g.votes, reverse=True)
        agreeing = (group for group in held if _agrees(output, group, tolerance))
        rounding = (group for group in held if _agrees(output, group, tolerance, reruns))
        if (group := next(agreeing, None) or next(rounding, None)) is None:
            made_nan = output.written & comparable(output.values).isnan()
            counts = (int(mask.count_nonzero()) for mask in (output.written, made_nan))
            group = _Group(output, next(counts), next(counts), tolerance, [point])
            again = reruns.plain(point)
            group.repeatable = _agrees(again, group, tolerance)
            self._groups.append(group)
        else:
            group.points.append(point)
        self._group_of[point] = group
        self._count(reruns)

    def _count(self, reruns: Reruns) -> None:
        """Compare the leading group with those that it outvotes, and free the weakest result."""
        able = [group for group in self._groups if group.repeatable and not self._nan_fault(group)]
        self._leader = leader = max(able, key=lambda group: group.votes, default=None)
        for group in able if leader else ():
            assert leader is not None
            if outvotes(leader.configs, group.configs) and leader.points[0] not in group.dissents:
                ours, theirs = (g.output or reruns.plain(g.points[0]) for g in (group, leader))
                tolerance = max(group.tolerance, leader.tolerance)
                group.dissents[leader.points[0]] = _dissent(ours, theirs, tolerance)
        if len(held := [group for group in self._groups if group.output]) > MAX_HELD:
            min(held, key=lambda group: group.votes).output = None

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
        group, leader = self._group_of.get(point), self._leader
        if group is None:
            return None
        is_outvoted = leader is not None and outvotes(leader.configs, group.configs)
        dissent = group.dissents.get(leader.points[0]) if leader and is_outvoted else None
        return self._nan_fault(group) or dissent

    def doubt(self, point: Point) -> str | None:
        if (group := self._group_of.get(point)) is None:
            return None
        if not group.repeatable:
            return "it differs between two runs of one config"
        others = (other for other in self._groups if other is not group)
        if all(outvotes(group.configs, other.configs) for other in others):
            return None
        return (
            "configs fill it differently, and no majority of their tiles writes the same elements"
        )


def _agrees(output: Output, group: _Group, tolerance: float, reruns: Reruns | None = None) -> bool:
    """With `reruns`, it may also differ by what rounding explains."""
    other, tolerance = group.output, max(tolerance, group.tolerance)
    if other is None or output.values.shape != other.values.shape:
        return False
    if None not in (output.skipped, other.skipped) and output.skipped != other.skipped:
        return False
    if output.values.dtype not in mx.DTYPES and torch.equal(output.values, other.values):
        return True
    if not (wrong := differences(output, other, tolerance)).any():
        return True
    if reruns is None or not group.repeatable:
        return False
    nudged = reruns.nudged(group.points[0])
    return is_rounding(output.values, other.values, wrong, tolerance, nudged)


def differences(output: Output, other: Output, tolerance: float) -> torch.Tensor:
    # What neither wrote may be garbage, which must not set the scale of the errors.
    touched = output.written | other.written
    if touched.all():
        return mismatches(output.values, other.values, tolerance)
    ours, theirs = (
        bits(each.values).where(touched, 0).view(each.values.dtype) for each in (output, other)
    )
    return mismatches(ours, theirs, tolerance)


def _dissent(ours: Output, theirs: Output, tolerance: float) -> str | None:
    """The fault of an outvoted result, or None if it may just be laid out differently."""
    if ours.values.shape != theirs.values.shape:
        return None
    both, either = ours.written & theirs.written, ours.written | theirs.written
    wrong = both & differences(ours, theirs, tolerance)
    if wrong.any():
        if both.count_nonzero() < SAME_ELEMENTS * either.count_nonzero():
            return None
        examples = describe(ours.values, theirs.values, wrong)
        return f"differs from the configs that agree in {examples}"
    if unwritten := int((theirs.written & ~ours.written).count_nonzero()):
        return f"is left unwritten in {unwritten:,} elements that other configs write"
    return None
