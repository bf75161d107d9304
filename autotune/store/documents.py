"""Finding and reading the store's files. One that cannot be read is never overwritten."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from autotune.errors import InputError, StoreError, warn
from autotune.files.text import read_text, write_atomically
from autotune.store.records import dumps, loads

Document = TypeVar("Document")


def read_document(path: Path, kind: type[Document]) -> Document | None:
    try:
        document: Document = loads(read_text(path), kind)
    except (StoreError, InputError) as error:
        warn(f"{path} is kept but not used: {error}")
        return None
    return document


def write_document(path: Path, document: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, dumps(vars(document)))


def locate(
    stem: Path, kind: type[Document], is_wanted: Callable[[Document], bool]
) -> tuple[Path, Document | None]:
    """The wanted document among `stem.json`, `stem.1.json` and so on, or else the free name."""
    for attempt in itertools.count():
        path = Path(f"{stem}.{attempt}.json" if attempt else f"{stem}.json")
        try:
            path.stat()
        except OSError:
            return path, None
        if (document := read_document(path, kind)) and is_wanted(document):
            return path, document
    raise AssertionError("unreachable")


def own_files(folder: Path, pattern: str) -> list[Path]:
    """Links are never followed: whatever they lead to is not the store's to list or delete."""
    levels = pattern.count("/") + 1
    paths = sorted(folder.glob(pattern))
    return [p for p in paths if not any(part.is_symlink() for part in (p, *p.parents[:levels]))]


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=.,-]+", "_", text.replace(" ", ","))[:100]
