"""The GEMMs in PyTorch TunableOp's files of results and of untuned GEMMs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune.errors import warn
from autotune.inputs.demand import Demand
from autotune.inputs.gemm import Gemm, gemm_from

_TYPE = r"Float8_[a-z0-9]+|[A-Za-z0-9]+"
_SIGNATURE = re.compile(
    rf"(?P<op>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp(?P<types>(_({_TYPE}))+)"
    r"_[NT]{2},(?P<transA>[nt])(?P<transB>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(_B_(?P<batch>\d+))?(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    rf"(_rw_(?P<rowwise>[01])_bias_(?P<bias>{_TYPE}))?(?=,|$)"
)


class TunableOpRow(NamedTuple):
    text: str
    signature: str | None
    gemm: Gemm | None
    solution_index: int | None


def tunableop_demands(path: Path, text: str) -> list[Demand]:
    rows = list(read_rows(text))
    if unread := [row.text for row in rows if "TunableOp_" in row.text and not row.gemm]:
        warn(f"{path}: skipped {len(unread)} of its rows, such as {unread[0][:100]}")
    return [Demand.once(row.gemm, row.solution_index) for row in rows if row.gemm]


def read_rows(text: str) -> Iterator[TunableOpRow]:
    for line in map(plain_row, filter(str.strip, text.splitlines())):
        match, gemm = _SIGNATURE.search(line), None
        with suppress(ValueError):
            gemm = _gemm(match) if match else None
        index = re.search(r"Gemm_Hipblaslt_(?:[NT]{2}_)?(\d+)", line)
        yield TunableOpRow(
            line, match and match[0], gemm, int(index[1]) if gemm and index else None
        )


def plain_row(line: str) -> str:
    """A row as torch wrote it, before any spreadsheet."""
    return ",".join(cell.strip(' "') for cell in re.split("[,;\t]", line))


def _gemm(match: re.Match[str]) -> Gemm:
    fields = {name: text for name, text in match.groupdict().items() if text}
    named = ("transA", "transB", "m", "n", "k", "lda", "ldb", "ldc")
    options: dict[str, object] = {name: fields[name] for name in named if name in fields}
    options["ldd"] = fields.get("ldc", fields["m"])
    types = re.findall(_TYPE, fields["types"])
    if fields["op"] == "ScaledGemm":
        options["b_type"], options["a_type"], options["precision"] = types
        options["scaleA"] = options["scaleB"] = 1 + int(fields.get("rowwise", 0))
        if fields.get("bias", "None") != "None":
            options |= {"bias_vector": True, "bias_type": fields["bias"]}
    elif types == ["tf32"]:
        options |= {"precision": "f32_r", "compute_type": "xf32_r"}
    else:
        options["precision"] = types[0]
    options.setdefault("bias_vector", fields["op"] == "GemmAndBias")
    if fields.get("batch") == "1":  # It has a batch's strides all the same.
        return replace(gemm_from(options | {"batch_count": 2}), batch_count=1)
    return gemm_from(options | {"batch_count": fields.get("batch", 1)})
