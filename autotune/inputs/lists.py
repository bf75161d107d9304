"""Readers of the lists that people write: tables, typed shapes, and YAML or JSON.

Each format has a test of whether an `InputFile` has its structure, and a reader that yields rows.
A model's `config.json` comes this way too, since it is told from other JSON only by its keys.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from autotune.errors import InputError
from autotune.files import numbered_lines, open_text, read_text, without_paste_marks
from autotune.inputs.gemm import library_type_name
from autotune.inputs.model_weights import MODEL_KEYS, ModelConfig
from autotune.inputs.models import model_rows
from autotune.inputs.rows import TIMES, ReadOptions, ShapeRow, field_name, row_of, typed_pairs
from autotune.tables import TextTable, find_header
from autotune.yaml_files import MAX_VALUES, compose, construct, errors_located, line_of

MAX_LIST_BYTES = 8 * 2**20
MAX_CELLS = 2_000_000

_HEAD_LENGTH = 2**16
_LONGEST_LINE = 1000
_LINE_COMMENT = re.compile(r"(^|\s)#.*")
_COMMENT_IN_ANY_FORMAT = re.compile(r'(?m)^[ \t]*(#|//).*|[ \t]#[^"\n]{0,1000}$')


@dataclass
class InputFile:
    """A file whose format is not yet known. Its parts are read when first asked for."""

    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)

    @cached_property
    def head(self) -> str:
        """Enough of a file of any size to tell its format, without the comments."""
        head = ""
        with open_text(self.path) as file:
            for _ in range(MAX_LIST_BYTES // _HEAD_LENGTH):
                piece = file.read(_HEAD_LENGTH) + file.readline(_HEAD_LENGTH)
                head += _COMMENT_IN_ANY_FORMAT.sub("", without_paste_marks(piece))
                if not piece or len(head) >= _HEAD_LENGTH:
                    break
        return head

    def shows(self, pattern: str) -> bool:
        return re.search(pattern, self.head, re.MULTILINE) is not None

    @cached_property
    def text(self) -> str:
        """The whole of a list, with `//` comments turned into `#` comments."""
        return re.sub(r"(?m)^ *//", "# ", read_text(self.path, MAX_LIST_BYTES))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the numbered lines of `text`, without comments and blanks."""
        for number, line in numbered_lines(self.text):
            if (line := _LINE_COMMENT.sub("", line).rstrip()).strip(",;"):
                yield number, line


# Tables

_TEXT_FIELDS: dict[str, Callable[[str], object]] = {
    "name": lambda cell: False,
    "dtype": library_type_name,
    "outdtype": library_type_name,
    "quant": re.compile(r"(?i)(mx|nv)?(fp|int)[48](_\w+)?").fullmatch,
    "layout": re.compile(r"(?i)[nt]{2}").fullmatch,
    "bias": re.compile(r"(?i)true|false|yes|no").fullmatch,
    "activation": re.compile(r"(?i)relu|gelu|swish|clamp|sigmoid").fullmatch,
}
"""Each field that holds text, with a test for the words that belong in it and in no name."""
_YAML_OR_TYPED_CELL = re.compile(r"(-|=|[^:]+:)( .*)?")


def has_gemm_header(file: InputFile) -> bool:
    return find_header(file.text, _names_a_gemm) is not None


def table_rows(file: InputFile) -> Iterator[ShapeRow]:
    is_header = _names_a_gemm if has_gemm_header(file) else _are_identifiers
    wanted = "the names of the sizes, such as M,N,K"
    table = TextTable(file.path, file.text, is_header, wanted, MAX_CELLS, {*"mnk"}, _word_test)
    for line, cells in table:
        yield row_of(f"{file.path}, line {line}", cells.items())


def _word_test(column: str) -> Callable[[str], object] | None:
    return _TEXT_FIELDS.get(field_name(column))


def _names_a_gemm(names: list[str]) -> bool:
    fields = set(map(field_name, names))
    if _YAML_OR_TYPED_CELL.fullmatch(names[0]) or fields & {"x", "X", "="}:  # M x N x K is a title.
        return False
    has_shape = "shape" in fields and bool(fields & {"name", "count", "dtype", "layout", "bias"})
    return has_shape or fields >= {"M", "N", "K"}


def _are_identifiers(names: list[str]) -> bool:
    return all(map(str.isidentifier, names))


# Shapes typed one to a line

