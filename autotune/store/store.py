"""The store, which is a folder of results; tables, which ship records in one file; their format.

Files are written atomically, and an unreadable one is never overwritten. A store may have a table
behind it, which serves the problems that the folder has no winner for. A table may be large, so its
records are encoded and decoded one at a time.
"""

import itertools
import json
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
from filelock import FileLock
from msgspec import Raw, Struct, to_builtins
from msgspec.structs import replace

from autotune import settings
from autotune.errors import DeviceLost, InputError, StoreError, warn
from autotune.files import file_version, locked, read_bytes, write_atomically
from autotune.fingerprint import digest
from autotune.space.values import Data
from autotune.store.records import (
    Problem,
    Record,
    RecordSummary,
    SearchResult,
    kernel_folder,
    summary_of,
)

FORMAT = 1
_OPENING = f'{{\n  "format": {FORMAT},\n'
MAX_FILE_BYTES = 256 * 2**20
MAX_TABLE_BYTES = 2**30
_MOST_CHECKED = 64
"""How many digests of passed checks a result keeps."""
_INDENT = " " * 4

DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    msgspec.ValidationError,
)
"""What decoding or using a damaged value may raise."""

Content = TypeVar("Content")

_HOLDERS: dict[Path, int] = {}
"""The id of the process that took each lock which is held here. A fork inherits the entries."""


class Stored(Protocol):
    """Anything that the store holds: a record, a race, a comparison and so on."""

    PATTERN: ClassVar[str]
    """Matches the paths of this kind, within the store."""

    @property
    def stem(self) -> str:
        """Its path within the store, less `.json`. It holds a digest of its identity."""

    @property
    def kernel(self) -> str: ...
    def has_sizes(self, sizes: Mapping[str, int]) -> bool: ...


Item = TypeVar("Item", bound=Stored)


