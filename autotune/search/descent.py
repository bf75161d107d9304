"""Warm-start coordinate descent, in which only a confirmed win replaces the incumbent."""

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, field

from autotune.errors import InputError, TuningError
from autotune.search.bench import Bench, Outcome
from autotune.search.verdict import Gain, judge
from autotune.space.keys import is_number
from autotune.space.values import Data, Point

if TYPE_CHECKING:
    from autotune.search.ranking import Ranker

DEFAULT_CONFIGS = 100
FINALISTS = 3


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
    warm: Iterable[Point] = (),
    ranker: "Ranker | None" = None,
    once: bool = False,
    is_old: Callable[[Point], bool] = lambda point: False,
    on_sweep: Callable[[Mapping[Point, Outcome]], None] = lambda outcomes: None,
    on_round: Callable[[Round], None] = lambda step: None,
) -> Descent:
    """Search `domain` from `start`, trying the `warm` points first and no point that `is_old`.

    Each of the domain's rounds runs, and then, unless that is to happen only `once`, rounds in
    which all axes may move. Candidates come in the `ranker`'s order, and then nearest first.
    """
    start = domain.start if start is None else start
    deadline = time.monotonic() + (budget.seconds or math.inf)
    search = _Search(
        bench, start, budget.configs or sys.maxsize, deadline, ranker, on_sweep, on_round
    )

    def candidates(axes: Sequence[str] | None, preferred_only: bool = True) -> Iterator[Point]:
        most = domain.broken_preferences(search.centre) if preferred_only else math.inf

        def admits(point: Point) -> bool:
            is_new = search.is_untried(point) and not is_old(point)
            return (
                is_new
                and domain.rejection(point) is None
                and domain.broken_preferences(point) <= most
            )

        if ranker is not None:
            yield from ranker.rank(search.centre, axes, admits)
        yield from filter(admits, domain.around(search.centre, axes))

    search.run_round("warm start", filter(search.is_untried, warm))
    for position, (name, axes) in enumerate(domain.rounds.items()):
        search.run_round(name, candidates(axes), rounds_left=len(domain.rounds) - position)
    if not once:
        while search.run_round("all", candidates(None)) or search.run_round(
            "all", candidates(None, preferred_only=False)
        ):
            pass
        search.rematch()
    return search.conclude()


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
            baseline = confirmed[incumbent]
            for point in _ranked(confirmed):
                if not baseline.ok or _beats(confirmed[point], baseline):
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

    def conclude(self) -> Descent:
        """Time the winner beside the start once more, and keep the start unless the win holds."""
        final = self._confirm([self.start, self.centre])
        while not (final[self.centre].ok or final[self.start].ok):
            if not (ranked := _ranked(self.outcomes)):
                raise TuningError(_nothing_ran(self.outcomes))
            self.centre = ranked[0]
            final = self._confirm([self.start, self.centre])
        best, baseline, gain = self.centre, final[self.start], None
        if baseline.ok:
            if not _beats(final[best], baseline):
                best = self.start
            gain = judge(final[best].samples, baseline.samples)
        self.rounds.append(Round("final", 0, best.data, final[best].time, best != self.centre))
        return Descent(best, self.start, gain, self.rounds, self.outcomes)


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
