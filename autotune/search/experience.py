"""What the model learns from: the configs that were timed for each of a kernel's problems."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
