"""The GEMMs of a list's entries. Their sizes are in torch's terms, unless they are a library's.

The quantisation in aiter's tables of GEMMs, most of which have no column for it.

Shapes in a table, with a column for each field.

Shapes typed one to a line, perhaps with a name and a dtype.

Shapes in YAML or JSON: lists of them, groups that share fields, or a model's config.

A file that names work, as the formats see it.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

import yaml

from autotune.errors import InputError, closest, unknown, warn
from autotune.files import numbered_lines, open_text, read_text, without_paste_marks
from autotune.inputs import logs as rocblas
from autotune.inputs.bench_text import GEMM_COLUMNS, demand_from
from autotune.inputs.gemm import Demand, Gemm, library_name, quant_options, torch_gemm
from autotune.inputs.models import ModelConfig, Serving, is_model, model_entries
from autotune.inputs.shape import TIMES, Entry, entry_of, field_name, typed_pairs
from autotune.tables import (
    Header,
    IsWord,
    Table,
    find_header,
    parse_keyword,
    parse_size,
    parse_switch,
    parse_value,
)
from autotune.yaml_files import MAX_VALUES, compose, construct, errors_located, line_of

MAX_LIST_BYTES = 8 * 2**20

_HEAD = 2**16
_COMMENT = re.compile(r"(^|\s)#.*")
_COMMENTS = re.compile(r'(?m)^[ \t]*(#|//).*|[ \t]#[^"\n]{0,1000}$')
"""In a file of any format, so a # within JSON's quotes begins none."""


