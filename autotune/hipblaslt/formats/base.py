"""What the formats share: lines that are kept as they are, and a key that hides part of a GEMM."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from autotune.files import write_atomically
from autotune.hipblaslt.demand import Demand
from autotune.hipblaslt.gemm import Gemm
from autotune.hipblaslt.library import Library
from autotune.hipblaslt.results import Race, Solution


class Unfit(Exception):
    """The format has no way to name this GEMM."""


@dataclass(frozen=True)
class Entry:
    """A row, or any other text of the file."""

    text: str
    key: Hashable = None
    gemm: Gemm | None = None
    index: int | None = None
    """None unless it names a hipBLASLt solution."""


class DeploymentFile(ABC):
    path: Path
    entries: list[Entry]

    @abstractmethod
    def key(self, gemm: Gemm) -> Hashable:
        """What the file's reader looks a GEMM up by. Raises `Unfit` if it never would."""

    @abstractmethod
    def row(self, race: Race, winner: Solution) -> str: ...

    @abstractmethod
    def misfit(self, library: Library) -> str | None:
        """Why indices from this library do not belong in this file, if they do not."""

    def add(self, race: Race, winner: Solution) -> Entry:
        """Add a row, in place of any with its key."""
        entry = Entry(self.row(race, winner), self.key(race.gemm), race.gemm, winner.index)
        self.entries = [*(each for each in self.entries if each.key != entry.key), entry]
        return entry

    def demands(self) -> list[Demand]:
        return [Demand.once(entry.gemm, entry.index) for entry in self.entries if entry.gemm]

    def save(self) -> None:
        write_atomically(self.path, "".join(entry.text.rstrip() + "\n" for entry in self.entries))
