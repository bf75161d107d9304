"""Timing several arms in shuffled turns, in microseconds, and saying which is faster.

An `Arm` is one way to compute something: a config of a kernel, a library's call, or another version
of the code. Every command that reports one arm's gain over another measures it with `compare`.

`EventTimer` is the default on a GPU: it times single launches with a cold cache, and keeps the
host's time out. `GraphTimer` times replays of a graph, `WallClockTimer` serves the interpreter, and
`CustomTimer` wraps a user's `do_bench`. Times from different timers are never compared.
"""

import math
import random
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from autotune.search.bench import CONFIRM_SAMPLES, SWEEP_SAMPLES
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, spread

Name = TypeVar("Name", bound=Hashable)

Reading = Callable[[], float]
"""Returns a sample's time in microseconds, after waiting for the GPU if it must."""
Capture = Callable[[Callable[[], object]], Callable[[], object]]
"""Records the launches of some host code, and returns a function that replays them."""

GRAPH_CALL = ContextVar("graph_call", default=0)
"""Which of a graph's calls is being recorded, so that each can be given other data."""


@dataclass(frozen=True, eq=False)
class Arm:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    """Runs before each sample, outside the timed span."""


class Timer(ABC):
    name: str
    sweep_samples = 1
    """How many samples rank a batch of configs."""
    confirm_samples = LEAST_SAMPLES
    """How many fresh samples a verdict takes."""

    def measure(self, arms: Mapping[Name, Arm], samples: int) -> dict[Name, tuple[float, ...]]:
        """Time each arm `samples` times. Each pass times every arm once, in a new order."""
        readings: dict[Name, list[Reading]] = {name: [] for name in arms}
        shuffler = random.Random()  # Not the shared generator, which the caller may have seeded.
        for _ in range(samples):
            for name in shuffler.sample(list(arms), len(arms)):
                readings[name].append(self._sample(arms[name]))
        return {name: tuple(read() for read in readings[name]) for name in arms}

    def warm_up(self, arm: Arm) -> None:  # noqa: B027
        """Bring the device up to speed after it has been idle."""

    @abstractmethod
    def _sample(self, arm: Arm) -> Reading: ...


class EventTimer(Timer):
    """Puts events around single launches, each queued behind a flush of the last-level cache.

    The GPU first spins, so that the whole sample is in its queue before the timed span begins.
    """

    name = "events, cold cache"
    sweep_samples = SWEEP_SAMPLES
    confirm_samples = CONFIRM_SAMPLES

    _WARM_UP_SECONDS = 0.02
    _LEAST_SPIN_CYCLES, _MOST_SPIN_CYCLES = 5e4, 5e6
    _busy_at = -math.inf
    """When any timer last saw the GPU at work."""

    def __init__(
        self,
        new_event: Callable[[], Any],
        spin: Callable[[int], object],
        flush_cache: Callable[[], object],
    ) -> None:
        self._new_event, self._spin, self._flush_cache = new_event, spin, flush_cache
        self._spin_cycles = self._LEAST_SPIN_CYCLES

    def warm_up(self, arm: Arm) -> None:
        """Launch at least once, and for as long as the GPU may have been idle, up to a limit."""
        now = time.perf_counter()
        end = now + min(now - self._busy_at, self._WARM_UP_SECONDS)
        self._sample(arm)()
        while self._busy_at < end:
            self._sample(arm)()

    def _sample(self, arm: Arm) -> Reading:
        while True:
            start, end = self._new_event(), self._new_event()
            arm.prepare()
            self._spin(int(self._spin_cycles))
            self._flush_cache()
            start.record()
            arm.run()
            end.record()
            # A GPU that has already reached `start` may have waited for the host inside the span.
            # Such a sample is taken again, behind a longer spin.
            if not start.query():
                # One slow launch must not lengthen all later samples.
                self._spin_cycles = max(self._LEAST_SPIN_CYCLES, self._spin_cycles * 0.98)
                break
            if self._spin_cycles >= self._MOST_SPIN_CYCLES:
                break  # No spin is long enough for a function that itself waits for the GPU.
            self._spin_cycles *= 2

        def read() -> float:
            end.synchronize()
            EventTimer._busy_at = time.perf_counter()
            return float(start.elapsed_time(end)) * 1e3

        return read


