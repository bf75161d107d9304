"""Judges the outputs of each config that is tried on a call.

A `Checker` keeps one judge for each output. With a reference function, the judge compares every
config with the reference, and with a trusted config, with that one. With neither, the configs vote:
those whose outputs agree form a group, and the group with the most distinct tiles is right. Tiles
are counted, and not configs, because configs that differ only in compiler knobs such as `num_warps`
tend to err alike. Later votes can change the verdict on an earlier config, so a verdict is worked
out whenever it is asked for.

The store tells an outvoted config from others by its reason's wording (`store.records._BY_VOTE`).

Three words name what can be amiss:

- A *fault* is a reason why a config is wrong, and must not win.
- A *doubt* is a reason why a config could not be checked, though it may still win.
- A *flaw* is something about the call's data, such as all zeros, that would hide a fault.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from autotune.checking.closeness import (
    describe_mismatches,
    is_rounding,
    mismatches,
    mx_stored_as,
    tolerance_for,
)
from autotune.checking.tensors import MX_DTYPES, argument_of, bits, comparable, copy_of
from autotune.checking.trial_memory import Observation, Output, TrialMemory
from autotune.errors import InputError, unknown_name
from autotune.space.values import Data, Point, outvotes, tiles_in
from autotune.store.records import EMPTY

RETURNED = "return"
"""The name of the output that a tuned function returns."""
ZEROS, NAN = "is all zeros", "holds NaN"
"""With `EMPTY`, these are the flaws."""
ALL_OUTPUTS = "the result"
"""A flaw of the outputs is stored under this name, and a flaw of an input under the input's."""
SPLIT_VOTE = "configs fill it differently, and no majority of tiles writes the same elements"

_MOST_HELD = 6
"""How many differing results are kept in memory, for later configs to agree with."""
_SAME_ELEMENTS = 0.9
"""Two configs are held to the same values only if this share of what they write coincides."""

Tolerance = float | Mapping[str, float] | None
"""One relative error for all outputs, or one for each named output."""


class _Reruns(NamedTuple):
    """How a judge can have its output computed again."""

    plain: Callable[[Point], Output]
    nudged: Callable[[Point | None], Iterable[torch.Tensor]]
    """Yields a config's output, or for None the reference's, on several sets of nudged inputs."""


