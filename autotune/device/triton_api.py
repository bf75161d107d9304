"""A `do_bench` that only wraps Triton's default timer, as fla's does to free memory afterwards.

Our timer replaces the default there too, and the wrapper runs around a whole search.

Our errors, made so that a handler written for Triton's tuner catches them too.

The environment variables that change the code which Triton compiles.

Every use of Triton's private API, but for those in `direct_launch`.

Where a piece is missing from some release, the caller falls back on Triton's public `warmup`,
which compiles in the calling process.
"""

import copy
import dataclasses
import functools
import inspect
import math
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.errors import TritonError
from triton.runtime import Autotuner, driver
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITCallable, JITFunction

from autotune.errors import AutotuneError
from autotune.programs import new_lock
from autotune.search.bench import Outcome
from autotune.targets import INTERPRETER, KNOBS, Target

_jit_run = JITFunction.run
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Launch:
    """One `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """By name and in order, with defaults and without the compiler's options."""
        own = {name: value for name, value in self.kwargs.items() if name in self.kernel.arg_names}
        bound = _signature(self.kernel.fn).bind(*self.args, **own)
        bound.apply_defaults()
        return bound.arguments

    @property
    def extent(self) -> tuple[int, ...]:
        """The grid, in three dimensions."""
        sizes = self.grid(self.arguments) if callable(self.grid) else self.grid
        return (*map(int, sizes), 1, 1)[:3]

    @property
    def programs(self) -> int:
        return math.prod(self.extent)

    def run(self) -> Any:
        return self.kernel.run(*self.args, grid=self.grid, warmup=False, **self.kwargs)


@dataclass(frozen=True)
class Source:
    """One specialisation of a kernel: all that is needed to compile it, with or without a GPU."""

    key: str
    kernel: Any
    target: Any
    signature: dict[str, Any]
    constants: dict[Any, Any]
    attributes: dict[Any, Any]
    options: dict[str, Any]

    @property
    def id(self) -> tuple[str, str, str]:
        return self.kernel.cache_key, str(self.target.arch), self.key

    def compile(self, only_if_cached: bool = False) -> Any:
        """A `CompiledKernel`, or None if it was wanted only from Triton's disk cache."""
        kind = triton.compiler.ASTSource
        if self.kernel.is_gluon():
            kind = import_module("triton.experimental.gluon._runtime").GluonASTSource
        source = kind(self.kernel, self.signature, self.constants, self.attributes)
        if only_if_cached:
            source.make_ir = _refuse_to_compile
        with suppress(_WouldCompile):
            return triton.compile(source, target=self.target, options=self.options)


_ALIGNED = ["tt.divisibility", 16]


def unaligned_arguments(source: Source) -> list[str]:
    """The addresses and integers that the compiler does not know to be multiples of 16."""
    return [
        name
        for place, (name, kind) in enumerate(source.signature.items())
        if str(kind).startswith(("*", "i32", "i64", "u32", "u64"))
        and _ALIGNED not in source.attributes.get((place,), ())
    ]


def assumed_aligned(source: Source, names: list[str]) -> Source:
    """As if some arguments were multiples of 16. It is to be read, and never launched."""
    places = [(place,) for place, name in enumerate(source.signature) if name in names]
    added = {place: [_ALIGNED, *source.attributes.get(place, ())] for place in places}
    key = f"{source.key} with {names} aligned"
    return dataclasses.replace(source, key=key, attributes=source.attributes | added)


_loaded: dict[tuple[str, str, str], Any] = {}


def load(source: Source, grid: tuple[int, ...]) -> Any:
    if source.id not in _loaded:
        _loaded[source.id] = source.compile()
    return _loaded[source.id][grid]


def build_launcher(source: Source) -> None:
    """Put the C extension that launches a kernel in Triton's cache. Triton 3.6 makes one for each
    signature, which takes as long as compiling a small kernel.
    """
    unbuilt = SimpleNamespace(
        fn=source.kernel, signature=source.signature, constants=source.constants
    )
    with suppress(Exception):  # Once it is built, Triton asks for more than a source can tell.
        driver.active.launcher_cls(unbuilt, SimpleNamespace(**source.options))


