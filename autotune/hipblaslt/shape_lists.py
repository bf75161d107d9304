"""Tables of GEMMs in torch's terms: a user's list of shapes, or one of aiter's CSV files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import InputError, closest, unknown, warn
from autotune.files import parse_size, read_rows
from autotune.hipblaslt.demand import Demand
from autotune.hipblaslt.gemm import torch_gemm

_SYNONYMS = {
    **dict.fromkeys(["calls", "call_count"], "count"),
    **dict.fromkeys(["b", "batch_count", "batch_size"], "batch"),
    "label": "name",
    "out_dtype": "outdtype",
}
_READ = (
    *("name", "m", "n", "k", "count", "batch", "bias", "dtype", "outdtype", "layout"),
    *("scaleab", "bpreshuffle", "libtype", "solidx"),
)
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0", "")


def is_header(cells: list[str]) -> bool:
    return {"m", "n", "k"} <= {cell.lower() for cell in cells}


def read_shape_list(path: Path, dtype: str = "bf16", layout: str = "NT") -> list[Demand]:
    """`dtype` and `layout` serve the rows that name none."""
    header, rows = read_rows(path, is_header, "the columns M, N and K")
    columns = [_column(name) for name in header]
    for name, column in zip(header, columns, strict=True):
        if columns.count(column) > 1:
            raise InputError(f"{path}: the header has two columns for {column}")
        if column not in _READ and "libtype" not in columns:  # The rest of aiter's are results.
            match = closest(column, _READ, 0.7)
            warn(f"{path}: column {name} is ignored" + (f"; did you mean {match}?" * bool(match)))
    demands = []
    for line, cells in rows:
        row = {column: cell for column, cell in zip(columns, cells, strict=True) if cell}
        try:
            demands.append(demand_of({"dtype": dtype, "layout": layout} | row))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return demands


def typed_demand(fields: Mapping[str, str]) -> Demand:
    """A shape from the command line, where an unknown name can only be a slip."""
    row = {_column(name): text for name, text in fields.items()}
    if strangers := [name for name in fields if _column(name) not in _READ]:
        raise InputError(unknown("size", strangers[0], ["M", "N", "K", "batch", "bias", "count"]))
    return demand_of(row)


def _column(name: str) -> str:
    plain = name.lower().replace(" ", "_")
    return _SYNONYMS.get(plain, plain)


def demand_of(row: Mapping[str, str]) -> Demand:
    """A row's GEMM. Its columns are in lower case."""
    M, N, K = (parse_size(row.get(size, ""), size.upper()) for size in "mnk")
    count, batch = (parse_size(row.get(name, "1"), name) for name in ("count", "batch"))
    dtype = row.get("dtype", "bf16")
    output, scale = row.get("outdtype", dtype), int(_is_yes(row, "scaleab"))
    options: dict[str, object] = {"batch_count": batch, "bias_vector": _is_yes(row, "bias")}
    options |= {"scaleA": scale, "scaleB": scale, "swizzleA": _is_yes(row, "bpreshuffle")}
    layout = row.get("layout", "NT")
    gemm = torch_gemm(M, N, K, dtype, layout, c_type=output, d_type=output, **options)
    index = row.get("solidx", "") if row.get("libtype") == "hipblaslt" else ""
    ran = Counter({int(index): count} if index.isdecimal() else {})
    return Demand(gemm, count, ran, name=" ".join(row.get("name", "").split()))


def _is_yes(row: Mapping[str, str], column: str) -> bool:
    text = row.get(column, "")
    if text.lower() not in _YES + _NO:
        raise InputError(f"{column}: {text!r} is neither True nor False")
    return text.lower() in _YES