class Checker:
    def __init__(
        self,
        memory: TrialMemory,
        chosen: bool | Collection[str],
        tolerance: Tolerance,
        trusts_first: bool = False,
    ) -> None:
        """`chosen` and `tolerance` are the decorator's `check=` and `tolerance=`.

        With `trusts_first`, the first config that is submitted is right, and there is no vote.
        """
        self._memory, self._chosen, self._tolerance = memory, chosen, tolerance
        self._trusts_first = trusts_first
        self.judged: dict[str, _ReferenceJudge | _TrustingJudge | _VoteJudge] = {}
        """The outputs that the reference names, or else that are voted on, with their judges."""
        self._has_reference = False
        self._overruns: dict[Point, bool] = {}
        self.expected_arguments: list[torch.Tensor] = []
        """The arguments that the reference gives values for."""

    def expect(self, reference: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        """Run the reference, and from now on judge by its outputs instead of by a vote."""
        tensors = self._memory.arguments
        versions = {
            name: tensor._version for name, tensor in tensors.items() if not tensor.is_inference()
        }
        expected = reference()
        for name, version in versions.items():
            if tensors[name]._version != version:
                raise InputError(f"the reference changed {name}; it must work on a clone")
        if not expected:
            raise InputError("the reference must return {argument name: expected tensor}")
        for name, tensor in expected.items():
            if name not in tensors and argument_of(name) != RETURNED:
                unknown = unknown_name("tensor", name, tensors)
                raise InputError(f"the reference returns an {unknown}")
            argument = tensors.get(name, tensor)
            tensor = mx_stored_as(argument.dtype, tensor)
            if tensor.shape != argument.shape:
                shapes = f"{list(tensor.shape)}, and the argument's is {list(argument.shape)}"
                raise InputError(f"the reference's {name} has shape {shapes}")
            # Copy it, since the reference may return one of the arguments that trials overwrite.
            self.judged[name] = _ReferenceJudge(copy_of(tensor).to(argument.device))
        self._has_reference = True
        self.expected_arguments = [tensors[name] for name in expected if name in tensors]

    def submit(
        self,
        point: Point,
        instructions: list[str | None],
        observe: Callable[[Point], Observation],
        run_nudged: Callable[[Point | None], Iterable[Mapping[str, torch.Tensor]]],
    ) -> None:
        """Observe a config, whose code has these matrix `instructions`, and judge its outputs."""
        seen, observe_again = observe(point), functools.lru_cache(maxsize=1)(observe)
        missing = map(argument_of, self.judged.keys() - seen.outputs.keys())
        if self._has_reference and RETURNED in missing:
            raise InputError(
                "the reference gives a result that the kernel does not return; "
                "for outputs among the arguments, return {argument name: expected tensor}"
            )
        self._overruns[point] = seen.overruns
        operands = {tensor.dtype for tensor in self._memory.arguments.values()}

        def judge(name: str, output: Output) -> None:
            given = given_tolerance(self._tolerance, name)

            def nudged(source: Point | None) -> Iterator[torch.Tensor]:
                if given is None:  # The user's own tolerance is the last word.
                    yield from (outputs[name] for outputs in run_nudged(source))

            usual = tolerance_for(output.values.dtype, operands, instructions)
            reruns = _Reruns(lambda other: observe_again(other).outputs[name], nudged)
            self.judged[name].submit(point, output, usual if given is None else given, reruns)

        for name, output in seen.outputs.items():
            is_chosen = self._chosen is True or argument_of(name) in (self._chosen or ())
            if is_chosen and not self._has_reference and name not in self.judged:
                new = _TrustingJudge() if self._trusts_first else _VoteJudge(self._memory)
                self.judged[name] = new
            if name in self.judged:
                judge(name, output)

    def fault(self, point: Point) -> str | None:
        """Return why a config must not win, as far as the configs seen so far can tell."""
        if fault := self._output_fault(point):
            return fault
        # If every right config writes beside a view, the view only gives the first address.
        within = (other for other, overruns in self._overruns.items() if not overruns)
        if self._overruns.get(point) and not all(map(self._output_fault, within)):
            return "it writes beside a view that other configs stay within"
        return None

    def _output_fault(self, point: Point) -> str | None:
        faults = ((name, judge.fault(point)) for name, judge in self.judged.items())
        return next((f"{name} {fault}" for name, fault in faults if fault), None)

    def doubts(self, point: Point) -> dict[str, str]:
        """Return the outputs on which the vote could not check a config, with the reasons."""
        return {
            name: doubt
            for name, judge in self.judged.items()
            if isinstance(judge, _VoteJudge) and (doubt := judge.doubt(point))
        }


def given_tolerance(tolerance: Tolerance, output: str) -> float | None:
    return tolerance.get(argument_of(output)) if isinstance(tolerance, Mapping) else tolerance


class _ReferenceJudge:
    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = expected
        self._faults: dict[Point, str] = {}
        self._skipped: dict[Point, int] = {}

    def submit(self, point: Point, output: Output, tolerance: float, reruns: _Reruns) -> None:
        actual = output.values
        expected = self._expected = mx_stored_as(actual.dtype, self._expected)
        if actual.shape != expected.shape:
            found, wanted = list(actual.shape), list(expected.shape)
            self._faults[point] = f"has shape {found}, and the reference's is {wanted}"
            return
        wrong = mismatches(actual, expected, tolerance)
        if wrong.any() and not is_rounding(actual, expected, wrong, tolerance, reruns.nudged(None)):
            examples = describe_mismatches(actual, expected, wrong)
            self._faults[point] = f"differs from the reference in {examples}"
        elif output.skipped is not None:
            self._skipped[point] = output.skipped

    def fault(self, point: Point) -> str | None:
        if point in self._skipped and (extra := self._skipped[point] - min(self._skipped.values())):
            return f"is left unwritten in {extra:,} elements that other configs write"
        return self._faults.get(point)


@dataclass(eq=False)
class _Group:
    """Configs that agree with each other on one output."""

    points: list[Point]
    output: Output | None
    """The first config's output, or None once that has been dropped to make room."""
    tolerance: float
    written: int
    nans: int
    is_repeatable: bool = True
    dissents: dict[Point, str | None] = field(default_factory=dict)
    """This group's fault if another is right, by the first point of each group that has led."""

    @property
    def configs(self) -> list[Data]:
        return [point.data for point in self.points]

    @property
    def votes(self) -> tuple[int, int]:
        return len(tiles_in(self.configs)), len(self.points)

    def accepts(self, output: Output, tolerance: float, reruns: _Reruns | None = None) -> bool:
        """Return whether an output agrees with ours. With `reruns`, rounding is excused too."""
        ours, tolerance = self.output, max(tolerance, self.tolerance)
        if ours is None or output.values.shape != ours.values.shape:
            return False
        if None not in (output.skipped, ours.skipped) and output.skipped != ours.skipped:
            return False
        if output.values.dtype not in MX_DTYPES and torch.equal(output.values, ours.values):
            return True
        if not (wrong := differences(output, ours, tolerance)).any():
            return True
        if reruns is None or not self.is_repeatable:
            return False
        nudged = reruns.nudged(self.points[0])
        return is_rounding(output.values, ours.values, wrong, tolerance, nudged)


class _TrustingJudge:
    """The first config's result is right."""

    def __init__(self) -> None:
        self._trusted: _Group | None = None
        self._faults: dict[Point, str] = {}

    def submit(self, point: Point, output: Output, tolerance: float, reruns: _Reruns) -> None:
        if self._trusted is None:
            self._trusted = _Group([point], output, tolerance, written=0, nans=0)
        elif not self._trusted.accepts(output, tolerance, reruns):
            expected = self._trusted.output
            assert expected is not None
            wrong, where = differences(output, expected, tolerance), "the elements that it writes"
            if wrong.any():
                where = describe_mismatches(output.values, expected.values, wrong)
            self._faults[point] = f"differs from the program's own launch in {where}"

    def fault(self, point: Point) -> str | None:
        return self._faults.get(point)


class _VoteJudge:
    """The result that the most distinct tiles give is right, in whatever order they come."""

    def __init__(self, memory: TrialMemory) -> None:
        self._memory = memory
        self._groups: list[_Group] = []
        self._group_of: dict[Point, _Group] = {}
        self._leader: _Group | None = None

    def submit(self, point: Point, output: Output, tolerance: float, reruns: _Reruns) -> None:
        ranked = sorted(self._groups, key=lambda group: group.votes, reverse=True)
        agreeing = (group for group in ranked if group.accepts(output, tolerance))
        # Excusing rounding takes more launches, so it is tried only if no group agrees outright.
        excusing = (group for group in ranked if group.accepts(output, tolerance, reruns))
        if group := next(agreeing, None) or next(excusing, None):
            group.points.append(point)
        else:
            written = int(output.written.count_nonzero())
            nans = int((output.written & comparable(output.values).isnan()).count_nonzero())
            group = _Group([point], output, tolerance, written, nans)
            group.is_repeatable = group.accepts(reruns.plain(point), tolerance)
            self._groups.append(group)
        self._group_of[point] = group
        self._count_votes(reruns)
        if len(held := [group for group in self._groups if group.output]) > _MOST_HELD:
            min(held, key=lambda group: group.votes).output = None

    def _count_votes(self, reruns: _Reruns) -> None:
        """Find the leading group, and compare it with each group that it outvotes."""
        repeatable = (group for group in self._groups if group.is_repeatable)
        eligible = [group for group in repeatable if not self._nan_fault(group)]
        self._leader = leader = max(eligible, key=lambda group: group.votes, default=None)
        if leader is None:
            return
        for group in eligible:
            if outvotes(leader.configs, group.configs) and leader.points[0] not in group.dissents:
                outvoted = group.output or reruns.plain(group.points[0])
                leading = leader.output or reruns.plain(leader.points[0])
                tolerance = max(group.tolerance, leader.tolerance)
                group.dissents[leader.points[0]] = _dissent(outvoted, leading, tolerance)

    def _nan_fault(self, group: _Group) -> str | None:
        """NaN loses to no NaN, unless more configs make it and there is a reason why they do."""
        for other in (other for other in self._groups if bool(other.nans) != bool(group.nans)):
            with_nan, without = (group, other) if group.nans else (other, group)
            is_outvoted = with_nan.votes > without.votes
            if is_outvoted and (without.written < with_nan.written or self._memory.reads_nan()):
                if group is without:
                    return f"lacks the {with_nan.nans:,} NaN that more configs compute"
            elif group is with_nan:
                return f"holds {group.nans:,} NaN where other configs make none"
        return None

    def fault(self, point: Point) -> str | None:
        group, leader = self._group_of.get(point), self._leader
        if group is None:
            return None
        if fault := self._nan_fault(group):
            return fault
        if leader and outvotes(leader.configs, group.configs):
            return group.dissents.get(leader.points[0])
        return None

    def doubt(self, point: Point) -> str | None:
        if (group := self._group_of.get(point)) is None:
            return None
        if not group.is_repeatable:
            return "it differs between two runs of one config"
        others = (other for other in self._groups if other is not group)
        if all(outvotes(group.configs, other.configs) for other in others):
            return None
        return SPLIT_VOTE


def differences(output: Output, other: Output, tolerance: float) -> torch.Tensor:
    """Return a mask of the elements that differ, among those that either trial wrote."""
    touched = output.written | other.written
    if touched.all():
        return mismatches(output.values, other.values, tolerance)
    # What neither wrote may be garbage, which must not set the scale of the errors.
    ours = bits(output.values).where(touched, 0).view(output.values.dtype)
    theirs = bits(other.values).where(touched, 0).view(other.values.dtype)
    return mismatches(ours, theirs, tolerance)


def _dissent(outvoted: Output, leading: Output, tolerance: float) -> str | None:
    """Return the fault of an outvoted result, or None if it may just be laid out differently."""
    if outvoted.values.shape != leading.values.shape:
        return None
    both, either = outvoted.written & leading.written, outvoted.written | leading.written
    wrong = both & differences(outvoted, leading, tolerance)
    if wrong.any():
        if both.count_nonzero() < _SAME_ELEMENTS * either.count_nonzero():
            return None
        examples = describe_mismatches(outvoted.values, leading.values, wrong)
        return f"differs from the configs that agree in {examples}"
    if unwritten := int((leading.written & ~outvoted.written).count_nonzero()):
        return f"is left unwritten in {unwritten:,} elements that other configs write"
    return None


def flaws_in(memory: TrialMemory, outputs: Mapping[str, Output]) -> dict[str, str]:
    """Return the flaws of the inputs that trials read, by name, and of the outputs that they gave.

    An accumulator starts as zeros, and unread padding may hold NaN, so neither counts.
    """
    memory.reset()
    nans = {name: comparable(output.values).isnan() for name, output in outputs.items()}
    nan_matters = memory.has_read_nan or any(mask.any() for mask in nans.values())
    flaws = {
        name: flaw
        for name, tensor in sorted(memory.inputs.items())
        if (flaw := flaw_of(tensor)) and (nan_matters if flaw == NAN else name not in outputs)
    }
    if any((nans[name] & output.written).any() for name, output in outputs.items()):
        flaws[ALL_OUTPUTS] = NAN
    elif all(map(is_blank, outputs.values())):
        flaws[ALL_OUTPUTS] = ZEROS
    return flaws


def flaw_of(tensor: torch.Tensor) -> str | None:
    """Return a tensor's flaw, if it has one. This takes one pass, and no memory of its size."""
    if not tensor.numel():
        return EMPTY
    if tensor.element_size() == 1 or not tensor.is_floating_point():
        return None if bits(tensor).any() else ZEROS
    largest = float(torch.linalg.vector_norm(tensor, torch.inf))
    if math.isnan(largest):
        return NAN
    return ZEROS if largest == 0 else None


def is_blank(output: Output) -> bool:
    """Return whether a trial wrote nothing but zeros, infinities and NaN."""
    values = comparable(output.values)
    return not (output.written & (values != 0) & values.isfinite()).any()


@functools.cache
def load_checking_kernels(dtype: torch.dtype, device: torch.device) -> None:
    """Run a tiny check while the compile workers start, since torch loads kernels on first use."""
    with suppress(RuntimeError):  # torch does no arithmetic on some dtypes.
        tensor = torch.ones(64, 64, dtype=dtype, device=device)
        memory = TrialMemory({"": tensor}, lambda size: True)
        memory.save(tensor)
        output = memory.take_outputs(lambda: None, [tensor], []).outputs[""]
        mismatches(output.values, tensor, 0.1).any()
        is_blank(output)
        flaw_of(tensor)
