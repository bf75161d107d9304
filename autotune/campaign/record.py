"""Timing every config of a space, to make a landscape that searches can be replayed on."""

from collections.abc import Callable
from pathlib import Path

from autotune.campaign.workload import Workload
from autotune.errors import InputError
from autotune.inputs.shape import Shape
from autotune.runtime.bench import KernelBench
from autotune.runtime.device import current_target, tensor_device
from autotune.runtime.subject import Call, Candidate
from autotune.runtime.tuner import Tuner
from autotune.search.bench import Outcome
from autotune.search.landscape import as_recorded, read_landscape, write_landscape
from autotune.space.product_domain import ProductDomain
from autotune.space.space import list_points
from autotune.space.values import Point
from autotune.targets import INTERPRETER

BATCH = 128


class Recorder:
    """Adds to a landscape file batch by batch. Rows that it already holds are not timed again."""

    def __init__(self, path: Path, samples: int, on_batch: Callable[[str, int, int], None]) -> None:
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")
        self._path = path
        self._samples = samples
        self._on_batch = on_batch
        self.landscape = read_landscape(path) if path.exists() else {}

    def record(self, workload: Workload, shape: Shape) -> None:
        def record_call(tuner: Tuner, call: Call) -> Candidate:
            settings = [str(value).removeprefix("torch.") for value in workload.settings.values()]
            # A landscape has no other place to say that its times are not a GPU's.
            label = ["interpreted"] if current_target() is INTERPRETER else []
            return self._record(
                tuner, call, " ".join([*label, tuner.subject.name, *settings, str(shape)])
            )

        workload.run(shape, tensor_device(), record_call)

    def _record(self, tuner: Tuner, call: Call, problem: str) -> Candidate:
        """Record one call, and return its fastest config so that the workload can go on."""
        offer = tuner.offer(call)
        domain = offer.domain
        points = (
            list_points(domain)
            if isinstance(domain, ProductDomain)
            else [*domain.allowed(domain.points())]
        )
        timings = self.landscape.setdefault(problem, {})
        todo = [point for point in points if as_recorded(point) not in timings]
        outcomes: dict[Point, Outcome] = {}
        with KernelBench(offer, tuner.options).open() as bench:
            for done in range(0, len(todo), BATCH):
                outcomes |= bench.measure(todo[done : done + BATCH], self._samples)
                for point, outcome in outcomes.items():
                    timed = outcome.same_as or point
                    timings[as_recorded(point)] = (bench.failure(timed) or outcomes[timed]).samples
                write_landscape(self._path, self.landscape)
                self._on_batch(problem, len(outcomes), len(todo))
        return offer.candidate(
            min(points, key=lambda p: min(timings[as_recorded(p)], default=float("inf")))
        )
