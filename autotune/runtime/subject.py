"""What is tuned, a kernel or a Python function that launches kernels, and one call of it."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import triton

from autotune.errors import InputError
from autotune.fingerprint import fingerprint
from autotune.runtime.compiler import triton_api
from autotune.runtime.tensors import tensors_in
from autotune.space.values import encode
from autotune.targets import KNOBS, Target

Launcher = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]
"""Takes a call's positional arguments, its keyword arguments and its grid."""


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    named: dict[str, Any]
    """Every argument by name, defaults included."""

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(
            found for name, value in self.named.items() for found in tensors_in(value, name)
        )

    def sizes(self, key: Iterable[str]) -> dict[str, Any]:
        """The key's values before bucketing, and the tensors' shapes."""
        keyed = [
            name for name in key if name in self.named and not any(tensors_in(self.named[name]))
        ]
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        return {name: encode(self.named[name]) for name in keyed} | shapes


@dataclass(frozen=True)
class Candidate:
    """A config as the user knows it, and as it is launched on this target."""

    config: triton.Config
    launched: triton.Config
    options: dict[str, Any]


class Subject(ABC):
    tunable: Collection[str] | None = None
    """The names that a config may set, if they can be known."""
    kernel: Any = None
    heuristics: dict[str, Callable[[Any], Any]]

    def __init__(self, fn: Any, function: Any) -> None:
        self.fn = fn
        self.function = function
        self.name: str = function.__name__
        parameters = inspect.signature(function).parameters
        self.parameters = list(parameters)
        self.defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self.constexprs = {n for n, p in parameters.items() if "constexpr" in str(p.annotation)}

    @cached_property
    def code(self) -> str:
        """Read at the first call, when the helpers below the kernel have been defined."""
        return fingerprint(self.fn)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = None) -> Call:
        if len(args) > len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, not {len(args)}")
        named = self.defaults | dict(zip(self.parameters, args, strict=False)) | kwargs
        return Call(args, kwargs, grid, named)

    def candidate(self, config: triton.Config, target: Target) -> Candidate:
        launched = copy.copy(config)
        launched.kwargs = {
            name: value
            for name, value in config.kwargs.items()
            if name in self.parameters or not target.lacks(name)
        }
        if target.lacks("maxnreg"):
            launched.maxnreg = None
        return Candidate(config, launched, launched.all_kwargs())

    def hook_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], candidate: Candidate
    ) -> dict[str, Any]:
        positional = dict(zip(self.parameters, args, strict=False))
        return {**positional, **kwargs, **candidate.config.all_kwargs()}

    def launcher(self, candidate: Candidate, call: Call) -> Launcher:
        """Launches a candidate, for calls that pass their arguments as `call` does."""
        launch, hook = self._launcher(candidate, call), candidate.config.pre_hook
        if hook is None:
            return launch

        def hooked(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
            hook(self.hook_arguments(args, kwargs, candidate))
            return launch(args, kwargs, grid)

        return hooked

    @abstractmethod
    def _launcher(self, candidate: Candidate, call: Call) -> Launcher: ...


class Kernel(Subject):
    """A jit function, perhaps inside `triton.heuristics`."""

    def __init__(self, fn: Any) -> None:
        self.kernel = fn
        self.heuristics = {}
        while not inspect.isfunction(self.kernel.fn):
            self.heuristics |= getattr(self.kernel, "values", {})
            self.kernel = self.kernel.fn
        super().__init__(fn, self.kernel.fn)
        options = KNOBS | triton_api.compiler_options()
        self.tunable = [*self.parameters, *sorted(options)]
        # A parameter that is also a compiler option reaches the compiler only as a keyword.
        positional = self.parameters[: self.function.__code__.co_argcount]
        self._positional = {*positional} - options - {*self.heuristics}

    def candidate(self, config: triton.Config, target: Target) -> Candidate:
        candidate = super().candidate(config, target)
        if config.num_ctas == 1 and not self.heuristics and "num_ctas" not in self.parameters:
            del candidate.options["num_ctas"]  # The default, and each option slows every launch.
        return candidate

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        fn, options, tail = self.fn, dict(candidate.options), []
        # Triton binds positional arguments faster than keywords.
        for name in self.parameters[len(call.args) :]:
            if name not in options or name not in self._positional:
                break
            tail.append(options.pop(name))
        return lambda args, kwargs, grid: fn.run(
            *args, *tail, grid=grid, warmup=False, **kwargs, **options
        )


class Function(Subject):
    """A Python function that is handed each config as its `config` argument."""

    def __init__(self, fn: Any) -> None:
        parameters = inspect.signature(fn).parameters
        if "config" not in parameters:
            raise InputError(
                f"{fn.__name__} needs a `config` parameter to be tuned as a function; "
                "if it is a kernel, put @triton.jit below @autotune"
            )
        kinds = [parameter.kind for parameter in parameters.values()]
        after = kinds[list(parameters).index("config") + 1 :]
        if (
            inspect.Parameter.VAR_POSITIONAL in kinds
            or inspect.Parameter.POSITIONAL_OR_KEYWORD in after
        ):
            raise InputError(f"{fn.__name__} must name its positional parameters, before `config`")
        super().__init__(fn, fn)
        self.parameters.remove("config")
        self.defaults.pop("config", None)

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        return lambda args, kwargs, grid: self.fn(*args, **kwargs, config=candidate.launched)
