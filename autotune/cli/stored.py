"""From a command's arguments to the stored results that they select."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import InputError, unknown
from autotune.hipblaslt.race import RACES
from autotune.inputs.shape import parse_shape
from autotune.store.records import Record
from autotune.store.store import Item, Store

KernelName = Annotated[
    str | None, typer.Argument(metavar="[KERNEL]", help=f"Only this kernel, or {RACES}.")
]


def select(kind: type[Item], kernel: str | None, shape: str | None) -> dict[Path, Item]:
    found = Store().select(kind, kernel, parse_shape(shape).sizes if shape else None)
    if issubclass(kind, Record) and not found and kernel not in (None, RACES):
        kernels = sorted({record.kernel for record in Store().select(Record).values()})
        if kernels and kernel not in kernels:
            raise InputError(unknown("kernel", kernel, [*kernels, RACES]))
    return found
