"""Warm-start coordinate descent, in which only a confirmed win replaces the incumbent.

The incumbent is the best config so far. Each round varies a few axes around it, and takes a few
samples of each candidate (a sweep). The candidates that look faster are timed again with many
samples (a confirmation), and one is adopted only if its lead exceeds the noise.

The ranker chooses which axes move, unless the space has rounds of its own. Those come first. They
suit axes that constraints tie together, but use up a small budget before the ranker has its say.
"""

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from autotune.errors import InputError, TuningError
from autotune.search.bench import Bench, Outcome
from autotune.search.verdict import Gain, Microseconds, judge
from autotune.space.values import Data, Point, cdiv, is_number

if TYPE_CHECKING:
    from autotune.search.ranking import Ranker

DEFAULT_CONFIGS = 100
FINALISTS = 3
FEWEST_CONFIGS, MOST_CONFIGS = 16, 48
"""A search that may stop early tries a number of configs between these."""
LEAST_EXPECTED_GAIN = 0.01
"""Such a search stops after a round from which the ranker expected a smaller gain than this."""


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


class Round(Struct, frozen=True, rename={"name": "round"}):
    """One step of a search, with the incumbent that it left."""

    name: str
    tried: int
    best: Data | None
    us: Microseconds | None
    adopted: bool


@dataclass(frozen=True)
class Descent:
    best: Point
    start: Point
    """What the winner had to beat: the baseline if that runs, and otherwise the starting point."""
    gain: Gain | None
    """The winner against the start, or None if the start cannot run."""
    rounds: list[Round]
    outcomes: dict[Point, Outcome]
    """The winner and the start were timed again at the end, so those samples chose nothing."""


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
    """Search `domain` for a point that is faster than `baseline`, or else than `start`.

    Args:
        baseline: What the user runs today. It need not be in the domain.
        warm: Points to try first, such as the winners of similar shapes.
        ranker: Orders the candidates. Without one, those nearest to the incumbent come first.
        once: Run each of the domain's rounds once, and no rounds in which all axes move.
        may_stop_early: Leave budget unspent once little more is to be expected, and skip the
            points that the ranker holds to be hopeless.
        proposed: The points that the space's author expects to win.
        is_old: Whether an earlier search has ruled a point out, so that it is not tried again.
    """
    start = domain.start if start is None else start
    search = _DescentState(
        domain, bench, budget, start, ranker, may_stop_early, is_old, on_sweep, on_round
    )
    warm = list(warm)
    while search.run_round("warm start", filter(search.is_untried, warm)):
        pass
    # A ranker that has learned from enough other problems does better than rounds by axis.
    rounds = {} if search.is_experienced else domain.rounds
    for position, (name, axes) in enumerate(rounds.items()):
        search.run_round(name, search.candidates(axes), rounds_left=len(rounds) - position)
    if not once:
        while not (may_stop_early and search.expects_little(proposed)) and search.run_free_round():
            pass
        search.rematch()
    return search.conclude(baseline)


