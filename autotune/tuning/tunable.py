"""What is tuned: a jit kernel, or a Python function that launches kernels.

Both are a `Tunable`, which holds the decorator's `Options` and knows how to launch a config. A
`Call` is one set of arguments for it, and a `Candidate` is a config that is ready to launch.
"""

import copy
import functools
import inspect
import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import Parameter
from typing import Any, TypeAlias

import torch
import triton
import triton.testing

from autotune.checking.checker import RETURNED, Tolerance
from autotune.checking.tensors import tensor_of, tensors_in, walk
from autotune.device import triton_api
from autotune.errors import InputError, advise, describe_error, unknown_name
from autotune.fingerprint import (
    CodeSummary,
    Names,
    deep_fingerprint,
    definition,
    dotted_names,
    fingerprint,
    is_library,
)
from autotune.search.descent import Budget
from autotune.space import size_table
from autotune.space.domain import CONFIG_FIELDS
from autotune.space.space import Space
from autotune.space.values import Bucket, bucket_function, encode, is_number
from autotune.targets import KNOBS, Target, Work

AnyConfig: TypeAlias = triton.Config | Mapping[str, Any]
Baseline: TypeAlias = AnyConfig | Mapping[Any, AnyConfig] | Callable[..., AnyConfig | None]
"""What the user runs today: one config, a table of configs by size, or a function of the call."""
Reference = Callable[..., Mapping[str, torch.Tensor] | torch.Tensor]
Hook = Callable[..., object]
Launcher = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]
"""Launches one config, given a call's positional arguments, its keyword arguments and its grid."""

_DEPENDENCIES = ("chardet", "cloudpickle", "filelock", "msgspec", "threadpoolctl")
"""The libraries that tuning a kernel calls, besides torch, Triton and numpy."""


