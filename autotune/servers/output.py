"""One file of the output folder: what it starts from, and taking each entry as it is found."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from autotune.errors import InputError, warn
from autotune.files.writing import locked
from autotune.servers.results import EntryResult, FileResult
from autotune.servers.tables import Reach, Rule, Table, TableFile
from autotune.servers.tuned_files import TunedFile
from autotune.store.figures import require_possible
from autotune.store.store import Store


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
