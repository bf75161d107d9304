"""What the three commands share as tasks: where they run, and how their results are labelled."""

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import triton

from autotune.authoring.calls import TunedCall
from autotune.backends.backend import Backend
from autotune.backends.compile_pool import POOL
from autotune.backends.current import current_backend
from autotune.backends.no_device import CompileOnly
from autotune.backends.triton_api import Source
from autotune.campaign.task import Gpus, Value
from autotune.campaign.triton_task import TritonTask
from autotune.inputs.arguments import shapes_from
from autotune.inputs.shape import Shape
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.space.values import Point
from autotune.store.records import now
from autotune.targets import INTERPRETER, Target
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder
from autotune.tuning.without_memory import without_memory

ShapeLike = str | os.PathLike[str] | dict[str, int] | Shape
Shapes = ShapeLike | Iterable[ShapeLike]
"""As on the command line, or sizes by name."""
Wanted = Iterable[tuple[BoundCall, Sequence[Point]]]


def read_shapes(given: Shapes) -> list[Shape]:
    def read(each: ShapeLike) -> list[Shape]:
        if isinstance(each, Shape | dict):
            return [each if isinstance(each, Shape) else Shape(each)]
        return shapes_from([os.fspath(each)], None, None, None)

    several = [given] if isinstance(given, str | os.PathLike | dict | Shape) else given
    return [shape for each in several for shape in read(each)] or shapes_from([], None, None, None)


def workload_options(
    space: Space | None,
    dtype: str | None,
    layout: str | None,
    budget: Budget | int | None,
    isolate: bool,
) -> dict[str, Any]:
    limit = Budget(budget) if isinstance(budget, int) else budget
    return {"space": space, "dtype": dtype, "layout": layout, "budget": limit, "isolate": isolate}


@dataclass
class AuthoringTask(TritonTask[Shape, Value]):
    target: Target | None = None
    """If it is given, kernels are compiled for it and nothing runs."""
    began: str = field(default_factory=now)

    @cached_property
    def backend(self) -> Backend:
        return current_backend() if self.target is None else CompileOnly(self.target)

    @property
    def workload_name(self) -> str:
        return str(self.folder / self.kernel) if ":" in self.kernel else self.kernel

    def gpus(self) -> Gpus:
        return super().gpus() if self.target is None else Gpus(0, is_amd=False)

    def check(self, items: Sequence[Shape]) -> None:
        for shape in items:
            self.workload.arguments(shape, "cuda")

    def prepare(self) -> None:
        _ = self.workload, self.backend

    def cost(self, item: Shape) -> float:
        return math.prod(item.sizes.values())

    def run(self, item: Shape) -> Value:
        with self._selected():
            return self.examine(item)

    @abstractmethod
    def examine(self, shape: Shape) -> Value: ...

    @contextmanager
    def _selected(self) -> Iterator[None]:
        with self.backend.selected(), nullcontext() if self.target is None else without_memory():
            yield

    def tuned(self, bound: BoundCall) -> TunedCall:
        choice = self.winner_for(bound)
        return TunedCall(bound, choice.point, self._tuner.record_of(choice))

    def compile_ahead(
        self, shapes: Iterable[Shape], configs_for: Callable[[Shape], Wanted]
    ) -> None:
        """One shape's few configs would leave most workers idle. Several GPUs keep them busy."""
        if not self.backend.compiles or self.gpus().count > 1:
            return
        sources: list[Source] = []
        with self._selected():
            for shape in {shape.text: shape for shape in shapes}.values():
                for bound, points in configs_for(shape):
                    builds = map(Builder(bound).trace, points)
                    sources += [source for build in builds for source in build.trace.sources]
        POOL.compile(sources, self.backend.target.lds_bytes)

    def labels(self, shape: Shape, kernel: str) -> dict[str, Any]:
        """The fields that every result has."""
        target = self.backend.target
        source = "interpreted" if target is INTERPRETER else "device"
        return {
            "workload": self.workload_name,
            "kernel": kernel,
            "shape": self.given_for(shape),
            "name": shape.name,
            "source": source if self.target is None else "compile-only",
            "device": target.name,
            "arch": target.arch,
            "cu_count": target.cu_count,
            "triton": triton.__version__,
            "date": self.began,
        }