_SIZE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_PAIR = r"[^\W\d]\w* *= *[\w.]+(?:,\d{3}\b)*"
_TYPED_SHAPE = re.compile(
    rf"(?<![\w.-])(?:{_SIZE}(?: *{TIMES} *{_SIZE}){{2}}|{_PAIR}(?:[,;\s]+{_PAIR})*)(?![\w.])"
)
_NOT_A_NAME = re.compile(
    rf"\d *{TIMES} *\d+ *{TIMES}|(?<!\w){_SIZE} *{TIMES} *{_SIZE}\b|="  # More sizes.
    r"|(^|[,;\t])\s*\d+$"  # A number that may be a count.
)
_AROUND_A_NAME = " \t,;:|\"'()"


def is_typed(file: InputFile) -> bool:
    lines = (line[:_LONGEST_LINE] for _, line in itertools.islice(file.lines(), 50))
    # In YAML, a shape that is alone on its line is indented, within brackets.
    may_indent = not is_yaml(file)
    return any(
        _TYPED_SHAPE.search(line)
        for line in lines
        if not _YAML_LINE.match(line) and (may_indent or not line[0].isspace())
    )


def typed_rows(file: InputFile) -> Iterator[ShapeRow]:
    """Yield a row for each line. The lines above the first shape are a title."""
    has_begun = False
    for number, line in file.lines():
        where, match = f"{file.path}, line {number}", _TYPED_SHAPE.search(line[:_LONGEST_LINE])
        rest = (line.replace(match[0], " ", 1) if match else line).strip(_AROUND_A_NAME)
        if match and not _NOT_A_NAME.search(rest):
            has_begun = True
            yield row_of(where, [("shape", match[0]), *_name_and_dtype(rest)])
        elif has_begun or match or re.match(rf"\s*\d+ *{TIMES}", line):
            raise InputError(f"{where}: {line.strip()[:60]!r} is not one shape, such as 16x64x32")


def _name_and_dtype(text: str) -> Iterator[tuple[str, str]]:
    for word in filter(library_type_name, re.findall(r"[\w.]+", text)):
        if re.search(r"\d", word):  # A name may well hold the word `half`.
            text = re.sub(rf"\b{re.escape(word)}\b", "", text).strip(_AROUND_A_NAME)
            yield "dtype", word
    if text:
        yield "name", text


# YAML and JSON

_Nodes = dict[str, yaml.Node]

_YAML_LINE = re.compile(r"\s*(?:-(?:\s|$)|---|[^:,;]+:(?:\s|$))")
_LIST_KEYS = ("shape", "shapes", "gemms", "problems")
_SINGLE_FIELDS = ("M", "N", "K", "count", "batch", "dtype", "outdtype", "quant", "layout", "bias")
_BEGINS_A_SHAPE = re.compile(rf"[\d,.]+ *{TIMES} *[\d,.]+ *{TIMES}|\w+ *=")


def is_yaml(file: InputFile) -> bool:
    _, first_line = next(file.lines(), (0, ""))
    return bool(_YAML_LINE.match(first_line[:_LONGEST_LINE]))


def nested_rows(file: InputFile) -> Iterator[ShapeRow]:
    document = _parse_document(file)
    if isinstance(document, ModelConfig):
        yield from model_rows(document, file.options)
    elif document is not None:
        yield from _NestedList(file.path).rows(document, {})


def read_model(path: Path) -> ModelConfig | None:
    """Return a model's config, or None for any other file, however large."""
    file = InputFile(path)
    document = _parse_document(file) if file.shows(r"\A\s*\{") else None
    return document if isinstance(document, ModelConfig) else None


def _parse_document(file: InputFile) -> ModelConfig | yaml.Node | None:
    text = file.text
    if re.match(r"\s*\{.*\} *\n\s*\{", file.head):  # JSON Lines become the items of a list.
        text = re.sub(r"(?m)^ *\{", "- {", text)
    with errors_located(file.path):
        root = compose(text)
        keys = {key.value for key, _ in root.value} if isinstance(root, yaml.MappingNode) else set()
        return ModelConfig(file.path, construct(root)) if keys & MODEL_KEYS else root


