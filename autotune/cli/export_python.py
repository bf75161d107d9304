"""`autotune export python` fills in a copy of exported.py. What is stored goes in as literals."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli import arguments
from autotune.cli.view import View, display, grouped, provenance
from autotune.errors import InputError, warn
from autotune.space.values import Data, canonical, is_number, next_pow2, show_value
from autotune.store.records import Record
from autotune.targets import INTERPRETER, family_of

_TABLE = attrgetter("kernel", "problem.arch", "problem.cu_count", "problem.device")


def export_python(
    file: Annotated[Path, typer.Argument(metavar="FILE.py")],
    kernel: Annotated[str | None, typer.Argument(metavar="[KERNEL]", help="Only this one.")] = None,
    json: arguments.Json = False,
) -> None:
    """Write the stored winners as a module that needs only Triton."""
    template = Path(__file__).with_name("exported.py").read_text(encoding="utf-8")
    destination = arguments.Destination(file, lambda text: text.startswith(template[:60]))
    newest_first = sorted(_winners(kernel), key=lambda record: record.results[0].date, reverse=True)
    winners, listed = [], []
    for records in sorted(grouped(newest_first, _TABLE), key=lambda records: _TABLE(records[0])):
        newest = records[0].problem  # The store also holds the kernel's earlier versions.
        current = [record for record in records if record.problem.code == newest.code]
        rows = [f"        {row!r},\n" for row in _rows(current)]
        winners += [f"    {_TABLE(current[0])!r}: ({_buckets(current)!r}, [\n", *rows, "    ]),\n"]
        found = {"version": newest.version, "winners": len(rows), "gpu": provenance(newest)}
        listed.append({"kernel": newest.kernel} | found)
    if not listed:
        raise InputError("the store has no winners to export")
    destination.write(template.replace(" = {}\n", "".join([" = {\n", *winners, "}\n"]), 1))
    display(json, listed, View(rows=listed))


def _winners(kernel: str | None) -> Iterator[Record]:
    """Yield records with only the newest winner that an ordinary call could get."""
    for _, record in arguments.stored_items(Record, kernel, None):
        result = next((result for result in record.results if not result.is_shortlist), None)
        if result is None or record.is_rejected(result.config):
            continue
        objects = [value for value in result.config.values() if isinstance(value, list | dict)]
        if any([*value] != ["dtype"] for value in objects):
            warn(f"{record.kernel}: a winner with a hook, a layout or another object is left out")
        else:
            yield Record(record.problem, [result])


def _rows(records: list[Record]) -> list[tuple[Data, Data]]:
    """Pair each call with its newest winner. A tensor is named if `dtype` leaves it in doubt."""
    kinds = {(_dtype(each), *pair) for each in records for pair in each.problem.operands.items()}
    counts = Counter((dtype, name) for dtype, name, _ in kinds)
    in_doubt = {name for (_, name), count in counts.items() if count > 1}
    in_doubt.update(*(record.problem.constants for record in records))  # Some calls pass None.
    rows: dict[str, tuple[Data, Data]] = {}
    for record in records:
        problem, result = record.problem, record.results[0]
        call = {"dtype": _dtype(record)} | problem.constants
        call |= {name: problem.operands[name] for name in problem.operands if name in in_doubt}
        call |= {name: result.sizes.get(name, value) for name, value in problem.key.items()}
        target = INTERPRETER if problem.is_interpreted else family_of(problem.arch)
        # A list keeps other GPUs' knobs, and a space leaves out a default that Config has wrong.
        lacked = {*filter(target.lacks, result.config)} if "list" in result.space else ()
        config = {name: value for name, value in result.config.items() if name not in lacked}
        config.setdefault("num_stages", target.default_stages)
        rows.setdefault(canonical(call), ({name: _plain(call[name]) for name in call}, config))
    return sorted(rows.values(), key=lambda row: [*filter(is_number, row[0].values())])


def _dtype(record: Record) -> str:
    return next(iter(record.problem.operands.values()), "").partition(" ")[0]


def _plain(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_plain, data))
    return show_value(data) if isinstance(data, dict) else data


def _buckets(records: list[Record]) -> Data:
    """A function's buckets are not stored, but its keys may show that they are powers of two."""
    return {
        name: "pow2"
        for record in records
        for name, size in record.results[0].sizes.items()
        if type(size) is int and size != record.problem.key.get(name) == next_pow2(size)
    } | (records[0].results[0].buckets or {})
