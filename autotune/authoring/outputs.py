"""Whether two versions of a call compute the same."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch

from autotune.authoring.calls import TunedCall, checked
from autotune.authoring.launches import launches_of
from autotune.authoring.results import LaunchFigures
from autotune.checking.closeness import describe, tolerance_for
from autotune.checking.inconclusive import is_blank
from autotune.checking.judges import differences
from autotune.checking.saved_tensors import Output
from autotune.checking.tensors import bits, comparable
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


def observe(call: TunedCall) -> Observed:
    with checked(call.bound, [call.point]) as bench:
        if failure := bench.failure(call.point):
            kind = WrongResult if failure.status == "wrong" else TuningError
            raise kind(f"{call.point} fails: {failure.reason}")
        written = bench.trials.outputs(bench.builder.builds[call.point])
        outputs = {name: written[name] for name in written if name in bench.trials.checker.judged}
        bench.arms[call.point].prepare()
        return Observed(call, [each.figures for each in launches_of(call)], outputs, [*written])


def compare_outputs(old: Observed, new: Observed) -> Iterator[tuple[str, str | None]]:
    """Each of the old call's outputs that could be compared, with what is wrong in the new one."""
    added = [name for name in new.outputs if name not in old.outputs]
    gone = [name for name in old.outputs if name not in new.call.bound.call.tensors | new.outputs]
    renamed = dict(zip(gone, added, strict=True)) if len(gone) == len(added) else {}
    for name, expected in old.outputs.items():
        if (found := new.outputs.get(renamed.get(name, name))) is not None:
            fault = _fault(expected, found, max(_tolerance(old, expected), _tolerance(new, found)))
            if fault or not is_blank(expected):  # Zeros and NaN agree with too much.
                yield name, fault
        elif name not in gone and name not in new.written:
            yield name, "is never written"


def _tolerance(side: Observed, output: Output) -> float:
    bound = side.call.bound
    if bound.options.tolerance is not None:
        return bound.options.tolerance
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
        # New memory often holds the last right answer. Only a zero may be written unnoticed.
        stale = old.written & ~new.written & (comparable(new.values) != 0)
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
        return is_output or torch.equal(bits(tensor), bits(theirs[name]))

    if not all(is_alike(name, tensor) for name, tensor in call.tensors.items()):
        return new.call
    shared = {name: theirs[name] for name in call.tensors}
    args = tuple(map(shared.get, bound.tunable.parameters, call.args))
    kwargs = {name: shared.get(name, value) for name, value in call.kwargs.items()}
    return replace(new.call, bound=replace(bound, call=bound.tunable.call(args, kwargs, call.grid)))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
