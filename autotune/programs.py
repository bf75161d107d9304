"""The variables that make a new Python process run our `sitecustomize`.

Ending one of our own processes on a signal, without leaving its temporary files.

Running a user's workload, and passing our signals on to all of its processes.

Running a vendor's tool, under limits on its time and its output.

A program and all that it starts, so that no grandchild is left on the GPU.

What is kept of a tool's output, so that memory does not grow with it.

Saying why a process ended.

Locks that a fork of this process can still take.
"""

import os
import re
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

from autotune.errors import InputError, warn

_LOCKS: "WeakSet[threading.RLock]" = WeakSet()


def new_lock() -> "threading.RLock":
    """A reentrant lock. A fork frees it, unless the thread that forked is the one that holds it."""
    _LOCKS.add(lock := threading.RLock())
    return lock


def _free_locks_of_lost_threads() -> None:
    for lock in _LOCKS:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_locks_of_lost_threads)


_CAUSES = (
    r"LLVM ERROR.*",
    r"Memory Fault Error.*",  # HIP's line names the kernel, and the next one does not.
    r"Memory access fault.*",
    r"Assertion .*",
    r"Tensile::FATAL.*",
    r"(?m)^\w*(Error|Exception)\b.*",
    r"(?<=error: ).*",
)


def cause_in(log: str) -> str | None:
    """The line of a process's output that most likely says what went wrong."""
    for pattern in _CAUSES:
        if match := re.search(pattern, log):
            return match[0].strip()[:300]
    return None


def describe_exit(code: int, log: str) -> str:
    names = {-each.value: each.name for each in signal.Signals}  # Real-time signals have none.
    ending = names.get(code, f"signal {-code}") if code < 0 else f"exit status {code}"
    return f"{ending}: {cause}" if (cause := cause_in(log)) else ending


END_BYTES = 2**20
MAX_RESULT_BYTES = 32 * 2**20
MAX_RESULT_LINES = 100_000

HasResult = Callable[[str], object]
"""Tells whether some lines hold anything that the caller will read."""


class Excerpt:
    """The start and the end of a stream, and between them the lines that hold results."""

    def __init__(self, has_result: HasResult) -> None:
        self._has_result = has_result
        self._kept: list[str] = []
        self._latest: deque[bytes] = deque()
        self._unfinished_line = b""
        self._start_bytes = self._latest_bytes = self._result_bytes = self._result_lines = 0

    @property
    def is_full(self) -> bool:
        return self._result_bytes > MAX_RESULT_BYTES or self._result_lines > MAX_RESULT_LINES

    @property
    def text(self) -> str:
        end = b"".join([*self._latest, self._unfinished_line])
        return "".join([*self._kept, end.decode(errors="replace")])

    def add(self, data: bytes) -> None:
        lines, newline, rest = (self._unfinished_line + data).rpartition(b"\n")
        self._unfinished_line = rest[:END_BYTES]
        if newline:
            self._latest.append(lines + newline)
            self._latest_bytes += len(lines) + 1
        while self._latest_bytes > END_BYTES and len(self._latest) > 1:
            self._latest_bytes -= len(oldest := self._latest.popleft())
            self._sift(oldest)

    def _sift(self, lines: bytes) -> None:
        text = lines.decode(errors="replace")
        if self._start_bytes < END_BYTES:
            self._start_bytes += len(lines)
            self._kept.append(text)
        elif self._has_result(text):
            results = [line + "\n" for line in text.split("\n") if self._has_result(line)]
            self._kept += results
            self._result_lines += len(results)
            self._result_bytes += sum(map(len, results))


POLL_SECONDS = 0.05

# Its input ends only if this process dies, which no code of ours may live to see.
_WATCHER = 'read -r _; kill -KILL "-$0"'


class ProcessGroup:
    """Leaving its `with` block kills all of it, unless it was released. So does our own death."""

    def __init__(self, command: Sequence[str | Path], **options: Any) -> None:
        # In a session of its own it can still read the terminal. A mere group would be suspended.
        self.leader = subprocess.Popen(command, start_new_session=True, **options)
        self._is_released = False
        try:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHER, str(self.leader.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            self.send(signal.SIGKILL)
            raise

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, *error: object) -> None:
        with self.leader, self._watcher:
            if not self._is_released:
                self.send(signal.SIGKILL)
            self._watcher.kill()

    def release(self) -> None:
        self._is_released = True

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, number)

    @property
    def is_running(self) -> bool:
        """Zombies do not count: in a container, there may be nothing to reap them."""
        for status in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):  # It ended meanwhile.
                state, _, group = (status / "stat").read_bytes().rpartition(b")")[2].split()[:3]
                if int(group) == self.leader.pid and state != b"Z":
                    return True
        return False


MAX_PRINTED_BYTES = 2**30


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    status: int | None
    """None if the time limit ended it."""
    limit: float
    printed_too_much: bool = False

    @property
    def failure(self) -> str | None:
        if self.printed_too_much:
            return "stopped at the limit on its output"
        if self.status is None:
            return f"stopped at the limit of {self.limit:g} s"
        return describe_exit(self.status, f"{self.errors}\n{self.output}") if self.status else None


