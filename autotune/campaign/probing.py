"""Probing the kernels that a workload calls."""

from autotune.backends.no_device import CompileOnly
from autotune.backends.triton_api import LAUNCH_RECEIVER
from autotune.inputs.shape import Shape
from autotune.ops.workload import Workload
from autotune.targets import Target
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.probe import Probe, probe


def probe_shape(
    workload: Workload, shape: Shape, target: Target, limit: int, knobs: bool
) -> list[Probe]:
    """One probe for each tuned kernel, on its first call."""
    calls: dict[object, BoundCall] = {}

    def note(bound: BoundCall) -> None:
        calls.setdefault(bound.tunable.fn, bound)

    with LAUNCH_RECEIVER.set(lambda launch: None):
        workload.run(shape, CompileOnly(target), note)
    return [probe(each.tunable, each.call, target, limit, knobs) for each in calls.values()]
