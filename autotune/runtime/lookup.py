"""Finding a call's config in the store. Nothing here launches or times a kernel.

`Finder.find` returns the stored winner for a call, or a `Miss` that names the problem to search. It
follows two kinds of link from the call's own problem. If none of a record's configs can serve the
call, it goes on to a *variant* of the problem. If a bucket's winner looks slow at this call's size,
it goes on to the bucket's next *part*. `fallback` picks a config where a miss cannot be searched.

Launches come here through `resolve`, whose subclass of `Finder` adds checks and searches.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from autotune.errors import TuningError
from autotune.fingerprint import digest
from autotune.search.bench import Experience
from autotune.search.descent import Round
from autotune.search.ranking import Ranker
from autotune.space.values import Data, Point, canonical, distance, show
from autotune.store.misses import LookupKind
from autotune.store.records import Problem, Record, RecordSummary, SearchResult, now
from autotune.store.store import Store, winners_of
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, problem_of
from autotune.tuning.rehearsal import ProgramCounter
from autotune.tuning.search import (
    experience_of,
    lapsed,
    rescaled,
    stored_experience,
    unspent_budget,
)

PROCESS_BEGAN = now()

MOST_VARIANTS = 64
MOST_COMPILED = 8
"""How many stored configs are compiled for a call, in search of one that fits the GPU."""

MOST_PARTS = 4
"""How many of a bucket's sizes may be tuned."""
TOLERATED_LOSS = 1.05
"""How much slower than another timed config a winner may be, at another size of its bucket."""
TOLERATED_WASTE = 1.2
"""How far a winner's time may outgrow the size. The search may not have timed what would win."""
TRUSTED_DOUBLINGS = 2
"""Between sizes that are further apart, grids alone do not say what wins."""

_build_of = attrgetter("code", "device", "arch", "triton")
_setting_of = attrgetter("regime", "check", "device", "arch", "cu_count", "triton")


@dataclass(frozen=True)
class Policy:
    """What may be done to find a call's config."""

    mode: Literal["tune", "frozen", "predict"] = "tune"
    """A frozen call times nothing. A prediction does not compile or launch anything either."""
    retune: bool = False
    recompile: bool = False
    """Tune again, and bypass Triton's cache of binaries."""
    on_round: Callable[[Round], None] | None = None
    """Shows a search's progress, in place of the line that a terminal gets by default."""
    stale_until: str | None = None
    """A retune keeps the results from after this date. By default it is when the process began."""

    @property
    def may_tune(self) -> bool:
        return self.mode == "tune"


@dataclass(frozen=True)
class Choice:
    """The config that serves a call, and where it came from."""

    point: Point
    problem: Problem
    lookup: LookupKind
    record: Record
    result: SearchResult | None = None
    """None for a fallback."""
    flaws: dict[str, str] = field(default_factory=dict)
    """By tensor, what about the data kept the latest check from being conclusive."""
    is_provisional: bool = False
    """Whether a search or a check is due, and had to wait because a graph is being captured."""

    @property
    def was_tuned(self) -> bool:
        """Whether this very call ran the search. "raced" is what `verify --json` calls that."""
        return self.lookup == "raced"


@dataclass(frozen=True)
class Miss:
    """The store has no winner for this problem."""

    problem: Problem
    flaws: dict[str, str] = field(default_factory=dict)
    """Set if there is a winner, but it was tuned on worse data than this call's."""


@dataclass
class ProcessCache:
    """What a process has learnt from earlier calls."""

    records: dict[str, Record] = field(default_factory=dict)
    """By problem id. These serve even if the store cannot be written."""
    predictions: dict[tuple[str, str], tuple[int, Experience]] = field(default_factory=dict)
    """By problem id and space: the number of records that the ranker saw, and its ranking."""
    evidence: dict[Hashable, Any] = field(default_factory=dict)
    """The outcomes of earlier checks. It belongs to `checks`."""


