"""The two jobs that run AMD's tools for each GEMM: hipBLASLt's race, and TensileLite's search."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from autotune import settings
from autotune.amd.hipblaslt import BenchProgram
from autotune.amd.race import Race, race_gemm
from autotune.amd.tensile_deploy import WINNER_FILE, TensileWinner
from autotune.amd.tensile_names import arch_of
from autotune.amd.tensile_problem import arch_named, find_part
from autotune.amd.tensile_runner import Runner, RunSetup, Tree, find_command, is_config
from autotune.amd.tensile_search import (
    WINNER_CONFIG,
    RoundReport,
    Trajectory,
    pin_starts,
    search_kernel,
    write_rounds,
)
from autotune.errors import InputError
from autotune.files import IsOurs, require_ours, write_atomically
from autotune.inputs.bench_text import PROGRAM
from autotune.inputs.gemm import Demand
from autotune.jobs.job import Gpus, Job
from autotune.space.values import Point
from autotune.store.store import write_file
from autotune.targets import find_rocm_program, rocm_gpu_at, visible_rocm_gpus
from autotune.terminal import duration, progress

_MOST_RUNS = 200  # More runs of a tool than any GEMM takes. Each run has a time limit of its own.
_RESULTS: dict[str, IsOurs] = {
    WINNER_CONFIG: is_config,
    WINNER_FILE: lambda text: text.startswith('{\n  "format":') and '"objection":' in text,
    "advice.txt": lambda text: text.startswith(("To deploy it, ", "Do not deploy this kernel")),
}
"""How to recognise the files that a search writes into its folder, where the user's may be too."""


class Raced(NamedTuple):
    demand: Demand
    race: Race
    is_fresh: bool


@dataclass
class RaceJob(Job[Demand, Raced]):
    bench: Path | None
    device: int | None
    seconds: float
    workspace: int | None
    retune: bool

    @cached_property
    def _bench(self) -> BenchProgram:
        return BenchProgram(self.bench, self.device or 0, self.seconds)

    def prepare(self) -> None:
        _ = self._bench.library

    def run(self, item: Demand) -> Raced:
        def report(step: str) -> None:
            progress(f"  {step}")

        retune = self.retune or settings.retune()
        race, is_fresh = race_gemm(item, self._bench, self.store, report, self.workspace, retune)
        report(race.decision if is_fresh else f"{race.decision} (stored)")
        return Raced(item, race, is_fresh)

    def gpus(self) -> Gpus:
        return Gpus(len(visible_rocm_gpus()) if self.device is None else 1, is_amd=True)

    def cost(self, item: Demand) -> float:
        return item.gemm.work.flops

    def allowed_seconds(self) -> float:
        return _MOST_RUNS * self.seconds


class GemmFolder(NamedTuple):
    """A GEMM to search, and where its files go within the job's folder."""

    demand: Demand
    subfolder: str

    def __str__(self) -> str:
        return str(self.demand)


Searched = tuple[GemmFolder, Trajectory]


@dataclass
class TensileJob(Job[GemmFolder, Searched]):
    """The fields are the options of `tensile tune`."""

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

    def _find_tools(self) -> tuple[list[str], Path | None]:
        """Return TensileLite's command, and the client to name in it."""
        command = find_command(self.command, self._tree)
        # A launcher other than the tree's may bring its own client.
        client = self._tree.client(self.client) if self._tree and not self.command else self.client
        if client is not None and not (client.is_file() and os.access(client, os.X_OK)):
            raise InputError(f"there is no client to run at {client}")
        return command, client

    def prepare(self) -> None:
        self._find_tools()

    def run(self, item: GemmFolder) -> Searched:
        race, device = None, self.device or 0
        if self.bench is not None or find_rocm_program(PROGRAM) is not None:
            bench = BenchProgram(self.bench, device)
            race, _ = race_gemm(item.demand, bench, self.store, progress, self.workspace)
        here = rocm_gpu_at(device)
        setup, starts = self._pin(item.demand, race, here.arch if here else None)
        (command, client), retune = self._find_tools(), self.retune or settings.retune()
        with self.holding(item) as folder:
            runner = Runner(command, setup, folder, self.seconds, client, retune, progress)
            return item, search_kernel(runner, self._tree, race, starts, self.rounds, _show_round)

    def receive(self, value: Searched) -> None:
        (demand, subfolder), found = value
        folder, workspace = self.folder / subfolder, demand.workspace_bytes(self.workspace)
        write_atomically(folder / "advice.txt", "\n".join(found.advice(folder)) + "\n")
        write_file(
            folder / WINNER_FILE,
            TensileWinner(
                found.winner, demand.gemm, workspace, found.part, found.logic, found.objection
            ),
        )

    def write_configs(self, item: GemmFolder) -> list[dict[str, object]]:
        """Write the rounds' configs with no GPU, from the latest stored race if there is one."""
        races = [race for _, race in self.store.scan(Race) if race.gemm.id == item.demand.gemm.id]
        if self.arch:
            races = [race for race in races if race.library.gfx == arch_named(self.arch)]
        setup, starts = self._pin(item.demand, max(races, key=lambda race: race.date, default=None))
        with self.holding(item) as folder:
            return list(write_rounds(setup, starts[0], self.rounds, self._tree, folder))

    def _pin(
        self, demand: Demand, race: Race | None, arch_here: str | None = None
    ) -> tuple[RunSetup, list[Point]]:
        raced = [solution.name for solution in race.replayed if solution.name] if race else []
        if not (names := self.starts or raced):
            raise InputError(
                f"name a solution with --start, or let {PROGRAM} race for one (--bench)"
            )
        arch, cu_count, device = self.arch, self.cu_count, self.device or 0
        if race is not None and not (arch or self.partition):
            arch, cu_count = race.library.gfx, cu_count or race.library.cu_count
        arch = arch or arch_here or arch_of(names[0])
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

    @contextmanager
    def holding(self, item: GemmFolder) -> Iterator[Path]:
        """Make an item's folder, and keep every other search out of it."""
        (folder := self.folder / item.subfolder).mkdir(parents=True, exist_ok=True)
        for name, is_ours in _RESULTS.items():
            require_ours(folder / name, is_ours)
        try:
            lock = FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another search is running in {folder}") from None
        with lock:
            yield folder

    def files(self, item: GemmFolder | None) -> Iterable[Path]:
        """List enough to resume and to deploy. The built kernels stay where they were made."""
        for pattern in (WINNER_CONFIG, "logic-*/*", "runs/*/*", "runs/*/out/3_LibraryLogic/*"):
            yield from (self.folder / item.subfolder).glob(pattern) if item else ()

    def gpus(self) -> Gpus:
        return Gpus(len(visible_rocm_gpus()) if self.device is None else 1, is_amd=True)

    def cost(self, item: GemmFolder) -> float:
        return item.demand.gemm.work.flops

    def allowed_seconds(self) -> float:
        return _MOST_RUNS * self.seconds


def _show_round(step: RoundReport) -> None:
    outcome = f"adopted {step.kernel}" if step.adopted else "kept"
    for line in [f"{step.timed} timed, {duration(step.us)}, {outcome}", *step.notes]:
        progress(f"{step.round}: {line}")
