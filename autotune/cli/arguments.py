"""What several commands share: their arguments, output files, and selections from the store."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.amd.race import RACES, Race
from autotune.errors import InputError, unknown_name, warn
from autotune.files import (
    Content,
    IsOurs,
    file_version,
    locked,
    may_replace,
    require_ours,
    require_writable,
    write_atomically,
)
from autotune.inputs.gemm import Demand
from autotune.inputs.profile import Profile
from autotune.inputs.reading import demands_from, shapes_from
from autotune.inputs.rows import Shape, typed_pairs
from autotune.jobs.job import TuneOptions
from autotune.jobs.results import Explanation, Rechecked, ShapeDiff, StoredComparison
from autotune.search.descent import Budget
from autotune.servers.output import FileResult
from autotune.space.space import Space
from autotune.store.records import Record
from autotune.store.store import Item, Store, Stored
from autotune.tables import parse_size
from autotune.targets import target_named
from autotune.terminal import progress

Kernel = Annotated[
    str,
    typer.Argument(
        metavar="KERNEL",
        help="A bundled kernel such as gemm, or FILE.py:FUNCTION, a function that takes a "
        "shape's sizes, makes inputs and calls your kernel.",
    ),
]
SpaceFile = Annotated[
    Path | None, typer.Option("--space", help="A YAML space to use in place of the kernel's own.")
]
Isolate = Annotated[bool, typer.Option(help="Try each config's first launch in another process.")]
Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The workload.")]
Tp = Annotated[int | None, typer.Option(min=1, help="For a model: its tensor-parallel size.")]
Ep = Annotated[bool, typer.Option("--ep", help="For a model: each GPU holds whole experts.")]
Batch = Annotated[
    list[str] | None,
    typer.Option(metavar="N,N...", help="For a model: tokens a step. By default 1,16,256,2048."),
]
Dtype = Annotated[str | None, typer.Option(help="For shapes that name none: bf16, fp16 or fp32.")]
Layout = Annotated[
    str | None, typer.Option(help="For shapes that name none: NT (x @ w.T), NN, TN or TT.")
]
Key = Annotated[str | None, typer.Option("--shape", help="Only this shape: MxNxK or NAME=SIZE.")]
Device = Annotated[int | None, typer.Option(min=0, help="Only this one of the visible GPUs.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster: auto, or HOST:PORT.")
]
Retune = Annotated[bool, typer.Option("--retune", help="Measure again, whatever is stored.")]
BenchPath = Annotated[Path | None, typer.Option("--bench", help="Where hipblaslt-bench is.")]
Workspace = Annotated[
    int | None,
    typer.Option(min=0, help="MiB that the workload lends. By default the log's, or 76."),
]
OneGemm = Annotated[
    str | None, typer.Argument(metavar="[GEMM]", help="A log, a list, or torch's MxNxK in bf16.")
]
BenchCommand = Annotated[str | None, typer.Option(help="The GEMM, as a hipblaslt-bench command.")]
Rank = Annotated[
    int, typer.Option(min=1, help="Which of a file's GEMMs, as `problems` ranks them.")
]
Lean = Annotated[bool, typer.Option("--lean", help="Keep only the epilogue that the GEMM needs.")]
Arch = Annotated[str | None, typer.Option(help="The GPU, such as gfx942 or MI300A.")]
Partition = Annotated[str | None, typer.Option(help="SPX, DPX, TPX, QPX or CPX.")]
CuCount = Annotated[
    int | None, typer.Option(min=1, help="The compute units of the GPU or partition.")
]
Logic = Annotated[Path | None, typer.Option(help="hipBLASLt's logic files, to complete names.")]
TensileTree = Annotated[Path | None, typer.Option(help="Your tensilelite folder.")]
TreePython = Annotated[str, typer.Option(help="The Python that can run that tree.")]
CompileFor = Annotated[
    str | None, typer.Option("--target", help="Only compile, with no GPU: gfx942, gfx950, sm_90...")
]
KernelName = Annotated[
    str | None, typer.Argument(metavar="[KERNEL]", help=f"Only this kernel, or {RACES}.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _parse_config(text: str) -> dict[str, str]:
    """Leave the values as text, since only a call's axes can say what a dtype's name stands for."""
    with suppress(InputError):
        if "=" in text and len(dict(pairs := typed_pairs(text.strip(), ""))) == len(pairs):
            return dict(pairs)
    raise typer.BadParameter(f"it takes NAME=V,NAME=V..., with no name twice, not {text!r}")


Config = Annotated[
    Any,
    typer.Option(
        parser=_parse_config,
        metavar="NAME=V,...",
        help="Only this config, with no search. Other knobs keep their start values.",
    ),
]


@dataclass(frozen=True)
class ShapeFlags:
    """The shapes that a kernel's workload is run for."""

    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE...",
            help="MxNxK, NAME=SIZE,NAME=SIZE, a list of shapes, or a model's config.json.",
        ),
    ] = None
    tp: Tp = None
    batch: Batch = None
    dtype: Dtype = None
    layout: Layout = None

    def read(self) -> list[Shape]:
        return shapes_from(self.shapes, self.tp, self.batch, self.dtype)


