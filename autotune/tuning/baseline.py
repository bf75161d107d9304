"""What the user runs today: one config, a function of the call, or a table by size."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import triton

from autotune.errors import InputError, unknown
from autotune.space.keys import aiters_entry, is_number
from autotune.targets import KNOBS

AnyConfig: TypeAlias = triton.Config | Mapping[str, Any]
Baseline: TypeAlias = AnyConfig | Mapping[Any, AnyConfig] | Callable[..., AnyConfig | None]

_ENTRY = re.compile(r"(M_LEQ_|M_GEQ_)?(\d+)|any")
"""vLLM's and SGLang's tables name sizes, and aiter's name bounds."""


def as_function(baseline: Baseline, sizes: Sequence[str]) -> Callable[..., AnyConfig | None]:
    """Takes a call's arguments by name. A table is read by the first of `sizes`."""
    if callable(baseline):
        return baseline
    if (table := _table(baseline)) is None:
        return lambda: baseline
    if not sizes:
        raise InputError("a baseline table needs a size to go by: name one in key=")

    def look_up(**arguments: Any) -> AnyConfig | None:
        if not is_number(size := arguments[sizes[0]]):
            raise InputError(f"a baseline table goes by {sizes[0]}, which is no number")
        return _entry_for(table, size)

    parameter = inspect.Parameter(sizes[0], inspect.Parameter.KEYWORD_ONLY)
    look_up.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
    return look_up


def configs_in(baseline: Baseline) -> list[Any]:
    """Those that are known before any call."""
    if callable(baseline):
        return []
    return [baseline] if (table := _table(baseline)) is None else list(table.values())


def check_config(config: object, axes: Mapping[str, Any], knobs: Collection[str] | None) -> None:
    """`axes` has a value of each tuned name. `knobs` may be set, or anything if it is None."""
    values = config.all_kwargs() if isinstance(config, triton.Config) else config
    if not isinstance(values, Mapping):
        raise InputError(f"a baseline must be a config, a function or a table, not {config!r}")
    for name, value in values.items():
        if not isinstance(name, str) or (knobs is not None and name not in {*knobs, "pre_hook"}):
            raise InputError(f"the baseline has an {unknown('knob', name, knobs or axes)}")
        takes_number = is_number(axes.get(name)) or name in KNOBS
        if takes_number and isinstance(value, str | Mapping):
            raise InputError(f"the baseline's {name} is {value!r}, which is no number")
    if (own := axes.keys() - KNOBS) and own.isdisjoint(values):
        raise InputError(f"the baseline sets none of {', '.join(sorted(own))}")


def _table(baseline: object) -> dict[str, AnyConfig] | None:
    if not isinstance(baseline, Mapping):
        return None
    table = {str(name): entry for name, entry in baseline.items() if name != "triton_version"}
    if not any(map(_ENTRY.fullmatch, table)):
        return None
    if strays := [name for name in table if not _ENTRY.fullmatch(name)]:
        raise InputError(f"the baseline table has an entry {strays[0]!r}, which is no size")
    return table


def _entry_for(table: Mapping[str, AnyConfig], size: float) -> AnyConfig | None:
    """As the table's owner reads it: the nearest size, or the tightest bound that holds."""
    if sizes := [name for name in table if name.isdecimal()]:
        return table[min(sizes, key=lambda name: abs(size - int(name)))]
    # A table does not say which of aiter's kernels it is for, so every bound that it has counts.
    bounds = sorted(int(name.rpartition("_")[2]) for name in table if name != "any")
    return table.get(aiters_entry(table, size, bounds) or "")
