"""What `autotune model` found for one tuned file."""

import statistics
from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct

from autotune.fingerprint import digest
from autotune.search.verdict import Gain, Verdict
from autotune.servers.tables import Entry, Reach
from autotune.space.keys import holds_sizes
from autotune.space.values import Data

Cache = Literal["cold", "warm"]


class Trial(Struct, frozen=True):
    """An entry against what the server runs today, at one of the batch sizes that it serves."""

    M: int
    cache: Cache
    us: float
    gain: Gain | None
    """None if what the server runs today fails."""


class EntryResult(Struct, frozen=True):
    M: int
    entry: Entry
    is_new: bool
    """Whether it replaced the entry that was there."""
    trials: list[Trial]
    problem: str
    """The id of its search."""
    reach: Reach | None = None
    """The batch sizes that it was written for, if it was."""

    def at(self, cache: Cache) -> Trial | None:
        return next((each for each in self.trials if (each.M, each.cache) == (self.M, cache)), None)

    @property
    def worst(self) -> Trial | None:
        gains = [(each.gain.speedup, place) for place, each in enumerate(self.trials) if each.gain]
        return self.trials[min(gains)[1]] if gains else None

    @property
    def verdict(self) -> Verdict:
        """A loss in any trial counts before a win."""
        verdicts = {each.gain.verdict if each.gain else "faster" for each in self.trials}
        return "slower" if "slower" in verdicts else "faster" if "faster" in verdicts else "tie"


class FileResult(Struct, frozen=True):
    PATTERN: ClassVar = ".servers/*.json"

    path: str
    folder: str
    """The output folder that `path` is in."""
    kernel: str
    sizes: Data
    software: str
    """The server and its version."""
    triton: str
    device: str
    against: Literal["file", "default"]
    """What the server ran when this was tuned."""
    install: str
    """What to type so that the server finds the file."""
    entries: list[EntryResult] = []
    is_written: bool = False

    @property
    def stem(self) -> str:
        return f".servers/{self.kernel}.{digest(self.path)}"

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return any(holds_sizes(self.sizes | {"M": e.M}, sizes) for e in self.entries)

    def geomean(self, cache: Cache) -> float | None:
        trials = filter(None, (each.at(cache) for each in self.entries))
        speedups = [each.gain.speedup for each in trials if each.gain]
        return statistics.geometric_mean(speedups) if speedups else None
