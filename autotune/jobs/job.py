"""What a tuning command does before it loads Triton, so as to end sooner.

What a command does for each shape, in a form that can be sent to another process.
"""

import gc
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from autotune import settings
from autotune.device.fork_server import start_helpers
from autotune.errors import AutotuneError, DeviceLost, TuningError, one_line
from autotune.store.records import Record
from autotune.store.store import Store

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


class Worker(Protocol):
    """One GPU. Each method may raise DeviceLost, after which it can be started again."""

    name: str

    def start(self) -> Reply: ...
    def run(self, item: Any) -> Reply: ...
    def stop(self) -> None: ...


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


def start_helpers_if_needed(
    kernel: str, shapes: Iterable[Mapping[str, int]], retune: bool, isolate: bool
) -> None:
    """Start them while torch loads, if the store's file names show that there will be a search."""
    if settings.frozen():
        return
    names = " ".join(path.name for path in Store().paths(Record.PATTERN))
    # The bundled kernels' keys hold N and K as they are. A user's key could be anything.
    exact = [] if ":" in kernel else [s for s in shapes if s.keys() >= {"N", "K"}]
    is_new = not names or any("N={N},K={K}".format(**sizes) not in names for sizes in exact)
    if retune or settings.retune() or (is_new and not settings.table()):
        start_helpers(isolate)


def load_torch_beside_helpers(isolate: bool) -> None:
    """For a command that is all but sure to compile."""
    start_helpers(isolate)
    load_torch()


def load_torch() -> None:
    """Keep torch's objects out of garbage collection: scanning them slows tuning and the exit.

    Triton must load later. Its bindings report as leaks whatever is not collected at exit.
    """
    import_module("torch")
    if "triton" not in sys.modules:
        gc.freeze()
