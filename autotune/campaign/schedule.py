"""Handing items to workers, the most costly first, and again if a worker is lost."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import Any, NamedTuple, Protocol

from autotune.campaign.task import Reply, Task
from autotune.errors import AutotuneError, DeviceLost, one_line, warn

ATTEMPTS = 3
"""An item that kills this many workers is given up, and a GPU that loses one more in a row."""


class Worker(Protocol):
    """One GPU. Each method may raise DeviceLost, after which it can be started again."""

    name: str

    def start(self) -> Reply: ...
    def run(self, item: Any) -> Reply: ...
    def stop(self) -> None: ...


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
