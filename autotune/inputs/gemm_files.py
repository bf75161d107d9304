"""Reading GEMMs from a file of any kind. The kind is told by content, never by name."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from autotune.errors import InputError, errors_at
from autotune.files.text import read_head, read_text
from autotune.inputs.bench_output import output_demands
from autotune.inputs.demand import Demand, ranked
from autotune.inputs.gemm_lists import listed_demands
from autotune.inputs.lists import kind_of, read_entries
from autotune.inputs.logs import read_logs
from autotune.inputs.models.entries import Serving
from autotune.inputs.tunableop import tunableop_demands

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
    head = read_head(path)
    if "TunableOp_" in head:
        return tunableop_demands(path, read_text(path))
    if _BENCH_OUTPUT.search(head):
        text = read_text(path)
        with errors_at(path):
            return output_demands(text)
    if head.lstrip().startswith("{") and "BLOCK_" in head:
        raise InputError(f"{path} holds a Triton kernel's configs, and names no GEMM")
    entries = read_entries(path, serving) if kind_of(head) else []
    is_gemms = any(entry.fields.keys() >= {"M", "N", "K"} for entry in entries)
    return listed_demands(entries, path, defaults) if is_gemms else []
