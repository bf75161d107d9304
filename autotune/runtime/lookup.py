"""Finding a call's config among stored results.

The config for a call that has no usable winner, where nothing may be timed.

The model's pick for a call, among the configs that have compiled and passed for other calls.

Whether a winner that was tuned at one size of a bucket is good at another.

Finding the winners that earlier releases stored under another identity.

None of them says what it was checked on, so each is checked before it serves a call.

The config that serves a call, and where it came from.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import triton
from msgspec import structs
from msgspec.structs import replace

from autotune.errors import TuningError, advise
from autotune.fingerprint import digest
from autotune.search.bench import Experience
from autotune.search.model import Ranker
from autotune.space.keys import distance
from autotune.space.values import Data, Point, canonical, show
from autotune.store.misses import Lookup, why_missed
from autotune.store.records import Problem, Record, Result, Summary, now
from autotune.store.store import Store, winners_of
from autotune.tuning.builder import Builder, ProgramCounter
from autotune.tuning.call import BoundCall
from autotune.tuning.problem import problem_with_text_of, released_problem_of, shallow_problem_of
from autotune.tuning.search import (
    experience_of,
    lapsed,
    rescaled,
    stored_experience,
    unspent_budget,
)


@dataclass(frozen=True)
class Choice:
    point: Point
    problem: Problem
    lookup: Lookup
    result: Result | None = None
    """None for a fallback, chosen where tuning is not allowed."""
    flaws: dict[str, str] = field(default_factory=dict)
    """By tensor, what about the data kept its latest check from being conclusive."""
    is_unchecked: bool = False
    """Whether a check is due, and could not be made."""


_RELEASED_CODE = {
    "autotune.kernels.gemm": ("85d3b87426d8842e", "bbcb8a72ba1c36a4"),
    "autotune.kernels.scaled_gemm": ("bbb20eb3d422bfa3", "6c83f4cfbcc6204a"),
}
"""The digests of that release's bundled GEMMs: compiled, and interpreted."""
_RELEASED_REGIMES = {"hopper-decode": "decode", "hopper-prefill": "tma-prefill"}


def record_for(bound: BoundCall, problem: Problem, store: Store, may_tune: bool) -> Record:
    """A problem's own record, or else an earlier release's for the same call."""
    if (own := store.load(problem)).results:
        return own
    with_text = problem_with_text_of(bound, problem)
    if with_text != problem and (record := store.load(with_text)).results:
        return record
    for earlier in (released_problem_of(with_text), shallow_problem_of(bound, with_text)):
        # Only later releases store the kernels.
        if earlier != problem and any(r.kernels is None for r in store.load(earlier).results):
            return store.load(earlier)
    return _of_released_gemm(bound, problem, store, may_tune) or own


def _of_released_gemm(
    bound: BoundCall, problem: Problem, store: Store, may_tune: bool
) -> Record | None:
    """A bundled GEMM's record from release 0.1. Its code has changed, and its configs have not.

    Where the space has grown since, it serves only the calls that cannot search the new one.
    """
    if (codes := _RELEASED_CODE.get(bound.tunable.function.__module__)) is None:
        return None
    regime = _RELEASED_REGIMES.get(problem.regime or "", problem.regime)
    earlier = replace(
        released_problem_of(problem), code=codes[problem.is_interpreted], regime=regime
    )
    record, space = store.load(earlier), bound.domain.outline()
    if record.result_for(space):
        return record
    if may_tune or not record.results or bound.domain.find(record.results[0].config) is None:
        return None
    return replace(record, results=[replace(record.results[0], space=space)])


MOST_PARTS = 4
"""How many of a bucket's sizes may be tuned."""
TOLERATED_LOSS = 1.05
"""To another config that the search timed."""
TOLERATED_WASTE = 1.2
"""To a time that is in proportion to the sizes. The search may not have timed what would win."""
TRUSTED_DOUBLINGS = 2
"""Between sizes that are further apart, grids alone do not say what wins."""


def part_of(problem: Problem, number: int) -> Problem:
    """The first part of a bucket is its problem itself."""
    return structs.replace(problem, variant=f"{problem.variant or 'bucket'}, part {number}")


