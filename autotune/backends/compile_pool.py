"""Compiling in parallel into Triton's disk cache, where a later launch finds the binaries."""

import pickle
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from autotune import settings
from autotune.backends import pickling, triton_api
from autotune.backends.binary import Binary, summarise
from autotune.backends.helpers import COMPILE_SERVER
from autotune.backends.triton_api import Source
from autotune.errors import advise, one_line
from autotune.locks import new_lock
from autotune.search.bench import Outcome
from autotune.workers.fork_server import Ending, Job
from autotune.workers.process import own_environment
from autotune.workers.turns import Turn


class CompilePool:
    def __init__(self) -> None:
        self.compiled: dict[Hashable, Binary | Outcome] = {}
        """By source id. A process compiles a source once, whether that works or fails."""
        self._server = COMPILE_SERVER
        self._unpicklable: set[Hashable] = set()
        self._retried: set[Hashable] = set()
        self._lock = new_lock()

    def start(self) -> None:
        """Let the server start up while the caller has other things to do."""
        with self._lock:
            self._server.connection()

    def compile(
        self,
        sources: Iterable[Source],
        lds_bytes: int,
        is_enough: Callable[[], bool] = lambda: False,
        recompile: bool = False,
    ) -> None:
        """Compile sources in their order, until that `is_enough` or none is left.

        What is under way by then goes on in the background, for a later call to collect.
        """
        wanted = {source.id: source for source in sources}
        environment = own_environment() | ({"TRITON_ALWAYS_COMPILE": "1"} if recompile else {})
        with self._lock:
            if not (self._server.is_running or recompile):
                self._load_cached(wanted.values())
            while todo := [each for key, each in wanted.items() if key not in self.compiled]:
                self._collect(0)
                self._submit(todo, lds_bytes, environment)
                if is_enough():
                    break
                if local := next((each for each in todo if each.id in self._unpicklable), None):
                    advise(
                        f"{local.kernel.__name__} uses something that cannot be sent to a worker, "
                        "so it is compiled in this process, one config at a time and with no "
                        "protection from crashes"
                    )
                    self.compiled[local.id] = _compile(local)
                    continue
                # Fill Triton's caches here while waiting: loading the binaries needs them too.
                with suppress(Exception):
                    triton_api.prepare_to_compile(todo[0].target)
                self._collect(0.1)

    def cancel(self) -> None:
        """End all that is under way."""
        with self._lock:
            for key in list(self._server.pending):
                self._server.cancel(key)

    def _load_cached(self, sources: Iterable[Source]) -> None:
        """So that a process whose kernels are all compiled never starts the server."""
        with suppress(Exception):  # A worker will say what is wrong.
            for source in (source for source in sources if source.id not in self.compiled):
                if (cached := source.compile(only_if_cached=True)) is None:
                    return
                self.compiled[source.id] = summarise(cached)

    def _submit(self, todo: list[Source], lds_bytes: int, environment: dict[str, str]) -> None:
        server, shared = self._server, settings.shared_workers()
        workers = min(shared, settings.MOST_WORKERS) if shared else settings.workers()
        limits = (settings.compile_seconds(), settings.compile_gigabytes(), workers)
        for source in todo:
            # A short queue keeps the workers busy, and does not hold up what is wanted next.
            if len(server.pending) >= 1.5 * workers:
                return
            known = (self.compiled, self._unpicklable, server.pending, server.endings)
            if any(source.id in each for each in known):
                continue
            try:
                call = partial(_compile_pickled, pickling.dumps(source), source.target, lds_bytes)
            except Exception:
                self._unpicklable.add(source.id)
                continue
            prepare = partial(triton_api.prepare_to_compile, source.target)
            # A rank that waits for another's compile then finds it in Triton's cache.
            turn = Turn(shared, str(source.id)) if shared else None
            server.submit(source.id, Job(call, prepare, *limits, environment, turn=turn))

    def _collect(self, seconds: float) -> None:
        self._server.collect(0 if self._server.endings else seconds)
        while self._server.endings:
            key, ending = self._server.endings.popitem()
            if ending.how in ("killed", "out of time") and key not in self._retried:
                self._retried.add(key)  # It may have been chance.
            elif ending.how == "returned" and ending.value is None:
                self._unpicklable.add(key)
            else:
                self.compiled[key] = _result_of(ending)


def _result_of(ending: Ending) -> Binary | Outcome:
    if ending.how == "out of time":
        limit = f"{settings.compile_seconds():g} s (AUTOTUNE_COMPILE_SECONDS)"
        return Outcome("timeout", f"the compile took more than {limit}")
    if ending.how == "out of memory":
        limit = f"{settings.compile_gigabytes():g} GB of memory (AUTOTUNE_COMPILE_GB)"
        return Outcome("aborted", f"the compile took more than {limit}")
    made: Binary | Outcome = ending.value or Outcome("aborted", ending.cause)
    if isinstance(made, Outcome) and made.status == "compile_error" and ending.cause:
        # MLIR says only that a pass failed; it prints why.
        return replace(made, reason=f"{made.reason} ({ending.cause})")
    return made


def _compile_pickled(source: bytes, target: object, lds_bytes: int) -> Binary | Outcome | None:
    """In a worker. None means that the kernel could not be rebuilt there."""
    triton_api.become_compile_worker(target, lds_bytes)
    with suppress(Exception):
        return _compile(pickle.loads(source))
    return None


def _compile(source: Source) -> Binary | Outcome:
    try:
        return summarise(source.compile())
    except triton_api.TooLarge as error:
        return Binary(lds_bytes=error.args[0])
    except Exception as error:
        return Outcome("compile_error", one_line(error))


POOL = CompilePool()