@dataclass(frozen=True)
class Options:
    """The arguments of `@autotune`, whose docstring explains them, and some for our own use."""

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
    pre_hook: Hook | None = None
    post_hook: Hook | None = None
    do_bench: Callable[..., Any] | None = None
    graph_calls: int = 0
    """If set, what is timed is the replay of a graph of this many calls."""
    in_place: bool = False
    """Whether trials write the call's own tensors, so that two calls can be timed on one memory."""
    trusts_baseline: bool = False
    """Whether the baseline is the reference too, and serves whenever no winner can."""
    named_knobs: Collection[str] = ()
    """The constexprs that `--knob` names. The program may depend on their values."""
    limit: Budget = field(default_factory=Budget)
    """Cuts short a search that has no `budget`. Unlike that, it need not be spent."""

    @property
    def has_reference(self) -> bool:
        return self.reference is not None or self.trusts_baseline

    @property
    def tries_all(self) -> bool:
        """Whether every config is timed, as a list's are unless there is a budget."""
        return self.space is None if self.budget is None else self.budget == Budget()

    @property
    def protected(self) -> list[str]:
        return [*self.reset_to_zero, *self.restore_value]

    @cached_property
    def tuned_names(self) -> set[str]:
        if self.space is not None:
            return set(self.space.axis_names)
        return {name for config in self.configs for name in config.kwargs}

    @cached_property
    def bucket_functions(self) -> dict[str, Callable[[Any], Any]]:
        return {name: bucket_function(name, bucket) for name, bucket in self.buckets.items()}

    def bucket_of(self, name: str, value: Any) -> Any:
        """Return the bucket of an argument's value, or the value itself if it has no buckets."""
        if (bucket := self.bucket_functions.get(name)) is None:
            return value
        try:
            return bucket(value)
        except Exception as error:
            raise InputError(f"cannot bucket {name}={value!r}: {describe_error(error)}") from error

    @cached_property
    def check_digest(self) -> str:
        """A digest of how outputs are checked, which is part of a problem's identity."""
        chosen = self.check if isinstance(self.check, bool) else tuple(self.check)
        if isinstance(self.tolerance, Mapping):
            return fingerprint((self.reference, chosen, tuple(sorted(self.tolerance.items()))))
        return fingerprint((self.reference, chosen, self.tolerance))

    @cached_property
    def baseline_function(self) -> Callable[..., AnyConfig | None]:
        """The baseline, in whichever form it was given, as a function of arguments by name."""
        baseline = self.baseline
        if callable(baseline):
            return baseline
        if (table := _as_size_table(baseline)) is None:
            return lambda: baseline
        if not (names := [*self.buckets, *self.key]):
            raise InputError("a baseline table needs a size to go by: name one in key=")
        name = "M" if "M" in names else names[0]

        def look_up(**arguments: Any) -> Any:
            if not is_number(arguments[name]):
                raise InputError(f"a baseline table goes by {name}, which is no number")
            return size_table.look_up(table, arguments[name])

        parameter = Parameter(name, Parameter.KEYWORD_ONLY)
        look_up.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
        return look_up

    @property
    def known_configs(self) -> list[Mapping[str, Any]]:
        """The values of the listed configs, and of the baseline's unless that is a function."""
        baselines = (_as_size_table(self.baseline) or {"": self.baseline}).values()
        values = (getattr(config, "kwargs", config) for config in (*self.configs, *baselines))
        return [config for config in values if isinstance(config, Mapping)]

    def validate(self, name: str, parameters: list[str], knobs: Collection[str] | None) -> None:
        """Raise unless the options suit the named function, whose configs may set `knobs`."""
        if self.space is not None:
            if not isinstance(self.space, Space):
                raise InputError("space= takes a Space; Space.load(path) reads one from YAML")
            if self.configs:
                raise InputError("give configs= or space=, not both")
            self.space.check_names(parameters, knobs)
        elif not all(isinstance(config, triton.Config) for config in self.configs):
            raise InputError("configs= takes a list of triton.Config")
        elif knobs is not None:
            _require_known("knob", sorted(self.tuned_names), knobs)
        for keyed in self.key:
            if keyed not in parameters:
                # Triton 3.6 ignores such names, and widely used kernels depend on that.
                advise(f"{name}: key has an {unknown_name('argument', keyed, parameters)}")
        _require_known("key in buckets=", self.bucket_functions, self.key)
        _require_known("argument", self.protected, parameters)
        if not isinstance(self.check, bool):
            _require_known("output", self.check, [*parameters, RETURNED])
        pruners = ("early_config_prune", "perf_model", "top_k")
        _require_known("field of prune_configs_by", self.prune_configs_by, pruners)
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise InputError("budget= takes a number of configs, or a Budget")
        given = self.tolerance
        tolerances = given if isinstance(given, Mapping) else {RETURNED: given}
        _require_known("output", tolerances, [*parameters, RETURNED])
        for tolerance in tolerances.values():
            if tolerance is not None and not (is_number(tolerance) and tolerance >= 0):
                raise InputError(f"tolerance= takes a relative error, not {tolerance!r}")
        if self.reference is not None and self.check is False:
            raise InputError("reference= would be ignored with check=False")
        if self.baseline is not None and not callable(self.baseline):
            table = _as_size_table(self.baseline)
            for config in table.values() if table else [self.baseline]:
                self.validate_baseline(config, knobs)

    def validate_baseline(self, config: object, knobs: Collection[str] | None) -> None:
        """Raise unless a baseline's config looks like those that are tuned."""
        examples: dict[str, Any]
        if self.space is None:
            examples = dict(pair for listed in self.configs for pair in listed.kwargs.items())
        else:
            examples = {name: self.space.values_of(name)[0] for name in self.space.axis_names}
        values = config.all_kwargs() if isinstance(config, triton.Config) else config
        if not isinstance(values, Mapping):
            raise InputError(f"a baseline must be a config, a function or a table, not {config!r}")
        for name, value in values.items():
            is_known = knobs is None or name in knobs or name == "pre_hook"
            if not (isinstance(name, str) and is_known):
                raise InputError(
                    f"the baseline has an {unknown_name('knob', name, knobs or examples)}"
                )
            takes_number = is_number(examples.get(name)) or name in KNOBS
            if takes_number and isinstance(value, str | Mapping):
                raise InputError(f"the baseline's {name} is {value!r}, which is no number")
        if (own := examples.keys() - KNOBS) and own.isdisjoint(values):
            raise InputError(f"the baseline sets none of {', '.join(sorted(own))}")


def _require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(unknown_name(what, name, known))


def _as_size_table(baseline: object) -> dict[str, AnyConfig] | None:
    """Return a baseline's entries by name, or None if it is not a table by size."""
    if not isinstance(baseline, Mapping):
        return None
    table = {str(name): entry for name, entry in baseline.items() if name != size_table.VERSION_KEY}
    strays = [name for name in table if not size_table.ENTRY_NAME.fullmatch(name)]
    if len(strays) == len(table):
        return None
    if strays:
        raise InputError(f"the baseline table has an entry {strays[0]!r}, which is no size")
    return table