def substitutes(bound: BoundCall, record: Record, result: Result, point: Point) -> list[Data]:
    """Nothing if `point` is good at this call's size. Otherwise the likeliest configs for it."""
    problem = record.problem
    if problem.is_interpreted or not bound.options.buckets:
        return []
    here = experience_of(problem, bound.sizes)
    if here.sizes == experience_of(problem, result.sizes).sizes:
        return []
    counted = [each for each in record.measurements if each.figures.programs]
    there = experience_of(problem, result.sizes, counted)
    scaled = rescaled(bound, here, there)
    if all(slowdown.by_programs == 1 for _, slowdown in scaled):
        return []
    own = next((slowdown for each, slowdown in scaled if each.config == point.data), None)
    # The verdict preferred the winner to any config that looked faster in one sweep.
    tolerated = min(each.us for each, _ in scaled) / TOLERATED_LOSS
    if own is None or any(e.us * s.likely < tolerated * own.likely for e, s in scaled):
        return [each.config for each, _ in scaled]
    if point.data != result.config:  # A runner-up that stands in is never doubted without a rival.
        return []
    growth = math.prod(here.sizes.values()) / math.prod(there.sizes.values())
    is_in_doubt = (
        any(e.us * s.by_waves < tolerated * own.by_waves for e, s in scaled)
        or own.by_waves > TOLERATED_WASTE * max(growth, 1)
        or own.likely > TOLERATED_WASTE * growth
        or distance(here.sizes, there.sizes) > TRUSTED_DOUBLINGS
    )
    return [point.data] if is_in_doubt else []


def doublings_between(bound: BoundCall, problem: Problem, result: Result) -> float:
    return distance(*(experience_of(problem, each).sizes for each in (bound.sizes, result.sizes)))


class Prediction(triton.Config):  # type: ignore[misc]
    """Its `lookup` says where it came from: "predicted", a "hit" in the store, and so on."""

    def __init__(self, config: triton.Config, lookup: Lookup) -> None:
        self.__dict__.update(vars(config))
        self.kwargs, self.lookup = dict(config.kwargs), lookup


class Predictor:
    """Runs the model once for each key. A bucket's other sizes rescale what it said."""

    def __init__(self) -> None:
        self._predicted: dict[tuple[str, str], tuple[int, Experience]] = {}

    def best_first(
        self, bound: BoundCall, problem: Problem, nearest: Sequence[Summary]
    ) -> list[Data]:
        """Empty unless this code has been tuned on this GPU and Triton."""
        here, key = (
            experience_of(problem, bound.sizes),
            (problem.id, canonical(bound.domain.outline())),
        )
        records, guess = self._predicted.get(key, (0, here))
        if records != len(nearest):
            guess = _predict(bound, problem, here, nearest)
            self._predicted[key] = len(nearest), guess
        if guess.sizes == here.sizes:
            return [each.config for each in guess.examples]
        return [each.config for each, _ in rescaled(bound, here, guess)]


def _predict(
    bound: BoundCall, problem: Problem, here: Experience, nearest: Sequence[Summary]
) -> Experience:
    def is_alike(summary: Summary) -> bool:
        shared = ("code", "device", "arch", "triton")
        return all(getattr(summary.problem, name) == getattr(problem, name) for name in shared)

    others = stored_experience([*filter(is_alike, nearest)], problem)
    # What fits the GPU for one dtype may not for another.
    others = [each for each in others if each.labels == here.labels] or others
    return Ranker(bound.domain, here, others, ProgramCounter(bound)).predict()


MOST_TRIED = 8
"""How many stored configs are compiled for a call, in search of one that can serve it."""


_SOURCES: dict[Lookup, str] = {
    "predicted": "a config predicted from the nearest stored results",
    "nearest": "the nearest stored config",
    "untuned": "an untuned config",
}

Pick = Callable[[BoundCall, Iterable[Data], Collection[str]], Point | None]


class Fallbacks:
    def __init__(self) -> None:
        self._predictor = Predictor()

    def serve(
        self, bound: BoundCall, problem: Problem, store: Store, reason: str, pick: Pick
    ) -> Choice:
        operands = ", ".join(f"{name}: {layout}" for name, layout in problem.operands.items())
        switches = f" and {show(problem.switches)}" if problem.switches else ""
        miss = (
            f"{problem.kernel} has no stored winner for {show(problem.key | problem.constants)} "
            f"({operands}) on {problem.device} with Triton {problem.triton}{switches} in "
            f"{store.root}, and {reason}"
        )
        why = f"It missed because {why_missed(problem, store.summaries(problem.kernel))}"
        if (choice := self._choose(bound, problem, store, pick)) is None:
            raise TuningError(f"{miss}; the configs that could stand in are known to fail. {why}")
        advise(f"{miss}; using {_SOURCES[choice.lookup]}, {choice.point}. {why}")
        return choice

    def _choose(
        self, bound: BoundCall, problem: Problem, store: Store, pick: Pick
    ) -> Choice | None:
        """The likeliest config that is not known to fail."""
        domain, own = bound.domain, {problem.id, structs.replace(problem, variant=None).id}
        nearest = store.nearest(problem)
        same_code = [each for each in nearest if each.problem.code == problem.code]
        barred = {text for each in same_code if each.problem.id in own for text in each.rejected}
        record = store.load(problem)
        barred -= {canonical(m.config) for m in lapsed(bound, record)}
        barred.add(canonical(store.crashed_config(problem)))
        # One that fails on another call may well fail on this one, so it is the last resort.
        suspect = barred.union(*(each.rejected for each in same_code))

        def sources() -> Iterator[tuple[Lookup, Iterable[Data]]]:
            yield "nearest", record.runners_up()
            yield "predicted", self._predictor.best_first(bound, problem, nearest)
            yield "untuned", filter(None, [bound.baseline_data])
            yield "nearest", winners_of(nearest)
            yield "untuned", (point.data for point in domain.allowed(domain.around(domain.start)))

        for skipped in (suspect, barred):
            for lookup, configs in sources():
                if (point := pick(bound, configs, skipped)) is not None:
                    return Choice(point, problem, lookup)
        return None if domain.start.text in barred else Choice(domain.start, problem, "untuned")


