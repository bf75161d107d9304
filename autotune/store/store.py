"""The folder of records: `<kernel>/<key>-<id>.json`, each written atomically under its lock."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune import settings
from autotune.errors import DeviceLost
from autotune.space.values import show
from autotune.store.documents import file_name, locate, own_files, read_document, write_document
from autotune.store.records import Data, Problem, Record
from autotune.store.tables import read_table

_RECORD_NAME = re.compile(r".*-[0-9a-f]{16}(\.\d+)?\.json")


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = settings.cache_dir() if root is None else root
        table = settings.table()
        self._table = read_table(table) if table else {}

    @contextmanager
    def lock(self, problem: Problem) -> Iterator[None]:
        """Hold a problem, so that processes which share the store tune it once and agree."""
        with ExitStack() as stack:
            with suppress(OSError):  # A read-only store has no writers to exclude.
                (self.root / ".locks").mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.root / ".locks" / problem.id))
            yield

    @contextmanager
    def launching(self, problem: Problem, config: Data) -> Iterator[None]:
        """Note the config that is running. The note stays if the process does not survive it."""
        note = self._note(problem)
        with suppress(OSError):
            note.write_text(json.dumps(config))
        survived = True
        try:
            yield
        except DeviceLost:
            survived = False
            raise
        finally:
            if survived:
                with suppress(OSError):
                    note.unlink()

    def last_killer(self, problem: Problem) -> Data | None:
        """The config that was running when the last race of a problem died. It is told once."""
        with suppress(OSError, ValueError):
            config: Data = json.loads(self._note(problem).read_text())
            self._note(problem).unlink()
            return config
        return None

    def _note(self, problem: Problem) -> Path:
        return self.root / ".locks" / f"{problem.id}.running"

    def load(self, problem: Problem) -> Record:
        """A problem's record, which is empty if neither the folder nor the table has one."""
        record = self._locate(problem)[1]
        if (record is None or not record.results) and problem.id in self._table:
            return copy.deepcopy(self._table[problem.id])
        return record or Record(problem)

    def merge(self, incoming: Record) -> None:
        """Add a record. Where both have a winner the incoming one is used, so its readers agree."""
        with self.lock(incoming.problem):
            record = self.load(incoming.problem)
            for result in reversed(incoming.results):
                record.adopt(result)
            record.add(incoming.measurements)
            self.save(record)

    def save(self, record: Record) -> None:
        """Write a record. The caller holds its lock."""
        write_document(self._locate(record.problem)[0], record)

    def _locate(self, problem: Problem) -> tuple[Path, Record | None]:
        stem = f"{file_name(show(problem.key)) or 'any'}-{problem.id}"
        return locate(self._folder(problem.kernel) / stem, Record, lambda r: r.problem == problem)

    def _folder(self, kernel: str) -> Path:
        return self.root / (file_name(kernel).strip(".") or "kernel")

    def paths(self, kernel: str | None = None) -> list[Path]:
        folders = self.root.glob("*") if kernel is None else [self._folder(kernel)]
        paths = (path for folder in folders for path in own_files(folder, "*.json"))
        return sorted(path for path in paths if _RECORD_NAME.fullmatch(path.name))

    def records(
        self, kernel: str | None = None, sizes: Mapping[str, Any] | None = None
    ) -> dict[Path, Record]:
        """The readable records, of one kernel and with the given key values if those are named."""
        found = ((path, read_document(path, Record)) for path in self.paths(kernel))
        return {
            path: record
            for path, record in found
            if record and kernel in (None, record.problem.kernel) and record.matches(sizes or {})
        }

    def nearest_winners(self, problem: Problem) -> list[Data]:
        """The kernel's stored winners, from any GPU or Triton, the most similar problem's first."""
        shipped = (r for r in self._table.values() if r.problem.kernel == problem.kernel)
        winners = [(r.problem, r.results[0].config) for r in shipped if r.results]
        for path in self.paths(problem.kernel):
            with suppress(OSError):  # Cleared by another process meanwhile.
                winners += _winner(path, path.stat().st_mtime_ns)
        return [config for _, config in sorted(winners, key=lambda w: problem.distance(w[0]))]

    def delete(self, records: Mapping[Path, Record]) -> None:
        """Delete what `records` found. Nothing else is ever deleted."""
        for path, record in records.items():
            with self.lock(record.problem):
                path.unlink(missing_ok=True)


@lru_cache(maxsize=2**16)
def _winner(path: Path, modified: int) -> list[tuple[Problem, Data]]:
    """Cached, so that tuning n shapes reads n files and not n squared."""
    record = read_document(path, Record)
    return [(record.problem, record.results[0].config)] if record and record.results else []
