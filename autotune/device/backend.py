"""What tuning needs from the place where its configs run, and two such places that need no GPU."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, ClassVar

import numpy as np
import torch

from autotune.device import triton_api
from autotune.device.compile import Binary, CompilePool, summarise
from autotune.device.fork_server import COMPILE_SERVER
from autotune.device.sandbox import Sandbox
from autotune.device.timing import EventTimer, Timer, WallClockTimer
from autotune.device.triton_api import KernelSource, Launch
from autotune.errors import InputError
from autotune.search.descent import DEFAULT_CONFIGS
from autotune.targets import INTERPRETER, Target

SELECTED: "ContextVar[Backend | None]" = ContextVar("backend", default=None)


@dataclass(frozen=True)
class Backend(ABC):
    """The defaults suit a backend that compiles, and whose tensors are in the host's memory."""

    target: Target

    device: ClassVar[str] = "cpu"
    """Where tensors must be, as torch names it."""
    default_configs: ClassVar[int] = DEFAULT_CONFIGS
    """How many configs of a space a search may try, if it is given no budget."""
    compiles: ClassVar[bool] = True
    can_isolate: ClassVar[bool] = False
    compile_pool: ClassVar[CompilePool] = CompilePool(COMPILE_SERVER)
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

    @abstractmethod
    def new_timer(self) -> Timer: ...

    def new_graph_timer(self, calls: int, is_warm: bool = False) -> Timer:
        """Return a `GraphTimer`, or the usual timer if this backend has no graphs."""
        return self.new_timer()

    def open_sandbox(self) -> Sandbox:
        """Return a sandbox for one search. Call its `release` when the search ends."""
        return Sandbox.acquire(self)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this what `current_backend` returns. Other threads see no change."""
        token = SELECTED.set(self)
        try:
            yield
        finally:
            SELECTED.reset(token)

    def code_for(self, launch: Launch) -> KernelSource | Binary | None:
        """Return the source that a launch needs. If Triton cannot say, compile it here instead."""
        return triton_api.specialise(launch) or summarise(triton_api.compile_here(launch))

    def loader_for(self, launch: Launch) -> Callable[[], Any] | None:
        """Return a function that gives `kernel[grid]` in another process, if there can be one."""
        source = triton_api.specialise(launch)
        return partial(triton_api.load, source, launch.extent) if source else None

    def prepare_launches(self, source: KernelSource) -> Future[None] | None:
        """Begin to build whatever a first launch needs besides its binary."""
        return None

    def attach(self) -> None:  # noqa: B027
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

    def code_for(self, launch: Launch) -> None:
        return None

    def loader_for(self, launch: Launch) -> Callable[[], Any]:
        return partial(getitem, launch.kernel, launch.extent)

    def attach(self) -> None:
        triton_api.mend_interpreter()


class CompileOnly(Backend):
    """Compiles for its target, whatever GPU this machine has, and runs nothing."""

    device = "meta"

    def new_timer(self) -> Timer:
        raise InputError(f"nothing can be timed while only compiling for {self.target.arch}")

    def driver(self) -> triton_api.OfflineDriver:
        return triton_api.OfflineDriver(triton_api.gpu_target(self.target))

    @contextmanager
    def selected(self) -> Iterator[None]:
        if triton_api.is_interpreting():
            raise InputError("interpreted kernels cannot be compiled; unset TRITON_INTERPRET")
        with super().selected(), triton_api.DRIVER.set(self.driver()):
            yield
