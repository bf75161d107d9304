"""Whether a server read the files that `autotune model` wrote.

One file of the output folder: what it starts from, and taking each entry as it is found.

What `autotune model` found for one tuned file.
"""

import filecmp
import os
import shlex
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct, structs

from autotune.errors import InputError, warn
from autotune.files import locked
from autotune.fingerprint import digest
from autotune.programs import OPENED_LOG, startup_variables
from autotune.search.verdict import Gain, Verdict
from autotune.servers.files import TunedFile
from autotune.servers.tables import Entry, Reach, Rule, Table, TableFile
from autotune.space.keys import holds_sizes
from autotune.space.values import Data
from autotune.store.records import require_possible
from autotune.store.store import Store

Cache = Literal["cold", "warm"]


class Trial(Struct, frozen=True):
    """An entry against what the server runs today, at one of the batch sizes that it serves."""

    M: int
    cache: Cache
    us: float
    gain: Gain | None
    """None if what the server runs today fails."""


class EntryResult(Struct, frozen=True):
    M: int
    entry: Entry
    is_new: bool
    """Whether it replaced the entry that was there."""
    trials: list[Trial]
    problem: str
    """The id of its search."""
    reach: Reach | None = None
    """The batch sizes that it was written for, if it was."""

    def at(self, cache: Cache) -> Trial | None:
        return next((each for each in self.trials if (each.M, each.cache) == (self.M, cache)), None)

    @property
    def worst(self) -> Trial | None:
        gains = [(each.gain.speedup, place) for place, each in enumerate(self.trials) if each.gain]
        return self.trials[min(gains)[1]] if gains else None

    @property
    def verdict(self) -> Verdict:
        """A loss in any trial counts before a win."""
        verdicts = {each.gain.verdict if each.gain else "faster" for each in self.trials}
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
    """What to type so that the server finds the file."""
    entries: list[EntryResult] = []
    is_written: bool = False

    @property
    def stem(self) -> str:
        return f".servers/{self.kernel}.{digest(self.path)}"

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return any(holds_sizes(self.sizes | {"M": e.M}, sizes) for e in self.entries)

    def geomean(self, cache: Cache) -> float | None:
        trials = filter(None, (each.at(cache) for each in self.entries))
        speedups = [each.gain.speedup for each in trials if each.gain]
        return statistics.geometric_mean(speedups) if speedups else None


@dataclass(frozen=True)
class Survey:
    """What an installed server says about one of its files."""

    file: TunedFile
    rule: Rule
    path: str
    """Within the output folder."""
    destination: str | Path
    keys: list[int]
    """Those of its file or else the usual ones, and the batch sizes that were asked for."""
    today: Table
    """What it runs now."""
    companions: dict[str, Table]
    names_triton: bool
    blank: FileResult


