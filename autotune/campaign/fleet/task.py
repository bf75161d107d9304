"""What a command does for each shape, in a form that can be sent to another process."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from autotune.errors import AutotuneError, TuningError, one_line

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Gpus:
    count: int
    is_amd: bool


@dataclass
class Task(ABC, Generic[Item, Outcome]):
    """Its fields travel to workers. Whatever it caches is built again there."""

    folder: Path
    """Where its own files are. A worker on another machine has a copy of the `luggage`."""
    writes_files: ClassVar[bool] = False

    @abstractmethod
    def gpus(self) -> Gpus:
        """Those of this machine that it may use."""

    def check(self, items: Sequence[Item]) -> None:
        """Refuse a bad last item now, rather than after all the others."""

    @abstractmethod
    def prepare(self) -> None:
        """Fail if no item could run in this process."""

    @abstractmethod
    def run(self, item: Item) -> Outcome: ...

    def receive(self, outcome: Outcome) -> None:
        """Called in the caller's process, as each outcome arrives."""

    @abstractmethod
    def cost(self, item: Item) -> float: ...

    def label(self, item: Item) -> str:
        return str(item)

    def luggage(self, item: Item | None) -> Iterable[Path]:
        """The files in its folder that an item needs, or with None, that preparing needs."""
        return ()


@dataclass(frozen=True)
class Reply:
    outcome: Any = None
    error: AutotuneError | None = None
    warnings: tuple[str, ...] = ()


def explained(error: Exception) -> AutotuneError:
    """As an error that can be sent to the caller, and shown without a traceback."""
    return error if isinstance(error, AutotuneError) else TuningError(one_line(error))


def answer(task: Task[Any, Any], item: object | None) -> Reply:
    """In a worker: run an item, or with None, prepare."""
    step: Callable[[], object] = task.prepare if item is None else lambda: task.run(item)
    outcome, error = None, None
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = step()
        except Exception as raised:
            error = explained(raised)
    return Reply(outcome, error, tuple(str(each.message) for each in caught))
