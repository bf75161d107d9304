import itertools
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import Budget, Space
from autotune.errors import TuningError
from autotune.search.bench import Outcome
from autotune.search.descent import descend
from autotune.search.ranking import Ranker
from autotune.space.values import Point
from autotune.targets import target_named


class SyntheticBench:
    def __init__(self, true_time, noise=0.0, seed=0):
        self.true_time, self.noise, self.random = true_time, noise, random.Random(seed)
        self.sweeps, self.confirmations = [], []

    def take(self, incumbent, candidates, most, deadline):
        return list(itertools.islice(candidates, min(most, 16)))

    def sweep(self, points, deadline):
        self.sweeps.append(list(points))
        return {point: self.outcome(point, 3) for point in points}

    def confirm(self, points):
        self.confirmations.append(list(points))
        return {point: self.outcome(point, 25) for point in points}

    def outcome(self, point, count):
        if (true := self.true_time(point)) is None:
            return Outcome("compile_error", "it is broken")
        noises = (self.random.lognormvariate(0, self.noise) for _ in range(count))
        return Outcome(samples=tuple(true * noise for noise in noises))


def domain_of(axes, **more):
    return Space(axes, **more).bind(target_named("gfx942"), {})


def bowl(point):
    return 1 + sum((value - 7) ** 2 for value in point.values())


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    ruggedness=st.sampled_from([0.005, 0.05, 1]),
    noise=st.sampled_from([0, 0.02, 0.1, 0.5]),
    failing=st.sampled_from([0, 0.3, 0.9]),
    budget=st.integers(1, 60),
    is_ranked=st.booleans(),
)
def test_the_descent_never_ends_above_its_start(
    seed, lengths, ruggedness, noise, failing, budget, is_ranked
):
    axes = {f"A{i}": range(n) for i, n in enumerate(lengths)}
    domain, draw = domain_of(axes, rounds=[[axis] for axis in axes]), random.Random(seed)
    times = {
        point: None if draw.random() < failing else draw.lognormvariate(0, ruggedness)
        for point in domain.points()
    }
    times[domain.start] = 1
    warm = draw.sample(list(times), min(3, len(times)))
    bench, ranker = SyntheticBench(times.get, noise, seed), Ranker(domain) if is_ranked else None
    descent = descend(domain, bench, Budget(budget), warm=warm, ranker=ranker)
    assert times[descent.best] <= 1
    assert len(descent.outcomes) <= budget
    assert descent.gain.verdict == ("tie" if descent.best == domain.start else "faster")


def test_the_incumbent_is_in_every_round_and_the_gain_comes_from_fresh_samples():
    domain = domain_of({"A": range(10), "B": range(10)}, rounds=[["A"], ["B"]])
    bench = SyntheticBench(bowl)
    descent = descend(domain, bench, Budget(40))
    assert descent.best == {"A": 7, "B": 7}
    incumbents = [domain.start, *(step.best for step in descent.rounds)]
    assert [sweep[0] for sweep in bench.sweeps] == incumbents[: len(bench.sweeps)]
    assert [(r.name, r.us, r.adopted) for r in descent.rounds[:2]] == [
        ("A", 10, True),
        ("B", 1, True),
    ]
    assert bench.confirmations[-1] == [domain.start, descent.best]
    assert descent.gain.speedup == pytest.approx(19)


def test_a_win_that_does_not_hold_on_fresh_samples_is_undone():
    domain = domain_of({"A": [0, 1]})
    bench = SyntheticBench(lambda p: 0.5 if p["A"] and len(bench.confirmations) < 2 else 1)
    descent = descend(domain, bench, Budget())
    assert descent.rounds[0].adopted
    assert (descent.best, descent.gain.verdict) == (domain.start, "tie")


def test_a_winner_that_one_confirmation_missed_gets_a_rematch():
    domain = domain_of({"A": [0, 1], "B": [0, 1]}, rounds=[["A"], ["B"]])
    bench = SyntheticBench(lambda p: 0.9 if p == {"A": 1, "B": 0} else 1 + p["B"])
    confirm = bench.confirm

    def disturbed_once(points):
        bench.noise = 0 if bench.confirmations else 0.2
        outcomes, bench.noise = confirm(points), 0
        return outcomes

    bench.confirm = disturbed_once
    descent = descend(domain, bench, Budget())
    assert [step.name for step in descent.rounds if step.adopted] == ["rematch"]


def test_axes_of_different_rounds_can_move_together():
    domain = domain_of({"A": [0, 1], "B": [0, 1]}, rounds=[["A"], ["B"]])
    bench = SyntheticBench(lambda p: [2, 3, 1][p["A"] + p["B"]])
    assert descend(domain, bench, Budget()).best == {"A": 1, "B": 1}


def test_a_warm_start_is_tried_first():
    domain, warm = domain_of({axis: range(10) for axis in "ABC"}), Point(dict.fromkeys("ABC", 7))
    assert descend(domain, SyntheticBench(bowl), Budget(2), warm=[warm]).best == warm


def test_rules_of_thumb_order_the_search_and_drop_nothing():
    domain, bench = domain_of({"A": range(8)}, prefer=["A < 6"]), SyntheticBench(bowl)
    assert descend(domain, bench, Budget()).best == {"A": 7}
    assert max(point["A"] for point in bench.sweeps[0]) == 5


def test_a_start_that_fails_is_replaced_and_no_gain_is_claimed():
    domain = domain_of({"A": range(10)})
    bench = SyntheticBench(lambda point: None if point == domain.start else bowl(point))
    descent = descend(domain, bench, Budget())
    assert (descent.best, descent.gain) == ({"A": 7}, None)


def test_an_incumbent_that_is_found_wrong_later_gives_way_to_the_next_best():
    domain = domain_of({"A": range(10), "B": [7, 8]}, rounds=[["A"], ["B"]])
    bench = SyntheticBench(lambda p: None if p["A"] == 7 and len(bench.sweeps) > 1 else bowl(p))
    assert bowl(descend(domain, bench, Budget()).best) == 2


def test_when_nothing_runs_the_causes_are_named():
    with pytest.raises(TuningError, match=r"3 compile_error \(it is broken\)"):
        descend(domain_of({"A": range(3)}), SyntheticBench(lambda point: None), Budget())


def test_a_budget_of_seconds_ends_the_search(monkeypatch):
    bench = SyntheticBench(bowl)
    monkeypatch.setattr(time, "monotonic", lambda: 10 * len(bench.sweeps))
    descend(domain_of({f"A{i}": range(10) for i in range(6)}), bench, Budget(seconds=25))
    assert len(bench.sweeps) == 3


@pytest.mark.parametrize(
    ("proposal", "may_stop_early", "ends_early"),
    [(7, True, True), (7, False, False), (3, True, False)],
)
def test_a_proposal_that_nothing_beats_ends_a_first_search_early(
    proposal, may_stop_early, ends_early
):
    domain = domain_of(
        {name: range(20) for name in "AB"}, propose=lambda: [dict.fromkeys("AB", proposal)]
    )
    found = descend(
        domain,
        SyntheticBench(bowl),
        Budget(100),
        may_stop_early=may_stop_early,
        proposed=domain.proposed,
    )
    assert len(found.outcomes) < 70 if ends_early else len(found.outcomes) == 100
