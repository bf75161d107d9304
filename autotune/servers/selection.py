"""Choosing which of a search's fastest configs become entries, and for which batch sizes.

A search times one batch size, the entry's key, but the server will give that entry a whole range of
sizes: its reach. So `select_entries` times the finalists at the key and near both ends of the
reach, with a cold cache and a warm one. A config is chosen only if, on fresh samples, it wins
somewhere and loses nowhere. It has two incumbents to beat: what the server runs `today`, and what
the output file already `held`.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from autotune.device.comparison import Comparison, compare
from autotune.device.timing import Timer
from autotune.search.verdict import Verdict
from autotune.servers.kernel import ServerKernel
from autotune.servers.output import Cache, EntryTiming
from autotune.space.size_table import Reach, SizeTable
from autotune.space.values import Point
from autotune.tuning.bench import FEWEST_CONFIRMATIONS, KernelBench, checked_arms

FINALISTS = 4
"""This many of the fastest configs are timed again, and the fastest of as many different tiles."""
QUICK_US = 50
"""A quicker layer gets twice the finalists, since the search is less sure of their order."""
COMPARISON_US = 1.5e4
"""Slow layers get fewer samples, to keep one comparison near this long."""
WARM_CALLS, WARM_US = 10, 500
"""The servers' own scripts replay graphs of ten calls. Slow layers get fewer."""


@dataclass(frozen=True)
class Selected:
    """The config for some batch sizes, and how it fared on samples that did not choose it."""

    tokens: int
    reach: Reach
    winner: Point | None
    """None if the held entry stays."""
    trials: list[EntryTiming]


def select_entries(
    kernel: ServerKernel,
    key: int,
    reach: Reach,
    fastest: Sequence[Point],
    us: float,
    held: SizeTable,
) -> list[Selected]:
    """Select a config for the key, and then any for the parts of its reach that it does not serve.

    `fastest` are the search's configs, best first, which took about `us` at the key.
    """
    sizes = [key, *ends_of(key, reach)]
    with BatchBench(kernel, held, us) as bench:
        incumbents = (point for tokens in sizes for point in bench.incumbents(tokens))
        for_key, for_all = _best(bench, sizes, [*finalists(fastest, us), *incumbents])
        if not kernel.server.rule.takes_any_key:
            for_key = for_all
        fresh = [bench.time(tokens, [for_key, for_all]) for tokens in sizes]
        whole = _judged(for_all, reach, fresh)
        rival = whole.winner or fresh[0].held
        is_better = fresh[0].beats(for_key, rival) and not fresh[0].loses(for_key, rival)
        divided = _divide(bench, for_key, whole, fresh) if is_better else []
    return divided or [whole]


def ends_of(key: int, reach: Reach) -> list[int]:
    """Return a size near each end of a key's reach. An open end is tried at twice the key."""
    return [_toward(key, end) for end in (reach.low, reach.high or 2 * key) if end != key]


def _toward(key: int, end: int) -> int:
    """Move from the key to near `end`, staying as divisible, or Triton would compile again."""
    moves = (int((end - key) / step) * step for step in (math.gcd(key, 16), math.gcd(key, 2), 1))
    return key + next(filter(None, moves), 0)


def finalists(fastest: Sequence[Point], us: float) -> list[Point]:
    """Take several tiles, because configs with one tile tend to lose at the same end of a reach."""
    count = 2 * FINALISTS if us < QUICK_US else FINALISTS
    by_tile: dict[object, Point] = {}
    for point in fastest:
        by_tile.setdefault((point.get("BLOCK_SIZE_M"), point.get("BLOCK_SIZE_N")), point)
    return [*fastest[:count], *[*by_tile.values()][:count]]


@dataclass(frozen=True)
class BatchTimes:
    """Configs that were compared at one batch size. Each is an arm named by its `text`."""

    tokens: int
    today: Point
    held: Point
    """What would run if nothing were replaced: the output file's entry, or else today's."""
    comparisons: dict[Cache, Comparison]

    def ran(self, point: Point) -> bool:
        return self.comparisons["cold"].arm(point.text) is not None

    def loses(self, point: Point, *rivals: Point) -> bool:
        """Whether a config failed, or is slower with either cache than an incumbent or a rival."""
        verdicts = (self._verdicts(point, other) for other in {self.today, self.held, *rivals})
        return not self.ran(point) or any("slower" in by_cache for by_cache in verdicts)

    def beats(self, point: Point, rival: Point) -> bool:
        """Whether a config is faster with either cache. One that ran beats one that failed."""
        return "faster" in self._verdicts(point, rival) if self.ran(rival) else self.ran(point)

    def trials(self, point: Point) -> list[EntryTiming]:
        return [
            EntryTiming(self.tokens, cache, arm.us, comparison.gain(point.text, "today"))
            for cache, comparison in self.comparisons.items()
            if (arm := comparison.arm(point.text))
        ]

    def log_time(self, point: Point) -> float:
        arms = (comparison.arm(point.text) for comparison in self.comparisons.values())
        return sum(math.log(arm.us) for arm in arms if arm)

    def _verdicts(self, point: Point, rival: Point) -> set[Verdict]:
        gains = (
            comparison.gain(point.text, rival.text) for comparison in self.comparisons.values()
        )
        return {gain.verdict for gain in gains if gain}


