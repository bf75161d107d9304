"""From a command's arguments to the shapes or GEMMs that they name.

An argument is a typed shape, a bench command or a file. A file has the first format whose structure
it shows, whatever its name. That format's reader gives rows, which `shapes_from` converts to shapes
and `demands_from` to GEMMs.
"""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from autotune.errors import InputError, errors_at, warn
from autotune.files import read_text
from autotune.inputs import bench_text, lists, logs, misses, profiler
from autotune.inputs.gemm import Demand, ranked, torch_gemm
from autotune.inputs.lists import InputFile
from autotune.inputs.rows import (
    ReadOptions,
    Shape,
    ShapeRow,
    demands_of,
    parse_demand,
    parse_shape,
    shapes_of,
)
from autotune.space.values import decode
from autotune.tables import parse_size
from autotune.yaml_files import compose, construct, errors_located

MAX_SHAPES = 50_000
MAX_BASELINE_BYTES = 2**20


class NoGemms(InputError):
    """A file is neither a log nor a list with the sizes M, N and K."""


def shapes_from(
    arguments: list[str] | None, tp: int | None, batch: list[str] | None, dtype: str | None
) -> list[Shape]:
    """Return the shapes of all the files and typed shapes, in their order."""
    if not arguments:
        raise InputError("name at least one shape, such as 16x8192x4096, or a file of them")
    shapes = []
    with _read_options(tp, batch, dtype) as options:
        for argument in arguments:
            if path := _path_named(argument):
                with _opened(path, options) as file:
                    shapes += shapes_of(_read_rows(file, any_sizes=True), path)
            else:
                shapes.append(parse_shape(argument))
    return shapes


def demands_from(
    arguments: list[str],
    tp: int | None,
    batch: list[str] | None,
    dtype: str | None = None,
    layout: str = "NT",
) -> list[Demand]:
    """Return the GEMMs of all the files, typed shapes and bench commands, ranked."""
    torch_gemm(1, 1, 1, dtype or "bf16", layout)  # So a bad option is not blamed on a file's row.
    demands = []
    with _read_options(tp, batch, dtype, layout) as options:
        for argument in arguments:
            if re.search(r"(^|\s)-[mnk] ", argument):
                demands.append(bench_text.parse_command(argument))
            elif path := _path_named(argument):
                demands += read_demands(path, options)
            else:
                demands.append(parse_demand(argument, options))
    return ranked(demands)


def read_demands(path: Path, options: ReadOptions | None = None) -> list[Demand]:
    """Return one file's GEMMs, ranked."""
    with _opened(path, options or ReadOptions()) as file:
        rows = _read_rows(file, any_sizes=False)
        if not any(row.is_gemm for row in rows):  # A log's first entry may come after its head.
            rows = _read_log(file)
    if not rows:
        raise NoGemms(
            f"{path} holds no GEMMs: it should be a profiler's trace, a log of hipBLASLt "
            "(`autotune capture` makes one) or rocBLAS, a TunableOp file, a model's config.json, "
            "or a list with the sizes M, N and K"
        )
    return ranked(demands_of(rows, path, file.options))


def batches_from(batch: list[str] | None) -> tuple[int, ...]:
    """Parse the values of `--batch`, each of which may list several sizes."""
    texts = re.findall(r"[^,;\s]+", ",".join(batch or []))
    if padded := [text for text in texts if re.fullmatch(r"0\d+", text)]:
        raise InputError(f"--batch: a comma cuts off {padded[0]}; write plain digits")
    return tuple(dict.fromkeys(parse_size(text, "--batch") for text in texts))


def read_baseline(path: Path) -> dict[Any, Any]:
    """Read a config, or a table of configs by size, from JSON or YAML."""

    def decoded(value: Any) -> Any:
        # A mapping with one of these keys is one encoded value, and not a config.
        if isinstance(value, dict) and not value.keys() & {"layout", "dtype", "torch_dtype"}:
            return {name: decoded(inner) for name, inner in value.items()}
        return decode(value)

    text = read_text(path, MAX_BASELINE_BYTES)
    with errors_located(path):
        content = construct(compose(text))
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no config, and no table of configs")
    with errors_at(path):
        return {name: decoded(value) for name, value in content.items()}


@contextmanager
def _read_options(
    tp: int | None, batch: list[str] | None, dtype: str | None, layout: str = "NT"
) -> Iterator[ReadOptions]:
    options = ReadOptions(dtype, layout, tp or 1, batches_from(batch))
    yield options
    if (tp or batch) and not options.has_read_a_model:
        raise InputError("--tp and --batch are for a model's config.json, and none is named")


def _path_named(argument: str) -> Path | None:
    """Return None for a typed shape. A model's folder stands for its config."""
    path = Path(argument)
    if os.path.isfile(path / "config.json"):  # noqa: PTH113 (Path's fails on a very long shape.)
        return path / "config.json"
    return path if "/" in argument or path.suffix[1:].isalpha() or os.path.lexists(path) else None


