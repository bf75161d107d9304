"""A table: records in one file, to commit and ship. They are encoded and decoded one at a time."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, to_builtins

from autotune.errors import InputError, StoreError, warn
from autotune.files.text import read_bytes
from autotune.files.writing import locked, version_of, write_atomically
from autotune.space.values import Data
from autotune.store import codec
from autotune.store.records import Record
from autotune.store.summary import Summary, summary_of

MAX_TABLE_BYTES = 2**30

_INDENT = " " * 4


class _File(Struct):
    records: list[Raw]


class Table(Mapping[str, Record]):
    """Records by problem id. It holds their text, which takes less memory than they do."""

    def __init__(self) -> None:
        self._texts: dict[str, Raw] = {}
        self._summaries: dict[str, Summary] = {}

    def add(self, text: Raw) -> None:
        record = codec.decode(text, Record)
        key = record.problem.id
        self._texts[key], self._summaries[key] = text, summary_of(record, partial(self.get, key))

    def summaries(self, kernel: str) -> list[Summary]:
        return [each for each in self._summaries.values() if each.problem.kernel == kernel]

    def all_but(self, keys: Container[str]) -> Iterator[Data]:
        """As plain data, which keeps any field that a later release has added."""
        return (codec.decode(text, dict) for key, text in self._texts.items() if key not in keys)

    def __getitem__(self, key: str) -> Record:
        return codec.decode(self._texts[key], Record)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def table_text(records: Iterable[Record | Data]) -> Iterator[str]:
    """A table in pieces. It fails rather than grow too large to be read."""
    size = 0
    for piece in _pieces(records):
        if (size := size + len(piece)) > MAX_TABLE_BYTES:
            raise InputError(
                f"the table would be {codec.larger_than(MAX_TABLE_BYTES)}; "
                "export each kernel or --shape to a file of its own"
            )
        yield piece


def _pieces(records: Iterable[Record | Data]) -> Iterator[str]:
    yield codec.OPENING + '  "records": ['
    for place, record in enumerate(records):
        yield "," * bool(place) + f"\n{_INDENT}{codec.layout(to_builtins(record), _INDENT)}"
    yield "\n  ]\n}\n"


def add_to_table(path: Path, records: Iterable[Record]) -> tuple[int, int]:
    """Returns the number of these records, and of those that only the table held.

    Where both have a winner, the table takes the new one. An absent or empty file is begun.
    """
    added: set[str] = set()

    def joined(table: Table) -> Iterator[Record | Data]:
        for record in records:
            added.add(record.problem.id)
            if held := table.get(record.problem.id):
                held.merge(record)
            yield held or record
        yield from table.all_but(added)

    with locked(path):
        table = read_whole_table(path) if path.is_file() and path.stat().st_size else Table()
        write_atomically(path, table_text(joined(table)))
    return len(added), len(table.keys() - added)


def read_table(path: Path) -> Table:
    """A damaged record is left out with a warning, unless all are damaged."""
    return _read(path, version_of(path), may_leave_out=True)


def read_whole_table(path: Path) -> Table:
    """For writing it again, which would lose whatever could not be read."""
    return _read(path, version_of(path), may_leave_out=False)


@lru_cache(maxsize=1)
def _read(path: Path, version: object, may_leave_out: bool) -> Table:
    file = codec.parse_file(path, read_bytes(path, MAX_TABLE_BYTES), _File, _keep_as_text)
    table, damaged, first_fault = Table(), 0, ""
    for number, text in enumerate(file.records, 1):
        try:
            with codec.damage_named(f"record {number} of {path}"):
                table.add(text)
        except StoreError as error:
            damaged, first_fault = damaged + 1, first_fault or str(error)
    if damaged and not table:
        raise StoreError(first_fault)
    if damaged and not may_leave_out:
        raise StoreError(f"{first_fault}; writing the table would lose its damaged records")
    if damaged:
        warn(f"{first_fault}; {damaged} of its {len(file.records)} records are left out")
    return table


def _keep_as_text(parsed: dict[str, Any]) -> object:
    is_record = isinstance(problem := parsed.get("problem"), dict) and "kernel" in problem
    return Raw(json.dumps(parsed).encode()) if is_record else parsed
