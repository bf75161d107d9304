"""The row that every input is read into, and its conversion to a `Shape` or a `Demand`.

A row's fields are still text. `shapes_of` reads them as the sizes of any kernel. `demands_of` reads
them as a GEMM for hipBLASLt, and refuses a column that would change the GEMM but is not understood.
Sizes are in torch's terms, `a[M, K] @ b[K, N]`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from autotune.errors import InputError, closest_name, errors_at, unknown_name, warn
from autotune.inputs.bench_text import row_demand
from autotune.inputs.gemm import (
    ACTIVATIONS,
    DATATYPES,
    Demand,
    library_type_name,
    quant_options,
    torch_gemm,
)
from autotune.space.values import show
from autotune.tables import parse_keyword, parse_size, parse_switch, parse_value

TIMES = "[xX*\N{MULTIPLICATION SIGN}]"

_SYNONYMS = {
    "count": ("calls", "call_count"),
    "name": ("label", "layer_name"),
    "dtype": ("data_type", "datatype", "in_dtype", "input_dtype", "torch_dtype", "precision"),
    "outdtype": ("out_dtype", "output_dtype"),
    "bias": ("has_bias", "use_bias"),
    "shape": ("mxnxk",),
    "batch": ("b", "batch_count", "batch_size"),
    "activation": ("activation_type",),
    "scaleab": ("scale_ab",),
    "kernelname": ("kernel_name",),
    "kernelid": ("kernel_id",),
}
_NEVER_SIZES = {"name", "count", "dtype", "layout", "bias"}
_RESERVED_FIELDS = _NEVER_SIZES | {"shape", "outdtype", "quant"}
_PANDAS_BLANKS = ("NaN", "nan", "<NA>")


@dataclass
class ReadOptions:
    """What the command line says about all of its inputs."""

    dtype: str | None = None
    """It serves rows that name none, and replaces a model's own dtype and quantisation."""
    layout: str = "NT"
    tp: int = 1
    """A model's tensor-parallel size."""
    batches: tuple[int, ...] = ()
    """The tokens in one step of a model, if the user has given them."""
    has_read_a_model: bool = False


@dataclass(frozen=True)
class ShapeRow:
    where: str
    """The file and line, for messages."""
    fields: dict[str, str] = field(default_factory=dict)
    demand: Demand | None = None
    """A library or the profiler records the exact call, which then stands in for the fields."""

    @property
    def is_gemm(self) -> bool:
        return self.demand is not None or self.fields.keys() >= {"M", "N", "K"}


@dataclass(frozen=True)
class Shape:
    """The sizes, by name, at which a kernel is to be run."""

    sizes: dict[str, int]
    name: str = ""
    settings: dict[str, str | bool] = field(default_factory=dict)
    """The `dtype`, `layout` and `bias` that its list gives it."""

    def __str__(self) -> str:
        return f"{self.name} {self.text}".strip()

    @property
    def text(self) -> str:
        return show(self.sizes | self.settings)


def row_of(where: str, pairs: Iterable[tuple[str, str]]) -> ShapeRow:
    """Make a row from names and values. The field `shape` holds all the sizes, as typed."""
    fields: dict[str, str] = {}
    for typed, text in pairs:
        has_all_sizes = field_name(typed) == "shape" and text
        for name, value in typed_pairs(text, where) if has_all_sizes else [(typed, text)]:
            if (name := field_name(name)) in fields:
                raise InputError(f"{where}: {name} is given twice")
            is_blank = value in _PANDAS_BLANKS
            fields[name] = "" if is_blank else " ".join(normalize("NFC", value).split())
    return ShapeRow(where, fields)


def typed_pairs(text: str, where: str) -> list[tuple[str, str]]:
    """Split `16x8192x4096` or `M=16,N=8192` into names and values."""
    if "=" in text:
        before, *parts = re.split(r"(?:^|[,;\s]+)([^\W\d]\w*)\s*=\s*", text.strip(",; "))
        if not before and all(value and "=" not in value for value in parts[1::2]):
            return list(zip(parts[::2], parts[1::2], strict=True))
    elif len(sizes := re.split(TIMES, text)) == 3:
        if "," in sizes[2] and re.search(r"\d{4}", text):  # The comma may begin a count.
            raise InputError(f"{where}: {sizes[2]!r} is ambiguous; write the size as plain digits")
        return list(zip("MNK", sizes, strict=True))
    raise InputError(f"{where}: {text!r} is neither MxNxK nor NAME=SIZE,NAME=SIZE")


@lru_cache(maxsize=2**12)
def field_name(typed: str) -> str:
    """Respell M, N, K and the reserved fields. Any other name may be that of a kernel's size."""
    column = _column(typed)
    if column in ("m", "n", "k"):
        return column.upper()
    # `precision` is the dtype of a GEMM, but another kernel may have a size of that name.
    return column if column in _RESERVED_FIELDS and typed.lower() != "precision" else typed


@lru_cache(maxsize=2**13)
def _column(typed: str) -> str:
    """Return the one lower-case spelling that a name has in a list of GEMMs."""
    plain = typed.lower().replace(" ", "_")
    return next((column for column, others in _SYNONYMS.items() if plain in others), plain)


