"""What `autotune model` leaves behind: the server's files, and a stored result for each.

An `OutputFile` takes each `EntryResult` as it is found, writes the winners to the file, and keeps
the file's `FileResult` in the store. Several runs may share a file, and one that was cut off
resumes. Later, `reads_watched` tells `autotune verify` whether a server opened those files.
"""

import filecmp
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct, structs

from autotune.errors import InputError, warn
from autotune.fingerprint import digest
from autotune.programs import OPENED_LOG, startup_variables
from autotune.search.verdict import Gain, Verdict
from autotune.servers.server import TunedFile
from autotune.space.keys import holds_sizes
from autotune.space.size_table import (
    VERSION_KEY,
    Reach,
    SizeRule,
    SizeTable,
    editing_tables,
    read_json_table,
)
from autotune.space.values import Data
from autotune.store.records import require_possible
from autotune.store.store import Store

Cache = Literal["cold", "warm"]


class EntryTiming(Struct, frozen=True):
    """An entry against what the server runs today, at one of the batch sizes that it serves."""

    M: int
    cache: Cache
    us: float
    gain: Gain | None
    """None if what the server runs today fails."""


class EntryResult(Struct, frozen=True):
    M: int
    entry: Data
    is_new: bool
    """Whether it replaced the entry that was there."""
    trials: list[EntryTiming]
    problem: str
    """The id of its search."""
    reach: Reach | None = None
    """The batch sizes that it was written for, if it was written."""

    def at(self, cache: Cache) -> EntryTiming | None:
        """Return the trial at the entry's own batch size."""
        return {(trial.M, trial.cache): trial for trial in self.trials}.get((self.M, cache))

    @property
    def worst(self) -> EntryTiming | None:
        judged = [(trial.gain.speedup, i) for i, trial in enumerate(self.trials) if trial.gain]
        return self.trials[min(judged)[1]] if judged else None

    @property
    def verdict(self) -> Verdict:
        """A loss in any trial counts before a win."""
        verdicts = {trial.gain.verdict if trial.gain else "faster" for trial in self.trials}
        return "slower" if "slower" in verdicts else "faster" if "faster" in verdicts else "tie"


class FileResult(Struct, frozen=True):
    PATTERN: ClassVar = ".servers/*.json"

    path: str
    folder: str
    """The output folder that `path` is in."""
    kernel: str
    sizes: Data
    software: str
    """The server and its version."""
    triton: str
    device: str
    against: Literal["file", "default"]
    """What the server ran when this was tuned."""
    install: str
    """The shell command that lets the server find the file."""
    entries: list[EntryResult] = []
    is_written: bool = False

    @property
    def stem(self) -> str:
        return f".servers/{self.kernel}.{digest(self.path)}"

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return any(holds_sizes(self.sizes | {"M": found.M}, sizes) for found in self.entries)

    def geomean(self, cache: Cache) -> float | None:
        trials = filter(None, (found.at(cache) for found in self.entries))
        speedups = [trial.gain.speedup for trial in trials if trial.gain]
        return statistics.geometric_mean(speedups) if speedups else None


@dataclass(frozen=True)
class FileSurvey:
    """What an installed server's `Adapter` says about a file, for a process that has no server."""

    file: TunedFile
    rule: SizeRule
    keys: list[int]
    """The keys of the server's file or else the usual ones, and the sizes that were asked for."""
    today: SizeTable
    """What the server runs now at every batch size, be that from its file or its default."""
    companions: dict[str, SizeTable]
    names_triton: bool
    blank: FileResult
    """The file's result before it has any entries."""


