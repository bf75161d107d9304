"""Who wins one GEMM of a comparison, and what that is worth to the workload."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

from autotune.hipblaslt.demand import Demand
from autotune.hipblaslt.results import Solution
from autotune.search.verdict import judge
from autotune.store.records import Comparison, Data, comparison


@dataclass(frozen=True)
class Arm:
    name: str
    """`triton`, `library` or `raced`."""
    samples: tuple[float, ...]

    @property
    def us(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Standing:
    demand: Demand
    status: Literal["compared", "inexpressible", "failed"]
    arms: list[Arm] = field(default_factory=list)
    configs: list[Data] = field(default_factory=list)
    """Triton's winners, one for each tuned call."""
    solution: Solution | None = None
    """What the raced arm ran."""
    notes: list[str] = field(default_factory=list)

    def arm(self, name: str) -> Arm | None:
        return next((arm for arm in self.arms if arm.name == name), None)

    @property
    def leaders(self) -> list[Arm]:
        """The fastest arm, and those that it does not beat beyond the noise."""
        ranked = sorted(self.arms, key=lambda arm: arm.us) if self.status == "compared" else []
        return [arm for arm in ranked if judge(ranked[0].samples, arm.samples).word != "faster"]

    @property
    def winner(self) -> str | None:
        names = [arm.name for arm in self.leaders]
        return "tie" if len(names) > 1 else next(iter(names), None)

    def gain(self, name: str) -> Comparison | None:
        """An arm against the library's default."""
        arm, default = self.arm(name), self.arm("library")
        return comparison("library", arm.samples, default.samples) if arm and default else None

    @property
    def default_us(self) -> float:
        """The time that the workload's calls take now."""
        default = self.arm("library")
        return default.us * self.demand.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """Over all calls. A gain within the noise saves nothing."""
        if all(arm.name != "library" for arm in self.leaders) and self.leaders:
            return self.default_us - self.leaders[0].us * self.demand.count
        return 0.0
