"""Why a search dropped configs."""

import re
from collections import defaultdict
from dataclasses import dataclass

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
