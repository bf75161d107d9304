"""The backends that need no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import getitem
from typing import Any

from autotune.backends import triton_api
from autotune.backends.backend import Backend
from autotune.backends.timing import Timer, WallClockTimer
from autotune.backends.triton_api import Launch
from autotune.errors import InputError


class Interpreter(Backend):
    """Triton's, under `TRITON_INTERPRET=1`."""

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
    """Compiles for a target, whatever GPU there is, and runs nothing."""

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
