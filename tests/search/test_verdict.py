import itertools
import random
from collections import Counter

import pytest

from autotune.device.timing import Timer
from autotune.search.verdict import LEAST_SAMPLES, judge, spread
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
