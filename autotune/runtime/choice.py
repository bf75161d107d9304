"""The config that serves a call, and where it came from."""

from dataclasses import dataclass, field

from autotune.space.values import Point
from autotune.store.records import Problem, Result
from autotune.store.usage import Lookup


@dataclass(frozen=True)
class Choice:
    point: Point
    problem: Problem
    lookup: Lookup
    result: Result | None = None
    """None for a fallback, chosen where tuning is not allowed."""
    flaws: dict[str, str] = field(default_factory=dict)
    """By tensor, what about the data kept its latest check from being conclusive."""
    is_unchecked: bool = False
    """Whether a check is due, and could not be made."""