@contextmanager
def _opened(path: Path, options: ReadOptions) -> Iterator[InputFile]:
    """Telling the format takes several reads, so a pipe is first copied to a file."""
    if not path.is_fifo():
        yield InputFile(path, options)
        return
    with TemporaryDirectory() as folder, path.open("rb") as pipe:
        with (copy := Path(folder, path.name)).open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield InputFile(copy, options)


# What the beginning of a file shows in each format
_TRACE = r'\A\s*(\{(?s:.*)"(traceEvents|deviceProperties)"\s*:\s*\[|\[\s*\{(?s:.{0,2000})"ph"\s*:)'
_ROCBLAS_OUTPUT = r"^ *(\w+,)*transA,transB,.*rocblas-Gflops"
_HIPBLASLT_OUTPUT = (
    r"^ *(\[\d+\]:? *)?transA,transB,.*(Gflops|,us\b)"
    r"|^ *(hipBLASLt version:|Git Version:|Query device success)"
)
_KERNEL_CONFIGS = r'\A\s*\{(?s:.*)"BLOCK_\w+"\s*:'
_JSON = r"""\A\s*(\{|\[\s*($|[\[\]{"']|\d+ *[,xX]))"""
_TUNABLEOP = r'^[^:\n]*TunableOp_\w+\W+[nt]{2}_\d|^"?Validator\W'

_LISTED_GEMM = re.compile(
    r"(?i)\b[mnk][\s,;|\"]+[mnk][\s,;|\"]+[mnk]\b"  # A header.
    r"|\bk\W?: *\d+ *([,}]|$)"  # A field of YAML or JSON.
    r"|^[- ]*(\w+:? +)?(\d+x\d+x\d+|m=\d+\W+n=\d|\[\d+, *\d+, *\d+\]$)"  # A typed shape.
)


def _read_rows(file: InputFile, any_sizes: bool) -> list[ShapeRow]:
    """With `any_sizes`, a file of no other format is a table of any kernel's sizes."""
    if file.shows(_TRACE):
        return _recorded(file, profiler.read_trace(file.path))
    if file.shows(_ROCBLAS_OUTPUT):
        return _recorded(file, bench_text.read_output(file.path, file.options.dtype))
    if file.shows(logs.ENTRY_LINE) and (rows := _read_log(file)):
        return rows
    try:
        return _read_unless_log(file, any_sizes)
    except InputError:
        # A log can begin with anything at all, so a file that fails may yet be one.
        if rows := _read_log(file):
            return rows
        raise


def _read_unless_log(file: InputFile, any_sizes: bool) -> list[ShapeRow]:
    path = file.path
    if file.shows(_HIPBLASLT_OUTPUT):
        return _recorded(file, bench_text.read_output(path, file.options.dtype))
    if file.shows(_KERNEL_CONFIGS):
        raise InputError(f"{path} holds a Triton kernel's configs, and names no GEMM")
    if file.shows(_JSON):
        return _listed(file, lists.nested_rows(file))
    if lists.has_gemm_header(file):
        return _listed(file, lists.table_rows(file))
    if file.shows(_TUNABLEOP):
        rows = _read_log(file) or _recorded(file, logs.tunableop_demands(path, read_text(path)))
        if rows:
            return rows
    if lists.is_typed(file):
        return _listed(file, lists.typed_rows(file))
    if lists.is_yaml(file):
        return _listed(file, lists.nested_rows(file))
    return _listed(file, lists.table_rows(file)) if any_sizes else []


def _read_log(file: InputFile) -> list[ShapeRow]:
    if not file.path.is_file():
        return []
    demands = logs.read_logs([file.path])
    other_lines = (line[:1000] for line in file.head.splitlines() if "transA" not in line)
    if demands and any(map(_LISTED_GEMM.search, other_lines)):
        warn(f"{file.path} is read as a log, so the shapes that it also lists are left out")
    return _recorded(file, demands) or [*misses.missed_rows(file.path, file.options)]


def _recorded(file: InputFile, demands: Iterable[Demand]) -> list[ShapeRow]:
    """Return a row for each GEMM that a tool has recorded, ranked."""
    return [ShapeRow(str(file.path), demand=demand) for demand in ranked(demands)]


def _listed(file: InputFile, listed: Iterator[ShapeRow]) -> list[ShapeRow]:
    """Return the rows of a person's list, which must have some shapes and not too many."""
    rows = list(itertools.islice(listed, MAX_SHAPES + 1))
    if len(rows) > MAX_SHAPES:
        raise InputError(f"{file.path} lists more than the limit of {MAX_SHAPES:,} shapes")
    if not rows:
        raise InputError(f"{file.path} lists no shapes")
    return rows