class GraphTimer(Timer):
    """Replays a graph of several calls in a row, as a server does. A sample is one call's share.

    If `is_warm`, each timed replay follows an untimed one, and `events` must not flush the cache.
    Every call then gets the first call's data, which other data could evict.
    """

    name = "graph replay"
    sweep_samples = SWEEP_SAMPLES
    confirm_samples = CONFIRM_SAMPLES

    def __init__(self, events: Timer, capture: Capture, calls: int, is_warm: bool) -> None:
        self._events, self._capture, self._calls, self._is_warm = events, capture, calls, is_warm
        self._replays: dict[Arm, Arm] = {}

    def warm_up(self, arm: Arm) -> None:
        self._events.warm_up(self._replay_of(arm))

    def _sample(self, arm: Arm) -> Reading:
        read = self._events._sample(self._replay_of(arm))
        return lambda: read() / self._calls

    def _replay_of(self, arm: Arm) -> Arm:
        def run_calls() -> None:
            for index in range(self._calls):
                token = GRAPH_CALL.set(0 if self._is_warm else index)
                try:
                    arm.run()
                finally:
                    GRAPH_CALL.reset(token)

        def prepare() -> None:
            arm.prepare()
            if self._is_warm:
                replay()

        if arm not in self._replays:
            arm.prepare()
            arm.run()  # Nothing can be loaded or compiled during a capture.
            replay = self._capture(run_calls)
            self._replays[arm] = Arm(replay, prepare)
        return self._replays[arm]


class WallClockTimer(Timer):
    name = "wall clock"

    def _sample(self, arm: Arm) -> Reading:
        arm.prepare()
        start = time.perf_counter()
        arm.run()
        elapsed = (time.perf_counter() - start) * 1e6
        return lambda: elapsed


class CustomTimer(Timer):
    """Calls the user's `do_bench`, which repeats the launch itself and returns milliseconds."""

    name = "do_bench"

    def __init__(self, do_bench: Callable[..., Any]) -> None:
        self._do_bench = do_bench

    def _sample(self, arm: Arm) -> Reading:
        def run() -> None:
            arm.prepare()
            arm.run()

        answer = self._do_bench(run, quantiles=(0.5, 0.2, 0.8))
        median = float(answer[0] if isinstance(answer, list | tuple) else answer)
        return lambda: max(median * 1e3, 1e-6)


class Timing(Struct, frozen=True):
    """One arm's samples, in microseconds."""

    name: str
    samples: list[float]

    @property
    def us(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        return spread(self.samples)


class Comparison(Struct, frozen=True, kw_only=True):
    """Arms that were timed in turns, so that their nth samples form a pair."""

    arms: list[Timing] = []

    def arm(self, name: str) -> Timing | None:
        return next((arm for arm in self.arms if arm.name == name), None)

    def gain(self, name: str, baseline: str = "library") -> Gain | None:
        """Judge one arm against another. Returns None unless both were timed."""
        arm, other = self.arm(name), self.arm(baseline)
        return judge(arm.samples, other.samples, baseline) if arm and other else None

    @property
    def leaders(self) -> list[Timing]:
        """The fastest arm, and those that it does not beat beyond the noise."""
        ranked = sorted(self.arms, key=lambda arm: arm.us) if len(self.arms) > 1 else []
        return [arm for arm in ranked if judge(ranked[0].samples, arm.samples).verdict != "faster"]

    @property
    def winner(self) -> str | None:
        """The name of the only leader, or "tie". A single arm wins nothing."""
        names = [arm.name for arm in self.leaders]
        return "tie" if len(names) > 1 else next(iter(names), None)


def compare(arms: Mapping[str, Arm], timer: Timer, samples: int | None = None) -> Comparison:
    """Warm the arms up and time them in turns, by default often enough for the timer's verdict.

    An arm that is given under several names is timed once, so those names tie exactly.
    """
    distinct = {arm: arm for arm in arms.values()}
    for arm in distinct:
        timer.warm_up(arm)
    times = timer.measure(distinct, samples or timer.confirm_samples)
    return Comparison(arms=[Timing(name, list(times[arm])) for name, arm in arms.items()])
