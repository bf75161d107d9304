"""Which of a search's fastest configs become entries, and for which batch sizes.

Timing a server's configs at any batch size, beside what runs there now.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from autotune.device.timing import Arm, Timer
from autotune.search.verdict import Gain, Verdict, judge
from autotune.servers.adapters import ServerKernel
from autotune.servers.output import Cache, Trial
from autotune.servers.tables import Reach, Table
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


FINALISTS = 4
"""This many of the fastest configs are timed again, and the fastest of as many different tiles."""
QUICK_US = 50
"""A quicker layer gets twice the finalists, since the search is less sure of their order."""


@dataclass(frozen=True)
class Pick:
    """The config for some batch sizes, and how it fared on samples that did not choose it."""

    tokens: int
    reach: Reach
    winner: Point | None
    """None if what is there stays."""
    trials: list[Trial]


def ends_of(key: int, reach: Reach) -> list[int]:
    """A size near each end of a key's reach. One with no limit is tried at twice the key."""
    return [_toward(key, end) for end in (reach.low, reach.high or 2 * key) if end != key]


def _toward(key: int, end: int) -> int:
    """As divisible as the key where it can be, since Triton would compile again for another."""
    moves = (int((end - key) / step) * step for step in (math.gcd(key, 16), math.gcd(key, 2), 1))
    return key + next(filter(None, moves), 0)


def select_entries(
    kernel: ServerKernel, key: int, reach: Reach, fastest: Sequence[Point], us: float, held: Table
) -> list[Pick]:
    """The pick for the key, and then any for the ends of its reach that it does not serve.

    At the key, the `fastest` took about `us`.
    """
    sizes = [key, *ends_of(key, reach)]
    with BatchBench(kernel, held, us) as bench:
        incumbents = (point for tokens in sizes for point in bench.incumbents(tokens))
        for_key, for_all = _best(bench, sizes, [*_finalists(fastest, us), *incumbents])
        if not kernel.adapter.rule.takes_any_key:
            for_key = for_all
        fresh = [bench.time(tokens, [for_key, for_all]) for tokens in sizes]
        whole = _pick(for_all, reach, fresh)
        rival = whole.winner or fresh[0].held
        is_better = fresh[0].beats(for_key, rival) and not fresh[0].loses(for_key, rival)
        divided = _divide(bench, for_key, whole, fresh) if is_better else []
    return divided or [whole]


def _finalists(fastest: Sequence[Point], us: float) -> list[Point]:
    """Configs with one tile tend to lose together, at the same end of an entry's reach."""
    count, tiles = FINALISTS * (2 if us < QUICK_US else 1), dict[object, Point]()
    for point in fastest:
        tiles.setdefault((point.get("BLOCK_SIZE_M"), point.get("BLOCK_SIZE_N")), point)
    return [*fastest[:count], *[*tiles.values()][:count]]


def _best(
    bench: BatchBench, sizes: Sequence[int], candidates: Sequence[Point]
) -> tuple[Point, Point]:
    """The fastest at the key, and the fastest of those that lose at none of the sizes.

    The key is the first size, and counts as much as both ends together.
    """
    costs, leaders = dict.fromkeys(candidates, 0.0), []
    for tokens in sizes:
        timings, weight = bench.time(tokens, costs), 2 if tokens == sizes[0] else 1
        costs = {p: costs[p] + weight * timings.log_time(p) for p in costs if not timings.loses(p)}
        leaders.append(min(costs, key=costs.__getitem__, default=bench.incumbents(sizes[0])[1]))
    return leaders[0], leaders[-1]


def _pick(point: Point, reach: Reach, timings: Sequence[Timings]) -> Pick:
    """It is the winner if it wins somewhere and loses nowhere."""
    wins = any(each.beats(point, each.held) for each in timings)
    winner = point if wins and not any(each.loses(point) for each in timings) else None
    trials = [trial for each in timings for trial in each.trials(winner or each.held)]
    return Pick(timings[0].tokens, reach, winner, trials)


def _divide(bench: BatchBench, point: Point, whole: Pick, fresh: Sequence[Timings]) -> list[Pick]:
    """Give the key to a config that is better there, and slower at an end.

    Toward that end it reaches halfway if it still holds there. The rest is left to the pick for the
    whole reach. A config that fails at any size gets none.
    """
    key, reach, (at_key, *at_ends) = whole.tokens, whole.reach, fresh
    rivals = [whole.winner] if whole.winner else []
    served, rest = [at_key], []
    for at_end in at_ends:
        if not at_end.loses(point, *rivals):
            served.append(at_end)
            continue
        halfway = _toward(key, key + int((at_end.tokens - key) / 2))
        between = at_key if halfway == key else bench.time(halfway, [point, *rivals])
        if not (at_end.ran(point) and between.ran(point)):
            return []
        holds = not between.loses(point, *rivals)
        last = halfway if holds else key
        if last != key:
            served.append(between)
        reach, beyond = reach.cut(last, toward=at_end.tokens)
        rest += [_pick(rival, beyond, [at_end] if holds else [at_end, between]) for rival in rivals]
    pick = _pick(point, reach, served)
    return [pick, *(each for each in rest if each.winner)] if pick.winner else []