def first_allowed(
    bound: BoundCall, configs: Iterable[Data], skipped: Collection[str] = ()
) -> Point | None:
    return next(_allowed(bound, configs, skipped), None)


def _allowed(
    bound: BoundCall, configs: Iterable[Data], skipped: Collection[str]
) -> Iterator[Point]:
    return (p for p in map(bound.find, configs) if p is not None and p.text not in skipped)


def first_that_fits(
    bound: BoundCall, configs: Iterable[Data], skipped: Collection[str] = ()
) -> Point | None:
    """The first config that this call's constraints allow and whose code for it fits the GPU."""
    builder = Builder(bound)
    for point in _allowed(bound, configs, skipped):
        if builder.build([point])[point].failure is None:
            return point
        if len(builder.builds) >= MOST_TRIED:
            break
    return None


def start_that_fits(bound: BoundCall) -> Point:
    """Or a config near it, since a list for one GPU often begins too large for another."""
    start = bound.domain.start
    near = (point.data for point in bound.domain.around(start))
    return first_that_fits(bound, chain([start.data], near)) or start


PROCESS_BEGAN = now()

Variant = str
"""Names a problem of its own, for a call that its bucket's record cannot serve."""


class Records:
    """The records that this process has used. They serve even if the store cannot be written."""

    def __init__(self) -> None:
        self.by_id: dict[str, Record] = {}

    def look_up(
        self,
        bound: BoundCall,
        problem: Problem,
        store: Store,
        stale_until: str | None,
        may_tune: bool,
        pick: Pick = first_that_fits,
    ) -> Choice | Variant | None:
        """None if the problem has yet to be tuned.

        Where it `may_tune`, that includes a new baseline, a larger budget, a stale result, and an
        earlier process's failure that may have been the machine's.
        """
        space = bound.domain.outline()

        def result_in(record: Record) -> Result | None:
            result = record.result_for(space, bound.baseline_data)
            if not may_tune:
                return result or record.result_for(space)
            if result is None or (stale_until and result.date <= stale_until):
                return None
            is_incomplete = result.date < PROCESS_BEGAN and any(
                m.may_be_chance and bound.find(m.config) for m in record.measurements
            )
            return None if is_incomplete or unspent_budget(bound, record) else result

        record = self.by_id.get(problem.id)
        if record is None or result_in(record) is None:
            record = (
                store.load(problem) if stale_until else record_for(bound, problem, store, may_tune)
            )
        self.by_id[problem.id] = self.by_id[record.problem.id] = record
        return choice_from(bound, record, result, pick) if (result := result_in(record)) else None


def winner_of(bound: BoundCall, record: Record, result: Result) -> Point | None:
    """A baseline from outside the space serves only the calls whose baseline it is."""
    is_open = result.config == bound.baseline_data or not record.is_outside(result.config)
    return bound.find(result.config) if is_open else None


def choice_from(
    bound: BoundCall, record: Record, result: Result, pick: Pick, point: Point | None = None
) -> Choice | Variant:
    """`point`, which is by default the winner, or a runner-up if this call cannot run it."""
    builder, point = Builder(bound), point or winner_of(bound, record, result)
    build = None if point is None else builder.trace(point)
    if build is None or build.failure or build.trace.specialisation != result.specialisation:
        winner = [] if point is None else [point.data]
        point = pick(bound, [*winner, *record.runners_up()], record.rejected())
    if point is None:
        return digest([bound.sizes, builder.trace(bound.domain.start).trace.specialisation])
    # A kernel that the search never launched, or has been edited since, was never checked.
    kernels = builder.trace(point).trace.fingerprints
    if result.kernels is not None and not kernels.issubset(result.kernels):
        return digest([record.problem.variant, sorted(kernels)])
    return Choice(point, record.problem, "hit", result, result.flaws or {})
