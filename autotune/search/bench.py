"""A `Bench` is anything that can time configs, and an `Outcome` is what it says of one."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from autotune.space.values import Data, Point

ROUND_SIZE = 8
"""Candidates in one round. Small rounds let each round learn from the last."""
SWEEP_SAMPLES, CONFIRM_SAMPLES = 5, 61
"""The samples that a promising config gets in a sweep, and in a confirmation."""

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


class Figures(NamedTuple):
    """What the launch grid and the compiler say of a config, as far as that is known."""

    programs: int | None = None
    lds_bytes: int | None = None
    registers: int | None = None


NO_FIGURES = Figures()


@dataclass(frozen=True)
class Outcome:
    """A point's timings in microseconds, or the reason why it has none."""

    status: Status = "ok"
    reason: str = ""
    samples: tuple[float, ...] = ()
    same_as: Point | None = None
    """For a duplicate, the point that compiled to the same code."""
    figures: Figures = NO_FIGURES

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def time(self) -> float:
        return statistics.median(self.samples)


class Bench(Protocol):
    """Anything that can time points. A point is a config in hashable form."""

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """Choose a round's batch from candidates that come best first.

        The bench chooses, because it knows what a batch costs and which points are already
        compiled.
        """

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        """Time points quickly, well enough to rank them.

        Points that are not ready by the `time.monotonic` deadline may be left out, except the
        first, which is the incumbent. A bench that fills in values which a point leaves open, as
        TensileLite does, may answer with the completed points.
        """

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        """Time points afresh and in turns, equally often, well enough for a verdict."""


class Example(NamedTuple):
    """A config and its time, for the ranking to learn from."""

    config: Data
    us: float
    """The time is infinite if the config failed."""
    figures: Figures = NO_FIGURES


@dataclass(frozen=True)
class Experience:
    """One problem (a kernel at one size on one device), and the configs timed for it."""

    sizes: Mapping[str, float] = field(default_factory=dict)
    """The numbers in the problem's key, before bucketing."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """All else that sets the problem apart, such as its device and its dtypes."""
    cus: int | None = None
    examples: Sequence[Example] = ()
    """The fastest comes first."""
