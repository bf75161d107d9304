"""Which of a search's fastest configs becomes an entry, which must serve a range of batch sizes."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from autotune.backends.timing import Arm, Timer
from autotune.search.verdict import Gain, judge
from autotune.servers.kernel import ServerKernel
from autotune.servers.results import Cache, Trial
from autotune.servers.tables import Table
from autotune.space.values import Point
from autotune.tuning.bench import FEWEST_CONFIRMATIONS, KernelBench

FINALISTS = 4
"""This many of the fastest configs are timed again, and the fastest of as many different tiles."""
QUICK_US = 50
"""A quicker layer gets twice the finalists, since the search is less sure of their order."""
TIMING_US = 1.5e4
"""Slow layers get fewer samples, to keep one comparison near this long."""
WARM_CALLS, WARM_US = 10, 500
"""The servers' own scripts replay graphs of ten calls. Slow layers get fewer."""

Samples = Mapping[Point, Sequence[float]]


def sizes_across(key: int, low: int, high: int) -> list[int]:
    """An entry's key, and a size near each end of its reach.

    Where it can, each is as divisible as the key, since Triton would compile again for another.
    """

    def toward(end: int) -> int:
        moves = (
            int((end - key) / step) * step for step in (math.gcd(key, 16), math.gcd(key, 2), 1)
        )
        return key + next(filter(None, moves), 0)

    return [*dict.fromkeys([key, toward(low), toward(high)])]


@dataclass(frozen=True)
class _Setting:
    """One batch size, under one timer."""

    tokens: int
    cache: Cache
    bench: KernelBench
    timer: Timer
    sample_us: float
    today: Point
    held: Point
    """What would run if nothing were replaced: the output file's entry, or else today's."""

    def time(self, points: Iterable[Point]) -> Samples:
        """In turns, beside today's and the held. Those that fail are left out."""
        arms = {p: arm for p in (self.today, self.held, *points) if (arm := self._arm(p))}
        distinct = {arm: arm for arm in arms.values()}
        affordable = int(TIMING_US / (self.sample_us * max(1, len(distinct))))
        count = min(self.timer.confirm_samples, max(FEWEST_CONFIRMATIONS, affordable))
        if distinct:
            self.timer.warm_up(next(iter(distinct)))
        samples = self.timer.measure(distinct, count)
        return {point: samples[arm] for point, arm in arms.items()}

    def _arm(self, point: Point) -> Arm | None:
        failure = self.bench.failure(point)
        if failure is None:
            return self.bench.arms[point]
        return self._arm(failure.same_as) if failure.same_as else None

    def loses(self, point: Point, samples: Samples) -> bool:
        gains = (_gain(point, other, samples) for other in (self.today, self.held))
        return point not in samples or any(gain and gain.verdict == "slower" for gain in gains)

    def wins(self, point: Point, samples: Samples) -> bool:
        gain = _gain(point, self.held, samples)
        return gain.verdict == "faster" if gain else point in samples

    def trial(self, point: Point, samples: Samples) -> Trial:
        us, gain = statistics.median(samples[point]), _gain(point, self.today, samples)
        return Trial(self.tokens, self.cache, us, gain)


def _gain(point: Point, other: Point, samples: Samples) -> Gain | None:
    is_timed = point in samples and other in samples
    return judge(samples[point], samples[other], "today") if is_timed else None


def select_entry(
    kernel: ServerKernel, sizes: Sequence[int], fastest: Sequence[Point], us: float, held: Table
) -> tuple[Point | None, list[Trial]]:
    """The config that wins somewhere and loses nowhere, if one does, and how the entry then fares.

    The first of `sizes` is the entry's key, at which the `fastest` took about `us`.
    """
    with ExitStack() as stack:
        today, held_at = _incumbents(kernel, sizes, held)
        candidates = [*dict.fromkeys([*_finalists(fastest, us), *today, *held_at])]
        once, settings = kernel.layer.variations, []
        calls = once * max(1, min(WARM_CALLS, int(WARM_US / us)) // once)
        cold = kernel.backend.new_graph_timer(once)
        warm = kernel.backend.new_graph_timer(calls, is_warm=True)
        for tokens, *incumbents in zip(sizes, today, held_at, strict=True):
            # The search has launched all but the incumbents' neighbours, so none is isolated.
            bench = stack.enter_context(KernelBench(kernel.bound(tokens)).open())
            bench.check(candidates)
            settings.append(_Setting(tokens, "cold", bench, cold, once * us, *incumbents))
            settings.append(_Setting(tokens, "warm", bench, warm, 2 * calls * us, *incumbents))
        best = _best(candidates, settings)
        # These samples did not choose it.
        fresh = [(each, each.time([best, held_at[0]])) for each in settings]
    is_win = any(each.wins(best, samples) for each, samples in fresh)
    is_new = is_win and best != held_at[0] and not any(s.loses(best, t) for s, t in fresh)
    entry = best if is_new else held_at[0]
    trials = [each.trial(entry, samples) for each, samples in fresh if entry in samples]
    return (best if is_new else None), trials


def _finalists(fastest: Sequence[Point], us: float) -> list[Point]:
    """Configs with one tile tend to lose together, at the same end of an entry's reach."""
    count, tiles = FINALISTS * (2 if us < QUICK_US else 1), dict[object, Point]()
    for point in fastest:
        tiles.setdefault((point.get("BLOCK_SIZE_M"), point.get("BLOCK_SIZE_N")), point)
    return [*fastest[:count], *[*tiles.values()][:count]]


def _incumbents(
    kernel: ServerKernel, sizes: Sequence[int], held: Table
) -> tuple[list[Point], list[Point]]:
    today = [kernel.point_of(kernel.entry_today(tokens)) for tokens in sizes]
    if not held:
        return today, today
    return today, [kernel.point_of(kernel.adapter.rule.entry_for(M, held)) for M in sizes]


def _best(candidates: Sequence[Point], settings: Sequence[_Setting]) -> Point:
    """Of those that lose nowhere, the fastest. The key counts as much as both ends together."""
    costs = dict.fromkeys(candidates, 0.0)
    for each in settings:
        samples, weight = each.time(costs), 2 if each.tokens == settings[0].tokens else 1
        us = {p: statistics.median(samples[p]) for p in costs if not each.loses(p, samples)}
        costs = {point: costs[point] + weight * math.log(us[point]) for point in us}
    return min(costs, key=costs.__getitem__, default=settings[0].held)
