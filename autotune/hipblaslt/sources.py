"""Reading GEMMs from a file of any kind. The kind is told by content, never by name."""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from autotune.errors import InputError
from autotune.files import decode_text, open_text, read_text
from autotune.hipblaslt.demand import Demand, ranked
from autotune.hipblaslt.formats.tunableop import TunableOpFile
from autotune.hipblaslt.logs import read_logs
from autotune.hipblaslt.output import Row, parse_output, sound_rows
from autotune.hipblaslt.shape_lists import listed_demands
from autotune.shapes.lists import kind_of, read_entries
from autotune.shapes.models import Serving

_BENCH_OUTPUT = re.compile(r"transA,transB,|hipBLASLt version:|Git Version:|Query device success")


class NoGemms(InputError):
    """A file is neither a log nor a list with the sizes M, N and K."""


def read_demands(
    path: Path, defaults: Mapping[str, str] | None = None, serving: Serving | None = None
) -> list[Demand]:
    """A file's GEMMs, the most called first. `defaults` are a list's dtype and layout."""
    if path.is_fifo():  # It can be read only once.
        with TemporaryDirectory() as folder, path.open("rb") as pipe:
            with (copy := Path(folder, path.name)).open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return read_demands(copy, defaults, serving)
    # A log can begin with anything at all, so it is tried first.
    if demands := read_logs([path]) or ranked(
        _read_list(path, defaults or {}, serving or Serving())
    ):
        return demands
    raise NoGemms(
        f"{path} holds no GEMMs: it should be a hipBLASLt log (`autotune capture` makes one), "
        "a TunableOp file, a model's config.json, or a list with the sizes M, N and K"
    )


def _read_list(path: Path, defaults: Mapping[str, str], serving: Serving) -> list[Demand]:
    with open_text(path) as file:
        head = decode_text(file.read(2**16).encode())
    if "TunableOp_" in head:
        return TunableOpFile(path, read_text(path)).demands()
    if _BENCH_OUTPUT.search(head):
        return _read_bench_output(path)
    if head.lstrip().startswith("{") and "BLOCK_" in head:
        raise InputError(f"{path} holds a Triton kernel's configs, and names no GEMM")
    entries = read_entries(path, serving) if kind_of(head) else []
    is_gemms = any(entry.fields.keys() >= {"M", "N", "K"} for entry in entries)
    return listed_demands(entries, path, defaults) if is_gemms else []


def _read_bench_output(path: Path) -> list[Demand]:
    """Each GEMM once, with its fastest solution: a race's rows are no calls."""
    rows_of: dict[str, list[Row]] = {}
    output = parse_output(read_text(path))
    try:
        for row in sound_rows(output):
            rows_of.setdefault(row.gemm.id, []).append(row)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    fastest = (min(rows, key=lambda row: row.us or math.inf) for rows in rows_of.values())
    return [Demand.once(row.gemm, row.index) for row in fastest]
