"""The caller's side of a fork server."""

import os
import select
import signal
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from autotune.errors import TuningError
from autotune.programs import cause_in
from autotune.workers.fork_server import Ending, Job
from autotune.workers.process import Subprocess


class ForkServer(Subprocess):
    """It starts when it is first needed. Only one thread at a time may use it.

    The server is not a child of this process, since a program may wait for all of its children.
    It ends when its connection closes.
    """

    def __init__(self, name: str, preload: str) -> None:
        """`preload` names a function, as `module:function`, that the server calls at its start."""
        super().__init__("autotune.workers.fork_server:serve", is_detached=True)
        self._name, self._preload = name, preload
        self._pending: set[Hashable] = set()
        self.endings: dict[Hashable, Ending] = {}
        os.register_at_fork(after_in_child=self._disconnect)

    def _start(self) -> None:
        super()._start()
        self._process.wait()  # It forks the server, and exits.
        self._pending.clear()
        self._connection.send(self._preload)

    def _disconnect(self) -> None:
        if self._owner is not None:
            self._connection.close()

    @property
    def is_running(self) -> bool:
        if self._owner != os.getpid() or self._connection.closed:
            return False
        (hangups := select.poll()).register(self._connection, select.POLLRDHUP)
        return not hangups.poll(0)

    def stop(self) -> str:
        if self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._disconnect()
        return cause_in(self._output()) or "no message"

    @property
    def pending(self) -> set[Hashable]:
        return self._pending if self._pending and self.is_running else set()

    def submit(self, key: Hashable, job: Job, connection: Connection | None = None) -> None:
        with self._exchange(server := self.connection()):
            server.send((key, job, connection is not None))
            if connection is not None:
                send_handle(server, connection.fileno(), 0)
        self._pending.add(key)
        self.collect(0)  # Unread answers would fill the socket and stall both sides.

    def cancel(self, key: Hashable) -> None:
        self.endings.pop(key, None)
        if key in self.pending:
            self._pending.remove(key)
            with self._exchange(self._connection) as server:
                server.send((key, None, False))

    def collect(self, seconds: float) -> None:
        """Move finished jobs to `endings`, and wait this long for the first."""
        if not self._pending:
            return
        with self._exchange(self.connection()) as server:
            while self._pending and server.poll(seconds):
                (key, ending), seconds = server.recv(), 0
                if key in self._pending:  # Or it was cancelled too late.
                    self._pending.remove(key)
                    self.endings[key] = ending

    @contextmanager
    def _exchange(self, server: Connection) -> Iterator[Connection]:
        try:
            yield server
        except (EOFError, OSError):
            raise TuningError(f"the {self._name} server ended with {self.stop()}") from None
        except BaseException:
            self.stop()  # An interrupt may have cut a message short.
            raise
