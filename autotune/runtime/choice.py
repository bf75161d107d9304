"""The config that serves a call, and where it came from."""

from dataclasses import dataclass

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

    @property
    def flaws(self) -> dict[str, str]:
        return (self.result and self.result.flaws) or {}