class BatchBench(ExitStack):
    """Compares configs at any batch size, keeping each size's inputs until it is closed."""

    def __init__(self, kernel: ServerKernel, held: SizeTable, us: float) -> None:
        super().__init__()
        self._kernel, self._held = kernel, held
        self._benches: dict[int, KernelBench] = {}
        cold_calls, warm_calls = kernel.variations, max(1, min(WARM_CALLS, int(WARM_US / us)))
        cold = kernel.backend.new_graph_timer(cold_calls)
        warm = kernel.backend.new_graph_timer(warm_calls, is_warm=True)
        self._timers: dict[Cache, tuple[Timer, float]] = {
            "cold": (cold, cold_calls * us),
            "warm": (warm, 2 * warm_calls * us),
        }
        """Each timer, with the microseconds that one of its samples costs."""

    def incumbents(self, tokens: int) -> tuple[Point, Point]:
        """Return today's config and the held one."""
        kernel, today = self._kernel, self._kernel.entry_today(tokens)
        held = kernel.server.rule.entry_for(tokens, self._held) if self._held else today
        return kernel.point_of(today), kernel.point_of(held)

    def time(self, tokens: int, points: Iterable[Point]) -> BatchTimes:
        """Compare some configs and the incumbents. Those that fail are left out."""
        if tokens not in self._benches:
            # The search has launched all but the incumbents' neighbours, so none is isolated.
            self._benches[tokens] = self.enter_context(checked_arms(self._kernel.bound(tokens)))
        bench, (today, held) = self._benches[tokens], self.incumbents(tokens)
        named = {point.text: point for point in (today, held, *points)}
        bench.check([*named.values()])
        named["today"] = today  # A stored gain holds its baseline's name.
        arms = {name: arm for name, point in named.items() if (arm := bench.arm(point))}
        comparisons = {}
        for cache, (timer, sample_us) in self._timers.items():
            affordable = int(COMPARISON_US / (sample_us * max(1, len({*arms.values()}))))
            samples = min(timer.confirm_samples, max(FEWEST_CONFIRMATIONS, affordable))
            comparisons[cache] = compare(arms, timer, samples)
        return BatchTimes(tokens, today, held, comparisons)


def _best(
    bench: BatchBench, sizes: Sequence[int], candidates: Sequence[Point]
) -> tuple[Point, Point]:
    """Return the fastest config at the key, and the fastest of those that lose at no size.

    The key is the first size, and counts as much as both ends together.
    """
    costs, leaders = dict.fromkeys(candidates, 0.0), []
    for tokens in sizes:
        times, weight = bench.time(tokens, costs), 2 if tokens == sizes[0] else 1
        survivors = (point for point in costs if not times.loses(point))
        costs = {point: costs[point] + weight * times.log_time(point) for point in survivors}
        leaders.append(min(costs, key=costs.__getitem__, default=bench.incumbents(sizes[0])[1]))
    return leaders[0], leaders[-1]


def _judged(point: Point, reach: Reach, fresh: Sequence[BatchTimes]) -> Selected:
    """A config becomes the winner for a reach if it wins at some size and loses at none."""
    wins = any(times.beats(point, times.held) for times in fresh)
    winner = point if wins and not any(times.loses(point) for times in fresh) else None
    trials = [trial for times in fresh for trial in times.trials(winner or times.held)]
    return Selected(fresh[0].tokens, reach, winner, trials)


def _divide(
    bench: BatchBench, point: Point, whole: Selected, fresh: Sequence[BatchTimes]
) -> list[Selected]:
    """Give the key to a config that is better there than `whole`'s, but slower at an end.

    Toward that end it reaches halfway if it still holds there. The rest is left to the winner for
    the whole reach. A config that fails at any size gets no entry.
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
        if whole.winner:
            rest.append(_judged(whole.winner, beyond, [at_end] if holds else [at_end, between]))
    selected = _judged(point, reach, served)
    return [selected, *(other for other in rest if other.winner)] if selected.winner else []
