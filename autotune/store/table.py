"""A table: records in one file, to commit and ship."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from autotune.store.codec import read_file, write_file
from autotune.store.records import Record


class _Table(Struct):
    records: list[Record]


def write_table(path: Path, records: Iterable[Record]) -> None:
    write_file(path, _Table(list(records)))


def read_table(path: Path) -> Mapping[str, Record]:
    """A table's records by problem id. They are shared between callers, so none may be edited."""
    return _parsed(path, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=4)
def _parsed(path: Path, modified: int) -> Mapping[str, Record]:
    return {record.problem.id: record for record in read_file(path, _Table).records}
