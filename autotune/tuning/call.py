"""One call, with its backend and the configs that are open to it there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import triton
from triton.runtime.errors import AutotunerError, OutOfResources

from autotune.checking.observer import HostState
from autotune.device.backend import Backend
from autotune.device.triton_api import also_tritons
from autotune.errors import InputError
from autotune.fingerprint import fingerprint
from autotune.programs import new_lock
from autotune.space.domain import Domain, ListDomain, list_points, to_config
from autotune.space.rules import LAUNCH_RULES
from autotune.space.values import Data, Point
from autotune.targets import MAX_THREADS, Target, Work
from autotune.tuning.options import Options, call_by_name
from autotune.tuning.tunable import Call, Candidate, Launcher, Tunable, changed

_PRUNED = "prune_configs_by"
_PRUNING = new_lock()


@dataclass(frozen=True)
class BoundCall:
    tunable: Tunable
    call: Call
    backend: Backend
    domain: Domain
    listed: Mapping[Point, triton.Config]
    """The user's own `Config` objects, which carry hooks that no store could hold."""
    baseline: Point | None = None
    """It may lie outside the domain."""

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
    def has_choice(self) -> bool:
        """With only one config, a program's call is neither tuned nor looked up."""
        domain = self.domain
        points = {*islice(domain.allowed(domain.around(domain.start)), 2), self.baseline}
        return len(points - {None}) != 1

    @property
    def work(self) -> Work:
        """As the decorator gives it, or else with each tensor moved once."""
        if self.options.work is None:
            return Work(bytes=sum(tensor.nbytes for tensor in self.call.tensors.values()))
        work: Work = call_by_name(self.options.work, self.call.named)
        return work

    @property
    def host_state(self) -> HostState:
        return self.snapshot()

    def snapshot(self) -> HostState:
        """Save the attributes and random generators that running this call could change."""
        tunable, options = self.tunable, self.options
        hooks = (options.pre_hook, options.post_hook, *(c.pre_hook for c in self.listed.values()))
        may_draw = tunable.has_host_code or options.reference or any(hooks)
        generators = self.backend.generators() if may_draw else []
        return HostState((*self.call.named.values(),), tunable.function, tunable.names, generators)

    def with_arguments(self, values: Mapping[str, Any]) -> "BoundCall":
        """The same call, with some of its arguments replaced by name."""
        call = self.call
        args = tuple(map(values.get, self.tunable.parameters, call.args))
        kwargs = {name: values.get(name, value) for name, value in call.kwargs.items()}
        return replace(self, call=self.tunable.call(args, kwargs, call.grid))

    def find(self, config: Data) -> Point | None:
        """The baseline or the allowed point that a stored config stands for."""
        return self.baseline if config == self.baseline_data else self.domain.find(config)

    def is_outside(self, point: Point) -> bool:
        return point == self.baseline and self.domain.find(point.data) != point

    def config(self, point: Point) -> triton.Config:
        return self.listed.get(point) or to_config(point, self.backend.target)

    def candidate(self, point: Point) -> Candidate:
        return self.tunable.candidate(self.config(point), self.backend.target)

    def unlaunchable(self) -> dict[Point, OutOfResources]:
        """The listed configs with too many threads, and what Triton would raise for each."""
        threads = {
            p: c.num_warps * self.backend.target.wave_size
            for p, c in self.listed.items()
            if c.num_warps
        }
        return {
            point: OutOfResources(count, MAX_THREADS, "threads")
            for point, count in threads.items()
            if count > MAX_THREADS and self.domain.rejection(point) != _PRUNED
        }

    def launch(self, candidate: Candidate) -> Any:
        call, launchers = self.call, self._launchers
        if candidate not in launchers:
            launchers[candidate] = self.tunable.launcher(candidate, call)
        return launchers[candidate](call.args, call.kwargs, call.grid)

    @cached_property
    def dry_runs(self) -> dict[Point, Any]:
        """Kept for its builders, several of which look at one config before it is served."""
        return {}

    @cached_property
    def _launchers(self) -> dict[Candidate, Launcher]:
        return {}


