"""Keys: the values of a call that decide which config it gets.

A bucket is a range of a key's values that share one winner, which bounds retuning. The distance
between two keys picks the stored winners that a new search starts from.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard

from autotune.errors import InputError

Bucket = str | Iterable[int] | Callable[[Any], Any]

WARM_STARTS = 4
"""How many of the nearest shapes' winners a search begins with."""


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_pow2(value: int) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def bucket_function(name: str, bucket: Bucket) -> Callable[[Any], Any]:
    """Return the function that maps a value of argument `name` to its bucket."""
    if callable(bucket):
        return bucket
    if isinstance(bucket, str) and bucket == "pow2":
        return next_pow2
    bounds: list[Any] = list(bucket) if isinstance(bucket, Iterable) else []
    if not bounds or not all(is_number(bound) for bound in bounds):
        raise InputError(
            f"the bucket of {name} must be 'pow2', a list of upper bounds or a function, "
            f"not {bucket!r}"
        )
    bounds.sort()
    # Values past the last bound share one bucket, so that retuning stays bounded.
    labels = [*bounds, bounds[-1] + 1]
    return lambda value: labels[bisect.bisect_left(bounds, value)]


def sizes_across(bucket: Callable[[Any], Any], size: int, count: int = 8) -> list[int]:
    """Pick other sizes from all over a size's bucket, largest first, within a factor of two."""
    own = bucket(size)
    below, above = range(-(-size // 2), size + 1), range(size, 2 * size + 1)
    low = below[bisect.bisect_left(below, True, key=lambda other: bucket(other) == own)]
    high = above[bisect.bisect_left(above, True, key=lambda other: bucket(other) != own) - 1]
    spread = (high - (high - low + 1) * step // count for step in range(count))
    return [other for other in dict.fromkeys(spread) if other != size]


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Count the doublings between two keys. Any other difference counts as one doubling."""
    total = 0.0
    for name in one.keys() | other.keys():
        ours, theirs = one.get(name), other.get(name)
        if is_number(ours) and is_number(theirs) and ours > 0 and theirs > 0:
            total += abs(math.log2(ours / theirs))
        else:
            total += ours != theirs
    return total


def holds_sizes(key: Mapping[str, Any], sizes: Mapping[str, int]) -> bool:
    """Whether a key has these sizes. Letter case is ignored, unless the key has the exact name."""
    by_lowercase = {name.lower(): value for name, value in key.items()}
    return all(key.get(n, by_lowercase.get(n.lower())) == size for n, size in sizes.items())
