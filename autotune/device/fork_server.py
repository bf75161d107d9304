"""Running a function in a process of its own, so that a crash or a hang costs only that call.

A new Python takes seconds to import Triton or torch. So a `ForkServer` imports them once, and then
forks a worker for each `WorkOrder`. The first half of this file is the caller's side, and `serve`
begins the server's. Importing this file loads neither torch nor Triton.
"""

import atexit
import ctypes
import fcntl
import gc
import os
import resource
import select
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn

from autotune import settings
from autotune.errors import TuningError
from autotune.fingerprint import digest
from autotune.programs import ProcessGroup, cause_in, describe_exit


def child_environment() -> dict[str, str]:
    """Return an environment in which another Python finds the modules that this one does."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | {"PYTHONPATH": search_path}


class Subprocess:
    """A new Python that calls one function, named as `module:function`, with a connection to us.

    `multiprocessing` would run the user's script again, and a fork would inherit its GPU context.
    """

    _command_prefix: tuple[str, ...] = ()
    _connection: Connection

    def __init__(self, function: str, variables: dict[str, str] | None = None) -> None:
        self._function, self._variables = function, variables or {}
        self._owner_pid: int | None = None
        self._files = ExitStack()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._close)

    @property
    def is_running(self) -> bool:
        """Whether the process is still connected. A fork of the caller has to start its own."""
        if self._owner_pid != os.getpid():
            return False
        hangups = select.poll()
        hangups.register(self._connection, select.POLLRDHUP)
        return not hangups.poll(0)

    def connection(self) -> Connection:
        """Return the connection to the process, which is started if it is not running."""
        if not self.is_running:
            self._close()
            self._start()
        return self._connection

    def _start(self) -> None:
        ours, theirs = Pipe()
        self._connection = self._files.enter_context(ours)
        self._log = self._files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        python = [sys.executable, "-m", __name__, str(theirs.fileno()), self._function]
        with theirs:
            self._group = ProcessGroup(
                [*self._command_prefix, *python],
                cwd=Path(__file__).parents[2],
                env=child_environment() | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        self._process, self._owner_pid = self._group.leader, os.getpid()

    def interrupt(self, seconds: float) -> None:
        """Give the process, if there is one, some seconds to end as on Ctrl-C. Then kill it."""
        if self._owner_pid == os.getpid():
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self.stop()

    def stop(self) -> str:
        """Kill the process and its workers, and return a description of how it ended."""
        if self.is_running:
            self._group.send(signal.SIGKILL)
        self._owner_pid = None
        self._group.close()
        self._log.seek(0)
        status, log = self._process.returncode, self._log.read().decode(errors="replace")
        # The shell that starts a `ForkServer` has no failure of its own to report.
        return describe_exit(status, log) if status else cause_in(log) or "no message"

    def _close(self) -> None:
        if self._owner_pid == os.getpid():
            self.stop()
        self._files.close()


@dataclass(frozen=True)
class Turn:
    """Makes a worker wait, across the whole machine, for one of `cores` and for its own `name`.

    So the ranks of a distributed program share the cores, and never do the same work at once.
    """

    cores: int
    name: str

    def take(self, held: ExitStack) -> bool:
        """Try to take the turn. It lasts until `held` closes and every fork made meanwhile ends.

        Turns are locks on the bytes of one file: the low bytes for cores, and high ones for names.
        """
        path = Path(tempfile.gettempdir(), f"autotune-{os.getuid()}.lock")
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        held.callback(os.close, file)

        def lock(byte: int) -> bool:
            flock = struct.pack("hhqqq", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
            with suppress(BlockingIOError):  # Unlike `lockf`'s, this lock is shared with forks.
                return bool(fcntl.fcntl(file, fcntl.F_OFD_SETLK, flock))
            return False

        name_byte = 2**16 + int(digest(self.name)[:12], 16)
        return lock(name_byte) and any(map(lock, range(self.cores)))


@dataclass(frozen=True)
class WorkOrder:
    call: Callable[..., object]
    """Runs in a worker. Its argument is the connection that was submitted with it, if any."""
    prepare: Callable[[], object] | None = None
    """Runs in the server before the fork, so that later workers inherit what it loads."""
    seconds: float = inf
    gigabytes: float = inf
    most_workers: float = inf
    turn: Turn | None = None
    environment: dict[str, str] = field(default_factory=child_environment)
    folder: Path = field(default_factory=Path.cwd)


@dataclass(frozen=True)
class WorkerExit:
    how: Literal["returned", "crashed", "killed", "out of time", "out of memory"]
    value: Any = None
    cause: str = ""
    """What went wrong, judging by the worker's exit status and output."""


