"""Loads two versions of a user's code into one process, for `diff`.

A git revision is first copied to a temporary folder, and the repository is only read. Modules whose
names both versions claim are then swapped in and out of `sys.modules`. All others are shared.
"""

import io
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import ModuleType

from autotune.errors import InputError, errors_at
from autotune.fingerprint import is_library
from autotune.jobs.job import TuneOptions
from autotune.jobs.workload import Workload

_CODE_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".csv")
_SYMLINK_MODE = b"120000"


@dataclass(frozen=True)
class Version:
    name: str
    """The version as the user wrote it."""
    kernel: str
    """Its workload, which for a revision is in the temporary copy."""
    folders: tuple[Path, ...] = ()
    """Its imports look in these first."""
    is_revision: bool = False

    def modules_contested_by(self, other: "Version") -> set[str]:
        """Return the top-level module names that may mean a different file in each version."""
        ours, theirs = self._modules(), other._modules()
        our_names = {name for name, _ in ours - theirs}
        their_names = {name for name, _ in theirs - ours}
        contested = our_names & their_names
        # The working tree's copy of a revision's module may be installed from anywhere.
        if self.is_revision:
            contested |= our_names
        return contested | their_names if other.is_revision else contested

    def _modules(self) -> set[tuple[str, Path]]:
        found: set[tuple[str, Path]] = set()
        for folder in self.folders:
            names = {file.stem for file in folder.glob("*.py")}
            names |= {file.parent.name for file in folder.glob("*/*.py")}
            found |= {(name, folder) for name in names if not is_library(name) and name[:2] != "__"}
        return found


def version_named(name: str, scratch: Path) -> Version:
    """Parse a bundled kernel's name, `FILE.py:FUNCTION` or `REVISION:FILE.py:FUNCTION`."""
    location, _, function = name.rpartition(":")
    if name.endswith(".py") or not location:
        return Version(name, name)
    revision, _, file = location.rpartition(":")
    if not revision or Path(location).is_file():
        return Version(name, name, (Path(location).absolute().parent,))
    with errors_at(name):
        path = Path(file).resolve()
        nearest = next(folder for folder in path.parents if folder.is_dir())  # It may be deleted.
        repository = Path(_git(nearest, "rev-parse", "--show-toplevel").decode().removesuffix("\n"))
        _copy_code(repository, revision, scratch)
        if not (copy := scratch / path.relative_to(repository)).is_file():
            raise InputError(f"{revision} has no file {path.relative_to(repository)}")
    searched = [path.parent, *(Path(entry).resolve() for entry in sys.path), repository]
    inside = [folder for folder in dict.fromkeys(searched) if folder.is_relative_to(repository)]
    copies = (scratch / folder.relative_to(repository) for folder in inside)
    return Version(name, f"{copy}:{function}", tuple(filter(Path.is_dir, copies)), is_revision=True)


def _copy_code(repository: Path, revision: str, folder: Path) -> None:
    """Copy what a revision may import or load. `git archive` would omit `export-ignore` files."""
    listing = _git(repository, "ls-tree", "-rz", "--end-of-options", revision)
    entries = []
    for line in filter(None, listing.split(b"\0")):
        about, _, name = line.partition(b"\t")
        (mode, kind, blob), path = about.split(), PurePosixPath(name.decode(errors="replace"))
        is_link = mode == _SYMLINK_MODE
        is_wanted = is_link or path.suffix in _CODE_SUFFIXES
        if kind == b"blob" and is_wanted and ".." not in path.parts:
            entries.append((is_link, folder / path, blob))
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


class LoadedVersion:
    """A version's workload, with its own copies of the contested modules."""

    def __init__(self, version: Version, contested: Collection[str], options: TuneOptions) -> None:
        self._version, self._contested = version, contested
        self._modules: dict[str, ModuleType] = {}
        with self.in_use():
            self.workload = Workload(version.kernel, options)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make imports find this version's files, and leave no bytecode beside them."""
        version, path, writes_none = self._version, list(sys.path), sys.dont_write_bytecode
        with modules_hidden(self._contested):
            sys.path[:0], sys.dont_write_bytecode = map(str, version.folders), True
            self.reinstate()
            try:
                yield
            except InputError as error:
                if not version.is_revision:
                    raise
                # The message should name the revision, and not its temporary copy.
                copy, named = version.kernel.rpartition(":")[0], version.name.rpartition(":")[0]
                raise InputError(str(error).replace(copy, named)) from None
            finally:
                self._modules = _take_modules(self._contested)
                sys.path[:], sys.dont_write_bytecode = path, writes_none

    def reinstate(self) -> None:
        """Put this version's modules back, within `modules_hidden`. It precedes each sample."""
        sys.modules.update(self._modules)


@contextmanager
def modules_hidden(names: Collection[str]) -> Iterator[None]:
    """Take some packages out of `sys.modules`, and afterwards restore the caller's own."""
    hidden = _take_modules(names)
    try:
        yield
    finally:
        _take_modules(names)
        sys.modules.update(hidden)


def _take_modules(names: Collection[str]) -> dict[str, ModuleType]:
    found = [name for name in [*sys.modules] if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}
