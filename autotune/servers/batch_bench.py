"""Timing a server's configs at any batch size, beside what runs there now."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from autotune.backends.timing import Arm, Timer
from autotune.search.verdict import Gain, Verdict, judge
from autotune.servers.kernel import ServerKernel
from autotune.servers.results import Cache, Trial
from autotune.servers.tables import Table
from autotune.space.values import Point
from autotune.tuning.bench import FEWEST_CONFIRMATIONS, KernelBench

TIMING_US = 1.5e4
"""Slow layers get fewer samples, to keep one comparison near this long."""
WARM_CALLS, WARM_US = 10, 500
"""The servers' own scripts replay graphs of ten calls. Slow layers get fewer."""

Samples = Mapping[Point, Sequence[float]]


@dataclass(frozen=True)
class Timings:
    """Configs that were timed in turns at one batch size. Those that failed are left out."""

    tokens: int
    today: Point
    held: Point
    """What would run if nothing were replaced: the output file's entry, or else today's."""
    samples: dict[Cache, Samples]

    def ran(self, point: Point) -> bool:
        return all(point in samples for samples in self.samples.values())

    def loses(self, point: Point, *rivals: Point) -> bool:
        """Whether it failed, or is slower with either cache than today's, the held or a rival."""
        others = {self.today, self.held, *rivals}
        return not self.ran(point) or any("slower" in self._verdicts(point, o) for o in others)

    def beats(self, point: Point, rival: Point) -> bool:
        """With either cache. Any config that ran beats one that failed."""
        return "faster" in self._verdicts(point, rival) if self.ran(rival) else self.ran(point)

    def log_time(self, point: Point) -> float:
        return sum(math.log(statistics.median(each[point])) for each in self.samples.values())

    def trials(self, point: Point) -> list[Trial]:
        return [
            Trial(self.tokens, cache, statistics.median(us[point]), _gain(point, self.today, us))
            for cache, us in self.samples.items()
            if point in us
        ]

    def _verdicts(self, point: Point, rival: Point) -> set[Verdict]:
        gains = (_gain(point, rival, samples) for samples in self.samples.values())
        return {gain.verdict for gain in gains if gain}


def _gain(point: Point, other: Point, samples: Samples) -> Gain | None:
    is_timed = point in samples and other in samples
    return judge(samples[point], samples[other], "today") if is_timed else None


class BatchBench(ExitStack):
    """Keeps each batch size's inputs and checked configs until it is closed."""

    def __init__(self, kernel: ServerKernel, held: Table, us: float) -> None:
        """A call takes about `us`."""
        super().__init__()
        self._kernel, self._held = kernel, held
        self._benches: dict[int, KernelBench] = {}
        once, calls = kernel.layer.variations, max(1, min(WARM_CALLS, int(WARM_US / us)))
        self._timers: dict[Cache, tuple[Timer, float]] = {
            "cold": (kernel.backend.new_graph_timer(once), once * us),
            "warm": (kernel.backend.new_graph_timer(calls, is_warm=True), 2 * calls * us),
        }
        """Each with what one sample costs."""

    def incumbents(self, tokens: int) -> tuple[Point, Point]:
        """Today's config, and the held one."""
        kernel, today = self._kernel, self._kernel.entry_today(tokens)
        held = kernel.adapter.rule.entry_for(tokens, self._held) if self._held else today
        return kernel.point_of(today), kernel.point_of(held)

    def time(self, tokens: int, points: Iterable[Point]) -> Timings:
        if tokens not in self._benches:
            # The search has launched all but the incumbents' neighbours, so none is isolated.
            opened = KernelBench(self._kernel.bound(tokens)).open()
            self._benches[tokens] = self.enter_context(opened)
        bench, incumbents = self._benches[tokens], self.incumbents(tokens)
        bench.check(everyone := [*dict.fromkeys([*incumbents, *points])])
        arms = {point: arm for point in everyone if (arm := _arm(bench, point))}
        samples = {cache: _measure(arms, *timer) for cache, timer in self._timers.items()}
        return Timings(tokens, *incumbents, samples)


def _arm(bench: KernelBench, point: Point) -> Arm | None:
    failure = bench.failure(point)
    if failure is None:
        return bench.arms[point]
    return _arm(bench, failure.same_as) if failure.same_as else None


def _measure(arms: Mapping[Point, Arm], timer: Timer, sample_us: float) -> Samples:
    """Points with the same code are timed once."""
    distinct = {arm: arm for arm in arms.values()}
    affordable = int(TIMING_US / (sample_us * max(1, len(distinct))))
    count = min(timer.confirm_samples, max(FEWEST_CONFIRMATIONS, affordable))
    if distinct:
        timer.warm_up(next(iter(distinct)))
    samples = timer.measure(distinct, count)
    return {point: samples[arm] for point, arm in arms.items()}
