"""Where a command writes a result that replaces a whole file."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import warn
from autotune.files.writing import (
    Content,
    IsOurs,
    locked,
    may_replace,
    require_ours,
    require_writable,
    version_of,
    write_atomically,
)
from autotune.terminal import progress


class Destination:
    """Made before the work begins. Whatever is written there after that is never replaced."""

    def __init__(self, path: Path, is_ours: IsOurs, is_default: bool = False) -> None:
        """Another's file is refused, unless its name is only a default: that gets a number."""
        self._names, self._is_default = _numbered(path), is_default
        self._path = next(n for n in self._names if not is_default or may_replace(n, is_ours))
        require_writable(self._path)
        require_ours(self._path, is_ours)
        self._version = version_of(self._path)

    def write(self, content: Content) -> Path:
        """Returns the file that was written: ours, or the first free one with a number."""
        with locked(self._path):
            version = version_of(self._path)
            free_names = (name for name in self._names if not os.path.lexists(name))
            path = self._path if version in (None, self._version) else next(free_names)
            write_atomically(path, content)
        if path == self._path and version:
            progress(f"replaced the earlier {path}")
        elif path != self._path and not self._is_default:
            warn(f"something else wrote {self._path} meanwhile, so this result is in {path}")
        return path


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    for number in itertools.count(2):
        yield path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}")
