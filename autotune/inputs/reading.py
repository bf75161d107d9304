"""A baseline file: a config or a table of configs by size, in JSON or YAML.

From a command's arguments to the shapes or GEMMs that they name.

Reading GEMMs or shapes from a file of any format.

The formats of the files that name work. A file has the first whose structure it shows.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, NoReturn

from autotune.errors import InputError, errors_at, warn
from autotune.files import read_text
from autotune.inputs import bench_text as bench_output
from autotune.inputs import lists as nested_lists
from autotune.inputs import lists as table_lists
from autotune.inputs import lists as typed_lists
from autotune.inputs import logs
from autotune.inputs import logs as rocblas
from autotune.inputs import profiler as trace
from autotune.inputs.bench_text import parse_command
from autotune.inputs.gemm import Demand, ranked, torch_gemm
from autotune.inputs.lists import Source, is_delimited, listed_demands, typed_demand
from autotune.inputs.logs import tunableop_demands
from autotune.inputs.models import Serving
from autotune.inputs.shape import (
    Entry,
    Shape,
    parse_shape,
    shapes_of,
    shapes_of_demands,
    typed_entry,
)
from autotune.space.values import decode
from autotune.tables import parse_size
from autotune.yaml_files import compose, construct, errors_located


class Format(NamedTuple):
    name: str
    is_shown_by: Callable[[Source], object]
    read: Callable[[Source], list[Demand] | Iterator[Entry]]
    """A tool's file gives the library's GEMMs, and a person's list gives entries."""
    may_be_a_log: bool = True
    """Whether the other output in a log can look like it."""


def _head_has(*patterns: str) -> Callable[[Source], object]:
    return lambda source: re.search("|".join(patterns), source.head, re.MULTILINE)


def _refuse_configs(source: Source) -> NoReturn:
    raise InputError(f"{source.path} holds a Triton kernel's configs, and names no GEMM")


def read_log(source: Source) -> list[Demand]:
    return logs.read_logs([source.path]) if source.path.is_file() else []


GEMM_FORMATS = (
    Format(
        "a profiler's trace",
        _head_has(
            r'\A\s*\{(?s:.*)"(traceEvents|deviceProperties)"\s*:\s*\[',
            r'\A\s*\[\s*\{(?s:.{0,2000})"ph"\s*:',
        ),
        lambda source: trace.read_trace(source.path),
        may_be_a_log=False,
    ),
    Format(
        "rocblas-bench's output",
        _head_has(r"^ *(\w+,)*transA,transB,.*rocblas-Gflops"),
        lambda source: rocblas.read_rocblas_output(source.path, source.dtype),
        may_be_a_log=False,
    ),
    Format("a log", _head_has(logs.ENTRY_LINE), read_log),
    Format(
        "hipblaslt-bench's output",
        _head_has(
            r"^ *(\[\d+\]:? *)?transA,transB,.*(Gflops|,us\b)",
            r"^ *(hipBLASLt version:|Git Version:|Query device success)",
        ),
        lambda source: bench_output.read_output(source.path),
    ),
    Format("a kernel's configs", _head_has(r'\A\s*\{(?s:.*)"BLOCK_\w+"\s*:'), _refuse_configs),
    Format(
        "JSON",
        _head_has(r"\A\s*\{", r"""\A\s*\[\s*($|[\[\]{"']|\d+ *[,xX])"""),
        nested_lists.nested_entries,
    ),
    Format("a table of GEMMs", table_lists.gemm_header, table_lists.table_entries),
    Format(
        "a TunableOp file",
        _head_has(r"^[^:\n]*TunableOp_\w+\W+[nt]{2}_\d", r'^"?Validator\W'),
        lambda source: read_log(source) or tunableop_demands(source.path, read_text(source.path)),
    ),
    Format("typed shapes", typed_lists.is_typed, typed_lists.typed_entries),
    Format("YAML", nested_lists.is_yaml, nested_lists.nested_entries),
)
FORMATS = (
    *GEMM_FORMATS,
    Format("a table of other sizes", lambda _: True, table_lists.table_entries),
)


MAX_SHAPES = 50_000

_LISTED_GEMM = re.compile(
    r"(?i)\b[mnk][\s,;|\"]+[mnk][\s,;|\"]+[mnk]\b"  # A header.
    r"|\bk\W?: *\d+ *([,}]|$)"  # A field of YAML or JSON.
    r"|^[- ]*(\w+:? +)?(\d+x\d+x\d+|m=\d+\W+n=\d|\[\d+, *\d+, *\d+\]$)"
)


class NoGemms(InputError):
    """A file is neither a log nor a list with the sizes M, N and K."""


def read_demands(
    path: Path, defaults: Mapping[str, str] | None = None, serving: Serving | None = None
) -> list[Demand]:
    """A file's GEMMs, ranked. `defaults` are the dtype and layout that the user gave."""
    defaults = defaults or {}
    with _rereadable(path) as copy:
        source = Source(copy, serving or Serving(), defaults.get("dtype"))
        demands, entries = _read(source, GEMM_FORMATS)
        if any(entry.fields.keys() >= {"M", "N", "K"} for entry in entries):
            demands = listed_demands(entries, path, defaults)
        elif not demands and (demands := read_log(source)) and is_delimited(source):
            warn(f"{path}: its table has no M, N and K, so the commands in it are read instead")
        if demands:
            return ranked(demands)
    raise NoGemms(
        f"{path} holds no GEMMs: it should be a profiler's trace, a log of hipBLASLt (`autotune "
        "capture` makes one) or rocBLAS, a TunableOp file, a model's config.json, or a list with "
        "the sizes M, N and K"
    )


