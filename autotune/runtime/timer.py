"""Timing fairly: in shuffled turns, warmed up, with a cold cache and without the host's time."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autotune.search.bench import CONFIRM_SAMPLES, SWEEP_SAMPLES
from autotune.targets import INTERPRETER, MIB, Target

Name = TypeVar("Name", bound=Hashable)

Reading = Callable[[], float]
"""A time in microseconds, which may have to be waited for."""


@dataclass(frozen=True, eq=False)
class Timed:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    """Runs before each sample, outside the timed span."""


class Timer(ABC):
    name: str
    sweep_samples = 1
    confirm_samples = 5

    def measure(self, timed: Mapping[Name, Timed], samples: int) -> dict[Name, tuple[float, ...]]:
        """Time each of several things `samples` times. Every pass times each once."""
        readings: dict[Name, list[Reading]] = {name: [] for name in timed}
        shuffler = random.Random()  # Not the shared generator, which the caller may have seeded.
        for _ in range(samples):
            for name in shuffler.sample(list(timed), len(timed)):
                readings[name].append(self._sample(timed[name]))
        return {name: tuple(read() for read in readings[name]) for name in timed}

    def warm_up(self, timed: Timed) -> None:  # noqa: B027
        """Bring the device up to speed after it has been idle."""

    @abstractmethod
    def _sample(self, timed: Timed) -> Reading: ...


class DeviceTimer(Timer):
    """Events around single launches, each queued behind a flush of the last-level cache."""

    name = "events, cold cache"
    sweep_samples = SWEEP_SAMPLES
    confirm_samples = CONFIRM_SAMPLES

    _WARM_UP_SECONDS = 0.02
    _LEAST_HEAD_START, _MOST_HEAD_START = 5e4, 5e6

    def __init__(self, target: Target) -> None:
        size = max(2 * target.cache_bytes, 128 * MIB)
        self._flushed = torch.zeros(size // 4, dtype=torch.float32, device="cuda")
        self._sum = self._flushed.new_empty(())
        self._head_start = self._LEAST_HEAD_START
        """How many cycles the GPU spins for while the host launches."""

    def _flush(self) -> None:
        # Reading leaves clean lines. Dirty ones would be written back on the kernel's time.
        torch.sum(self._flushed, 0, out=self._sum)

    def warm_up(self, timed: Timed) -> None:
        end = time.perf_counter() + self._WARM_UP_SECONDS
        while time.perf_counter() < end:
            self._sample(timed)()

    def _sample(self, timed: Timed) -> Reading:
        while True:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            timed.prepare()
            torch.cuda._sleep(int(self._head_start))
            self._flush()
            start.record()
            timed.run()
            end.record()
            # If the GPU is already at the start, it may have idled in the span, waiting for the
            # host. No head start is enough for a function that itself waits for the GPU.
            if not start.query():
                # Hiccups must not add up.
                self._head_start = max(self._LEAST_HEAD_START, self._head_start * 0.98)
                break
            if self._head_start >= self._MOST_HEAD_START:
                break
            self._head_start *= 2

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return read


class InterpreterTimer(Timer):
    name = "wall clock"

    def _sample(self, timed: Timed) -> Reading:
        timed.prepare()
        start = time.perf_counter()
        timed.run()
        elapsed = (time.perf_counter() - start) * 1e6
        return lambda: elapsed


class CustomTimer(Timer):
    """The user's `do_bench`, which repeats the launch by itself and answers in milliseconds."""

    name = "do_bench"

    def __init__(self, do_bench: Callable[..., Any]) -> None:
        self._do_bench = do_bench

    def _sample(self, timed: Timed) -> Reading:
        def run() -> None:
            timed.prepare()
            timed.run()

        answer = self._do_bench(run, quantiles=(0.5, 0.2, 0.8))
        median = float(answer[0] if isinstance(answer, list | tuple) else answer)
        return lambda: max(median * 1e3, 1e-6)


def timer_name(target: Target, do_bench: Callable[..., Any] | None) -> str:
    if do_bench is not None:
        return CustomTimer.name
    return InterpreterTimer.name if target is INTERPRETER else DeviceTimer.name


def make_timer(target: Target, do_bench: Callable[..., Any] | None = None) -> Timer:
    if do_bench is not None:
        return CustomTimer(do_bench)
    return InterpreterTimer() if target is INTERPRETER else DeviceTimer(target)