class OutputFile:
    def __init__(self, survey: FileSurvey, batches: Sequence[int], store: Store) -> None:
        self.survey, self.result, self._store = survey, survey.blank, store
        self.path, rule = Path(survey.blank.path), survey.rule
        self.held = self._parse(read_json_table(self.path))
        """The file's entries before this run. They stay unless they are beaten."""
        self.keys = rule.keys_for(batches, self._keys_of(self.held) or survey.keys)
        self.tuned_keys = sorted({rule.key_for(M, self.keys) for M in batches or rule.usual_keys})
        stored = store.find(FileResult, self.result.stem)
        if self.held and stored and stored.is_written:
            self._require_triton(stored.triton)
        kept = [structs.replace(found, is_new=False) for found in self._still_in(stored, self.held)]
        self.result = structs.replace(self.result, entries=kept)

    def take(self, found: EntryResult) -> None:
        """Store a result, and write its entry if it won. Until one wins, no file is made."""
        with self._store.lock_item(self.result.stem):
            entries = self.result.entries
            if found.reach is not None:
                self._write(found, found.reach)
                entries = [earlier for earlier in entries if earlier.M not in found.reach]
            self.result = ours = structs.replace(
                self.result, entries=_by_size([*entries, found]), is_written=self.path.exists()
            )
            # Other runs may share the file. For each size, store the result that the file now has.
            table = self._parse(read_json_table(self.path))
            theirs = self._still_in(self._store.find(FileResult, ours.stem), table)
            merged = _by_size([*ours.entries, *theirs, *self._still_in(ours, table)])
            self._store.save(structs.replace(ours, entries=merged))

    def _write(self, found: EntryResult, reach: Reach) -> None:
        survey, rule, folder = self.survey, self.survey.rule, Path(self.result.folder)
        companions = {folder / path: table for path, table in survey.companions.items()}
        missing = [path for path in companions if not path.exists()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with editing_tables(*missing, self.path) as contents:
            contents |= {path: rule.content_of(companions[path]) for path in missing}
            # A new file hides all that the server has today, so it starts from that.
            present = self._parse(contents[self.path]) or survey.today
            known = [*self.held.values(), *survey.today.values(), found.entry]
            known += [earlier.entry for earlier in self.result.entries]
            if rule.entry_for(found.M, present) not in known:
                replaced = f"{self.path}: replaced the entry for {found.M}"
                warn(f"{replaced} that another run wrote meanwhile")
            keys = {*self.keys, *self._keys_of(present)}
            table = rule.with_entry(present, keys, found.entry, reach)
            version = {VERSION_KEY: self.result.triton} if survey.names_triton else {}
            contents[self.path] = version | rule.content_of(table)

    def _keys_of(self, table: SizeTable) -> list[int]:
        """Return a table's keys, without pairs such as 64 and 65 that only mark a reach's end.

        Taken as keys, such pairs would narrow the reaches of a later run.
        """
        paired = {key for key in table if (key - 1 in table) != (key + 1 in table)}
        return [key for key in table if key not in paired or key in self.survey.keys]

    def _still_in(self, result: FileResult | None, table: SizeTable) -> list[EntryResult]:
        """Return those of a file's results whose entries a table still holds."""
        if not (result and table):
            return []
        rule = self.survey.rule
        held = [found for found in result.entries if rule.entry_for(found.M, table) == found.entry]
        try:
            require_possible(*(trial.gain for found in held for trial in found.trials))
        except ValueError as error:
            warn(f"the stored gains of a server's file are damaged ({error}), and are left out")
            return []
        return held

    def _parse(self, content: Data) -> SizeTable:
        """Check and parse the file's content, which a person may have edited."""
        path, version = self.path, content.pop(VERSION_KEY, None)
        try:
            table = self.survey.rule.parse(content) if content else {}
        except ValueError:
            raise InputError(f"{path} has a key that is no batch size") from None
        except KeyError:
            raise InputError(f"{path} has no entry for some batch sizes, and no `any`") from None
        for key, entry in table.items():
            if key < 1 or not isinstance(entry, dict) or "BLOCK_SIZE_M" not in entry:
                raise InputError(f"{path}: the entry for {key} is no config for a batch size")
            for name, size in entry.items():
                if name.startswith("BLOCK_SIZE_") and type(size) is not int:
                    raise InputError(f"{path}: the entry for {key} has {size!r} as its {name}")
        if version is not None:
            self._require_triton(str(version))
        return table

    def _require_triton(self, version: str) -> None:
        if version != self.result.triton:
            raise InputError(
                f"{self.path} was tuned with Triton {version}, and this is {self.result.triton}; "
                "write to another folder"
            )


def _by_size(entries: Iterable[EntryResult]) -> list[EntryResult]:
    """Sort results by batch size, keeping the last one for each size."""
    return sorted({found.M: found for found in entries}.values(), key=lambda found: found.M)


class FileRead(Struct, frozen=True):
    """Whether a workload opened one of our files, or a copy of it."""

    file: str
    status: Literal["read", "read another", "not read"]
    opened: str | None
    """The file of that name that the workload opened."""
    install: str


@contextmanager
def reads_watched(
    environment: dict[str, str], store: Store
) -> Iterator[Callable[[], list[FileRead]]]:
    """Edit an environment so that Python processes log the files that they open.

    This yields a function to call after the workload. It reports on the files of the output folders
    that the workload used, or of all output folders if it used none.
    """
    stored = store.select(FileResult).values()
    written = [result for result in stored if result.is_written and Path(result.path).is_file()]

    def reads() -> list[FileRead]:
        opened = sorted({*map(Path, os.fsdecode(log.read()).split("\0"))})
        found = [(result.folder, _read_of(result, opened)) for result in written]
        used = {folder for folder, read in found if read.status == "read"}
        return [read for folder, read in found if folder in used or not used]

    with tempfile.NamedTemporaryFile(prefix="autotune-") as log:
        if written:
            environment |= startup_variables(environment, OPENED_LOG, log.name)
        yield reads


def _read_of(result: FileResult, opened: Sequence[Path]) -> FileRead:
    ours = Path(result.path)
    namesakes = [path for path in opened if path.name == ours.name and path.is_file()]
    if others := [path for path in namesakes if not filecmp.cmp(path, ours, shallow=False)]:
        return FileRead(result.path, "read another", str(others[0]), result.install)
    copy = str(namesakes[0]) if namesakes else None
    return FileRead(result.path, "read" if copy else "not read", copy, result.install)
