"""What tuning and comparing share as tasks: a workload, its options, and torch's GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autotune.campaign.fleet.task import Gpus, Item, Outcome, Task
from autotune.campaign.workload import Workload, load_workload
from autotune.report.records import show_round
from autotune.runtime.race import Effort

_CODE = ("*.py", "*.yaml", "*.yml")


def locate_kernel(kernel: str) -> tuple[Path, str]:
    """A task's folder, and the kernel's name within it."""
    file, colon, function = kernel.rpartition(":")
    return (Path(file).parent, f"{Path(file).name}:{function}") if colon else (Path(), kernel)


@dataclass
class TritonTask(Task[Item, Outcome]):
    kernel: str
    options: dict[str, Any]
    """For `load_workload`."""
    retune: bool = False
    recompile: bool = False

    @cached_property
    def workload(self) -> Workload:
        name = str(self.folder / self.kernel) if ":" in self.kernel else self.kernel
        return load_workload(name, **self.options)

    @property
    def effort(self) -> Effort:
        return Effort(self.retune, self.recompile, show_round)

    def gpus(self) -> Gpus:
        return Gpus(torch.cuda.device_count(), torch.version.hip is not None)

    def luggage(self, item: Item | None) -> Iterable[Path]:
        """The code and spaces beside the user's file, and in the packages there."""
        folders = [self.folder] if item is None and ":" in self.kernel else []
        for folder in folders:
            folders += [each.parent for each in folder.glob("*/__init__.py")]
            yield from (path for pattern in _CODE for path in folder.glob(pattern))
