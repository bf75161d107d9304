"""The config for a call that has no usable winner, where nothing may be timed."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from msgspec import structs

from autotune.errors import TuningError, warn
from autotune.runtime.choice import Choice
from autotune.space.values import Data, Point, canonical, show
from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder

MOST_TRIED = 8
"""How many stored configs are compiled for a call, in search of one that can serve it."""


def fallback(bound: BoundCall, problem: Problem, store: Store, reason: str) -> Choice:
    """The nearest stored winner, or else an untuned config, but none that is known to fail."""
    domain, own = bound.domain, {problem.id, structs.replace(problem, variant=None).id}
    same_code = [s for s in store.summaries(problem.kernel) if s.problem.code == problem.code]
    barred = {text for each in same_code if each.problem.id in own for text in each.rejected}
    barred.add(canonical(store.crashed_config(problem)))
    # One that fails on another call may well fail on this one, so it is the last resort.
    suspect = barred.union(*(each.rejected for each in same_code))
    stored = [*store.load(problem).runners_up(), *store.nearest_winners(problem)]
    point = None
    for skipped in (suspect, barred):
        untuned = (point.data for point in domain.allowed(domain.around(domain.start)))
        point = point or first_that_fits(bound, stored, skipped)
        point = point or first_that_fits(bound, untuned, skipped)
    operands = ", ".join(f"{name}: {layout}" for name, layout in problem.operands.items())
    miss = (
        f"{problem.kernel} has no stored winner for {show(problem.key | problem.constants)} "
        f"({operands}) on {problem.device} with Triton {problem.triton} in {store.root}, and "
        f"{reason}"
    )
    if point is None and domain.start.text in barred:
        raise TuningError(f"{miss}; the configs that could stand in are known to fail")
    point = point or domain.start
    is_stored = point in domain.find_all(stored)
    warn(f"{miss}; using {'the nearest stored' if is_stored else 'an untuned'} config, {point}")
    return Choice(point, problem, "nearest" if is_stored else "untuned")


def first_that_fits(
    bound: BoundCall, configs: Iterable[Data], skipped: Collection[str] = ()
) -> Point | None:
    """The first config that this call's constraints allow and whose code for it fits the GPU."""
    builder = Builder(bound)
    points = (p for p in map(bound.domain.find, configs) if p is not None and p.text not in skipped)
    for point in points:
        if builder.build([point])[point].failure is None:
            return point
        if len(builder.builds) >= MOST_TRIED:
            break
    return None


def first_that_passes(bound: BoundCall, choice: Choice, record: Record) -> Choice:
    """Check a winner and its runners-up on this call's data, without timing them."""
    assert choice.result is not None
    points = bound.domain.find_all([choice.point.data, *record.runners_up()])[:MOST_TRIED]
    with KernelBench(bound).open() as bench:
        failures = {point: bench.failure(point) for point in bench.check(points)}
    point = next((point for point, failure in failures.items() if failure is None), None)
    if failure := failures[choice.point]:
        fault = f"{record.kernel}: the stored winner {choice.point} fails: {failure.reason}"
        if point is None:
            raise TuningError(fault)
        warn(f"{fault}; using {point}")
    assert point is not None
    return replace(choice, point=point, result=structs.replace(choice.result, flaws={}))