@dataclass
class Finder:
    """One call's walk through the store. It can be repeated after each search."""

    bound: BoundCall
    store: Store
    policy: Policy
    cached: ProcessCache
    settled: dict[str, LookupKind] = field(default_factory=dict)
    """By id, the problems that were searched during this call, here ("raced") or elsewhere."""

    def find(self) -> Choice | Miss:
        """Return the first of the bucket's parts whose winner is good at this call's size."""
        bound = self.bound
        found = self.find_variant(problem_of(bound))
        variant = found.problem.variant
        doubted: list[tuple[Choice, list[Data]]] = []
        while isinstance(found, Choice) and (substitutes := _configs_if_doubted(bound, found)):
            doubted.append((found, substitutes))
            if len(doubted) == MOST_PARTS:
                return self._nearest_part(doubted)
            found = self.find_variant(problem_of(bound, variant).bucket_part(len(doubted) + 1))
        if doubted and isinstance(found, Miss) and not self.policy.may_tune:
            return self._nearest_part(doubted)
        return found

    def _nearest_part(self, doubted: list[tuple[Choice, list[Data]]]) -> Choice:
        """Return the likeliest config of the part that was tuned nearest to this call's size."""

        def doublings(choice: Choice) -> float:
            assert choice.result is not None
            here = experience_of(choice.problem, self.bound.sizes)
            return distance(here.sizes, experience_of(choice.problem, choice.result.sizes).sizes)

        choice, substitutes = min(doubted, key=lambda part: doublings(part[0]))
        return replace(choice, point=self._first_usable(substitutes) or choice.point)

    def find_variant(self, problem: Problem) -> Choice | Miss:
        """Return the winner of a problem, or of the first of its variants that can serve."""
        for _ in range(MOST_VARIANTS):
            found = self.find_winner(problem)
            if not isinstance(found, Problem):
                return found
            if found.variant == problem.variant:
                break
            problem = found
        raise TuningError(
            f"no stored config of {problem.kernel} can serve {show(problem.key)}; "
            "tune it again with AUTOTUNE_RETUNE=1"
        )

    def find_winner(self, problem: Problem) -> Choice | Miss | Problem:
        """Return what one problem's record says: a config, a miss, or a variant to try next."""
        record, may_search = self.cached.records.get(problem.id), self.may_search(problem)
        if record is None or self._result_in(record, may_search) is None:
            if may_search and self.policy.retune:
                record = self.store.load(problem)
            else:
                record = record_for(self.bound, problem, self.store)
        self.cached.records[problem.id] = record
        if (result := self._result_in(record, may_search)) is None:
            return Miss(problem)
        found = self.usable_choice(record, result, winner_of(self.bound, record, result))
        lookup = self.settled.get(problem.id, "hit")
        return replace(found, lookup=lookup) if isinstance(found, Choice) else found

    def may_search(self, problem: Problem) -> bool:
        return self.policy.may_tune and problem.id not in self.settled

    def _result_in(self, record: Record, may_search: bool) -> SearchResult | None:
        """Return the record's result for this call's space, unless a search is due.

        A search is also due for a new baseline, a larger budget, a retune, or an earlier process's
        failure that the machine may have caused. A call that cannot search ignores those.
        """
        bound, policy = self.bound, self.policy
        space = bound.domain.outline()
        result = record.result_for(space, bound.baseline_data)
        if not may_search:
            return result or record.result_for(space)
        # What another rank has just tuned again is fresh, so that the ranks agree.
        stale_until = policy.stale_until or PROCESS_BEGAN
        if result is None or (policy.retune and result.date <= stale_until):
            return None
        deserves_retry = result.date < PROCESS_BEGAN and any(
            measurement.may_be_chance and bound.find(measurement.config)
            for measurement in record.measurements
        )
        return None if deserves_retry or unspent_budget(bound, record) else result

    def usable_choice(
        self, record: Record, result: SearchResult, point: Point | None
    ) -> Choice | Problem:
        """Return `point` if this call can run it, or else a runner-up, or else a variant."""
        bound, builder = self.bound, Builder(self.bound)
        build = None if point is None else builder.trace(point)
        if build is None or build.failure or build.specialisation != result.specialisation:
            preferred = [] if point is None else [point.data]
            point = self._first_usable([*preferred, *record.runners_up()], record.rejected())
        if point is None:
            specialisation = builder.trace(bound.domain.start).specialisation
            return problem_of(bound, variant=digest([bound.sizes, specialisation]))
        # A kernel that the search never launched, or that has been edited since, was never checked.
        kernels = builder.trace(point).fingerprints
        if result.kernels is not None and not kernels.issubset(result.kernels):
            return problem_of(bound, variant=digest([record.problem.variant, sorted(kernels)]))
        return Choice(point, record.problem, "hit", record, result, result.flaws or {})

    def _first_usable(self, configs: Iterable[Data], skipped: Collection[str] = ()) -> Point | None:
        """Return the first config that the call allows and, unless it only predicts, that fits."""
        points = (
            point
            for point in map(self.bound.find, configs)
            if point is not None and point.text not in skipped
        )
        if self.policy.mode == "predict":
            return next(points, None)
        return _first_that_fits(self.bound, points)

    def fallback(self, problem: Problem) -> Choice | None:
        """Return the likeliest config for a miss, or None if all of them are known to fail."""
        bound, domain, record = self.bound, self.bound.domain, self.store.load(problem)
        if bound.options.trusts_baseline and bound.baseline:
            return Choice(bound.baseline, problem, "untuned", record)
        nearest = self.store.nearest(problem)
        same_code = [summary for summary in nearest if summary.problem.code == problem.code]
        own = problem.id, problem_of(bound).id
        barred = {
            text for summary in same_code if summary.problem.id in own for text in summary.rejected
        }
        barred -= {canonical(measurement.config) for measurement in lapsed(bound, record)}
        barred.add(canonical(self.store.crashed_config(problem)))
        # A config that fails on another call may well fail on this one, so it is the last resort.
        suspect = barred.union(*(summary.rejected for summary in same_code))

        def sources() -> Iterator[tuple[LookupKind, Iterable[Data]]]:
            yield "nearest", record.runners_up()
            yield "predicted", self._predicted(problem, nearest)
            yield "untuned", filter(None, [bound.baseline_data])
            yield "nearest", winners_of(nearest)
            yield "untuned", (point.data for point in domain.allowed(domain.around(domain.start)))

        for skipped in (suspect, barred):
            for lookup, configs in sources():
                if (point := self._first_usable(configs, skipped)) is not None:
                    return Choice(point, problem, lookup, record)
        if domain.start.text in barred:
            return None
        return Choice(domain.start, problem, "untuned", record)

    def _predicted(self, problem: Problem, nearest: Sequence[RecordSummary]) -> list[Data]:
        """Rank the configs that passed for other calls of this code, on this GPU and Triton.

        The Gaussian process runs once for each key. A bucket's other sizes rescale its ranking.
        """
        bound, here = self.bound, experience_of(problem, self.bound.sizes)
        key = problem.id, canonical(bound.domain.outline())
        records_seen, ranking = self.cached.predictions.get(key, (0, here))
        if records_seen != len(nearest):
            build = _build_of(problem)
            alike = [summary for summary in nearest if _build_of(summary.problem) == build]
            others = stored_experience(alike, problem)
            # What fits the GPU for one dtype may not for another.
            others = [other for other in others if other.labels == here.labels] or others
            ranking = Ranker(bound.domain, here, others, ProgramCounter(bound)).predict()
            self.cached.predictions[key] = len(nearest), ranking
        if ranking.sizes == here.sizes:
            return [example.config for example in ranking.examples]
        return [example.config for example, _ in rescaled(bound, here, ranking)]


