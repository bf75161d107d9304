"""Writing the tables of configs that servers read, for `autotune model` and `autotune export`.

Under both commands a file holds one Triton version's configs, and an entry stays until it is
beaten. For `model`, an `OutputFile` writes each winning `EntryResult` as it is found, and keeps a
`FileResult` in the store. Several runs may share a file, and one that was cut off resumes. Later,
`reads_watched` tells `autotune verify` whether a server opened those files. For `export`,
`write_config_files` sorts a kernel's stored winners into files, in vLLM's layout or aiter's.
"""

import filecmp
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct, structs

from autotune.amd.aiter import NAMING_AITER, triton_configs
from autotune.errors import InputError, unknown_name, warn
from autotune.fingerprint import digest
from autotune.inputs.misses import FILE_NAME
from autotune.programs import OPENED_LOG, startup_variables
from autotune.search.verdict import Gain, Verdict
from autotune.servers.aiter import snake_case
from autotune.servers.server import TunedFile
from autotune.space import size_table
from autotune.space.size_table import (
    VERSION_KEY,
    Bounds,
    Reach,
    SizeRule,
    SizeTable,
    read_json_table,
)
from autotune.space.values import Data, holds_sizes, show
from autotune.store.records import Problem, Record, SearchResult
from autotune.store.store import Store
from autotune.targets import AMD_KNOBS, KNOBS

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
    accepts_triton_version: bool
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
            _require_triton(self.path, stored.triton, self.result.triton)
        kept = [structs.replace(found, is_new=False) for found in self._still_in(stored, self.held)]
        self.result = structs.replace(self.result, entries=kept)

    def take(self, found: EntryResult) -> None:
        """Store a result, and write its entry if it won. Until one wins, no file is made."""
        with self._store.lock(self.result.stem):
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
        with size_table.editing_tables(*missing, self.path) as contents:
            contents |= {path: rule.content_of(companions[path]) for path in missing}
            # A new file hides all that the server has today, so it starts from that.
            present = self._parse(contents[self.path]) or survey.today
            known = [*self.held.values(), *survey.today.values(), found.entry]
            known += [earlier.entry for earlier in self.result.entries]
            if rule.entry_for(found.M, present) not in known:
                warn(f"{self.path}: replaced the entry for {found.M} that another run wrote")
            keys = {*self.keys, *self._keys_of(present)}
            table = size_table.with_entry(rule, present, keys, found.entry, reach)
            version = {VERSION_KEY: self.result.triton} if survey.accepts_triton_version else {}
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
        return [found for found in result.entries if rule.entry_for(found.M, table) == found.entry]

    def _parse(self, content: Data) -> SizeTable:
        """Check and parse the file's content, which a person may have edited."""
        path, triton = self.path, self.result.triton
        _require_triton(path, content.pop(VERSION_KEY, triton), triton)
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
        return table


def _require_triton(path: Path, its_version: object, ours: str) -> None:
    if its_version != ours:
        raise InputError(f"{path} is for Triton {its_version}, not {ours}; write to another folder")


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


@dataclass(frozen=True)
class Written:
    path: str
    written: list[str]
    kept: list[str]
    """The entries that the file already had, with other values."""


Merge = Callable[[Path, str, Mapping[int, SearchResult], bool], tuple[Data, Written]]
"""Takes a file, an architecture, winners by size and `--replace`, and returns the new content."""


