"""`@autotune`, and the objects that it returns.

A `TunedKernel` is launched as `kernel[grid](...)`, and a `TunedFunction` is called. Both pass each
call to their `Dispatcher`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import triton
from torch.compiler import is_dynamo_compiling

from autotune.device.backend import current_backend, current_target
from autotune.errors import InputError
from autotune.runtime.attributes import CacheKey
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.lookup import Policy
from autotune.runtime.resolve import resolve
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.space.values import Bucket
from autotune.store.store import Store
from autotune.targets import Target, Work, target_named
from autotune.tuning.call import bind, prune
from autotune.tuning.probe import Probe, probe
from autotune.tuning.tunable import (
    Baseline,
    Options,
    Reference,
    Tunable,
    TunableFunction,
    TunableKernel,
    deprecated_timer,
    edited_config,
)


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
    and after tuning your tensors hold what one launch of the winner leaves, named or not.

    Args:
        space: What to search, in place of `configs`.
        buckets: For names in `key`, `"pow2"`, a list of upper bounds or a function. The values in
            one bucket share a winner.
        budget: A number of configs, or a `Budget`. By default a space gets up to 100 configs. A
            list is tried whole, except configs that would spill heavily. A larger budget goes on
            from the stored search.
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
            return TunedFunction(TunableFunction(fn, options))
        if hasattr(fn, "run") and hasattr(fn, "fn"):
            return TunedKernel(TunableKernel(fn, options))
        raise InputError(f"autotune decorates a jit kernel or a Python function, not {fn!r}")

    return decorate


def _names(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Tuned:
    """A tuned kernel or function. It has the attributes of Triton's tuner, and is no subclass."""

    def __init__(self, tunable: Tunable) -> None:
        options = tunable.options
        functools.update_wrapper(self, tunable.function, updated=())  # type: ignore[arg-type]
        self.fn = tunable.fn
        self.base_fn = tunable.function
        self.arg_names = tunable.parameters
        self.space = options.space
        self._configs: Sequence[triton.Config] = list(options.configs)
        self.keys = list(options.key)
        self.cache: dict[CacheKey, triton.Config] = {}
        self.configs_timings: dict[triton.Config, list[float]] = {}
        self.reset_to_zero = list(options.reset_to_zero)
        self.restore_value = list(options.restore_value)
        self._dispatcher = Dispatcher(tunable, self)
        self.dispatch = self._dispatcher.dispatch

    @property
    def tunable(self) -> Tunable:
        self._dispatcher.take_edits()
        return self._dispatcher.tunable

    @property
    def best_config(self) -> triton.Config | None:
        return self._dispatcher.best_config

    @property
    def configs(self) -> Sequence[triton.Config]:
        """The list of configs, which may be edited, or all that a space allows on this GPU."""
        return self._configs if self.space is None else self.space.configs()

    @configs.setter
    def configs(self, configs: Sequence[triton.Config]) -> None:
        self._configs, self.space = configs, None
        self._dispatcher.take_edits()

    def probe(
        self,
        *args: Any,
        grid: Any = (1,),
        target: str | Target | None = None,
        limit: int | None = None,
        knobs: bool = False,
        **kwargs: Any,
    ) -> Probe:
        """Compile the configs for `target` and run nothing. CPU or meta tensors will do."""
        call = self.tunable.call(args, kwargs, grid)
        return probe(self.tunable, call, target_named(target or current_target()), limit, knobs)

    def predict(self, *args: Any, grid: Any = (1,), **kwargs: Any) -> triton.Config:
        """Return the config that a frozen call would try first. Nothing is compiled or launched.

        Its `lookup` says where it came from: "predicted", a "hit", and so on.
        """
        bound = bind(self.tunable, self.tunable.call(args, kwargs, grid), current_backend())
        choice = resolve(bound, Store(), Policy("predict"), self._dispatcher.cached)
        return edited_config(bound.config(choice.point), lookup=choice.lookup)


class TunedKernel(Tuned):
    def __init__(self, tunable: Tunable) -> None:
        super().__init__(tunable)
        options, pruning = tunable.options, tunable.options.prune_configs_by
        # `torch.library.wrap_triton` reads these while it traces.
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model = pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.user_defined_pre_hook = options.pre_hook is not None
        self.user_defined_post_hook = options.post_hook is not None
        self.use_cuda_graph = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`wrap_triton` insists on Triton's `Autotuner`, so torch is told that this is one.

        Dynamo is not, which rules out a subclass: it would tune the kernel without us.
        """
        asker = sys._getframe(1).f_globals.get("__name__", "")
        insists = asker.startswith("torch.") and not asker.startswith("torch._dynamo")
        return triton.runtime.Autotuner if insists else type(self)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return functools.partial(self.dispatch, grid)
        return MethodType(self.dispatch, grid)  # The cheapest way to bind one argument.

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self.warmup(*args, grid=grid, **kwargs)
        return self.dispatch(grid, *args, **kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile every config of a list in this process, as Triton does, or a space's start."""
        tunable, backend = self.tunable, current_backend()
        call = tunable.call(args, kwargs, grid)
        if self.space is None:
            configs = prune(tunable, call, tunable.configs_for(call))
            candidates = [tunable.candidate(config, backend.target) for config in configs]
        else:
            bound = bind(tunable, call, backend)
            candidates = [bound.candidate(bound.domain.start)]
        warm_up = functools.partial(self.fn.warmup, *args, grid=grid, **kwargs)
        return [warm_up(**candidate.options) for candidate in candidates]


class TunedFunction(Tuned):
    def __init__(self, tunable: Tunable) -> None:
        super().__init__(tunable)
        scope = self.base_fn.__qualname__.rpartition(".")[0]
        is_in_class = bool(scope) and not scope.endswith("<locals>")
        self._is_method = is_in_class or self.arg_names[:1] == ["self"]

    def __call__(self, /, *args: Any, config: triton.Config | None = None, **kwargs: Any) -> Any:
        """A `config` is run as it is given, with no search and no check."""
        if config is None:
            return self.dispatch(None, *args, **kwargs)
        if not isinstance(config, triton.Config):
            raise InputError(f"config= takes a triton.Config, not {config!r}")
        if config.pre_hook is not None:
            config.pre_hook(self.tunable.call(args, kwargs).arguments | config.all_kwargs())
        return self.fn(*args, **kwargs, config=config)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind a method. A function that a class only keeps as an attribute is not bound."""
        return MethodType(self, instance) if self._is_method and instance is not None else self
