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
BenchPath = Annotated[Path | None, typer.Option("--bench", help="Where hipblaslt-bench is.")]
Workspace = Annotated[
    int | None,
    typer.Option(min=0, help="MiB that the workload lends. By default the log's, or 76."),
]
OneGemm = Annotated[
    str | None, typer.Argument(metavar="[GEMM]", help="A log, a list, or torch's MxNxK in bf16.")
]
BenchCommand = Annotated[str | None, typer.Option(help="Or the GEMM as a hipblaslt-bench command.")]
Rank = Annotated[
    int, typer.Option(min=1, help="Which of a file's GEMMs, as `problems` ranks them.")
]
Lean = Annotated[bool, typer.Option("--lean", help="Keep only the epilogue that the GEMM needs.")]
Arch = Annotated[str | None, typer.Option(help="The GPU, such as gfx942 or MI300A.")]
Partition = Annotated[str | None, typer.Option(help="SPX, DPX, TPX, QPX or CPX.")]
CuCount = Annotated[int | None, typer.Option(min=1, help="The GPU's or partition's CUs.")]
Logic = Annotated[Path | None, typer.Option(help="hipBLASLt's logic files, to complete names.")]
TensileTree = Annotated[Path | None, typer.Option(help="Your tensilelite folder.")]
TreePython = Annotated[str, typer.Option(help="The Python that can run that tree.")]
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


def one_demand(source: str | None, command: str | None, rank: int) -> Demand:
    if (source is None) == (command is None):
        raise InputError("give one GEMM: a log, a list or MxNxK, or else --bench-command")
    demands = [parse_command(command or "")] if source is None else demands_from([source])
    if rank > len(demands):
        raise InputError(f"there is no problem {rank}: there are {len(demands)}")
    return demands[rank - 1]


def _is_file(argument: str) -> bool:
    return "/" in argument or Path(argument).suffix[1:].isalpha() or os.path.lexists(argument)


def budget_from(configs: int | None, seconds: float | None) -> Budget | None:
    return None if configs is None and seconds is None else Budget(configs, seconds)


def space_from(path: Path | None) -> Space | None:
    return None if path is None else Space.load(path)
