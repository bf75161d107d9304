"""What tuning and comparing share as tasks: a workload, its options, and torch's GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autotune.backends.current import current_backend
from autotune.campaign.task import Gpus, Item, Task, Value
from autotune.errors import InputError
from autotune.inputs.shape import Shape
from autotune.ops.workload import Workload, load_workload
from autotune.runtime.choice import Choice
from autotune.runtime.tuner import Tuner
from autotune.search.descent import Round
from autotune.space.values import Data, show
from autotune.terminal import duration, progress
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.search import SearchOptions

_CODE = ("*.py", "*.yaml", "*.yml", "*starts.csv")


def locate_kernel(kernel: str) -> tuple[Path, str]:
    """A task's folder, and the kernel's name within it."""
    file, colon, function = kernel.rpartition(":")
    return (Path(file).parent, f"{Path(file).name}:{function}") if colon else (Path(), kernel)


@dataclass
class TritonTask(Task[Item, Value]):
    kernel: str
    options: dict[str, Any]
    """For `load_workload`."""
    retune: bool = False
    recompile: bool = False

    @cached_property
    def workload(self) -> Workload:
        name = str(self.folder / self.kernel) if ":" in self.kernel else self.kernel
        return load_workload(name, **self.options)

    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner()

    def prepare(self) -> None:
        _ = self.workload, current_backend()

    def given_for(self, shape: Shape) -> Data:
        """All that the workload is told for a shape, as the store can hold it."""
        settings = {
            name: value for name in ("dtype", "layout") if (value := self.options.get(name))
        }
        return shape.sizes | settings | shape.settings

    def winner_for(self, bound: BoundCall) -> Choice:
        """Stored or tuned now, and never a fallback."""
        choice = self._tuner.choose(bound, SearchOptions(self.retune, self.recompile, show_round))
        if choice.result is None:
            key = show(choice.problem.key)
            raise InputError(f"{key} is not stored, and AUTOTUNE_FROZEN forbids tuning it")
        return choice

    def gpus(self) -> Gpus:
        return Gpus(torch.cuda.device_count(), torch.version.hip is not None)

    def allowed_seconds(self) -> float:
        return getattr(self.options.get("budget"), "seconds", None) or 0

    def files(self, item: Item | None) -> Iterable[Path]:
        """The code and spaces beside the user's file, and in the packages there."""
        folders = [self.folder] if item is None and ":" in self.kernel else []
        for folder in folders:
            folders += [each.parent for each in folder.glob("*/__init__.py")]
            yield from (path for pattern in _CODE for path in folder.glob(pattern))


def show_round(step: Round) -> None:
    outcome = f"adopted {show(step.best)}" if step.adopted else "kept" if step.best else "none runs"
    progress(f"  {step.name:<10} {step.tried:>3} tried  {duration(step.us) or '':>10}  {outcome}")