def record_for(bound: BoundCall, problem: Problem, store: Store) -> Record:
    """Return the problem's own record or, if that has no winner, an older one for the same call.

    Older records describe a call in other detail, and so have other ids. One rule finds them all:
    a record matches if everything that it states is true of the call. Its winner is checked before
    it serves, because the record does not say on what it has passed.
    """
    own = store.load(problem)
    if own.results:
        return own
    others = [
        record
        for summary in store.summaries(problem.kernel)
        if (summary.problem.key, summary.problem.variant) == (problem.key, problem.variant)
        and (record := summary.record())
        and record.results
    ]
    if not others:
        return own
    # The caller's text is never stored now, but an older record may state it.
    with_text = replace(bound, call=replace(bound.call, source_strings=None))
    truth = problem_of(with_text, problem.variant)
    matches = [record.problem for record in others if _is_true(record, truth, bound)]
    return store.load(min(matches, key=truth.distance)) if matches else own


def _is_true(record: Record, truth: Problem, bound: BoundCall) -> bool:
    """Whether a record's identity agrees with `truth` on every field that the record has."""
    stated = record.problem
    if record.has_full_identity:
        return stated == truth
    return (
        _setting_of(stated) == _setting_of(truth)
        and stated.operands.items() <= truth.operands.items()
        and stated.constants.items() <= truth.constants.items()
        and stated.code in (truth.code, bound.tunable.shallow_code)
        and truth.timer.startswith(stated.timer)
    )


