"""Which of a search's fastest configs become entries, and for which batch sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.servers.batch_bench import BatchBench, Timings
from autotune.servers.kernel import ServerKernel
from autotune.servers.results import Trial
from autotune.servers.tables import Reach, Table
from autotune.space.values import Point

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
