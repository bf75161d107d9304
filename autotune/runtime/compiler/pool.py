"""The caller's side of the compile server."""

import itertools
import os
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from autotune import settings
from autotune.errors import TuningError, warn
from autotune.runtime.compiler.binary import Binary, Failure
from autotune.runtime.compiler.server import Answer, Job, compile_source
from autotune.runtime.compiler.shipping import ship
from autotune.runtime.compiler.triton_api import Source, prepare_to_compile
from autotune.runtime.processes import Helper

Key = tuple[str, str, str]


def key_of(source: Source) -> Key:
    return source.kernel.cache_key, str(source.target.arch), source.key


class CompilePool:
    """Compiles in parallel into Triton's disk cache, where a later launch finds the binaries."""

    def __init__(self) -> None:
        self._server = Helper(__package__)
        self._done: dict[Key, Binary | Failure] = {}
        self._job_ids = itertools.count()
        self._lock = threading.RLock()

    def start(self) -> None:
        """Let the server start up while the caller has other things to do."""
        with self._lock:
            self._server.connection()

    def compile(
        self,
        sources: Iterable[Source],
        lds_bytes: int,
        *,
        deadline: float = float("inf"),
        required: Collection[Key] = (),
        recompile: bool = False,
    ) -> dict[Key, Binary | Failure]:
        """Compile what the deadline allows, and the `required` sources in any case.

        A process compiles a source once, whether that works or fails.
        """
        wanted = {key_of(source): source for source in sources}
        with self._lock:
            environment = os.environ | ({"TRITON_ALWAYS_COMPILE": "1"} if recompile else {})
            todo = {key: source for key, source in wanted.items() if key not in self._done}
            for key, answer in self._run(todo, lds_bytes, environment, deadline, required):
                self._done[key] = answer or _compile_unprotected(wanted[key], lds_bytes)
            return {key: self._done[key] for key in wanted if key in self._done}

    def _run(
        self,
        sources: dict[Key, Source],
        lds_bytes: int,
        environment: dict[str, str],
        deadline: float,
        required: Collection[Key],
    ) -> Iterator[tuple[Key, Answer]]:
        if not sources:
            return
        pipe = self._server.connection()
        limits = (lds_bytes, settings.compile_seconds(), settings.compile_gigabytes())
        context = (settings.workers(), environment, str(Path.cwd()))
        pending: dict[int, Key] = {}

        def answers(timeout: float) -> Iterator[tuple[Key, Answer]]:
            while pending and pipe.poll(timeout):
                job_id, answer = pipe.recv()
                if job_id in pending:  # Else it was cancelled too late.
                    yield pending.pop(job_id), answer
                timeout = 0

        try:
            for key, source in sources.items():
                try:
                    shipped = ship(source)
                except Exception:
                    yield key, None
                    continue
                job = Job(next(self._job_ids), shipped, source.target, *limits, *context)
                pending[job.id] = key
                pipe.send(job)
                yield from answers(0)  # Unread answers would fill the socket and stall both sides.
            # This process will need the same to find the binaries, and has nothing else to do.
            with suppress(Exception):
                prepare_to_compile(source.target)
            while pending and (time.monotonic() < deadline or {*required} & {*pending.values()}):
                yield from answers(0.1)
        except (EOFError, OSError):
            raise TuningError(f"the compile server ended with {self._server.stop()}") from None
        except BaseException:
            self._server.stop()  # An interrupt may have cut a message short.
            raise
        if pending:
            pipe.send(set(pending))


def _compile_unprotected(source: Source, lds_bytes: int) -> Binary | Failure:
    warn(
        f"{source.kernel.__name__} uses something that cannot be sent to a worker, so it is "
        "compiled in this process, one config at a time and with no protection from crashes"
    )
    return compile_source(source, lds_bytes)


POOL = CompilePool()
