"""Racing hipBLASLt's solutions, as a task for many GEMMs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from autotune import rocm, settings
from autotune.campaign.task import Gpus, Task
from autotune.hipblaslt.program import BenchProgram
from autotune.hipblaslt.race import Race
from autotune.hipblaslt.racing import race_gemm
from autotune.inputs.demand import Demand
from autotune.terminal import progress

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