@dataclass(frozen=True)
class GemmFlags:
    """A workload's GEMMs."""

    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="GEMMS...",
            help="hipBLASLt logs, TunableOp or aiter files, or shapes as `tune` takes them.",
        ),
    ]
    tp: Tp = None
    batch: Batch = None
    dtype: Dtype = None
    layout: Layout = None
    top: Annotated[
        int | None,
        typer.Option(min=1, help="Only this many: the first by GPU time, or else by calls."),
    ] = None

    def read(self) -> list[Demand]:
        layout = self.layout or "NT"
        return demands_from(self.sources, self.tp, self.batch, self.dtype, layout)[: self.top]

    def read_as_shapes(self) -> list[Shape]:
        return shapes_from(self.sources, self.tp, self.batch, self.dtype)[: self.top]


@dataclass(frozen=True)
class SearchFlags:
    space: SpaceFile = None
    budget: Annotated[int | None, typer.Option(help="Configs to try for each shape.")] = None
    seconds: Annotated[float | None, typer.Option(help="Seconds to search each shape.")] = None
    isolate: Isolate = True

    def read(self, **more: Any) -> TuneOptions:
        is_limited = self.budget is not None or self.seconds is not None
        budget = Budget(self.budget, self.seconds) if is_limited else None
        space = None if self.space is None else Space.load(self.space)
        return TuneOptions(space=space, budget=budget, isolate=self.isolate, **more)

    def read_with(self, shapes: ShapeFlags, target: str | None = None, **more: Any) -> TuneOptions:
        """Also take the dtype and layout of the shapes, and any GPU to compile for."""
        gpu = target_named(target) if target else None
        return self.read(dtype=shapes.dtype, layout=shapes.layout, target=gpu, **more)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options. Typer sees each field as a parameter."""
    groups: dict[str, Any] = {}
    flat: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def run(**given: Any) -> None:
        packed = {
            name: group(*(given.pop(field.name) for field in fields(group)))
            for name, group in groups.items()
        }
        command(**packed, **given)

    by_keyword = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = Signature(by_keyword)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


class Destination:
    """A file that a command will replace whole. It is claimed before the work begins.

    A file that is not ours is refused, unless its name was only a default. In that case, and if
    something else writes the file during the work, the result gets a numbered name.
    """

    def __init__(self, path: Path, is_ours: IsOurs, is_default: bool = False) -> None:
        self._names, self._is_default = _numbered(path), is_default
        self._path = next(
            name for name in self._names if not is_default or may_replace(name, is_ours)
        )
        require_writable(self._path)
        require_ours(self._path, is_ours)
        self._version = file_version(self._path)

    def write(self, content: Content) -> Path:
        """Return the path that was written."""
        with locked(self._path):
            version = file_version(self._path)
            free_names = (name for name in self._names if not os.path.lexists(name))
            path = self._path if version in (None, self._version) else next(free_names)
            write_atomically(path, content)
        if path == self._path and version:
            progress(f"replaced the earlier {path}")
        elif path != self._path and not self._is_default:
            warn(f"something else wrote {self._path} meanwhile, so this result is in {path}")
        return path


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    for number in itertools.count(2):
        yield path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}")


KINDS: dict[str, type[Stored]] = {
    "searches": Record,
    "comparisons": StoredComparison,
    "races": Race,
    "files": FileResult,
    "diffs": ShapeDiff,
    "explanations": Explanation,
    "rechecks": Rechecked,
    "profiles": Profile,
}
"""All that commands store, by the names under which `report` counts it."""


def stored_items(
    kind: type[Item], kernel: str | None, shape: str | None
) -> Iterator[tuple[Path, Item]]:
    """Yield the stored items that match. A large store's records do not all fit in memory."""
    store, is_empty = Store(), True
    for found in store.scan(kind, kernel, _sizes_in(shape) if shape else None):
        is_empty = False
        yield found
    if issubclass(kind, Record) and is_empty and kernel not in (None, RACES):
        kernels = {item.kernel for other in KINDS.values() for _, item in store.scan(other)}
        if kernels and kernel not in kernels:
            raise InputError(unknown_name("kernel", kernel, sorted({*kernels, RACES})))


def _sizes_in(shape: str) -> dict[str, int]:
    """Parse `--shape`. Every name is a size, even `count`, which is not one in a list of shapes."""
    pairs = typed_pairs(shape, "--shape")
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"--shape: {shape!r} gives a size twice")
    return {name: parse_size(text, f"--shape, {name}") for name, text in pairs}
