"""Timing every config of a space, to make a landscape that searches can be replayed on.

Probing the kernels that a workload calls, or a server's.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autotune.device.backend import CompileOnly
from autotune.device.gpu import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER
from autotune.errors import InputError
from autotune.files import locked, version_of
from autotune.inputs.shape import Shape
from autotune.ops.workload import Workload
from autotune.search.bench import Outcome
from autotune.search.replay import (
    MAX_CELLS,
    Landscape,
    Recording,
    as_recorded,
    read_landscape,
    write_landscape,
)
from autotune.servers.adapters import ADAPTERS, ServerKernel
from autotune.servers.listing import Wanted
from autotune.space.domain import list_points
from autotune.space.space import Space
from autotune.space.values import Point
from autotune.targets import INTERPRETER, Target
from autotune.terminal import progress, text_cell
from autotune.tuning.bench import KernelBench
from autotune.tuning.builder import ProgramCounter
from autotune.tuning.call import BoundCall
from autotune.tuning.probe import Probe, probe, without_memory


def probe_shapes(
    workload: Workload, shapes: Sequence[Shape], target: Target, limit: int, knobs: bool
) -> Iterator[tuple[Shape, Probe]]:
    for shape in shapes:
        progress(f"compiling {workload.name} {shape.text} for {target.arch}")
        yield from ((shape, each) for each in probe_shape(workload, shape, target, limit, knobs))


def probe_server(
    wanted: Wanted,
    batches: Sequence[int],
    space: Space | None,
    target: Target,
    limit: int,
    knobs: bool,
) -> Iterator[tuple[Shape, Probe]]:
    """Each of a model's files, at each batch size."""
    backend = CompileOnly(target)
    for file in wanted.files(target.arch):
        for tokens in batches:
            with backend.selected(), without_memory(), ADAPTERS[wanted.server].failures_named():
                kernel = ServerKernel(wanted.server, file, backend, space=space)
                shape, bound = Shape({"M": tokens} | kernel.layer.sizes), kernel.bound(tokens)
                progress(f"compiling {kernel.name} {shape.text} for {target.arch}")
                found = probe(bound.tunable, bound.call, target, limit, knobs)
            yield shape, found


def probe_shape(
    workload: Workload, shape: Shape, target: Target, limit: int, knobs: bool
) -> list[Probe]:
    """One probe for each tuned kernel, on its first call."""
    calls: dict[object, BoundCall] = {}

    def note(bound: BoundCall) -> None:
        calls.setdefault(bound.tunable.fn, bound)

    with without_memory():  # A tuned function may read the values that the workload gave it.
        with LAUNCH_RECEIVER.set(lambda launch: None):
            workload.run(shape, CompileOnly(target), note)
        return [probe(each.tunable, each.call, target, limit, knobs) for each in calls.values()]


BATCH = 128


class LandscapeWriter:
    """Adds to a landscape file batch by batch. Rows that it already holds are not timed again."""

    def __init__(self, path: Path, samples: int, on_batch: Callable[[str, int, int], None]) -> None:
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")
        self._path = path
        self._samples = samples
        self._on_batch = on_batch
        self.landscape: Landscape = {}
        self._version: object = None
        self._take_others_rows()

    def add(self, workload: Workload, shape: Shape) -> None:
        backend = current_backend()
        settings = [str(value).removeprefix("torch.") for value in workload.settings.values()]
        # A landscape has no other place to say that its times are not a GPU's.
        label = ["interpreted"] if backend.target is INTERPRETER else []

        def time_all(bound: BoundCall) -> Point:
            problem = " ".join([*label, bound.tunable.name, *settings, shape.text])
            return self._add(bound, text_cell(problem))  # As it reads back, so that a run resumes.

        workload.run(shape, backend, time_all)

    def _add(self, bound: BoundCall, problem: str) -> Point:
        """Returns the call's fastest config, so that the workload can go on."""
        domain = bound.domain
        points = list_points(domain)
        recording = self.landscape.setdefault(problem, Recording())
        counts = zip(points, ProgramCounter(bound)(points), strict=True)
        recording.programs |= {as_recorded(p): count for p, count in counts if count is not None}
        recording.cus, timings = bound.backend.target.cu_count, recording.timings
        todo = [point for point in points if as_recorded(point) not in timings]
        outcomes: dict[Point, Outcome] = {}
        with KernelBench(bound).open(bound.options.isolate and bool(todo)) as bench:
            for done in range(0, len(todo), BATCH):
                outcomes |= bench.measure(todo[done : done + BATCH], self._samples)
                for point, outcome in outcomes.items():
                    timed = outcome.same_as or point
                    timings[as_recorded(point)] = (bench.failure(timed) or outcomes[timed]).samples
                self.save()
                self._on_batch(problem, len(outcomes), len(todo))
        return min(points, key=lambda p: min(timings[as_recorded(p)], default=float("inf")))

    def save(self) -> None:
        with locked(self._path):
            self._take_others_rows()
            if _cells_in(self.landscape) > MAX_CELLS:
                raise InputError(f"{self._path} would pass {MAX_CELLS:,} cells; use another file")
            write_landscape(self._path, self.landscape)
            self._version = version_of(self._path)

    def _take_others_rows(self) -> None:
        """Another run may be adding to the same file. Where both have a row, ours is kept."""
        if version_of(self._path) in (None, self._version):
            return
        for problem, theirs in read_landscape(self._path).items():
            ours = self.landscape.setdefault(problem, Recording())
            ours.timings |= theirs.timings | ours.timings
            ours.programs |= theirs.programs | ours.programs
            ours.cus = ours.cus or theirs.cus


def _cells_in(landscape: Landscape) -> int:
    """At most. Beside its axes and samples, a row has its problem and two columns on its grid."""
    rows = [row for recording in landscape.values() for row in recording.timings.items()]
    axes = {axis for point, _ in rows for axis in point}
    return (len(rows) + 1) * (3 + len(axes) + max([1, *(len(samples) for _, samples in rows)]))
