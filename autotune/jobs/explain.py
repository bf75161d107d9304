"""`explain` says what limits a winner.

It times the winner and each of its launches, and sets that against the roofline. Findings come from
each launch's grid and machine code. All advice comes from changing one knob, and trying the result.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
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
from autotune.search.verdict import Gain, judge
from autotune.space.domain import ProductDomain
from autotune.space.space import Space
from autotune.space.values import Point, changes, show
from autotune.store.records import knobs_of
from autotune.targets import COMMON_KNOBS, KNOBS, MAX_THREADS, Target, peak_rates
from autotune.tuning.bench import KernelBench, checked_arms
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, problem_of

WIDEST_LOAD_BYTES = 16
IDLE_SHARE = 0.2
"""A grid is reported if its waves leave more than this share of their places empty."""
NEAR_ROOFLINE = 0.6  # Peak rates assume the top clock, so the best kernels reach little more.
LEAST_ADVISED = 1.02  # A smaller gain may not outlast the process, whose tensors then move.
FINALISTS = 4
_COMPILERS_CHOICE = {"waves_per_eu": 0, "matrix_instr_nonkdim": 0, "maxnreg": None}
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
            run = calls.run_calls(
                self.workload, item, self.backend, partial(calls.best_config, self)
            )
            return [self._explain(item, call) for call in run.calls]

    def receive(self, value: list[Explanation]) -> None:
        for explanation in value:
            self.store.save(explanation)

    def _explain(self, shape: Shape, call: TunedCall) -> Explanation:
        bound, record, notes = call.bound, call.record, list(call.notes)
        if self.backend.runs:
            launches, us = _timed_launches(bound, call.point)
        else:
            launches, us = calls.launches_of(bound, call.point), None
        if bound.options.work is None:
            notes.append("it has no work=, so the roofline counts only each tensor's bytes, once")
        findings: list[Finding] = []
        for launch in sorted(launches, key=lambda launch: -(launch.figures.us or 0)):
            findings += _launch_findings(launch, call)
        figures, roofline = list(map(calls.described, launches)), _roofline(bound, us)
        if self.backend.has_real_times:
            advice, outcome = _timed_changes(call)
            findings += advice
            notes += [outcome] if advice else [outcome, *_bounds(roofline, figures)]
        return Explanation(
            **calls.result_fields(self, shape, bound.tunable.name),
            key=problem_of(bound).key,
            config=call.point.data,
            us=us,
            roofline=roofline,
            launches=figures,
            findings=[*{finding.text: finding for finding in findings}.values()],
            knobs=knobs_of(record) if record else [],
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


def _launch_findings(launch: CompiledLaunch, call: TunedCall) -> Iterator[Finding]:
    figures, binary, backend = launch.figures, launch.binary, call.bound.backend
    if binary is None:  # The interpreter has no machine code, and no CUs to fill.
        return
    if figures.spills:
        yield Finding(
            "spills",
            f"{figures.kernel} spills {figures.spills:,} registers a thread to memory, beyond the "
            f"{figures.registers} that it holds. {_cause_of_spills(call)}",
        )
    if text := _idle_waves(figures, backend.target):
        yield Finding("last wave", text)
    if text := _unaligned_loads(launch, backend):
        yield Finding("unaligned loads", text)
    if binary.scaled_dot == "emulated":
        text = f"{figures.kernel}'s tl.dot_scaled fell back to bf16; `autotune probe` says why."
        yield Finding("matrix instructions", text)
    elif binary.has_dot and not binary.matrix_instruction:
        text = f"{figures.kernel} has a tl.dot and no matrix instruction."
        yield Finding("matrix instructions", text)


def _idle_waves(figures: LaunchFigures, target: Target) -> str | None:
    """Describe a grid that leaves CUs idle. A wave is a program for each CU, or all that fit."""
    cu_count, units = target.cu_count, terms_for(target.arch).units
    programs, too_few = figures.programs, (1 - IDLE_SHARE) * cu_count
    grid = f"{figures.kernel} launches {programs:,} {'program' if programs == 1 else 'programs'}"
    if programs <= cu_count:
        return f"{grid} for {cu_count} {units}." if programs < too_few else None
    for size in (cu_count, cu_count * (figures.occupancy or 1)):
        waves = math.ceil(programs / size)
        last, idle = programs - (waves - 1) * size, 1 - programs / (waves * size)
        if idle > IDLE_SHARE and last < too_few:
            return (
                f"{grid}, in {waves} waves of {size:,}. The last has only {last:,}, so {idle:.0%} "
                "of the places are empty."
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


def _cause_of_spills(call: TunedCall) -> str:
    """Compile each change of one knob, and name those with which nothing spills."""
    builds = Builder(call.bound).build(_neighbours(call))
    clean = [p for p, build in builds.items() if not build.failure and build.largest("spills") == 0]
    cures = [changes(call.point.data, point.data) for point in clean]
    for knob, value in _COMPILERS_CHOICE.items():
        if {knob: value} in cures:
            return f"{knob}={call.point[knob]} causes that: with {value}, nothing spills."
    if cures:
        return f"Compiled with {' or '.join(map(show, cures))}, nothing spills."
    return f"None of {len(builds)} change(s) to one knob ends that."


def _timed_changes(call: TunedCall) -> tuple[list[Finding], str]:
    """Return the changes to one knob that keep the outputs and gain, and a note on the attempt."""
    config, options, points = call.point, call.bound.options, _neighbours(call)
    trusting = call.bound.tunable.with_options(trusts_baseline=True)
    bound = replace(call.bound, tunable=trusting, baseline=config)
    with checked_arms(bound, [config], options.isolate) as bench:
        for name, flaw in bench.trials.flaws(bench.builder.builds[config]).items():
            return [], f"no change was tried, since none could be checked: {name} {flaw}"
        # The author vouches for the configs of the space. Others need a sandbox and a check.
        if not options.isolate or options.check is False or bench.trials.doubts(config):
            points = [point for point in points if bound.domain.find(point.data) == point]
        swept = bench.sweep([config, *points], math.inf)
        timed = [point for point in points if swept[point].samples]
        finalists = sorted(timed, key=lambda point: median(swept[point].samples))[:FINALISTS]
        # Winning on some samples would flatter a gain that was read from them, so new ones follow.
        gains = _gains(bench, config, [*_gains(bench, config, finalists)])
    advice = []
    for point, gain in sorted(gains.items(), key=lambda pair: -pair[1].speedup):
        change, is_edge = changes(config.data, point.data), bound.domain.find(point.data) != point
        text = f"{show(change)} is {gain}{', and lies outside the space' if is_edge else ''}."
        advice.append(Finding("edge" if is_edge else "knob", text, change, gain))
    return advice, f"of {len(timed)} change(s) to one knob, each timed alone, {len(advice)} gained"


def _gains(bench: KernelBench, config: Point, points: Sequence[Point]) -> dict[Point, Gain]:
    """Time some points beside a config on fresh samples, and return those that beat it."""
    times = {point: outcome.samples for point, outcome in bench.confirm([config, *points]).items()}
    timed = (point for point in points if times[point] and times[config])
    gains = {point: judge(times[point], times[config], "config") for point in timed}
    return {p: g for p, g in gains.items() if g.verdict == "faster" and g.speedup >= LEAST_ADVISED}


def _bounds(roofline: Roofline | None, launches: Sequence[LaunchFigures]) -> Iterator[str]:
    """Say what was seen to bound a kernel that no change speeds up."""
    if roofline and (roofline.share or 0) >= NEAR_ROOFLINE:
        yield f"the GPU's peak {roofline.bound} rate bounds it"
    elif launches and (loop := max(launches, key=lambda launch: launch.us or 0).main_loop):
        work, count = "matrix" if loop["matrix"] else "memory", sum(loop.values())
        yield f"{loop[work]} of the {count} instructions in its main loop do {work} work"


def _neighbours(call: TunedCall) -> list[Point]:
    """Return the configs that differ from the call's in one knob, and that its rules allow."""
    bound, config, domain = call.bound, call.point, call.bound.domain

    def is_allowed(point: Point) -> bool:
        if isinstance(domain, ProductDomain):
            return domain.rejection({**domain.declared_start, **point}) is None
        if point in bound.listed or bound.options.prune_configs_by:  # Pruners know only their list.
            return domain.rejection(point) is None
        return bool(point.get("num_warps", 1) * bound.backend.target.wave_size <= MAX_THREADS)

    moved = (
        Point({**config, axis: value})
        for axis in config
        if axis != "pre_hook" and not bound.backend.target.lacks(axis)
        for value in _values_beside(axis, config[axis], domain.axes.get(axis, ()))
    )
    return [point for point in dict.fromkeys(moved) if point != config and is_allowed(point)]


def _values_beside(axis: str, value: Any, listed: Sequence[Any]) -> list[Any]:
    """Return a size's next value each way, even beyond its axis, or all of a choice's values."""
    values = [other for other in listed if other is not None]
    if axis in _COMPILERS_CHOICE:
        return [_COMPILERS_CHOICE[axis], *values]
    is_size = all(type(other) is int and other > 0 for other in [value, *values])
    if not is_size or axis in KNOBS - COMMON_KNOBS:
        return values
    less, more = (value - 1, value + 1) if axis == "num_stages" else (value // 2, value * 2)
    below = max((other for other in values if other < value), default=less or value)
    return [below, min((other for other in values if other > value), default=more)]
