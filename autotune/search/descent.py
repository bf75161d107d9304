"""Warm-start coordinate descent, in which only a confirmed win replaces the incumbent."""

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, field

from autotune.errors import InputError, TuningError
from autotune.search.bench import ROUND_SIZE, Bench, Outcome
from autotune.search.verdict import Gain, judge
from autotune.space.keys import is_number
from autotune.space.values import Data, Point

if TYPE_CHECKING:
    from autotune.search.model import Ranker

DEFAULT_CONFIGS = 100
FINALISTS = 3
FEWEST_CONFIGS, MOST_CONFIGS = 16, 48
"""For a search that may stop early."""
LEAST_EXPECTED_GAIN = 0.01
"""Between those limits, it stops after a round from which the model expected less than this."""


class Searchable(Protocol):
    """What the descent needs of a space. `Domain` says what each part means."""

    @property
    def start(self) -> Point: ...
    @property
    def rounds(self) -> Mapping[str, tuple[str, ...]]: ...
    def around(self, centre: Point, axes: Sequence[str] | None = None) -> Iterable[Point]: ...
    def rejection(self, point: Point) -> str | None: ...
    def broken_preferences(self, point: Point) -> int: ...


@dataclass(frozen=True)
class Budget:
    """A search ends after this many configs or seconds, whichever comes first."""

    configs: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.configs is not None and (type(self.configs) is not int or self.configs < 1):
            raise InputError(f"a budget of configs must be 1 or more, not {self.configs!r}")
        if self.seconds is not None and not (is_number(self.seconds) and self.seconds > 0):
            raise InputError(f"a budget of seconds must be above 0, not {self.seconds!r}")


class Round(Struct, frozen=True):
    """One step of a search, with the incumbent that it left."""

    name: str = field(name="round")
    tried: int
    best: Data | None
    us: float | None
    adopted: bool


@dataclass(frozen=True)
class Descent:
    best: Point
    start: Point
    """What the winner had to beat: the baseline, if there is one that runs."""
    gain: Gain | None
    """The winner against the start, or None if the start cannot run."""
    rounds: list[Round]
    outcomes: dict[Point, Outcome]
    """The winner's and the start's were taken after the search, so they did not choose it."""


def descend(
    domain: Searchable,
    bench: Bench,
    budget: Budget,
    *,
    start: Point | None = None,
    baseline: Point | None = None,
    warm: Iterable[Point] = (),
    ranker: "Ranker | None" = None,
    once: bool = False,
    may_stop_early: bool = False,
    proposed: Collection[Point] = (),
    is_old: Callable[[Point], bool] = lambda point: False,
    on_sweep: Callable[[Mapping[Point, Outcome]], None] = lambda outcomes: None,
    on_round: Callable[[Round], None] = lambda step: None,
) -> Descent:
    """Search `domain` from `start`, trying the `warm` points first and no point that `is_old`.

    Each of the domain's rounds runs, unless the `ranker` has learned from enough other problems
    to do without them. Then, unless that is to happen only `once`, come rounds in which all axes
    may move. Candidates come in the ranker's order, and then nearest first.

    If it `may_stop_early`, it does so once the ranker hopes for little, or if nothing has beaten
    one of the `proposed` points.

    The winner must beat `baseline`, which need not be in the domain, or else the start.
    """
    start = domain.start if start is None else start
    deadline = time.monotonic() + (budget.seconds or math.inf)
    search = _Search(
        bench, start, budget.configs or sys.maxsize, deadline, ranker, on_sweep, on_round
    )

    @cache
    def broken_preferences(point: Point) -> int | None:
        """None for a point that is not to be tried."""
        is_open = domain.rejection(point) is None and not is_old(point)
        return domain.broken_preferences(point) if is_open else None

    def admits(point: Point, preferred_only: bool = True) -> bool:
        most = broken_by(search.centre) if preferred_only else math.inf
        broken = broken_preferences(point)
        return broken is not None and broken <= most and search.is_untried(point)

    def candidates(axes: Sequence[str] | None, preferred_only: bool = True) -> Iterator[Point]:
        is_open = partial(admits, preferred_only=preferred_only)
        if ranker is not None:
            yield from ranker.rank(search.centre, axes, is_open)
        yield from filter(is_open, domain.around(search.centre, axes))

    def next_round() -> bool:
        # The model smooths over a lone fast config, so the last round looks next to the incumbent.
        is_last = ranker is not None and not is_experienced and search.room <= ROUND_SIZE
        neighbours = ranker.neighbours(search.centre, admits) if ranker and is_last else ()
        return (
            search.run_round("neighbours", neighbours)
            or search.run_round("all", candidates(None))
            or search.run_round("all", candidates(None, preferred_only=False))
        )

    def is_done() -> bool:
        if not may_stop_early:
            return False
        if not (ranker and is_experienced):
            return search.centre in proposed and len(search.outcomes) >= MOST_CONFIGS
        hopes_little = ranker.expected_gain < LEAST_EXPECTED_GAIN
        return len(search.outcomes) >= (FEWEST_CONFIGS if hopes_little else MOST_CONFIGS)

    broken_by = cache(domain.broken_preferences)
    is_experienced = ranker is not None and ranker.is_experienced
    warm = list(warm)
    while search.run_round("warm start", filter(search.is_untried, warm)):
        pass
    rounds = {} if is_experienced else domain.rounds
    for position, (name, axes) in enumerate(rounds.items()):
        search.run_round(name, candidates(axes), rounds_left=len(rounds) - position)
    if not once:
        while not is_done() and next_round():
            pass
        search.rematch()
    return search.conclude(baseline)