def winner_of(bound: BoundCall, record: Record, result: SearchResult) -> Point | None:
    """Return the winner if the call allows it.

    A baseline from outside the space serves only the calls that have that baseline.
    """
    is_open = result.config == bound.baseline_data or not record.is_outside(result.config)
    return bound.find(result.config) if is_open else None


def start_that_fits(bound: BoundCall) -> Point:
    """Return the start or a config near it. A list for one GPU may begin too large for another."""
    start = bound.domain.start
    near = (bound.find(point.data) for point in chain([start], bound.domain.around(start)))
    return _first_that_fits(bound, (point for point in near if point is not None)) or start


def _first_that_fits(bound: BoundCall, points: Iterable[Point]) -> Point | None:
    builder = Builder(bound)
    for point in points:
        if builder.build([point])[point].failure is None:
            return point
        if len(builder.builds) >= MOST_COMPILED:
            break
    return None


def _configs_if_doubted(bound: BoundCall, choice: Choice) -> list[Data]:
    """Return an empty list if a bucket's winner looks good at this call's size.

    Otherwise the size deserves a search of its own, and the list has the configs to use until then,
    likeliest first. The winner itself may still be the likeliest. Stored times are scaled to this
    size by each config's grid.
    """
    problem, result, chosen = choice.problem, choice.result, choice.point.data
    may_split = bound.options.buckets and not bound.options.trusts_baseline
    if result is None or choice.flaws or problem.is_interpreted or not may_split:
        return []
    here = experience_of(problem, bound.sizes)
    if here.sizes == experience_of(problem, result.sizes).sizes:
        return []
    counted = [timed for timed in choice.record.measurements if timed.figures.programs]
    there = experience_of(problem, result.sizes, counted)
    scaled = rescaled(bound, here, there)
    if all(slowdown.by_programs == 1 for _, slowdown in scaled):
        return []
    own = next((slowdown for example, slowdown in scaled if example.config == chosen), None)
    # The verdict preferred the winner to any config that looked faster in one sweep.
    tolerated = min(example.us for example, _ in scaled) / TOLERATED_LOSS
    likely_best = min(example.us * slowdown.likely for example, slowdown in scaled)
    if own is None or likely_best < tolerated * own.likely:
        return [example.config for example, _ in scaled]
    if chosen != result.config:  # A runner-up that stands in is never doubted without a rival.
        return []
    best_by_waves = min(example.us * slowdown.by_waves for example, slowdown in scaled)
    growth = math.prod(here.sizes.values()) / math.prod(there.sizes.values())
    is_in_doubt = (
        best_by_waves < tolerated * own.by_waves
        or max(own.by_waves, own.likely) > TOLERATED_WASTE * growth
        or distance(here.sizes, there.sizes) > TRUSTED_DOUBLINGS
    )
    return [chosen] if is_in_doubt else []
