"""What code outside this package reads from a tuned kernel.

Programs read and edit the attributes of Triton's tuner: `cache`, `configs`, `keys` and
`configs_timings`. `Attributes` keeps those up to date, and notices edits. `torch.compile` reads a
`Traceable`, which is made ahead of time because Dynamo cannot trace our other classes.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import triton

from autotune.programs import fork_safe_lock
from autotune.space.space import Space
from autotune.space.values import canonical, distinct, text_of
from autotune.store.records import Record, now
from autotune.tuning.call import BoundCall
from autotune.tuning.tunable import Call, Launcher, Tunable

CacheKey = tuple[Hashable, ...]

_REPLACED = object()


@dataclass
class CacheSlot:
    """What `cache` is known to hold under one key."""

    key: CacheKey | None
    """None for a list of one config, which Triton never caches."""
    config: triton.Config | None = None
    is_pinned: bool = False
    """Whether the program put the config there."""
    cleared: str | None = None
    """When the program was last seen to have removed a config from there."""


class Attributes:
    def __init__(self, owner: Any) -> None:
        """`owner` is the object that the program holds."""
        self._owner = owner
        self._slots: dict[CacheKey, CacheSlot] = {}
        self._lock = fork_safe_lock()

    def accept(self, tunable: Tunable) -> None:
        """Take the attributes as they are now to be those of `tunable`."""
        self._keys = copy.copy(self._owner.keys)
        self._configs = None if tunable.options.space else copy.copy(self._owner.configs)

    def edits(self) -> dict[str, Any]:
        """Return the decorator's options that the program has changed since they were accepted."""
        owner, edits = self._owner, dict[str, Any]()
        if owner.keys != self._keys:
            edits["key"] = list(owner.keys)
        if not isinstance(getattr(owner, "space", None), Space) and owner.configs != self._configs:
            edits |= {"configs": list(owner.configs), "space": None}
        return edits

    def slot_for(self, tunable: Tunable, call: Call) -> CacheSlot:
        """Return a call's slot, brought up to date with any edit to `cache`."""
        if len(tunable.options.configs) == 1:
            return CacheSlot(None)
        key = _cache_key(tunable, call)
        with self._lock:
            slot = self._slots.setdefault(key, CacheSlot(key))
            if (held := _held(self._owner.cache, key)) is not slot.config:
                slot.config = _REPLACED  # So that each call which relied on it is looked up again.
                cleared = now() if held is None else slot.cleared
                slot = self._slots[key] = CacheSlot(key, held, held is not None, cleared)
        return slot

    def publish(self, slot: CacheSlot, config: triton.Config) -> None:
        with self._lock:
            if slot.key is not None and slot.config is not _REPLACED:
                self._owner.cache[slot.key] = slot.config = config

    def watch(self, slot: CacheSlot, config: triton.Config) -> Callable[[], bool]:
        """Return a test of whether all that led to `config` is unedited. Every launch runs it."""
        owner, key, keys, configs = self._owner, slot.key, self._keys, self._configs
        values = vars(config) | {"kwargs": dict(config.kwargs)}
        return lambda: (
            (key is None or _held(owner.cache, key) is slot.config)
            and owner.keys == keys
            and (configs is None or (owner.configs == configs and config.__dict__ == values))
        )


def _held(cache: Any, key: CacheKey) -> triton.Config | None:
    """Ask as Triton asks, since a program's own kind of cache may answer for keys that it lacks."""
    return cache[key] if key in cache else None  # noqa: SIM401


def _cache_key(tunable: Tunable, call: Call) -> CacheKey:
    """Return Triton's key: the key's values, then the dtypes. A bucket stands for its values."""
    passed = dict(zip(tunable.parameters, call.args, strict=False)) | call.kwargs
    passed = {name: value for name, value in passed.items() if name in tunable.parameters}
    options = tunable.options
    values = [options.bucket_of(name, passed[name]) for name in options.key if name in passed]
    dtypes = [str(value.dtype) for value in passed.values() if hasattr(value, "dtype")]
    return (*map(_key_part, values), *dtypes)


def _key_part(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):  # The cache must not keep it alive.
        return tuple(value.shape)
    if isinstance(value, tuple | list):
        return tuple(map(_key_part, value))
    return None if value is None else hashable(value)


def hashable(value: Any) -> Hashable:
    """Return the value, or its text if it has no hash or is hashed by identity.

    An object that is made anew for each call would otherwise never be recognised.
    """
    hasher: object = type(value).__hash__
    return text_of(value) if hasher in (None, object.__hash__) else value


def timings_of(bound: BoundCall, record: Record) -> dict[triton.Config, list[float]]:
    """Return `configs_timings`: each config's median, 20th and 80th percentile, in milliseconds."""
    samples = {canonical(passed.config): passed.us for passed in record.with_status("ok")}
    timings = {}
    for measurement in record.measurements:
        if (point := bound.find(measurement.config)) is not None:
            us = samples.get(canonical(measurement.same_as or measurement.config))
            ms = (np.quantile(us, [0.5, 0.2, 0.8]) / 1e3).tolist() if us else [math.inf] * 3
            timings[bound.config(point)] = ms
    return timings


BY_SERIAL: "WeakValueDictionary[str, Traceable]" = WeakValueDictionary()
"""A compiled graph can refer to a kernel only by a string: a number might be made symbolic."""

_serials = itertools.count()


class Traceable:
    """A tuned kernel as the plain data that `torch.compile` needs to work out any config's grid."""

    def __init__(self, tunable: Tunable, dispatch: Callable[..., Any]) -> None:
        self.tunable, self.dispatch = tunable, dispatch
        self.arg_names, self.defaults = tunable.parameters, tunable.defaults
        self.is_kernel = tunable.kernel is not None
        self.heuristics = tunable.heuristics
        self.choices = {name: self._values(name) for name in sorted(tunable.options.tuned_names)}
        self.starts: list[Launcher] = []
        """A function's start config for each traced call, to find the shapes of its results."""
        self.serial = f"{tunable.name}#{next(_serials)}"
        BY_SERIAL[self.serial] = self

    def _values(self, name: str) -> list[Any]:
        """Return the values that a tuned name can take, its parameter's default included."""
        options = self.tunable.options
        values = options.space.values_of(name) if options.space else []
        values += [config[name] for config in options.known_configs if name in config]
        return distinct(values + ([self.defaults[name]] if name in self.defaults else []))
