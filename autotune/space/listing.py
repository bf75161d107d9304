"""All the allowed configs of a space, for the few uses that cannot search it."""

from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.space.domain import Domain
from autotune.space.values import Point
from autotune.targets import Target

if TYPE_CHECKING:
    import triton

MAX_LISTED = 200_000
"""The most points that are held at once."""

CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
"""The knobs that `triton.Config` takes by keyword. AMD's travel in its positional dict."""


def list_points(domain: Domain) -> list[Point]:
    refuse_beyond(MAX_LISTED, domain.size)
    return list(domain.allowed(domain.points()))


def refuse_beyond(limit: int, size: int) -> None:
    if size > limit:
        raise InputError(
            f"the space has {size:,} points, too many to list (the limit is {limit:,}); "
            "narrow it, or let @autotune(space=...) search it"
        )


def to_config(point: Point, target: Target) -> "triton.Config":
    import triton

    fields = {"num_stages": target.default_stages}
    fields |= {name: point[name] for name in CONFIG_FIELDS if name in point}
    return triton.Config({a: v for a, v in point.items() if a not in CONFIG_FIELDS}, **fields)
