"""The config for a call that has no usable winner, where nothing may be timed."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain

from msgspec import structs

from autotune.errors import TuningError, advise
from autotune.runtime.choice import Choice
from autotune.runtime.prediction import Predictor
from autotune.space.values import Data, Point, canonical, show
from autotune.store.misses import why_missed
from autotune.store.records import Problem
from autotune.store.store import Store, winners_of
from autotune.store.usage import Lookup
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder
from autotune.tuning.history import lapsed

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
