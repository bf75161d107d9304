"""What the descent asks of anything that can time points.

What the model learns from: the configs that were timed for each of a kernel's problems.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from autotune.space.values import Data, Point

CountPrograms = Callable[[Sequence[Point]], Sequence[int | None]]
"""Gives the size of each point's grid, where that can be found."""


class Figures(NamedTuple):
    """What the launch grid and the compiler say of a config, as far as that is known."""

    programs: int | None = None
    lds_bytes: int | None = None
    registers: int | None = None


NO_FIGURES = Figures()


class Example(NamedTuple):
    config: Data
    us: float
    """Infinite if it failed."""
    figures: Figures = NO_FIGURES


@dataclass(frozen=True)
class Experience:
    """One problem, and its examples if it has any yet."""

    sizes: Mapping[str, float] = field(default_factory=dict)
    """The numbers in its key, before bucketing."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """All else that sets it apart, such as its device and its dtypes."""
    cus: int | None = None
    examples: Sequence[Example] = ()
    """Fastest first."""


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
