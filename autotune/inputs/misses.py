"""The lines of a server's log which say that a kernel had no tuned config."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.errors import warn
from autotune.files import log_pieces
from autotune.inputs.models import DEFAULT_BATCHES
from autotune.inputs.rows import ReadOptions, ShapeRow, demand_of

BLOCK_FP8 = "W8A8 Block FP8"

FILE_NAME = re.compile(
    r"(?<![^/\s])(?:E=(?P<E>\d{1,9}),)?N=(?P<N>\d{1,9})(?:,K=(?P<K>\d{1,9}))?"
    r",device_name=(?P<device>[^,/]*?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<n>\d{1,9}), ?(?P<k>\d{1,9})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json"
)
"""The name of one of vLLM's or SGLang's files."""

_MARKERS = ("Using default", "Using\N{NO-BREAK SPACE}default", "not found tuned", "[fused_moe]")
_MISS = re.compile(
    r"Using\sdefault\s(?P<kernel>[\w\s]{1,40}?)(\skernel\sconfig|\sconfig\.)(?P<files>.{0,16384})"
    r"|shape\sis\s(?P<sizes>(B:\d+,\s)?M:\d{1,9},\sN:\d{1,9},\sK:\d{1,9}[^[\n]{0,400}?)"
    r",\snot\sfound\stuned\S*\sconfig\sin\s(?P<table>[^\s,]{1,4096})"
    r"|\[(?P<experts>fused_moe)\] using [\w ]{1,40} default for"
)


class Miss(NamedTuple):
    server: str
    kernel: str
    """As the log names it. aiter's GEMMs go by the names of their tables."""
    file: str = ""
    """The `FILE_NAME` that vLLM or SGLang looked for."""
    fields: tuple[tuple[str, str], ...] = ()
    """What aiter says of a GEMM, by the names of its tables' columns."""


def read_misses(path: Path) -> list[Miss]:
    """Return each miss once. SGLang's optional `_down` files are passed over."""
    matches = (match for piece in log_pieces(path, _MARKERS) for match in _MISS.finditer(piece))
    return [*dict.fromkeys(filter(None, map(_miss, matches)))]


def _miss(line: re.Match[str]) -> Miss | None:
    if not line["kernel"]:
        sizes = (line["sizes"] or "").replace("otype", "outdtype").lower()
        fields = re.findall(r"(\w+)[:=]'?([\w.]+)", sizes)
        return Miss("aiter", Path(line["table"] or line["experts"]).name, fields=tuple(fields))
    name = FILE_NAME.search(line["files"])
    is_sglangs = re.search(r"MoE\skernel|block_shape=\[\d+, ", line[0])
    kernel = " ".join(line["kernel"].split())
    miss = Miss("sglang" if is_sglangs else "vllm", kernel, name[0] if name else "")
    return None if name and name["down"] else miss


def missed_rows(path: Path, options: ReadOptions) -> Iterator[ShapeRow]:
    """Yield the GEMMs. Only aiter logs M, so the other servers' get each batch size."""
    others = []
    for miss in read_misses(path):
        if miss.kernel.endswith(".csv") and miss.fields:
            cells = dict(miss.fields)
            table = "" if "dtype" in cells else miss.kernel
            yield ShapeRow(str(path), demand=demand_of(cells, table))
        elif miss.kernel == BLOCK_FP8 and (name := FILE_NAME.match(miss.file)) and name["K"]:
            options.has_read_a_model = True
            cells = {"n": name["N"], "k": name["K"], "quant": f"fp8_{name['n']}x{name['k']}"}
            for tokens in options.batches or DEFAULT_BATCHES:
                yield ShapeRow(str(path), demand=demand_of(cells | {"m": str(tokens)}))
        else:
            others.append(miss)
    name_left_out(path, others, "they are no plain GEMMs; `autotune model` tunes Triton's experts")


def name_left_out(path: Path, misses: Iterable[Miss], reason: str) -> None:
    if kernels := ", ".join(dict.fromkeys(f"{miss.server}'s {miss.kernel}" for miss in misses)):
        warn(f"{path}: the misses of {kernels} are left out: {reason}")
