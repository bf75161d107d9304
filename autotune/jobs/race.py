"""TensileLite's search, from a GEMM's race to its logic file, as a task for many GEMMs.

Racing hipBLASLt's solutions, as a task for many GEMMs.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from autotune import settings
from autotune import targets as rocm
from autotune.amd.hipblaslt import BenchProgram
from autotune.amd.race import Race, race_gemm
from autotune.amd.tensile_config import RunSetup, is_config
from autotune.amd.tensile_deploy import Winner, write_winner
from autotune.amd.tensile_names import arch_of
from autotune.amd.tensile_problem import Part, arch_named, find_part
from autotune.amd.tensile_runner import Runner, Tree, find_command
from autotune.amd.tensile_search import (
    KernelSearch,
    RoundConfig,
    Step,
    Trajectory,
    advice,
    pin_starts,
    write_rounds,
)
from autotune.errors import InputError
from autotune.files import IsOurs, require_ours, write_atomically
from autotune.inputs.bench_text import PROGRAM
from autotune.inputs.gemm import Demand
from autotune.jobs.job import Gpus, Task
from autotune.space.values import Point
from autotune.store.store import Store
from autotune.terminal import duration, progress

MOST_RUNS = 200
"""More runs of a vendor's tool than one GEMM takes. Each has a limit of its own."""


class Raced(NamedTuple):
    demand: Demand
    race: Race
    is_fresh: bool


def amd_gpus(device: int | None) -> Gpus:
    return Gpus(len(rocm.visible_gpus()) if device is None else 1, is_amd=True)


@dataclass
class RaceTask(Task[Demand, Raced]):
    bench: Path | None
    device: int | None
    seconds: float
    workspace: int | None
    retune: bool

    @cached_property
    def _bench(self) -> BenchProgram:
        return BenchProgram(self.bench, self.device or 0, self.seconds)

    def gpus(self) -> Gpus:
        return amd_gpus(self.device)

    def prepare(self) -> None:
        _ = self._bench.library

    def run(self, item: Demand) -> Raced:
        retune = self.retune or settings.retune()
        race, is_fresh = race_gemm(
            item, self._bench, self.workspace, retune, lambda step: progress(f"  {step}")
        )
        progress(f"  {race.decision}" + " (stored)" * (not is_fresh))
        return Raced(item, race, is_fresh)

    def allowed_seconds(self) -> float:
        return MOST_RUNS * self.seconds

    def cost(self, item: Demand) -> float:
        return item.gemm.work.flops


_WORTH_KEEPING = ("winner.yaml", "logic-*/*", "runs/*/*", "runs/*/out/3_LibraryLogic/*")
_RESULTS: dict[str, IsOurs] = {
    "winner.yaml": is_config,
    "winner.json": lambda text: text.startswith('{\n  "format":') and '"objection":' in text,
    "advice.txt": lambda text: text.startswith(("To deploy it, ", "Do not deploy this kernel")),
}
"""The files that a search writes at the top of its folder, where the user's own may be too."""


class GemmFolder(NamedTuple):
    demand: Demand
    subfolder: str

    def __str__(self) -> str:
        return str(self.demand)


class Searched(NamedTuple):
    item: GemmFolder
    part: Part
    trajectory: Trajectory
    """Its paths are relative to the task's folder, which a worker has elsewhere."""

    def within(self, folder: Path) -> Trajectory:
        config, logic = self.trajectory.config, self.trajectory.logic
        return replace(self.trajectory, config=folder / config, logic=logic and folder / logic)