def write_config_files(
    template: str, records: Iterable[Record], by: str, merge: Merge, replace: bool = False
) -> list[Written]:
    """Write one file for each value of the template's placeholders, as in `N={N}-K={K}.json`."""
    winners: defaultdict[Path, dict[int, SearchResult]] = defaultdict(dict)
    facts_of: dict[Path, Data] = {}
    triton, chosen = _of_newest_triton(records)
    for record in chosen:
        facts, result = _facts(record.problem), record.results[0]
        if type(size := facts.pop(by, None)) is not int:
            raise InputError(f"{unknown_name('size', by, record.problem.key)}; name it with --by")
        path = _filled(template, facts)
        _require_loadable(result.config, path, record.problem.arch)
        first = facts_of.setdefault(path, facts)
        if differing := [name for name in first | facts if first.get(name) != facts.get(name)]:
            raise InputError(
                f"winners that differ in {differing[0]} would share {path}; put "
                f"{{{differing[0]}}} in the name, or choose with --shape"
            )
        winners[path][size] = result
    outcomes = []
    with size_table.editing_tables(*winners) as contents:
        for path in winners:
            _require_triton(path, contents[path].pop(VERSION_KEY, triton), triton)
            if contents[path] and not any(map(size_table.ENTRY_NAME.fullmatch, contents[path])):
                raise InputError(f"{path} is no table of configs")
            contents[path], written = merge(path, facts_of[path]["arch"], winners[path], replace)
            outcomes.append(written)
    return outcomes


def _of_newest_triton(records: Iterable[Record]) -> tuple[str, list[Record]]:
    """Return the Triton version of the latest search, and that version's records, oldest first."""
    ordered = sorted(records, key=lambda record: record.results[0].date)
    version = ordered[-1].problem.triton
    if others := sorted({record.problem.triton for record in ordered} - {version}):
        warn(f"only Triton {version}'s winners are exported, and not those of {', '.join(others)}")
    return version, [record for record in ordered if record.problem.triton == version]


def _facts(problem: Problem) -> Data:
    """Return all that a template's placeholders may name."""
    dtypes = dict.fromkeys(operand.split()[0] for operand in problem.operands.values())
    gpu = {"device": problem.device.replace(" ", "_"), "arch": problem.arch}
    return gpu | {"dtype": "_".join(dtypes)} | problem.constants | problem.key


