"""What limits a winner, from its times, its compiled code and its search."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec import structs

from autotune.authoring.calls import Stop, TunedCall, checked, run_calls
from autotune.authoring.edges import edges_of
from autotune.authoring.launches import CompiledLaunch, launches_of
from autotune.authoring.limits import limits_of
from autotune.authoring.results import Explanation, Roofline
from autotune.authoring.shortlist import provenance_of, stored_or_start
from autotune.authoring.task import AuthoringTask, Shapes, read_shapes, workload_options
from autotune.backends.timing import Arm
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.campaign.run import run_campaign
from autotune.campaign.triton_task import locate_kernel
from autotune.errors import TuningError
from autotune.inputs.shape import Shape
from autotune.ops.comparison import compare
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.store.knobs import knobs_of
from autotune.store.store import Store
from autotune.targets import peak_rates, target_named
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import problem_of


def explain(
    kernel: str,
    shapes: Shapes,
    *,
    target: str | None = None,
    space: Space | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    budget: Budget | int | None = None,
    isolate: bool = True,
    show: Callable[[list[Explanation]], None] = lambda found: None,
) -> list[Explanation]:
    """Tune a kernel if need be, and say what limits its winner for each tuned call of each shape.

    Args:
        kernel: A bundled kernel, or `FILE.py:FUNCTION`.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
        show: Is given the shapes that were done, even if an error or Ctrl-C follows.
    """
    options = workload_options(space, dtype, layout, budget, isolate)
    task = ExplainTask(
        *locate_kernel(kernel), options, target=target_named(target) if target else None
    )
    return [
        *chain(*run_campaign(task, read_shapes(shapes), None, lambda found: show([*chain(*found)])))
    ]


class ExplainTask(AuthoringTask[list[Explanation]]):
    def receive(self, value: list[Explanation]) -> None:
        for each in value:
            Store().save(each)

    def examine(self, shape: Shape) -> list[Explanation]:
        choose = self.tuned if self.target is None else stored_or_start
        calls = run_calls(self.workload, shape, self.backend, choose).calls
        return [self._explain(shape, call) for call in calls]

    def _explain(self, shape: Shape, call: TunedCall) -> Explanation:
        bound, notes = call.bound, []
        if self.target is None:
            launches, us, times = _timed(call)
            notes += call.record.results[0].remarks if call.record and call.record.results else []
        else:
            launches, us = launches_of(call), None
            times = [None] * len(launches)
            notes.append(provenance_of(call))
        if bound.options.work is None:
            notes.append("it has no work=, so the roofline counts only each tensor's bytes, once")
        timed = [*zip(launches, times, strict=True)]
        longest_first = [each for each, _ in sorted(timed, key=lambda pair: -(pair[1] or 0))]
        limits = (
            finding
            for each in longest_first
            if each.binary  # The interpreter has no CUs to fill.
            for finding in limits_of(each, self.backend.target)
        )
        knobs = knobs_of(call.record) if call.record else []
        return Explanation(
            **self.labels(shape, bound.tunable.name),
            key=problem_of(bound).key,
            config=call.point.data,
            us=us,
            roofline=_roofline(bound, us),
            launches=[structs.replace(each.figures, us=time) for each, time in timed],
            findings=[*dict.fromkeys(limits), *edges_of(call, knobs)],
            knobs=knobs,
            notes=notes,
        )


def _timed(call: TunedCall) -> tuple[list[CompiledLaunch], float | None, list[float | None]]:
    """The call's launches, its time, and the time of each launch by itself."""
    with checked(call.bound, [call.point]) as bench:
        if failure := bench.failure(call.point):
            raise TuningError(f"the stored config {call.point} fails here: {failure.reason}")
        launches, whole = launches_of(call), bench.arms[call.point]
        arms = {"whole": whole} | {str(n): _launch_alone(whole, n) for n in range(len(launches))}
        us, *times = (arm.us for arm in compare(arms, call.bound.backend.new_timer()).arms)
    return launches, us, [*times]


def _launch_alone(whole: Arm, number: int) -> Arm:
    """All that comes before a launch runs untimed, so that it finds its inputs as it expects."""
    seen: list[Launch] = []

    def run_until(launch: Launch) -> Any:
        seen.append(launch)
        if len(seen) > number:
            raise Stop
        return launch.run()

    def prepare() -> None:
        whole.prepare()
        seen.clear()
        with suppress(Stop), LAUNCH_RECEIVER.set(run_until):
            whole.run()

    return Arm(lambda: seen[-1].run(), prepare)


def _roofline(bound: BoundCall, us: float | None) -> Roofline | None:
    """A share above 1 is left out: the work was counted and not done, as for idle experts."""
    work, target = bound.work, bound.backend.target
    tflops, gbps = peak_rates(target.arch, target.name, work.operand_bits)
    compute_us, memory_us = work.flops / tflops / 1e6, work.bytes / gbps / 1e3
    if not (least_us := max(compute_us, memory_us)):
        return None
    share = least_us / us if us and least_us <= us else None
    return Roofline("compute" if compute_us > memory_us else "memory", least_us, share)
