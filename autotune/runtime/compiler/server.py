"""The compile server. It forks one worker for each job, so a crash costs that job only.

It is started with `python -m`, loads Triton once and never loads torch or touches a GPU.
"""

import os
import pickle
import signal
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from autotune.errors import one_line
from autotune.programs import cause_in, describe_exit
from autotune.runtime.compiler import triton_api
from autotune.runtime.compiler.binary import Binary, Failure, summarise, too_large
from autotune.runtime.processes import adopt_environment, die_with_parent

Answer = Binary | Failure | None
"""None means that the kernel could not be rebuilt here."""


@dataclass(frozen=True)
class Job:
    id: int
    source: bytes
    target: Any
    lds_bytes: int
    seconds: float
    gigabytes: float
    workers: int
    environment: dict[str, str]
    folder: str
    is_retry: bool = False


def compile_source(source: triton_api.Source, lds_bytes: int) -> Binary | Failure:
    try:
        return summarise(source.compile())
    except triton_api.TooLarge as error:
        return too_large(error.args[0], lds_bytes)
    except Exception as error:
        return Failure("compile_error", one_line(error))


class _Worker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.deadline = time.monotonic() + job.seconds
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, answers = Pipe(duplex=False)
        self.pid = os.fork()
        if self.pid == 0:
            self._work(answers)
        answers.close()

    def _work(self, answers: Connection) -> NoReturn:
        try:
            die_with_parent()
            os.setpgid(0, 0)  # So that ptxas and the linker end with it.
            for stream in (1, 2):
                os.dup2(self.log.fileno(), stream)
            adopt_environment(self.job.environment)
            os.chdir(self.job.folder)
            triton_api.become_compile_worker(self.job.target, self.job.lds_bytes)
            try:
                source = pickle.loads(self.job.source)
            except Exception:
                answers.send(None)
            else:
                answers.send(compile_source(source, self.job.lds_bytes))
        finally:
            os._exit(0)

    def overrun(self) -> Failure | None:
        if time.monotonic() > self.deadline:
            limit = f"{self.job.seconds:g} s (AUTOTUNE_COMPILE_SECONDS)"
            return Failure("timeout", f"the compile took more than {limit}")
        with suppress(OSError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            if pages * os.sysconf("SC_PAGE_SIZE") > self.job.gigabytes * 2**30:
                limit = f"{self.job.gigabytes:g} GB of memory (AUTOTUNE_COMPILE_GB)"
                return Failure("aborted", f"the compile took more than {limit}")
        return None

    def collect(self) -> tuple[Answer, bool]:
        """The answer of a worker that has finished, and whether it was killed from outside."""
        try:
            answer: Answer = self.pipe.recv()
        except EOFError:
            code, log = self.end(kill=False)
            return Failure("aborted", describe_exit(code, log)), -code in (
                signal.SIGKILL,
                signal.SIGTERM,
            )
        cause = cause_in(self.end()[1])
        if isinstance(answer, Failure) and answer.status == "compile_error" and cause:
            # MLIR says only that a pass failed; it prints why.
            answer = replace(answer, reason=f"{answer.reason} ({cause})")
        return answer, False

    def end(self, kill: bool = True) -> tuple[int, str]:
        """Reap the worker, and return its exit code and output."""
        if kill:
            os.kill(self.pid, signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.log, self.pipe:
            self.log.seek(0)
            return code, self.log.read(2**20).decode(errors="replace")


class _Server:
    def __init__(self, client: Connection) -> None:
        self._client = client
        self._waiting: deque[Job] = deque()
        self._workers: list[_Worker] = []

    def serve(self) -> None:
        parent = os.getppid()
        # A fork of the client would hold its socket open, so the parent is watched as well.
        with suppress(EOFError, ConnectionError):
            while os.getppid() == parent:
                ready = wait([self._client, *(worker.pipe for worker in self._workers)], 0.2)
                for worker in list(self._workers):
                    self._attend(worker, worker.pipe in ready)
                while self._client.poll():
                    self._receive(self._client.recv())
                while self._waiting and len(self._workers) < self._waiting[0].workers:
                    job = self._waiting.popleft()
                    with suppress(Exception):  # If it matters, the compile will say so.
                        triton_api.prepare_to_compile(job.target)
                    self._workers.append(_Worker(job))
        self._receive({worker.job.id for worker in self._workers})

    def _receive(self, message: Job | set[int]) -> None:
        """Queue a job, or cancel the jobs with the given ids."""
        if isinstance(message, Job):
            self._waiting.append(message)
            return
        self._waiting = deque(job for job in self._waiting if job.id not in message)
        for worker in [worker for worker in self._workers if worker.job.id in message]:
            self._workers.remove(worker)
            worker.end()

    def _attend(self, worker: _Worker, finished: bool) -> None:
        if finished:
            answer, may_be_bad_luck = worker.collect()
        elif answer := worker.overrun():
            worker.end()
            may_be_bad_luck = answer.status == "timeout"
        else:
            return
        self._workers.remove(worker)
        if may_be_bad_luck and not worker.job.is_retry:
            self._waiting.append(replace(worker.job, is_retry=True))
        else:
            self._client.send((worker.job.id, answer))


def main() -> None:
    with suppress(Exception):
        triton_api.prepare_to_compile()
    _Server(Connection(int(sys.argv[1]))).serve()
