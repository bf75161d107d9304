"""The decorator's arguments, checked once against what they decorate.

What the user runs today: one config, a function of the call, or a table by size.
"""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
import triton
import triton.testing

from autotune.checking.checker import RETURNED, Tolerance
from autotune.errors import InputError, advise, one_line, unknown
from autotune.fingerprint import fingerprint
from autotune.search.descent import Budget
from autotune.space.keys import Bucket, aiters_entry, bucket_function, is_number
from autotune.space.space import Space
from autotune.targets import KNOBS, Work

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


Reference = Callable[..., Mapping[str, torch.Tensor] | torch.Tensor]


@dataclass(frozen=True)
class Options:
    configs: Sequence[triton.Config] = ()
    space: Space | None = None
    key: Sequence[str] = ()
    buckets: Mapping[str, Bucket] = field(default_factory=dict)
    budget: Budget | None = None
    reference: Reference | None = None
    check: bool | Sequence[str] = True
    tolerance: Tolerance = None
    isolate: bool = False
    work: Callable[..., Work] | None = None
    baseline: Baseline | None = None
    static: bool = False
    prune_configs_by: Mapping[str, Any] = field(default_factory=dict)
    reset_to_zero: Sequence[str] = ()
    restore_value: Sequence[str] = ()
    pre_hook: Callable[..., object] | None = None
    post_hook: Callable[..., object] | None = None
    do_bench: Callable[..., Any] | None = None
    graph_calls: int = 0
    """If set, what is timed is the replay of a graph of this many calls."""
    in_place: bool = False
    """Whether trials write the call's own tensors, so that two calls can be timed on one memory."""

    @functools.cached_property
    def bucket_functions(self) -> dict[str, Callable[[Any], Any]]:
        return {name: bucket_function(name, bucket) for name, bucket in self.buckets.items()}

    def bucket_of(self, name: str, value: Any) -> Any:
        """The value itself, for a name with no buckets."""
        if (bucket := self.bucket_functions.get(name)) is None:
            return value
        try:
            return bucket(value)
        except Exception as error:
            raise InputError(f"cannot bucket {name}={value!r}: {one_line(error)}") from error

    @functools.cached_property
    def tuned_names(self) -> set[str]:
        if self.space is not None:
            return set(self.space.axis_names)
        return {name for config in self.configs for name in config.kwargs}

    @functools.cached_property
    def baseline_function(self) -> Callable[..., AnyConfig | None]:
        if self.baseline is None:
            return lambda: None
        sizes = sorted([*self.buckets, *self.key], key=lambda name: name != "M")
        return as_function(self.baseline, sizes)

    def check_baseline(self, config: object, knobs: Collection[str] | None) -> None:
        if self.space is None:
            axes = {name: value for each in self.configs for name, value in each.kwargs.items()}
        else:
            axes = {name: self.space.values_of(name)[0] for name in self.space.axis_names}
        check_config(config, axes, knobs)

    @property
    def tries_all(self) -> bool:
        return self.space is None if self.budget is None else self.budget == Budget()

    @property
    def protected(self) -> list[str]:
        return [*self.reset_to_zero, *self.restore_value]

    @functools.cached_property
    def check_digest(self) -> str:
        chosen = self.check if isinstance(self.check, bool) else tuple(self.check)
        is_named = isinstance(self.tolerance, Mapping)
        tolerance = (*sorted(self._tolerances.items()),) if is_named else self.tolerance
        return fingerprint((self.reference, chosen, tolerance))

    @property
    def _tolerances(self) -> Mapping[str, float | None]:
        return self.tolerance if isinstance(self.tolerance, Mapping) else {RETURNED: self.tolerance}

    def validate(self, name: str, parameters: list[str], knobs: Collection[str] | None) -> None:
        """`knobs` are the names that a config may set, if they can be known."""
        if self.space is not None:
            if not isinstance(self.space, Space):
                raise InputError("space= takes a Space; Space.load(path) reads one from YAML")
            if self.configs:
                raise InputError("give configs= or space=, not both")
            self.space.check_names(parameters, knobs)
        elif not all(isinstance(config, triton.Config) for config in self.configs):
            raise InputError("configs= takes a list of triton.Config")
        elif knobs is not None:
            _require("knob", sorted(self.tuned_names), knobs)
        for keyed in self.key:
            if keyed not in parameters:
                # Triton 3.6 ignores such names, and widely used kernels depend on that.
                advise(f"{name}: key has an {unknown('argument', keyed, parameters)}")
        _require("key in buckets=", list(self.bucket_functions), self.key)
        _require("argument", self.protected, parameters)
        if not isinstance(self.check, bool):
            _require("output", self.check, [*parameters, RETURNED])
        pruners = ("early_config_prune", "perf_model", "top_k")
        _require("field of prune_configs_by", list(self.prune_configs_by), pruners)
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise InputError("budget= takes a number of configs, or a Budget")
        _require("output", list(self._tolerances), [*parameters, RETURNED])
        for tolerance in self._tolerances.values():
            if tolerance is not None and not (is_number(tolerance) and tolerance >= 0):
                raise InputError(f"tolerance= takes a relative error, not {tolerance!r}")
        if self.reference is not None and self.check is False:
            raise InputError("reference= would be ignored with check=False")
        for config in [] if self.baseline is None else configs_in(self.baseline):
            self.check_baseline(config, knobs)


def _require(what: str, names: Sequence[str], known: Any) -> None:
    for name in names:
        if name not in known:
            raise InputError(unknown(what, name, known))


def deprecated_timer(
    warmup: float | None, rep: float | None, use_cuda_graph: bool
) -> Callable[..., Any] | None:
    """The `do_bench` that Triton's deprecated timing arguments stand for."""
    if warmup is None and rep is None and not use_cuda_graph:
        return None
    message = "warmup, rep and use_cuda_graph are deprecated; without them tuning is much sooner"
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    rep = 100 if rep is None else rep
    if use_cuda_graph:
        return functools.partial(triton.testing.do_bench_cudagraph, rep=rep)
    warmup = 25 if warmup is None else warmup
    return functools.partial(triton.testing.do_bench, warmup=warmup, rep=rep)


def names_read(function: Callable[..., Any], names: Collection[str]) -> list[str]:
    """Those of the names that a function has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if takes_any or name in parameters]


def call_by_name(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a function with those of the arguments that it has parameters for."""
    for name, each in inspect.signature(function).parameters.items():
        is_required = each.default is each.empty and each.kind is not each.VAR_KEYWORD
        if is_required and each.kind is not each.VAR_POSITIONAL and name not in arguments:
            label = getattr(function, "__name__", "a function")
            raise InputError(f"{label} asks for an {unknown('argument', name, arguments)}")
    return function(**{name: arguments[name] for name in names_read(function, arguments)})
