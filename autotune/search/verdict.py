"""Faster, tie or slower: the one judgement of whether a difference in time is real."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

LEAST_GAIN = 0.01
"""Smaller differences come and go with memory placement, however many samples agree on them."""
LEAST_SAMPLES = 5

_Z = 2.81  # Two-sided 99.5%.


@dataclass(frozen=True)
class Verdict:
    word: Literal["faster", "tie", "slower"]
    speedup: float
    """The baseline's time over the candidate's."""
    noise: float
    """The relative difference that these samples could not have told from none."""

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x {self.word}"


def judge(candidate: Sequence[float], baseline: Sequence[float]) -> Verdict:
    """Compare samples that were taken in turns, the nth of one beside the nth of the other.

    Pairing cancels drift in clocks and temperature. The estimate is Hodges and Lehmann's, with
    the signed-rank interval: it assumes no distribution, and a few outliers do not move it.
    """
    gains = [math.log(b / c) for c, b in zip(candidate, baseline, strict=True)]
    means = sorted((a + b) / 2 for a, b in itertools.combinations_with_replacement(gains, 2))
    gain, n = statistics.median(means), len(gains)
    outside = max(0, int(len(means) / 2 - _Z * math.sqrt(n * (n + 1) * (2 * n + 1) / 24)))
    margin = gain - means[outside] if gain > 0 else means[-1 - outside] - gain
    noise = max(margin, math.log1p(LEAST_GAIN))
    if n < LEAST_SAMPLES or abs(gain) <= noise:
        return Verdict("tie", math.exp(gain), math.expm1(noise))
    return Verdict("faster" if gain > 0 else "slower", math.exp(gain), math.expm1(noise))


def spread(samples: Sequence[float]) -> float:
    """The interquartile range as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median