@dataclass
class _Search:
    bench: Bench
    start: Point
    configs: int
    deadline: float
    ranker: "Ranker | None"
    on_sweep: Callable[[Mapping[Point, Outcome]], None]
    on_round: Callable[[Round], None]

    def __post_init__(self) -> None:
        self.centre = self.start
        """The incumbent. It is a point that failed only while nothing is known to run."""
        self.outcomes: dict[Point, Outcome] = {}
        self.rounds: list[Round] = []

    @property
    def room(self) -> int:
        """How many more candidates the budget allows."""
        if self.outcomes and time.monotonic() >= self.deadline:
            return 0
        return self.configs - len(self.outcomes.keys() | {self.start})

    def is_untried(self, point: Point) -> bool:
        return point not in self.outcomes and point != self.centre

    def run_round(self, name: str, candidates: Iterable[Point], rounds_left: int = 1) -> bool:
        """Run one round on a batch of the candidates, and say whether there were any."""
        if (share := -(-self.room // rounds_left)) <= 0:
            return False
        incumbent = self.centre
        if not (batch := self.bench.take(incumbent, _distinct(candidates), share, self.deadline)):
            return False
        swept = self.bench.sweep([incumbent, *batch], self.deadline)
        self._note(swept)
        self.on_sweep(self.outcomes)
        # Without an incumbent, the best of all that has run takes its place.
        self._challenge(name, len(swept) - 1, swept if swept[incumbent].ok else self.outcomes)
        return True

    def rematch(self) -> None:
        """Confirm the fastest of all again: one noisy confirmation may have rejected them."""
        if _ranked(self.outcomes)[:1] not in ([], [self.centre]):
            self._challenge("rematch", 0, self.outcomes)

    def _challenge(self, name: str, tried: int, outcomes: Mapping[Point, Outcome]) -> None:
        incumbent = self.centre
        faster = itertools.takewhile(lambda point: point != incumbent, _ranked(outcomes))
        if finalists := list(faster)[:FINALISTS]:
            confirmed = self._confirm([incumbent, *finalists])
            for point in _ranked(confirmed):
                if not confirmed[incumbent].ok or _beats(confirmed[point], confirmed[incumbent]):
                    self.centre = point
                    break
        held = self.outcomes[self.centre]
        best, best_time = (self.centre.data, held.time) if held.ok else (None, None)
        self.rounds.append(Round(name, tried, best, best_time, self.centre != incumbent))
        self.on_round(self.rounds[-1])

    def _confirm(self, points: list[Point]) -> dict[Point, Outcome]:
        confirmed = self.bench.confirm(list(dict.fromkeys(points)))
        self._note(confirmed)
        return confirmed

    def _note(self, outcomes: dict[Point, Outcome]) -> None:
        self.outcomes |= outcomes
        if self.ranker is not None:
            self.ranker.learn(outcomes)

    def conclude(self, baseline: Point | None) -> Descent:
        """Time the winner beside what it has to beat once more, and keep it if the win holds."""
        floor = self._floor(baseline)
        final = self._confirm([floor, self.centre])
        while not (final[self.centre].ok or final[floor].ok):
            if not (ranked := _ranked(self.outcomes)):
                raise TuningError(_nothing_ran(self.outcomes))
            self.centre = ranked[0]
            final = self._confirm([floor, self.centre])
        best, gain = self.centre, None
        if final[floor].ok:
            if not _beats(final[best], final[floor]):
                best = floor
            gain = judge(final[best].samples, final[floor].samples)
        self.rounds.append(Round("final", 0, best.data, final[best].time, best != self.centre))
        return Descent(best, floor, gain, self.rounds, self.outcomes)

    def _floor(self, baseline: Point | None) -> Point:
        """The baseline or the point that it duplicates, unless it fails. Otherwise the start."""
        if baseline is None:
            return self.start
        outcome = self._confirm([baseline])[baseline]
        return baseline if outcome.ok else outcome.same_as or self.start


def _beats(outcome: Outcome, baseline: Outcome) -> bool:
    return outcome.ok and judge(outcome.samples, baseline.samples).verdict == "faster"


def _distinct(points: Iterable[Point]) -> Iterator[Point]:
    seen = set()
    for point in points:
        if point not in seen:
            seen.add(point)
            yield point


def _ranked(outcomes: Mapping[Point, Outcome]) -> list[Point]:
    return sorted((p for p in outcomes if outcomes[p].ok), key=lambda p: outcomes[p].time)


def _nothing_ran(outcomes: Mapping[Point, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    examples = {outcome.status: outcome.reason for outcome in reversed(list(outcomes.values()))}
    causes = [f"{count} {status} ({examples[status]})" for status, count in counts.most_common()]
    return f"none of the {len(outcomes)} configs tried can be used: {'; '.join(causes)}"
