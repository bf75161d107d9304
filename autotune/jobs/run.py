"""Runs a job over its items: in this process, in a process for each GPU, or on a Ray cluster.

`run_job` picks the place and collects the values. `schedule` feeds either kind of worker. Local
workers share the caller's store and Triton's cache; `cluster.py` has the workers that do not.
"""

import functools
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from autotune.device.fork_server import Subprocess, die_with_parent, stop_helpers
from autotune.errors import AutotuneError, DeviceLost, InputError, TuningError, describe_error, warn
from autotune.jobs.job import Gpus, Item, Job, Reply, Value, Worker, reply_to
from autotune.programs import unwinding_on_signals
from autotune.terminal import progress

ATTEMPTS = 3
"""An item is given up once it has killed this many workers. A GPU may lose this many in a row."""
GRACE_SECONDS = 5
"""Lets an interrupted search save its samples, so that the running config is not blamed."""


class Done(NamedTuple):
    worker: str
    """Its name, which is empty if the item ran in this process."""
    position: int
    reply: Reply


def run_job(
    job: Job[Item, Value],
    items: Sequence[Item],
    show: Callable[[list[Value]], None] | None = None,
    ray: str | None = None,
) -> list[Value]:
    """Return the job's values in the order of their items.

    An item that fails does not stop the others, and its error is raised at the end. `show` gets the
    finished values, if there are any, even when an error or Ctrl-C ends the run.
    """
    values: dict[int, Value] = {}
    errors: list[tuple[Item, AutotuneError]] = []
    try:
        with closing(_run_anywhere(job, items, ray)) as finished:
            for number, (worker, position, reply) in enumerate(finished, 1):
                if reply.error is None:
                    values[position] = reply.value
                    job.receive(reply.value)
                elif len(items) == 1:
                    raise reply.error
                if worker:
                    progress(f"[{number}/{len(items)}] {items[position]} on {worker}")
                if reply.error is not None:
                    progress(f"  failed: {reply.error}")
                    errors.append((items[position], reply.error))
    finally:
        ordered = [values[position] for position in sorted(values)]
        if ordered and show:
            show(ordered)
    if errors:
        item, error = errors[0]
        kind = TuningError if values else type(error)
        raise kind(f"{len(errors)} of {len(items)} shapes failed; the first, {item}: {error}")
    return ordered


def run_and_join(
    job: Job[Item, list[Value]],
    items: Sequence[Item],
    show: Callable[[list[Value]], None],
    ray: str | None = None,
) -> list[Value]:
    """Run a job that gives a list for each item, and join the lists."""
    return [*chain(*run_job(job, items, lambda lists: show([*chain(*lists)]), ray))]


def _run_anywhere(
    job: Job[Any, Any], items: Sequence[Any], ray: str | None
) -> Generator[Done, None, None]:
    if ray is not None:
        if find_spec("ray") is None:
            raise InputError("--ray needs Ray: pip install ray")
        from autotune.jobs.cluster import cluster_workers

        with cluster_workers(ray, job, len(items)) as workers:
            progress(f"{len(items)} shapes for {len(workers)} GPUs of the cluster, once free")
            yield from schedule(job, items, workers)
        return
    job.plan(items)
    devices = device_variables(job.gpus())[: len(items)] if len(items) > 1 else []
    if len(devices) > 1:
        stop_helpers()  # Each worker starts its own.
        progress(f"{len(items)} shapes on {len(devices)} GPUs")
        workers = [LocalWorker(job, variables, len(devices)) for variables in devices]
        yield from schedule(job, items, workers)
    else:
        yield from _run_here(job, items)


def _run_here(job: Job[Any, Any], items: Sequence[Any]) -> Iterator[Done]:
    job.prepare()
    for position, item in enumerate(items):
        progress(f"[{position + 1}/{len(items)}] {item}")
        try:
            reply = Reply(job.run(item))
        except DeviceLost:
            raise
        except AutotuneError as error:
            reply = Reply(error=error)
        yield Done("", position, reply)


