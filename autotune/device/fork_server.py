"""The two helper processes. Starting them needs neither torch nor Triton.

The caller's side of a fork server.

A server that loads a library once and forks a worker for each job, so a crash costs one job.

How the fork servers of one machine's ranks share its cores, and never do one job at once.

Starting a process without running the caller's script again.
"""

import atexit
import ctypes
import fcntl
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any, Literal, NoReturn

from autotune import settings
from autotune.errors import TuningError
from autotune.fingerprint import digest
from autotune.programs import cause_in, describe_exit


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


_FIRST_NAME = 2**16


@dataclass(frozen=True)
class Turn:
    """What a job waits for: one of the machine's cores, and no other job of that name."""

    cores: int
    name: str


class Turns:
    """Each is a lock on one byte of a file. Forks do not inherit it, and it ends with its owner."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[int, int]] = {}

    @cached_property
    def _file(self) -> int:
        path = Path(tempfile.gettempdir(), f"autotune-{os.getuid()}.lock")
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def take(self, key: Hashable, turn: Turn) -> bool:
        name = _FIRST_NAME + int(digest(turn.name)[:12], 16)
        if not self._lock(name):
            return False
        own = {core for core, _ in self._held.values()}
        for core in range(turn.cores):
            if core not in own and self._lock(core):
                self._held[key] = core, name
                return True
        self._unlock(name)
        return False

    def give_back(self, key: Hashable) -> None:
        for byte in self._held.pop(key, ()):
            self._unlock(byte)

    def _lock(self, byte: int) -> bool:
        file = self._file
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)


@dataclass(frozen=True)
class Job:
    call: Callable[..., object]
    """It gets the connection that was submitted with it, if there is one."""
    prepare: Callable[[], object] = tuple
    """Runs in the server, so that later workers inherit what it loads."""
    seconds: float = inf
    gigabytes: float = inf
    most_workers: float = inf
    environment: dict[str, str] = field(default_factory=own_environment)
    folder: Path = field(default_factory=Path.cwd)
    turn: Turn | None = None


@dataclass(frozen=True)
class Ending:
    how: Literal["returned", "crashed", "killed", "out of time", "out of memory"]
    value: Any = None
    cause: str = ""
    """From the worker's exit status and output."""


class _Worker:
    def __init__(self, job: Job, handles: list[int]) -> None:
        self.job = job
        self.deadline = time.monotonic() + job.seconds
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, answers = Pipe(duplex=False)
        self.pid = os.fork()
        if self.pid == 0:
            self._work(answers, handles)
        answers.close()
        for handle in handles:
            os.close(handle)

    def _work(self, answers: Connection, handles: list[int]) -> NoReturn:
        try:
            die_with_parent()
            os.setpgid(0, 0)  # So that ptxas and the linker end with it.
            for stream in (1, 2):
                os.dup2(self.log.fileno(), stream)
            # The caller may have changed these since the server started.
            os.environ.clear()
            os.environ.update(self.job.environment)
            sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
            os.chdir(self.job.folder)
            answers.send(self.job.call(*map(Connection, handles)))
        except Exception as error:
            os.write(2, f"Exception {error!r}\n".encode())
        finally:
            os._exit(1)

    def ending(self, has_finished: bool) -> Ending | None:
        """None while it runs within its limits."""
        if has_finished:
            with suppress(EOFError):
                return Ending("returned", self.pipe.recv(), cause_in(self.reap()[1]) or "")
            code, log = self.reap(kill=False)
            is_killed = -code in (signal.SIGKILL, signal.SIGTERM)
            return Ending("killed" if is_killed else "crashed", None, describe_exit(code, log))
        is_late = time.monotonic() > self.deadline
        if is_late or self._gigabytes() > self.job.gigabytes:
            self.reap()
            return Ending("out of time" if is_late else "out of memory")
        return None

    def _gigabytes(self) -> float:
        with suppress(OSError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") / 2**30
        return 0

    def reap(self, kill: bool = True) -> tuple[int, str]:
        """Its exit code and its output."""
        if kill:
            os.kill(self.pid, signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.log, self.pipe:
            self.log.seek(0)
            return code, self.log.read(2**20).decode(errors="replace")


def serve(client: Connection) -> None:
    """Messages are `(key, job, has_connection)`. A job of None cancels the one with that key."""
    waiting: deque[tuple[Hashable, Job, list[int]]] = deque()
    workers: dict[Hashable, _Worker] = {}
    turns = Turns()
    with suppress(Exception):  # If it matters, each job will say so.
        resolve_name(client.recv())()
    with suppress(EOFError, ConnectionError):
        while True:
            pipes = [worker.pipe for worker in workers.values()]
            # Nothing wakes this server when another one gives a turn back.
            ready = wait([client, *pipes], 0.02 if any(job.turn for _, job, _ in waiting) else 0.2)
            for key, worker in list(workers.items()):
                if ending := worker.ending(worker.pipe in ready):
                    del workers[key]
                    turns.give_back(key)
                    client.send((key, ending))
            while client.poll():
                key, job, has_connection = client.recv()
                waiting = deque(each for each in waiting if each[0] != key)
                if key in workers:
                    workers.pop(key).reap()
                    turns.give_back(key)
                if job is not None:
                    waiting.append((key, job, [recv_handle(client)] if has_connection else []))
            for _ in range(len(waiting)):
                key, job, handles = entry = waiting.popleft()
                has_room = len(workers) < job.most_workers
                if has_room and (not job.turn or turns.take(key, job.turn)):
                    with suppress(Exception):
                        job.prepare()
                    workers[key] = _Worker(job, handles)
                else:
                    waiting.append(entry)
    for worker in workers.values():
        worker.reap()


class ForkServer(Subprocess):
    """It starts when it is first needed. Only one thread at a time may use it.

    The server is not a child of this process, since a program may wait for all of its children.
    It ends when its connection closes.
    """

    def __init__(self, name: str, preload: str) -> None:
        """`preload` names a function, as `module:function`, that the server calls at its start."""
        super().__init__("autotune.device.fork_server:serve", is_detached=True)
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


COMPILE_SERVER = ForkServer("compile", "autotune.device.triton_api:prepare_to_compile")
"""It loads Triton but not torch."""
SANDBOX_SERVER = ForkServer("sandbox", "autotune.device.gpu:preload")
"""It loads torch but touches no GPU, so that its forks can."""


def start_helpers(isolate: bool) -> None:
    """Each takes seconds to load, which a caller can spend on loading torch itself."""
    if not settings.interpreting():
        for server in (COMPILE_SERVER, SANDBOX_SERVER)[: 1 + isolate]:
            server.connection()


def stop_helpers() -> None:
    for server in (COMPILE_SERVER, SANDBOX_SERVER):
        if server.is_running:
            server.stop()
