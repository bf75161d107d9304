"""What the descent asks of anything that can time points."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from autotune.search.experience import NO_FIGURES, Figures
from autotune.space.values import Point

ROUND_SIZE = 8
"""Few candidates a round let each round learn from the last."""
SWEEP_SAMPLES, CONFIRM_SAMPLES = 5, 61
"""What a GPU gives a config that may win, and so what a replay does."""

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
    same_as: Point | None = None
    """The point that a duplicate repeats."""
    figures: Figures = NO_FIGURES

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def time(self) -> float:
        return statistics.median(self.samples)


class Bench(Protocol):
    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """A round's batch, from candidates that come best first.

        The bench knows what a batch costs it, and which points are cheap to time just now.
        """

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        """Time points well enough to rank them.

        Points that are not ready by the `time.monotonic` deadline may be left out, except the
        first, which is the incumbent. A bench that settles what a point leaves open may answer
        with the settled points instead.
        """

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        """Time points afresh and in turns, equally often, well enough for a verdict."""
