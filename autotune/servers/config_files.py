"""Stored winners as the JSON tables, by token count, that aiter's and vLLM's kernels read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError, unknown
from autotune.files.text import read_text, write_atomically
from autotune.space.values import Data, show
from autotune.store.records import Problem, Record

AITER_BOUNDS = (1, *(2**power for power in range(2, 14)))
"""aiter looks at no other bound, not even 2."""

Layout = Callable[[Mapping[int, Data]], dict[str, Data]]


def for_vllm(winners: Mapping[int, Data]) -> dict[str, Data]:
    return {str(size): winners[size] for size in sorted(winners)}


def for_aiter(winners: Mapping[int, Data]) -> dict[str, Data]:
    """A shape's file replaces the default one whole, so it must end in `any`."""
    table = {}
    for size in sorted(winners):
        bound = next((f"M_LEQ_{bound}" for bound in AITER_BOUNDS if size <= bound), "any")
        table[bound] = winners[size]
    return table | {"any": winners[max(winners)]}


@dataclass(frozen=True)
class Written:
    path: str
    written: list[str]
    kept: list[str]
    """The entries that the file already had, with other values."""


def write_config_files(
    template: str, records: Iterable[Record], by: str, layout: Layout, replace: bool = False
) -> list[Written]:
    """One file for each value of the template's placeholders, such as `N={N}-K={K}.json`."""
    winners: defaultdict[Path, dict[int, Data]] = defaultdict(dict)
    owners: dict[Path, Data] = {}
    for record in sorted(records, key=lambda record: record.results[0].date):  # The newest wins.
        facts, config = _facts(record.problem), record.results[0].config
        if type(size := facts.pop(by, None)) is not int:
            raise InputError(f"{unknown('size', by, record.problem.key)}; name it with --by")
        if any(isinstance(value, dict) for value in config.values()):
            raise InputError(f"{show(config)} holds values that plain JSON cannot")
        path = _filled(template, facts)
        owner = owners.setdefault(path, facts)
        if differing := [name for name in owner | facts if owner.get(name) != facts.get(name)]:
            raise InputError(
                f"winners that differ in {differing[0]} would share {path}; put "
                f"{{{differing[0]}}} in the name, or choose with --shape"
            )
        winners[path][size] = config
    present = {path: read_config_file(path) if path.exists() else {} for path in winners}
    return [_write(path, layout(winners[path]), present[path], replace) for path in winners]


def read_config_file(path: Path) -> Data:
    try:
        table = json.loads(read_text(path).strip() or "{}")
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} is no table of configs")
    return table


def _write(path: Path, ours: dict[str, Data], theirs: Data, replace: bool) -> Written:
    kept = [] if replace else [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    merged = theirs | {name: config for name, config in ours.items() if name not in kept}
    write_atomically(path, json.dumps(merged, indent=4) + "\n")
    return Written(str(path), [name for name in ours if name not in kept], kept)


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
