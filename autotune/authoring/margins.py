"""Whether a winner still leads its rivals as it did. Only ratios are compared, never times."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.authoring.results import Margin
from autotune.backends.timing import Arm, Timer
from autotune.ops.comparison import compare
from autotune.search.verdict import Gain
from autotune.space.values import Data
from autotune.store.records import Record

TOLERANCE = 0.03
"""The share of a margin that may be lost, beyond the noise."""
DRIFT = 0.1
"""A search times a runner-up in another round than its winner, so their ratio is this rough."""


@dataclass(frozen=True)
class Lead:
    stored: float | None = None
    least: float = 0
    """The smallest speed-up that the stored figures are consistent with."""

    def holds(self, now: Gain, tolerance: float) -> bool:
        return now.speedup * (1 + now.noise) * (1 + tolerance) >= self.least


def lead_over_library(gain: Gain | None) -> Lead:
    return Lead(gain.speedup, gain.speedup / (1 + gain.noise)) if gain else Lead()


def lead_over(record: Record, winner: Data, rival: Data, samples: int) -> Lead:
    """With no margin, or one from fewer `samples`, the winner must only not lose."""
    ours, theirs = (
        next((m for m in record.measurements if m.config == config and len(m.us) >= samples), None)
        for config in (winner, rival)
    )
    if not (ours and ours.time and theirs and theirs.time):
        return Lead(least=1)
    stored = theirs.time / ours.time
    return Lead(stored, max(stored / (1 + DRIFT), min(stored, 1)))


def measure_margins(
    winner: Arm, rivals: Mapping[str, tuple[Arm, Lead]], timer: Timer, tolerance: float
) -> list[Margin]:
    """A margin is lost only if fresh samples say so again."""

    def measure() -> list[Margin]:
        times = compare(
            {"winner": winner} | {name: arm for name, (arm, _) in rivals.items()}, timer
        )
        return [
            Margin(name, lead.stored, gain, lead.holds(gain, tolerance))
            for name, (_, lead) in rivals.items()
            if (gain := times.gain("winner", name))
        ]

    first = measure()
    if all(margin.holds for margin in first):
        return first
    return [one if one.holds else again for one, again in zip(first, measure(), strict=True)]