def run_tool(
    command: Sequence[str | Path],
    seconds: float,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    has_result: HasResult = lambda lines: False,
) -> Finished:
    """Run a program to its end or to a limit. All that it prints goes to `log`, if given.

    Of a long output, only the two ends and the lines that hold results are returned.
    """
    output, errors, printed = Excerpt(has_result), Excerpt(has_result), 0
    status: int | None
    with (
        log.open("wb") if log else nullcontext() as copy,
        ProcessGroup(
            # Through the shell, a program that cannot start is one more exit status.
            ["/bin/sh", "-c", 'exec "$@"', "sh", *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if log else subprocess.PIPE,
        ) as group,
    ):
        deadline, is_too_much = time.monotonic() + seconds, False
        for is_error, data in _printed_by(group, deadline):
            (errors if is_error else output).add(data)
            if copy:
                copy.write(data)
                copy.flush()
            printed += len(data)
            if is_too_much := printed > MAX_PRINTED_BYTES or output.is_full or errors.is_full:
                group.send(signal.SIGKILL)
                break
        try:
            status = group.leader.wait(None if is_too_much else deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
    return Finished(output.text, errors.text, status, seconds, is_too_much)


def _printed_by(group: ProcessGroup, deadline: float) -> Iterator[tuple[bool, bytes]]:
    """Each piece as it comes, and whether it came on stderr."""
    leader = group.leader
    with selectors.DefaultSelector() as pipes:
        for pipe in filter(None, (leader.stdout, leader.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map() and time.monotonic() < deadline:
            if has_ended := leader.poll() is not None:
                group.send(signal.SIGKILL)  # What it left running may hold the pipes open.
            ready = pipes.select(0 if has_ended else POLL_SECONDS)
            if has_ended and not ready:
                return
            for key, _ in ready:
                if data := os.read(key.fd, 2**16):
                    yield key.fileobj is leader.stderr, data
                else:
                    pipes.unregister(key.fileobj)


def environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


GRACE_SECONDS = 20.0
"""Less than the 30 s after which Kubernetes and Slurm kill us too."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run_workload(command: Sequence[str], environment: Mapping[str, str]) -> int | None:
    """Run a user's command with its output on stderr. Returns None if a signal to us stopped it.

    A server runs until it is stopped, and what it logged until then is the result.
    """
    with signals_held(*STOP_SIGNALS, signal.SIGTSTP, signal.SIGWINCH) as received:
        try:
            group = ProcessGroup(command, env=environment, stdout=sys.stderr)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        with group:
            stops: list[int] = []
            # One Ctrl-C is the command's own to handle, for as long as it takes.
            while group.leader.poll() is None and stops in ([], [signal.SIGINT]):
                stops += _pass_on(received, group)
            if stops := stops + _pass_on(received, group, seconds=0):
                _wait_for_all(group, received)
                return None
            group.release()  # It may have been meant to leave a server running.
            return group.leader.returncode


@contextmanager
def signals_held(*numbers: int) -> Iterator[list[int]]:
    """List these signals as they come, and do nothing else. Under `nohup` one stays ignored."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _pass_on(received: list[int], group: ProcessGroup, seconds: float = POLL_SECONDS) -> list[int]:
    """Wait a moment, and send on the signals that came. Returns those that mean stop."""
    time.sleep(seconds)
    numbers = [received.pop(0) for _ in range(len(received))]
    for number in numbers:
        if number == signal.SIGTSTP:  # A group with no terminal would ignore Ctrl-Z itself.
            group.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            group.send(signal.SIGCONT)
        else:
            group.send(number)
    return [number for number in numbers if number in STOP_SIGNALS]


def _wait_for_all(group: ProcessGroup, received: list[int]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while group.is_running:
        if time.monotonic() > deadline:
            warn(f"the workload still ran {GRACE_SECONDS:g} s after the signal, and was killed")
            return
        _pass_on(received, group)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP run every `finally`, as Ctrl-C does, and then end the process as usual.

    This is never for a user's program, whose signals are its own. Under `nohup` one stays ignored.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        # A signal often comes twice, and the second must not cut the cleaning short.
        if len(received) == 1 or sys.exc_info()[1] is None:
            raise SystemExit(128 + number)

    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


PATCH = "AUTOTUNE_PATCH"
"""Patch Triton when it is imported. The value is the summary's format, `text` or `json`."""
OPENED_LOG = "AUTOTUNE_OPENED_LOG"
"""A file in which to note each tuned file that is opened."""

_FOLDER = str(Path(__file__).parent / "startup" / "on_path")


def startup_variables(environment: Mapping[str, str], name: str, value: str) -> dict[str, str]:
    """What to add to `environment` so that our `sitecustomize` runs and acts on `name`."""
    folders = filter(None, [_FOLDER, environment.get("PYTHONPATH")])
    return {name: value, "PYTHONPATH": os.pathsep.join(folders)}
