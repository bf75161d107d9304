"""Binds a call to a backend, finds the configs that are open to it there, and names its problem.

Those configs are the call's *domain*: what is left of the user's list or space after the target's
limits, the space's rules and Triton's `prune_configs_by` have been applied to these arguments.

The *problem* is the identity under which results are stored. It holds all that could change which
config wins or is correct: the key, the tensors' dtypes and layouts, the arguments that select code,
the code itself, the GPU, Triton and the timer.
"""

import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import triton
from triton.runtime.errors import AutotunerError, OutOfResources

from autotune.checking.tensors import is_leaf, layout_of, tensor_of, tensors_in, walk
from autotune.checking.trial_memory import HostState
from autotune.device.backend import Backend
from autotune.device.timing import CustomTimer, GraphTimer
from autotune.device.triton_api import as_triton_error, compiler_switches
from autotune.errors import InputError, unknown_name
from autotune.fingerprint import fingerprint, methods
from autotune.programs import fork_safe_lock
from autotune.space.domain import (
    CONFIG_FIELDS,
    Domain,
    ListDomain,
    ProductDomain,
    list_points,
    to_config,
)
from autotune.space.rules import LAUNCH_RULES
from autotune.space.values import Data, Point, changes, encode, is_number, show_value
from autotune.store.records import Problem
from autotune.tables import parse_value
from autotune.targets import KNOBS, MAX_THREADS, Target, Work
from autotune.tuning.tunable import (
    Call,
    Candidate,
    Hook,
    Launcher,
    Options,
    Tunable,
    call_by_name,
    edited_config,
)

_PRUNED = "prune_configs_by"
_PRUNING = fork_safe_lock()