class ForkServer(Subprocess):
    """The caller's side of a server, which starts when first needed. It is not thread-safe.

    A user's program may wait for all of its children, so the server must not be one. A shell starts
    it in the background, and it ends when its connection closes.
    """

    _command_prefix = ("/bin/sh", "-c", '"$@" &', "sh")

    def __init__(self, name: str, preload: str) -> None:
        """The server begins by calling `preload`, which names a function as `module:function`."""
        super().__init__(f"{__name__}:serve")
        self._name, self._preload = name, preload
        self._pending: set[Hashable] = set()
        self.exits: dict[Hashable, WorkerExit] = {}

    def _start(self) -> None:
        super()._start()
        self._pending.clear()
        with self._stopping_on_errors():
            self._group.release()
            self._group.close()  # This reaps the shell.
            self._connection.send(self._preload)

    @property
    def pending(self) -> set[Hashable]:
        """The keys of the orders that are queued or running."""
        return self._pending if self._pending and self.is_running else set()

    def submit(self, key: Hashable, order: WorkOrder, connection: Connection | None = None) -> None:
        server = self.connection()
        with self._stopping_on_errors():
            server.send((key, order, connection is not None))
            if connection is not None:
                send_handle(server, connection.fileno(), 0)
        self._pending.add(key)
        self.collect(0)  # Unread answers would fill the socket and stall both sides.

    def cancel(self, key: Hashable) -> None:
        self.exits.pop(key, None)
        if key in self.pending:
            self._pending.remove(key)
            with self._stopping_on_errors():
                self._connection.send((key, None, False))

    def collect(self, seconds: float) -> None:
        """Move finished orders from `pending` to `exits`, waiting up to `seconds` for the first."""
        if not self._pending:
            return
        server = self.connection()
        with self._stopping_on_errors():
            while self._pending and server.poll(seconds):
                key, worker_exit = server.recv()
                seconds = 0
                if key in self._pending:  # Otherwise it was cancelled as it finished.
                    self._pending.remove(key)
                    self.exits[key] = worker_exit

    @contextmanager
    def _stopping_on_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise TuningError(f"the {self._name} server ended with {self.stop()}") from None
        except BaseException:
            self.stop()  # An interrupt may have cut a message short.
            raise


# The compile server loads Triton but not torch. The sandbox's server also loads torch, but leaves
# the GPU alone, since a GPU context does not survive a fork.
COMPILE_SERVER = ForkServer("compile", "autotune.device.compile:triton_api.prepare_to_compile")
SANDBOX_SERVER = ForkServer("sandbox", "autotune.device.sandbox:triton_api.prepare_to_compile")


def start_helpers(isolate: bool) -> None:
    """Start the servers early, so that they load their libraries while the caller loads torch."""
    if not settings.interpreting():
        COMPILE_SERVER.connection()
        if isolate:
            SANDBOX_SERVER.connection()


def stop_helpers() -> None:
    for server in (COMPILE_SERVER, SANDBOX_SERVER):
        if server.is_running:
            server.stop()


