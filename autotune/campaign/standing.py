"""Who wins one GEMM of a comparison, and what that is worth to the workload."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from autotune import settings
from autotune.fingerprint import digest
from autotune.hipblaslt.race import Solution
from autotune.inputs.gemm import Gemm
from autotune.search.verdict import judge
from autotune.store.documents import locate, own_files, read_document, write_document
from autotune.store.records import Comparison, Data, comparison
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


@dataclass(frozen=True)
class Standing:
    gemm: Gemm
    name: str
    count: int
    venue: Venue
    status: Literal["compared", "inexpressible", "failed"]
    arms: list[Arm] = field(default_factory=list)
    configs: list[Data] = field(default_factory=list)
    """Triton's winners, one for each tuned call."""
    problems: list[str] = field(default_factory=list)
    """The ids of their searches."""
    solution: Solution | None = None
    """What the raced arm ran."""
    notes: list[str] = field(default_factory=list)

    @property
    def identity(self) -> list[object]:
        return [self.gemm.id, asdict(self.venue)]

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
        return default.us * self.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """Over all calls. A gain within the noise saves nothing."""
        if all(arm.name != "library" for arm in self.leaders) and self.leaders:
            return self.default_us - self.leaders[0].us * self.count
        return 0.0


def save_standing(standing: Standing) -> None:
    """Keep the latest standing of a GEMM and kernel on a model of GPU, for the report."""
    sizes = "{M}x{N}x{K}".format(**standing.gemm.torch_sizes)
    stem = _folder() / f"{sizes}.{digest(standing.identity)}"
    path, _ = locate(stem, Standing, lambda other: other.identity == standing.identity)
    write_document(path, standing)


def stored_standings() -> dict[Path, Standing]:
    paths = own_files(_folder(), "*.json")
    return {path: standing for path in paths if (standing := read_document(path, Standing))}


def _folder() -> Path:
    return settings.cache_dir() / ".comparisons"
