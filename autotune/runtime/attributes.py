"""The attributes of Triton's tuner that programs read and edit: `cache`, `configs` and `keys`."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from autotune.programs import new_lock
from autotune.runtime.signatures import hashable
from autotune.space.space import Space
from autotune.space.values import canonical
from autotune.store.records import Record, now
from autotune.tuning.call import BoundCall
from autotune.tuning.tunable import Call, Tunable

Key = tuple[Hashable, ...]

_REPLACED = object()


@dataclass
class Entry:
    """What `cache` is known to hold under one key."""

    key: Key | None
    """None for a list of one config, which Triton never caches."""
    config: triton.Config | None = None
    is_pinned: bool = False
    """Whether the program put it there."""
    cleared: str | None = None
    """When the program was last seen to have removed it."""


class Attributes:
    def __init__(self, owner: Any, tunable: Tunable) -> None:
        """`owner` is the object that the program holds."""
        self._owner = owner
        self._entries: dict[Key, Entry] = {}
        self._lock = new_lock()
        self.accept(tunable)

    def accept(self, tunable: Tunable) -> None:
        """Take the attributes as they are now to be those of `tunable`."""
        self._keys = copy.copy(self._owner.keys)
        self._configs = None if tunable.options.space else copy.copy(self._owner.configs)

    def edits(self) -> dict[str, Any]:
        """The decorator's options that the program has changed since they were accepted."""
        owner, edits = self._owner, dict[str, Any]()
        if owner.keys != self._keys:
            edits["key"] = list(owner.keys)
        if not isinstance(getattr(owner, "space", None), Space) and owner.configs != self._configs:
            edits |= {"configs": list(owner.configs), "space": None}
        return edits

    def entry_for(self, tunable: Tunable, call: Call) -> Entry:
        if len(tunable.options.configs) == 1:
            return Entry(None)
        key = _key_of(tunable, call)
        with self._lock:
            entry = self._entries.setdefault(key, Entry(key))
            if (held := _held(self._owner.cache, key)) is not entry.config:
                entry.config = _REPLACED  # So that each call which relied on it is looked up again.
                cleared = now() if held is None else entry.cleared
                entry = self._entries[key] = Entry(key, held, held is not None, cleared)
        return entry

    def publish(self, entry: Entry, config: triton.Config) -> None:
        with self._lock:
            if entry.key is not None and entry.config is not _REPLACED:
                self._owner.cache[entry.key] = entry.config = config

    def watch(self, entry: Entry, config: triton.Config) -> Callable[[], bool]:
        """Says whether all that led to `config` is unedited. Every launch asks."""
        owner, key, keys, configs = self._owner, entry.key, self._keys, self._configs
        values = vars(config) | {"kwargs": dict(config.kwargs)}
        return lambda: (
            (key is None or _held(owner.cache, key) is entry.config)
            and owner.keys == keys
            and (configs is None or (owner.configs == configs and config.__dict__ == values))
        )


def _held(cache: Any, key: Key) -> triton.Config | None:
    """Asked as Triton asks, since a program's own cache may answer for keys that it lacks."""
    return cache[key] if key in cache else None  # noqa: SIM401


def _key_of(tunable: Tunable, call: Call) -> Key:
    """Triton's: the key's values, then the dtypes. A bucket stands for its values."""
    passed = dict(zip(tunable.parameters, call.args, strict=False)) | call.kwargs
    passed = {name: value for name, value in passed.items() if name in tunable.parameters}
    names = [name for name in tunable.options.key if name in passed]
    dtypes = [str(value.dtype) for value in passed.values() if hasattr(value, "dtype")]
    return (*(_key_part(tunable.options.bucket_of(n, passed[n])) for n in names), *dtypes)


def _key_part(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):  # The cache must not keep it alive.
        return tuple(value.shape)
    if isinstance(value, tuple | list):
        return tuple(map(_key_part, value))
    return None if value is None else hashable(value)


def timings_of(bound: BoundCall, record: Record) -> dict[triton.Config, list[float]]:
    """As `configs_timings` has them: the median, 20th and 80th percentiles, in milliseconds."""
    samples = {canonical(m.config): m.us for m in record.measurements if m.status == "ok"}
    timings = {}
    for each in record.measurements:
        if (point := bound.find(each.config)) is not None:
            us = samples.get(canonical(each.same_as or each.config))
            ms = (np.quantile(us, [0.5, 0.2, 0.8]) / 1e3).tolist() if us else [math.inf] * 3
            timings[bound.config(point)] = ms
    return timings
