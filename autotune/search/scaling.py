"""How a config's time changes with the problem's sizes, judged by its grid alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.search.experience import Experience
from autotune.search.features import Features


def time_ratios(
    axes: Mapping[str, Sequence[Any]], before: Experience, after: Experience
) -> list[float]:
    """For two problems whose examples are the same configs.

    A kernel that is bound by each CU's speed takes as long as its waves, and one that is bound by
    memory as long as its programs. Which it is is not known, so the estimate lies between them.
    """
    if not before.examples:
        return []
    loads = Features(axes, [after, before]).loads()
    new, old = np.split(np.sqrt(loads * np.ceil(loads)), 2)
    return [*map(float, new / old)]
