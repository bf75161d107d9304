"""Timing any number of arms in turns, and saying which wins."""

import statistics
from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct, field

from autotune.amd.race import Solution
from autotune.device.timing import Arm, Timer
from autotune.fingerprint import digest
from autotune.inputs.gemm import Gemm
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, spread
from autotune.space.keys import holds_sizes
from autotune.space.values import Data
from autotune.store.records import file_name


class Timing(Struct, frozen=True):
    name: str
    samples: list[float]

    @property
    def us(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        return spread(self.samples)


class Comparison(Struct, frozen=True, kw_only=True):
    arms: list[Timing] = []

    def arm(self, name: str) -> Timing | None:
        return next((arm for arm in self.arms if arm.name == name), None)

    def gain(self, name: str, baseline: str = "library") -> Gain | None:
        arm, other = self.arm(name), self.arm(baseline)
        return judge(arm.samples, other.samples, baseline) if arm and other else None

    @property
    def leaders(self) -> list[Timing]:
        """The fastest arm, and those that it does not beat beyond the noise."""
        ranked = sorted(self.arms, key=lambda arm: arm.us) if len(self.arms) > 1 else []
        return [arm for arm in ranked if judge(ranked[0].samples, arm.samples).verdict != "faster"]

    @property
    def winner(self) -> str | None:
        names = [arm.name for arm in self.leaders]
        return "tie" if len(names) > 1 else next(iter(names), None)


def compare(arms: Mapping[str, Arm], timer: Timer) -> Comparison:
    for arm in arms.values():
        timer.warm_up(arm)
    samples = timer.measure(arms, timer.confirm_samples)
    return Comparison(arms=[Timing(name, list(times)) for name, times in samples.items()])


class Setup(Struct, frozen=True):
    """What was compared, and where."""

    kernel: str
    library: str
    device: str
    arch: str
    cu_count: int


class StoredComparison(Comparison, frozen=True, kw_only=True):
    """The latest `autotune compare` of one shape and kernel, on one model of GPU."""

    PATTERN: ClassVar = ".comparisons/*.json"

    gemm: Gemm | None = None
    shape: Data = {}
    """The sizes and settings of an operation that is no logged GEMM."""
    name: str = ""
    count: int = 1
    setup: Setup = field(name="venue")
    status: Literal["compared", "inexpressible", "failed"] = "compared"
    configs: list[Data] = []
    """Triton's winners, one for each tuned call."""
    problems: list[str] = []
    """The ids of their searches."""
    solution: Solution | None = None
    """What the `raced` arm ran."""
    notes: list[str] = []

    @property
    def sizes(self) -> Data:
        return self.gemm.torch_sizes if self.gemm else self.shape

    @property
    def stem(self) -> str:
        setup = {
            n: getattr(self.setup, n) for n in ("kernel", "library", "device", "arch", "cu_count")
        }
        identity = digest([self.gemm.id if self.gemm else self.shape, setup])  # Format 1's.
        return f".comparisons/{file_name('x'.join(map(str, self.sizes.values())))}.{identity}"

    @property
    def kernel(self) -> str:
        return self.setup.kernel

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.sizes, sizes)

    @property
    def leaders(self) -> list[Timing]:
        return super().leaders if self.status == "compared" else []

    @property
    def remarks(self) -> list[str]:
        """Earlier releases took five samples under the interpreter."""
        is_short = any(len(arm.samples) < LEAST_SAMPLES for arm in self.arms)
        return self.notes + ["it has too few samples for a verdict; compare again"] * is_short

    @property
    def default_us(self) -> float:
        """The time that the workload's calls take now."""
        default = self.arm("library")
        return default.us * self.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """Over all calls. A gain within the noise saves nothing."""
        if self.default_us and all(arm.name != "library" for arm in self.leaders):
            return self.default_us - self.leaders[0].us * self.count
        return 0.0