def bind(tunable: Tunable, call: Call, backend: Backend) -> BoundCall:
    tunable.refuse_tuned_arguments(call)
    bound = _bind_domain(tunable, call, backend)
    return bound if tunable.options.baseline is None else _with_baseline(bound)


def _with_baseline(bound: BoundCall) -> BoundCall:
    given = call_by_name(bound.options.baseline_function, bound.call.named)
    if given is None:
        return bound
    bound.options.check_baseline(given, bound.tunable.knobs)
    config = (
        given if isinstance(given, triton.Config) else to_config(Point(given), bound.backend.target)
    )
    point = point_of(config)
    near = bound.domain.find(point.data)
    if near is not None and point_of(bound.candidate(near).config) == point:
        return replace(bound, baseline=near)
    return replace(bound, listed={**bound.listed, point: config}, baseline=point)


def _bind_domain(tunable: Tunable, call: Call, backend: Backend) -> BoundCall:
    options, target = tunable.options, backend.target
    configs, regime = tunable.configs_for(call), None
    if options.space is not None:
        arguments = {n: v for n, v in call.named.items() if n not in options.tuned_names}
        product = options.space.bind(target, arguments, tunable.parameters)
        if not options.prune_configs_by:
            return BoundCall(tunable, call, backend, product, {})
        # Triton's pruning callbacks can only be given a list.
        points = dict.fromkeys([product.start, *list_points(product)])
        configs, regime = [to_config(point, target) for point in points], product.regime

    listed = {point_of(config): config for config in configs}
    kept = {point_of(config): config for config in prune(tunable, call, configs)}
    reasons = {point: _unlaunchable(point, target) for point in kept}
    reasons |= {point: _PRUNED for point in listed if point not in kept}
    domain = ListDomain(listed, reasons, fingerprint((*options.prune_configs_by.items(),)), regime)
    bound = BoundCall(tunable, call, backend, domain, kept | listed)
    if all(reasons.values()):
        error = InputError(f"no config is left for this call: {next(iter(reasons.values()))}")
        raise also_tritons(error, bound.unlaunchable().values())
    return bound


def point_of(config: triton.Config) -> Point:
    values = config.all_kwargs()
    if values.get("num_ctas") == 1:
        del values["num_ctas"]
    return Point(values | ({"pre_hook": config.pre_hook} if config.pre_hook else {}))


def _unlaunchable(point: Point, target: Target) -> str | None:
    scope = {**target.facts, "num_warps": point.get("num_warps", 4)}
    return next((rule.name for rule in LAUNCH_RULES if not rule.holds(scope)), None)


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


def prune(tunable: Tunable, call: Call, configs: Sequence[triton.Config]) -> list[triton.Config]:
    """Apply `prune_configs_by` as Triton does: positional arguments in a dict, keywords apart."""
    kept, options = list(configs), tunable.options
    positional = dict(zip(tunable.parameters, call.args, strict=False))
    keywords = {"grid": call.grid, "warmup": False, **call.kwargs}
    if early_prune := options.prune_configs_by.get("early_config_prune"):
        with _edits_undone(configs):  # It gets the user's own objects, which it may tell apart.
            kept = [*map(changed, early_prune(kept, positional, **keywords) or ())]
        if not kept:
            error = InputError(f"early_config_prune left {tunable.name} no config")
            raise also_tritons(error, [AutotunerError()])
    if model := options.prune_configs_by.get("perf_model"):
        top_k = options.prune_configs_by.get("top_k", 1.0)
        if isinstance(top_k, float) and 0 < top_k <= 1:
            top_k = max(1, int(len(configs) * top_k))
        if not isinstance(top_k, int) or top_k < 1:
            raise InputError(f"top_k must be a count, or a share up to 1.0, not {top_k!r}")
        if len(kept) > top_k:
            kept.sort(key=lambda config: model(**positional, **keywords, **config.all_kwargs()))
            del kept[top_k:]
    return kept
