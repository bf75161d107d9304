"""What the decorator returns, and its fast path: from a call's arguments to a known config."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import triton
from torch import compiler
from torch.compiler import is_dynamo_compiling

from autotune.backends.current import current_backend, current_target
from autotune.backends.triton_api import LAUNCH_RECEIVER
from autotune.runtime.prediction import Prediction
from autotune.runtime.recheck import watched
from autotune.runtime.signatures import Signatures, summary
from autotune.runtime.traceable import Traceable
from autotune.runtime.tuner import Tuner
from autotune.targets import Target, target_named
from autotune.tuning.bound_call import bind, prune
from autotune.tuning.dry_run import INTERCEPTOR, calls_intercepted
from autotune.tuning.options import names_read
from autotune.tuning.probe import Probe, probe
from autotune.tuning.tunable import Launcher, Tunable

MAX_REMEMBERED_CALLS = 2**12

_Known = tuple[triton.Config, Launcher]


class Tuned:
    """Not a subclass of Triton's `Autotuner`, which `torch.compile` would tune by itself."""

    traceable: Traceable | None = None

    def __init__(self, tunable: Tunable) -> None:
        options = tunable.options
        functools.update_wrapper(self, tunable.function, updated=())  # type: ignore[arg-type]
        self.tunable = tunable
        self.tuner = Tuner()
        self.fn = tunable.fn
        self.base_fn = tunable.function
        self.arg_names = tunable.parameters
        self.keys = options.key
        self.space = options.space
        self._repeated: dict[Hashable, _Known] = {}
        """Calls by their exact numbers, which is quick to work out."""
        self._alike: dict[Hashable, _Known] = {}
        """Calls by what matters about them, for when a seed or an offset keeps changing."""
        self._latest: triton.Config | None = None
        self._thread = threading.local()
        self._exact = {*options.key, *tunable.constexprs}
        if options.space is not None:
            self._exact.update(*(rule.reads for rule in options.space.rules))
        if options.prune_configs_by:
            self._exact.update(tunable.parameters)
        self._exact.update(names_read(options.baseline_function, tunable.parameters))
        # A kernel is told its sizes and strides as numbers. Only host code can ask a tensor.
        self.dispatch = self._dispatcher(
            Signatures(tunable.parameters, self._exact, tunable.has_host_code, self._summary)
        )

    @property
    def best_config(self) -> triton.Config | None:
        """The config of this thread's last call, or of any thread's if this one has made none."""
        return getattr(self._thread, "latest", self._latest)

    @property
    def configs(self) -> Sequence[triton.Config]:
        """The list that was given, or all that a space allows on the current GPU."""
        return self.space.configs() if self.space else list(self.tunable.options.configs)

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

    def predict(self, *args: Any, grid: Any = (1,), **kwargs: Any) -> Prediction:
        """The stored winner for a call, or else the model's pick. Nothing compiles or runs."""
        call = self.tunable.call(args, kwargs, grid)
        return self.tuner.predict(bind(self.tunable, call, current_backend()))

    def _summary(self, value: Any, exact: bool) -> Hashable:
        return summary(value, exact, self.tunable.names)

    def _dispatcher(self, signatures: Signatures) -> Callable[..., Any]:
        """Every launch comes through here, so a repeated call costs one lookup and little else.

        It is a closure because a method's attribute lookups show in a launch's host time.
        """
        recall, interceptor, thread = self._repeated.get, INTERCEPTOR.get, self._thread

        def dispatch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Dynamo skips a frame that names no part of torch and is passed no tensor, as a
            # method's may be. It would then compile our own code, frame by frame.
            if compiler.is_dynamo_compiling():
                from autotune.runtime.dynamo import traced_call

                return traced_call(self.traceable, self.dispatch, args, kwargs, grid)
            signature = signatures.sign(args, kwargs)
            known = recall(signature)
            if known is None or interceptor() is not None:
                known = self._choose(args, kwargs, grid, signature)
                if known is None:
                    return None
            config, launch = known
            thread.latest = self._latest = config
            return launch(args, kwargs, grid)

        return dispatch

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, signature: Hashable
    ) -> _Known | None:
        tunable = self.tunable
        if interceptor := INTERCEPTOR.get():
            with calls_intercepted(None):
                candidate = interceptor(tunable, call := tunable.call(args, kwargs, grid))
            return (candidate.config, tunable.launcher(candidate, call)) if candidate else None
        named = [*itertools.zip_longest(tunable.parameters[: len(args)], args), *kwargs.items()]
        likeness = (len(args), *[(n, self._summary(v, n in self._exact)) for n, v in named])
        if known := self._alike.get(likeness):
            return _remember(self._repeated, signature, known)
        call = tunable.call(args, kwargs, grid)
        with LAUNCH_RECEIVER.set(None):  # This may be a call within another's trial.
            answer = self.tuner.serve(tunable, call, current_backend())
        launch = tunable.launcher(answer.candidate, call)
        if answer.to_recheck is not None:
            launch = watched(launch, tunable, answer.to_recheck, self._dispatch_afresh)
        known = answer.candidate.config, launch
        if answer.lasts:
            _remember(self._repeated, signature, _remember(self._alike, likeness, known))
        return known

    def _dispatch_afresh(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        self._repeated.clear()
        self._alike.clear()
        return self.dispatch(grid, *args, **kwargs)


def _remember(calls: dict[Hashable, _Known], signature: Hashable, known: _Known) -> _Known:
    if len(calls) >= MAX_REMEMBERED_CALLS:
        calls.clear()
    calls[signature] = known
    return known


class TunedKernel(Tuned):
    def __init__(self, tunable: Tunable) -> None:
        super().__init__(tunable)
        self.traceable = Traceable(tunable, self.dispatch)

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
            configs = prune(tunable, call, tunable.options.configs)
            candidates = [tunable.candidate(config, backend.target) for config in configs]
        else:
            bound = bind(tunable, call, backend)
            candidates = [bound.candidate(bound.domain.start)]
        return [self.fn.warmup(*args, grid=grid, **kwargs, **each.options) for each in candidates]


class TunedFunction(Tuned):
    def __init__(self, tunable: Tunable) -> None:
        super().__init__(tunable)
        scope = self.base_fn.__qualname__.rpartition(".")[0]
        is_in_class = bool(scope) and not scope.endswith("<locals>")
        self._is_method = is_in_class or self.arg_names[:1] == ["self"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(None, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A method is bound. A function that a class only keeps as an attribute is not."""
        return MethodType(self, instance) if self._is_method and instance is not None else self
