"""What limits a winner, from its times, its compiled code and its search.

What holds a launch back, read from its code and its grid.

Winners at the end of an axis, where the space may have kept out something better.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec import structs

from autotune.checking.tensors import tensor_of
from autotune.device import triton_api
from autotune.device.compile import POOL
from autotune.device.timing import Arm
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, Source
from autotune.errors import TuningError
from autotune.inputs.shape import Shape
from autotune.jobs.calls import (
    AuthoringTask,
    CompiledLaunch,
    Shapes,
    Stop,
    TunedCall,
    checked,
    launches_of,
    provenance_of,
    read_shapes,
    run_calls,
    stored_or_start,
    workload_options,
)
from autotune.jobs.results import Explanation, Finding, LaunchFigures, Roofline
from autotune.jobs.run import run_campaign
from autotune.jobs.tune import locate_kernel
from autotune.ops.comparison import compare
from autotune.search.descent import Budget
from autotune.search.verdict import LEAST_GAIN
from autotune.space.keys import is_number
from autotune.space.space import Space
from autotune.space.values import show
from autotune.store.records import Knob, knobs_of
from autotune.store.store import Store
from autotune.targets import AMD_KNOBS, MAX_THREADS, Target, peak_rates, target_named
from autotune.tuning.call import BoundCall
from autotune.tuning.problem import problem_of


def edges_of(call: TunedCall, knobs: Sequence[Knob]) -> Iterator[Finding]:
    """Only where every other value that was timed lost. AMD's knobs are choices, not sizes."""
    axes, wave_size = call.bound.domain.axes, call.bound.backend.target.wave_size
    for knob in knobs:
        values, won = axes.get(knob.name, ()), call.point.get(knob.name)
        if knob.name in AMD_KNOBS or len(values) < 2 or not all(map(is_number, values)):
            continue
        if not is_number(won) or (best := knob.losses.get(show(won))) is None:
            continue
        loss = min(each for value, each in knob.losses.items() if value != show(won)) / best - 1
        may_grow = knob.name != "num_warps" or 2 * won * wave_size <= MAX_THREADS
        is_largest, is_smallest = won == max(values) and may_grow, won == min(values) and won > 1
        if loss > LEAST_GAIN and (is_largest or is_smallest):
            end, further = ("largest", "larger") if is_largest else ("smallest", "smaller")
            yield Finding(
                "edge",
                f"{knob.name}={won} is the {end} value of its axis, and the best config with any "
                f"other is {loss:.0%} slower. Add a {further} one, if the kernel allows it.",
            )


WIDEST_LOAD = 16
IDLE_SHARE = 0.2
"""A grid is named if its waves leave at least this share of their places empty."""

_ANY_LDS = 2**31  # Aligned loads are pipelined, which takes more.


def limits_of(compiled: CompiledLaunch, target: Target) -> Iterator[Finding]:
    figures, binary = compiled.figures, compiled.binary
    if figures.spills:
        yield Finding(
            "spills",
            f"{figures.kernel} spills {figures.spills:,} registers a thread to memory, beyond the "
            f"{figures.registers} that it holds. Try a smaller tile or more warps.",
        )
    if text := _idle_waves(figures, target.cu_count):
        yield Finding("last wave", text)
    if text := _unaligned_loads(compiled):
        yield Finding("unaligned loads", text)
    if binary and binary.scaled_dot == "emulated":
        text = f"{figures.kernel}'s tl.dot_scaled fell back to bf16; `autotune probe` says why."
        yield Finding("matrix instructions", text)
    elif binary and binary.has_dot and not binary.matrix_instruction:
        text = f"{figures.kernel} has a tl.dot and no matrix instruction. Check its tile and types."
        yield Finding("matrix instructions", text)


def _idle_waves(figures: LaunchFigures, cu_count: int) -> str | None:
    """A wave is one program for each CU, or as many as the CUs hold at once."""
    programs = figures.programs
    grid = f"{figures.kernel} launches {programs:,} program{'s' * (programs != 1)}"
    if programs <= cu_count:
        advice = f"{grid} for {cu_count} CUs. Try smaller tiles, or split the reduction."
        return advice if programs < (1 - IDLE_SHARE) * cu_count else None
    for size in (cu_count, cu_count * (figures.occupancy or 1)):
        waves = math.ceil(programs / size)
        last, idle = programs - (waves - 1) * size, 1 - programs / (waves * size)
        if idle > IDLE_SHARE and last < (1 - IDLE_SHARE) * cu_count:
            return (
                f"{grid}, in {waves} waves of {size:,}. The last has only {last:,}, so {idle:.0%} "
                "of the places are empty. Try a tile that gives whole waves."
            )
    return None


def _unaligned_loads(compiled: CompiledLaunch) -> str | None:
    """Alignment is blamed only if the loads widen when the compiler is told to assume it."""
    source, width = compiled.source, compiled.figures.load_bytes
    if source is None or width is None or width >= WIDEST_LOAD:
        return None
    suspects = triton_api.unaligned_arguments(source)
    if not suspects or (widest := _load_widths(source, [suspects])[0]) <= width:
        return None
    others = [[name for name in suspects if name != left_out] for left_out in suspects]
    widths = _load_widths(source, others) if len(suspects) > 1 else [width]
    needed = [name for name, each in zip(suspects, widths, strict=True) if each < widest]
    faults = (_misalignment(name, compiled.launch.arguments[name]) for name in needed or suspects)
    return (
        f"{compiled.figures.kernel} loads {width} bytes a thread, because {' and '.join(faults)}. "
        f"Compiled as if aligned, it loads {widest}."
    )


def _load_widths(source: Source, assumptions: list[list[str]]) -> list[int]:
    sources = [triton_api.assumed_aligned(source, names) for names in assumptions]
    POOL.compile(sources, _ANY_LDS)
    return [getattr(POOL.compiled[each.id], "load_bytes", None) or 0 for each in sources]


def _misalignment(name: str, value: object) -> str:
    if (tensor := tensor_of(value)) is not None and tensor.data_ptr() % 16:
        return f"{name} does not start on a 16-byte boundary"
    if isinstance(value, int) and value % 16:
        return f"{name}={value} is no multiple of 16"
    return f"the kernel is not specialised on {name}'s alignment"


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
