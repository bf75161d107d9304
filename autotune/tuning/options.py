"""These have moved to `tunable`."""

from typing import Any

from autotune.tuning.tunable import Baseline, Options, Reference, deprecated_timer, names_read

__all__ = ["Baseline", "Options", "Reference", "deprecated_timer", "names_read"]


def as_function(baseline: Baseline, sizes: list[str]) -> Any:
    return Options(baseline=baseline, key=sizes).baseline_function
