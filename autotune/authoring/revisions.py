"""A git revision's code, copied to a folder of our own. The repository is only read."""

import io
import subprocess
from pathlib import Path, PurePosixPath

from autotune.errors import InputError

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
