"""Workloads, and the job that tunes their kernels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from autotune.device.backend import Backend, CompileOnly
from autotune.device.gpu import current_backend
from autotune.errors import InputError
from autotune.inputs.shape import Shape
from autotune.jobs.job import Gpus, Item, Job, TuneOptions, Value
from autotune.ops.workload import Workload, load_workload
from autotune.runtime.lookup import Choice
from autotune.runtime.resolve import Tuner
from autotune.search.descent import Round
from autotune.space.values import Data, show
from autotune.terminal import duration, progress
from autotune.tuning.call import BoundCall
from autotune.tuning.search import SearchOptions

_CODE_PATTERNS = ("*.py", "*.yaml", "*.yml", "*starts.csv")


@dataclass
class WorkloadJob(Job[Item, Value]):
    """A job that runs Triton kernels on torch's GPUs. The defaults suit items that are shapes."""

    kernel: str
    """A bundled kernel, a server, or `FILE.py:FUNCTION`."""
    options: TuneOptions

    def __post_init__(self) -> None:
        # The file's folder becomes the job's, which is what a worker elsewhere gets a copy of.
        file, colon, function = self.kernel.rpartition(":")
        if colon:
            self.folder /= Path(file).parent
            self.kernel = f"{Path(file).name}:{function}"

    @property
    def workload_name(self) -> str:
        return str(self.folder / self.kernel) if ":" in self.kernel else self.kernel

    @cached_property
    def workload(self) -> Workload:
        o = self.options
        return load_workload(
            self.workload_name,
            o.dtype,
            o.layout,
            space=o.space,
            budget=o.budget,
            baseline=o.baseline,
            isolate=o.isolate,
        )

    @cached_property
    def backend(self) -> Backend:
        target = self.options.target
        return current_backend() if target is None else CompileOnly(target)

    @cached_property
    def tuner(self) -> Tuner:
        return Tuner()

    def prepare(self) -> None:
        _ = self.workload, self.backend

    def cost(self, item: Item) -> float:
        return math.prod(item.sizes.values()) if isinstance(item, Shape) else 0

    def gpus(self) -> Gpus:
        count = torch.cuda.device_count() if self.options.target is None else 0
        return Gpus(count, is_amd=torch.version.hip is not None)

    def plan(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Shape):
                self.workload.arguments(item)

    def files(self, item: Item | None) -> Iterable[Path]:
        """List the code and spaces beside the user's file, and in the packages there."""
        folders = [self.folder] if item is None and ":" in self.kernel else []
        for folder in folders:
            folders += [marker.parent for marker in folder.glob("*/__init__.py")]
            yield from (path for pattern in _CODE_PATTERNS for path in folder.glob(pattern))

    def allowed_seconds(self) -> float:
        budget = self.options.budget
        return budget.seconds if budget and budget.seconds else 0

    def winner_for(self, bound: BoundCall) -> Choice:
        """Return a call's stored winner, or tune the call now. A fallback is an error."""
        how = SearchOptions(self.options.retune, self.options.recompile, show_round)
        choice = self.tuner.choose(bound, how)
        if choice.result is None:
            key = show(choice.problem.key)
            raise InputError(f"{key} is not stored, and AUTOTUNE_FROZEN forbids tuning it")
        return choice

    def given_for(self, shape: Shape) -> Data:
        """Return all that the workload is told for a shape, in a form that the store can hold."""
        settings = {"dtype": self.options.dtype, "layout": self.options.layout}
        given = {name: value for name, value in settings.items() if value}
        return shape.sizes | given | shape.settings


def show_round(step: Round) -> None:
    outcome = f"adopted {show(step.best)}" if step.adopted else "kept" if step.best else "none runs"
    progress(f"  {step.name:<10} {step.tried:>3} tried  {duration(step.us) or '':>10}  {outcome}")
