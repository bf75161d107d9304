"""Stored winners as the JSON tables, by token count, that aiter's and vLLM's kernels read."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError, unknown, warn
from autotune.files.writing import locked, write_together
from autotune.servers.aiter_ranges import ranges_today
from autotune.servers.file_names import files_named_in
from autotune.servers.tables import VERSION_KEY, json_table_text, read_json_table
from autotune.space.values import Data, show
from autotune.store.records import Problem, Record, Result
from autotune.targets import AMD_KNOBS, KNOBS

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