@dataclass
class TensileTask(Task[GemmFolder, Searched]):
    starts: list[str] | None
    rounds: list[str]
    lean: bool
    tree: Path | None
    python: str
    command: str | None
    client: Path | None
    bench: Path | None
    logic: Path | None
    arch: str | None
    partition: str | None
    cu_count: int | None
    device: int | None
    workspace: int | None
    seconds: float
    retune: bool

    writes_files = True

    @cached_property
    def _tree(self) -> Tree | None:
        return Tree(self.tree, self.python) if self.tree else None

    def gpus(self) -> Gpus:
        return amd_gpus(self.device)

    def prepare(self) -> None:
        self._runner(self.folder)

    def _runner(self, folder: Path) -> Runner:
        command, afresh = find_command(self.command, self._tree), self.retune or settings.retune()
        # Another launcher may bring its own client.
        client = self._tree.client(self.client) if self._tree and not self.command else self.client
        return Runner(command, folder, self.seconds, client, afresh, progress)

    def run(self, item: GemmFolder) -> Searched:
        folder, race, device = self.folder / item.subfolder, None, self.device or 0
        if self.bench is not None or rocm.find_program(PROGRAM) is not None:
            bench = BenchProgram(self.bench, device)
            race = race_gemm(item.demand, bench, self.workspace, report=progress)[0]
        setup, starts = self._pin(item.demand, race, rocm.gpu_at(device))
        with self.holding(item):
            tuning = KernelSearch(setup, self._runner(folder), self._tree, race, folder)
            found = tuning.run(starts, self.rounds, _show_step)
        config = found.config.relative_to(self.folder)
        logic = found.logic and found.logic.relative_to(self.folder)
        return Searched(item, setup.part, replace(found, config=config, logic=logic))

    @contextmanager
    def holding(self, item: GemmFolder) -> Iterator[None]:
        """Make an item's folder, and keep every other search out of it."""
        (folder := self.folder / item.subfolder).mkdir(parents=True, exist_ok=True)
        for name, is_ours in _RESULTS.items():
            require_ours(folder / name, is_ours)
        try:
            lock = FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another search is running in {folder}") from None
        with lock:
            yield

    def receive(self, value: Searched) -> None:
        found, folder = value.within(self.folder), self.folder / value.item.subfolder
        write_atomically(folder / "advice.txt", "\n".join([*advice(found, value.part), ""]))
        gemm, workspace = value.item.demand.gemm, value.item.demand.workspace_bytes(self.workspace)
        logic = str(found.logic.relative_to(folder)) if found.logic else None
        winner = Winner(found.winner, gemm, workspace, value.part, logic, found.objection)
        write_winner(folder, winner)

    def write_configs(self, item: GemmFolder) -> list[RoundConfig]:
        """Write the rounds' configs, from a stored race if there is one. It needs no GPU."""
        races = [
            race for race in Store().select(Race).values() if race.gemm.id == item.demand.gemm.id
        ]
        fitting = [r for r in races if not self.arch or r.library.gfx == arch_named(self.arch)]
        setup, starts = self._pin(item.demand, max(fitting, key=lambda r: r.date, default=None))
        with self.holding(item):
            folder = self.folder / item.subfolder
            return write_rounds(setup, starts[0], self.rounds, self._tree, folder)

    def _pin(
        self, demand: Demand, race: Race | None, here: rocm.Gpu | None = None
    ) -> tuple[RunSetup, list[Point]]:
        names = self.starts or (race and [each.name for each in race.replayed if each.name])
        if not names:
            raise InputError(
                f"name a solution with --start, or let {PROGRAM} race for one (--bench)"
            )
        arch, cu_count, device = self.arch, self.cu_count, self.device or 0
        if race is not None and not (arch or self.partition):
            arch, cu_count = race.library.gfx, cu_count or race.library.cu_count
        arch = arch or (here.arch if here else arch_of(names[0]))
        return pin_starts(
            names,
            demand.gemm,
            find_part(arch, self.partition, cu_count, device, race.library.device if race else ""),
            workspace=demand.workspace_bytes(self.workspace),
            device=device,
            lean=self.lean,
            logic=self.logic,
            tree=self._tree,
        )

    def cost(self, item: GemmFolder) -> float:
        return item.demand.gemm.work.flops

    def allowed_seconds(self) -> float:
        return MOST_RUNS * self.seconds

    def files(self, item: GemmFolder | None) -> Iterable[Path]:
        """Enough to resume and to deploy. The built kernels stay where they were made."""
        for pattern in _WORTH_KEEPING:
            yield from (self.folder / item.subfolder).glob(pattern) if item else ()


def _show_step(step: Step) -> None:
    outcome = f"adopted {step.kernel}" if step.adopted else "kept"
    progress(f"{step.round}: {step.timed} timed, {duration(step.us)}, {outcome}")
    for note in step.notes:
        progress(f"{step.round}: {note}")