@dataclass(frozen=True)
class BoundCall:
    tunable: Tunable
    call: Call
    backend: Backend
    domain: Domain
    listed: Mapping[Point, triton.Config]
    """The user's own `Config` objects, which carry hooks that no store could hold."""
    baseline: Point | None = None
    """The config that the user runs today. It may lie outside the domain."""
    defers_checks: bool = False
    """Whether a check must wait for another call, as it must if a server made up the inputs."""
    dry_runs: dict[Point, Any] = field(default_factory=dict, init=False, compare=False)
    """Builders share their dry runs here, since several look at a config before it serves."""
    _launchers: dict[Candidate, Launcher] = field(default_factory=dict, init=False, compare=False)

    @property
    def options(self) -> Options:
        return self.tunable.options

    @property
    def sizes(self) -> dict[str, Any]:
        return self.call.sizes(self.options.key)

    @property
    def baseline_data(self) -> Data | None:
        return None if self.baseline is None else self.baseline.data

    @property
    def can_check(self) -> bool:
        """Whether a config can be checked on this call. A graph's inputs have no values yet."""
        return not (self.defers_checks or self.backend.is_capturing())

    @property
    def has_choice(self) -> bool:
        """With only one config, a program's call is neither tuned nor looked up."""
        domain = self.domain
        points = {*islice(domain.allowed(domain.around(domain.start)), 2), self.baseline}
        return len(points - {None}) != 1

    @property
    def work(self) -> Work:
        """The flops and bytes that `work=` gives. By default each tensor is moved once."""
        if self.options.work is None:
            return Work(bytes=sum(tensor.nbytes for tensor in self.call.tensors.values()))
        work: Work = call_by_name(self.options.work, self.call.arguments)
        return work

    def snapshot(self) -> HostState:
        """Save the attributes and random generators that running this call could change."""
        tunable, options = self.tunable, self.options
        hooks = [options.pre_hook, options.post_hook]
        hooks += [config.pre_hook for config in self.listed.values()]
        may_draw = tunable.has_host_code or options.reference or any(hooks)
        generators = self.backend.generators() if may_draw else []
        arguments = tuple(self.call.arguments.values())
        return HostState(arguments, tunable.function, tunable.names, generators)

    def with_arguments(self, values: Mapping[str, Any]) -> "BoundCall":
        """Return the same call with some of its arguments replaced by name."""
        call = self.call
        args = tuple(map(values.get, self.tunable.parameters, call.args))
        kwargs = {name: values.get(name, value) for name, value in call.kwargs.items()}
        return replace(self, call=self.tunable.call(args, kwargs, call.grid))

    def find(self, config: Data) -> Point | None:
        """Return the baseline or the allowed point that a stored config stands for."""
        return self.baseline if config == self.baseline_data else self.domain.find(config)

    def is_outside(self, point: Point) -> bool:
        """Return whether a point is a baseline that the domain does not hold."""
        return point == self.baseline and self.domain.find(point.data) != point

    def config(self, point: Point) -> triton.Config:
        return self.listed.get(point) or to_config(point, self.backend.target)

    def candidate(self, point: Point) -> Candidate:
        return self.tunable.candidate(self.config(point), self.backend.target)

    def unlaunchable(self) -> dict[Point, OutOfResources]:
        """Return the listed configs with too many threads, and what Triton would raise for each."""
        errors = {}
        for point, config in self.listed.items():
            threads = (config.num_warps or 0) * self.backend.target.wave_size
            if threads > MAX_THREADS and self.domain.rejection(point) != _PRUNED:
                errors[point] = OutOfResources(threads, MAX_THREADS, "threads")
        return errors

    def launch(self, candidate: Candidate) -> Any:
        call, launchers = self.call, self._launchers
        if candidate not in launchers:  # Making the launcher must not be part of a timed launch.
            launchers[candidate] = self.tunable.launcher(candidate, call)
        return launchers[candidate](call.args, call.kwargs, call.grid)

    def launch_between_hooks(self, candidate: Candidate) -> Any:
        """Launch between the decorator's `pre_hook` and `post_hook`, as Triton's trials do."""
        self.call_hook(self.options.pre_hook, candidate)
        try:
            result = self.launch(candidate)
        except Exception as error:
            self.call_hook(self.options.post_hook, candidate, exception=error)
            raise
        self.call_hook(self.options.post_hook, candidate, exception=None)
        return result

    def call_hook(self, hook: Hook | None, candidate: Candidate, **more: object) -> None:
        if hook is not None:
            hook(self.tunable.hook_arguments(self.call.args, self.call.kwargs, candidate), **more)


def bind(tunable: Tunable, call: Call, backend: Backend) -> BoundCall:
    tunable.refuse_tuned_arguments(call)
    bound = _bind_domain(tunable, call, backend)
    return bound if tunable.options.baseline is None else _with_baseline(bound)


def _bind_domain(tunable: Tunable, call: Call, backend: Backend) -> BoundCall:
    options, target = tunable.options, backend.target
    configs, regime = tunable.configs_for(call), None
    if options.space is not None:
        named = {
            name: call.arguments[name] for name in call.arguments if name not in options.tuned_names
        }
        product = options.space.bind(target, named, tunable.parameters)
        if not options.prune_configs_by:
            return BoundCall(tunable, call, backend, product, {})
        # Triton's pruning callbacks can only be given a list.
        points = dict.fromkeys([product.start, *list_points(product)])
        configs, regime = [to_config(point, target) for point in points], product.regime

    listed = {point_of(config): config for config in configs}
    kept = {point_of(config): config for config in prune(tunable, call, configs)}
    reasons = {point: _broken_launch_rule(point, target) for point in kept}
    reasons |= {point: _PRUNED for point in listed if point not in kept}
    pruners = fingerprint(tuple(options.prune_configs_by.items()))
    domain = ListDomain(listed, reasons, pruners, regime)
    bound = BoundCall(tunable, call, backend, domain, kept | listed)
    if all(reasons.values()):
        error = InputError(f"no config is left for this call: {next(iter(reasons.values()))}")
        raise as_triton_error(error, bound.unlaunchable().values())
    return bound


