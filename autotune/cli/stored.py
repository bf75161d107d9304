"""From a command's arguments to the stored results that they select."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.standing import Standing, stored_standings
from autotune.errors import InputError, unknown
from autotune.hipblaslt.race import RACES, Race, stored_races
from autotune.inputs.shape import parse_shape
from autotune.store.records import Record
from autotune.store.store import Store

KernelName = Annotated[
    str | None, typer.Argument(metavar="[KERNEL]", help=f"Only this kernel, or {RACES}.")
]


def select_records(kernel: str | None, shape: str | None) -> dict[Path, Record]:
    store = Store()
    records = store.records(kernel, _sizes(shape))
    if not records and kernel is not None:
        kernels = sorted({record.problem.kernel for record in store.records().values()})
        if kernels and kernel not in (*kernels, RACES):
            raise InputError(unknown("kernel", kernel, [*kernels, RACES]))
    return records


def select_races(kernel: str | None, shape: str | None) -> dict[Path, Race]:
    sizes = _sizes(shape)
    races = stored_races() if kernel in (None, RACES) else {}
    return {path: r for path, r in races.items() if sizes.items() <= r.gemm.torch_sizes.items()}


def select_standings(kernel: str | None, shape: str | None) -> dict[Path, Standing]:
    sizes = _sizes(shape)
    return {
        path: each
        for path, each in stored_standings().items()
        if kernel in (None, each.venue.kernel) and sizes.items() <= each.gemm.torch_sizes.items()
    }


def _sizes(shape: str | None) -> dict[str, int]:
    return {} if shape is None else parse_shape(shape).sizes
