"""`@autotune`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import triton

from autotune.errors import InputError
from autotune.runtime.tuned import TunedFunction, TunedKernel
from autotune.search.descent import Budget
from autotune.space.keys import Bucket
from autotune.space.space import Space
from autotune.targets import Work
from autotune.tuning.baseline import Baseline
from autotune.tuning.options import Options, Reference, deprecated_timer
from autotune.tuning.tunable import Function, Kernel


def autotune(
    configs: Iterable[triton.Config] | None = None,
    key: Iterable[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Space | None = None,
    buckets: Mapping[str, Bucket] | None = None,
    budget: Budget | int | None = None,
    reference: Reference | None = None,
    check: bool | Iterable[str] = True,
    tolerance: float | Mapping[str, float] | None = None,
    isolate: bool = False,
    work: Callable[..., Work] | None = None,
    baseline: Baseline | None = None,
    static: bool = False,
) -> Callable[[Any], Any]:
    """Tune a jit kernel, or a Python function with a `config` parameter, on its first call.

    The arguments up to `cache_results` are those of `triton.autotune`. Results are always stored,
    and trials leave the caller's tensors as they were, whether or not those are named.

    Args:
        space: What to search, in place of `configs`.
        buckets: For names in `key`, `"pow2"`, a list of upper bounds or a function. The values in
            one bucket share a winner.
        budget: A number of configs, or a `Budget`. By default a list is tried whole, and a space
            is given up to 100 configs. A larger budget goes on from the stored search.
        reference: Takes the call's arguments by name and returns `{argument name: expected}`.
            Without it, configs are checked against each other.
        check: The outputs to compare, or False to compare none.
        tolerance: The relative error to allow, in place of the one that the dtypes suggest.
            A mapping gives one for each named output.
        isolate: Try each config's first launch in another process, to survive an illegal access
            or an endless kernel. Starting that process takes a few seconds.
        work: Takes the call's arguments by name and returns its `Work`, for rates and as a guard
            against impossible times.
        baseline: What you run today: a config, a function from the call's arguments to a config,
            or `{size: config}`. It is always timed, and stays unless the winner beats it.
        static: Promise that a Python function's launches follow from its arguments' numbers,
            shapes, strides and dtypes alone. A hit then repeats them without running its code.
    """
    if callable(configs) or hasattr(configs, "run"):
        raise InputError("autotune takes arguments: write @autotune(space=..., key=[...])")
    if isinstance(configs, Space):
        configs, space = None, configs
    options = Options(
        configs=list(configs or ()) or ([triton.Config({})] if space is None else []),
        space=space,
        key=_names(key),
        buckets=buckets or {},
        budget=Budget(budget) if isinstance(budget, int) else budget,
        reference=reference,
        check=check if isinstance(check, bool) else _names(check),
        tolerance=tolerance,
        isolate=isolate,
        work=work,
        baseline=baseline,
        static=static,
        prune_configs_by=prune_configs_by or {},
        reset_to_zero=_names(reset_to_zero),
        restore_value=_names(restore_value),
        pre_hook=pre_hook,
        post_hook=post_hook,
        do_bench=deprecated_timer(warmup, rep, use_cuda_graph) or do_bench,
    )

    def decorate(fn: Any) -> TunedKernel | TunedFunction:
        if inspect.isfunction(fn):
            return TunedFunction(Function(fn, options))
        if hasattr(fn, "run") and hasattr(fn, "fn"):
            return TunedKernel(Kernel(fn, options))
        raise InputError(f"autotune decorates a jit kernel or a Python function, not {fn!r}")

    return decorate


def _names(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
