"""The stored outcome of racing one GEMM's solutions, on one build and GPU."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct

from autotune.hipblaslt.library import Library
from autotune.inputs.datatypes import DATATYPES
from autotune.inputs.gemm import OPERAND_TYPES, Gemm
from autotune.search.verdict import Gain
from autotune.space.keys import holds_sizes
from autotune.store.figures import require_not_negative, require_positive, require_possible
from autotune.store.records import file_name

RACES = "hipblaslt"
"""Their folder, and the name that `cache` knows them by."""

Decision = Literal[
    "adopt", "keep the default", "no correct solution", "nothing to deploy", "failed"
]


class Solution(Struct, frozen=True):
    index: int
    name: str = ""
    raced_us: float | None = None
    """From the race, where the best of many short timings is too low. It decides nothing."""
    us: float | None = None
    """The median of its replays."""
    spread: float | None = None
    fault: str | None = None
    kernel: str = ""
    """The name of its code, which several solutions can share."""


class Race(Struct, frozen=True):
    PATTERN: ClassVar = f"{RACES}/*/*.json"
    kernel: ClassVar = RACES

    gemm: Gemm
    library: Library
    workspace: int
    date: str
    decision: Decision
    timed: int = 0
    """How many solutions the race timed."""
    default: Solution | None = None
    challenger: Solution | None = None
    """The fastest correct solution other than the default."""
    gain: Gain | None = None
    """The challenger against the default, from replays that did not choose it."""
    others: list[Solution] = []
    """The other finalists, and the fast solutions that failed their check."""
    notes: list[str] = []

    def validate(self) -> None:
        gemm = self.gemm
        require_positive("a size", gemm.m, gemm.n, gemm.batch_count)
        require_not_negative("a size", gemm.k, self.workspace)
        types = {getattr(gemm, name) for name in OPERAND_TYPES}
        if strange := types.union(filter(None, [gemm.bias_type])) - DATATYPES.keys():
            raise ValueError(f"{min(strange)!r} is no datatype")
        for solution in filter(None, [self.default, self.challenger, *self.others]):
            require_positive("a time", solution.us, solution.raced_us)
        require_possible(self.gain)
        if self.decision == "adopt" and self.challenger is None:
            raise ValueError("it adopts no solution")

    @property
    def stem(self) -> str:
        return race_stem(self.gemm, self.library)

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.gemm.torch_sizes, sizes)

    @property
    def winner(self) -> Solution | None:
        """What should run."""
        return {"adopt": self.challenger, "keep the default": self.default}.get(self.decision)

    @property
    def replayed(self) -> list[Solution]:
        """The correct solutions that have a time to trust, the fastest first."""
        solutions = filter(None, [self.challenger, self.default, *self.others])
        return sorted((s for s in solutions if s.us and not s.fault), key=lambda s: s.us or 0)

    @property
    def adopted(self) -> Solution | None:
        return self.challenger if self.decision == "adopt" else None


def race_stem(gemm: Gemm, library: Library) -> str:
    build = file_name(f"{library.gfx}-{library.git}-{library.id}")
    return f"{RACES}/{build}/{gemm.m}x{gemm.n}x{gemm.k}-{gemm.id}"
