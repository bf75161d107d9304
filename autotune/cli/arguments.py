"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.campaign.shapes import Shape, parse_shape, read_shapes
from autotune.errors import InputError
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
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def shapes_from(arguments: list[str] | None) -> list[Shape]:
    if not arguments:
        raise InputError("name at least one shape, such as 16x8192x4096, or a CSV file of them")
    shapes = []
    for argument in arguments:
        path = Path(argument)
        is_file = path.exists() or path.suffix[1:].isalpha()
        shapes += read_shapes(path) if is_file else [parse_shape(argument)]
    return shapes


def space_from(path: Path | None) -> Space | None:
    return None if path is None else Space.load(path)
