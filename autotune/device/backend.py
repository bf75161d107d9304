"""The places where configs run: a GPU, Triton's interpreter, or only a target to compile for.

`current_backend` picks the backend for a call. Only entry points use it, and they pass it down.
"""

import functools
import gc
import itertools
import random
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
import triton
import triton.language as tl

from autotune.device import triton_api
from autotune.device.compile import CompilePool
from autotune.device.timing import Arm, EventTimer, GraphTimer, Timer, WallClockTimer, compare
from autotune.device.triton_api import KernelSource, Launch
from autotune.errors import InputError, describe_error
from autotune.search.descent import DEFAULT_CONFIGS
from autotune.targets import INTERPRETER, MIB, Target, family_of

FLUSH_BLOCK = 4096
_HEAD_START_CYCLES = 10**6
"""About half a millisecond, in which the host queues a launch."""

_LAUNCHER_THREADS = ThreadPoolExecutor(thread_name_prefix="autotune")
_LAUNCHER_BUILDS: dict[Hashable, Future[None]] = {}
_has_gpu = functools.cache(torch.cuda.is_available)

SELECTED: "ContextVar[Backend | None]" = ContextVar("backend", default=None)


def current_backend() -> "Backend":
    """Return the backend that this thread selected, or the interpreter, or torch's current GPU."""
    if backend := SELECTED.get():
        return backend
    if triton_api.is_interpreting():
        backend = Interpreter(INTERPRETER)
        backend.attach()
        return backend
    if not _has_gpu():
        raise InputError(
            "no GPU was found; without one, probe a space, replay a landscape "
            "or set TRITON_INTERPRET=1"
        )
    return gpu_at(torch.cuda.current_device())


def current_target() -> Target:
    """Return the current GPU with its own limits, or the target that is being probed."""
    return current_backend().target


# `torch.compiler.assume_constant_result` sets this mark, but spends seconds on loading Dynamo.
current_target._dynamo_marked_constant = True  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Backend:
    """The defaults suit a backend that compiles, and whose tensors are in the host's memory."""

    target: Target

    device: ClassVar[str] = "cpu"
    """Where tensors must be, as torch names it."""
    default_configs: ClassVar[int] = DEFAULT_CONFIGS
    """How many configs of a space a search may try, if it is given no budget."""
    compiles: ClassVar[bool] = True
    can_isolate: ClassVar[bool] = False
    compile_pool: ClassVar[CompilePool] = CompilePool()
    """The backends of a process share one pool, since they share its cores."""

    @property
    def runs(self) -> bool:
        """Whether launches compute anything."""
        return self.device != "meta"

    @property
    def has_real_times(self) -> bool:
        """Whether times measured here say how fast a kernel is on a GPU."""
        return self.runs and self.target != INTERPRETER

    @property
    def timer_name(self) -> str:
        """The name under which times are stored. AMD's cache is flushed in another way."""
        return f"{EventTimer.name}, plain loads" if self.target.vendor == "amd" else EventTimer.name

    def new_timer(self) -> Timer:
        raise InputError(f"nothing can be timed while only compiling for {self.target.arch}")

    def new_graph_timer(self, calls: int, is_warm: bool = False) -> Timer:
        """Return a `GraphTimer`, or the usual timer if this backend has no graphs."""
        return self.new_timer()

    @contextmanager
    def timed(self, report: Callable[[float], object]) -> Iterator[None]:
        """Report the microseconds that the block's one launch takes, if they can be told."""
        start = time.perf_counter()
        yield
        report((time.perf_counter() - start) * 1e6)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this what `current_backend` returns. Other threads see no change."""
        token = SELECTED.set(self)
        try:
            yield
        finally:
            SELECTED.reset(token)

    def code_for(self, launch: Launch) -> KernelSource | None:
        return triton_api.specialise(launch) if self.compiles else None

    def prepare_launches(self, source: KernelSource) -> Future[None] | None:
        """Begin to build whatever a first launch needs besides its binary."""
        return None

    def attach(self) -> None:
        """Set up a new process to launch on this backend."""

    def fatal_error(self) -> str | None:
        """Wait for all launches. Return the error after which nothing more can run, if any."""
        return None

    def is_capturing(self) -> bool:
        """Whether launches are being captured in a graph, so that nothing can be timed."""
        return False

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes can be allocated."""
        return True

    def generators(self) -> list[Any]:
        """Return the default random generators whose state can be read now."""
        return [random, np.random, torch.default_generator]


class Interpreter(Backend):
    """Triton's interpreter, which runs kernels on the CPU under `TRITON_INTERPRET=1`."""

    timer_name = WallClockTimer.name
    default_configs = 8  # Its times say nothing about a GPU, so a long search would be wasted.
    compiles = False

    def new_timer(self) -> Timer:
        return WallClockTimer()

    def attach(self) -> None:
        triton_api.mend_interpreter()


