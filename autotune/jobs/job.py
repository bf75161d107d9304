"""A job is what a command does for each of its items, in a form that can go to another process.

This file loads neither torch nor Triton. A command can therefore read its options, and start the
compile server, before it pays for those imports.
"""

import gc
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from autotune import settings
from autotune.errors import AutotuneError, DeviceLost, TuningError, describe_error
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.store.store import Store
from autotune.targets import Target

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Gpus:
    count: int
    is_amd: bool


@dataclass(kw_only=True)
class Job(ABC, Generic[Item, Value]):
    """Turns each item, such as a shape, into a value. `run_job` decides where that happens.

    A worker process receives only the job's fields, and builds each cached property for itself.
    """

    folder: Path = Path()
    """Holds the job's `files`. On another machine it is a temporary copy."""
    writes_files: ClassVar[bool] = False
    """Whether a worker on another machine must send an item's `files` back."""

    @cached_property
    def store(self) -> Store:
        return Store()

    @abstractmethod
    def prepare(self) -> None:
        """Load what all items need, and raise if none of them could run in this process."""

    @abstractmethod
    def run(self, item: Item) -> Value: ...

    @abstractmethod
    def cost(self, item: Item) -> float:
        """Estimate an item's work in any unit. The costliest items start first."""

    @abstractmethod
    def gpus(self) -> Gpus:
        """Count the GPUs of this machine that the job may use."""

    def plan(self, items: Sequence[Item]) -> None:
        """Look over all items before any runs on this machine, so that a bad one fails early."""

    def receive(self, value: Value) -> None:
        """Keep a value as soon as it arrives. This runs in the caller's process."""

    def files(self, item: Item | None) -> Iterable[Path]:
        """List the files in `folder` that an item needs, or with None, that `prepare` needs."""
        return ()

    def allowed_seconds(self) -> float:
        """Return the time that the command's own options give to one item."""
        return 0

    @property
    def time_limit(self) -> float:
        """A worker counts as hung after this many seconds on one item."""
        return settings.shape_seconds() + self.allowed_seconds()

    def timed_out(self) -> DeviceLost:
        return DeviceLost(f"it took more than {self.time_limit:g} s (AUTOTUNE_SHAPE_SECONDS)")


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """How a command tunes its kernels. None leaves a choice to the workload or its decorator."""

    dtype: str | None = None
    layout: str | None = None
    space: Space | None = None
    budget: Budget | None = None
    baseline: dict[Any, Any] | str | None = None
    """A config, a table of configs by size, or `FILE.py:FUNCTION`, which each worker imports."""
    config: dict[str, str] | None = None
    """The values that `--config` names, as typed. `with_config` applies them to a call."""
    isolate: bool | None = None
    retune: bool = False
    recompile: bool = False
    target: Target | None = None
    """If this is given, kernels are compiled for it and nothing runs."""


@dataclass(frozen=True)
class Reply:
    """A worker's answer to one request."""

    value: Any = None
    error: AutotuneError | None = None
    warnings: tuple[str, ...] = ()


class Worker(Protocol):
    """A process that runs a job on one GPU. If it is lost, `start` replaces it."""

    name: str

    def start(self) -> Reply: ...
    def run(self, item: Any) -> Reply: ...
    def stop(self) -> None: ...


def reply_to(job: Job[Any, Any], item: object | None) -> Reply:
    """Run an item inside a worker, or prepare the job if the item is None."""
    value, error = None, None
    with warnings.catch_warnings(record=True) as caught:
        try:
            if item is None:
                job.prepare()
            else:
                value = job.run(item)
        except AutotuneError as raised:
            error = raised
        except Exception as raised:  # Only our own errors are sure to pickle.
            error = TuningError(describe_error(raised))
    return Reply(value, error, tuple(str(warning.message) for warning in caught))


def load_torch() -> None:
    """Import torch and exempt its objects from garbage collection, which slows tuning and exit.

    Triton must load later. Its bindings report as leaks whatever is not collected at exit.
    """
    gc.disable()
    try:
        import_module("torch")
        if "triton" not in sys.modules:
            gc.freeze()
    finally:
        gc.enable()
