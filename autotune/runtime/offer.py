"""The configs on offer to one call, whether they come from a space or from a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from autotune.errors import InputError
from autotune.fingerprint import fingerprint
from autotune.runtime.options import Options
from autotune.runtime.subject import Call, Candidate, Subject
from autotune.space.domain import Domain
from autotune.space.list_domain import ListDomain
from autotune.space.rules import LAUNCH_RULES
from autotune.space.space import list_points, to_config
from autotune.space.values import Point
from autotune.targets import Target


@dataclass(frozen=True)
class Offer:
    subject: Subject
    call: Call
    target: Target
    domain: Domain
    listed: Mapping[Point, triton.Config]
    """The user's own `Config` objects, which carry hooks that no store could hold."""

    def candidate(self, point: Point) -> Candidate:
        config = self.listed.get(point) or to_config(point, self.target)
        return self.subject.candidate(config, self.target)

    def launch(self, candidate: Candidate) -> Any:
        call = self.call
        return self.subject.launcher(candidate, call)(call.args, call.kwargs, call.grid)


def make_offer(subject: Subject, options: Options, call: Call, target: Target) -> Offer:
    options.validate_call(subject, call)
    configs, regime = options.configs, None
    if options.space is not None:
        arguments = {n: v for n, v in call.named.items() if n not in options.tuned_names}
        domain = options.space.bind(target, arguments, subject.parameters)
        if not options.prune_configs_by:
            return Offer(subject, call, target, domain, {})
        # Triton's pruning callbacks can only be given a list.
        points = dict.fromkeys([domain.start, *list_points(domain)])
        configs, regime = [to_config(point, target) for point in points], domain.regime

    listed = {point_of(config): config for config in configs}
    kept = {point_of(c): c for c in prune(subject, options, call, configs)}
    reasons = {point: _unlaunchable(point, target) for point in kept}
    reasons |= {point: "prune_configs_by" for point in listed if point not in kept}
    listing = ListDomain(listed, reasons, fingerprint((*options.prune_configs_by.items(),)), regime)
    return Offer(subject, call, target, listing, listed | kept)


def point_of(config: triton.Config) -> Point:
    values = config.all_kwargs()
    if values.get("num_ctas") == 1:
        del values["num_ctas"]
    return Point(values | ({"pre_hook": config.pre_hook} if config.pre_hook else {}))


def _unlaunchable(point: Point, target: Target) -> str | None:
    scope = {**target.facts, "num_warps": point.get("num_warps", 4)}
    return next((rule.name for rule in LAUNCH_RULES if not rule.holds(scope)), None)


def prune(
    subject: Subject, options: Options, call: Call, configs: Sequence[triton.Config]
) -> list[triton.Config]:
    """Apply `prune_configs_by` as Triton does: positional arguments in a dict, keywords apart."""
    kept = list(configs)
    positional = dict(zip(subject.parameters, call.args, strict=False))
    keywords = {"grid": call.grid, "warmup": False, **call.kwargs}
    if early_prune := options.prune_configs_by.get("early_config_prune"):
        kept = list(early_prune(kept, positional, **keywords) or ())
        if not kept:
            raise InputError(f"early_config_prune left {subject.name} no config")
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
