"""Which knobs mattered, by a record's measurements."""

from collections import defaultdict
from dataclasses import dataclass

from autotune.space.values import canonical, show
from autotune.store.records import Record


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
