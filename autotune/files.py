"""Writing files so that a kill, a full disk or another writer loses nothing.

Reading text however it was saved.
"""

import errno
import fcntl
import gzip
import hashlib
import io
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from autotune.errors import InputError, warn

MAX_BYTES = 256 * 2**20
LONGEST_ENTRY = 2**16

_PIECE = 2**22
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
_CODE_FENCE = re.compile(r"(?m)^```\w* *$")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_LINE = re.compile(r".*\n|.+")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A stream of a file that may be too large to hold, gzipped or plain."""
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, _encoding(file.peek(2**12)), errors="replace")


def log_pieces(path: Path, markers: Collection[str]) -> Iterator[str]:
    """A log of any size, without colours, in pieces that end with a line unless that is very long.

    A small gzipped file or a device can hold text without end. So a file that shows none of the
    `markers` within MAX_BYTES, or its size on the disk, is no log, and is read no further.
    """
    with open_text(path) as file:
        room: float = max(MAX_BYTES, path.stat().st_size)
        while room > 0 and (piece := file.read(_PIECE) + file.readline(LONGEST_ENTRY)):
            if room < math.inf:
                room = math.inf if any(each in piece for each in markers) else room - len(piece)
            yield uncoloured(piece)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file's text: gzipped or plain, in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    text = decode_text(read_bytes(path, limit))
    if "\0" in text:
        raise InputError(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252")
    return text


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's content, gzipped or plain. Unless it is a pipe, it is measured before it is held."""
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
    text = data.decode(_encoding(data), errors="replace")
    return tidied(text.replace("\r\n", "\n").replace("\r", "\n"))


def tidied(text: str) -> str:
    """Without what text gains when it is copied from a terminal, a web page or a chat."""
    text = uncoloured(text).replace("\xa0", " ").rstrip("\x1a")
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text


def uncoloured(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """One at a time, so that a limit can stop the reader before they are all in memory."""
    return enumerate((line[0].rstrip("\n") for line in _LINE.finditer(text)), 1)


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _encoding(data: bytes) -> str:
    detect = partial(chardet.detect, include_encodings=_ENCODINGS, compat_names=False)
    # Text with a damaged character still has its byte-order mark.
    name = detect(data, max_bytes=len(data) + 1)["encoding"] or detect(data[:2])["encoding"]
    return name if name in ("utf-16", "cp1252") else "utf-8-sig"


Content = str | bytes | Iterable[str]
"""Text, whole or in pieces, is gzipped if the file's name ends in `.gz`. Bytes never are."""
IsOurs = Callable[[str], object]
"""Says from a file's text whether the same command wrote it, in this release or an earlier one."""

_EXAMINED_CHARACTERS = 2**20


def require_writable(path: Path) -> None:
    """Fail before the work whose result would have nowhere to go."""
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write a file at {path}")


def may_replace(path: Path, is_ours: IsOurs) -> bool:
    """An absent or empty file has nothing to lose."""
    if not path.is_file():
        return not path.exists()
    with suppress(InputError), open_text(path) as file:
        return not (text := file.read(_EXAMINED_CHARACTERS)) or bool(is_ours(text))
    return False


def require_ours(path: Path, is_ours: IsOurs) -> None:
    if not may_replace(path, is_ours):
        raise InputError(f"{path} was not written by this command; remove it, or write elsewhere")


def require_folder(path: Path) -> None:
    """Fail before the work, for a folder that need not exist yet."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write files in {path}")


def write_atomically(path: Path, content: Content) -> None:
    """Replace a file in one step."""
    write_together({path: content})


def write_together(files: Mapping[Path, Content]) -> None:
    """Replace none of the files until all are on the disk."""
    # A link stays a link.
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


def version_of(path: Path) -> tuple[int, ...] | None:
    """Differs after every write. None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@contextmanager
def locked(*paths: Path) -> Iterator[None]:
    """Hold files from reading them until they are written again. It is not reentrant."""
    with ExitStack() as stack:
        for path in sorted({path.resolve() for path in paths}):  # One order, so no deadlock.
            try:
                stack.enter_context(_lock_beside(path))
            except OSError as error:
                if os.access(path.parent, os.W_OK):  # Otherwise the write itself will fail.
                    warn(f"cannot lock {path} against other writers: {error.strerror}")
        yield


@contextmanager
def _lock_beside(path: Path) -> Iterator[None]:
    """Beside the file, as its writers may share nothing else. filelock would leave it there."""
    lock = path.parent / f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.lock"
    while True:
        # Another user's can only be read. That is enough to lock it, except on NFS.
        is_foreign = lock.exists() and not os.access(lock, os.W_OK)
        flags = os.O_CREAT | os.O_NOFOLLOW | (os.O_RDONLY if is_foreign else os.O_RDWR)
        with os.fdopen(os.open(lock, flags, 0o666), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file.fileno(), lock):  # Or its last holder deleted it while we waited.
                try:
                    yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
