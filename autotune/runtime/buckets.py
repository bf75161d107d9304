"""Whether a winner that was tuned at one size of a bucket is good at another."""

import math

from msgspec import structs

from autotune.space.keys import distance
from autotune.space.values import Data, Point
from autotune.store.records import Problem, Record, Result
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.learning import experience_of, rescaled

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
