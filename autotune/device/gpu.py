"""The backend that serves a call from a user's program. All code below that is passed one.

A GPU, through torch and Triton's own driver.
"""

import functools
import gc
import itertools
import statistics
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
import triton

from autotune.device import flush, triton_api
from autotune.device.backend import SELECTED, Backend, Interpreter
from autotune.device.timing import Arm, EventTimer, GraphTimer, Timer
from autotune.device.triton_api import Source
from autotune.errors import InputError, one_line
from autotune.targets import INTERPRETER, Target, family_of

_BUILDERS = ThreadPoolExecutor(thread_name_prefix="autotune")
_LAUNCHERS: dict[Hashable, Future[None]] = {}


@dataclass(frozen=True)
class Gpu(Backend):
    index: int

    device = "cuda"
    can_isolate = True

    def new_timer(self) -> Timer:
        return _event_timer(flush.new_flush(self.target))

    def read_times(self) -> dict[str, float]:
        """The median microseconds of one read: just repeated, after the flush, and uncached."""
        # Each piece is read again only after four times the cache's size.
        pieces = [flush.new_zeros(self.target.cache_bytes // 2) for _ in range(9)]
        read_one, others = functools.partial(flush.read, pieces[0]), itertools.cycle(pieces[1:])
        repeated, plain = Arm(read_one, prepare=read_one), _event_timer(lambda: None)
        ways = {
            "warm": (plain, repeated),
            "flushed": (self.new_timer(), repeated),
            "cold": (plain, Arm(lambda: flush.read(next(others)))),
        }
        times = {}
        for name, (timer, arm) in ways.items():
            timer.warm_up(arm)
            times[name] = statistics.median(timer.measure({name: arm}, timer.confirm_samples)[name])
        return times

    def new_graph_timer(self, calls: int, is_warm: bool = False) -> Timer:
        events = _event_timer(lambda: None) if is_warm else self.new_timer()
        return GraphTimer(events, _graphs_at(self.index).capture, calls, is_warm)

    def prepare_launches(self, source: Source) -> Future[None] | None:
        signature = (*source.signature.values(),)
        # The launcher of a kernel that takes a descriptor depends on its compiled code.
        if signature not in _LAUNCHERS and "tensordesc" not in str(signature):
            with suppress(RuntimeError):  # No thread starts while Python exits.
                _LAUNCHERS[signature] = _BUILDERS.submit(triton_api.build_launcher, source)
        return _LAUNCHERS.get(signature)

    def attach(self) -> None:
        torch.cuda.set_device(self.index)
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        triton_api.prepare_to_compile(triton_api.gpu_target(self.target))
        triton_api.device_limits(self.index)  # Loads the driver.

    def fatal_error(self) -> str | None:
        try:
            torch.cuda.current_stream().synchronize()
        except RuntimeError as error:
            return one_line(error)
        return None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def has_room(self, size: int) -> bool:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return size <= torch.cuda.mem_get_info()[0] + cached

    def generators(self) -> list[Any]:
        own = [] if self.is_capturing() else [torch.cuda.default_generators[self.index]]
        return [*super().generators(), *own]


def _event_timer(flush_cache: Callable[[], object]) -> Timer:
    new_event = functools.partial(torch.cuda.Event, enable_timing=True)
    return EventTimer(new_event, torch.cuda._sleep, flush_cache)


class _Graphs:
    """All of a GPU's graphs share their memory, since no two are replayed at once."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._latest: torch.cuda.CUDAGraph | None = None
        """A pool cannot be used again once all its graphs are gone."""

    def capture(self, host_code: Callable[[], object]) -> Callable[[], object]:
        """`torch.cuda.graph` would also empty the allocator's cache, which takes far longer."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # On ROCm, freeing an old graph waits for the GPU, which ends a capture.
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    host_code()
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        self._latest = graph
        return graph.replay


@functools.cache
def _graphs_at(index: int) -> _Graphs:
    return _Graphs()


@functools.cache
def gpu_at(index: int) -> Gpu:
    """With the device's own limits. It must be the current one."""
    arch, wave_size, lds_bytes = triton_api.device_limits(index)
    properties = torch.cuda.get_device_properties(index)
    family = family_of(arch)
    l2_bytes = getattr(properties, "L2_cache_size", 0)
    target = replace(
        family,
        name=properties.name or arch,  # ROCm's torch sometimes has no name for a device.
        wave_size=wave_size,
        lds_bytes=lds_bytes,
        cu_count=properties.multi_processor_count,
        # AMD's devices report their L2, and have a larger cache behind it.
        cache_bytes=max(l2_bytes, family.cache_bytes if family.vendor == "amd" else 0),
    )
    return Gpu(target, index)


@functools.cache
def has_gpu() -> bool:
    return torch.cuda.is_available()


@functools.cache
def has_mixed_gpus() -> bool:
    """Whether this process sees GPUs that cannot share winners."""
    indices = range(torch.cuda.device_count() if has_gpu() else 0)
    gpus = map(torch.cuda.get_device_properties, indices)
    return len({(gpu.name, gpu.multi_processor_count) for gpu in gpus}) > 1


def preload() -> None:
    """Load all that a sandbox's worker needs, short of the GPU itself."""
    import_module("autotune.device.sandbox")
    import_module("autotune.device.compile")


def current_backend() -> Backend:
    if backend := SELECTED.get():
        return backend
    if triton_api.is_interpreting():
        (backend := Interpreter(INTERPRETER)).attach()
        return backend
    if not has_gpu():
        raise InputError(
            "no GPU was found; without one, probe a space, replay a landscape "
            "or set TRITON_INTERPRET=1"
        )
    return gpu_at(torch.cuda.current_device())


def current_target() -> Target:
    """The current GPU with its own limits, or the target that is being probed."""
    return current_backend().target


# As `torch.compiler.assume_constant_result` marks it, which would spend seconds on loading Dynamo.
current_target._dynamo_marked_constant = True  # type: ignore[attr-defined]
