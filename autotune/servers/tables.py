"""Stored winners as the JSON tables, by token count, that aiter's and vLLM's kernels read.

Putting winners into one of aiter's Triton config files, and leaving all other sizes alone.

A shape's file replaces the default one whole, so it has to repeat what aiter runs today.

A tuned file's entries by batch size, and the two rules by which servers look them up.
"""

import itertools
import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from autotune.amd.aiter import HOW_TO_NAME, triton_configs
from autotune.errors import InputError, unknown, warn
from autotune.files import locked, read_text, write_atomically, write_together
from autotune.servers.files import files_named_in
from autotune.space.keys import aiters_entry
from autotune.space.values import Data, show
from autotune.store.records import Problem, Record, Result
from autotune.targets import AMD_KNOBS, KNOBS

Entry = Data
Table = dict[int, Entry]
"""By the batch size that each entry is timed at."""

MAX_FILE_BYTES = 8 * 2**20

VERSION_KEY = "triton_version"
"""Only vLLM's loader of MoE files takes it. It crashes the others."""


class Reach(Struct, frozen=True):
    """The batch sizes that get one entry."""

    low: int
    high: int | None
    """None if there is no limit."""

    def __contains__(self, tokens: int) -> bool:
        return self.low <= tokens <= (self.high or tokens)

    def __str__(self) -> str:
        if self.high is None:
            return f"{self.low} and more"
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}"

    def cut(self, last: int, toward: int) -> tuple["Reach", "Reach"]:
        """The part that ends at `last`, and the part beyond it, which holds `toward`."""
        if toward < last:
            return Reach(last, self.high), Reach(self.low, last - 1)
        return Reach(self.low, last), Reach(last + 1, self.high)


class Rule(ABC):
    usual_keys: tuple[int, ...]
    takes_any_key: bool
    """Whether an entry's reach can end at any size."""

    @abstractmethod
    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        """The key whose entry a batch gets."""

    @abstractmethod
    def reach(self, key: int, keys: Iterable[int]) -> Reach: ...

    @abstractmethod
    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        """All the keys of a file that is to have entries for these batches."""

    @abstractmethod
    def parse(self, content: Mapping[str, Entry]) -> Table: ...

    @abstractmethod
    def layout(self, table: Table) -> dict[str, Entry]: ...

    def entry_for(self, tokens: int, table: Table) -> Entry:
        return table[self.key_for(tokens, table)]

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """A table that gives each batch what `entry_at` does, with these keys and any it needs.

        Between two of the keys and `sizes` that have one entry, there must be no other.
        """
        return {key: entry_at(key) for key in keys}

    def with_entry(self, table: Table, keys: Collection[int], entry: Entry, reach: Reach) -> Table:
        """The table in which no batch size outside the reach has changed."""

        def entry_at(tokens: int) -> Entry:
            return entry if tokens in reach else self.entry_for(tokens, table)

        edges = (end + step for end in (reach.low - 1, reach.high) if end for step in (0, 1))
        return self.tabulate(entry_at, keys, [*table, *edges])