class Store:
    def __init__(self, root: Path | None = None, table: Path | None = None) -> None:
        """By default, AUTOTUNE_CACHE_DIR and AUTOTUNE_TABLE name the folder and the table."""
        self.root = settings.cache_dir() if root is None else root
        table = table or settings.table()
        self._table = read_table(table) if table else RecordTable()

    @classmethod
    def of_table(cls, path: Path) -> "Store":
        """Return a store that holds only a table, and cannot be written."""
        return cls(Path(os.devnull), path)

    def find(self, kind: type[Item], stem: str) -> Item | None:
        return self._locate(kind, stem)[1]

    def write(self, item: Stored) -> None:
        path = self._locate(type(item), item.stem)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, item)

    def save(self, item: Stored) -> None:
        """Write an item, and only warn if that fails."""
        with self.failures_warned():
            self.write(item)

    @contextmanager
    def failures_warned(self) -> Iterator[None]:
        """A store that is full or read-only must not stop the work."""
        try:
            yield
        except OSError as error:
            warn(f"results are not being stored in {self.root}: {error.strerror}")
        except StoreError as error:
            warn(f"a result was not stored: {error}")

    def _locate(self, kind: type[Item], stem: str) -> tuple[Path, Item | None]:
        """Find the first of `stem.json`, `stem.1.json` and so on that has the item, or is free."""
        for attempt in itertools.count():
            path = self.root / (f"{stem}.{attempt}.json" if attempt else f"{stem}.json")
            item = read_if_usable(path, kind) if (is_taken := os.path.lexists(path)) else None
            if not is_taken or (item and item.stem == stem):
                break
        return path, item

    def paths(self, pattern: str) -> list[Path]:
        """List matching paths. Links are skipped: their targets are not the store's to delete."""
        paths = [self.root]
        for part in pattern.split("/"):
            paths = [
                path for folder in paths for path in folder.glob(part) if not path.is_symlink()
            ]
        return sorted(paths, key=lambda path: path.parts)

    def select(
        self, kind: type[Item], kernel: str | None = None, sizes: Mapping[str, int] | None = None
    ) -> dict[Path, Item]:
        """Return all that `scan` finds, at once."""
        return dict(self.scan(kind, kernel, sizes))

    def scan(
        self, kind: type[Item], kernel: str | None = None, sizes: Mapping[str, int] | None = None
    ) -> Iterator[tuple[Path, Item]]:
        """Yield the readable items of a kind, or only those of one kernel or with some sizes."""
        pattern = _pattern_of(kernel) if kernel and issubclass(kind, Record) else kind.PATTERN
        for path in self.paths(pattern):
            item = read_if_usable(path, kind)
            if item and kernel in (None, item.kernel) and item.has_sizes(sizes or {}):
                yield path, item

    def delete(self, selected: Mapping[Path, Stored]) -> None:
        """Delete what `select` found. Nothing else is ever deleted."""
        for path, item in selected.items():
            with self.lock(item.problem) if isinstance(item, Record) else ExitStack():
                path.unlink(missing_ok=True)

    @contextmanager
    def lock(self, subject: Problem | str) -> Iterator[None]:
        """Hold a problem or an item's stem, so that processes do its work once and agree."""
        name = subject.id if isinstance(subject, Problem) else digest(subject)
        path = self.root / ".locks" / name
        with ExitStack() as stack:
            # A fork does not wait for its parent's lock, since the parent may be waiting for it.
            if _HOLDERS.get(path, os.getpid()) == os.getpid():
                with suppress(OSError):  # A read-only store has no writers to exclude.
                    path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(path))
                    _HOLDERS[path] = os.getpid()
                    stack.callback(_HOLDERS.pop, path)
            yield

    def load(self, problem: Problem) -> Record:
        """Return a problem's record. It is empty if neither the folder nor the table has one."""
        record = self.find(Record, Record(problem).stem) or Record(problem)
        if not record.is_tuned and (shipped := self._table.get(problem.id)):
            record.merge(shipped)
        return record

    def merge(self, incoming: Record) -> None:
        with self.lock(incoming.problem):
            record = self.load(incoming.problem)
            record.merge(incoming)
            self.write(record)

    @contextmanager
    def editing(self, problem: Problem) -> Iterator[Record]:
        """Edit a finished record. If the store is unwritable, its search has already warned."""
        with self.lock(problem):
            yield (record := self.load(problem))
            if record.results:
                with suppress(OSError, StoreError):
                    self.write(record)

    def note_checked(self, problem: Problem, result: SearchResult, digests: list[str]) -> None:
        """Add to the checks that a winner has passed."""
        # A frozen program writes nothing, and a table's record is not copied into the folder.
        if settings.frozen() or self.find(Record, Record(problem).stem) is None:
            return
        with self.editing(problem) as record:
            for index, own in enumerate(record.results):
                if own.date == result.date:
                    checked = list(dict.fromkeys([*(own.checked or ()), *digests]))
                    record.results[index] = replace(own, checked=checked[:_MOST_CHECKED])

    def summaries(self, kernel: str) -> list[RecordSummary]:
        """Summarise all of a kernel's records, in the table and in the folder."""
        found = [each for each in self._table.summaries.values() if each.problem.kernel == kernel]
        for path in self.paths(_pattern_of(kernel)):
            with suppress(OSError):  # Cleared by another process meanwhile.
                found += filter(None, [_summary_at(path, path.stat().st_mtime_ns)])
        return found

    def nearest(self, problem: Problem) -> list[RecordSummary]:
        """Summarise the kernel's records from any GPU or Triton, the most similar first."""
        others = self.summaries(problem.kernel)
        if not problem.is_interpreted:  # The interpreter's times and checks say nothing of a GPU.
            others = [other for other in others if not other.problem.is_interpreted]
        return sorted(others, key=lambda other: problem.distance(other.problem))

    @contextmanager
    def launching(self, problem: Problem, config: Data) -> Iterator[None]:
        """Note the config that is running. The note stays if the process does not survive it."""
        with suppress(OSError):
            self._crash_note(problem).write_text(json.dumps(config))
        try:
            yield
        except DeviceLost:
            raise
        except BaseException:
            self.clear_crash(problem)
            raise
        self.clear_crash(problem)

    def crashed_config(self, problem: Problem) -> Data | None:
        """Return the config that was running when the last search of a problem died."""
        with suppress(OSError, TypeError, ValueError):
            return dict(json.loads(self._crash_note(problem).read_text()))
        return None

    def clear_crash(self, problem: Problem) -> None:
        with suppress(OSError):
            self._crash_note(problem).unlink()

    def _crash_note(self, problem: Problem) -> Path:
        return self.root / ".locks" / f"{problem.id}.running"


