"""Shapes in a table, with a column for each field."""

import re
from collections.abc import Iterator

from autotune.errors import InputError
from autotune.files.headers import Header, find_header
from autotune.files.tables import IsWord, Table
from autotune.inputs.datatypes import library_name
from autotune.inputs.entry import Entry, entry_of, field_name
from autotune.inputs.source import Source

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


def entries(source: Source) -> Iterator[Entry]:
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
