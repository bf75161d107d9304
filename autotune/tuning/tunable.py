"""What is tuned, a kernel or a Python function that launches kernels, and one call of it."""

import copy
import functools
import inspect
import itertools
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import triton

from autotune.checking.tensors import tensor_of, tensors_in, walk
from autotune.device import triton_api
from autotune.errors import InputError
from autotune.fingerprint import (
    Code,
    Names,
    deep_fingerprint,
    definition,
    dotted_names,
    fingerprint,
    is_library,
)
from autotune.space.domain import CONFIG_FIELDS
from autotune.space.values import encode
from autotune.targets import KNOBS, Target
from autotune.tuning.options import Baseline as Baseline
from autotune.tuning.options import Options as Options
from autotune.tuning.options import Reference as Reference
from autotune.tuning.options import deprecated_timer as deprecated_timer
from autotune.tuning.options import names_read as names_read

Launcher = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]
"""Takes a call's positional arguments, its keyword arguments and its grid."""

_OUR_NEEDS = ("chardet", "cloudpickle", "filelock", "msgspec", "threadpoolctl")
"""The libraries that tuning a kernel calls, besides torch, Triton and numpy."""


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    named: dict[str, Any]
    """Every argument by name, defaults included."""
    names: Names
    """Those that the tuned code uses, and so the attributes that it can read."""
    words: Names | None = None
    """The text that is written in the tuned code. Other text is data, and is not stored."""

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments and all that they hold, by paths such as `xs[0]`."""
        walks = (walk(value, name, self.names, self.words) for name, value in self.named.items())
        return dict(itertools.chain(*walks))

    def stored_path(self, path: str) -> str:
        """What `values` calls a path that spells out its keys."""
        return dict(zip(replace(self, words=None).values, self.values, strict=False)).get(
            path, path
        )

    def is_data(self, value: Any) -> bool:
        return isinstance(value, str) and self.words is not None and value not in self.words

    def redacted(self, message: str) -> str:
        """Without the caller's text, which an error of the tuned code may quote."""
        for text in filter(self.is_data, self.values.values()):
            message = (
                re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "...", message) if text else message
            )
        return message

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        found = ((path, tensor_of(value)) for path, value in self.values.items())
        return {path: tensor for path, tensor in found if tensor is not None}

    def tensors_of(self, name: str) -> list[torch.Tensor]:
        return list(tensors_in(self.named[name], name, self.names).values())

    def sizes(self, key: Iterable[str]) -> dict[str, Any]:
        """The key's values before bucketing, and the tensors' shapes."""
        keyed = [name for name in key if name in self.named and not self.tensors_of(name)]
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        return {name: encode(self.named[name]) for name in keyed} | shapes


@dataclass(frozen=True, eq=False)
class Candidate:
    """A config as the user knows it, and as it is launched on this target."""

    config: triton.Config
    launched: triton.Config
    options: dict[str, Any]


def changed(config: triton.Config, **fields: Any) -> triton.Config:
    """A copy that shares nothing editable. `copy.copy` alone drops a subclass's fields."""
    twin = copy.copy(config)
    vars(twin).update(vars(config), kwargs=dict(config.kwargs), **fields)
    return twin


@functools.lru_cache(maxsize=1024)
def constexprs_of(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters
    return frozenset(n for n, p in parameters.items() if "constexpr" in str(p.annotation))


class Tunable(ABC):
    """A kernel or a function, with the decorator's options."""

    knobs: Collection[str] | None = None
    """The names that a config may set, if they can be known."""
    launch_options: Collection[str] = ()
    kernel: Any = None
    heuristics: Mapping[str, Callable[[Any], Any]] = {}
    has_wrapper = False
    """Whether an object other than heuristics stands between the decorator and the kernel."""
    is_adopted = False
    """Whether it is under Triton's own tuner, and not our decorator."""

    def __init__(self, fn: Any, function: Any, options: Options) -> None:
        self.options = options
        self.fn = fn
        self.function = function
        self.name: str = function.__name__
        self.repeated_actions: set[tuple[int, ...]] = set()
        """The sequences of launches and operations that its host code makes on every run."""
        parameters = inspect.signature(function).parameters
        self.parameters = list(parameters)
        self.defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self.constexprs = constexprs_of(function)

    def with_options(self, **changes: Any) -> "Tunable":
        twin = copy.copy(self)
        twin.options = replace(self.options, **changes)
        twin.options.validate(self.name, self.parameters, self.knobs)
        return twin

    @cached_property
    def _code(self) -> Code:
        """Read at the first call, when the helpers below the kernel have been defined."""
        return deep_fingerprint(self.fn)

    @cached_property
    def shallow_code(self) -> str:
        """As release 0.1 read it, without the code in containers and objects."""
        return fingerprint(self.fn)

    @property
    def code(self) -> str:
        return self._code.digest

    @property
    def caches(self) -> list[Any]:
        """The functions under `lru_cache` that its code reaches."""
        return self._code.caches

    @property
    def names(self) -> Names:
        """A kernel reads no object's attributes. Only host code can."""
        return self._code.names if self.has_host_code else frozenset()

    @property
    def compiled_in(self) -> Collection[str]:
        """The parameters whose strings become part of the code, and so are no data."""
        return self.constexprs

    @property
    def has_host_code(self) -> bool:
        return self.kernel is None or bool(self.heuristics) or self.has_wrapper

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = None) -> Call:
        if len(args) > len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, not {len(args)}")
        named = self.defaults | dict(zip(self.parameters, args, strict=False)) | kwargs
        return Call(args, kwargs, grid, named, self.names, self._code.words)

    def must_raise(self, error: Exception) -> bool:
        """Whether the program's own code raised it, where Triton's tuner would pass it on."""
        if not self.is_adopted or isinstance(error, triton.TritonError | torch.OutOfMemoryError):
            return False
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            package = str(frame.f_globals.get("__name__", "autotune")).partition(".")[0]
            if package == "autotune" or not (is_library(package) or package in _OUR_NEEDS):
                return package != "autotune"
        return False

    def configs_for(self, call: Call) -> list[triton.Config]:
        return [self.as_called(config, call) for config in self.options.configs]

    def as_called(self, config: triton.Config, call: Call) -> triton.Config:
        """A launch option that the call passes, such as `num_warps`, replaces the config's."""
        passed = {name: call.kwargs[name] for name in self.launch_options if name in call.kwargs}
        return changed(config, **passed) if passed else config

    def refuse_tuned_arguments(self, call: Call) -> None:
        tuned = self.options.tuned_names
        if self.kernel is not None:  # A config also sets its launch options, if only by default.
            configs = self.options.configs or [triton.Config({})]
            tuned = tuned.union(*(config.all_kwargs() for config in configs))
        keywords = call.kwargs.keys() - {*(() if self.options.space else self.launch_options)}
        if clashes := tuned & {*keywords, *self.parameters[: len(call.args)]}:
            raise InputError(f"{', '.join(sorted(clashes))} is tuned, so a call cannot pass it")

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


