"""The jobs of `autotune probe` and `autotune record`, which cover a space without searching it.

A probe compiles configs and runs nothing. A recording times every config, and the file that it
writes, a landscape, lets `autotune replay` run searches with no GPU.
"""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.checking.tensors import record_launches
from autotune.device.machine_code import listings
from autotune.errors import InputError
from autotune.files import file_version, locked, write_atomically
from autotune.fingerprint import digest
from autotune.inputs.rows import Shape
from autotune.jobs.job import Gpus
from autotune.jobs.workload import WorkloadJob, running_on
from autotune.search.bench import Outcome
from autotune.search.replay import (
    Landscape,
    Recording,
    as_recorded,
    read_landscape,
    write_landscape,
)
from autotune.servers.kernel import ServerKernel
from autotune.servers.listing import SERVERS
from autotune.servers.server import ServerCall
from autotune.space.domain import list_points
from autotune.space.values import Point, show
from autotune.store.records import file_name
from autotune.terminal import csv_cell, progress
from autotune.tuning.bench import checked_arms
from autotune.tuning.call import BoundCall
from autotune.tuning.probe import Probe, ProbedConfig, probe
from autotune.tuning.rehearsal import ProgramCounter

CONFIGS_PER_SAVE = 128


@dataclass
class ProbeJob(WorkloadJob[Shape | ServerCall, list[tuple[Shape, Probe]]]):
    """Probes the first call of each tuned kernel, for the target in its options."""

    limit: int
    knobs: bool = False
    dump: Path | None = None

    def prepare(self) -> None:
        """`plan` has loaded the workload in this process, and a server has none."""

    def run(self, item: Shape | ServerCall) -> list[tuple[Shape, Probe]]:
        # One context covers the workload and the probes, which may read the workload's values.
        with running_on(self.backend):
            if isinstance(item, Shape):
                return [(item, self._probe(bound)) for bound in self._first_calls(item)]
            with SERVERS[self.kernel].failures_named():
                kernel = ServerKernel(self.kernel, item.file, self.backend, self.options.space)
                shape = Shape({"M": item.tokens} | kernel.sizes)
                return [(shape, self._probe(kernel.bound(item.tokens)))]

    def _first_calls(self, shape: Shape) -> list[BoundCall]:
        calls: dict[object, BoundCall] = {}

        def note(bound: BoundCall) -> None:
            calls.setdefault(bound.tunable.fn, bound)

        with record_launches():  # Kernels that have no tuner must not run either.
            self.workload.run(shape, self.backend, note)
        return [*calls.values()]

    def _probe(self, bound: BoundCall) -> Probe:
        target, config = self.backend.target, self.options.config
        found = probe(bound.tunable, bound.call, target, self.limit, self.knobs, config)
        if self.dump:
            for probed in found:
                _write_listings(probed, self.dump)
        return found


def _write_listings(probed: ProbedConfig, folder: Path) -> None:
    """A file's name holds a digest of the code, so none ever needs to be replaced."""
    config = ",".join(map(file_name, show(probed.point.data).split()))
    for source in probed.sources:
        texts, name = listings(source), f"{source.kernel.__name__}.{config}"[:230]
        for suffix, text in texts.items():
            if not os.path.lexists(path := folder / f"{name}.{digest(texts)[:8]}.{suffix}"):
                write_atomically(path, text)


@dataclass
class RecordJob(WorkloadJob[Shape, None]):
    """Adds each shape's times to a landscape file. Rows that it holds are not timed again."""

    output: Path
    samples: int

    @cached_property
    def writer(self) -> "LandscapeWriter":
        return LandscapeWriter(self.output)

    def gpus(self) -> Gpus:
        """Use one GPU, since a landscape's times must be comparable."""
        return Gpus(1, is_amd=False)

    def prepare(self) -> None:
        _ = self.writer, self.backend

    def run(self, item: Shape) -> None:
        settings = [str(value).removeprefix("torch.") for value in self.workload.settings.values()]
        # A landscape has no other place to say that its times are not a GPU's.
        label = [] if self.backend.has_real_times else ["interpreted"]

        def time_all(bound: BoundCall) -> Point:
            problem = " ".join([*label, bound.tunable.name, *settings, item.text])
            # The name is as it will read back from the file, so that a second run resumes.
            return self._time_all(bound, csv_cell(problem))

        self.workload.run(item, self.backend, time_all)

    def _time_all(self, bound: BoundCall, problem: str) -> Point:
        """Record every config of a call. Return the fastest, with which the workload goes on."""
        points = list_points(bound.domain)
        recording = self.writer.landscape.setdefault(problem, Recording())
        recording.cus, timings = self.backend.target.cu_count, recording.timings
        for point, programs in zip(points, ProgramCounter(bound)(points), strict=True):
            if programs is not None:
                recording.programs[as_recorded(point)] = programs
        untimed = [point for point in points if as_recorded(point) not in timings]
        outcomes: dict[Point, Outcome] = {}
        with checked_arms(bound, isolate=bound.options.isolate and bool(untimed)) as bench:
            for first in range(0, len(untimed), CONFIGS_PER_SAVE):
                outcomes |= bench.measure(untimed[first : first + CONFIGS_PER_SAVE], self.samples)
                # Earlier rows are written again, since a later vote may reject their configs.
                for point, outcome in outcomes.items():
                    timed = outcome.same_as or point
                    timings[as_recorded(point)] = (bench.failure(timed) or outcomes[timed]).samples
                self.writer.save()
                progress(f"{problem}: {len(outcomes)} of {len(untimed)}")
        return min(points, key=lambda point: min(timings[as_recorded(point)], default=math.inf))


class LandscapeWriter:
    """Holds a landscape, and saves it to a file that other runs may be adding to as well."""

    def __init__(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")
        self.landscape: Landscape = {}
        self._path = path
        self._version: object = None
        self._merge_file()

    def save(self) -> None:
        with locked(self._path):
            self._merge_file()
            write_landscape(self._path, self.landscape)
            self._version = file_version(self._path)

    def _merge_file(self) -> None:
        """Take in the file's rows, if it has changed. Where both have a row, ours is kept."""
        if file_version(self._path) in (None, self._version):
            return
        for problem, theirs in read_landscape(self._path).items():
            ours = self.landscape.setdefault(problem, Recording())
            ours.timings |= theirs.timings | ours.timings
            ours.programs |= theirs.programs | ours.programs
            ours.cus = ours.cus or theirs.cus