def specialise(launch: Launch) -> Source | None:
    """What a launch would compile, or None if this Triton has no way to say."""
    if not hasattr(kernel := launch.kernel, "_do_compile"):
        return None
    try:
        _jit_run(_uncompiled_copy(kernel), *launch.args, grid=(1,), warmup=True, **launch.kwargs)
    except _WouldCompile as found:
        key, signature, _, constants, options, attributes, *_ = found.args
        target = driver.active.get_current_target()
        return Source(key, kernel, target, signature, constants, attributes, vars(options))
    return None


def compile_here(launch: Launch) -> Any:
    return _jit_run(launch.kernel, *launch.args, grid=(1,), warmup=True, **launch.kwargs)


class _WouldCompile(Exception):
    """Carries the arguments of a compile out of Triton, in place of the compile."""


def _refuse_to_compile(*arguments: Any) -> None:
    raise _WouldCompile(*arguments)


@functools.lru_cache(maxsize=1024)
def _uncompiled_copy(kernel: Any) -> Any:
    twin = copy.copy(kernel)
    twin.device_caches = defaultdict(twin.create_binder)
    twin.pre_run_hooks = []
    twin._do_compile = _refuse_to_compile
    return twin


class ThreadOverride:
    """A value that replaces an attribute of a library's class, only for the thread that sets it.

    The class is patched only while some thread has set one, so ordinary launches pay nothing.
    """

    def __init__(self, owner: Callable[[], Any], name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._value: ContextVar[Any] = ContextVar(name, default=None)
        self._lock = new_lock()
        self._users = 0
        self.get = self._value.get

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the patch in place. Python stops caching lookups on a class that changes often."""
        with self._lock:
            if not self._users:
                self._patched = owner = self._owner()
                self._original = vars(owner)[self._name]
                setattr(owner, self._name, self._wrap(self._original))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    setattr(self._patched, self._name, self._original)

    @contextmanager
    def set(self, value: Any) -> Iterator[None]:
        token = self._value.set(value)
        try:
            with nullcontext() if value is None else self.installed():
                yield
        finally:
            self._value.reset(token)


def _kernel_class() -> Any:
    if is_interpreting():
        return import_module("triton.runtime.interpreter").InterpretedFunction
    return JITFunction


def _diverted(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if (receive := LAUNCH_RECEIVER.get()) is None:
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        with LAUNCH_RECEIVER.set(None):
            return None if warmup else receive(Launch(kernel, grid, args, kwargs))

    return run


LAUNCH_RECEIVER: ThreadOverride = ThreadOverride(_kernel_class, "run", _diverted)
"""A function that is handed each `Launch` in place of its running."""
DRIVER: ThreadOverride = ThreadOverride(
    lambda: type(driver),
    "active",
    lambda original: property(lambda self: DRIVER.get() or original.fget(self)),
)


class OfflineDriver:
    """As much of a driver as specialising and compiling ask for."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return str(self.target.arch)  # Kernels cache a backend for each device.

    def get_current_stream(self, device: object = None) -> int:
        return 0


def gpu_target(target: Target) -> GPUTarget:
    if target.vendor == "amd":
        return GPUTarget("hip", target.arch, target.wave_size)
    return GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.wave_size)


def device_limits(index: int) -> tuple[str, int, int]:
    """The current GPU's architecture, wave size and shared memory, as Triton's loader has them."""
    gpu = driver.active.get_current_target()
    arch = gpu.arch if gpu.backend == "hip" else f"sm_{gpu.arch}"
    return arch, gpu.warp_size, driver.active.utils.get_device_properties(index)["max_shared_mem"]


@functools.cache
def compiler_options() -> frozenset[str]:
    """The launch options of every installed backend."""
    modules = [sys.modules[b.compiler.__module__] for b in triton.backends.backends.values()]
    named = [v for m in modules for name, v in vars(m).items() if name.endswith("Options")]
    classes = filter(dataclasses.is_dataclass, named)
    return frozenset(field.name for each in classes for field in dataclasses.fields(each))


