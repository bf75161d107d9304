"""From a command's arguments to the stored results that they select."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import InputError, unknown
from autotune.hipblaslt.race import RACES
from autotune.inputs.shape import parse_shape
from autotune.ops.comparison import StoredComparison
from autotune.store.records import Record
from autotune.store.store import Item, Store, Stored

KernelName = Annotated[
    str | None, typer.Argument(metavar="[KERNEL]", help=f"Only this kernel, or {RACES}.")
]


def select(kind: type[Item], kernel: str | None, shape: str | None) -> dict[Path, Item]:
    found = Store().select(kind, kernel, parse_shape(shape).sizes if shape else None)
    if issubclass(kind, Record) and not found and kernel not in (None, RACES):
        stored: list[Stored] = [
            *Store().select(Record).values(),
            *Store().select(StoredComparison).values(),
        ]
        if stored and kernel not in (kernels := sorted({each.kernel for each in stored})):
            raise InputError(unknown("kernel", kernel, [*kernels, RACES]))
    return found
