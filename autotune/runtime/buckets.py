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
    own = next((ratio for each, ratio in scaled if each.config == point.data), None)
    if all(ratio == 1 for _, ratio in scaled):
        return []
    scaled = sorted(scaled, key=lambda pair: pair[0].us * pair[1])
    if own is not None:
        # The verdict preferred the winner to any config that looked faster in one sweep.
        fastest = min(each.us for each, _ in scaled)
        loss = fastest * own / (scaled[0][0].us * scaled[0][1])
        growth = math.prod(here.sizes.values()) / math.prod(there.sizes.values())
        is_near = distance(here.sizes, there.sizes) <= TRUSTED_DOUBLINGS
        if loss <= TOLERATED_LOSS and own / growth <= TOLERATED_WASTE and is_near:
            return []
        if loss <= TOLERATED_LOSS:
            return [point.data]
    return [each.config for each, _ in scaled]


def doublings_between(bound: BoundCall, problem: Problem, result: Result) -> float:
    return distance(*(experience_of(problem, each).sizes for each in (bound.sizes, result.sizes)))