def _pattern_of(kernel: str) -> str:
    return Record.PATTERN.replace("*", kernel_folder(kernel), 1)


def winners_of(summaries: Iterable[RecordSummary]) -> list[Data]:
    return [summary.winner for summary in summaries if summary.winner is not None]


@lru_cache(maxsize=2**16)
def _summary_at(path: Path, modified: int) -> RecordSummary | None:
    """Cached, so that tuning n shapes reads n files and not n squared."""
    read = partial(_record_at, path, modified)
    return summary_of(record, read) if (record := read()) else None


@lru_cache(maxsize=128)
def _record_at(path: Path, modified: int) -> Record | None:
    return read_if_usable(path, Record)


class RecordTable(Mapping[str, Record]):
    """Records by problem id. It holds their text, which takes less memory than they do."""

    def __init__(self) -> None:
        self.texts: dict[str, Raw] = {}
        self.summaries: dict[str, RecordSummary] = {}

    def __getitem__(self, key: str) -> Record:
        return _decode(self.texts[key], Record)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __len__(self) -> int:
        return len(self.texts)


def table_text(records: Iterable[Record | Data]) -> Iterator[str]:
    """Yield a table's text in pieces. Fail before it grows too large to be read."""
    opening, closing = _OPENING + '  "records": [', "\n  ]\n}\n"
    size = len(opening + closing)
    yield opening
    for place, record in enumerate(records):
        separator = ",\n" if place else "\n"
        piece = separator + _INDENT + _layout(to_builtins(record), _INDENT)
        if (size := size + len(piece)) > MAX_TABLE_BYTES:
            advice = "export each kernel or --shape to a file of its own"
            raise InputError(f"the table would be {_larger_than(MAX_TABLE_BYTES)}; {advice}")
        yield piece
    yield closing


def add_to_table(
    path: Path, records: Iterable[Record], dropped: Container[str] = ()
) -> tuple[int, int]:
    """Merge records into a table. Return their number, and that of the table's other records.

    Where both have a winner, the table takes the new one. What it held for the `dropped` ids is
    lost. The file may be absent or empty.
    """
    added: set[str] = set()

    def joined(held: dict[str, Raw]) -> Iterator[Record | Data]:
        for record in records:
            added.add(record.problem.id)
            text = held.pop(record.problem.id, None)
            if earlier := text and _decode(text, Record):
                earlier.merge(record)
            yield earlier or record
        yield from (_decode(text, dict) for text in held.values())  # Unknown fields are kept.

    with locked(path):
        texts = read_table(path, whole=True).texts if path.is_file() and path.stat().st_size else {}
        held = {key: text for key, text in texts.items() if key not in dropped}
        write_atomically(path, table_text(joined(held)))
    return len(added), len(held)


def read_table(path: Path, whole: bool = False) -> RecordTable:
    """Read a table. A damaged record is left out with a warning, unless all are damaged.

    A table that is to be written again must be read `whole`, or such records would be lost.
    """
    return _read(path, file_version(path), whole)


class _TableFile(Struct):
    records: list[Raw]


