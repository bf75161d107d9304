"""A server that loads a library once and forks a worker for each job, so a crash costs one job."""

import os
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn

from autotune.programs import cause_in, describe_exit
from autotune.workers.process import die_with_parent, own_environment
from autotune.workers.turns import Turn, Turns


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