class OutputFile:
    def __init__(self, survey: Survey, folder: Path, batches: Sequence[int]) -> None:
        self.survey, self._folder, self._store = survey, folder, Store()
        self.path, rule = folder / survey.path, survey.rule
        self.result = structs.replace(
            survey.blank, path=str(self.path), folder=str(folder), install=self._install()
        )
        self.held = self._read()
        """The file's entries before this run. They stay unless they are beaten."""
        self.keys = rule.keys_for(batches, self._keys_of(self.held) or survey.keys)
        self.tuned_keys = sorted({rule.key_for(M, self.keys) for M in batches or rule.usual_keys})
        stored = self._store.find(FileResult, self.result.stem)
        if self.held and stored:
            self._require_triton(stored.triton if stored.is_written else None)
        kept = [structs.replace(each, is_new=False) for each in self._borne_out(stored, self.held)]
        self.result = structs.replace(self.result, entries=kept)

    def take(self, found: EntryResult) -> None:
        """Write an entry that won. Until one does, no file is made."""
        with self._store.lock_item(self.result.stem):
            entries = self.result.entries
            if found.reach is not None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with locked(self.path):
                    self._write(found, found.reach)
                entries = [each for each in entries if each.M not in found.reach]
            self.result = structs.replace(
                self.result, entries=_by_size([*entries, found]), is_written=self.path.exists()
            )
            self._save_with_other_runs()

    def _save_with_other_runs(self) -> None:
        """For each batch size, the result that describes what is now in the file."""
        table = self._read()
        theirs = self._borne_out(self._store.find(FileResult, self.result.stem), table)
        entries = _by_size([*self.result.entries, *theirs, *self._borne_out(self.result, table)])
        self._store.save(structs.replace(self.result, entries=entries))

    def _write(self, found: EntryResult, reach: Reach) -> None:
        """The file hides all that the server has today, so it starts from that."""
        survey, rule = self.survey, self.survey.rule
        present = self._read() or survey.today  # Another run may have added to it.
        known = [*self.held.values(), *survey.today.values()]
        known += [each.entry for each in (*self.result.entries, found)]
        if rule.entry_for(found.M, present) not in known:
            warn(f"{self.path}: replaced the entry for {found.M} that another run wrote meanwhile")
        for path, companion in survey.companions.items():
            if not (self._folder / path).exists():
                TableFile(companion).write(self._folder / path, rule)
        version = self.result.triton if survey.names_triton else None
        keys = {*self.keys, *self._keys_of(present)}
        table = rule.with_entry(present, keys, found.entry, reach)
        TableFile(table, version).write(self.path, rule)

    def _keys_of(self, table: Table) -> list[int]:
        """Without the pairs that only mark where a reach ends, which would narrow a later run's."""
        paired = {key for key in table if (key - 1 in table) != (key + 1 in table)}
        return [key for key in table if key not in paired or key in self.survey.keys]

    def _borne_out(self, result: FileResult | None, table: Table) -> list[EntryResult]:
        """The results whose entries the table holds."""
        if not (result and table):
            return []
        entries = [e for e in result.entries if self.survey.rule.entry_for(e.M, table) == e.entry]
        try:
            require_possible(*(trial.gain for each in entries for trial in each.trials))
        except ValueError as error:
            warn(f"the stored gains of a server's file are damaged ({error}), and are left out")
            return []
        return entries

    def _read(self) -> Table:
        file = TableFile.read(self.path, self.survey.rule)
        self._require_triton(file.triton)
        return file.table

    def _require_triton(self, version: str | None) -> None:
        if version not in (None, self.result.triton):
            raise InputError(
                f"{self.path} was tuned with Triton {version}, and this is {self.result.triton}; "
                "write to another folder"
            )

    def _install(self) -> str:
        if isinstance(destination := self.survey.destination, Path):
            return shlex.join(["cp", str(self.path), str(destination)])
        return f"export {destination}={shlex.quote(str(self._folder))}"


def _by_size(entries: Iterable[EntryResult]) -> list[EntryResult]:
    """In order, and of those for one batch size the last."""
    return sorted({each.M: each for each in entries}.values(), key=lambda each: each.M)


class Read(Struct, frozen=True):
    file: str
    status: Literal["read", "read another", "not read"]
    opened: str | None
    """The file of that name that the workload opened."""
    install: str


@contextmanager
def reads_watched(environment: dict[str, str]) -> Iterator[Callable[[], list[Read]]]:
    """Has Python processes that get `environment` note the files that they open."""
    stored = Store().select(FileResult).values()
    written = [each for each in stored if each.is_written and Path(each.path).is_file()]
    with tempfile.NamedTemporaryFile(prefix="autotune-") as log:
        if written:
            environment |= startup_variables(environment, OPENED_LOG, log.name)
        yield lambda: _reads(written, {*map(Path, os.fsdecode(log.read()).split("\0"))})


def _reads(written: Sequence[FileResult], opened: set[Path]) -> list[Read]:
    """Of the output folders that the workload used, or if it used none, of all."""
    reads = {each.path: _read(each, sorted(opened)) for each in written}
    used = {each.folder for each in written if reads[each.path].status == "read"}
    return [reads[each.path] for each in written if each.folder in used or not used]


def _read(result: FileResult, opened: Sequence[Path]) -> Read:
    ours = Path(result.path)
    namesakes = [path for path in opened if path.name == ours.name and path.is_file()]
    if others := [path for path in namesakes if not filecmp.cmp(path, ours, shallow=False)]:
        return Read(result.path, "read another", str(others[0]), result.install)
    copy = str(namesakes[0]) if namesakes else None
    return Read(result.path, "read" if copy else "not read", copy, result.install)
