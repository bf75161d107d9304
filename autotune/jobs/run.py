"""Running a task over items wherever there are GPUs, and saying how it goes.

A worker process for each GPU of this machine. They share the store and Triton's cache.

Handing items to workers, the most costly first, and again if a worker is lost.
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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from autotune.device.fork_server import Subprocess, die_with_parent, stop_helpers
from autotune.errors import AutotuneError, DeviceLost, InputError, TuningError, one_line, warn
from autotune.jobs.job import Gpus, Item, Reply, Task, Value, Worker, reply_to
from autotune.programs import unwinding_on_signals
from autotune.terminal import progress

ATTEMPTS = 3
"""An item that kills this many workers is given up, and a GPU that loses one more in a row."""


class Done(NamedTuple):
    worker: str
    position: int
    reply: Reply


def schedule(task: Task[Any, Any], items: Sequence[Any], workers: list[Worker]) -> Iterator[Done]:
    """Each item once, as they finish. A worker is given an item only when it is ready for one."""
    waiting = deque(sorted(range(len(items)), key=lambda position: -task.cost(items[position])))
    idle: list[Worker] = []
    busy: dict[Future[Reply], tuple[Worker, int | None]] = {}
    attempts, lost_in_a_row, left = Counter[int](), Counter[Worker](), len(items)
    threads, warn_once = ThreadPoolExecutor(2 * len(workers)), functools.cache(warn)

    def submit(worker: Worker, position: int | None, step: Callable[[], Reply]) -> None:
        busy[threads.submit(_reply_of, step)] = worker, position

    try:
        for worker in workers:
            submit(worker, None, worker.start)
        while left:
            while idle and waiting:
                worker, first = idle.pop(), waiting.popleft()
                submit(worker, first, functools.partial(worker.run, items[first]))
            future = next(as_completed(busy))
            (worker, position), reply = busy.pop(future), future.result()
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
                    left -= 1
                    yield Done(worker.name, position, reply)
            if reply.error and (position is None or lost_in_a_row[worker] > ATTEMPTS):
                if left and not (busy or idle):
                    raise reply.error
                warn(f"{worker.name} is left out: {reply.error}")
            elif is_lost and left:
                submit(worker, None, functools.partial(_restart, worker))
            else:
                idle.append(worker)
    finally:
        wait([threads.submit(worker.stop) for worker in workers])
        wait(busy, 1)  # A call to Ray after its shutdown would start a cluster.
        threads.shutdown(wait=False)


def _restart(worker: Worker) -> Reply:
    worker.stop()
    return worker.start()


def _reply_of(step: Callable[[], Reply]) -> Reply:
    try:
        return step()
    except Exception as error:
        return Reply(
            error=error if isinstance(error, AutotuneError) else DeviceLost(one_line(error))
        )


GRACE_SECONDS = 5
"""An interrupted search saves its last sweep, and does not blame the config that was running."""


def device_variables(gpus: Gpus) -> list[dict[str, str]]:
    """For each visible GPU, the variables that leave only it visible.

    HIP counts within what `ROCR_VISIBLE_DEVICES` leaves, so that one is kept as it is.
    """
    names = ["HIP_VISIBLE_DEVICES"] * gpus.is_amd + ["CUDA_VISIBLE_DEVICES"]
    chosen = next(filter(None, map(os.environ.get, names)), None)
    devices = chosen.split(",") if chosen else [*map(str, range(gpus.count))]
    return [dict.fromkeys(names, device.strip()) for device in devices[: gpus.count]]


class LocalWorker:
    def __init__(self, task: Task[Any, Any], variables: dict[str, str], peers: int) -> None:
        self.name = f"GPU {variables['CUDA_VISIBLE_DEVICES']}"
        self._task = task
        self._process = Subprocess(
            f"{__name__}:serve", variables | {"LOCAL_WORLD_SIZE": str(peers)}
        )

    def start(self) -> Reply:
        self._pipe = self._process.connection()
        return self._ask((Path.cwd(), replace(self._task)))

    def run(self, item: Any) -> Reply:
        return self._ask(item)

    def stop(self) -> None:
        self._process.interrupt(GRACE_SECONDS)

    def _ask(self, message: object) -> Reply:
        try:
            self._pipe.send_bytes(cloudpickle.dumps(message))
            if not self._pipe.poll(self._task.time_limit):
                self._process.stop()  # A kill, so that the next try skips the config that hung.
                raise self._task.timed_out()
            reply: Reply = self._pipe.recv()
        except (EOFError, OSError):
            raise DeviceLost(f"its process ended with {self._process.stop()}") from None
        return reply


def serve(caller: Connection) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with unwinding_on_signals(), suppress(EOFError, ConnectionError, KeyboardInterrupt):
        folder, task = caller.recv()
        os.chdir(folder)
        caller.send(reply_to(task, None))
        while True:
            caller.send(reply_to(task, caller.recv()))


def run_campaign(
    task: Task[Item, Value],
    items: Sequence[Item],
    ray: str | None,
    show: Callable[[list[Value]], None],
) -> list[Value]:
    """The values in the items' order. Whatever ends the run, those so far are shown.

    An item that fails does not stop the others. Its error is raised at the end.
    """
    values: dict[int, Value] = {}
    errors: list[tuple[str, AutotuneError]] = []
    try:
        with closing(_finished(task, items, ray)) as finished:
            for number, (worker, position, reply) in enumerate(finished, 1):
                if reply.error is None:
                    values[position] = reply.value
                    task.receive(reply.value)
                elif len(items) == 1:
                    raise reply.error
                if worker:
                    progress(f"[{number}/{len(items)}] {items[position]} on {worker}")
                if reply.error is not None:
                    progress(f"  failed: {reply.error}")
                    errors.append((str(items[position]), reply.error))
    finally:
        if ordered := [values[index] for index in sorted(values)]:
            show(ordered)
    if errors:
        label, error = errors[0]
        kind = TuningError if values else type(error)
        raise kind(f"{len(errors)} of {len(items)} shapes failed; the first, {label}: {error}")
    return ordered


def _finished(
    task: Task[Any, Any], items: Sequence[Any], ray: str | None
) -> Generator[Done, None, None]:
    if ray is not None:
        if find_spec("ray") is None:
            raise InputError("--ray needs Ray: pip install ray")
        from autotune.jobs.cluster import cluster_workers

        with cluster_workers(ray, task, len(items)) as workers:
            progress(f"{len(items)} shapes for {len(workers)} GPUs of the cluster, once free")
            yield from schedule(task, items, workers)
        return
    task.check(items)
    devices = device_variables(task.gpus())[: len(items)] if len(items) > 1 else []
    if len(devices) > 1:
        stop_helpers()  # Each worker starts its own.
        progress(f"{len(items)} shapes on {len(devices)} GPUs")
        yield from schedule(task, items, [LocalWorker(task, d, len(devices)) for d in devices])
    else:
        yield from _in_this_process(task, items)


def _in_this_process(task: Task[Any, Any], items: Sequence[Any]) -> Generator[Done, None, None]:
    task.prepare()
    for index, item in enumerate(items):
        progress(f"[{index + 1}/{len(items)}] {item}")
        try:
            reply = Reply(task.run(item))
        except DeviceLost:
            raise
        except AutotuneError as error:
            reply = Reply(error=error)
        yield Done("", index, reply)
