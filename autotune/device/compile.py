"""Compiling kernels in parallel, in workers that are free to crash.

`CompilePool` pickles each `KernelSource` and sends it to a worker of the compile server. The worker
compiles it into Triton's disk cache, where the caller's launch will find it, and answers with a
`Binary`, which summarises the code. The server imports this file, so it must not load torch.
"""

import ast
import builtins
import enum
import functools
import io
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from autotune import settings
from autotune.device import triton_api
from autotune.device.binary import Binary, summarise
from autotune.device.fork_server import COMPILE_SERVER, Turn, WorkerExit, WorkOrder
from autotune.device.triton_api import KernelSource
from autotune.errors import advise, describe_error
from autotune.fingerprint import dotted_names, is_library, scope_of
from autotune.programs import fork_safe_lock
from autotune.search.bench import Outcome


class CompilePool:
    """Compiles each source once in a process. Reach it through `Backend.compile_pool`."""

    def __init__(self) -> None:
        self.compiled: dict[Hashable, Binary | Outcome] = {}
        """The binary or the failure of each finished compile, by `KernelSource.id`."""
        self._unpicklable: set[Hashable] = set()
        self._retried: set[Hashable] = set()
        self._lock = fork_safe_lock()

    def start(self) -> None:
        """Start the server early, so that it loads Triton while the caller does other things."""
        with self._lock:
            COMPILE_SERVER.connection()

    def compile(
        self,
        sources: Iterable[KernelSource],
        lds_bytes: int,
        is_enough: Callable[[], bool] = lambda: False,
        recompile: bool = False,
    ) -> None:
        """Compile sources into `compiled`, in order, until all are done or `is_enough` is true.

        Compiles that are under way by then go on in the background, for a later call to collect.
        A compile is cut short as soon as it is known to need more than `lds_bytes`.
        """
        wanted = {source.id: source for source in sources}
        with self._lock:
            if not (COMPILE_SERVER.is_running or recompile):
                self._load_cached(wanted.values())
            while todo := [source for key, source in wanted.items() if key not in self.compiled]:
                self._collect(0)
                self._submit(todo, lds_bytes, recompile)
                if is_enough():
                    break
                if unsendable := [source for source in todo if source.id in self._unpicklable]:
                    advise(
                        f"{unsendable[0].kernel.__name__} uses something that cannot be sent to a "
                        "worker, so it is compiled in this process, one config at a time and with "
                        "no protection from crashes"
                    )
                    self.compiled[unsendable[0].id] = _compile(unsendable[0])
                    continue
                # Loading the binaries will need the same caches, so fill them while waiting.
                with suppress(Exception):
                    triton_api.prepare_to_compile(todo[0].target)
                self._collect(0.1)

    def cancel(self, *sources: KernelSource) -> None:
        """Abandon the compiles of some sources, or by default all that are queued or under way."""
        with self._lock:
            for key in {source.id for source in sources} or COMPILE_SERVER.pending.copy():
                COMPILE_SERVER.cancel(key)

    def _load_cached(self, sources: Iterable[KernelSource]) -> None:
        """Read Triton's disk cache up to the first miss. With no miss, no server has to start."""
        with suppress(Exception):  # A worker will report what is wrong.
            for source in sources:
                if source.id not in self.compiled:
                    if (cached := source.compile(only_if_cached=True)) is None:
                        return
                    self.compiled[source.id] = summarise(cached)

    def _submit(self, todo: list[KernelSource], lds_bytes: int, recompile: bool) -> None:
        server, shared_cores = COMPILE_SERVER, settings.shared_workers()
        workers = min(shared_cores, settings.MOST_WORKERS) if shared_cores else settings.workers()
        seconds, gigabytes = settings.compile_seconds(), settings.compile_gigabytes()
        for source in todo:
            # A short queue keeps the workers busy, and does not hold up what is wanted next.
            if len(server.pending) >= 1.5 * workers:
                return
            handled = (self.compiled, self._unpicklable, server.pending, server.exits)
            if any(source.id in keys for keys in handled):
                continue
            try:
                KernelPickler(pickled := io.BytesIO()).dump(source)
            except Exception:
                self._unpicklable.add(source.id)
                continue
            call = partial(_compile_in_worker, pickled.getvalue(), source.target, lds_bytes)
            prepare = partial(triton_api.prepare_to_compile, source.target)
            # A rank that waits for another's compile of this source then finds it in the cache.
            turn = Turn(shared_cores, str(source.id)) if shared_cores else None
            order = WorkOrder(call, prepare, seconds, gigabytes, workers, turn)
            if recompile:
                order.environment["TRITON_ALWAYS_COMPILE"] = "1"
            server.submit(source.id, order)

    def _collect(self, seconds: float) -> None:
        COMPILE_SERVER.collect(0 if COMPILE_SERVER.exits else seconds)
        while COMPILE_SERVER.exits:
            key, worker_exit = COMPILE_SERVER.exits.popitem()
            if worker_exit.how in ("killed", "out of time") and key not in self._retried:
                self._retried.add(key)  # It may have been chance, so it is submitted again.
            elif worker_exit.how == "returned" and worker_exit.value is None:
                self._unpicklable.add(key)
            else:
                self.compiled[key] = _result_of(worker_exit)


