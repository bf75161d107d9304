"""Writing files so that a kill, a full disk or another writer loses nothing."""

import errno
import fcntl
import gzip
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from autotune.errors import InputError, warn
from autotune.files.text import open_text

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
