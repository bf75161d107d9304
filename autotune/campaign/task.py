"""What a command does for each shape, in a form that can be sent to another process."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from autotune import settings
from autotune.errors import AutotuneError, DeviceLost, TuningError, one_line

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Gpus:
    count: int
    is_amd: bool


@dataclass
class Task(ABC, Generic[Item, Value]):
    """Its fields travel to workers. Whatever it caches is built again there."""

    folder: Path
    """Where its own files are. A worker on another machine gets a copy of its `files`."""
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
    def run(self, item: Item) -> Value: ...

    def receive(self, value: Value) -> None:
        """Called in the caller's process, as each value arrives."""

    @abstractmethod
    def cost(self, item: Item) -> float: ...

    def files(self, item: Item | None) -> Iterable[Path]:
        """Those in its folder that an item needs, or with None, that preparing needs."""
        return ()

    def allowed_seconds(self) -> float:
        """The time that the command's own options give an item."""
        return 0

    @property
    def time_limit(self) -> float:
        """After this long on one item, a worker counts as hung."""
        return settings.shape_seconds() + self.allowed_seconds()

    def timed_out(self) -> DeviceLost:
        return DeviceLost(f"it took more than {self.time_limit:g} s (AUTOTUNE_SHAPE_SECONDS)")


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: AutotuneError | None = None
    warnings: tuple[str, ...] = ()


def reply_to(task: Task[Any, Any], item: object | None) -> Reply:
    """In a worker: run an item, or with None, prepare."""
    value, error = None, None
    with warnings.catch_warnings(record=True) as caught:
        try:
            if item is None:
                task.prepare()
            else:
                value = task.run(item)
        except Exception as raised:  # Only our own errors are sure to pickle.
            error = raised if isinstance(raised, AutotuneError) else TuningError(one_line(raised))
    return Reply(value, error, tuple(str(each.message) for each in caught))
