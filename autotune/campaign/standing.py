"""Who wins one GEMM of a comparison, and what that is worth to the workload."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import ClassVar, Literal

from msgspec import Struct

from autotune.fingerprint import digest
from autotune.hipblaslt.race import Solution
from autotune.inputs.gemm import Gemm
from autotune.search.verdict import Gain, judge
from autotune.space.values import Data
from autotune.targets import INTERPRETER


@dataclass(frozen=True)
class Arm:
    name: str
    """`triton`, `library` or `raced`."""
    samples: list[float]

    @property
    def us(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Venue:
    """What was compared, and where."""

    kernel: str
    library: str
    device: str
    arch: str
    cu_count: int

    @property
    def is_interpreted(self) -> bool:
        return self.device == INTERPRETER.name


class Standing(Struct, frozen=True):
    PATTERN: ClassVar = ".comparisons/*.json"

    gemm: Gemm
    name: str
    count: int
    venue: Venue
    status: Literal["compared", "inexpressible", "failed"]
    arms: list[Arm] = []
    configs: list[Data] = []
    """Triton's winners, one for each tuned call."""
    problems: list[str] = []
    """The ids of their searches."""
    solution: Solution | None = None
    """What the raced arm ran."""
    notes: list[str] = []

    @property
    def stem(self) -> str:
        sizes = "{M}x{N}x{K}".format(**self.gemm.torch_sizes)
        return f".comparisons/{sizes}.{digest([self.gemm.id, asdict(self.venue)])}"

    @property
    def kernel(self) -> str:
        return self.venue.kernel

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return sizes.items() <= self.gemm.torch_sizes.items()

    def arm(self, name: str) -> Arm | None:
        return next((arm for arm in self.arms if arm.name == name), None)

    @property
    def leaders(self) -> list[Arm]:
        """The fastest arm, and those that it does not beat beyond the noise."""
        ranked = sorted(self.arms, key=lambda arm: arm.us) if self.status == "compared" else []
        return [arm for arm in ranked if judge(ranked[0].samples, arm.samples).verdict != "faster"]

    @property
    def winner(self) -> str | None:
        names = [arm.name for arm in self.leaders]
        return "tie" if len(names) > 1 else next(iter(names), None)

    def gain(self, name: str) -> Gain | None:
        """An arm against the library's default."""
        arm, default = self.arm(name), self.arm("library")
        return judge(arm.samples, default.samples, "library") if arm and default else None

    @property
    def default_us(self) -> float:
        """The time that the workload's calls take now."""
        default = self.arm("library")
        return default.us * self.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """Over all calls. A gain within the noise saves nothing."""
        if all(arm.name != "library" for arm in self.leaders) and self.leaders:
            return self.default_us - self.leaders[0].us * self.count
        return 0.0
