"""From a command's arguments to the stored results that they select."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from autotune.authoring.results import Explanation, Rechecked, ShapeDiff
from autotune.errors import InputError, unknown
from autotune.files.delimited import parse_size
from autotune.hipblaslt.race import RACES
from autotune.inputs.entry import typed_pairs
from autotune.ops.comparison import StoredComparison
from autotune.servers.results import FileResult
from autotune.store.records import Record
from autotune.store.store import Item, Store, Stored

OTHER_RESULTS: list[type[Stored]] = [
    StoredComparison,
    FileResult,
    ShapeDiff,
    Explanation,
    Rechecked,
]
"""What commands store about a kernel, other than its searches."""

KernelName = Annotated[
    str | None, typer.Argument(metavar="[KERNEL]", help=f"Only this kernel, or {RACES}.")
]


def select(kind: type[Item], kernel: str | None, shape: str | None) -> dict[Path, Item]:
    return dict(each(kind, kernel, shape))


def each(kind: type[Item], kernel: str | None, shape: str | None) -> Iterator[tuple[Path, Item]]:
    """One at a time, as a large store's records do not all fit in memory."""
    store, is_empty = Store(), True
    for found in store.each(kind, kernel, _sizes_in(shape) if shape else None):
        is_empty = False
        yield found
    if issubclass(kind, Record) and is_empty and kernel not in (None, RACES):
        kernels = {record.kernel for _, record in store.each(Record)}
        kernels |= {item.kernel for other in OTHER_RESULTS for _, item in store.each(other)}
        if kernels and kernel not in kernels:
            raise InputError(unknown("kernel", kernel, [*sorted(kernels), RACES]))


def _sizes_in(shape: str) -> dict[str, int]:
    """Every name is a key's, even one such as `count` that means something else in a list."""
    pairs = typed_pairs(shape, "--shape")
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"--shape: {shape!r} gives a size twice")
    return {name: parse_size(text, f"--shape, {name}") for name, text in pairs}
