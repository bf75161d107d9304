"""What a search's measurements say about its space: which knobs mattered, and what was dropped."""

import re
from collections import defaultdict
from dataclasses import dataclass

from autotune.space.values import canonical, show
from autotune.store.records import Measurement, Record

STATUSES = {
    "duplicate": "the same code as another",
    "too_large": "too large for the GPU",
    "compile_error": "did not compile",
    "launch_error": "did not launch",
    "aborted": "crashed",
    "timeout": "ran out of time",
    "wrong": "gave a wrong result",
    "pruned": "ruled out",
}


@dataclass(frozen=True)
class Knob:
    name: str
    losses: dict[str, float]
    """For each value, the best time that it had over the best of all, the least first."""

    @property
    def cost_without_best(self) -> float:
        """What is lost without its best value, even if the other knobs adapt."""
        return list(self.losses.values())[1]


def knobs_of(record: Record) -> list[Knob]:
    """Those that were timed at two values or more, the most important first."""
    times = {canonical(each.config): each.time for each in record.measurements}
    best: defaultdict[str, dict[str, float]] = defaultdict(dict)
    timed = [(times.get(canonical(m.same_as or m.config)), m.config) for m in record.measurements]
    ranked = sorted(((us, config) for us, config in timed if us), key=lambda pair: pair[0])
    for us, config in ranked:
        for name, value in config.items():
            best[name].setdefault(show(value), us / ranked[0][0])
    knobs = [Knob(name, losses) for name, losses in best.items() if len(losses) > 1]
    return sorted(knobs, key=lambda knob: -knob.cost_without_best)


@dataclass(frozen=True)
class Drop:
    cause: str
    count: int
    example: Measurement


def drops_of(record: Record) -> list[Drop]:
    """The configs that have no time, grouped by reasons that differ only in their numbers."""
    groups: defaultdict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for each in record.measurements:
        if each.status != "ok":
            wording = "" if each.same_as else re.sub(r"-?\d[\d,.]*|nan", "", each.reason)
            groups[each.status, wording].append(each)
    drops = [Drop(STATUSES.get(s, s), len(group), group[0]) for (s, _), group in groups.items()]
    return sorted(drops, key=lambda drop: -drop.count)