def schedule(job: Job[Any, Any], items: Sequence[Any], workers: list[Worker]) -> Iterator[Done]:
    """Hand items to idle workers, the costliest first, and yield each item once as it finishes.

    A lost worker is restarted, and its item goes back to the front of the queue.
    """
    waiting = deque(sorted(range(len(items)), key=lambda position: -job.cost(items[position])))
    idle: list[Worker] = []
    busy: dict[Future[Reply], tuple[Worker, int | None]] = {}  # None while a worker starts.
    attempts, lost_in_a_row, unfinished = Counter[int](), Counter[Worker](), len(items)
    threads, warn_once = ThreadPoolExecutor(2 * len(workers)), functools.cache(warn)
    try:
        for worker in workers:
            busy[threads.submit(worker.start)] = worker, None
        while unfinished:
            while idle and waiting:
                worker, costliest = idle.pop(), waiting.popleft()
                busy[threads.submit(worker.run, items[costliest])] = worker, costliest
            future = next(as_completed(busy))
            (worker, position), reply = busy.pop(future), _reply_of(future)
            for text in reply.warnings:
                warn_once(text)
            is_lost = isinstance(reply.error, DeviceLost)
            if position is not None:
                attempts[position] += 1
                lost_in_a_row[worker] = lost_in_a_row[worker] + 1 if is_lost else 0
                if is_lost and attempts[position] < ATTEMPTS:
                    warn(f"{worker.name} was lost, so {items[position]} is redone: {reply.error}")
                    waiting.appendleft(position)
                else:
                    unfinished -= 1
                    yield Done(worker.name, position, reply)
            if reply.error and (position is None or lost_in_a_row[worker] > ATTEMPTS):
                if unfinished and not (busy or idle):
                    raise reply.error
                warn(f"{worker.name} is left out: {reply.error}")
            elif is_lost and unfinished:
                busy[threads.submit(worker.start)] = worker, None
            else:
                idle.append(worker)
    finally:
        wait([threads.submit(worker.stop) for worker in workers])
        wait(busy, 1)  # A call to Ray after its shutdown would start a cluster.
        threads.shutdown(wait=False)


def _reply_of(future: Future[Reply]) -> Reply:
    try:
        return future.result()
    except AutotuneError as error:
        return Reply(error=error)
    except Exception as error:
        return Reply(error=DeviceLost(describe_error(error)))


def device_variables(gpus: Gpus) -> list[dict[str, str]]:
    """Return, for each visible GPU, the environment variables that hide all the others.

    HIP counts within what `ROCR_VISIBLE_DEVICES` leaves, so that variable is kept as it is.
    """
    names = [f"{api}_VISIBLE_DEVICES" for api in (("HIP", "CUDA") if gpus.is_amd else ("CUDA",))]
    chosen = next(filter(None, map(os.environ.get, names)), None)
    devices = chosen.split(",") if chosen else [str(i) for i in range(gpus.count)]
    return [dict.fromkeys(names, device.strip()) for device in devices[: gpus.count]]


class LocalWorker:
    """The caller's end of a worker process on this machine. `serve` is the other end."""

    def __init__(self, job: Job[Any, Any], variables: dict[str, str], peers: int) -> None:
        self.name = f"GPU {variables['CUDA_VISIBLE_DEVICES']}"
        self._job = job
        self._process = Subprocess(
            f"{__name__}:serve", variables | {"LOCAL_WORLD_SIZE": str(peers)}
        )

    def start(self) -> Reply:
        self.stop()
        self._pipe = self._process.connection()
        return self.run((Path.cwd(), replace(self._job)))  # The copy has no cached properties.

    def run(self, item: Any) -> Reply:
        try:
            self._pipe.send_bytes(cloudpickle.dumps(item))
            if not self._pipe.poll(self._job.time_limit):
                self._process.stop()  # A kill, so that the next try skips the config that hung.
                raise self._job.timed_out()
            reply: Reply = self._pipe.recv()
        except (EOFError, OSError):
            raise DeviceLost(f"its process ended with {self._process.stop()}") from None
        return reply

    def stop(self) -> None:
        self._process.interrupt(GRACE_SECONDS)


def serve(caller: Connection) -> None:
    """Receive a job and prepare it, then run items until the caller hangs up."""
    die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    with unwinding_on_signals(), suppress(EOFError, ConnectionError, KeyboardInterrupt):
        folder, job = caller.recv()
        os.chdir(folder)
        caller.send(reply_to(job, None))
        while True:
            caller.send(reply_to(job, caller.recv()))
