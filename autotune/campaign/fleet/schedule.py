"""Handing items to workers, the most costly first, and again if a worker is lost."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import PriorityQueue, SimpleQueue
from threading import Thread
from typing import Any, Protocol

from autotune.campaign.fleet.task import Reply, Task, explained
from autotune.errors import AutotuneError, DeviceLost, TuningError, warn

ATTEMPTS = 3
"""An item that kills this many workers is given up, and a GPU that loses one more in a row."""


class Worker(Protocol):
    """One GPU. Each method may raise DeviceLost, after which it can be started again."""

    name: str

    def start(self) -> Reply: ...
    def run(self, item: Any) -> Reply: ...
    def stop(self) -> None: ...


@dataclass(frozen=True)
class Report:
    worker: str
    index: int | None
    """Of the item. None if the worker was starting, or is out of service."""
    reply: Reply


def schedule(task: Task[Any, Any], items: Sequence[Any], workers: list[Worker]) -> Iterator[Report]:
    """One report for each item, as they finish."""
    crew = _Crew(items, [*map(task.cost, items)], workers)
    left, in_service, losses = len(items), len(workers), Counter[int]()
    warn_once = functools.cache(warn)
    try:
        while left:
            report = crew.reports.get()
            index, error = report.index, report.reply.error
            for text in report.reply.warnings:
                warn_once(text)
            if index is None and error:
                if not (in_service := in_service - 1):
                    raise error
                warn(f"{report.worker} is left out: {error}")
            elif index is None:
                continue
            elif isinstance(error, DeviceLost) and losses[index] + 1 < ATTEMPTS:
                losses[index] += 1
                warn(f"{report.worker} was lost, so {task.label(items[index])} is redone: {error}")
                crew.offer(index)
            else:
                left -= 1
                yield report
    finally:
        crew.dismiss()


class _Crew:
    """A thread for each worker. It takes an item only once its worker is ready for one."""

    def __init__(self, items: Sequence[Any], costs: list[float], workers: list[Worker]) -> None:
        self.reports: SimpleQueue[Report] = SimpleQueue()
        self._waiting: PriorityQueue[tuple[float, int]] = PriorityQueue()
        self._items, self._costs, self._workers = items, costs, workers
        self._is_dismissed = False
        for index in range(len(items)):
            self.offer(index)
        self._threads = [Thread(target=self._attend, args=(w,), daemon=True) for w in workers]
        for thread in self._threads:
            thread.start()

    def offer(self, index: int) -> None:
        self._waiting.put((-self._costs[index], index))

    def dismiss(self) -> None:
        self._is_dismissed = True
        with ThreadPoolExecutor(len(self._workers)) as pool:
            for worker in self._workers:
                pool.submit(worker.stop)
        for _ in self._workers:
            self.offer(0)  # Any item wakes a thread, to see that it is dismissed.
        for thread in self._threads:  # A call to Ray after its shutdown would start a cluster.
            thread.join(1)

    def _attend(self, worker: Worker) -> None:
        error: AutotuneError = TuningError("it was lost again and again")
        try:
            losses = 0
            while losses <= ATTEMPTS and not self._is_dismissed:
                started = worker.start()
                if started.error:
                    raise started.error
                self.reports.put(Report(worker.name, None, started))
                losses = 1 if self._serve(worker) else losses + 1
                if not self._is_dismissed:
                    worker.stop()
        except Exception as raised:
            error = explained(raised)
        self.reports.put(Report(worker.name, None, Reply(error=error)))

    def _serve(self, worker: Worker) -> int:
        """Run items until the worker is lost, and return how many it survived."""
        survived = 0
        while True:
            _, index = self._waiting.get()
            if self._is_dismissed:
                break
            try:
                reply = worker.run(self._items[index])
            except Exception as error:
                reply = Reply(error=DeviceLost(str(explained(error))))
            self.reports.put(Report(worker.name, index, reply))
            if isinstance(reply.error, DeviceLost):
                break
            survived += 1
        return survived
