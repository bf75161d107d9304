"""Whether a workload's rivals, such as the library's call, compute what its kernel does."""

from collections.abc import Callable

import torch

from autotune.checking.checker import given_tolerance
from autotune.checking.closeness import describe_mismatches, mismatches, tolerance_for
from autotune.checking.tensors import bits, copy_of, tensors_in
from autotune.errors import describe_error
from autotune.fingerprint import EVERY_FIELD
from autotune.ops.operation import Arms
from autotune.space.values import Point
from autotune.tuning.bench import KernelBench, checked_arms
from autotune.tuning.call import BoundCall

DIFFERS = "differs from the kernel's"
UNCHECKED = "is unchecked, since it returns no tensor with the shape of an output"


def rival_faults(rivals: Arms, bound: BoundCall, point: Point) -> dict[str, str]:
    """Leave out the rivals that agree with a config. Each other differs, fails or is unchecked."""
    with checked_arms(bound, [point]) as bench:
        runnable = {} if bench.failure(point) else rivals
        faults = {name: _fault(call, bound, bench, point) for name, call in runnable.items()}
    return {name: fault for name, fault in faults.items() if fault}


def _fault(rival: Callable[[], object], bound: BoundCall, bench: KernelBench, point: Point) -> str:
    outputs, tensors = bench.trials.observe(point).outputs, bound.call.tensors
    saved = {name: copy_of(tensors[name]) for name in outputs if name in tensors}
    try:
        # A rival may write the kernel's own output, and must not pass on what it finds there.
        for name in saved.keys() - bench.trials.inputs:
            bits(tensors[name]).bitwise_xor_(-outputs[name].written.to(torch.int8))
        theirs = [*map(copy_of, tensors_in(rival(), "", EVERY_FIELD).values())]
    except Exception as error:
        return f"fails: {describe_error(error)}"
    finally:
        for name, values in saved.items():
            bits(tensors[name]).copy_(bits(values))

    def difference(name: str, values: torch.Tensor, result: torch.Tensor) -> str:
        dtypes = [result.dtype, *(tensor.dtype for tensor in tensors.values())]
        usual = tolerance_for(values.dtype, dtypes, bench.builder.builds[point].matrix_instructions)
        given, result = given_tolerance(bound.options.tolerance, name), result.to(values.device)
        wrong = mismatches(values, result, usual if given is None else given)
        return f"{name} in {describe_mismatches(result, values, wrong)}" if wrong.any() else ""

    # The workload has launched the kernel once, and a second launch may add to what that left.
    ours = [*saved.items(), *((name, output.values) for name, output in outputs.items())]
    for result in theirs:
        found = [difference(*output, result) for output in ours if output[1].shape == result.shape]
        if found and all(found):
            return f"{DIFFERS} {found[0]}"
    return "" if {each.shape for each in theirs} & {each.shape for _, each in ours} else UNCHECKED