class Nearest(Rule):
    """vLLM's and SGLang's. A tie goes to the first key, so keys are written in ascending order."""

    usual_keys = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
    takes_any_key = True

    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        return min(keys, key=lambda key: abs(key - tokens))

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        halfway = {other: (key + other) // 2 for other in keys}
        low = max((size + 1 for other, size in halfway.items() if other < key), default=1)
        high = min((size for other, size in halfway.items() if other > key), default=None)
        return Reach(low, high)

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """An entry changes halfway between two keys, or else between a pair that is one apart."""
        ordered = sorted(keys)
        halfways = [[(low + high) // 2] for low, high in itertools.pairwise(ordered)]
        spans = itertools.pairwise(sorted({1, *keys, *sizes, 2 * ordered[-1]}))
        changes = (size for span in spans for size in _last_before_changes(entry_at, *span))
        gaps = ([*gap] for _, gap in itertools.groupby(changes, lambda M: bisect_right(ordered, M)))
        pairs = (
            size + step for gap in gaps if gap not in halfways for size in gap for step in (0, 1)
        )
        return {key: entry_at(key) for key in sorted({*keys, *pairs})}

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        return sorted({*batches, *({*present} or self.usual_keys)})

    def parse(self, content: Mapping[str, Entry]) -> Table:
        return {int(name): entry for name, entry in content.items()}

    def layout(self, table: Table) -> dict[str, Entry]:
        return {str(key): table[key] for key in sorted(table)}


def _last_before_changes(entry_at: Callable[[int], Entry], low: int, high: int) -> Iterator[int]:
    """Each size whose entry is not the next size's, found by bisection."""
    if entry_at(low) == entry_at(high):
        return
    if high == low + 1:
        yield low
        return
    middle = (low + high) // 2
    yield from _last_before_changes(entry_at, low, middle)
    yield from _last_before_changes(entry_at, middle, high)


class Bounds(Rule):
    """aiter's: the least `M_LEQ_` bound that holds, the greatest `M_GEQ_` one, or else `any`."""

    BOUNDS = (1, *(2**power for power in range(2, 14)))
    """It looks at no other bound, not even 2."""
    ANY = 2 * BOUNDS[-1]
    usual_keys = BOUNDS[:-1]
    takes_any_key = False

    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        return min((key for key in keys if tokens <= key), default=self.ANY)

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        low = max((other + 1 for other in keys if other < key), default=1)
        return Reach(low, None if key == self.ANY else key)

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        return [*self.BOUNDS, self.ANY]

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """An `M_GEQ_` entry begins at its bound, so the sizes below that get a key of their own."""
        below = [key - 1 for key in self.BOUNDS[1:] if entry_at(key - 1) != entry_at(key)]
        return {key: entry_at(key) for key in sorted([*self.keys_for((), ()), *below])}

    def parse(self, content: Mapping[str, Entry]) -> Table:
        return self.tabulate(lambda M: content[aiters_entry(content, M, self.BOUNDS) or "any"], ())

    def layout(self, table: Table) -> dict[str, Entry]:
        """A shape's file replaces the default one whole, so it must have `any`.

        An `M_LEQ_` entry hides every `M_GEQ_` one below it. There, a bound's range gets one entry.
        """
        ends = (key for key in self.BOUNDS if self.entry_for(key + 1, table) != table[key])
        last_end = max(ends, default=0)
        begins = [key for key in self.BOUNDS if key - 1 in table and key > last_end]
        at_most = [key for key in self.BOUNDS if key < min(begins, default=self.ANY)]
        return {
            **{f"M_LEQ_{key}": table[key] for key in at_most},
            **{f"M_GEQ_{key}": table[key] for key in begins},
            "any": table[begins[0] - 1 if begins else self.ANY],
        }


@dataclass(frozen=True)
class TableFile:
    table: Table
    triton: str | None = None
    """The version that it says it was tuned with."""

    @classmethod
    def read(cls, path: Path, rule: Rule) -> "TableFile":
        """An absent file has no entries."""
        content = read_json_table(path)
        version = content.pop(VERSION_KEY, None)
        try:
            table = rule.parse(content) if content else {}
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
        return cls(table, None if version is None else str(version))

    def write(self, path: Path, rule: Rule) -> None:
        version = {VERSION_KEY: self.triton} if self.triton else {}
        write_atomically(path, json_table_text({**version, **rule.layout(self.table)}))


def read_json_table(path: Path) -> Data:
    text = read_text(path, MAX_FILE_BYTES) if path.exists() else ""
    try:
        content = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is no table of configs")
    return content


def json_table_text(content: Data) -> str:
    text = json.dumps(content, indent=4) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"a table would pass the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return text


_FILE_NAME = re.compile(
    r"(?P<arch>gfx\w+-)?(?P<family>.*?)(?P<batch>-B=\d+)?(?P<sizes>-\w+=.*)?(\.json)?"
)
_OWN_BOUNDS = {
    "GEMM-AFP4WFP4_PRESHUFFLED": (31, *Bounds.BOUNDS[1:]),
    "BATCHED_GEMM-AFP4WFP4": (320, *Bounds.BOUNDS[1:]),
    "GEMM-A16W16-gated": (64, 128, 256, 512, 2048),
    "FF-A16W16-fused": (4, 8, 64, 4096),
}
"""The kernels that look at other bounds than the usual ones."""


@dataclass(frozen=True)
class Ranges:
    """A file's entries, as one kernel looks them up."""

    entries: Data
    bounds: tuple[int, ...]

    def name_serving(self, M: int) -> str | None:
        return aiters_entry(self.entries, M, self.bounds)

    def entry_serving(self, M: int) -> object:
        return self.entries.get(self.name_serving(M) or "")

    def narrowest(self, M: int) -> tuple[str, Data]:
        """The name for M's own entry, and the entry beside it that stops it serving more sizes."""
        if (self.name_serving(M) or "").startswith("M_GEQ_"):
            name = f"M_GEQ_{max(bound for bound in self.bounds if bound <= M)}"
            side, edge = "M_GEQ", min((b for b in self.bounds if b > M), default=None)
        else:
            name = next((f"M_LEQ_{bound}" for bound in self.bounds if bound >= M), "any")
            side, edge = "M_LEQ", max((b for b in self.bounds if b < M), default=None)
        if edge is None or (entry := self.entry_serving(edge)) is None:
            return name, {}
        return name, {f"{side}_{edge}": entry}

    def with_configs(self, configs: Mapping[int, Data], path: Path) -> Data:
        """Of the configs for one range, the largest size's is taken."""
        entries = dict(self.entries)
        for M in configs:
            entries |= self.narrowest(M)[1]
        entries |= {self.narrowest(M)[0]: configs[M] for M in sorted(configs)}
        if configs and self.name_serving(Bounds.ANY) is None:
            warn(
                f"aiter's default for {path.name} was not found, so sizes that were not tuned get "
                f"another's winner, which can be far slower; {HOW_TO_NAME}, give the file the name "
                "that aiter looks for, and export it anew"
            )
            entries.setdefault("any", configs[max(configs)])
        return {name: entries[name] for name in sorted(entries, key=_place_of)}


def ranges_today(path: Path, arch: str, package: Path | None) -> tuple[Ranges, Ranges]:
    """What aiter runs for a file's shape, and its default for all shapes. Both may be empty."""
    name = _FILE_NAME.fullmatch(path.name)
    assert name is not None
    bounds = tuple(sorted(_OWN_BOUNDS.get(name["family"], Bounds.BOUNDS)))
    default_name = f"{name['arch']}{name['family']}.json" if name["arch"] else "DEFAULT.json"
    folders = [path.parent, *(_folders(path, name, arch, package) if package else ())]
    folder = next((each for each in folders if (each / default_name).exists()), path.parent)
    default = _read(folder / default_name) if name["sizes"] else {}
    shapes = [path, *(each / path.name for each in folders if (each / default_name).exists())]
    shapes.append(folder / path.name.replace(name["batch"] or "", ""))
    return Ranges(next(filter(None, map(_read, shapes)), default), bounds), Ranges(default, bounds)


def _folders(path: Path, name: re.Match[str], arch: str, package: Path) -> list[Path]:
    """Where aiter keeps such a file. Only its older layout has the architecture in the name."""
    configs, is_gluon = triton_configs(package), "gluon" in path.parts[-4:]
    if name["arch"]:
        return [configs / "gemm" / "gluon"] * is_gluon + [configs / "gemm"]
    family = name["family"].lower().replace("-", "_")
    backends = ["gluon"] if is_gluon else ["triton", "gluon"]
    return [configs / arch / backend / "gemm" / family for backend in backends]


def _read(path: Path) -> Data:
    entries = read_json_table(path)
    for name, entry in entries.items():
        if re.fullmatch(r"M_[LG]EQ_\d+|any", name) and not isinstance(entry, dict):
            raise InputError(f"{path}: its {name} is no config")
    return entries


def _place_of(name: str) -> tuple[int, int]:
    if match := re.fullmatch(r"M_([LG])EQ_(\d{1,9})", name):
        return "LG".index(match[1]), int(match[2])
    return 2, 0


_TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")


@dataclass(frozen=True)
class Written:
    path: str
    written: list[str]
    kept: list[str]
    """The entries that the file already had, with other values."""


Layout = Callable[[Path, str, Mapping[int, Result], bool], tuple[Data, Written]]
"""From a file, an architecture, winners by size and `--replace`, to the file's new content."""


def for_vllm(
    path: Path, arch: str, winners: Mapping[int, Result], replace: bool
) -> tuple[Data, Written]:
    theirs, ours = read_json_table(path), {str(size): winners[size] for size in sorted(winners)}
    kept = [n for n in ours if n in theirs and not (replace or _may_replace(ours[n], theirs[n]))]
    added = {name: ours[name].config for name in ours if name not in kept}
    merged = theirs | added
    # Between two keys that are equally near, a server takes the first.
    order = sorted(merged, key=lambda name: int(name) if name.isdecimal() else 0)
    return {name: merged[name] for name in order}, Written(str(path), [*added], kept)


def for_aiter(
    package: Path | None, path: Path, arch: str, winners: Mapping[int, Result], replace: bool
) -> tuple[Data, Written]:
    today, default = ranges_today(path, arch, package)
    sizes = {today.narrowest(M)[0]: M for M in sorted(winners)}

    def is_kept(name: str, M: int) -> bool:
        """An entry that was tuned for this shape has to be beaten. The default's does not."""
        entry = today.entry_serving(M)
        is_tuned = entry != default.entry_serving(M) if default.entries else name in today.entries
        return bool(entry and is_tuned) and not (replace or _may_replace(winners[M], entry))

    kept = [name for name, M in sizes.items() if is_kept(name, M)]
    added = {name: M for name, M in sizes.items() if name not in kept}
    content = today.with_configs({M: winners[M].config for M in added.values()}, path)
    return content, Written(str(path), [*added], kept)


def write_config_files(
    template: str, records: Iterable[Record], by: str, layout: Layout, replace: bool = False
) -> list[Written]:
    """One file for each value of the template's placeholders, such as `N={N}-K={K}.json`."""
    winners: defaultdict[Path, dict[int, Result]] = defaultdict(dict)
    owners: dict[Path, Data] = {}
    triton, chosen = _of_newest_triton(records)
    for record in chosen:
        facts, result = _facts(record.problem), record.results[0]
        if type(size := facts.pop(by, None)) is not int:
            raise InputError(f"{unknown('size', by, record.problem.key)}; name it with --by")
        path = _filled(template, facts)
        _require_loadable(result.config, path, record.problem.arch)
        owner = owners.setdefault(path, facts)
        if differing := [name for name in owner | facts if owner.get(name) != facts.get(name)]:
            raise InputError(
                f"winners that differ in {differing[0]} would share {path}; put "
                f"{{{differing[0]}}} in the name, or choose with --shape"
            )
        winners[path][size] = result
    with locked(*winners):
        for path in winners:
            _require_table(path, triton)
        merged = {p: layout(p, str(owners[p]["arch"]), winners[p], replace) for p in winners}
        write_together({path: json_table_text(content) for path, (content, _) in merged.items()})
    return [written for _, written in merged.values()]


def _of_newest_triton(records: Iterable[Record]) -> tuple[str, list[Record]]:
    """The version of the latest search, and its records from the oldest to the newest."""
    ordered = sorted(records, key=lambda record: record.results[0].date)
    version = ordered[-1].problem.triton
    if others := sorted({record.problem.triton for record in ordered} - {version}):
        warn(f"only Triton {version}'s winners are exported, and not those of {', '.join(others)}")
    return version, [record for record in ordered if record.problem.triton == version]


def _require_loadable(config: Data, path: Path, arch: str) -> None:
    """A file with one of a server's names is launched by that server's kernel."""
    if any(isinstance(value, dict) for value in config.values()):
        raise InputError(f"{show(config)} holds values that plain JSON cannot")
    for file in files_named_in(path.name):
        known = {*_TILE, *(KNOBS if arch.startswith("gfx") else KNOBS - AMD_KNOBS)}
        known |= {"SPLIT_K", "USE_TMA"} if file.op == "moe" else set()
        if strays := sorted(config.keys() - known | {*_TILE} - config.keys()):
            verb = "has" if strays[0] in config else "lacks"
            raise InputError(f"a winner {verb} {strays[0]}, so {path.name} would crash the server")
        if file.op == "block_fp8" and file.block_shape and file.block_shape[1] % config[_TILE[2]]:
            raise InputError(f"{path.name} needs a BLOCK_SIZE_K that divides its block")


def _require_table(path: Path, triton: str) -> None:
    version = (content := read_json_table(path)).pop(VERSION_KEY, triton)
    if content and not any(re.fullmatch(r"(M_[LG]EQ_)?\d+|any", name) for name in content):
        raise InputError(f"{path} is no table of configs")
    if version != triton:
        raise InputError(f"{path} is for Triton {version}, and the winners are for {triton}")


def _may_replace(result: Result, entry: object) -> bool:
    """With the same config, or with one that has beaten this very entry as its baseline."""
    has_won = result.against == "baseline" and result.gain and result.gain.verdict == "faster"
    was_raced = isinstance(entry, dict) and entry.items() <= (result.baseline or {}).items()
    return result.config == entry or bool(has_won and entry and was_raced)


def _facts(problem: Problem) -> Data:
    dtypes = dict.fromkeys(operand.split()[0] for operand in problem.operands.values())
    gpu = {"device": problem.device.replace(" ", "_"), "arch": problem.arch}
    return gpu | {"dtype": "_".join(dtypes)} | problem.constants | problem.key


def _filled(template: str, facts: Data) -> Path:
    def value(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in facts:
            raise InputError(unknown("placeholder", placeholder[1], facts))
        return str(facts[placeholder[1]]).replace("/", "_")

    return Path(re.sub(r"\{(\w+)\}", value, template))