def deprecated_timer(
    warmup: float | None, rep: float | None, use_cuda_graph: bool
) -> Callable[..., Any] | None:
    """Return the `do_bench` that Triton's deprecated timing arguments stand for."""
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
    """Return those of the names that a function has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [name for name in names if takes_any or name in parameters]


def call_by_name(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a user's function, such as a reference, with the arguments that it asks for."""
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and name not in arguments:
            label = getattr(function, "__name__", "a function")
            raise InputError(f"{label} asks for an {unknown_name('argument', name, arguments)}")
    return function(**{name: arguments[name] for name in names_read(function, arguments)})


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    arguments: dict[str, Any]
    """Every argument by name, defaults included."""
    attributes_read: Names
    """The names in the tuned code, which are the only attributes of an argument that it reads."""
    source_strings: Names | None = None
    """The text that is written in the tuned code. Other text is data, and is never stored."""

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments and all that they hold, by paths such as `xs[0]`."""
        walks = (
            walk(value, name, self.attributes_read, self.source_strings)
            for name, value in self.arguments.items()
        )
        return dict(itertools.chain(*walks))

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        found = ((path, tensor_of(value)) for path, value in self.values.items())
        return {path: tensor for path, tensor in found if tensor is not None}

    def tensors_of(self, name: str) -> list[torch.Tensor]:
        return list(tensors_in(self.arguments[name], name, self.attributes_read).values())

    def sizes(self, key: Iterable[str]) -> dict[str, Any]:
        """Return the key's values before bucketing, and the tensors' shapes."""
        keyed = [name for name in key if name in self.arguments and not self.tensors_of(name)]
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        return {name: encode(self.arguments[name]) for name in keyed} | shapes

    def is_data(self, value: Any) -> bool:
        """Return whether a value is text from the caller's data, which must not be stored."""
        return (
            isinstance(value, str)
            and self.source_strings is not None
            and value not in self.source_strings
        )

    def stored_path(self, path: str) -> str:
        """Translate a path that spells out the caller's keys to its name in `values`."""
        spelt_out = replace(self, source_strings=None).values
        return dict(zip(spelt_out, self.values, strict=False)).get(path, path)

    def redacted(self, message: str) -> str:
        """Remove the caller's text from a message, since an error may quote it."""
        for value in self.values.values():
            if self.is_data(value) and value:
                message = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "...", message)
        return message


@dataclass(frozen=True, eq=False)
class Candidate:
    config: triton.Config
    """The config as the user knows it."""
    launched: triton.Config
    """The same without the knobs that the target lacks. A function is handed this."""
    options: dict[str, Any]
    """The arguments that a kernel's launch gains."""


def edited_config(config: triton.Config, **fields: Any) -> triton.Config:
    """Return a copy that shares nothing mutable. `copy.copy` alone drops a subclass's fields."""
    twin = copy.copy(config)
    vars(twin).update(vars(config), kwargs=dict(config.kwargs), **fields)
    return twin


