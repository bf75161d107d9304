"""Starting a process without running the caller's script again."""

import atexit
import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from autotune.programs import describe_exit


def own_environment() -> dict[str, str]:
    """With which another process finds the modules that this one does."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | {"PYTHONPATH": search_path}


class Subprocess:
    """A new Python that runs one function, named as `module:function`, on a connection to us.

    `multiprocessing` would import the caller's main script again, and a fork would inherit its GPU.
    """

    _process: "subprocess.Popen[bytes]"
    _connection: Connection
    _log: IO[bytes]

    def __init__(
        self, function: str, variables: dict[str, str] | None = None, is_detached: bool = False
    ) -> None:
        """A process that `is_detached` runs the function in a fork, and exits at once."""
        self._arguments = [function, *(["--detach"] if is_detached else [])]
        self._variables = variables or {}
        self._owner: int | None = None
        atexit.register(self._close)

    @property
    def is_running(self) -> bool:
        """A fork of this process does not share it."""
        return self._owner == os.getpid() and self._process.poll() is None

    def connection(self) -> Connection:
        """Starts the process if it is not running."""
        if not self.is_running:
            self._start()
        return self._connection

    def _start(self) -> None:
        if self._owner is not None:
            self._log.close()
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __package__, str(theirs.fileno()), *self._arguments],
                cwd=Path(__file__).parents[2],
                env=own_environment() | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        self._owner = os.getpid()

    def _close(self) -> None:
        if self._owner == os.getpid():
            self.stop()
            self._log.close()

    def interrupt(self, seconds: float) -> None:
        """Give the process, if there is one, a while to end as it would on Ctrl-C."""
        if self.is_running:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self.stop()

    def stop(self) -> str:
        """End the process, and with it its workers. Returns how it ended."""
        self._process.kill()
        return describe_exit(self._process.wait(), self._output())

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def die_with_parent() -> None:
    """Also forgo core dumps, since these processes are expected to crash."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