def _filled(template: str, facts: Data) -> Path:
    def value(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in facts:
            raise InputError(unknown_name("placeholder", placeholder[1], facts))
        return str(facts[placeholder[1]]).replace("/", "_")

    return Path(re.sub(r"\{(\w+)\}", value, template))


def _require_loadable(config: Data, path: Path, arch: str) -> None:
    """A file with one of a server's names must hold only what that server's kernel takes."""
    if any(isinstance(value, dict) for value in config.values()):
        raise InputError(f"{show(config)} holds values that plain JSON cannot")
    tile = {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"}
    if (name := FILE_NAME.search(path.name)) and (name["E"] or name["K"]):
        known = tile | (KNOBS if arch.startswith("gfx") else KNOBS - AMD_KNOBS)
        if name["E"]:
            known |= {"SPLIT_K", "USE_TMA"}
        if strays := sorted((config.keys() - known) | (tile - config.keys())):
            verb = "has" if strays[0] in config else "lacks"
            raise InputError(f"a winner {verb} {strays[0]}, so {path.name} would crash the server")
        if not name["E"] and int(name["k"] or 0) % config["BLOCK_SIZE_K"]:
            raise InputError(f"{path.name} needs a BLOCK_SIZE_K that divides its block")


def _may_replace(result: SearchResult, entry: object) -> bool:
    """Whether a winner is this very entry, or has beaten this very entry as its baseline."""
    has_won = result.against == "baseline" and result.gain and result.gain.verdict == "faster"
    was_raced = isinstance(entry, dict) and entry.items() <= (result.baseline or {}).items()
    return result.config == entry or bool(has_won and entry and was_raced)


def for_vllm(
    path: Path, arch: str, winners: Mapping[int, SearchResult], replace: bool
) -> tuple[Data, Written]:
    content, written = read_json_table(path), Written(str(path), [], [])
    for size in sorted(winners):
        name, winner = str(size), winners[size]
        if replace or name not in content or _may_replace(winner, content[name]):
            content[name] = winner.config
            written.written.append(name)
        else:
            written.kept.append(name)
    return content, written


_AITER_FILE = re.compile(
    r"(?P<arch>gfx\w+-)?(?P<family>.*?)(?P<batch>-B=\d+)?(?P<sizes>-\w+=.*)?(\.json)?"
)
_OWN_BOUNDS = {
    "GEMM-AFP4WFP4_PRESHUFFLED": (31, *Bounds.BOUNDS[1:]),
    "BATCHED_GEMM-AFP4WFP4": (320, *Bounds.BOUNDS[1:]),
    "GEMM-A16W16-gated": (64, 128, 256, 512, 2048),
    "FF-A16W16-fused": (4, 8, 64, 4096),
}
"""The families of aiter's kernels that look for other bounds than the usual ones."""


def for_aiter(
    package: Path | None, path: Path, arch: str, winners: Mapping[int, SearchResult], replace: bool
) -> tuple[Data, Written]:
    """A shape's file replaces aiter's default whole, so it repeats what aiter runs today."""
    file_name = _AITER_FILE.fullmatch(path.name)
    assert file_name is not None
    today, default = _aiter_today(package, path, file_name, arch)
    bounds = _OWN_BOUNDS.get(file_name["family"]) or today.get("M_BOUNDS") or Bounds.BOUNDS
    rule = Bounds(tuple(sorted(bounds)))
    # Of the winners within one range, the largest size's is taken.
    sizes = {rule.narrowest(M, today)[0]: M for M in sorted(winners)}

    def is_kept(name: str, M: int) -> bool:
        """An entry that was tuned for this shape has to be beaten. The default's does not."""
        entry = rule.look_up(M, today)
        is_tuned = entry != rule.look_up(M, default) if default else name in today
        return bool(entry and is_tuned) and not (replace or _may_replace(winners[M], entry))

    kept = [name for name, M in sizes.items() if is_kept(name, M)]
    added = {name: winners[M].config for name, M in sizes.items() if name not in kept}
    content = dict(today)
    for name in added:
        content |= rule.narrowest(sizes[name], today)[1]
    content |= added
    if added and rule.name_for(Bounds.ANY, today) is None:
        warn(
            f"aiter's default for a file named {path.name} was not found, so untuned sizes get "
            f"another size's winner, which can be far slower; {NAMING_AITER}, and export anew"
        )
        content.setdefault("any", added[max(added, key=sizes.__getitem__)])
    return content, Written(str(path), [*added], kept)


def _aiter_today(
    package: Path | None, path: Path, file_name: re.Match[str], arch: str
) -> tuple[Data, Data]:
    """Return what aiter runs for a file's shape, and its family's default. Both may be empty."""
    folders, is_gluon = [path.parent], "gluon" in path.parts[-4:]
    if package and file_name["arch"]:
        shared = triton_configs(package) / "gemm"
        folders += [shared / "gluon", shared] if is_gluon else [shared]
    elif package:
        configs, family = triton_configs(package) / arch, snake_case(file_name["family"])
        backends = ["gluon"] if is_gluon else ["triton", "gluon"]
        folders += [configs / backend / "gemm" / family for backend in backends]
    default_name = file_name.expand(
        r"\g<arch>\g<family>.json" if file_name["arch"] else "DEFAULT.json"
    )
    homes = [folder for folder in folders if (folder / default_name).exists()] or [path.parent]
    default = _read_aiter_file(homes[0] / default_name) if file_name["sizes"] else {}
    for_any_batch = homes[0] / path.name.replace(file_name["batch"] or "", "")
    candidates = [path, *(folder / path.name for folder in homes), for_any_batch]
    return next(filter(None, map(_read_aiter_file, candidates)), default), default


def _read_aiter_file(path: Path) -> Data:
    entries = read_json_table(path)
    for name, entry in entries.items():
        if re.fullmatch(r"M_[LG]EQ_\d+|any", name) and not isinstance(entry, dict):
            raise InputError(f"{path}: its {name} is no config")
        if name == "M_BOUNDS" and not re.fullmatch(r"\[\d+(, \d+)*\]", repr(entry)):
            raise InputError(f"{path}: its {name} is no list of sizes")
    return entries