@functools.lru_cache(maxsize=1024)
def constexprs_of(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters
    return frozenset(name for name in parameters if "constexpr" in str(parameters[name].annotation))


class Tunable:
    """A kernel or a function, with the decorator's options. The defaults are a function's."""

    knobs: Collection[str] | None = None
    """The names that a config may set, if they can be known."""
    launch_options: Collection[str] = ()
    """The fields of a config, such as `num_warps`, that a call may pass by keyword."""
    kernel: Any = None
    """The jit function, inside any wrappers."""
    heuristics: Mapping[str, Callable[[Any], Any]] = {}
    has_wrapper = False
    """Whether an object other than heuristics stands between the decorator and the kernel."""
    is_adopted = False
    """Whether it is under Triton's own tuner, which we have patched, and not our decorator."""

    def __init__(self, fn: Any, function: Any, options: Options) -> None:
        """`fn` is what was decorated, and `function` is the plain Python function inside it."""
        self.fn, self.function, self.options = fn, function, options
        self.name: str = function.__name__
        parameters = inspect.signature(function).parameters
        self.parameters = list(parameters)
        self.defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if parameter.default is not parameter.empty
        }
        self.constexprs = constexprs_of(function)
        self.repeated_actions: set[tuple[int, ...]] = set()
        """Sequences of launches and operations in which dry runs have found no one-time work."""

    def with_options(self, **changes: Any) -> "Tunable":
        twin = copy.copy(self)
        twin.options = replace(self.options, **changes)
        twin.options.validate(self.name, self.parameters, self.knobs)
        return twin

    @cached_property
    def summary(self) -> CodeSummary:
        # This waits for the first call, when the helpers below the kernel have been defined.
        return deep_fingerprint(self.fn)

    @property
    def code(self) -> str:
        """A digest of the function's code, and of all the user's code that it reaches."""
        return self.summary.digest

    @cached_property
    def shallow_code(self) -> str:
        """The digest that older records hold, which omits code in containers and objects."""
        return fingerprint(self.fn)

    @property
    def names(self) -> Names:
        """The attributes that the code may read from its arguments. A bare kernel reads none."""
        return self.summary.names if self.has_host_code else frozenset()

    @property
    def compiled_in(self) -> Collection[str]:
        """The parameters whose strings become part of the code, and so are not data."""
        return self.constexprs

    @property
    def has_host_code(self) -> bool:
        """Whether a call runs any of the user's Python code besides the grid."""
        return self.kernel is None or bool(self.heuristics) or self.has_wrapper

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = None) -> Call:
        if len(args) > len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, not {len(args)}")
        named = self.defaults | dict(zip(self.parameters, args, strict=False)) | kwargs
        return Call(args, kwargs, grid, named, self.names, self.summary.words)

    def must_raise(self, error: Exception) -> bool:
        """Return whether an error comes from the program's own code, under Triton's tuner.

        That tuner would pass it on to the program, so it must not count as a config's failure.
        """
        if not self.is_adopted or isinstance(error, triton.TritonError | torch.OutOfMemoryError):
            return False
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            package = str(frame.f_globals.get("__name__", "autotune")).partition(".")[0]
            if package == "autotune" or not (is_library(package) or package in _DEPENDENCIES):
                return package != "autotune"
        return False

    def configs_for(self, call: Call) -> list[triton.Config]:
        return [self.as_called(config, call) for config in self.options.configs]

    def as_called(self, config: triton.Config, call: Call) -> triton.Config:
        """Return a config in which the launch options that a call passes replace its own."""
        passed = {name: call.kwargs[name] for name in self.launch_options if name in call.kwargs}
        return edited_config(config, **passed) if passed else config

    def refuse_tuned_arguments(self, call: Call) -> None:
        tuned = self.options.tuned_names
        if self.kernel is not None:  # A config also sets its launch options, if only by default.
            configs = self.options.configs or [triton.Config({})]
            tuned = tuned.union(*(config.all_kwargs() for config in configs))
        keywords = call.kwargs.keys() - (() if self.options.space else self.launch_options)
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
        """Return a function that launches a candidate, for calls that are spelt as `call` is."""
        launch, hook = self._launcher(candidate, call), candidate.config.pre_hook
        if hook is None:
            return launch

        def launch_after_hook(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
            hook(self.hook_arguments(args, kwargs, candidate))
            return launch(args, kwargs, grid)

        return launch_after_hook

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        return lambda args, kwargs, grid: self.fn(*args, **kwargs, config=candidate.launched)


class TunableKernel(Tunable):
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
        self._positional = set(positional) - compiler_options - set(self.heuristics)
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
        """Triton binds keywords slowly, and every hit pays, so pass all we can by position."""
        fn, options = self.fn, candidate.options
        movable = set() if self._has_hooks else self._positional & {*call.kwargs, *options}
        moved = list(itertools.takewhile(movable.__contains__, self.parameters[len(call.args) :]))

        def launch(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
            named = kwargs | options
            return fn.run(*args, *map(named.pop, moved), grid=grid, warmup=False, **named)

        if call.kwargs:
            return launch
        # With no keywords in the call, the options can be divided once and for all.
        rest = dict(options)
        tail = tuple(map(rest.pop, moved))
        return lambda args, kwargs, grid: fn.run(*args, *tail, grid=grid, warmup=False, **rest)


class TunableFunction(Tunable):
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
        if Parameter.VAR_POSITIONAL in kinds or Parameter.POSITIONAL_OR_KEYWORD in after:
            raise InputError(f"{fn.__name__} must name its positional parameters, before `config`")
        if options.static and Parameter.VAR_KEYWORD in kinds:
            raise InputError(f"{fn.__name__} must name all its parameters to be static")
        super().__init__(fn, fn, options)
        self.parameters.remove("config")
        self.defaults.pop("config", None)
        options.validate(self.name, self.parameters, self.knobs)
