"""What the descent asks of anything that can time points."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from autotune.space.values import Point

Status = Literal[
    "ok",
    "pruned",
    "duplicate",
    "too_large",
    "compile_error",
    "aborted",
    "timeout",
    "launch_error",
    "wrong",
]


@dataclass(frozen=True)
class Outcome:
    """A point's timings in microseconds, or the reason why it has none."""

    status: Status = "ok"
    reason: str = ""
    samples: tuple[float, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def time(self) -> float:
        return statistics.median(self.samples)


class Bench(Protocol):
    @property
    def batch_size(self) -> int:
        """How many candidates a round should bring, given what a batch costs this bench."""

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        """Time points well enough to rank them.

        Points that are not ready by the `time.monotonic` deadline may be left out, except the
        first, which is the incumbent. A bench that settles what a point leaves open may answer
        with the settled points instead.
        """

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        """Time points afresh and in turns, equally often, well enough for a verdict."""
