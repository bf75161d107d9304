"""Finished races on disk: `hipblaslt/<arch>-<build>/<sizes>-<id>.json` in the store's folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from autotune import settings
from autotune.fingerprint import digest
from autotune.hipblaslt.library import Library
from autotune.inputs.gemm import Gemm
from autotune.store.documents import file_name, locate, own_files, read_document, write_document
from autotune.store.records import Comparison

RACES = "hipblaslt"
"""Their folder, and the name that `cache` knows them by."""

Decision = Literal[
    "adopt", "keep the default", "no correct solution", "nothing to deploy", "failed"
]


@dataclass(frozen=True)
class Solution:
    index: int
    name: str = ""
    raced_us: float | None = None
    """From the race, which runs hot and picks the luckiest of many. It decides nothing."""
    us: float | None = None
    """The median of its replays."""
    spread: float | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Race:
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
    gain: Comparison | None = None
    """The challenger against the default, from replays that did not choose it."""
    others: list[Solution] = field(default_factory=list)
    """The other finalists, and the fast solutions that failed their check."""
    notes: list[str] = field(default_factory=list)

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


def folder() -> Path:
    return settings.cache_dir() / RACES


def load_race(gemm: Gemm, library: Library) -> Race | None:
    return _locate(gemm, library)[1]


def save_race(race: Race) -> None:
    write_document(_locate(race.gemm, race.library)[0], race)


def race_paths() -> list[Path]:
    return own_files(folder(), "*/*.json")


def stored_races() -> dict[Path, Race]:
    return {path: race for path in race_paths() if (race := read_document(path, Race))}


def _locate(gemm: Gemm, library: Library) -> tuple[Path, Race | None]:
    build = file_name(f"{library.gfx}-{library.git}-{digest(asdict(library))[:8]}")
    stem = folder() / build / f"{gemm.m}x{gemm.n}x{gemm.k}-{gemm.id}"
    return locate(stem, Race, lambda race: (race.gemm.id, race.library) == (gemm.id, library))