class _NestedList:
    """Walks a document for its shapes. `shared` is the fields that stand beside a node's list."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._visits = itertools.count(1)

    def rows(self, node: yaml.Node, shared: dict[str, str]) -> Iterator[ShapeRow]:
        if next(self._visits) > MAX_VALUES:  # Nested sweeps multiply.
            raise InputError(f"{self._path} expands to more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            yield from self._mapping_rows(node, shared)
        elif sizes := _numbers_in(node):
            if len(sizes) != 3:
                raise InputError(f"{self._where(node)}: {len(sizes)} numbers are not [M, N, K]")
            yield self._row(node, shared, zip("MNK", sizes, strict=True))
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from self.rows(item, shared)
        elif text := _text_of(node):
            yield self._row(node, shared, typed_pairs(text, self._where(node)))

    def _mapping_rows(self, node: yaml.MappingNode, shared: dict[str, str]) -> Iterator[ShapeRow]:
        """A mapping is one shape, or else holds named groups that share its other fields."""
        if any(key.value == "<<" for key, _ in node.value):
            with errors_located(self._path):
                yaml.constructor.SafeConstructor().flatten_mapping(node)
        values = {key.value: value for key, value in node.value}
        are_columns = all(isinstance(value, yaml.MappingNode) for value in values.values())
        if are_columns and values.keys() >= {*"MNK"}:
            yield from (self._row(node, shared, pairs) for pairs in _data_frame_rows(values))
            return
        groups = _groups_among(values)
        own = {name: value for name, value in values.items() if name not in groups}
        for pairs in self._sweep(node, own):
            row = self._row(node, shared, pairs)
            if not groups:
                yield row
            for name, group in groups.items():
                label = f"{row.fields.get('name', '')} {'' if name.lower() in _LIST_KEYS else name}"
                yield from self.rows(group, row.fields | {"name": label.strip()})

    def _sweep(self, node: yaml.Node, values: _Nodes) -> list[list[tuple[str, str]]]:
        """Return the fields once for each value of the size that is a list, if one is."""
        swept = [name for name, value in values.items() if _numbers_in(value)]
        if len(swept) > 1:
            raise InputError(
                f"{self._where(node)}: {' and '.join(swept)} are lists, which could be paired or "
                "crossed; give a list for one size only"
            )
        for name, value in values.items():
            is_several = name not in swept and not isinstance(value, yaml.ScalarNode)
            if is_several and value.value and field_name(name) in _SINGLE_FIELDS:
                raise InputError(f"{self._where(value)}: {name} can have only one value")
        fixed = [(name, _text_of(value)) for name, value in values.items() if name not in swept]
        steps = [(name, size) for name in swept for size in _numbers_in(values[name])]
        return [[*fixed, step] for step in steps] or [fixed]

    def _row(
        self, node: yaml.Node, shared: dict[str, str], pairs: Iterable[tuple[str, str]]
    ) -> ShapeRow:
        row = row_of(self._where(node), pairs)
        return ShapeRow(row.where, shared | row.fields)

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {line_of(node)}"


def _data_frame_rows(columns: _Nodes) -> Iterable[list[tuple[str, str]]]:
    """Read JSON as pandas writes it: each column maps the rows' labels to its cells."""
    rows: dict[str, list[tuple[str, str]]] = {}
    for name, column in columns.items():
        for label, cell in column.value:
            rows.setdefault(label.value, []).append((name, _text_of(cell)))
    return rows.values()


def _groups_among(values: _Nodes) -> _Nodes:
    """Return the fields that hold shapes, and not a size, the values of a size, or a remark."""
    gemm_sizes = set(map(field_name, values)) & {"M", "N", "K"}
    numbers = {field_name(name) for name, value in values.items() if _text_of(value).isdigit()}
    has_sizes = bool(gemm_sizes or numbers - {"name", "count", "bias"})

    def is_group(name: str, value: yaml.Node) -> bool:
        if isinstance(value, yaml.ScalarNode):
            is_shape = _BEGINS_A_SHAPE.match(value.value) is not None
            return is_shape and field_name(name) not in ("name", "shape")
        if name.lower() in _LIST_KEYS:
            return True
        return not has_sizes if _numbers_in(value) else bool(value.value) and len(gemm_sizes) < 3

    return {name: value for name, value in values.items() if is_group(name, value)}


def _numbers_in(node: yaml.Node) -> list[str]:
    """Return the items of a list that holds only numbers, and nothing for any other node."""
    texts = list(map(_text_of, node.value)) if isinstance(node, yaml.SequenceNode) else []
    return texts if all(re.fullmatch(r"[-\d,. _]+", text) for text in texts) else []


def _text_of(node: yaml.Node) -> str:
    is_text = isinstance(node, yaml.ScalarNode) and node.tag != "tag:yaml.org,2002:null"
    return node.value if is_text else ""
