"""Two versions of some code in one process, each with its own modules.

A git revision's code, copied to a folder of our own. The repository is only read.
"""

import io
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from autotune.errors import InputError, errors_at
from autotune.fingerprint import is_library
from autotune.ops.workload import Workload, load_workload

_CODE = (".py", ".yaml", ".yml", ".json", ".csv")
_LINK = b"120000"


def repository_of(file: Path) -> Path:
    """The file need not be in the working tree any longer."""
    folder = next(each for each in file.resolve().parents if each.is_dir())
    return Path(_git(folder, "rev-parse", "--show-toplevel").decode().removesuffix("\n"))


def copy_code(repository: Path, revision: str, folder: Path) -> None:
    """With what it may import or load. `git archive` would leave out what is `export-ignore`."""
    listing = _git(repository, "ls-tree", "-rz", "--end-of-options", revision)
    entries = []
    for line in filter(None, listing.split(b"\0")):
        about, _, name = line.partition(b"\t")
        (mode, kind, blob), path = about.split(), PurePosixPath(name.decode(errors="replace"))
        if kind == b"blob" and (mode == _LINK or path.suffix in _CODE) and ".." not in path.parts:
            entries.append((mode == _LINK, folder / path, blob))
    entries.sort()  # Links come last, so that nothing is written through one.
    blobs = b"".join(blob + b"\n" for _, _, blob in entries)
    contents = io.BytesIO(_git(repository, "cat-file", "--batch", given=blobs))
    for is_link, destination, _ in entries:
        if not (size := contents.readline().split()[-1]).isdigit():
            raise InputError(f"git lacks some files of {revision}; fetch them first")
        content = contents.read(int(size) + 1)[:-1]
        destination.parent.mkdir(parents=True, exist_ok=True)
        if is_link:
            destination.symlink_to(content.decode(errors="replace"))
        else:
            destination.write_bytes(content)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    try:
        ran = subprocess.run(["git", "-C", folder, *arguments], input=given, capture_output=True)
    except FileNotFoundError:
        raise InputError("a revision needs git, which is not installed") from None
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").strip().splitlines() or ["it failed"]
        raise InputError(f"git: {said[0].removeprefix('fatal: ')}")
    return ran.stdout


@dataclass(frozen=True)
class Version:
    name: str
    """As the user gave it."""
    kernel: str
    """As `load_workload` takes it."""
    folders: tuple[Path, ...] = ()
    """Where its imports look first."""
    is_revision: bool = False

    def modules(self) -> set[tuple[str, Path]]:
        """The top-level modules and packages in its folders."""
        found = {(file.stem, folder) for folder in self.folders for file in folder.glob("*.py")}
        found |= {(f.parent.name, folder) for folder in self.folders for f in folder.glob("*/*.py")}
        return {
            (name, folder) for name, folder in found if not is_library(name) and name[:2] != "__"
        }


def version_named(name: str, scratch: Path) -> Version:
    """A bundled kernel, `FILE.py:FUNCTION`, or `REVISION:FILE.py:FUNCTION`, copied to `scratch`."""
    location, _, function = name.rpartition(":")
    if name.endswith(".py") or not location:
        return Version(name, name)
    revision, _, file = location.rpartition(":")
    if not revision or Path(location).is_file():
        return Version(name, name, (Path(location).absolute().parent,))
    with errors_at(name):
        copy_code(repository := repository_of(path := Path(file).resolve()), revision, scratch)
        if not (copy := scratch / path.relative_to(repository)).is_file():
            raise InputError(f"{revision} has no file {path.relative_to(repository)}")
    searched = [path.parent, *(Path(each).resolve() for each in sys.path), repository]
    inside = (scratch / p.relative_to(repository) for p in searched if p.is_relative_to(repository))
    folders = tuple(folder for folder in dict.fromkeys(inside) if folder.is_dir())
    return Version(name, f"{copy}:{function}", folders, is_revision=True)


def contested_modules(one: Version, other: Version) -> set[str]:
    """The names that may mean different files. All other modules are imported once, and shared."""
    ours, theirs = one.modules(), other.modules()
    names, other_names = {name for name, _ in ours - theirs}, {name for name, _ in theirs - ours}
    # The working tree's copy of a revision's module may be installed from anywhere.
    return (names if one.is_revision else names & other_names) | (
        other_names if other.is_revision else set()
    )


class LoadedVersion:
    def __init__(self, version: Version, contested: Collection[str], options: dict[str, Any]):
        self.name = version.name
        self._version, self._contested, self._options = version, contested, options
        self._modules: dict[str, ModuleType] = {}

    @cached_property
    def workload(self) -> Workload:
        with self.in_use():
            return load_workload(self._version.kernel, **self._options)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Its imports find its own files, and leave no bytecode beside them."""
        path, writes_none = list(sys.path), sys.dont_write_bytecode
        with modules_hidden(self._contested):
            sys.path[:0], sys.dont_write_bytecode = map(str, self._version.folders), True
            self.reinstate()
            try:
                yield
            except InputError as error:
                if not self._version.is_revision:
                    raise
                copy, named = (
                    each.rpartition(":")[0] for each in (self._version.kernel, self.name)
                )
                raise InputError(str(error).replace(copy, named)) from None
            finally:
                self._modules = _take_modules(self._contested)
                sys.path[:], sys.dont_write_bytecode = path, writes_none

    def reinstate(self) -> None:
        """Within `modules_hidden`. It is quick enough to come before each timed launch."""
        sys.modules.update(self._modules)


@contextmanager
def modules_hidden(names: Collection[str]) -> Iterator[None]:
    hidden = _take_modules(names)
    try:
        yield
    finally:
        _take_modules(names)
        sys.modules.update(hidden)


def _take_modules(names: Collection[str]) -> dict[str, ModuleType]:
    found = [name for name in [*sys.modules] if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}
