"""Arguments that several commands take."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.shapes import Shape, parse_shape, read_shapes
from autotune.errors import InputError
from autotune.hipblaslt.commands import parse_command
from autotune.hipblaslt.demand import Demand, ranked
from autotune.hipblaslt.gemm import torch_gemm
from autotune.hipblaslt.shape_lists import typed_demand
from autotune.hipblaslt.sources import read_demands
from autotune.search.descent import Budget
from autotune.space.space import Space

Kernel = Annotated[
    str,
    typer.Argument(
        metavar="KERNEL",
        help="A bundled kernel such as gemm, or FILE.py:FUNCTION, a function that takes a "
        "shape's sizes, makes inputs and calls your kernel.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Argument(metavar="SHAPE...", help="MxNxK, NAME=SIZE,NAME=SIZE, or a CSV file of shapes."),
]
SpaceFile = Annotated[
    Path | None, typer.Option("--space", help="A YAML space to use in place of the kernel's own.")
]
Dtype = Annotated[str | None, typer.Option(help="bf16, fp16 or fp32; passed to the function.")]
Layout = Annotated[str | None, typer.Option(help="NT (x @ w.T), NN, TN or TT; passed likewise.")]
Isolate = Annotated[bool, typer.Option(help="Try each config's first launch in another process.")]
Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The workload.")]
Gemms = Annotated[
    list[str],
    typer.Argument(
        metavar="GEMMS...",
        help="hipBLASLt logs, TunableOp or aiter files, tables of shapes, or torch's MxNxK.",
    ),
]
ListDtype = Annotated[str, typer.Option(help="For shapes that name none.")]
ListLayout = Annotated[str, typer.Option(help="Likewise: NT (x @ w.T), NN, TN or TT.")]
Top = Annotated[int | None, typer.Option(min=1, help="Only this many, the most called.")]
Key = Annotated[str | None, typer.Option("--shape", help="Only this shape: MxNxK or NAME=SIZE.")]
Device = Annotated[int, typer.Option(min=0, help="The GPU's number.")]
Configs = Annotated[int | None, typer.Option(help="Configs to try for each shape.")]
Seconds = Annotated[float | None, typer.Option(help="Seconds to search each shape.")]
Retune = Annotated[bool, typer.Option("--retune", help="Race again, whatever is stored.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def shapes_from(arguments: list[str] | None) -> list[Shape]:
    if not arguments:
        raise InputError("name at least one shape, such as 16x8192x4096, or a CSV file of them")
    shapes = []
    for argument in arguments:
        shapes += read_shapes(Path(argument)) if _is_file(argument) else [parse_shape(argument)]
    return shapes


def demands_from(arguments: list[str], dtype: str = "bf16", layout: str = "NT") -> list[Demand]:
    """The GEMMs of all the files, shapes and bench commands, the most called first."""
    torch_gemm(1, 1, 1, dtype, layout)  # A bad option is no fault of a file's first row.
    demands = []
    for argument in arguments:
        if re.search(r"(^|\s)-[mnk] ", argument):
            demands.append(parse_command(argument))
        elif _is_file(argument):
            demands += read_demands(Path(argument), dtype, layout)
        else:
            sizes = {name: str(size) for name, size in parse_shape(argument).sizes.items()}
            demands.append(typed_demand(sizes | {"dtype": dtype, "layout": layout}))
    return ranked(demands)


def _is_file(argument: str) -> bool:
    return "/" in argument or Path(argument).suffix[1:].isalpha() or os.path.lexists(argument)


def budget_from(configs: int | None, seconds: float | None) -> Budget | None:
    return None if configs is None and seconds is None else Budget(configs, seconds)


def space_from(path: Path | None) -> Space | None:
    return None if path is None else Space.load(path)
