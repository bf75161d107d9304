"""Whether two versions of a call compute the same."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from autotune.authoring.calls import TunedCall, checked
from autotune.authoring.launches import launches_of
from autotune.authoring.results import LaunchFigures
from autotune.checking.checker import given_tolerance
from autotune.checking.closeness import describe, tolerance_for
from autotune.checking.inconclusive import is_blank
from autotune.checking.judges import differences
from autotune.checking.tensors import bits, comparable
from autotune.checking.trial_memory import Output
from autotune.errors import TuningError


class WrongResult(TuningError):
    pass


@dataclass(frozen=True)
class Observed:
    call: TunedCall
    launches: list[LaunchFigures]
    outputs: dict[str, Output]
    """Those that its own check looks at, so no scratch space."""
    written: Collection[str]
    doubts: Sequence[str] = ()
    """About outputs that are too large to compare, or differ from one run to the next."""

    def is_doubted(self, name: str) -> bool:
        return any(doubt.startswith(f"{name} ") for doubt in self.doubts)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        tensors = self.call.bound.call.tensors
        return {name: tensor for name, tensor in tensors.items() if name not in self.written}


def observe(call: TunedCall) -> Observed:
    with checked(call.bound, [call.point]) as bench:
        if failure := bench.failure(call.point):
            kind = WrongResult if failure.status == "wrong" else TuningError
            raise kind(f"{call.point} fails: {failure.reason}")
        written = bench.trials.observe(call.point).outputs
        outputs = {name: written[name] for name in written if name in bench.trials.checker.judged}
        bench.arms[call.point].prepare()
        launches = [each.figures for each in launches_of(call)]
        return Observed(call, launches, outputs, [*written], bench.trials.doubts(call.point))


def compare_outputs(old: Observed, new: Observed) -> dict[str, str | None]:
    """Each of the old call's outputs that could be compared, with what is wrong in the new one.

    One seed gives both the same inputs, unless they draw them in another order. The new call is
    then given the old one's values.
    """
    faults = dict(_faults(old, new))
    if not any(faults.values()):
        return faults
    ours, theirs = new.inputs, old.inputs
    names = ours if ours.keys() <= theirs.keys() else theirs
    pairs = zip(ours.items(), map(theirs.__getitem__, names), strict=False)
    unlike = {name: (own, other) for (name, own), other in pairs if not _holds_same(own, other)}
    if not unlike:
        return faults
    if all(_may_copy(*pair) for pair in unlike.values()):
        for own, other in unlike.values():
            own.detach().copy_(other)
        return dict(_faults(old, observe(new.call)))
    remark = f", but the two sides make {', '.join(unlike)} differently"
    return {name: fault and fault + remark for name, fault in faults.items()}


def _may_copy(own: torch.Tensor, other: torch.Tensor) -> bool:
    """Integers may be indices that mean something else, and a broadcast cannot be written."""
    is_alike = (own.shape, own.dtype) == (other.shape, other.dtype)
    return is_alike and own.is_floating_point() and 0 not in own.stride()


def _holds_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


def _faults(old: Observed, new: Observed) -> Iterator[tuple[str, str | None]]:
    added = [name for name in new.outputs if name not in old.outputs]
    gone = [name for name in old.outputs if name not in new.call.bound.call.tensors | new.outputs]
    renamed = dict(zip(gone, added, strict=True)) if len(gone) == len(added) else {}
    for name, expected in old.outputs.items():
        if old.is_doubted(name):
            continue
        if (found := new.outputs.get(renamed.get(name, name))) is not None:
            tolerances = _tolerance(old, name, expected), _tolerance(new, name, found)
            fault = _fault(expected, found, max(tolerances))
            if fault or not is_blank(expected):  # Zeros and NaN agree with too much.
                yield name, fault
        elif name not in gone and name not in new.written and not new.is_doubted(name):
            yield name, "is never written"


def _tolerance(side: Observed, name: str, output: Output) -> float:
    bound = side.call.bound
    if (given := given_tolerance(bound.options.tolerance, name)) is not None:
        return given
    operands = {tensor.dtype for tensor in bound.call.tensors.values()}
    return tolerance_for(
        output.values.dtype, operands, [e.matrix_instruction for e in side.launches]
    )


def _fault(old: Output, new: Output, tolerance: float) -> str | None:
    if old.values.shape != new.values.shape:
        return f"has shape {list(new.values.shape)}, and the old one's is {list(old.values.shape)}"
    if (wrong := differences(new, old, tolerance)).any():
        return f"differs from the old one in {describe(new.values, old.values, wrong)}"
    if None not in (old.skipped, new.skipped):
        # New memory often holds the last right answer. Zeros and NaN may be written unnoticed.
        values = comparable(new.values)
        stale = old.written & ~new.written & (values != 0) & values.isfinite()
        if count := int(stale.count_nonzero()):
            return f"is left unwritten in {count:,} elements that the old one writes"
    return None


def on_same_memory(old: Observed, new: Observed) -> TunedCall:
    """The new call on the old one's tensors, if they hold the same. Placement moves times too."""
    bound, theirs = new.call.bound, old.call.bound.call.tensors
    call = bound.call

    def is_alike(name: str, tensor: torch.Tensor) -> bool:
        if name not in call.named or name not in theirs or _place(theirs[name]) != _place(tensor):
            return False
        is_output = name in new.written and name in old.written
        return is_output or _holds_same(tensor, theirs[name])

    if not all(is_alike(name, tensor) for name, tensor in call.tensors.items()):
        return new.call
    shared = {name: theirs[name] for name in call.tensors}
    return replace(new.call, bound=bound.with_arguments(shared))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
