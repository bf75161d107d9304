"""Exporting a kernel's stored winners as tables by batch size, in vLLM's layout or aiter's.

`write_config_files` sorts the winners into files, and `for_vllm` or `for_aiter` merges them with
what each file holds. An entry that is there stays, unless a winner has beaten it or the user says
to replace it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.amd.aiter import NAMING_AITER, triton_configs
from autotune.errors import InputError, unknown_name, warn
from autotune.servers.aiter import snake_case
from autotune.servers.vllm import files_named_in
from autotune.space.size_table import (
    ENTRY_NAME,
    VERSION_KEY,
    Bounds,
    editing_tables,
    read_json_table,
)
from autotune.space.values import Data, show
from autotune.store.records import Problem, Record, SearchResult
from autotune.targets import AMD_KNOBS, KNOBS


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
    with editing_tables(*winners) as contents:
        for path in winners:
            _require_table(contents[path], path, triton)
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
    for file in files_named_in(path.name):
        known = tile | (KNOBS if arch.startswith("gfx") else KNOBS - AMD_KNOBS)
        if file.op == "moe":
            known |= {"SPLIT_K", "USE_TMA"}
        if strays := sorted((config.keys() - known) | (tile - config.keys())):
            verb = "has" if strays[0] in config else "lacks"
            raise InputError(f"a winner {verb} {strays[0]}, so {path.name} would crash the server")
        block = file.block_shape
        if file.op == "block_fp8" and block and block[1] % config["BLOCK_SIZE_K"]:
            raise InputError(f"{path.name} needs a BLOCK_SIZE_K that divides its block")


def _require_table(content: Data, path: Path, triton: str) -> None:
    version = content.pop(VERSION_KEY, triton)
    if content and not any(map(ENTRY_NAME.fullmatch, content)):
        raise InputError(f"{path} is no table of configs")
    if version != triton:
        raise InputError(f"{path} is for Triton {version}, and the winners are for {triton}")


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
    # Between two keys that are equally near, a server takes the first.
    order = sorted(content, key=lambda name: int(name) if name.isdecimal() else 0)
    return {name: content[name] for name in order}, written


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
    rule = Bounds(tuple(sorted(_OWN_BOUNDS.get(file_name["family"], Bounds.BOUNDS))))
    today, default = _aiter_today(package, path, file_name, arch)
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
            f"aiter's default for {path.name} was not found, so sizes that were not tuned get "
            f"another's winner, which can be far slower; {NAMING_AITER}, give the file the name "
            "that aiter looks for, and export it anew"
        )
        content.setdefault("any", added[max(added, key=sizes.__getitem__)])
    ordered = {name: content[name] for name in sorted(content, key=_place_of)}
    return ordered, Written(str(path), [*added], kept)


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
    return entries


def _place_of(name: str) -> tuple[int, int]:
    """Order a file as aiter does: upper bounds, then lower bounds, then the rest."""
    if match := re.fullmatch(r"M_([LG])EQ_(\d{1,9})", name):
        return "LG".index(match[1]), int(match[2])
    return 2, 0
