"""Tables: records in one file, to commit and ship."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from autotune.errors import StoreError
from autotune.files.text import read_text, write_atomically
from autotune.store.records import Record, dumps, loads


def write_table(path: Path, records: Iterable[Record]) -> None:
    write_atomically(path, dumps({"records": list(records)}))


def read_table(path: Path) -> Mapping[str, Record]:
    """A table's records by problem id. They are shared between callers, so copy before editing."""
    return _parsed(path, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=4)
def _parsed(path: Path, modified: int) -> Mapping[str, Record]:
    try:
        records: list[Record] = loads(read_text(path), list[Record], "records")
    except StoreError as error:
        raise StoreError(f"cannot use the table {path}: {error}") from None
    return {record.problem.id: record for record in records}