class CompileOnly(Backend):
    """Compiles for its target, whatever GPU this machine has, and runs nothing."""

    device = "meta"

    def driver(self) -> triton_api.OfflineDriver:
        return triton_api.OfflineDriver(triton_api.gpu_target(self.target))

    @contextmanager
    def selected(self) -> Iterator[None]:
        if triton_api.is_interpreting():
            raise InputError("interpreted kernels cannot be compiled; unset TRITON_INTERPRET")
        with super().selected(), triton_api.DRIVER.set(self.driver()):
            yield


@dataclass(frozen=True)
class Gpu(Backend):
    index: int

    device = "cuda"
    can_isolate = True

    def new_timer(self) -> Timer:
        return _event_timer(_new_flush(self.target))

    def new_graph_timer(self, calls: int, is_warm: bool = False) -> Timer:
        events = _event_timer(lambda: None) if is_warm else self.new_timer()
        return GraphTimer(events, _graph_pool_at(self.index).capture, calls, is_warm)

    @contextmanager
    def timed(self, report: Callable[[float], object]) -> Iterator[None]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        yield
        end.record()
        if not start.query():  # Otherwise the GPU has waited for the host, perhaps for a compile.
            end.synchronize()
            report(start.elapsed_time(end) * 1e3)

    def prepare_launches(self, source: KernelSource) -> Future[None] | None:
        signature = tuple(source.signature.values())
        # The launcher of a kernel that takes a descriptor depends on its compiled code.
        if signature not in _LAUNCHER_BUILDS and "tensordesc" not in str(signature):
            with suppress(RuntimeError):  # No thread can start while Python exits.
                build = _LAUNCHER_THREADS.submit(triton_api.build_launcher, source)
                _LAUNCHER_BUILDS[signature] = build
        return _LAUNCHER_BUILDS.get(signature)

    def attach(self) -> None:
        torch.cuda.set_device(self.index)
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        triton_api.prepare_to_compile(triton_api.gpu_target(self.target))
        triton_api.device_limits(self.index)  # This loads the driver.

    def fatal_error(self) -> str | None:
        try:
            torch.cuda.current_stream().synchronize()
        except RuntimeError as error:
            return describe_error(error)
        return None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def has_room(self, size: int) -> bool:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return size <= torch.cuda.mem_get_info()[0] + cached

    def generators(self) -> list[Any]:
        own = [] if self.is_capturing() else [torch.cuda.default_generators[self.index]]
        return [*super().generators(), *own]

    def read_times(self) -> dict[str, float]:
        """Time one read when its data is cached, flushed and uncached. This tests the flush."""
        # Each uncached piece is read again only after four times the cache's size.
        pieces = [new_zeros(self.target.cache_bytes // 2) for _ in range(9)]
        read_first, others = functools.partial(read_zeros, pieces[0]), itertools.cycle(pieces[1:])
        repeated, unflushed = Arm(read_first, prepare=read_first), _event_timer(lambda: None)
        cases = {
            "warm": (unflushed, repeated),
            "flushed": (self.new_timer(), repeated),
            "cold": (unflushed, Arm(lambda: read_zeros(next(others)))),
        }
        return {
            name: compare({name: arm}, timer).arms[0].us for name, (timer, arm) in cases.items()
        }


@functools.cache
def gpu_at(index: int) -> Gpu:
    """Return a backend with the limits that a device reports. It must be the current device."""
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


def _event_timer(flush_cache: Callable[[], object]) -> Timer:
    new_event = functools.partial(torch.cuda.Event, enable_timing=True)
    return EventTimer(new_event, torch.cuda._sleep, flush_cache)


def _new_flush(target: Target) -> Callable[[], object]:
    """Return a function that empties the last-level cache by reading a larger buffer.

    Reading leaves clean lines. Dirty ones would be written back on the timed kernel's time.
    """
    zeros = new_zeros(max(2 * target.cache_bytes, 128 * MIB))
    if target.vendor == "amd":
        # torch's reductions make non-temporal loads on gfx942, which may bypass the cache.
        return functools.partial(read_zeros, zeros)
    return functools.partial(torch.sum, zeros, 0, out=zeros.new_empty(()))  # This needs no compile.


def new_zeros(size: int, device: str = "cuda") -> torch.Tensor:
    """Allocate at least `size` bytes of zeros, in whole blocks."""
    blocks = triton.cdiv(size, 4 * FLUSH_BLOCK)
    return torch.zeros(blocks * FLUSH_BLOCK, dtype=torch.float32, device=device)


def read_zeros(zeros: torch.Tensor) -> Any:
    return flush_kernel[len(zeros) // FLUSH_BLOCK,](zeros, FLUSH_BLOCK)


@triton.jit  # type: ignore[untyped-decorator]
def flush_kernel(zeros: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = zeros + tl.program_id(0) * BLOCK
    total = tl.sum(tl.load(block + tl.arange(0, BLOCK)))
    tl.store(block, total, total != 0)  # This never stores, but the compiler must keep the loads.


class _GraphPool:
    """Captures graphs that share their memory, which is safe as no two are replayed at once."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # A pool cannot be used again once all its graphs are gone, so one is kept alive.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, host_code: Callable[[], object]) -> Callable[[], object]:
        # `torch.cuda.graph` would also empty the allocator's cache, which takes far longer.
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


_graph_pool_at = functools.cache(lambda index: _GraphPool())
