"""What `autotune compare` stores for one shape."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct, field

from autotune.amd.race import Solution
from autotune.device.comparison import Comparison, Timing
from autotune.fingerprint import digest
from autotune.inputs.gemm import Gemm
from autotune.search.verdict import LEAST_SAMPLES
from autotune.space.keys import holds_sizes
from autotune.space.values import Data
from autotune.store.records import file_name


class ComparisonSetup(Struct, frozen=True):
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
    shape: Data = field(default_factory=dict)
    """The sizes and settings of an operation that is no logged GEMM."""
    name: str = ""
    count: int = 1
    setup: ComparisonSetup = field(name="venue")
    status: Literal["compared", "inexpressible", "failed"] = "compared"
    configs: list[Data] = field(default_factory=list)
    """Triton's winners, one for each tuned call."""
    problems: list[str] = field(default_factory=list)
    """The ids of the searches that found the `configs`."""
    solution: Solution | None = None
    """What the `raced` arm ran."""
    notes: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> Data:
        return self.gemm.torch_sizes if self.gemm else self.shape

    @property
    def stem(self) -> str:
        # These fields are named one by one, so that a new field cannot rename stored files.
        fields = "kernel", "library", "device", "arch", "cu_count"
        setup = {name: getattr(self.setup, name) for name in fields}
        identity = digest([self.gemm.id if self.gemm else self.shape, setup])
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
        """The notes, and a warning if the stored samples are too few to judge."""
        if any(len(arm.samples) < LEAST_SAMPLES for arm in self.arms):
            return [*self.notes, "it has too few samples for a verdict; compare again"]
        return self.notes

    @property
    def default_us(self) -> float:
        """The time that all the workload's calls of this shape take with the library."""
        default = self.arm("library")
        return default.us * self.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """The time that the winner saves over all calls. A gain within the noise saves nothing."""
        if self.default_us and all(arm.name != "library" for arm in self.leaders):
            return self.default_us - self.leaders[0].us * self.count
        return 0.0
