"""Our uses of Triton's private API, gathered so that a change in Triton has one place to break.

A `Launch` is one `kernel[grid](...)`. `LAUNCH_RECEIVER` intercepts launches, and `specialise` turns
one into a `KernelSource`, which can be compiled in any process and with no GPU. The last part of
the file lets us stand in for Triton's `Autotuner`. Direct launches are apart, in
`runtime/static.py`.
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
from autotune.programs import fork_safe_lock
from autotune.search.bench import Outcome
from autotune.targets import INTERPRETER, KNOBS, Target

OurError = TypeVar("OurError", bound=AutotuneError)
Result = TypeVar("Result")

_unpatched_run = JITFunction.run
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


@dataclass(frozen=True)
class Launch:
    """One `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The kernel's arguments by name and in order, with defaults but no compiler options."""
        own = {name: value for name, value in self.kwargs.items() if name in self.kernel.arg_names}
        bound = _signature(self.kernel.fn).bind(*self.args, **own)
        bound.apply_defaults()
        return bound.arguments

    @property
    def extent(self) -> tuple[int, ...]:
        """The grid's sizes, in three dimensions."""
        sizes = self.grid(self.arguments) if callable(self.grid) else self.grid
        return (*map(int, sizes), 1, 1)[:3]

    @property
    def programs(self) -> int:
        return math.prod(self.extent)

    def run(self) -> Any:
        return self.kernel.run(*self.args, grid=self.grid, warmup=False, **self.kwargs)


class ThreadOverride:
    """Changes an attribute of a library's class or module, only for the threads that set a value.

    `wrap` is given the original attribute, and returns a replacement that consults `get`. That is
    in place only while some thread has set a value, so ordinary launches pay nothing.
    """

    def __init__(self, owner: Callable[[], Any], name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._value: ContextVar[Any] = ContextVar(name, default=None)
        self._lock = fork_safe_lock()
        self._users = 0
        self.get = self._value.get

    @contextmanager
    def set(self, value: Any) -> Iterator[None]:
        token = self._value.set(value)
        try:
            with nullcontext() if value is None else self.installed():
                yield
        finally:
            self._value.reset(token)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the patch across many `set`s. Python stops caching lookups on a changing class."""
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


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def is_launchable(kernel: object) -> bool:
    """Whether `LAUNCH_RECEIVER` would see this kernel's launches."""
    return isinstance(kernel, _kernel_class())


def _kernel_class() -> Any:
    if is_interpreting():
        return import_module("triton.runtime.interpreter").InterpretedFunction
    return JITFunction


def _intercepting(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if (receive := LAUNCH_RECEIVER.get()) is None:
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        with LAUNCH_RECEIVER.set(None):  # The receiver's own launches are real.
            return None if warmup else receive(Launch(kernel, grid, args, kwargs))

    return run


LAUNCH_RECEIVER: ThreadOverride = ThreadOverride(_kernel_class, "run", _intercepting)
"""Set this to a function, and each `Launch` of this thread is handed to it instead of being run."""
DRIVER: ThreadOverride = ThreadOverride(
    lambda: type(driver),
    "active",
    lambda original: property(lambda self: DRIVER.get() or original.fget(self)),
)
"""Set this to a driver, and it replaces `triton.runtime.driver.active` for this thread."""


# Compiling apart from launching.


@dataclass(frozen=True)
class KernelSource:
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
        """Return a `CompiledKernel`. With `only_if_cached`, a miss of the disk cache gives None."""
        source_class = triton.compiler.ASTSource
        if self.kernel.is_gluon():
            source_class = import_module("triton.experimental.gluon._runtime").GluonASTSource
        source = source_class(self.kernel, self.signature, self.constants, self.attributes)
        if only_if_cached:
            source.make_ir = _refuse_to_compile
        with suppress(_WouldCompile):
            return triton.compile(source, target=self.target, options=self.options)


def specialise(launch: Launch) -> KernelSource:
    """Return what a launch would compile. A Triton that lacks our hook compiles it here first."""
    twin = _uncompiled_twin(launch.kernel)
    try:
        made = _unpatched_run(twin, *launch.args, grid=(1,), warmup=True, **launch.kwargs)
    except _WouldCompile as request:
        key, signature, _, constants, parsed, attributes, *_ = request.args
        options = vars(parsed)
    else:
        key, options = made.hash, made.metadata._asdict()
        signature, constants, attributes = made.src.signature, made.src.constants, made.src.attrs
    target = driver.active.get_current_target()
    return KernelSource(key, launch.kernel, target, signature, constants, attributes, options)


class _WouldCompile(Exception):
    """Carries the arguments of a compile out of Triton, in place of the compile."""


def _refuse_to_compile(*arguments: Any) -> NoReturn:
    raise _WouldCompile(*arguments)


@functools.lru_cache(maxsize=1024)
def _uncompiled_twin(kernel: Any) -> Any:
    twin = copy.copy(kernel)
    twin.device_caches = defaultdict(twin.create_binder)
    twin.pre_run_hooks = []
    twin._do_compile = _refuse_to_compile
    return twin


_ALIGNED = ["tt.divisibility", 16]


def unaligned_arguments(source: KernelSource) -> list[str]:
    """Name the addresses and integers that the compiler does not know to be multiples of 16."""
    return [
        name
        for i, (name, kind) in enumerate(source.signature.items())
        if str(kind).startswith(("*", "i32", "i64", "u32", "u64"))
        and _ALIGNED not in source.attributes.get((i,), ())
    ]


def assumed_aligned(source: KernelSource, names: list[str]) -> KernelSource:
    """Return a source that takes these arguments to be multiples of 16. Never launch it."""
    paths = [(i,) for i, name in enumerate(source.signature) if name in names]
    added = {path: [_ALIGNED, *source.attributes.get(path, ())] for path in paths}
    key = f"{source.key} with {names} aligned"
    return dataclasses.replace(source, key=key, attributes=source.attributes | added)


def build_launcher(source: KernelSource) -> None:
    """Put the C extension that launches a kernel into Triton's cache.

    Triton 3.6 builds one for each signature, which takes as long as compiling a small kernel.
    """
    stub = SimpleNamespace(fn=source.kernel, signature=source.signature, constants=source.constants)
    with suppress(Exception):  # After the build, Triton asks for metadata that a source lacks.
        driver.active.launcher_cls(stub, SimpleNamespace(**source.options))


def prepare_to_compile(target: Any = None) -> None:
    """Fill the caches that a process's first compile would spend half a second on."""
    import_module("triton.compiler.code_generator")
    import_module("triton.runtime.cache").triton_key()
    if target is not None:
        triton.compiler.make_backend(target).hash()


class TooLarge(Exception):
    """Its argument is the shared memory that a kernel needs, in bytes."""


def become_compile_worker(target: Any, lds_bytes: int) -> None:
    """Compile for `target` from now on, and raise `TooLarge` for a kernel that cannot fit.

    Shared memory is final by the time that the module is handed to LLVM. Stopping there saves most
    of the compile's time, the more so for an oversized kernel.
    """
    driver.set_active(OfflineDriver(target))
    llvm = import_module("triton._C.libtriton").llvm
    to_module = getattr(llvm, "to_module", None)
    if to_module is None:
        return

    def to_module_if_it_fits(module: Any, *args: Any) -> Any:
        if (needed := module.get_int_attr("ttg.shared") or 0) > lds_bytes:
            raise TooLarge(needed)
        return to_module(module, *args)

    llvm.to_module = to_module_if_it_fits


def is_jit(value: object) -> bool:
    return isinstance(value, JITCallable) and hasattr(value, "fn")


def portable_state(kernel: Any) -> dict[str, Any]:
    """Return a jit function's fields, without its function and what belongs to this process.

    Its hash is among them, so a copy caches its binaries where the original will look for them.
    """
    local = {"fn", "__globals__", "_hash_lock", "used_global_vals", "device_caches"}
    local |= {"pre_run_hooks", "launch_metadata", "CompiledKernel", "compile", "ASTSource"}
    state = {name: value for name, value in vars(kernel).items() if name not in local}
    return state | {"hash": kernel.cache_key}


def restore_state(kernel: Any, state: dict[str, Any], function: FunctionType) -> None:
    vars(kernel).update(state, fn=function, __globals__=function.__globals__)
    vars(kernel).update(_hash_lock=threading.RLock(), used_global_vals={}, launch_metadata=None)


# Targets, and what the compiler can be told.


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
    """Return the current GPU's architecture, wave size and shared memory, as Triton sees them."""
    gpu = driver.active.get_current_target()
    arch = gpu.arch if gpu.backend == "hip" else f"sm_{gpu.arch}"
    return arch, gpu.warp_size, driver.active.utils.get_device_properties(index)["max_shared_mem"]


@functools.cache
def compiler_options() -> frozenset[str]:
    """Return the names of the launch options of every installed compiler backend."""
    return frozenset(
        field.name
        for backend in triton.backends.backends.values()
        for name, value in vars(sys.modules[backend.compiler.__module__]).items()
        if name.endswith("Options") and dataclasses.is_dataclass(value)
        for field in dataclasses.fields(value)
    )


@functools.cache
def default_knobs(target: Target) -> dict[str, Any]:
    """Return what the compiler takes each knob to be when a launch leaves it out."""
    if target is INTERPRETER:
        return {}
    options = vars(triton.compiler.make_backend(gpu_target(target)).parse_options({}))
    return {name: value for name, value in options.items() if name in KNOBS}


_DIAGNOSTIC_SWITCH = re.compile(
    "DUMP|TIMING|DEBUG|DIAGNOSTICS|LINE_INFO|IR_LOC|EXTRACT_DI|MULTITHREADING|VERSION_CHECK"
)
_UNLISTED_SWITCHES = (  # Triton's AMD backend reads these, but Triton's own list leaves them out.
    "AMDGCN_ANALYZE_SMALL_TENSOR_RANGE",
    "AMDGCN_SCALARIZE_PACKED_FOPS",
    "TRITON_AMD_CODEGEN_PATH",
    "TRITON_SWAP_MIR",
    "TRITON_SWAP_MIR_ENABLE_MISCHED",
)


def compiler_switches() -> dict[str, str]:
    """Return the environment variables that are set and that change the compiled code."""
    listed = get_cache_invalidating_env_vars().items()  # This spells flags `true` or `false`.
    unlisted = {name: os.environ[name] for name in _UNLISTED_SWITCHES if os.environ.get(name)}
    return {name: value for name, value in listed if not _DIAGNOSTIC_SWITCH.search(name)} | unlisted


@functools.cache
def mend_interpreter() -> None:
    """Spare Triton's interpreter some wasted work, and let its loops run under numpy 2.4."""
    interpreter = import_module("triton.runtime.interpreter")
    # Checks for integer overflow take a third of its time, and only `debug` reads their results.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # For a loop's run-time bound, Triton 3.6 calls `int` on an array, which that numpy refuses.
    patch_tensor = getattr(interpreter, "_patch_lang_tensor", None)
    if patch_tensor is None or patch_tensor.__code__.co_varnames[:2] != ("tensor", "scope"):
        return

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    vars(interpreter)["_patch_lang_tensor"] = patched


# Standing in for Triton's `Autotuner`.


def autotuning_listener() -> Callable[..., object] | None:
    """Return the function that Triton would tell of each tuning. Triton 3.6 has no such hook."""
    return getattr(triton.knobs.autotuning, "listener", None)


def replaced_methods(tuner: Any) -> list[str]:
    """Name the steps of tuning that an `Autotuner` or its subclass has overridden."""
    steps = ("_bench", "prune_configs")
    functions = {name: getattr(getattr(tuner, name), "__func__", None) for name in steps}
    return [name for name in steps if functions[name] is not vars(Autotuner)[name]]


def custom_do_bench(tuner: Any) -> Callable[..., Any] | None:
    """Return a tuner's `do_bench`, unless Triton made it from the deprecated timing arguments."""
    timer: Callable[..., Any] | None = tuner._do_bench
    return None if getattr(timer, "__module__", None) == Autotuner.__module__ else timer


def wraps_default_timer(timer: Callable[..., Any] | None) -> bool:
    """Whether a `do_bench` only passes the launch to the driver's timer, and returns the answer.

    fla's does so, to free memory afterwards. Our timer can then replace the driver's as usual.
    """
    # A timer may count its calls, so it is tried only if it could be such a wrapper.
    if timer and "get_benchmarker" in getattr(getattr(timer, "__code__", None), "co_names", ()):
        answer = [1.0, 1.0, 1.0]
        with suppress(_NotAWrapper, Exception):
            return run_inside_timer(timer, lambda: answer) is answer
    return False


def run_inside_timer(wrapper: Callable[..., Any], work: Callable[[], Result]) -> Result:
    """Call such a `do_bench`, and do `work` at the point where it would call the driver's timer."""
    outer_driver = DRIVER.get()

    def launch() -> NoReturn:
        raise _NotAWrapper

    def default_timer(kernel_call: object, quantiles: object) -> Result:
        if kernel_call is not launch:
            raise _NotAWrapper
        with DRIVER.set(outer_driver):
            return work()

    with DRIVER.set(SimpleNamespace(get_benchmarker=lambda: default_timer)):
        result: Result = wrapper(launch, quantiles=(0.5, 0.2, 0.8))
    return result


class _NotAWrapper(BaseException):
    """Unwinds a `do_bench` that measures in a way of its own, past any handler that it has."""


def triton_error_for(failure: Outcome, lds_limit: int) -> Exception | None:
    """Return what Triton would have raised for a config that a worker could not build."""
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


def as_triton_error(error: OurError, causes: Iterable[Exception] = ()) -> OurError:
    """Return a copy of our error that handlers written for Triton's tuner will catch too.

    The copy is a `TritonError`, and has the class and attributes of each cause that is one.
    """
    if isinstance(error, TritonError):
        return error
    triton_causes = [cause for cause in causes if isinstance(cause, TritonError)]
    kinds = {TritonError, *map(type, triton_causes)}
    leaves = [kind for kind in kinds if not any(issubclass(sub, kind) for sub in kinds - {kind})]
    bases: list[Any] = [type(error), *sorted(leaves, key=str)]
    joined: OurError = _joined_class(*bases)(str(error))
    for cause in reversed(triton_causes):
        vars(joined).update(vars(cause))
    return joined


@functools.cache
def _joined_class(ours: type[AutotuneError], *tritons: type) -> Any:
    members = {
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (ours, self.args),  # Another process has no such class.
        "__module__": ours.__module__,
    }
    attributes = dict.fromkeys(["required", "limit", "name", "src", "node", "error_message"])
    return type(ours.__name__, (ours, *tritons), members | attributes)
