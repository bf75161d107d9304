"""Reading a list of shapes of any kind. The kind is told by content, never by name."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from autotune.errors import InputError
from autotune.files.delimited import split_rows
from autotune.files.text import read_head, read_text
from autotune.files.yaml_nodes import compose, errors_located
from autotune.inputs.entry import TIMES, Entry, entry_of, field_name
from autotune.inputs.models.config import ModelConfig
from autotune.inputs.models.entries import Serving
from autotune.inputs.nested_lists import model_in, nested_entries

MAX_BYTES = 8 * 2**20
MAX_SHAPES = 50_000

Kind = Literal["table", "lines", "nested"]

_SIZE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_PAIR = r"[^\W\d]\w* *= *[\w.]+(?:,\d{3}\b)*"
_TYPED = re.compile(
    rf"(?<![\w.-])(?:{_SIZE}(?: *{TIMES} *{_SIZE}){{2}}|{_PAIR}(?:[,;\s]+{_PAIR})*)(?![\w.])"
)
_LOOKS_LIKE_SIZES = re.compile(rf"\d *{TIMES} *\d+ *{TIMES}|(?<!\w){_SIZE} *{TIMES} *{_SIZE}\b|=")
_YAML_LINE = re.compile(r"\s*(?:-(?:\s|$)|---|[^:,;]+:(?:\s|$))")
_LONGEST_LINE = 1000


def read_model(path: Path) -> ModelConfig | None:
    """None for any other file, however large."""
    _, first_line = next(_content(read_head(path)), (0, ""))
    if not first_line.lstrip().startswith("{"):
        return None
    text = _read(path)
    with errors_located(path):
        root = compose(text)
    return model_in(path, root)


def _read(path: Path) -> str:
    return re.sub(r"(?m)^ *//", "# ", read_text(path, MAX_BYTES))  # A comment, as in JSONC.


def read_entries(path: Path, serving: Serving) -> list[Entry]:
    text = _read(path)
    kind = kind_of(text)
    if kind == "nested":
        found = nested_entries(path, text, serving)
    else:
        found = _line_entries(path, text) if kind == "lines" else _table_entries(path, text)
    entries = list(itertools.islice(found, MAX_SHAPES + 1))
    if len(entries) > MAX_SHAPES:
        raise InputError(f"{path} lists more than the limit of {MAX_SHAPES:,} shapes")
    if not entries:
        raise InputError(f"{path} lists no shapes")
    return entries


def kind_of(text: str) -> Kind | None:
    """None if its first lines are like no list of GEMMs. It may still be a table of other sizes."""
    lines = [line[:_LONGEST_LINE] for _, line in itertools.islice(_content(text), 50)]
    if lines and re.match(r'\s*(?:\{|\[\s*(?:$|[\[\]{"\']|\d+ *[,xX]))', lines[0]):
        return "nested"
    plain = [line for line in lines if not _YAML_LINE.match(line)]
    if any(_names_a_gemm(re.split(r"[\s,;|\"]+", line.strip())) for line in plain):
        return "table"
    is_yaml = bool(lines and _YAML_LINE.match(lines[0]))
    # In YAML, a shape that is alone on its line is indented, within brackets.
    if any(_TYPED.search(line) for line in plain if not (is_yaml and line[0].isspace())):
        return "lines"
    return "nested" if is_yaml else None


def _content(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := re.sub(r"(^|\s)#.*|^ *//.*", "", line).rstrip()).strip(",;"):
            yield number, line


def _names_a_gemm(cells: list[str]) -> bool:
    names = {*map(field_name, filter(None, cells))}
    is_title = bool(names & {"x", "X"})  # M x N x K
    has_whole = "shape" in names and bool(names & {"name", "count", "dtype", "layout", "bias"})
    return has_whole or (names >= {"M", "N", "K"} and not is_title)


def _table_entries(path: Path, text: str) -> Iterator[Entry]:
    def is_header(cells: list[str]) -> bool:
        return _names_a_gemm(cells) or all(cell.isidentifier() for cell in cells)

    header, rows = split_rows(path, text, is_header, "the names of the sizes, such as M,N,K")
    for line, cells in rows:
        yield entry_of(f"{path}, line {line}", zip(header, cells, strict=True))


def _line_entries(path: Path, text: str) -> Iterator[Entry]:
    """One typed shape to a line, perhaps with a name. Lines above the first are a title."""
    has_begun = False
    for number, line in _content(text):
        where, match = f"{path}, line {number}", _TYPED.search(line[:_LONGEST_LINE])
        name = (line.replace(match[0], " ", 1) if match else line).strip(" \t,;:|\"'()")
        if (
            match
            and not _LOOKS_LIKE_SIZES.search(name)
            and not re.search(r"(^|[,;\t])\s*\d+$", name)
        ):
            has_begun = True
            yield entry_of(where, [("shape", match[0]), *[("name", name)] * bool(name)])
        elif has_begun or match or re.match(rf"\s*\d+ *{TIMES}", line):
            raise InputError(f"{where}: {line.strip()[:60]!r} is not one shape, such as 16x64x32")
