"""How a config's time changes with the problem's sizes, judged by its grid alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune.search.experience import Experience
from autotune.search.features import Features


class Slowdown(NamedTuple):
    """A config's time at another size, over its time at the one that was measured."""

    by_waves: float
    """If each CU's speed bounds the kernel."""
    by_programs: float
    """If the memory's does."""

    @property
    def likely(self) -> float:
        """Which of them bounds it is not known."""
        return math.sqrt(self.by_waves * self.by_programs)


def slowdowns(
    axes: Mapping[str, Sequence[Any]], before: Experience, after: Experience
) -> list[Slowdown]:
    """For two problems whose examples are the same configs."""
    if not before.examples:
        return []
    new, old = np.split(Features(axes, [after, before]).loads(), 2)
    return [*map(Slowdown, (np.ceil(new) / np.ceil(old)).tolist(), (new / old).tolist())]
