"""Carrying stored results and a task's files between machines that share no disk."""

import threading
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from autotune import settings
from autotune.errors import InputError, warn
from autotune.hipblaslt.race import RACES, Race
from autotune.store.codec import read_file
from autotune.store.records import Record
from autotune.store.store import Store

Parcel = dict[str, bytes]
"""Files by their path within a folder."""

MAX_LUGGAGE_BYTES = 256 * 2**20


def pack(folder: Path, paths: Iterable[Path]) -> Parcel:
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def pack_luggage(folder: Path, paths: Iterable[Path]) -> Parcel:
    files = [path for path in paths if path.is_file()]
    if sum(path.stat().st_size for path in files) > MAX_LUGGAGE_BYTES:
        raise InputError(f"the files to send from {folder} exceed {MAX_LUGGAGE_BYTES // 2**20} MiB")
    return pack(folder, files)


def unpack(folder: Path, parcel: Parcel) -> None:
    for name, content in parcel.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def stored_files() -> dict[Path, int]:
    """The store's results, with the time at which each was written."""
    return {
        path: path.stat().st_mtime_ns
        for path in (*Store().paths(Record.PATTERN), *Store().paths(Race.PATTERN))
    }


class Ledger:
    """All that the caller's store held, and then each result that comes back to it.

    Workers are sent what they have not yet seen, so they resume, and warm-start each other.
    """

    def __init__(self) -> None:
        self._files = list(pack(settings.cache_dir(), stored_files()).items())
        self._lock = threading.Lock()

    def since(self, seen: int) -> tuple[Parcel, int]:
        with self._lock:
            return dict(self._files[seen:]), len(self._files)

    def enter(self, results: Parcel) -> None:
        with self._lock:
            self._files += results.items()
        try:
            with TemporaryDirectory() as folder:
                unpack(Path(folder), results)
                for name in results:
                    if Path(name).parts[0] == RACES:
                        Store().write(read_file(Path(folder, name), Race))
                    else:
                        Store().merge(read_file(Path(folder, name), Record))
        except OSError as error:
            warn(f"results are not being stored in {settings.cache_dir()}: {error.strerror}")