@dataclass
class _DescentState:
    domain: Searchable
    bench: Bench
    budget: Budget
    start: Point
    ranker: "Ranker | None"
    may_stop_early: bool
    is_old: Callable[[Point], bool]
    on_sweep: Callable[[Mapping[Point, Outcome]], None]
    on_round: Callable[[Round], None]

    def __post_init__(self) -> None:
        self.incumbent = self.start
        """The best point so far. It is one that failed only while no point is known to run."""
        self.outcomes: dict[Point, Outcome] = {}
        self.rounds: list[Round] = []
        self.deadline = time.monotonic() + (self.budget.seconds or math.inf)
        self.is_experienced = self.ranker is not None and self.ranker.is_experienced
        self._rejection = cache(self.domain.rejection)
        self._broken_preferences = cache(self.domain.broken_preferences)
        self.is_old = cache(self.is_old)

    @property
    def room(self) -> int:
        """How many more candidates the budget allows."""
        if self.outcomes and time.monotonic() >= self.deadline:
            return 0
        return (self.budget.configs or sys.maxsize) - len(self.outcomes.keys() | {self.start})

    def is_untried(self, point: Point) -> bool:
        return point not in self.outcomes and point != self.incumbent

    def _is_open(self, point: Point) -> bool:
        return self._rejection(point) is None and not self.is_old(point) and self.is_untried(point)

    def _is_preferred(self, point: Point) -> bool:
        """Whether a point may be tried, and breaks no more rules of thumb than the incumbent."""
        broken = self._broken_preferences
        return self._is_open(point) and broken(point) <= broken(self.incumbent)

    def candidates(self, axes: Sequence[str] | None, any_point: bool = False) -> Iterator[Point]:
        """Yield the points that move the incumbent along `axes`, or along any if that is None."""
        admits = self._is_open if any_point else self._is_preferred
        skipped: Collection[Point] = ()
        if self.ranker is not None:
            yield from self.ranker.rank(self.incumbent, axes, admits, self.may_stop_early)
            skipped = self.ranker.skipped
        near = self.domain.around(self.incumbent, axes)
        yield from (point for point in near if point not in skipped and admits(point))

    def expects_little(self, proposed: Collection[Point]) -> bool:
        if not (self.ranker and self.is_experienced):
            return self.incumbent in proposed and len(self.outcomes) >= MOST_CONFIGS
        is_flat = self.ranker.expected_gain < LEAST_EXPECTED_GAIN
        return len(self.outcomes) >= (FEWEST_CONFIGS if is_flat else MOST_CONFIGS)

    def run_free_round(self) -> bool:
        """Run a round in which any axis may move. Return whether there were any candidates."""
        preferred, others = self.candidates(None), self.candidates(None, any_point=True)
        return self.run_round("all", preferred) or self.run_round("all", others)

    def run_round(self, name: str, candidates: Iterable[Point], rounds_left: int = 1) -> bool:
        """Time a batch of the candidates beside the incumbent. Return whether there were any."""
        if (share := cdiv(self.room, rounds_left)) <= 0:
            return False
        batch = self.bench.take(self.incumbent, _distinct(candidates), share, self.deadline)
        if not batch:
            return False
        swept = self.bench.sweep([self.incumbent, *batch], self.deadline)
        self._note(swept)
        self.on_sweep(self.outcomes)
        # If the incumbent fails, the best of all that has run takes its place.
        self._challenge(name, len(swept) - 1, swept if swept[self.incumbent].ok else self.outcomes)
        return True

    def rematch(self) -> None:
        """Give the fastest points another confirmation, since a noisy one may have failed them."""
        if _ranked(self.outcomes)[:1] not in ([], [self.incumbent]):
            self._challenge("rematch", 0, self.outcomes)

    def _challenge(self, name: str, tried: int, outcomes: Mapping[Point, Outcome]) -> None:
        """Adopt the fastest of the points that also beat the incumbent on fresh samples."""
        holder = self.incumbent
        faster = itertools.takewhile(lambda point: point != holder, _ranked(outcomes))
        if finalists := list(faster)[:FINALISTS]:
            confirmed = self._confirm([holder, *finalists])
            for point in _ranked(confirmed):
                if not confirmed[holder].ok or _beats(confirmed[point], confirmed[holder]):
                    self.incumbent = point
                    break
        outcome = self.outcomes[self.incumbent]
        best, best_time = (self.incumbent.data, outcome.time) if outcome.ok else (None, None)
        self.rounds.append(Round(name, tried, best, best_time, self.incumbent != holder))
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
        final = self._confirm([floor, self.incumbent])
        while not (final[self.incumbent].ok or final[floor].ok):
            if not (ranked := _ranked(self.outcomes)):
                raise TuningError(_why_nothing_ran(self.outcomes))
            self.incumbent = ranked[0]
            final = self._confirm([floor, self.incumbent])
        best, gain = self.incumbent, None
        if final[floor].ok:
            if not _beats(final[best], final[floor]):
                best = floor
            gain = judge(final[best].samples, final[floor].samples)
        self.rounds.append(Round("final", 0, best.data, final[best].time, best != self.incumbent))
        return Descent(best, floor, gain, self.rounds, self.outcomes)

    def _floor(self, baseline: Point | None) -> Point:
        """Return the point to beat: the baseline or its duplicate if that runs, else the start."""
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
    ran = (point for point, outcome in outcomes.items() if outcome.ok)
    return sorted(ran, key=lambda point: outcomes[point].time)


def _why_nothing_ran(outcomes: Mapping[Point, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    examples = {outcome.status: outcome.reason for outcome in reversed(list(outcomes.values()))}
    causes = [f"{count} {status} ({examples[status]})" for status, count in counts.most_common()]
    return f"none of the {len(outcomes)} configs tried can be used: {'; '.join(causes)}"