def _result_of(worker_exit: WorkerExit) -> Binary | Outcome:
    if worker_exit.how == "out of time":
        limit = f"{settings.compile_seconds():g} s (AUTOTUNE_COMPILE_SECONDS)"
        return Outcome("timeout", f"the compile took more than {limit}")
    if worker_exit.how == "out of memory":
        limit = f"{settings.compile_gigabytes():g} GB of memory (AUTOTUNE_COMPILE_GB)"
        return Outcome("aborted", f"the compile took more than {limit}")
    result: Binary | Outcome = worker_exit.value or Outcome("aborted", worker_exit.cause)
    if isinstance(result, Outcome) and result.status == "compile_error" and worker_exit.cause:
        # MLIR's exception says only that a pass failed. The reason is in what it printed.
        return replace(result, reason=f"{result.reason} ({worker_exit.cause})")
    return result


def _compile_in_worker(pickled: bytes, target: object, lds_bytes: int) -> Binary | Outcome | None:
    """Returns None if the source cannot be unpickled here."""
    triton_api.become_compile_worker(target, lds_bytes)
    with suppress(Exception):
        return _compile(pickle.loads(pickled))
    return None


def _compile(source: KernelSource) -> Binary | Outcome:
    try:
        return summarise(source.compile())
    except triton_api.TooLarge as error:
        return Binary(lds_bytes=error.args[0])
    except Exception as error:
        return Outcome("compile_error", describe_error(error))


# Sending kernels to a worker.


_TORCH_LIMITS = {("torch", "finfo"), ("torch", "iinfo")}
"""These cannot be pickled, and the servers' kernels read their default arguments from them."""


class KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values that hold jit functions. Plain `pickle.loads` reads them back.

    A user's jit functions travel by value, so the worker needs neither their file nor their module.
    That serves notebooks and closures, and keeps the worker from running the user's script again.
    So do the user's enums: to import one from a server would take far longer than the compile.
    """

    def dump(self, value: Any) -> None:
        with ExitStack() as self._undo:
            super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, enum.EnumMeta) and not is_library(value.__module__):
            module = sys.modules.get(value.__module__)
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        if (type(value).__module__, type(value).__name__) in _TORCH_LIMITS:
            names = (name for name in dir(value) if not name.startswith("_"))
            return partial(SimpleNamespace, **{name: getattr(value, name) for name in names}), ()
        if not triton_api.is_jit(value):
            return super().reducer_override(value)
        function = value.fn
        module = sys.modules.get(function.__module__)
        if is_library(function.__module__) and getattr(module, function.__name__, None) is value:
            return getattr, (module, function.__name__)
        definition = (function.__code__, function.__defaults__, function.__kwdefaults__)
        state = (triton_api.portable_state(value), _globals_used(value), *definition)
        # The state is set once the object exists, so kernels may call each other in a cycle.
        return object.__new__, (type(value),), state, None, None, _rebuild


def _rebuild(kernel: Any, state: tuple[dict[str, Any], dict[str, Any], CodeType, Any, Any]) -> None:
    fields, names, code, defaults, keyword_defaults = state
    closure = tuple(CellType(names.get(name)) for name in code.co_freevars)
    function = FunctionType(code, names | {"__builtins__": builtins}, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    function.__qualname__ = fields["__qualname__"]
    triton_api.restore_state(kernel, fields, function)


def _globals_used(kernel: Any) -> dict[str, Any]:
    """Return the globals and closure variables that a kernel's source names."""
    scope, local_names = scope_of(kernel.fn), kernel.fn.__code__.co_varnames
    used: dict[str, Any] = {"__name__": kernel.fn.__module__}
    for path in _dotted_names_in(kernel.src):
        namespace, copy = scope, used
        for name in path:
            if name not in namespace:
                break
            value = namespace[name]
            if not isinstance(value, ModuleType) or is_library(value.__name__):
                # A parameter may share its name with a global tensor, which must stay behind.
                is_shadowed = copy is used and name in local_names
                if not is_shadowed or type(value).__name__ == "constexpr":
                    copy[name] = value
                break
            namespace, copy = vars(value), copy.setdefault(name, _PartialModule(value.__name__))
    return used


@functools.lru_cache(maxsize=1024)
def _dotted_names_in(source: str) -> tuple[tuple[str, ...], ...]:
    return tuple(dict.fromkeys(dotted_names(ast.parse(source))))


class _PartialModule(dict[str, Any]):
    """Unpickles as a module with only these members. Importing the real one could load torch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleType, (self.name,), dict(self)
