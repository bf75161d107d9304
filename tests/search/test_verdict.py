import itertools
import random
from collections import Counter

import pytest

from autotune.device.timing import Timer
from autotune.search.verdict import LEAST_SAMPLES, judge, judge_runs, spread, students_t
from autotune.tuning.bench import FEWEST_CONFIRMATIONS


def trials(slowdown, noise):
    draw = random.Random(0)

    def sample(time, drift):
        outlier = 3 if draw.random() < 0.03 else 1
        return time * drift * outlier * draw.lognormvariate(0, noise)

    words = Counter()
    for _ in range(200):
        drifts = [1 + turn / 100 for turn in range(31)]  # The GPU slows as it heats.
        pairs = [(sample(slowdown, drift), sample(1, drift)) for drift in drifts]
        words[judge(*zip(*pairs, strict=True)).verdict] += 1
    return words


@pytest.mark.parametrize("noise", [0.002, 0.02, 0.2])
def test_the_same_time_is_a_tie_at_any_noise(noise):
    assert trials(1, noise)["tie"] >= 196


@pytest.mark.parametrize(("slowdown", "word"), [(1.05, "slower"), (0.95, "faster")])
def test_five_percent_is_found_through_drift_and_outliers(slowdown, word):
    assert trials(slowdown, 0.02)[word] >= 190


def test_a_tiny_gain_or_too_few_samples_is_a_tie():
    assert judge([100] * 25, [100.5] * 25).verdict == "tie"
    assert judge([1] * 8, [2] * 8).verdict == "tie"
    assert judge([1] * 9, [2] * 9).verdict == "faster"


@pytest.mark.parametrize(
    ("us", "text"), [(50, "2.00x faster"), (123, "1.23x slower"), (100, "tie (1.00x)")]
)
def test_a_gain_reads_only_one_way(us, text):
    assert str(judge([us] * 9, [100] * 9)) == text


@pytest.mark.parametrize("count", range(1, 13))
def test_at_most_one_in_200_of_the_ways_that_noise_can_fall_gets_a_verdict(count):
    signs = itertools.product([-1, 1], repeat=count)
    noisy = ([(1.2 + place / 10) ** sign for place, sign in enumerate(each)] for each in signs)
    assert sum(judge(each, [1] * count).verdict != "tie" for each in noisy) <= 2**count / 200


def test_every_timer_takes_enough_samples_for_a_verdict():
    timers = [Timer, *Timer.__subclasses__()]
    assert min(FEWEST_CONFIRMATIONS, *(each.confirm_samples for each in timers)) >= LEAST_SAMPLES


def test_spread_is_the_interquartile_range():
    assert spread([8, 9, 10, 11, 1000]) == pytest.approx(0.2)


@pytest.mark.parametrize(("freedom", "bound"), [(2, 9.925), (3, 5.841), (4, 4.604), (30, 2.750)])
def test_students_t_is_as_in_the_tables(freedom, bound):
    assert students_t(freedom) == pytest.approx(bound, rel=0.01)


def verdicts_on_runs(repeat, spreads, speedup=1.0, drift=0.0, cold=1.0, trials=600):
    """Simulate processes that run in `verify`'s order, and count the verdicts."""
    chance, verdicts = random.Random(0), Counter()
    for _ in range(trials):
        sides = [], []
        for turn in range(2 * repeat):
            side = (0, 1, 1, 0)[turn % 4]
            time = chance.lognormvariate(drift * turn, spreads[side]) * (1 if turn else cold)
            sides[side].append(time * (speedup if side else 1))
        verdicts[judge_runs(*sides)[2]] += 1 / trials
    return verdicts


@pytest.mark.parametrize(
    ("repeat", "spreads", "more"),
    [
        (3, (0.05, 0.05), {}),
        (5, (0.05, 0.05), {}),
        (5, (0.1, 0.02), {}),
        (3, (0.01, 0.01), {"drift": 0.03}),
        (3, (0.01, 0.01), {"cold": 3}),
    ],
)
def test_equal_programs_tie_despite_noise_drift_and_a_cold_start(repeat, spreads, more):
    assert verdicts_on_runs(repeat, spreads, **more)["tie"] > 0.98


def test_three_runs_each_show_a_clear_gain():
    assert verdicts_on_runs(3, (0.005, 0.005), speedup=1.29, trials=100).keys() == {"faster"}