@functools.cache
def default_knobs(target: Target) -> dict[str, Any]:
    """What the compiler takes each knob to be when a launch leaves it out."""
    if target is INTERPRETER:
        return {}
    options = vars(triton.compiler.make_backend(gpu_target(target)).parse_options({}))
    return {name: value for name, value in options.items() if name in KNOBS}


def prepare_to_compile(target: Any = None) -> None:
    """Fill the caches that a process's first compile would spend half a second on."""
    import_module("triton.compiler.code_generator")
    import_module("triton.runtime.cache").triton_key()
    if target is not None:
        triton.compiler.make_backend(target).hash()


class TooLarge(Exception):
    """Holds the shared memory that a kernel needs, in bytes."""


def become_compile_worker(target: Any, lds_bytes: int) -> None:
    """Compile for `target` from now on, and raise TooLarge for a kernel that cannot fit.

    Shared memory is final once the module is handed to LLVM, and that is where most of the time
    goes, the more so for an oversized kernel.
    """
    driver.set_active(OfflineDriver(target))
    llvm = import_module("triton._C.libtriton").llvm
    to_module = getattr(llvm, "to_module", None)
    if to_module is None:
        return

    def checked(module: Any, *args: Any) -> Any:
        if (needed := module.get_int_attr("ttg.shared") or 0) > lds_bytes:
            raise TooLarge(needed)
        return to_module(module, *args)

    llvm.to_module = checked


def autotuning_listener() -> Callable[..., object] | None:
    """Triton 3.6 has none."""
    return getattr(triton.knobs.autotuning, "listener", None)


def given_timer(tuner: Any) -> Callable[..., Any] | None:
    """An `Autotuner`'s `do_bench`, unless it only stands for the deprecated timing arguments."""
    timer: Callable[..., Any] | None = tuner._do_bench
    return None if getattr(timer, "__module__", None) == Autotuner.__module__ else timer


def replaced_methods(tuner: Any) -> list[str]:
    """The steps of tuning that an `Autotuner` or its subclass takes in its own way."""
    steps = {name: getattr(tuner, name) for name in ("_bench", "prune_configs")}
    return [n for n, m in steps.items() if getattr(m, "__func__", m) is not vars(Autotuner)[n]]


def is_launchable(kernel: object) -> bool:
    """Whether `LAUNCH_RECEIVER` sees its launches."""
    return isinstance(kernel, _kernel_class())


def is_jit(value: object) -> bool:
    return isinstance(value, JITCallable) and hasattr(value, "fn")


def portable_state(kernel: Any) -> dict[str, Any]:
    """A jit function's fields, less its function and what belongs to this process.

    Its hash is among them, so a copy files its binaries where the original will look for them.
    """
    local = {"fn", "__globals__", "_hash_lock", "used_global_vals", "device_caches"}
    local |= {"pre_run_hooks", "launch_metadata", "CompiledKernel", "compile", "ASTSource"}
    state = {name: value for name, value in vars(kernel).items() if name not in local}
    return state | {"hash": kernel.cache_key}


def restore_state(kernel: Any, state: dict[str, Any], function: FunctionType) -> None:
    vars(kernel).update(state, fn=function, __globals__=function.__globals__)
    vars(kernel).update(_hash_lock=threading.RLock(), used_global_vals={}, launch_metadata=None)


@functools.cache
def mend_interpreter() -> None:
    """Let Triton 3.6 interpret loops with run-time bounds under numpy 2.4.

    It calls `int` on one-element arrays, which numpy no longer allows.
    """
    interpreter = import_module("triton.runtime.interpreter")
    patch_tensor = getattr(interpreter, "_patch_lang_tensor", None)
    if patch_tensor is None or patch_tensor.__code__.co_varnames[:2] != ("tensor", "scope"):
        return

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    vars(interpreter)["_patch_lang_tensor"] = patched


