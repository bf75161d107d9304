"""Running other programs, and living with signals and forks in this one.

Every program is started as a `ProcessGroup`, so that no grandchild is left holding the GPU.
`run_tool` runs a vendor's tool under limits on its time and output. `run_workload` runs a user's
command and passes our signals on to it. `describe_exit` says why a process ended.
"""

import math
import os
import re
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

from autotune.errors import InputError, warn

POLL_SECONDS = 0.05
GRACE_SECONDS = 20.0
"""How long a workload may take to stop. Kubernetes and Slurm kill this process too after 30 s."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

END_BYTES = 2**20
"""About this much is kept of the start of a tool's output, and up to twice this of its end."""
MAX_RESULT_BYTES = 32 * 2**20
MAX_RESULT_LINES = 100_000
MAX_PRINTED_BYTES = 2**30


class ProcessGroup:
    """A program and all that it starts.

    Unless it was released, the whole group is killed when it is closed or when this process dies.
    """

    def __init__(self, command: Sequence[str | Path], **popen_options: Any) -> None:
        # In its own session the program can still read the terminal, where a background process
        # group would be suspended for trying.
        self.leader = subprocess.Popen(command, start_new_session=True, **popen_options)
        self._is_released = False
        try:
            # No code of ours runs after a SIGKILL, but this shell sees its input close.
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", 'read -r _; kill -KILL "-$0"', str(self.leader.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            self.send(signal.SIGKILL)
            raise

    def release(self) -> None:
        """Let the group outlive its leader and this process. Closing still waits for the leader."""
        self._is_released = True

    def close(self) -> None:
        with self.leader, self._watcher:
            if not self._is_released:
                self.send(signal.SIGKILL)
            self._is_released = True  # The group's id may now be reused.
            self._watcher.kill()

    def send(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, signal_number)

    @property
    def is_running(self) -> bool:
        """Whether any member is alive. Zombies do not count: a container may never reap them."""
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):  # The process ended meanwhile.
                state, _, group = (process / "stat").read_bytes().rpartition(b")")[2].split()[:3]
                if int(group) == self.leader.pid and state != b"Z":
                    return True
        return False


@dataclass(frozen=True)
class ToolRun:
    output: str
    errors: str
    status: int | None
    """The exit status, or None if the time limit ended the tool."""
    failure: str | None
    """Why the tool failed, or None if it succeeded."""


