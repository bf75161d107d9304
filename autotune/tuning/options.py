"""The decorator's arguments, checked once against what they decorate."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.testing

from autotune.checking.checker import RETURNED, Tolerance
from autotune.errors import InputError, advise, one_line, unknown
from autotune.fingerprint import fingerprint
from autotune.search.descent import Budget
from autotune.space.keys import Bucket, bucket_function, is_number
from autotune.space.space import Space
from autotune.targets import Work
from autotune.tuning.baseline import AnyConfig, Baseline, as_function, check_config, configs_in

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
