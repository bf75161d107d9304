import itertools
import math

import pytest

from autotune import Budget
from autotune.search.bench import Outcome
from autotune.search.descent import descend
from autotune.search.ranking import Ranker
from autotune.space.domain import ListDomain
from autotune.space.values import Point
from tests.search.test_descent import SyntheticBench, domain_of


def search(domain, true_time, budget, seed=0):
    bench = SyntheticBench(true_time, noise=0.005, seed=seed)
    return descend(domain, bench, Budget(budget), ranker=Ranker(domain, seed=seed))


def two_basins(point):
    """The start lies at the bottom of the shallower one."""
    near = sum(abs(value - 4) for value in point.values())
    far = 27 - point["A"] - point["B"] - point["C"]
    return min(1.2 + 0.05 * near, 1 + 0.04 * far)


@pytest.mark.parametrize("seed", range(3))
def test_a_deeper_basin_far_away_is_found_in_a_million_points(seed):
    domain = domain_of({axis: range(10) for axis in "ABCDEF"})
    nearest_first = descend(domain, SyntheticBench(two_basins), Budget(100))
    assert two_basins(search(domain, two_basins, 100, seed).best) < 1.1
    assert nearest_first.best == domain.start


def test_with_no_history_the_first_round_moves_several_axes_at_once_and_shuns_the_corners():
    domain = domain_of({axis: range(7) for axis in "ABCDEF"})
    first = search(domain, lambda point: 1, 9).outcomes.keys() - {domain.start}
    assert {axis for point in first for axis in point if point[axis] != 3} == set("ABCDEF")
    assert all(sum(value in (0, 6) for value in point.values()) <= 2 for point in first)


def test_the_far_end_of_a_long_axis_is_reached():
    domain = domain_of({"A": range(40), "B": range(4)})
    assert search(domain, lambda point: math.exp(-point["A"] / 30), 48).best["A"] >= 36


def test_only_a_search_with_no_budget_skips_configs_that_look_hopeless():
    domain = domain_of({"num_warps": [1, 2, 4, 8, 16], "num_stages": range(1, 9)})

    def spilling(point):
        return max(1, (8 / point["num_warps"]) ** 3) + abs(point["num_stages"] - 6) / 20

    ranker, bench = Ranker(domain), SyntheticBench(spilling, noise=0.005)
    descent = descend(domain, bench, Budget(100), ranker=ranker, may_stop_early=True)
    assert spilling(descent.best) == 1
    assert sum(point["num_warps"] <= 2 for point in descent.outcomes) <= 8  # Of 16.
    assert len(search(domain, spilling, 100).outcomes) == 40


@pytest.mark.parametrize("limits", [[64, math.inf], [math.inf, 64], [-math.inf, 0.0]])
def test_an_axis_may_hold_an_infinity(limits):
    domain = domain_of({"LIMIT": limits, "B": range(12)})
    assert search(domain, lambda point: 1 + point["B"], 24).best["B"] == 0


def test_a_region_that_fails_is_soon_left_alone():
    domain = domain_of({axis: range(10) for axis in "ABC"})
    descent = search(domain, lambda point: None if point["C"] > 4 else 1 + point["A"], 100)
    assert sum(not outcome.ok for outcome in descent.outcomes.values()) < 25


def test_no_rule_is_broken_and_a_small_space_is_tried_whole():
    domain = domain_of({"A": range(6), "B": ["x", None, 0.5, (1, 2)]}, constraints=["A != 3"])
    descent = search(domain, lambda point: 1 + point["A"], 100)
    assert descent.outcomes.keys() == set(domain.allowed(domain.points()))


def test_a_list_is_never_left_though_its_configs_have_different_keys():
    listed = [Point({"A": a, "B": b}) for a, b in itertools.product(range(1, 9), repeat=2) if a < b]
    listed += [Point({"A": 9}), Point({"C": "x"})]
    domain = ListDomain(listed, dict.fromkeys(listed), "")
    descent = search(domain, lambda point: 1 / point.get("A", 0.5), 100)
    assert descent.outcomes.keys() == set(listed) and descent.best == {"A": 9}


def test_a_gpu_that_slows_down_does_not_mislead_the_ranking():
    domain = domain_of({"A": range(9)})

    def first_choice(slowdown):
        ranker = Ranker(domain)
        for values, factor in (([4, 0, 2], 1), ([4, 5, 6], slowdown)):
            times = {Point({"A": a}): factor * math.exp(-a / 9) for a in values}
            ranker.learn({point: Outcome(samples=(time,)) for point, time in times.items()})
        return next(ranker.rank(Point({"A": 4}), None, lambda point: True))["A"]

    assert first_choice(3) == first_choice(1) > 6
