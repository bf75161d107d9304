"""Faster, tie or slower: the one judgement of whether a difference in time is real."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

LEAST_GAIN = 0.01
"""Smaller differences come and go with memory placement, however many samples agree on them."""
LEAST_SAMPLES = 9
"""By chance alone, eight pairs all agree once in 128 times, which is too often for 99.5%."""
RUNS_CONFIDENCE = 0.99

_Z = 2.81  # Two-sided 99.5%.

Verdict = Literal["faster", "tie", "slower"]
Microseconds = Annotated[float, Meta(ge=0)]
"""A time may be 0, since a user's own `do_bench` may say so."""


class Gain(Struct, frozen=True):
    """A candidate's speed-up over a baseline, and whether that exceeds the noise."""

    baseline: str
    baseline_us: Annotated[float, Meta(gt=0)]
    speedup: Annotated[float, Meta(gt=0)]
    """The baseline's time over the candidate's."""
    noise: Annotated[float, Meta(ge=0)]
    """The relative difference that the samples could not have told from none."""
    verdict: Verdict
    baseline_spread: Annotated[float, Meta(ge=0)] | None = None

    def __str__(self) -> str:
        if self.verdict == "tie":
            return f"tie ({self.speedup:.2f}x)"
        return f"{max(self.speedup, 1 / self.speedup):.2f}x {self.verdict}"


def judge(candidate: Sequence[float], baseline: Sequence[float], name: str = "start") -> Gain:
    """Compare samples that were taken in turns, the nth of one beside the nth of the other.

    Pairing cancels drift in clocks and temperature. The estimate is Hodges and Lehmann's, with
    the signed-rank interval: it assumes no distribution, and a few outliers do not move it.
    """
    gains = [math.log(theirs / ours) for ours, theirs in zip(candidate, baseline, strict=True)]
    means = sorted((a + b) / 2 for a, b in itertools.combinations_with_replacement(gains, 2))
    gain, n = statistics.median(means), len(gains)
    outside = max(0, int(len(means) / 2 - _Z * math.sqrt(n * (n + 1) * (2 * n + 1) / 24)))
    margin = gain - means[outside] if gain > 0 else means[-1 - outside] - gain
    # Too few samples could not have told any difference from none, however large it is.
    noise = max(margin, math.log1p(LEAST_GAIN), abs(gain) if n < LEAST_SAMPLES else 0)
    us, verdict = statistics.median(baseline), verdict_on(gain, noise)
    return Gain(name, us, math.exp(gain), math.expm1(noise), verdict, spread(baseline))


def judge_runs(
    candidate: Sequence[float], baseline: Sequence[float], rounding: float = 0
) -> tuple[float, float, Verdict]:
    """Compare a few times, each from a process of its own. Return speed-up, noise and verdict.

    Runs cost too much to take the nine pairs that `judge` needs. So this is Welch's t interval on
    the logarithms, which takes them to be about normal. A stray run widens it, towards a tie.

    Args:
        rounding: The relative difference that rounding the times could have made.
    """
    ours, theirs = sides = [list(map(math.log, times)) for times in (candidate, baseline)]
    gain = statistics.fmean(theirs) - statistics.fmean(ours)
    variances = [(statistics.variance(side) / len(side), len(side) - 1) for side in sides]
    margin = 0.0
    if total := sum(variance for variance, _ in variances):
        freedom = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in variances)
        margin = students_t(freedom) * math.sqrt(total)
    noise = max(margin, math.log1p(max(LEAST_GAIN, rounding)))
    return math.exp(gain), math.expm1(min(noise, 100)), verdict_on(gain, noise)


def students_t(freedom: float, steps: int = 2000) -> float:
    """Return the bound that |t| stays within at `RUNS_CONFIDENCE`.

    With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    """
    angles = [(step + 0.5) / steps * math.pi / 2 for step in range(steps)]
    mass = list(itertools.accumulate(math.cos(angle) ** (freedom - 1) for angle in angles))
    return math.sqrt(freedom) * math.tan(angles[bisect.bisect(mass, RUNS_CONFIDENCE * mass[-1])])


def verdict_on(log_speedup: float, log_noise: float) -> Verdict:
    return "tie" if abs(log_speedup) <= log_noise else "faster" if log_speedup > 0 else "slower"


def spread(samples: Sequence[float]) -> float:
    """Return the interquartile range as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median