def run_tool(
    command: Sequence[str | Path],
    seconds: float,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    has_result: Callable[[str], object] = lambda lines: False,
) -> ToolRun:
    """Run a program until it ends or reaches a limit. All that it prints goes to `log`, if given.

    Of a long output, only the start, the end and the lines that hold results are returned.
    `has_result` says whether one or more lines hold anything that the caller will read.
    """
    output, errors = _Excerpt(has_result), _Excerpt(has_result)
    printed_bytes, failure = 0, None
    with log.open("wb") if log else nullcontext() as log_file:
        group = ProcessGroup(
            # The shell turns a program that cannot start into an ordinary exit status.
            ["/bin/sh", "-c", 'exec "$@"', "sh", *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if log else subprocess.PIPE,
        )
        with closing(group):
            deadline = time.monotonic() + seconds
            for is_stderr, data in _read_output(group, deadline):
                (errors if is_stderr else output).add(data)
                if log_file:
                    log_file.write(data)
                    log_file.flush()
                printed_bytes += len(data)
                if printed_bytes > MAX_PRINTED_BYTES or output.is_full or errors.is_full:
                    failure = "stopped at the limit on its output"
                    group.send(signal.SIGKILL)
                    break
            with suppress(subprocess.TimeoutExpired):
                group.leader.wait(None if failure else deadline - time.monotonic())
            status = group.leader.returncode
    if status is None:
        failure = f"stopped at the limit of {seconds:g} s"
    elif status and not failure:
        failure = describe_exit(status, f"{errors.text}\n{output.text}")
    return ToolRun(output.text, errors.text, status, failure)


def _read_output(group: ProcessGroup, deadline: float) -> Iterator[tuple[bool, bytes]]:
    """Yield each chunk that the group prints, after a flag that says whether it is stderr."""
    leader = group.leader
    with selectors.DefaultSelector() as pipes:
        for pipe in filter(None, (leader.stdout, leader.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map() and time.monotonic() < deadline:
            if has_ended := leader.poll() is not None:
                group.send(signal.SIGKILL)  # Children that it left may hold the pipes open.
            ready = pipes.select(0 if has_ended else POLL_SECONDS)
            if has_ended and not ready:
                return
            for key, _ in ready:
                if data := os.read(key.fd, 2**16):
                    yield key.fileobj is leader.stderr, data
                else:
                    pipes.unregister(key.fileobj)


class _Excerpt:
    """The start and the end of a stream, and between them the lines that hold results."""

    def __init__(self, has_result: Callable[[str], object]) -> None:
        self._has_result = has_result
        self._start, self._results, self._end = "", list[str](), bytearray()
        self.is_full = False

    @property
    def text(self) -> str:
        return "".join([self._start, *self._results, self._end.decode(errors="replace")])

    def add(self, data: bytes) -> None:
        self._end += data
        if len(self._end) < 2 * END_BYTES:
            return
        length = self._end.rfind(b"\n", 0, END_BYTES) + 1 or END_BYTES  # A line may never end.
        oldest = self._end[:length].decode(errors="replace").removesuffix("\n")
        del self._end[:length]
        if not self._start:
            self._start = oldest + "\n"
        elif self._has_result(oldest):
            self._results += [line + "\n" for line in oldest.split("\n") if self._has_result(line)]
            size = sum(map(len, self._results))
            self.is_full = size > MAX_RESULT_BYTES or len(self._results) > MAX_RESULT_LINES


class Transcript:
    """All that a workload prints. The user still sees it, on stderr."""

    def __init__(self) -> None:
        self._streams = bytearray(), bytearray()

    @property
    def text(self) -> str:
        return b"\n".join(self._streams).decode(errors="replace")

    def record(self, group: ProcessGroup) -> None:
        for is_stderr, data in _read_output(group, math.inf):
            self._streams[is_stderr].extend(data)
            with suppress(OSError):
                sys.stderr.buffer.write(data)
                sys.stderr.flush()


def run_workload(
    command: Sequence[str], environment: Mapping[str, str], transcript: Transcript | None = None
) -> int | None:
    """Run a user's command with its output on stderr, and return its exit status.

    Returns None if a signal to this process stopped it, which is the normal end of a server.
    With a `transcript`, nothing that the command started outlives it, to disturb the next run.
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    streams = pipes if transcript else {"stdout": sys.stderr}
    with signals_held(*STOP_SIGNALS, signal.SIGTSTP, signal.SIGWINCH) as received:
        try:
            group = ProcessGroup(command, env=environment, **streams)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        with closing(group), ExitStack() as stack:
            if transcript:
                reader = threading.Thread(target=transcript.record, args=[group])
                reader.start()
                stack.callback(reader.join)
                stack.callback(group.send, signal.SIGKILL)
            stops: list[int] = []
            # The command may take as long as it likes over a single Ctrl-C.
            while group.leader.poll() is None and stops in ([], [signal.SIGINT]):
                with suppress(subprocess.TimeoutExpired):
                    group.leader.wait(POLL_SECONDS)
                stops += _forward_signals(received, group)
            stops += _forward_signals(received, group)
            if not stops:
                group.release()  # The command may have meant to leave a server running.
                return group.leader.returncode
            deadline = time.monotonic() + GRACE_SECONDS
            while group.is_running:
                if time.monotonic() > deadline:
                    waited = f"{GRACE_SECONDS:g} s after the signal"
                    warn(f"the workload still ran {waited}, and was killed")
                    break
                time.sleep(POLL_SECONDS)
                _forward_signals(received, group)
            return None


def _forward_signals(received: list[int], group: ProcessGroup) -> list[int]:
    """Empty `received` into the group, and return those of the signals that mean stop."""
    numbers = [received.pop(0) for _ in range(len(received))]
    for number in numbers:
        if number == signal.SIGTSTP:  # A group with no terminal would ignore Ctrl-Z itself.
            group.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            group.send(signal.SIGCONT)
        else:
            group.send(number)
    return [number for number in numbers if number in STOP_SIGNALS]


@contextmanager
def signals_held(*numbers: int) -> Iterator[list[int]]:
    """Only list these signals as they come. One that is ignored, as under `nohup`, stays so."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP run every `finally`, as Ctrl-C does, before they end the process.

    Use this only in our own processes, since a user's program owns its signals.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        # A signal often comes twice, and the second must not cut the cleanup short.
        if len(received) == 1 or sys.exc_info()[1] is None:
            raise SystemExit(128 + number)

    candidates = (signal.SIGTERM, signal.SIGHUP)
    fatal = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


_CAUSES_BEST_FIRST = (
    r"LLVM ERROR.*",
    r"Memory Fault Error.*",  # HIP prints both this line and the next. Only this names the kernel.
    r"Memory access fault.*",
    r"Assertion .*",
    r"Tensile::FATAL.*",
    r"(?m)^\w*(Error|Exception)\b.*",
    r"(?<=error: ).*",
)


def cause_in(log: str) -> str | None:
    """Return the line of a process's output that most likely says what went wrong."""
    for pattern in _CAUSES_BEST_FIRST:
        if match := re.search(pattern, log):
            return match[0].strip()[:300]
    return None


def describe_exit(status: int, log: str) -> str:
    """Return a text such as `SIGABRT: LLVM ERROR ...`. A negative status is a signal's number."""
    names = {-known.value: known.name for known in signal.Signals}  # Real-time signals have none.
    ending = names.get(status, f"signal {-status}") if status < 0 else f"exit status {status}"
    return f"{ending}: {cause}" if (cause := cause_in(log)) else ending


PATCH = "AUTOTUNE_PATCH"
"""Has a new Python patch Triton. The value is the format of the summary, `text` or `json`."""
OFF = "AUTOTUNE_OFF"
"""Keeps Triton unpatched whoever asks, for the runs of `autotune verify` without our results."""
OPENED_LOG = "AUTOTUNE_OPENED_LOG"
"""Has a new Python note each tuned file that it opens. The value is the file for the notes."""
PROFILE_FOLDER = "AUTOTUNE_PROFILE_FOLDER"
"""Has a new Python record its kernels' times. The value is the folder for the totals."""


def startup_variables(environment: Mapping[str, str], name: str, value: str) -> dict[str, str]:
    """Return what `environment` needs for our `sitecustomize` to run and act on `name`."""
    ours = str(Path(__file__).parent / "startup" / "on_path")
    folders = filter(None, [ours, environment.get("PYTHONPATH")])
    return {name: value, "PYTHONPATH": os.pathsep.join(folders)}


def environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


_LOCKS: "WeakSet[threading.RLock]" = WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """Return a reentrant lock that a forked child can take even if another thread held it."""
    _LOCKS.add(lock := threading.RLock())
    return lock


def _free_locks_of_lost_threads() -> None:
    for lock in _LOCKS:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_locks_of_lost_threads)