@dataclass
class Source:
    path: Path
    serving: Serving = field(default_factory=Serving)
    dtype: str | None = None
    """The user's, for a file that names none."""

    @cached_property
    def head(self) -> str:
        """Enough of a file of any size to tell its format. Comments take no part in that."""
        head = ""
        with open_text(self.path) as file:
            for _ in range(MAX_LIST_BYTES // _HEAD):
                if len(head) >= _HEAD or not (piece := file.read(_HEAD) + file.readline(_HEAD)):
                    break
                head += _COMMENTS.sub("", without_paste_marks(piece))
        return head

    @cached_property
    def text(self) -> str:
        """All of a list, with JSONC's comments written as the other formats' are."""
        return re.sub(r"(?m)^ *//", "# ", read_text(self.path, MAX_LIST_BYTES))

    def lines(self) -> Iterator[tuple[int, str]]:
        """The list's lines with their numbers, less comments and blanks."""
        for number, line in numbered_lines(self.text):
            if (line := _COMMENT.sub("", line).rstrip()).strip(",;"):
                yield number, line


Fields = dict[str, str]
Nodes = dict[str, yaml.Node]

YAML_LINE = re.compile(r"\s*(?:-(?:\s|$)|---|[^:,;]+:(?:\s|$))")

_NULL = "tag:yaml.org,2002:null"
_LISTS = ("shape", "shapes", "gemms", "problems")
_GROUP_SETTINGS = ("M", "N", "K", "count", "batch", "dtype", "outdtype", "quant", "layout", "bias")
_TYPED_SHAPE = re.compile(rf"[\d,.]+ *{TIMES} *[\d,.]+ *{TIMES}|\w+ *=")


def is_yaml(source: Source) -> bool:
    _, first_line = next(source.lines(), (0, ""))
    return bool(YAML_LINE.match(first_line[:1000]))


def nested_entries(source: Source) -> Iterator[Entry]:
    root = _root(source)
    if config := _model_in(source.path, root):
        yield from model_entries(config, source.serving)
    elif root is not None:
        yield from _Walk(source.path).entries(root, {})


def read_model(path: Path) -> ModelConfig | None:
    """None for any other file, however large."""
    source = Source(path)
    return _model_in(path, _root(source)) if source.head.lstrip().startswith("{") else None


def _root(source: Source) -> yaml.Node | None:
    text = source.text
    if re.match(r"\s*\{.*\} *\n\s*\{", source.head):  # JSON Lines.
        text = re.sub(r"(?m)^ *\{", "- {", text)
    with errors_located(source.path):
        return compose(text)


def _model_in(path: Path, root: yaml.Node | None) -> ModelConfig | None:
    if not (isinstance(root, yaml.MappingNode) and is_model(key.value for key, _ in root.value)):
        return None
    with errors_located(path):
        return ModelConfig(path, construct(root))


class _Walk:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._visits = itertools.count(1)

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {line_of(node)}"

    def entries(self, node: yaml.Node, shared: Fields) -> Iterator[Entry]:
        if next(self._visits) > MAX_VALUES:  # Nested sweeps multiply.
            raise InputError(f"{self._path} expands to more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            yield from self._mapping(node, shared)
        elif _is_numbers(node):
            if len(sizes := _numbers(node)) != 3:
                raise InputError(f"{self._where(node)}: {len(sizes)} numbers are not [M, N, K]")
            yield self._entry(node, shared, zip("MNK", sizes, strict=True))
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from self.entries(item, shared)
        elif text := _text(node):
            yield self._entry(node, shared, typed_pairs(text, self._where(node)))

    def _mapping(self, node: yaml.MappingNode, shared: Fields) -> Iterator[Entry]:
        """One shape, or else named groups of them, which share the other fields."""
        if any(key.value == "<<" for key, _ in node.value):
            with errors_located(self._path):
                yaml.constructor.SafeConstructor().flatten_mapping(node)
        values = {key.value: value for key, value in node.value}
        if all(isinstance(values.get(size), yaml.MappingNode) for size in "MNK"):
            yield from self._data_frame(values, shared)
            return
        groups = _groups(values)
        for own in self._sweep(node, {n: v for n, v in values.items() if n not in groups}):
            entry = self._entry(node, shared, own)
            if not groups:
                yield entry
            for name, group in groups.items():
                label = f"{entry.fields.get('name', '')} {'' if name.lower() in _LISTS else name}"
                yield from self.entries(group, entry.fields | {"name": label.strip()})

    def _data_frame(self, columns: Nodes, shared: Fields) -> Iterator[Entry]:
        """As pandas writes JSON by default: each column maps the rows' labels to its cells."""
        rows: dict[str, Nodes] = {}
        for name, column in columns.items():
            if not isinstance(column, yaml.MappingNode):
                raise InputError(f"{self._where(column)}: {name} is no column, as M, N and K are")
            for label, cell in column.value:
                rows.setdefault(label.value, {})[name] = cell
        for row in rows.values():
            first = next(iter(row.values()))
            yield self._entry(first, shared, ((name, _text(cell)) for name, cell in row.items()))

    def _sweep(self, node: yaml.Node, values: Nodes) -> list[list[tuple[str, str]]]:
        """The fields once for each value of the size that is given as a list, if one is."""
        swept = [name for name, value in values.items() if _is_numbers(value)]
        if len(swept) > 1:
            raise InputError(
                f"{self._where(node)}: {' and '.join(swept)} are lists, which could be paired or "
                "crossed; give a list for one size only"
            )
        for name, value in values.items():
            is_several = name not in swept and not isinstance(value, yaml.ScalarNode)
            if is_several and value.value and field_name(name) in _GROUP_SETTINGS:
                raise InputError(f"{self._where(value)}: {name} can have only one value")
        fixed = [(name, _text(value)) for name, value in values.items() if name not in swept]
        steps = [(name, size) for name in swept for size in _numbers(values[name])]
        return [[*fixed, step] for step in steps] or [fixed]

    def _entry(self, node: yaml.Node, shared: Fields, pairs: Iterable[tuple[str, str]]) -> Entry:
        entry = entry_of(self._where(node), pairs)
        return Entry(entry.where, shared | entry.fields)


def _groups(values: Nodes) -> Nodes:
    """The fields that hold shapes, rather than a size, the values of a size, or a remark."""
    gemm_sizes = {*map(field_name, values)} & {"M", "N", "K"}
    numbers = {field_name(name) for name, value in values.items() if _text(value).isdigit()}
    has_sizes = bool(gemm_sizes or numbers - {"name", "count", "bias"})

    def is_group(name: str, value: yaml.Node) -> bool:
        if isinstance(value, yaml.ScalarNode):
            return field_name(name) not in ("name", "shape") and bool(
                _TYPED_SHAPE.match(value.value)
            )
        if name.lower() in _LISTS:
            return True
        return not has_sizes if _is_numbers(value) else bool(value.value) and len(gemm_sizes) < 3

    return {name: value for name, value in values.items() if is_group(name, value)}


def _numbers(node: yaml.Node) -> list[str]:
    return [item.value for item in node.value]


def _is_numbers(node: yaml.Node) -> bool:
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    return bool(items) and all(re.fullmatch(r"[-\d,. _]+", _text(item)) for item in items)


def _text(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) and node.tag != _NULL else ""


_SIZE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_PAIR = r"[^\W\d]\w* *= *[\w.]+(?:,\d{3}\b)*"
_TYPED = re.compile(
    rf"(?<![\w.-])(?:{_SIZE}(?: *{TIMES} *{_SIZE}){{2}}|{_PAIR}(?:[,;\s]+{_PAIR})*)(?![\w.])"
)
_LOOKS_LIKE_SIZES = re.compile(rf"\d *{TIMES} *\d+ *{TIMES}|(?<!\w){_SIZE} *{TIMES} *{_SIZE}\b|=")
_ENDS_IN_A_NUMBER = re.compile(r"(^|[,;\t])\s*\d+$")
_AROUND_A_NAME = " \t,;:|\"'()"
_LONGEST_LINE = 1000


def is_typed(source: Source) -> bool:
    lines = (line[:_LONGEST_LINE] for _, line in itertools.islice(source.lines(), 50))
    # In YAML, a shape that is alone on its line is indented, within brackets.
    may_indent = not is_yaml(source)
    return any(
        _TYPED.search(line)
        for line in lines
        if not YAML_LINE.match(line) and (may_indent or not line[0].isspace())
    )


def typed_entries(source: Source) -> Iterator[Entry]:
    """Lines above the first shape are a title."""
    has_begun = False
    for number, line in source.lines():
        where, match = f"{source.path}, line {number}", _TYPED.search(line[:_LONGEST_LINE])
        name = (line.replace(match[0], " ", 1) if match else line).strip(_AROUND_A_NAME)
        if match and not _LOOKS_LIKE_SIZES.search(name) and not _ENDS_IN_A_NUMBER.search(name):
            has_begun = True
            yield entry_of(where, [("shape", match[0]), *_name_and_dtype(name)])
        elif has_begun or match or re.match(rf"\s*\d+ *{TIMES}", line):
            raise InputError(f"{where}: {line.strip()[:60]!r} is not one shape, such as 16x64x32")


def _name_and_dtype(text: str) -> Iterator[tuple[str, str]]:
    for word in filter(library_name, re.findall(r"[\w.]+", text)):
        if re.search(r"\d", word):  # A name may well hold the word `half`.
            text = re.sub(rf"\b{re.escape(word)}\b", "", text).strip(_AROUND_A_NAME)
            yield "dtype", word
    if text:
        yield "name", text


MAX_CELLS = 2_000_000

_WORDS: dict[str, IsWord] = {
    "name": lambda cell: False,
    "dtype": library_name,
    "outdtype": library_name,
    "quant": re.compile(r"(?i)(mx|nv)?(fp|int)[48](_\w+)?").fullmatch,
    "layout": re.compile(r"(?i)[nt]{2}").fullmatch,
    "bias": re.compile(r"(?i)true|false|yes|no").fullmatch,
    "activation": re.compile(r"(?i)relu|gelu|swish|clamp|sigmoid").fullmatch,
}
"""The fields of text, each with a test for the words that would be out of place in a name."""
_NO_HEADER = re.compile(r"(-|=|[^:]+:)( .*)?")
"""The beginning of a line of YAML, or a part of a typed shape."""


def gemm_header(source: Source) -> Header | None:
    return find_header(source.text, names_a_gemm)


def is_delimited(source: Source) -> bool:
    """Whether it begins as a table of any sizes does, and as no log is likely to."""
    header = find_header(source.head, _are_identifiers)
    return header is not None and header.delimiter in header.text.replace(" ", "")


def table_entries(source: Source) -> Iterator[Entry]:
    path, text = source.path, source.text
    header = gemm_header(source) or find_header(text, _are_identifiers)
    if header is None:
        raise InputError(f"{path}: found no header row with the names of the sizes, such as M,N,K")
    table = Table(
        path, text, header, MAX_CELLS, ("m", "n", "k"), lambda n: _WORDS.get(field_name(n))
    )
    for line, cells in table:
        yield entry_of(f"{path}, line {line}", zip(table.names, cells, strict=True))


def names_a_gemm(names: list[str]) -> bool:
    fields = {*map(field_name, names)}
    if _NO_HEADER.fullmatch(names[0]) or fields & {"x", "X", "="}:  # M x N x K is a title.
        return False
    has_whole = "shape" in fields and bool(fields & {"name", "count", "dtype", "layout", "bias"})
    return has_whole or fields >= {"M", "N", "K"}


def _are_identifiers(names: list[str]) -> bool:
    return all(map(str.isidentifier, names))


RESULTS = ("libtype", "kernelid", "kernelname")
"""Columns that mark a tuned table. Its other unknown ones are measurements."""

_TABLE_NAME = re.compile(r"(?i)(?<![a-z\d])a\d+w[468]_.*(gemm|tuned)|(gemm|tuned).*_a\d+w[468]")
_QUANTS = {
    r"a4w4|f4gemm": "mxfp4",
    r"a8w8.*mx(scale|fp8)": "mxfp8",
    r"a8w8.*blockscale|fp8gemm.*blockscale": "fp8_128x128",
    r"a8w8.*batched|asm_a8w8|i8gemm": "int8",
}
"""By the name of a kernel or of the file, which is all that aiter itself goes by."""
_BY_WEIGHTS = {"f8_r": "fp8_row", "f8_fnuz_r": "fp8_row", "i8_r": "int8", "f4_r": "mxfp4"}


def quantisation(row: Mapping[str, str], file_name: str) -> dict[str, object]:
    """Options for `gemm_from`, or none for a row of 16-bit operands."""
    names = f"{row.get('kernelname', '') if 'kernelid' in row else ''} {_table_name(file_name)}"
    quant = _quant_in(names)
    if weights := row.get("q_dtype_w"):
        datatype = library_name(weights) or weights
        if datatype not in _BY_WEIGHTS:
            raise InputError(f"q_dtype_w cannot be {weights!r}")
        is_finer = quant in ("mxfp8", "fp8_128x128") and datatype != "i8_r"
        options = quant_options(quant if quant and is_finer else _BY_WEIGHTS[datatype])
        return options | {"a_type": datatype, "b_type": row.get("q_dtype_a", datatype)}
    if quant:
        return quant_options(quant)
    is_untyped = "kernelid" in row and "dtype" not in row and not names.startswith("bf16")
    if is_untyped or _table_name(file_name):
        raise InputError("aiter's table does not tell the types; add a column quant or q_dtype_w")
    return {}


@lru_cache
def _table_name(file_name: str) -> str:
    """The name, if it is that of a quantised table."""
    return file_name if _TABLE_NAME.search(file_name) else ""


@lru_cache(maxsize=2**10)
def _quant_in(names: str) -> str | None:
    return next((quant for mark, quant in _QUANTS.items() if re.search(mark, names.lower())), None)


_SYNONYMS = {
    **dict.fromkeys(["b", "batch_count", "batch_size"], "batch"),
    "precision": "dtype",
    "activation_type": "activation",
    "scale_ab": "scaleab",
    "kernel_name": "kernelname",
    "kernel_id": "kernelid",
}
_SETTINGS = (
    *("batch", "bias", "dtype", "outdtype", "layout", "quant", "alpha", "beta", "activation"),
    *("scaleab", "bpreshuffle", "q_dtype_w", "q_dtype_a"),
)
_READ = {"name", "m", "n", "k", "count", "libtype", "solidx", *_SETTINGS}
_OF_THE_KIND = {*_SETTINGS, "kernelid", "kernelname"}
_ACTIVATIONS = ("none", "relu", "gelu", "swish", "clamp", "sigmoid")
_CHANGES_THE_GEMM = re.compile(
    r"(is_)?trans(pose)?d?_?[abwx]?|[ab]_trans.*|op_?[ab]|ld[a-e]|stride.*|.*layout.*|(.*_)?bias_.*"
    r"|.*dtype.*|([a-dwx]|compute|q)_?type|.*quant(i[sz].*|_.*)?|scale_?[a-d]|scal(e|ing)(_.*)?"
    r"|epilogue|.*shuffled?|swizzle.*|group(s|_size)|(num_)?experts?|top_?k|batch(es|ed)"
)
_UNSET = ("false", "no", "none", "0", "-")


def listed_demands(
    entries: Sequence[Entry], path: Path, defaults: Mapping[str, str]
) -> list[Demand]:
    """`defaults` serve the entries that name no dtype or layout."""
    demands = [_located(entry, defaults, path.name) for entry in entries]
    names = {name: None for entry in entries for name, text in entry.fields.items() if text}
    columns = {name: _column(name) for name in names}
    if {"lda", *RESULTS}.isdisjoint(columns.values()):  # The rest of a tool's are results.
        for name in (name for name, column in columns.items() if column not in _READ):
            match = closest(columns[name], _READ, 0.7)
            warn(f"{path}: column {name} is ignored" + (f"; did you mean {match}?" * bool(match)))
    return demands


def typed_demand(entry: Entry, defaults: Mapping[str, str]) -> Demand:
    """A shape from the command line, where an unknown name can only be a typo."""
    if unknown_names := [name for name in entry.fields if _column(name) not in _READ]:
        raise InputError(
            unknown("size", unknown_names[0], ["M", "N", "K", "batch", "bias", "count"])
        )
    return _located(entry, defaults)


@lru_cache(maxsize=2**13)
def _column(name: str) -> str:
    plain = name.lower().replace(" ", "_")
    return _SYNONYMS.get(plain, plain)


def _located(entry: Entry, defaults: Mapping[str, str], file_name: str = "") -> Demand:
    row = {_column(name): text for name, text in entry.fields.items()}
    try:
        if len(row) < len(entry.fields):
            ((repeated, _),) = Counter(map(_column, entry.fields)).most_common(1)
            raise InputError(f"{repeated} is given twice")
        row = {column: text for column, text in row.items() if text}
        if entry.fields.keys() >= {"transA", "transB"} and ("lda" in row or "a_type" in row):
            return _library_demand(entry.fields, defaults.get("dtype"))
        for column in sorted(row.keys() - _READ):
            _require_harmless(column, row[column])
        is_untyped = not ("dtype" in row or "quant" in row or "dtype" in defaults)
        return demand_of({**defaults, **row}, file_name * is_untyped)
    except InputError as error:
        raise InputError(f"{entry.where}: {error}") from None


@lru_cache(maxsize=2**12)
def _require_harmless(column: str, text: str) -> None:
    """Refuse an unknown column if the GEMM would be another without it."""
    is_a_type = library_name(text) and column != "kernelname" and not column.startswith("note")
    if is_a_type or (_CHANGES_THE_GEMM.fullmatch(column) and text.lower() not in _UNSET):
        raise InputError(
            f"column {column} would change the GEMM, but is not read; remove it, or say it with "
            "dtype, outdtype, quant, layout, bias or batch"
        )


def _library_demand(fields: Mapping[str, str], dtype: str | None) -> Demand:
    """A profile or a bench's results, saved again as a table or as plain YAML."""
    row = {"call_count" if name == "count" else name: text for name, text in fields.items() if text}
    if precision := row.get("precision") or row.get("dtype") or row.get("d_type") or dtype:
        row["precision"] = precision
    if "rocblas_function" in row:
        return rocblas.rocblas_demand_from(row)
    if not precision:
        raise InputError("the row names no type; add a column dtype, or give --dtype")
    kept = ("precision", "call_count", "solution_index", "swizzleA", "swizzleB")
    if row.get("batch_count", "1") == "1":
        row = {name: text for name, text in row.items() if "stride" not in name}
    return demand_from(
        {n: text for n, text in row.items() if GEMM_COLUMNS.fullmatch(n) or n in kept}
    )


def demand_of(row: Mapping[str, str], file_name: str = "") -> Demand:
    """A row's GEMM. Its columns are in lower case."""
    M, N, K = [parse_size(row.get(size, ""), size.upper()) for size in "mnk"]
    count = parse_size(row["count"], "count") if "count" in row else 1
    kind = _kind(tuple(cell for cell in row.items() if cell[0] in _OF_THE_KIND), file_name)
    index = _solution_index(row)
    ran = Counter({index: count} if index is not None else None)
    return Demand(kind.resized(M, N, K), count, ran, name=row.get("name", ""))


@lru_cache(maxsize=2**10)
def _kind(cells: tuple[tuple[str, str], ...], file_name: str) -> Gemm:
    """A GEMM of no particular size. Even a long list has few kinds."""
    row = dict(cells)
    batch = parse_size(row.get("batch", "1"), "batch")
    dtype, layout = row.get("dtype", "bf16"), row.get("layout", "NT")
    return torch_gemm(1, 1, 1, dtype, layout, batch_count=batch, **_options(row, file_name))


def _options(row: Mapping[str, str], file_name: str) -> dict[str, object]:
    options: dict[str, object] = {name: row[name] for name in ("alpha", "beta") if name in row}
    for column, option in (("bias", "bias_vector"), ("bpreshuffle", "swizzleA")):
        if column in row:
            options[option] = parse_switch(row[column], column)
    if parse_switch(row.get("scaleab", ""), "scaleab"):
        options |= {"scaleA": 1, "scaleB": 1}
    if "outdtype" in row:
        options |= {"c_type": row["outdtype"], "d_type": row["outdtype"]}
    if "activation" in row:
        if (activation := row["activation"].lower()) not in _ACTIVATIONS:
            raise InputError(unknown("activation", activation, _ACTIVATIONS))
        options["activation_type"] = activation
    if "quant" in row:
        return options | quant_options(row["quant"])
    return options | quantisation(row, file_name)


def _solution_index(row: Mapping[str, str]) -> int | None:
    if not row.get("solidx") or parse_keyword(row.get("libtype", "")) != "hipblaslt":
        return None
    index = parse_value(row["solidx"])  # pandas writes 7.0 in a column that has a blank.
    if type(index) is not int:
        index = parse_size(row["solidx"], "solidx")
    return None if index == -1 else index