def _with_baseline(bound: BoundCall) -> BoundCall:
    config = call_by_name(bound.options.baseline_function, bound.call.arguments)
    if config is None:
        return bound
    bound.options.validate_baseline(config, bound.tunable.knobs)
    if not isinstance(config, triton.Config):
        config = to_config(Point(config), bound.backend.target)
    point = point_of(config)
    in_domain = bound.domain.find(point.data)
    if in_domain is not None and point_of(bound.config(in_domain)) == point:
        return replace(bound, baseline=in_domain)
    return replace(bound, listed={**bound.listed, point: config}, baseline=point)


def with_config(bound: BoundCall, typed: Mapping[str, str] | None) -> BoundCall:
    """Restrict a call to the config that `--config` names, which is then `domain.start`.

    The knobs that are left out come from the allowed config nearest the start that has the named
    values, or else from the start. A value need not be on its axis, but a space's rules must hold.
    """
    if typed is None:
        return bound
    domain, start = bound.domain, bound.domain.start
    named = Point({name: _typed_value(bound, name, text) for name, text in typed.items()})
    point, listed = Point({**start, **named}), dict(bound.listed)
    if isinstance(domain, ProductDomain):
        free = [axis for axis in domain.axes if axis not in named]
        near = (Point({**other, **named}) for other in domain.around(start, free))
        point = next(domain.allowed(near), point)
        broken = domain.rejection(point)
    else:
        alike = (other for other in domain.points() if not changes(other.data, named.data))
        point = next(alike, point)
        broken = domain.rejection(point) if point in listed else None
        if point not in listed:
            fields = {name: named[name] for name in named if name in CONFIG_FIELDS}
            listed[point] = edited_config(bound.config(start), **fields)
            listed[point].kwargs |= {name: named[name] for name in named if name not in fields}
    if broken := broken or _broken_launch_rule(point, bound.backend.target):
        raise InputError(f"--config: {broken!r} rules out {point} for {bound.tunable.name}")
    only = ListDomain([point], {point: None}, "--config", domain.regime)
    return replace(bound, domain=only, listed=listed, baseline=None)


def _typed_value(bound: BoundCall, name: str, text: str) -> Any:
    """Return the axis's value that is shown as `text`, or else a new one of the same kind."""
    axes = bound.domain.axes
    if name not in axes and name not in KNOBS:
        raise InputError(f"--config: {unknown_name('knob', name, sorted({*axes, *KNOBS}))}")
    shown = {show_value(encode(value)): value for value in axes.get(name, ())}
    if text in shown:
        return shown[text]
    value = parse_value(text)
    kinds = {int} if name in KNOBS else {type(other) for other in shown.values()}
    if type(value) not in kinds and not (float in kinds and is_number(value)):
        examples = ", ".join(shown) or "whole numbers"
        raise InputError(f"--config: {name} takes values such as {examples}, not {text!r}")
    return value


def point_of(config: triton.Config) -> Point:
    values = config.all_kwargs()
    if values.get("num_ctas") == 1:
        del values["num_ctas"]
    return Point(values | ({"pre_hook": config.pre_hook} if config.pre_hook else {}))


def _broken_launch_rule(point: Point, target: Target) -> str | None:
    scope = {**target.facts, "num_warps": point.get("num_warps", 4)}
    return next((rule.name for rule in LAUNCH_RULES if not rule.holds(scope)), None)


