"""Arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.errors import InputError
from autotune.inputs.baselines import read_baseline
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.targets import MIB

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
    typer.Argument(
        metavar="SHAPE...",
        help="MxNxK, NAME=SIZE,NAME=SIZE, a list of shapes, or a model's config.json.",
    ),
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
        help="hipBLASLt logs, TunableOp or aiter files, or shapes as `tune` takes them.",
    ),
]
ListDtype = Annotated[
    str | None, typer.Option(help="For shapes that name none. By default a model's own, or bf16.")
]
Tp = Annotated[int | None, typer.Option(min=1, help="For a model: its tensor-parallel size.")]
Ep = Annotated[bool, typer.Option("--ep", help="For a model: each GPU holds whole experts.")]
Batch = Annotated[
    list[str] | None,
    typer.Option(metavar="N,N...", help="For a model: tokens a step. By default 1,16,256,2048."),
]
ListLayout = Annotated[str, typer.Option(help="Likewise: NT (x @ w.T), NN, TN or TT.")]
Top = Annotated[int | None, typer.Option(min=1, help="Only this many, the most called.")]
Key = Annotated[str | None, typer.Option("--shape", help="Only this shape: MxNxK or NAME=SIZE.")]
Device = Annotated[int | None, typer.Option(min=0, help="Only this one of the visible GPUs.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster: auto, or HOST:PORT.")
]
Configs = Annotated[int | None, typer.Option(help="Configs to try for each shape.")]
Seconds = Annotated[float | None, typer.Option(help="Seconds to search each shape.")]
Retune = Annotated[bool, typer.Option("--retune", help="Measure again, whatever is stored.")]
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
CompileFor = Annotated[
    str | None, typer.Option("--target", help="Only compile, with no GPU: gfx942, gfx950, sm_90...")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def budget_from(configs: int | None, seconds: float | None) -> Budget | None:
    return None if configs is None and seconds is None else Budget(configs, seconds)


def workspace_from(mebibytes: int | None) -> int | None:
    return None if mebibytes is None else mebibytes * MIB


def device_from(device: int | None, ray: str | None) -> int | None:
    if device is not None and ray is not None:
        raise InputError("--device names a GPU of this machine, and --ray lets the cluster choose")
    return device


def baseline_from(name: str | None) -> dict[Any, Any] | str | None:
    """A function is left for each worker to import."""
    if name is None:
        return None
    return (
        str(Path(name).absolute())
        if re.search(r"\.py(:\w+)?$", name)
        else read_baseline(Path(name))
    )


def space_from(path: Path | None) -> Space | None:
    return None if path is None else Space.load(path)