def read_shapes(path: Path, serving: Serving) -> list[Shape]:
    with _rereadable(path) as copy:
        demands, entries = _read(Source(copy, serving, serving.dtype), FORMATS)
    if not (demands or entries):
        raise InputError(f"{path} lists no shapes")
    return shapes_of(entries, path) if entries else shapes_of_demands(ranked(demands), path)


def _read(source: Source, formats: Sequence[Format]) -> tuple[list[Demand], list[Entry]]:
    for each in formats:
        try:
            content = each.read(source) if each.is_shown_by(source) else []
            if not isinstance(content, list):
                return [], _within_limit(content, source.path)
        except InputError as error:
            # A log can begin with anything at all, so a file that fails may yet be one.
            if not (each.may_be_a_log and (demands := read_log(source))):
                raise
            if _lists_gemms(source):
                warn(f"only the logged calls are read, since as {each.name}: {error}")
            return demands, []
        if content:
            if each.read is read_log and _lists_gemms(source):
                warn(f"{source.path} is a log, so the shapes that it also lists are left out")
            return content, []
    return [], []


def _lists_gemms(source: Source) -> bool:
    """Whether it has, beside the library's own lines, one that a list of GEMMs would."""
    lines = (line[:1000] for line in source.head.splitlines() if "transA" not in line)
    return any(map(_LISTED_GEMM.search, lines))


def _within_limit(found: Iterator[Entry], path: Path) -> list[Entry]:
    entries = list(itertools.islice(found, MAX_SHAPES + 1))
    if len(entries) > MAX_SHAPES:
        raise InputError(f"{path} lists more than the limit of {MAX_SHAPES:,} shapes")
    if not entries:
        raise InputError(f"{path} lists no shapes")
    return entries


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """A pipe can be read only once."""
    if not path.is_fifo():
        yield path
        return
    with TemporaryDirectory() as folder, path.open("rb") as pipe:
        with (copy := Path(folder, path.name)).open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy


def shapes_from(
    arguments: list[str] | None, tp: int | None, batch: list[str] | None, dtype: str | None
) -> list[Shape]:
    if not arguments:
        raise InputError("name at least one shape, such as 16x8192x4096, or a file of them")
    shapes = []
    with _serving(tp, batch, dtype) as serving:
        for argument in arguments:
            if path := _file(argument):
                shapes += read_shapes(path, serving)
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
    """The GEMMs of all the files, shapes and bench commands, ranked."""
    defaults = {"layout": layout} | ({"dtype": dtype} if dtype else {})
    torch_gemm(1, 1, 1, **defaults)  # A bad option is no fault of a file's first row.
    demands = []
    with _serving(tp, batch, dtype) as serving:
        for argument in arguments:
            if re.search(r"(^|\s)-[mnk] ", argument):
                demands.append(_command(argument))
            elif path := _file(argument):
                demands += read_demands(path, defaults, serving)
            else:
                demands.append(typed_demand(typed_entry(argument), defaults))
    return ranked(demands)


def demands_from_rank(
    source: str | None, command: str | None, rank: int, tp: int | None, batch: list[str] | None
) -> list[Demand]:
    """The GEMM of that rank, and those called less."""
    if (source is None) == (command is None):
        raise InputError("give one GEMM: a log, a list or MxNxK, or else --bench-command")
    demands = [_command(command or "")] if source is None else demands_from([source], tp, batch)
    if rank > len(demands):
        raise InputError(f"there is no problem {rank}: there are {len(demands)}")
    return demands[rank - 1 :]


def batches_from(batch: list[str] | None) -> tuple[int, ...]:
    texts = re.findall(r"[^,;\s]+", ",".join(batch or []))
    if padded := [text for text in texts if re.fullmatch(r"0\d+", text)]:
        raise InputError(f"--batch: a comma cuts off {padded[0]}; write plain digits")
    return tuple(dict.fromkeys(parse_size(text, "--batch") for text in texts))


@contextmanager
def _serving(tp: int | None, batch: list[str] | None, dtype: str | None) -> Iterator[Serving]:
    yield (serving := Serving(tp or 1, batches_from(batch), dtype))
    if (tp or batch) and not serving.models:
        raise InputError("--tp and --batch are for a model's config.json, and none is named")


def _command(text: str) -> Demand:
    return (
        rocblas.parse_rocblas_command(text)
        if rocblas.ROCBLAS_PROGRAM in text
        else parse_command(text)
    )


def _file(argument: str) -> Path | None:
    """A model's folder stands for its config."""
    path = Path(argument)
    if os.path.isfile(path / "config.json"):  # noqa: PTH113 (Path's fails on a very long shape.)
        return path / "config.json"
    return path if "/" in argument or path.suffix[1:].isalpha() or os.path.lexists(path) else None


MAX_BYTES = 2**20

_TAGS = {"layout", "dtype", "torch_dtype"}


def read_baseline(path: Path) -> dict[Any, Any]:
    text = read_text(path, MAX_BYTES)
    with errors_located(path):
        content = construct(compose(text))
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no config, and no table of configs")
    with errors_at(path):
        return _decoded(content)


def _decoded(content: dict[Any, Any]) -> dict[Any, Any]:
    def is_config(value: Any) -> bool:
        return isinstance(value, dict) and _TAGS.isdisjoint(value)

    return {name: _decoded(v) if is_config(v) else decode(v) for name, v in content.items()}
