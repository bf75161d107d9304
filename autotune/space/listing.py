"""All the allowed configs of a space, for the few uses that cannot search it."""

import itertools
import math
from contextlib import suppress
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.space.domain import Domain
from autotune.space.product_domain import ProductDomain
from autotune.space.solving import GaveUp
from autotune.space.values import Point, text_of
from autotune.targets import Target

if TYPE_CHECKING:
    import triton

MAX_LISTED = 200_000
"""The most points that are held at once."""

CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
"""The knobs that `triton.Config` takes by keyword. AMD's travel in its positional dict."""


def list_points(domain: Domain) -> list[Point]:
    """In the order of the axes' product, which may be of any size if few points are allowed."""
    if domain.size <= MAX_LISTED:
        return list(domain.allowed(domain.points()))
    if isinstance(domain, ProductDomain):
        with suppress(GaveUp):
            if (points := _few_points(domain)) is not None:
                return points
    raise InputError(
        f"the space has {domain.size:,} points, too many to list unless its constraints are found "
        f"to leave at most {MAX_LISTED:,}; narrow it, or let @autotune(space=...) search it"
    )


def _few_points(domain: ProductDomain) -> list[Point] | None:
    choices, count = [], 0
    for solution in domain.solutions():
        choices.append([[solution[a]] if a in solution else v for a, v in domain.axes.items()])
        if (count := count + math.prod(map(len, choices[-1]))) > MAX_LISTED:
            return None
    rows = (row for each in choices for row in itertools.product(*each))
    points = domain.allowed(Point(dict(zip(domain.axes, row, strict=True))) for row in rows)
    return sorted(points, key=lambda p: [at[text_of(p[a])] for a, at in domain.positions.items()])


def to_config(point: Point, target: Target) -> "triton.Config":
    import triton

    fields = {"num_stages": target.default_stages}
    fields |= {name: point[name] for name in CONFIG_FIELDS if name in point}
    return triton.Config({a: v for a, v in point.items() if a not in CONFIG_FIELDS}, **fields)
