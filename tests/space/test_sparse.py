"""Large spaces whose constraints leave a few points far from the start, or none."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune import Space, autotune
from autotune.errors import InputError
from autotune.space import domain as product_domain
from autotune.space import rules as solving
from autotune.space.domain import list_points
from autotune.targets import target_named
from autotune.tuning.probe import nearest_points
from tests.support import DEVICE, Clock

AXES = {axis: range(40) for axis in "ABCDEF"}
CHAIN = ["A == B + 7", "B == C + 7", "C == D + 7", "D == E + 7", "E == F + 10"]


def bound(constraints, axes=AXES):
    return Space(axes, constraints=constraints).bind(target_named("gfx942"), {"M": 1})


def values(points):
    return [tuple(point.values()) for point in points]


@pytest.mark.parametrize(
    "constraints",
    [
        CHAIN,
        [" and ".join(CHAIN)],
        [lambda A, B: (A, B) in [(38, 31), (39, 32)], *CHAIN[1:]],
        ["E != F", "100 // (E - F) == 10", "E - F < 11", *CHAIN[:-1]],
    ],
    ids=["rules", "one rule", "function", "guarded"],
)
def test_the_few_points_are_started_from_probed_and_listed(constraints):
    wanted, domain = [(38, 31, 24, 17, 10, 0), (39, 32, 25, 18, 11, 1)], bound(constraints)
    assert values([domain.start])[0] in wanted
    assert sorted(values(domain.allowed(nearest_points(domain, 64)))) == wanted
    configs = Space(AXES, constraints=constraints).configs("gfx942")
    assert values(config.kwargs for config in configs) == values(list_points(domain)) == wanted


def test_the_few_points_are_listed_with_every_value_of_an_axis_that_no_rule_reads():
    domain = bound(CHAIN, {"G": [1, 2], **AXES})
    wanted = [(1, 38), (1, 39), (2, 38), (2, 39)]
    assert [point[:2] for point in values(list_points(domain))] == wanted
    assert {*domain.allowed(domain.around(domain.start))} == {*list_points(domain)}


@pytest.mark.launches
def test_tuning_reaches_a_far_point_that_is_faster():
    space = Space(AXES, constraints=["A in (0, 39)", *(f"{axis} == A" for axis in "BCDEF")])
    clock = Clock(lambda arguments: 2 if arguments["A"] == 0 else 1)

    @autotune(space=space, key=[], **clock.options)
    def function(x, config):
        return x + 1

    function(torch.ones(1, device=DEVICE))
    assert function.best_config.kwargs == dict.fromkeys(AXES, 39)


@pytest.mark.parametrize(
    "constraints", [["M > 1"], ["F > 40"], ["A <= B", "B <= C", "C <= D", "D <= E", "E * F < 0"]]
)
def test_an_empty_space_is_refused_in_few_steps(constraints, monkeypatch):
    monkeypatch.setattr(solving, "MOST_STEPS", 10_000)
    with pytest.raises(InputError, match="leave no config"):
        _ = bound(constraints).start
    with pytest.raises(InputError, match="leave no config"):
        Space(AXES, constraints=constraints).configs("gfx942", M=1)


def test_a_search_that_gives_up_tries_the_corners_and_then_says_so(monkeypatch):
    monkeypatch.setattr(solving, "STEPS", 100)
    monkeypatch.setattr(product_domain.ProductDomain, "_draws", lambda *arguments: ())
    assert bound("A + B + C + D + E + F == 234").start == dict.fromkeys(AXES, 39)
    with pytest.raises(InputError, match=r"gave up .* there may be one"):
        _ = bound("A + B + C + D + E + F == 233").start


TERMS = st.sampled_from([*"ABCD", "1", "2"])
RULES = st.builds("{} + {} {} {}".format, TERMS, TERMS, st.sampled_from(["==", "<", "!="]), TERMS)


@given(st.lists(RULES, max_size=4))
def test_solving_finds_exactly_what_trying_every_point_does(constraints):
    domain = bound(constraints, {axis: range(4) for axis in "ABCD"})
    solutions = [*domain.solutions()]
    solved = [p for p in domain.points() for each in solutions if each.items() <= dict(p).items()]
    assert solved == list_points(domain)
