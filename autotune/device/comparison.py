"""Timing any number of arms in turns, and saying which is faster.

An arm is one way to compute something: a config of a kernel, a library's call, or another version
of the code. `compare` times named arms, and the `Comparison` that it returns gives the verdicts.
Every command that reports one arm's gain over another measures it here.
"""

import statistics
from collections.abc import Mapping

from msgspec import Struct

from autotune.device.timing import Arm, Timer
from autotune.search.verdict import Gain, judge, spread


class Timing(Struct, frozen=True):
    """One arm's samples, in microseconds."""

    name: str
    samples: list[float]

    @property
    def us(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        return spread(self.samples)


class Comparison(Struct, frozen=True, kw_only=True):
    """Arms that were timed in turns, so that their nth samples form a pair."""

    arms: list[Timing] = []

    def arm(self, name: str) -> Timing | None:
        return next((arm for arm in self.arms if arm.name == name), None)

    def gain(self, name: str, baseline: str = "library") -> Gain | None:
        """Judge one arm against another. Returns None unless both were timed."""
        arm, other = self.arm(name), self.arm(baseline)
        return judge(arm.samples, other.samples, baseline) if arm and other else None

    @property
    def leaders(self) -> list[Timing]:
        """The fastest arm, and those that it does not beat beyond the noise."""
        ranked = sorted(self.arms, key=lambda arm: arm.us) if len(self.arms) > 1 else []
        return [arm for arm in ranked if judge(ranked[0].samples, arm.samples).verdict != "faster"]

    @property
    def winner(self) -> str | None:
        """The name of the only leader, or "tie". A single arm wins nothing."""
        names = [arm.name for arm in self.leaders]
        return "tie" if len(names) > 1 else next(iter(names), None)


def compare(arms: Mapping[str, Arm], timer: Timer, samples: int | None = None) -> Comparison:
    """Warm the arms up and time them in turns, by default often enough for the timer's verdict.

    An arm that is given under several names is timed once, so those names tie exactly.
    """
    distinct = {arm: arm for arm in arms.values()}
    for arm in distinct:
        timer.warm_up(arm)
    times = timer.measure(distinct, samples or timer.confirm_samples)
    return Comparison(arms=[Timing(name, list(times[arm])) for name, arm in arms.items()])