def serve(client: Connection) -> None:
    """Fork a worker for each order, and send back how it ended, until the client hangs up.

    Each message is `(key, order, has_connection)`. An order of None cancels the one with that key.
    """
    queued: dict[Hashable, tuple[WorkOrder, list[Connection]]] = {}
    workers: dict[Hashable, _Fork] = {}
    gc.disable()  # Collections would slow the imports, and find next to nothing.
    with suppress(Exception):  # If this failure matters, each worker will report it.
        resolve_name(client.recv())()
    gc.freeze()  # A worker's garbage collector would otherwise copy every page that it visits.
    gc.enable()
    with suppress(EOFError, ConnectionError):
        while True:
            # Nothing wakes this server when another one gives a turn back, so it has to poll.
            seconds = 0.02 if any(order.turn for order, _ in queued.values()) else 0.2
            ready = wait([client, *(worker.pipe for worker in workers.values())], seconds)
            for key, worker in list(workers.items()):
                if worker_exit := worker.reap() if worker.pipe in ready else worker.check_limits():
                    del workers[key]
                    client.send((key, worker_exit))
            while client.poll():
                key, order, has_connection = client.recv()
                queued.pop(key, None)
                if key in workers:
                    workers.pop(key).kill()
                if order is not None:
                    queued[key] = order, [Connection(recv_handle(client))] if has_connection else []
            for key, (order, _) in list(queued.items()):
                with ExitStack() as held:
                    has_room = len(workers) < order.most_workers
                    if has_room and (order.turn is None or order.turn.take(held)):
                        workers[key] = _Fork(*queued.pop(key))
    for worker in workers.values():
        worker.kill()


class _Fork:
    """A worker that carries out one order, as its server sees it."""

    def __init__(self, order: WorkOrder, connections: list[Connection]) -> None:
        if order.prepare is not None:
            with suppress(Exception):
                order.prepare()
        self._order, self._deadline = order, time.monotonic() + order.seconds
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, answers = Pipe(duplex=False)
        self._pid = os.fork()
        if self._pid == 0:
            self._work(answers, connections)
        for connection in (answers, *connections):
            connection.close()

    def _work(self, answers: Connection, connections: list[Connection]) -> NoReturn:
        try:
            die_with_parent()
            os.setpgid(0, 0)  # Lets `kill` reach ptxas and the linker too.
            for stream in (1, 2):
                os.dup2(self._log.fileno(), stream)
            # The caller may have changed all of these since the server started.
            os.environ.clear()
            os.environ.update(self._order.environment)
            sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
            os.chdir(self._order.folder)
            answers.send(self._order.call(*connections))
        except Exception as error:
            os.write(2, f"Exception {error!r}\n".encode())
        finally:
            os._exit(1)

    def reap(self) -> WorkerExit:
        """Say how the worker ended. Call this once its pipe is readable."""
        try:
            value = self.pipe.recv()
        except EOFError:
            status, log = self._wait()
            was_killed = -status in (signal.SIGKILL, signal.SIGTERM)
            return WorkerExit(
                "killed" if was_killed else "crashed", cause=describe_exit(status, log)
            )
        return WorkerExit("returned", value, cause_in(self.kill()) or "")

    def check_limits(self) -> WorkerExit | None:
        """Kill the worker if it has taken too much time or memory, and then say which."""
        is_late, gigabytes = time.monotonic() > self._deadline, 0.0
        with suppress(OSError):
            resident_pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
            gigabytes = resident_pages * resource.getpagesize() / 2**30
        if is_late or gigabytes > self._order.gigabytes:
            self.kill()
            return WorkerExit("out of time" if is_late else "out of memory")
        return None

    def kill(self) -> str:
        """Kill the worker and its children, and return its output."""
        os.kill(self._pid, signal.SIGKILL)
        with suppress(ProcessLookupError):  # It may not have made its group yet.
            os.killpg(self._pid, signal.SIGKILL)
        return self._wait()[1]

    def _wait(self) -> tuple[int, str]:
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with self._log, self.pipe:
            self._log.seek(0)
            return status, self._log.read(2**20).decode(errors="replace")


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, and write no core dump if it crashes."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":  # Every `Subprocess` begins here.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An inherited SIG_IGN would break `waitpid`.
    resolve_name(sys.argv[2])(Connection(int(sys.argv[1])))
