"""A `do_bench` that only wraps Triton's default timer, as fla's does to free memory afterwards.

Our timer replaces the default there too, and the wrapper runs around a whole search.
"""

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

from autotune.backends.triton_api import DRIVER

Result = TypeVar("Result")


class _OtherTimer(BaseException):
    """Unwinds a timer that measures in a way of its own."""


def wraps_default(timer: Callable[..., Any] | None) -> bool:
    """Whether it passes the launch to the driver's timer, and that timer's answer back."""
    # A timer may count its calls, so only one that could be such a wrapper is tried.
    if timer and "get_benchmarker" in getattr(getattr(timer, "__code__", None), "co_names", ()):
        answer = [1.0, 1.0, 1.0]
        with suppress(_OtherTimer, Exception):
            return run_inside(timer, lambda: answer) is answer
    return False


def run_inside(wrapper: Callable[..., Any], work: Callable[[], Result]) -> Result:
    """Have `work` done where the wrapper would call the driver's timer."""
    outer = DRIVER.get()

    def default_timer(kernel_call: object, quantiles: object) -> Result:
        if kernel_call is not _launch:
            raise _OtherTimer
        with DRIVER.set(outer):
            return work()

    with DRIVER.set(SimpleNamespace(get_benchmarker=lambda: default_timer)):
        result: Result = wrapper(_launch, quantiles=(0.5, 0.2, 0.8))
    return result


def _launch() -> NoReturn:
    raise _OtherTimer
