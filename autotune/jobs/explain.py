"""`explain` says what limits a winner.

It times the winner and each of its launches, and sets that against the roofline. Findings then come
from each launch's grid and machine code, and from where the winner lies in its space.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from autotune.checking.tensors import tensor_of
from autotune.device import triton_api
from autotune.device.backend import Backend
from autotune.device.timing import Arm, compare
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.inputs.rows import Shape
from autotune.jobs import calls
from autotune.jobs.calls import CompiledLaunch, Shapes, StopWorkload, TunedCall, read_options
from autotune.jobs.results import Explanation, Finding, LaunchFigures, Roofline, terms_for
from autotune.jobs.run import run_and_join
from autotune.jobs.workload import WorkloadJob, running_on
from autotune.search.descent import Budget
from autotune.search.verdict import LEAST_GAIN
from autotune.space.space import Space
from autotune.space.values import Point, is_number, show
from autotune.store.records import Knob, knobs_of
from autotune.targets import AMD_KNOBS, MAX_THREADS, Target, peak_rates
from autotune.tuning.call import BoundCall, problem_of

WIDEST_LOAD_BYTES = 16
IDLE_SHARE = 0.2
"""A grid is reported if its waves leave more than this share of their places empty."""
_ANY_LDS = 2**31  # Aligned loads are pipelined, which may take more LDS than the GPU has.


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
) -> list[Explanation]:
    """Tune a kernel if need be, and say what limits its winner for each tuned call of each shape.

    Args:
        kernel: A bundled kernel, or `FILE.py:FUNCTION`.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
    """
    options = read_options(target, budget, space=space, dtype=dtype, layout=layout, isolate=isolate)
    return run_and_join(ExplainJob(kernel, options), calls.read_shapes(shapes), lambda found: None)


class ExplainJob(WorkloadJob[Shape, list[Explanation]]):
    def run(self, item: Shape) -> list[Explanation]:
        with running_on(self.backend):
            choose = partial(calls.best_config, self)
            run = calls.run_calls(self.workload, item, self.backend, choose)
            return [self._explain(item, call) for call in run.calls]

    def receive(self, value: list[Explanation]) -> None:
        for explanation in value:
            self.store.save(explanation)

    def _explain(self, shape: Shape, call: TunedCall) -> Explanation:
        bound, record = call.bound, call.record
        if self.backend.runs:
            launches, us = _timed_launches(bound, call.point)
            notes = [*record.results[0].remarks] if record and record.results else []
        else:
            launches, us = calls.launches_of(bound, call.point), None
            notes = [calls.origin_of(call)]
        if bound.options.work is None:
            notes.append("it has no work=, so the roofline counts only each tensor's bytes, once")
        findings: list[Finding] = []
        for launch in sorted(launches, key=lambda launch: -(launch.figures.us or 0)):
            findings += _launch_findings(launch, self.backend)
        knobs = knobs_of(record) if record else []
        return Explanation(
            **calls.result_fields(self, shape, bound.tunable.name),
            key=problem_of(bound).key,
            config=call.point.data,
            us=us,
            roofline=_roofline(bound, us),
            launches=list(map(calls.described, launches)),
            findings=[*dict.fromkeys(findings), *_edge_findings(call, knobs)],
            knobs=knobs,
            notes=notes,
        )


def _timed_launches(bound: BoundCall, point: Point) -> tuple[list[CompiledLaunch], float]:
    """Return a call's launches, each with the time that it takes alone, and the call's own time."""
    with calls.bench_with(bound, point) as bench:
        launches, arm = calls.launches_of(bound, point), bench.arms[point]
        arms = {"whole": arm} | {str(i): _launch_alone(arm, i) for i in range(len(launches))}
        whole, *parts = compare(arms, bound.backend.new_timer()).arms
    timed = [
        replace(launch, figures=structs.replace(launch.figures, us=part.us))
        for launch, part in zip(launches, parts, strict=True)
    ]
    return timed, whole.us


def _launch_alone(whole: Arm, index: int) -> Arm:
    """Time one launch of a call. The earlier ones run untimed, so that it has its usual inputs."""
    seen: list[Launch] = []

    def run_until(launch: Launch) -> Any:
        seen.append(launch)
        if len(seen) > index:
            raise StopWorkload
        return launch.run()

    def prepare() -> None:
        whole.prepare()
        seen.clear()
        with suppress(StopWorkload), LAUNCH_RECEIVER.set(run_until):
            whole.run()

    return Arm(lambda: seen[-1].run(), prepare)


def _roofline(bound: BoundCall, us: float | None) -> Roofline | None:
    work, target = bound.work, bound.backend.target
    tflops, gbps = peak_rates(target.arch, target.name, work.operand_bits)
    compute_us, memory_us = work.flops / tflops / 1e6, work.bytes / gbps / 1e3
    if not (least_us := max(compute_us, memory_us)):
        return None
    # A share above 1 means that work was counted and not done, as for idle experts.
    share = least_us / us if us and least_us <= us else None
    return Roofline("compute" if compute_us > memory_us else "memory", least_us, share)


def _launch_findings(launch: CompiledLaunch, backend: Backend) -> Iterator[Finding]:
    figures, binary = launch.figures, launch.binary
    if binary is None:  # The interpreter has no machine code, and no CUs to fill.
        return
    if figures.spills:
        yield Finding(
            "spills",
            f"{figures.kernel} spills {figures.spills:,} registers a thread to memory, beyond the "
            f"{figures.registers} that it holds. Try a smaller tile or more warps.",
        )
    if text := _idle_waves(figures, backend.target):
        yield Finding("last wave", text)
    if text := _unaligned_loads(launch, backend):
        yield Finding("unaligned loads", text)
    if binary.scaled_dot == "emulated":
        text = f"{figures.kernel}'s tl.dot_scaled fell back to bf16; `autotune probe` says why."
        yield Finding("matrix instructions", text)
    elif binary.has_dot and not binary.matrix_instruction:
        text = f"{figures.kernel} has a tl.dot and no matrix instruction. Check its tile and types."
        yield Finding("matrix instructions", text)


def _idle_waves(figures: LaunchFigures, target: Target) -> str | None:
    """Describe a grid that leaves CUs idle. A wave is a program for each CU, or all that fit."""
    cu_count, units = target.cu_count, terms_for(target.arch).units
    programs, too_few = figures.programs, (1 - IDLE_SHARE) * cu_count
    grid = f"{figures.kernel} launches {programs:,} {'program' if programs == 1 else 'programs'}"
    if programs <= cu_count:
        advice = f"{grid} for {cu_count} {units}. Try smaller tiles, or split the reduction."
        return advice if programs < too_few else None
    for size in (cu_count, cu_count * (figures.occupancy or 1)):
        waves = math.ceil(programs / size)
        last, idle = programs - (waves - 1) * size, 1 - programs / (waves * size)
        if idle > IDLE_SHARE and last < too_few:
            return (
                f"{grid}, in {waves} waves of {size:,}. The last has only {last:,}, so {idle:.0%} "
                "of the places are empty. Try a tile that gives whole waves."
            )
    return None


def _unaligned_loads(launch: CompiledLaunch, backend: Backend) -> str | None:
    """Blame narrow loads on alignment only if they widen when the compiler is told to assume it."""
    source, width, pool = launch.source, launch.figures.load_bytes, backend.compile_pool
    if source is None or width is None or width >= WIDEST_LOAD_BYTES:
        return None

    def widths_assuming(*aligned: list[str]) -> list[int]:
        variants = [triton_api.assumed_aligned(source, names) for names in aligned]
        pool.compile(variants, _ANY_LDS)
        return [getattr(pool.compiled[variant.id], "load_bytes", None) or 0 for variant in variants]

    suspects = triton_api.unaligned_arguments(source)
    if not suspects or (widest := widths_assuming(suspects)[0]) <= width:
        return None
    # An argument matters if the loads stay narrow when all the others are aligned.
    others = [[name for name in suspects if name != left_out] for left_out in suspects]
    widths = widths_assuming(*others) if len(suspects) > 1 else [width]
    blamed = [name for name, without in zip(suspects, widths, strict=True) if without < widest]
    faults = (_misalignment(name, launch.launch.arguments[name]) for name in blamed or suspects)
    return (
        f"{launch.figures.kernel} loads {width} bytes a thread, because {' and '.join(faults)}. "
        f"Compiled as if aligned, it loads {widest}."
    )


def _misalignment(name: str, value: object) -> str:
    if (tensor := tensor_of(value)) is not None and tensor.data_ptr() % 16:
        return f"{name} does not start on a 16-byte boundary"
    if isinstance(value, int) and value % 16:
        return f"{name}={value} is no multiple of 16"
    return f"the kernel is not specialised on {name}'s alignment"


def _edge_findings(call: TunedCall, knobs: Sequence[Knob]) -> Iterator[Finding]:
    """Name each axis that may be too short: the winner is at its end, and all other values lost."""
    axes, wave_size = call.bound.domain.axes, call.bound.backend.target.wave_size
    for knob in knobs:
        values, won = axes.get(knob.name, ()), call.point.get(knob.name)
        if knob.name in AMD_KNOBS or len(values) < 2 or not all(map(is_number, values)):
            continue  # The values are choices and not sizes, so none lies beyond them.
        if not is_number(won) or (best := knob.losses.get(show(won))) is None:
            continue
        loss = min(other for value, other in knob.losses.items() if value != show(won)) / best - 1
        may_grow = knob.name != "num_warps" or 2 * won * wave_size <= MAX_THREADS
        is_largest, is_smallest = won == max(values) and may_grow, won == min(values) and won > 1
        if loss > LEAST_GAIN and (is_largest or is_smallest):
            end, further = ("largest", "larger") if is_largest else ("smallest", "smaller")
            yield Finding(
                "edge",
                f"{knob.name}={won} is the {end} value of its axis, and the best config with any "
                f"other is {loss:.0%} slower. Add a {further} one, if the kernel allows it.",
            )
