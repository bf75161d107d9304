"""The caller's side of the compile server."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from autotune import settings
from autotune.errors import AutotuneError, TuningError, warn
from autotune.runtime.compiler.binary import Binary, Failure
from autotune.runtime.compiler.server import Job, compile_source
from autotune.runtime.compiler.shipping import ship
from autotune.runtime.compiler.triton_api import Source, prepare_to_compile
from autotune.runtime.processes import COMPILE_SERVER, own_environment

Key = tuple[str, str, str]


def key_of(source: Source) -> Key:
    return source.kernel.cache_key, str(source.target.arch), source.key


class CompilePool:
    """Compiles in parallel into Triton's disk cache, where a later launch finds the binaries."""

    def __init__(self) -> None:
        self.compiled: dict[Key, Binary | Failure] = {}
        """A process compiles a source once, whether that works or fails."""
        self._server = COMPILE_SERVER
        self._pipe: Connection | None = None
        self._pending: dict[int, Key] = {}
        self._unshippable: set[Key] = set()
        self._job_ids = itertools.count()
        self._lock = threading.RLock()

    def start(self) -> Connection:
        """Let the server start up while the caller has other things to do."""
        with self._lock:
            if (pipe := self._server.connection()) is not self._pipe:
                self._pipe, self._pending = pipe, {}
            return pipe

    def compile(
        self,
        sources: Iterable[Source],
        lds_bytes: int,
        is_enough: Callable[[], bool],
        recompile: bool = False,
    ) -> None:
        """Compile sources in their order, until that `is_enough` or none is left.

        What is under way by then goes on in the background, for a later call to collect.
        """
        wanted = {key_of(source): source for source in sources}
        environment = own_environment() | ({"TRITON_ALWAYS_COMPILE": "1"} if recompile else {})
        with self._lock, self._watching_server():
            while todo := {key: each for key, each in wanted.items() if key not in self.compiled}:
                self._collect(0)
                self._submit(todo, lds_bytes, environment)
                if is_enough():
                    break
                if local := next((key for key in todo if key in self._unshippable), None):
                    self.compiled[local] = _compile_unprotected(todo[local], lds_bytes)
                    continue
                # This process will need the same to find the binaries, and has nothing else to do.
                with suppress(Exception):
                    prepare_to_compile(next(iter(todo.values())).target)
                self._collect(0.1)

    def abandon(self) -> None:
        """Cancel all that is under way."""
        with self._lock, self._watching_server():
            if self._pending:
                self.start().send(set(self._pending))
                self._pending = {}

    def _submit(self, todo: dict[Key, Source], lds_bytes: int, environment: dict[str, str]) -> None:
        pipe, workers = self.start(), settings.workers()
        limits = (lds_bytes, settings.compile_seconds(), settings.compile_gigabytes())
        context = (workers, environment, str(Path.cwd()))
        for key, source in todo.items():
            # A short queue keeps the workers busy, and does not hold up what is wanted next.
            if len(self._pending) >= 1.5 * workers:
                return
            if key in self.compiled or key in self._unshippable or key in self._pending.values():
                continue
            try:
                shipped = ship(source)
            except Exception:
                self._unshippable.add(key)
                continue
            job = Job(next(self._job_ids), shipped, source.target, *limits, *context)
            self._pending[job.id] = key
            pipe.send(job)
            self._collect(0)  # Unread answers would fill the socket and stall both sides.

    def _collect(self, timeout: float) -> None:
        while self._pending and self._pipe and self._pipe.poll(timeout):
            job_id, answer = self._pipe.recv()
            timeout = 0
            if (key := self._pending.pop(job_id, None)) is None:
                continue  # It was cancelled too late.
            if answer is None:
                self._unshippable.add(key)
            else:
                self.compiled[key] = answer

    @contextmanager
    def _watching_server(self) -> Iterator[None]:
        if self._pending:
            self.start()  # Jobs are lost if the server has died since, or if this is a fork.
        try:
            yield
        except (EOFError, OSError):
            raise TuningError(f"the compile server ended with {self._server.stop()}") from None
        except AutotuneError:
            raise
        except BaseException:
            if self._pipe is not None:
                self._server.stop()  # An interrupt may have cut a message short.
            raise


def _compile_unprotected(source: Source, lds_bytes: int) -> Binary | Failure:
    warn(
        f"{source.kernel.__name__} uses something that cannot be sent to a worker, so it is "
        "compiled in this process, one config at a time and with no protection from crashes"
    )
    return compile_source(source, lds_bytes)


POOL = CompilePool()