class Kernel(Tunable):
    """A jit function, perhaps inside `triton.heuristics`."""

    knobs: Collection[str]
    launch_options = CONFIG_FIELDS
    heuristics: dict[str, Callable[[Any], Any]]

    def __init__(self, fn: Any, options: Options) -> None:
        if options.static:
            raise InputError("static= is for a Python function; a kernel has no host code to skip")
        self.kernel = fn
        self.heuristics, self.has_inner_tuner = {}, False
        while not inspect.isfunction(self.kernel.fn):
            self.has_inner_tuner |= isinstance(self.kernel, triton.runtime.Autotuner)
            self.heuristics |= getattr(self.kernel, "values", {})
            self.has_wrapper |= type(self.kernel) is not triton.runtime.Heuristics
            self.kernel = self.kernel.fn
        super().__init__(fn, self.kernel.fn, options)
        compiler_options = KNOBS | triton_api.compiler_options()
        self.knobs = [*self.parameters, *sorted(compiler_options)]
        # A parameter that is also a compiler option reaches the compiler only as a keyword.
        positional = self.parameters[: self.function.__code__.co_argcount]
        self._positional = {*positional} - compiler_options - {*self.heuristics}
        options.validate(self.name, self.parameters, self.knobs)

    @cached_property
    def compiled_in(self) -> Collection[str]:
        tree = definition(self.function, getattr(self.kernel, "src", None))
        if tree is None or self.has_host_code:
            return self.parameters
        return {name for name, *_ in dotted_names(tree)}

    @property
    def _has_hooks(self) -> bool:
        """Hooks and wrappers see how the arguments are passed, so that must be Triton's way."""
        return self.has_wrapper or bool(getattr(self.kernel, "pre_run_hooks", None))

    def candidate(self, config: triton.Config, target: Target) -> Candidate:
        candidate = super().candidate(config, target)
        if self.heuristics or self._has_hooks:  # They may read any option.
            return candidate
        # Each option slows every launch, so those that only repeat a default are left out.
        defaults = triton_api.default_knobs(target)
        options = {
            name: value
            for name, value in candidate.options.items()
            if name in self.parameters or name not in defaults or value != defaults[name]
        }
        return replace(candidate, options=options)

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        """Spells the call out, by position where it can: Triton binds keywords more slowly."""
        passed = [f"args[{index}]" for index in range(len(call.args))]
        named = {name: f"kwargs[{name!r}]" for name in call.kwargs}
        named |= {name: f"option_{index}" for index, name in enumerate(candidate.options)}
        for name in self.parameters[len(call.args) :]:
            if name not in named or name not in self._positional or self._has_hooks:
                break
            passed.append(named.pop(name))
        passed += ["grid=grid", "warmup=False"]
        for name, value in named.items():  # An unknown keyword may be any text.
            passed.append(f"{name}={value}" if name in self.knobs else f"**{{{name!r}: {value}}}")
        make = _launcher_maker(", ".join(passed), len(candidate.options))
        return make(self.fn, *candidate.options.values())


@functools.lru_cache(maxsize=1024)
def _launcher_maker(arguments: str, options: int) -> Callable[..., Launcher]:
    closed = ", ".join(f"option_{index}" for index in range(options))
    source = f"lambda fn, {closed}: lambda args, kwargs, grid: fn.run({arguments})"
    return eval(compile(source, "<autotune launch>", "eval"), {})  # type: ignore[no-any-return]


class Function(Tunable):
    """A Python function that is handed each config as its `config` argument."""

    def __init__(self, fn: Any, options: Options) -> None:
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
        if options.static and inspect.Parameter.VAR_KEYWORD in kinds:
            raise InputError(f"{fn.__name__} must name all its parameters to be static")
        super().__init__(fn, fn, options)
        self.parameters.remove("config")
        self.defaults.pop("config", None)
        options.validate(self.name, self.parameters, self.knobs)

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        return lambda args, kwargs, grid: self.fn(*args, **kwargs, config=candidate.launched)