def parse_shape(text: str) -> Shape:
    row = row_of(f"shape {text!r}", typed_pairs(text, "shape"))
    return _shape(row, row.fields.keys() - _NEVER_SIZES)


def shapes_of(rows: Sequence[ShapeRow], path: Path) -> list[Shape]:
    """Convert a file's rows. A field is a size if any row has a number there."""
    filled = [(name, text) for row in rows for name, text in row.fields.items() if text]
    sizes = {name for name, text in filled if text[0].isdigit() or name in ("M", "N", "K")}
    ignored = dict.fromkeys(name for name, _ in filled if name not in sizes)
    if not _TOOL_COLUMNS.isdisjoint(_column(name) for name, _ in filled):
        sizes &= {"M", "N", "K", "batch"}
    operands = (DATATYPES[row.demand.gemm.a_type] for row in rows if row.demand)
    if "quant" in ignored or any(datatype.bits <= 8 for datatype in operands):
        warn(f"{path}: its quantisation is ignored, since the kernel sets the types")
    for name in ignored:
        if name not in _NEVER_SIZES and name != "quant":
            warn(f"{path}: column {name} holds no sizes, so it is ignored")
    sizes -= _NEVER_SIZES
    return [_recorded_shape(row.demand) if row.demand else _shape(row, sizes) for row in rows]


def _shape(row: ShapeRow, size_names: set[str]) -> Shape:
    fields = row.fields
    names = [name for name in (*"MNK", *fields) if name in fields and name in size_names]
    if fields.get("batch") == "" and "M" in fields:
        names = [name for name in names if name != "batch"]
    if not names:
        raise InputError(f"{row.where}: there are no sizes")
    sizes = {name: parse_size(fields[name], f"{row.where}, column {name}") for name in names}
    settings: dict[str, str | bool] = {
        name: fields[name] for name in ("dtype", "layout") if fields.get(name)
    }
    if parse_switch(fields.get("bias", ""), f"{row.where}, column bias"):
        settings["bias"] = True
    return Shape(sizes, fields.get("name", ""), settings)


def _recorded_shape(demand: Demand) -> Shape:
    gemm, datatype = demand.gemm, DATATYPES[demand.gemm.a_type]
    sizes = gemm.torch_sizes | ({"batch": gemm.batch_count} if gemm.batch_count > 1 else {})
    settings: dict[str, str | bool] = {"layout": gemm.torch_layout}
    if datatype.bits > 8:
        settings["dtype"] = str(datatype.torch)
    if gemm.bias_vector:
        settings["bias"] = True
    return Shape(sizes, demand.name, settings)


_READ_COLUMNS = {
    "name", "m", "n", "k", "count", "batch", "bias", "dtype", "outdtype", "layout", "quant",
    "alpha", "beta", "activation",
    "scaleab", "bpreshuffle", "q_dtype_w", "q_dtype_a", "libtype", "solidx",
}  # fmt: skip
_TOOL_COLUMNS = {"lda", "libtype", "kernelid", "kernelname"}
"""These mark a table that a tool wrote, whose other unknown columns are measurements."""
_CHANGES_THE_GEMM = re.compile(
    r"(is_)?trans(pose)?d?_?[abwx]?|[ab]_trans.*|op_?[ab]|ld[a-e]|stride.*|.*layout.*|(.*_)?bias_.*"
    r"|.*dtype.*|([a-dwx]|compute|q)_?type|.*quant(i[sz].*|_.*)?|scale_?[a-d]|scal(e|ing)(_.*)?"
    r"|epilogue|.*shuffled?|swizzle.*|group(s|_size)|(num_)?experts?|top_?k|batch(es|ed)"
)
_UNSET = ("false", "no", "none", "0", "-")


def parse_demand(text: str, options: ReadOptions) -> Demand:
    """Convert a shape from the command line, where an unknown name can only be a typo."""
    row = row_of(f"shape {text!r}", typed_pairs(text, "shape"))
    for name in row.fields:
        if _column(name) not in _READ_COLUMNS:
            raise InputError(unknown_name("size", name, ["M", "N", "K", "batch", "bias", "count"]))
    return _demand(row, options, "")


def demands_of(rows: Sequence[ShapeRow], path: Path, options: ReadOptions) -> list[Demand]:
    """Convert a file's rows, and warn of the columns that are ignored."""
    demands = [row.demand or _demand(row, options, path.name) for row in rows]
    columns = {name: _column(name) for row in rows for name, text in row.fields.items() if text}
    for name, column in columns.items() if _TOOL_COLUMNS.isdisjoint(columns.values()) else ():
        if column not in _READ_COLUMNS:
            match = closest_name(column, _READ_COLUMNS, 0.7)
            hint = f"; did you mean {match}?" if match else ""
            warn(f"{path}: column {name} is ignored{hint}")
    return demands


