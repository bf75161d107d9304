"""What holds a launch back, read from its code and its grid."""

import math
from collections.abc import Iterator

from autotune.authoring.launches import CompiledLaunch
from autotune.authoring.results import Finding, LaunchFigures
from autotune.backends import triton_api
from autotune.backends.compile_pool import POOL
from autotune.backends.triton_api import Source
from autotune.checking.arguments import tensor_of
from autotune.targets import Target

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