_DIAGNOSTIC = re.compile(
    "DUMP|TIMING|DEBUG|DIAGNOSTICS|LINE_INFO|IR_LOC|EXTRACT_DI|MULTITHREADING|VERSION_CHECK"
)
_UNLISTED = (
    *("AMDGCN_ANALYZE_SMALL_TENSOR_RANGE", "AMDGCN_SCALARIZE_PACKED_FOPS"),
    *("TRITON_AMD_CODEGEN_PATH", "TRITON_SWAP_MIR", "TRITON_SWAP_MIR_ENABLE_MISCHED"),
)
"""Its AMD backend reads these, and its own list leaves them out."""


def compiler_switches() -> dict[str, str]:
    """Those that are set. Triton spells the flags that it lists `true` or `false`."""
    listed = get_cache_invalidating_env_vars().items()
    switches = {name: value for name, value in listed if not _DIAGNOSTIC.search(name)}
    return switches | {name: os.environ[name] for name in _UNLISTED if os.environ.get(name)}


Ours = TypeVar("Ours", bound=AutotuneError)

_UNKNOWN = dict.fromkeys(["required", "limit", "name", "src", "node", "error_message"])


def also_tritons(error: Ours, causes: Iterable[Exception] = ()) -> Ours:
    """`error` as a TritonError that also has each cause's class and attributes."""
    if isinstance(error, TritonError):
        return error
    tritons = [cause for cause in causes if isinstance(cause, TritonError)]
    kinds = {TritonError, *map(type, tritons)}
    narrowest = [k for k in kinds if not any(issubclass(other, k) for other in kinds - {k})]
    bases: list[Any] = [type(error), *sorted(narrowest, key=str)]
    joined: Ours = _joined(*bases)(str(error))
    for cause in reversed(tritons):
        vars(joined).update(vars(cause))
    return joined


@functools.cache
def _joined(ours: type[AutotuneError], *tritons: type) -> Any:
    members = {
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (ours, self.args),  # Another process has no such class.
        "__module__": ours.__module__,
    }
    return type(ours.__name__, (ours, *tritons), members | _UNKNOWN)


def error_for(failure: Outcome, lds_limit: int) -> Exception | None:
    """What Triton would raise for a config that a worker could not build."""
    error: Exception | None = None
    if failure.status == "too_large":
        error = OutOfResources(failure.figures.lds_bytes, lds_limit, "shared memory")
    elif failure.reason.startswith(PTXASError.__name__):
        error = PTXASError(failure.reason)
    elif failure.status in ("compile_error", "aborted", "timeout"):
        is_assertion = failure.reason.startswith(CompileTimeAssertionFailure.__name__)
        kind = CompileTimeAssertionFailure if is_assertion else CompilationError
        error = kind(None, None, failure.reason)
    return error


Result = TypeVar("Result")


class _OtherTimer(BaseException):
    """Unwinds a timer that measures in a way of its own."""


def wraps_default(timer: Callable[..., Any] | None) -> bool:
    """Whether it passes the launch to the driver's timer, and that timer's answer back."""
    # A timer may count its calls, so only one that could be such a wrapper is tried.
    if timer and "get_benchmarker" in getattr(getattr(timer, "__code__", None), "co_names", ()):
        answer = [1.0, 1.0, 1.0]
        with suppress(_OtherTimer, Exception):
            return run_inside(timer, lambda: answer) is answer
    return False


def run_inside(wrapper: Callable[..., Any], work: Callable[[], Result]) -> Result:
    """Have `work` done where the wrapper would call the driver's timer."""
    outer = DRIVER.get()

    def default_timer(kernel_call: object, quantiles: object) -> Result:
        if kernel_call is not _launch:
            raise _OtherTimer
        with DRIVER.set(outer):
            return work()

    with DRIVER.set(SimpleNamespace(get_benchmarker=lambda: default_timer)):
        result: Result = wrapper(_launch, quantiles=(0.5, 0.2, 0.8))
    return result


def _launch() -> NoReturn:
    raise _OtherTimer
