"""What the decorator returns, and its fast path: from a call's arguments to a known config."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import triton
from torch.compiler import is_dynamo_compiling

from autotune.runtime.device import current_target
from autotune.runtime.offer import prune
from autotune.runtime.probe import Probe, probe
from autotune.runtime.signatures import Signer, summary
from autotune.runtime.subject import Call, Candidate, Launcher
from autotune.runtime.trace import REHEARSING
from autotune.runtime.tuner import Tuner
from autotune.targets import Target, target_named

MAX_REMEMBERED_CALLS = 2**12

BY_SERIAL: "WeakValueDictionary[str, TunedKernel]" = WeakValueDictionary()
"""A compiled graph can refer to a kernel only by a string: a number might be made symbolic."""

Interceptor = Callable[[Tuner, Call], Candidate | None]

_Known = tuple[triton.Config, Launcher]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
_serials = itertools.count()


@contextmanager
def calls_intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """Let `interceptor` choose the config of every tuned call, or return None to skip the call."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


class Tuned:
    """Not a subclass of Triton's `Autotuner`, which `torch.compile` would race by itself."""

    def __init__(self, tuner: Tuner) -> None:
        subject, options = tuner.subject, tuner.options
        functools.update_wrapper(self, subject.function, updated=())  # type: ignore[arg-type]
        self.tuner = tuner
        self.fn = subject.fn
        self.base_fn = subject.function
        self.arg_names = subject.parameters
        self.keys = options.key
        self.space = options.space
        self._repeated: dict[Hashable, _Known] = {}
        """Calls by their exact numbers, which is quick to work out."""
        self._alike: dict[Hashable, _Known] = {}
        """Calls by what matters about them, for when a seed or an offset keeps changing."""
        self._latest: triton.Config | None = None
        self._thread = threading.local()
        self._exact = {*options.key, *subject.constexprs}
        if options.space is not None:
            self._exact.update(*(rule.reads for rule in options.space.rules))
        if options.prune_configs_by:
            self._exact.update(subject.parameters)
        # A kernel is told its sizes and strides as numbers. Only host code can ask a tensor.
        has_host_code = subject.kernel is None or bool(subject.heuristics)
        self.dispatch = self._dispatcher(Signer(subject.parameters, self._exact, has_host_code))

    @property
    def best_config(self) -> triton.Config | None:
        """The config of this thread's last call, or of any thread's if this one has made none."""
        return getattr(self._thread, "latest", self._latest)

    @property
    def configs(self) -> list[triton.Config]:
        """The list that was given, or all that a space allows on the current GPU."""
        return self.space.configs() if self.space else list(self.tuner.options.configs)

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
        call = self.tuner.subject.call(args, kwargs, grid)
        return probe(self.tuner, call, target_named(target or current_target()), limit, knobs)

    def _dispatcher(self, signer: Signer) -> Callable[..., Any]:
        """Every launch comes through here, so a repeated call costs one lookup and little else.

        It is a closure because a method's attribute lookups show in a launch's host time.
        """
        recall, interceptor, thread = self._repeated.get, _interceptor.get, self._thread

        def dispatch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                from autotune.runtime.dynamo import traced_call

                return traced_call(self, args, kwargs, grid)
            signature = signer.sign(args, kwargs)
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
        subject = self.tuner.subject
        named = [*itertools.zip_longest(subject.parameters[: len(args)], args), *kwargs.items()]
        likeness = (len(args), *[(n, summary(value, n in self._exact)) for n, value in named])
        interceptor = _interceptor.get()
        if interceptor is None and (known := self._alike.get(likeness)):
            return _remember(self._repeated, signature, known)
        call, lasts = subject.call(args, kwargs, grid), False
        candidate: Candidate | None
        if REHEARSING.get():
            offer = self.tuner.offer(call)
            candidate = offer.candidate(offer.domain.start)
        elif interceptor is not None:
            with calls_intercepted(None):
                candidate = interceptor(self.tuner, call)
        else:
            candidate, lasts = self.tuner.serve(call)
        if candidate is None:
            return None
        known = candidate.config, subject.launcher(candidate, call)
        if lasts:
            _remember(self._repeated, signature, _remember(self._alike, likeness, known))
        return known


def _remember(calls: dict[Hashable, _Known], signature: Hashable, known: _Known) -> _Known:
    if len(calls) >= MAX_REMEMBERED_CALLS:
        calls.clear()
    calls[signature] = known
    return known


class TunedKernel(Tuned):
    def __init__(self, tuner: Tuner) -> None:
        super().__init__(tuner)
        self.serial = f"{tuner.subject.name}#{next(_serials)}"
        BY_SERIAL[self.serial] = self
        # What `torch.compile` needs to work out a grid for any config, as plain data.
        self.defaults = tuner.subject.defaults
        self.choices = tuner.options.choices(self.defaults)
        self.inner_heuristics = tuner.subject.heuristics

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
        subject, options = self.tuner.subject, self.tuner.options
        call = subject.call(args, kwargs, grid)
        if self.space is None:
            configs = prune(subject, options, call, options.configs)
            candidates = [subject.candidate(config, current_target()) for config in configs]
        else:
            offer = self.tuner.offer(call)
            candidates = [offer.candidate(offer.domain.start)]
        return [self.fn.warmup(*args, grid=grid, **kwargs, **each.options) for each in candidates]


class TunedFunction(Tuned):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(None, *args, **kwargs)