def prune(tunable: Tunable, call: Call, configs: Sequence[triton.Config]) -> list[triton.Config]:
    """Apply `prune_configs_by` as Triton does: positional arguments in a dict, keywords apart."""
    kept, pruners = list(configs), tunable.options.prune_configs_by
    positional = dict(zip(tunable.parameters, call.args, strict=False))
    keywords = {"grid": call.grid, "warmup": False, **call.kwargs}
    if early_prune := pruners.get("early_config_prune"):
        with _edits_undone(configs):  # It gets the user's own objects, which it may tell apart.
            kept = list(map(edited_config, early_prune(kept, positional, **keywords) or ()))
        if not kept:
            error = InputError(f"early_config_prune left {tunable.name} no config")
            raise as_triton_error(error, [AutotunerError()])
    if estimate := pruners.get("perf_model"):
        top_k = pruners.get("top_k", 1.0)
        if isinstance(top_k, float) and 0 < top_k <= 1:
            top_k = max(1, int(len(configs) * top_k))
        if not isinstance(top_k, int) or top_k < 1:
            raise InputError(f"top_k must be a count, or a share up to 1.0, not {top_k!r}")
        if len(kept) > top_k:
            kept.sort(key=lambda config: estimate(**positional, **keywords, **config.all_kwargs()))
            del kept[top_k:]
    return kept


@contextmanager
def _edits_undone(configs: Sequence[triton.Config]) -> Iterator[None]:
    """Some pruners edit the configs in place, which must not reach other calls."""
    with _PRUNING:
        saved = [(config, dict(vars(config)), dict(config.kwargs)) for config in configs]
        try:
            yield
        finally:
            for config, fields, kwargs in saved:
                vars(config).update(fields)
                if config.kwargs != kwargs:
                    config.kwargs.clear()
                    config.kwargs.update(kwargs)


def problem_of(bound: BoundCall, variant: str | None = None) -> Problem:
    tunable, call, target = bound.tunable, bound.call, bound.backend.target
    timer = CustomTimer.name if bound.options.do_bench else bound.backend.timer_name
    return Problem(
        kernel=tunable.name,
        key={name: _key_value(name, bound) for name in bound.options.key if name in call.arguments},
        regime=bound.domain.regime,
        operands={path: layout_of(tensor) for path, tensor in call.tensors.items()},
        constants=dict(_constants(bound)),
        code=tunable.code,
        check=bound.options.check_digest,
        device=target.name,
        arch=target.arch,
        cu_count=target.cu_count,
        triton=triton.__version__,
        timer=GraphTimer.name if bound.options.graph_calls else timer,
        switches=(compiler_switches() if bound.backend.compiles else None) or None,
        variant=variant,
    )


def _key_value(name: str, bound: BoundCall) -> Any:
    """Return a key argument's bucket or value. Tensors give their shapes."""
    value = bound.options.bucket_of(name, bound.call.arguments[name])
    tensors = tensors_in(value, name, bound.call.attributes_read).values()
    return [list(tensor.shape) for tensor in tensors] or encode(value)


def _constants(bound: BoundCall) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of all that selects code, however deep in an argument it lies."""
    call, options = bound.call, bound.options
    for name, argument in call.arguments.items():
        has_tensors = bool(call.tensors_of(name))
        is_ours_to_set = name in options.tuned_names and name not in call.kwargs
        if is_ours_to_set or (name in options.key and not has_tensors):
            continue
        is_compiled_in = name in bound.tunable.compiled_in
        if call.is_data(argument) and not is_compiled_in:
            continue
        if argument is None or (name in bound.tunable.constexprs and not has_tensors):
            yield name, encode(argument)
            continue
        for path, value in walk(argument, name, call.attributes_read, call.source_strings):
            if _selects_code(value) and (is_compiled_in or not call.is_data(value)):
                yield path, encode(value)
            elif isinstance(value, functools.partial):
                yield path, {"function": "partial", "code": fingerprint(value)}
            elif not is_leaf(value):
                for method, function in methods(type(value), call.attributes_read).items():
                    yield f"{path}.{method}", encode(function)


def _selects_code(value: Any) -> bool:
    """Flags, names, dtypes and functions select code. Numbers and tensors are data."""
    if isinstance(value, enum.Enum):
        return True
    if not is_leaf(value) or tensor_of(value) is not None:
        return False
    data = encode(value)
    is_named = isinstance(data, dict) and data.keys().isdisjoint({"object", "float"})
    return is_named or isinstance(data, bool | str)
