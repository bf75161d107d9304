"""Every use of Triton's private API.

Where a piece is missing from some release, the caller falls back on Triton's public `warmup`,
which compiles in the calling process.
"""

import copy
import dataclasses
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITCallable, JITFunction

from autotune.targets import INTERPRETER, KNOBS, Target

_jit_run = JITFunction.run
_interception = threading.RLock()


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

    def compile(self) -> Any:
        kind = triton.compiler.ASTSource
        if self.kernel.is_gluon():
            kind = import_module("triton.experimental.gluon._runtime").GluonASTSource
        source = kind(self.kernel, self.signature, self.constants, self.attributes)
        return triton.compile(source, target=self.target, options=self.options)


def specialise(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Source | None:
    """What a launch would compile, or None if this Triton has no way to say."""
    if not hasattr(kernel, "_do_compile"):
        return None
    try:
        _jit_run(_stand_in(kernel), *args, grid=(1,), warmup=True, **kwargs)
    except _Specialised as found:
        key, signature, _, constants, options, attributes, *_ = found.args
        target = driver.active.get_current_target()
        return Source(key, kernel, target, signature, constants, attributes, vars(options))
    return None


def compile_here(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _jit_run(kernel, *args, grid=(1,), warmup=True, **kwargs)


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch for real, though launches are diverted."""
    return _jit_run(kernel, *args, grid=grid, warmup=False, **kwargs)


class _Specialised(Exception):
    """Carries a launch's specialisation out of Triton, in place of a compile."""


@functools.lru_cache(maxsize=1024)
def _stand_in(kernel: Any) -> Any:
    """A copy of a kernel that has compiled nothing and never will."""

    def refuse(*specialisation: Any) -> None:
        raise _Specialised(*specialisation)

    twin = copy.copy(kernel)
    twin.device_caches = defaultdict(twin.create_binder)
    twin.pre_run_hooks = []
    twin._do_compile = refuse
    return twin


@contextmanager
def launches_diverted(receive: Callable[[Any, Any, tuple[Any, ...], Any], None]) -> Iterator[None]:
    """Hand this thread's launches to `receive(kernel, grid, args, kwargs)` and run none of them."""
    thread = threading.get_ident()
    kind = JITFunction
    if triton.knobs.runtime.interpret:
        kind = import_module("triton.runtime.interpreter").InterpretedFunction
    with _interception:
        previous = kind.run

        def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return previous(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return None if warmup else receive(kernel, grid, args, kwargs)

        kind.run = run
        try:
            yield
        finally:
            kind.run = previous


class OfflineDriver:
    """As much of a driver as specialising and compiling ask for."""

    def __init__(self, target: Any, described: Target | None = None) -> None:
        self.target = target
        self.described = described

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return str(self.target.arch)  # Kernels cache a backend for each device.

    def get_current_stream(self, device: object = None) -> int:
        return 0


def _gpu_target(target: Target) -> GPUTarget:
    if target.vendor == "amd":
        return GPUTarget("hip", target.arch, target.wave_size)
    return GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.wave_size)


@contextmanager
def offline(target: Target) -> Iterator[None]:
    """Make Triton compile for `target`, whatever GPU there is."""
    previous = driver._active
    driver.set_active(OfflineDriver(_gpu_target(target), target))
    try:
        yield
    finally:
        driver.set_active(previous)


def offline_target() -> Target | None:
    active = getattr(driver, "_active", None)
    return active.described if isinstance(active, OfflineDriver) else None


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
    options = vars(triton.compiler.make_backend(_gpu_target(target)).parse_options({}))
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
