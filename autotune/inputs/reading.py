"""From a command's arguments to the shapes or GEMMs that they name.

An argument is a typed shape, a bench command or a file. A file has the first format in `_FORMATS`
whose structure it shows, whatever its name. That format's reader gives rows, which `shapes_from`
converts to shapes and `demands_from` to GEMMs.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, NoReturn

from autotune.errors import InputError, errors_at, warn
from autotune.files import read_text
from autotune.inputs import bench_text, lists, logs, profiler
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
                    shapes += shapes_of(_read_rows(file, [*_FORMATS, _OTHER_SIZES]), path)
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


def demands_from_rank(
    source: str | None, command: str | None, rank: int, tp: int | None, batch: list[str] | None
) -> list[Demand]:
    """Return the GEMM of that rank, counted from 1, and those that rank below it."""
    if source is not None and command is None:
        demands = demands_from([source], tp, batch)
    elif command is not None and source is None:
        demands = [bench_text.parse_command(command)]
    else:
        raise InputError("give one GEMM: a log, a list or MxNxK, or else --bench-command")
    if rank > len(demands):
        raise InputError(f"there is no problem {rank}: there are {len(demands)}")
    return demands[rank - 1 :]


def read_demands(path: Path, options: ReadOptions | None = None) -> list[Demand]:
    """Return one file's GEMMs, ranked."""
    with _opened(path, options or ReadOptions()) as file:
        rows = _read_rows(file, _FORMATS)
        if not any(row.is_gemm for row in rows):  # A log's first entry may come after its head.
            rows = _read_log(file)
            if rows and lists.is_delimited(file):
                warn(f"{path}: its table has no M, N and K, so the commands in it are read instead")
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


_Reader = Callable[[InputFile], list[ShapeRow]]


class _Format(NamedTuple):
    name: str
    is_shown_by: Callable[[InputFile], object]
    read: _Reader
    may_be_a_log: bool = True
    """Whether the other output that shares a log can look like this format."""


_LISTED_GEMM = re.compile(
    r"(?i)\b[mnk][\s,;|\"]+[mnk][\s,;|\"]+[mnk]\b"  # A header.
    r"|\bk\W?: *\d+ *([,}]|$)"  # A field of YAML or JSON.
    r"|^[- ]*(\w+:? +)?(\d+x\d+x\d+|m=\d+\W+n=\d|\[\d+, *\d+, *\d+\]$)"  # A typed shape.
)


def _read_rows(file: InputFile, formats: Sequence[_Format]) -> list[ShapeRow]:
    for name, is_shown_by, read, may_be_a_log in formats:
        try:
            rows = read(file) if is_shown_by(file) else []
        except InputError as error:
            # A log can begin with anything at all, so a file that fails may yet be one.
            if not (may_be_a_log and (rows := _read_log(file))):
                raise
            if _lists_gemms(file):
                warn(f"only the logged calls are read, since as {name}: {error}")
        if rows:
            if read is _read_log and _lists_gemms(file):
                warn(f"{file.path} is a log, so the shapes that it also lists are left out")
            return rows
    return []


def _lists_gemms(file: InputFile) -> bool:
    """Return whether a log has, beside the library's own lines, one that belongs in a list."""
    lines = (line[:1000] for line in file.head.splitlines() if "transA" not in line)
    return any(map(_LISTED_GEMM.search, lines))


def _listed(read: Callable[[InputFile], Iterator[ShapeRow]]) -> _Reader:
    """Make a reader of a person's list, which must have some shapes and not too many."""

    def read_within_limit(file: InputFile) -> list[ShapeRow]:
        rows = list(itertools.islice(read(file), MAX_SHAPES + 1))
        if len(rows) > MAX_SHAPES:
            raise InputError(f"{file.path} lists more than the limit of {MAX_SHAPES:,} shapes")
        if not rows:
            raise InputError(f"{file.path} lists no shapes")
        return rows

    return read_within_limit


def _recorded(read: Callable[[InputFile], Iterable[Demand]]) -> _Reader:
    """Make a reader of a tool's file, which gives one row for each GEMM, ranked."""
    return lambda file: [ShapeRow(str(file.path), demand=demand) for demand in ranked(read(file))]


def _head_has(*patterns: str) -> Callable[[InputFile], object]:
    return lambda file: re.search("|".join(patterns), file.head, re.MULTILINE)


def _refuse_configs(file: InputFile) -> NoReturn:
    raise InputError(f"{file.path} holds a Triton kernel's configs, and names no GEMM")


_read_log = _recorded(lambda file: logs.read_logs([file.path]) if file.path.is_file() else [])
_read_tunableop = _recorded(lambda file: logs.tunableop_demands(file.path, read_text(file.path)))

_FORMATS = (
    _Format(
        "a profiler's trace",
        _head_has(
            r'\A\s*\{(?s:.*)"(traceEvents|deviceProperties)"\s*:\s*\[',
            r'\A\s*\[\s*\{(?s:.{0,2000})"ph"\s*:',
        ),
        _recorded(lambda file: profiler.read_trace(file.path)),
        may_be_a_log=False,
    ),
    _Format(
        "rocblas-bench's output",
        _head_has(r"^ *(\w+,)*transA,transB,.*rocblas-Gflops"),
        _recorded(lambda file: bench_text.read_rocblas_output(file.path, file.options.dtype)),
        may_be_a_log=False,
    ),
    _Format("a log", _head_has(logs.ENTRY_LINE), _read_log),
    _Format(
        "hipblaslt-bench's output",
        _head_has(
            r"^ *(\[\d+\]:? *)?transA,transB,.*(Gflops|,us\b)",
            r"^ *(hipBLASLt version:|Git Version:|Query device success)",
        ),
        _recorded(lambda file: bench_text.read_output(file.path)),
    ),
    _Format("a kernel's configs", _head_has(r'\A\s*\{(?s:.*)"BLOCK_\w+"\s*:'), _refuse_configs),
    _Format(
        "JSON",
        _head_has(r"\A\s*\{", r"""\A\s*\[\s*($|[\[\]{"']|\d+ *[,xX])"""),
        _listed(lists.nested_rows),
    ),
    _Format("a table of GEMMs", lists.gemm_header, _listed(lists.table_rows)),
    _Format(
        "a TunableOp file",
        _head_has(r"^[^:\n]*TunableOp_\w+\W+[nt]{2}_\d", r'^"?Validator\W'),
        lambda file: _read_log(file) or _read_tunableop(file),
    ),
    _Format("typed shapes", lists.is_typed, _listed(lists.typed_rows)),
    _Format("YAML", lists.is_yaml, _listed(lists.nested_rows)),
)
_OTHER_SIZES = _Format("a table of other sizes", lambda file: True, _listed(lists.table_rows))
"""The last resort when any kernel's sizes are wanted. It gives rows or an error."""
