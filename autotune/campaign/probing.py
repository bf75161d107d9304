"""Probing the kernels that a workload calls."""

from autotune.campaign.workload import Workload
from autotune.inputs.shape import Shape
from autotune.runtime.compiler.triton_api import launches_diverted, offline
from autotune.runtime.probe import Probe, probe
from autotune.runtime.subject import Call
from autotune.runtime.tuner import Tuner
from autotune.targets import Target


def probe_shape(
    workload: Workload, shape: Shape, target: Target, limit: int, knobs: bool
) -> list[Probe]:
    calls: dict[Tuner, Call] = {}

    def note(tuner: Tuner, call: Call) -> None:
        calls.setdefault(tuner, call)

    with offline(target), launches_diverted(lambda *launch: None):
        workload.run(shape, "meta", note)
    return [probe(tuner, call, target, limit, knobs) for tuner, call in calls.items()]