@lru_cache(maxsize=1)
def _read(path: Path, version: object, whole: bool) -> RecordTable:
    """`version` is there only to key the cache."""
    file = read_file(path, _TableFile)
    table, damaged, first_fault = RecordTable(), 0, ""
    for number, text in enumerate(file.records, 1):
        try:
            with _damage_named(f"record {number} of {path}"):
                summary = summary_of(_decode(text, Record), partial(_decode, text, Record))
            table.texts[summary.problem.id], table.summaries[summary.problem.id] = text, summary
        except StoreError as error:
            damaged, first_fault = damaged + 1, first_fault or str(error)
    if damaged and not table:
        raise StoreError(first_fault)
    if damaged and whole:
        raise StoreError(f"{first_fault}; writing the table would lose its damaged records")
    if damaged:
        warn(f"{first_fault}; {damaged} of its {len(file.records)} records are left out")
    return table


def _keep_as_text(parsed: dict[str, Any]) -> object:
    """Have the standard parser leave each record as text, as msgspec does."""
    is_record = isinstance(problem := parsed.get("problem"), dict) and "kernel" in problem
    return Raw(json.dumps(parsed).encode()) if is_record and "format" not in parsed else parsed


# Every file is JSON with a format number, laid out for people to read. A stored class's fields are
# its file's keys. So a new field needs a default, and a renamed one keeps its key with
# `msgspec.field(name=...)`. Any other change needs a new format number. Impossible figures are
# refused by `msgspec.Meta` bounds, or by the class's `validate` method.


class _Header(Struct):
    format: object = None


def read_file(path: Path, kind: type[Content]) -> Content:
    data = read_bytes(path, MAX_TABLE_BYTES if kind is _TableFile else MAX_FILE_BYTES)
    with _damage_named(path):
        is_as_written = data.startswith(_OPENING.encode())  # That saves a pass over the file.
        number = FORMAT if is_as_written else _decode(data, _Header).format
        if type(number) is not int:
            raise ValueError("it has no format number")
        if number > FORMAT:
            raise StoreError(
                f"cannot use {path}: it has format {number} and this release reads up to "
                f"{FORMAT}; upgrade autotune to use it"
            )
        return _decode(data, kind)


def read_if_usable(path: Path, kind: type[Content]) -> Content | None:
    """Return None if there is no such file. A file that cannot be read also gets a warning."""
    try:
        return read_file(path, kind)
    except (StoreError, InputError) as error:
        if path.exists():
            warn(f"{error}; the file is kept")
        return None


def write_file(path: Path, content: object) -> None:
    """Write a file atomically, unless it could not be read again."""
    text = _layout({"format": FORMAT, **to_builtins(content)}) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise StoreError(f"{path} would be {_larger_than(MAX_FILE_BYTES)}")
    try:
        _decode(text.encode(), type(content))
    except DAMAGE as error:
        raise StoreError(f"{path} could not be read again ({error})") from None
    write_atomically(path, text)


def _larger_than(limit: int) -> str:
    return f"larger than the limit of {limit // 2**20:,} MiB"


@contextmanager
def _damage_named(what: object) -> Iterator[None]:
    """Turn any sign of damage into a StoreError that names the file or record."""
    try:
        yield
    except DAMAGE as error:
        raise StoreError(f"cannot use {what}: it is damaged ({error})") from None


def _decode(data: bytes | Raw, kind: type[Content]) -> Content:
    """Decode JSON, and check its types and figures."""
    try:
        content = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError):
        # The slower parser takes a byte-order mark, and says on which line the damage is.
        # It is told to read NaN as text, which no figure accepts.
        hook = _keep_as_text if kind in (_Header, _TableFile) else None
        parsed = json.loads(bytes(data), parse_constant=str, object_hook=hook)
        content = msgspec.convert(parsed, kind)
    if validate := getattr(content, "validate", None):
        validate()
    return content


def _layout(data: Any, indent: str = "") -> str:
    """Return JSON with one measurement or round to a line."""
    inner = indent + "  "
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in data) + f"\n{indent}]"
    if isinstance(data, dict) and data.keys() & {"format", "problem", "kernel", "trajectory"}:
        lines = [f"{inner}{json.dumps(name)}: {_layout(data[name], inner)}" for name in data]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(data)