def _demand(row: ShapeRow, options: ReadOptions, file_name: str) -> Demand:
    with errors_at(row.where):
        cells = {_column(name): text for name, text in row.fields.items()}
        if len(cells) < len(row.fields):
            ((repeated, _),) = Counter(map(_column, row.fields)).most_common(1)
            raise InputError(f"{repeated} is given twice")
        cells = {column: text for column, text in cells.items() if text}
        if row.fields.keys() >= {"transA", "transB"} and ("lda" in cells or "a_type" in cells):
            return row_demand(row.fields, options.dtype)
        for column in sorted(cells.keys() - _READ_COLUMNS):
            _require_harmless(column, cells[column])
        cells.setdefault("layout", options.layout)
        if options.dtype:
            cells.setdefault("dtype", options.dtype)
        return demand_of(cells, "" if "dtype" in cells else file_name)


@lru_cache(maxsize=2**12)
def _require_harmless(column: str, text: str) -> None:
    """Refuse an unknown column if ignoring it would give another GEMM."""
    is_a_type = library_type_name(text) and column != "kernelname" and not column.startswith("note")
    if is_a_type or (_CHANGES_THE_GEMM.fullmatch(column) and text.lower() not in _UNSET):
        raise InputError(
            f"column {column} would change the GEMM, but is not read; remove it, or say it with "
            "dtype, outdtype, quant, layout, bias or batch"
        )


def demand_of(cells: Mapping[str, str], file_name: str = "") -> Demand:
    """Convert cells with lower-case names. The file's name may give aiter's quantisation."""
    M, N, K = (parse_size(cells.get(size, ""), size.upper()) for size in "mnk")
    count = parse_size(cells.get("count", "1"), "count")
    ran: Counter[int] = Counter()
    if cells.get("solidx") and parse_keyword(cells.get("libtype", "")) == "hipblaslt":
        index = parse_value(cells["solidx"])  # pandas writes 7.0 in a column that has a blank.
        if index != -1:
            ran[index if type(index) is int else parse_size(cells["solidx"], "solidx")] = count
    dtype, layout = cells.get("dtype", "bf16"), cells.get("layout", "NT")
    gemm = torch_gemm(M, N, K, dtype, layout, **_gemm_options(cells, file_name))
    return Demand(gemm, count, ran, name=cells.get("name", ""))


def _gemm_options(cells: Mapping[str, str], file_name: str) -> dict[str, object]:
    options: dict[str, object] = {name: cells[name] for name in ("alpha", "beta") if name in cells}
    options["batch_count"] = parse_size(cells.get("batch", "1"), "batch")
    for column, option in (("bias", "bias_vector"), ("bpreshuffle", "swizzleA")):
        options[option] = parse_switch(cells.get(column, ""), column)
    if parse_switch(cells.get("scaleab", ""), "scaleab"):
        options |= {"scaleA": 1, "scaleB": 1}
    if "outdtype" in cells:
        options |= {"c_type": cells["outdtype"], "d_type": cells["outdtype"]}
    if (activation := cells.get("activation", "none").lower()) not in ACTIVATIONS:
        raise InputError(unknown_name("activation", activation, ACTIVATIONS))
    options["activation_type"] = activation
    options |= quant_options(cells["quant"]) if "quant" in cells else _aiter_quant(cells, file_name)
    return options


_QUANTISED_TABLE = re.compile(
    r"(?i)(?<![a-z\d])a\d+w[468]_.*(gemm|tuned)|(gemm|tuned).*_a\d+w[468]"
)
_QUANT_BY_NAME = {
    r"a4w4|f4gemm": "mxfp4",
    r"a8w8.*mx(scale|fp8)": "mxfp8",
    r"a8w8.*blockscale|fp8gemm.*blockscale": "fp8_128x128",
    r"a8w8.*batched|asm_a8w8|i8gemm": "int8",
}
_QUANT_BY_WEIGHTS = {"f8_r": "fp8_row", "f8_fnuz_r": "fp8_row", "i8_r": "int8", "f4_r": "mxfp4"}


def _aiter_quant(cells: Mapping[str, str], file_name: str) -> dict[str, object]:
    """Return the options for the quantisation of a row of aiter's, or none for 16-bit operands.

    Most of aiter's tables have no column for it. aiter itself goes by the kernel's or file's name.
    """
    table = file_name if _QUANTISED_TABLE.search(file_name) else ""
    kernel = cells.get("kernelname", "") if "kernelid" in cells else ""
    names = f"{kernel} {table}".lower()
    quant = next((quant for mark, quant in _QUANT_BY_NAME.items() if re.search(mark, names)), "")
    if weights := cells.get("q_dtype_w"):
        if (datatype := library_type_name(weights) or "") not in _QUANT_BY_WEIGHTS:
            raise InputError(f"q_dtype_w cannot be {weights!r}")
        has_blocks = quant in ("mxfp8", "fp8_128x128") and datatype != "i8_r"
        options = quant_options(quant if has_blocks else _QUANT_BY_WEIGHTS[datatype])
        return options | {"a_type": datatype, "b_type": cells.get("q_dtype_a", datatype)}
    if quant:
        return quant_options(quant)
    if table or ("kernelid" in cells and "dtype" not in cells and not kernel.startswith("bf16")):
        raise InputError("aiter's table does not tell the types; add a column quant or q_dtype_w")
    return {}
