"""Reading and writing the user's files.

A file is read the same whether it is gzipped or plain, and in UTF-8, UTF-16 or Windows-1252.
A file is written as a draft that then replaces it, so a kill or a full disk leaves the old one.
A writer that first reads what it will replace holds `locked` from the read to the write.
"""

import errno
import gzip
import io
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from autotune.errors import InputError, warn

MAX_BYTES = 256 * 2**20
LONGEST_ENTRY = 2**16
"""The most characters that one entry of a log may have."""
LOCK_NAME = ".autotune.lock"

Content = str | bytes | Iterable[str]
"""Text, whole or in pieces, is gzipped if the file's name ends in `.gz`. Bytes never are."""
IsOurs = Callable[[str], object]
"""Says from the beginning of a file's text whether the same command wrote the file."""

_PIECE = 2**22
_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
_CODE_FENCE = re.compile(r"(?m)^```\w* *$")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_LINE = re.compile(r".*\n|.+")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    text = decode_text(read_bytes(path, limit))
    if "\0" in text:
        raise InputError(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252")
    return text


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the unzipped content. Unless the file is a pipe, it is measured before it is held."""
    with _open_bytes(path) as file:
        if path.is_file():
            file.seek(limit)
            if not file.read(1):
                file.seek(0)
                return file.read()
        elif len(data := file.read(limit + 1)) <= limit:
            return data
    raise InputError(f"{path} is larger than the limit of {limit // 2**20} MiB")


def decode_text(data: bytes) -> str:
    text = _text_stream(io.BytesIO(data), data, ("ascii", *_UNICODE, "cp1252")).read()
    return without_paste_marks(text)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Stream a file that may be too large to hold.

    Its beginning cannot tell Windows-1252 from UTF-8, so it is read as Unicode. Logs and traces
    name their GEMMs in ASCII.
    """
    with _open_bytes(path) as file:
        yield _text_stream(file, file.peek(2**12), _UNICODE)


def log_pieces(path: Path, markers: Collection[str]) -> Iterator[str]:
    """Yield a log of any size, without colours, in pieces that normally end with a line.

    A small gzipped file or a device can hold text without end. So a file that shows none of the
    `markers` within MAX_BYTES, or its size on the disk, is no log, and is read no further.
    """
    with open_text(path) as file:
        room, is_log = max(MAX_BYTES, path.stat().st_size), False
        while (is_log or room > 0) and (piece := file.read(_PIECE) + file.readline(LONGEST_ENTRY)):
            is_log = is_log or any(marker in piece for marker in markers)
            room -= len(piece)
            yield without_colours(piece)


def without_paste_marks(text: str) -> str:
    """Remove what text gains when it is copied from a terminal, a web page or a chat."""
    text = without_colours(text).replace("\xa0", " ").rstrip("\x1a")
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines one at a time, so that a limit can stop the reader before all are in memory."""
    return enumerate((line[0].rstrip("\n") for line in _LINE.finditer(text)), 1)


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _text_stream(stream: Any, sample: bytes, encodings: Sequence[str]) -> TextIO:
    import chardet  # It is slow to load, and the store's own files do not need it.

    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=encodings, no_match_encoding="utf-8"
    )
    return io.TextIOWrapper(stream, found["encoding"] or "utf-8", errors="replace")


def require_writable(path: Path) -> None:
    """Fail now, before the work, if its result could not be written at `path`."""
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write a file at {path}")


def require_folder(path: Path) -> None:
    """Fail now if files could not be written in this folder, which need not exist yet."""
    nearest = next(filter(os.path.lexists, (path, *path.absolute().parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write files in {path}")


def may_replace(path: Path, is_ours: IsOurs) -> bool:
    """Return whether the file is absent, is empty, or was written by the same command."""
    if not path.is_file():
        return not path.exists()
    with suppress(InputError), open_text(path) as file:
        return not (text := file.read(2**20)) or bool(is_ours(text))
    return False


def require_ours(path: Path, is_ours: IsOurs) -> None:
    if not may_replace(path, is_ours):
        raise InputError(f"{path} was not written by this command; remove it, or write elsewhere")


def file_version(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes with every write, or None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@contextmanager
def locked(*paths: Path) -> Iterator[None]:
    """Keep other writers out of these files' folders. Calls must not be nested.

    Writers may share nothing but the folder, so the lock file is there, and any user may take it.
    It stays behind, which is why a folder has one lock and not one for each file.
    """
    with ExitStack() as stack:
        for folder in sorted({path.resolve().parent for path in paths}):  # One order: no deadlock.
            try:
                if os.access(folder, os.W_OK):  # Otherwise the write itself will fail.
                    stack.enter_context(FileLock(folder / LOCK_NAME, mode=0o666))
            except (OSError, NotImplementedError) as error:
                warn(f"cannot lock {folder} against other writers: {error}")
        yield


def write_atomically(path: Path, content: Content) -> None:
    write_together({path: content})


def write_together(files: Mapping[Path, Content]) -> None:
    """Replace each file in one step, and none until all are on the disk. Links stay links."""
    drafts = {path: path.resolve().parent / f".{uuid.uuid4().hex}.tmp" for path in files}
    try:
        for path, draft in drafts.items():
            _write_draft(draft, path, files[path])
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def _write_draft(draft: Path, path: Path, content: Content) -> None:
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    with draft.open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            is_gzip = path.suffix == ".gz"
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzip else nullcontext(file) as out:
                out.writelines(map(str.encode, [content] if isinstance(content, str) else content))
        file.flush()
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(path, draft)
