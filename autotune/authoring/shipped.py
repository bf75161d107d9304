"""A shipped table, as one GPU sees it: its shapes, its winner for a call, and why that misses."""

import inspect
import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from autotune.authoring.shortlist import is_same_call
from autotune.errors import InputError
from autotune.files.writing import locked, write_atomically
from autotune.inputs.shape import Shape
from autotune.ops.workload import Workload
from autotune.runtime.choice import Choice
from autotune.runtime.lookup import Records
from autotune.space.values import Data, Point
from autotune.store.misses import differences, why_missed
from autotune.store.records import Problem, Record, Result
from autotune.store.store import Store
from autotune.store.table import read_table, read_whole_table, table_text
from autotune.targets import Target
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import problem_of

_MOST_VARIANTS = 8


@dataclass(frozen=True)
class Lookup:
    """What a frozen program would find for a call, with only the table to go by."""

    problem: Problem
    """Where the call's winner is looked for."""
    point: Point | None
    """None for a miss."""


class Shipped:
    def __init__(self, path: Path, target: Target) -> None:
        self._store, self._lookups = Store(Path(os.devnull), path), Records()
        finished = [record for record in read_table(path).values() if record.is_tuned]
        own = {record.kernel for record in finished if is_on(record.problem, target)}
        self.records = [r for r in finished if r.kernel not in own or is_on(r.problem, target)]
        """Of each kernel: this GPU's, or all if it has none. A variant follows its problem."""
        self.records.sort(key=lambda record: record.problem.variant or "")

    def records_for(self, bound: BoundCall) -> list[Record]:
        """Of the same call in any version, the most similar first."""
        problem = problem_of(bound)

        def unlikeness(record: Record) -> tuple[bool, float, bool]:
            stored = record.problem
            is_other_size = not has_sizes_of(record.results[0], bound)
            return is_other_size, problem.distance(stored), stored != problem

        alike = (record for record in self.records if is_same_call(record.problem, problem))
        return sorted(alike, key=unlikeness)

    def look_up(self, bound: BoundCall, record: Record | None) -> Lookup:
        problem, variant = problem_of(bound), record and record.problem.variant
        if variant and ", part " in variant:
            problem = structs.replace(problem, variant=variant)
        for _ in range(_MOST_VARIANTS):
            found = self._lookups.look_up(bound, problem, self._store, None, may_tune=False)
            if isinstance(found, Choice):
                return Lookup(problem, found.point)
            if found in (None, problem.variant):
                break
            problem = structs.replace(problem, variant=found)
        return Lookup(problem, None)

    def why_missed(self, problem: Problem, record: Record | None) -> str:
        if record is None:
            return why_missed(problem, self._store.summaries(problem.kernel))
        return ", and ".join(differences(record.problem, problem))

    def add(self, record: Record) -> None:
        """For later lookups. The file is not changed."""
        self._lookups.by_id[record.problem.id] = record


def is_on(problem: Problem, target: Target) -> bool:
    gpu = target.name, target.arch, target.cu_count
    return (problem.device, problem.arch, problem.cu_count) == gpu


def has_sizes_of(result: Result, bound: BoundCall) -> bool:
    """Whether it was timed on this very call, and not on another of its bucket."""
    return all(result.sizes.get(name, size) == size for name, size in bound.sizes.items())


def result_of(record: Record, bound: BoundCall) -> Result:
    return record.result_for(bound.domain.outline()) or record.results[0]


def shape_of(record: Record, workload: Workload) -> Shape | None:
    """The shape for which a workload would make a record's call, if the record tells."""
    result, signature = record.results[0], inspect.signature(workload.function)
    given = result.shape
    if given is None:  # It was tuned by a program's own call, or by an earlier release.
        known = {name.lower(): value for name, value in _shown_by_call(record).items()}
        given = {
            name: known[name.lower()] for name in signature.parameters if name.lower() in known
        }
    sizes = {name: value for name, value in given.items() if type(value) is int}
    settings = {n: v for n, v in given.items() if n not in sizes and n not in workload.settings}
    with suppress(InputError):
        workload.arguments(shape := Shape(sizes, result.name or "", settings), "cuda")
        return shape
    return None


def _shown_by_call(record: Record) -> Data:
    """Its sizes, and what commands pass to a workload beside them."""
    operands, sizes = record.problem.operands, record.results[0].sizes
    dtypes = [layout.split()[0] for layout in operands.values()]
    floats = [each for each in dtypes if each in ("bfloat16", "float16")]
    floats += [each for each in dtypes if each == "float32"]
    orders = "".join("N" if "row-major" in each else "T" for each in [*operands.values()][:2])
    guesses = {
        "dtype": floats[0] if floats else None,
        "layout": orders if len(orders) == 2 else None,
        "bias": "bias" in operands,
        "batch": sizes.get("B", 1) != 1 and sizes["B"],
    }
    guessed = {name: value for name, value in guesses.items() if value}
    return guessed | {name: size for name, size in sizes.items() if type(size) is int}


def replace_records(path: Path, updates: Mapping[str, Record], superseded: set[str]) -> None:
    """Both go by problem id. The table is read again, since another writer may have changed it."""
    with locked(path):
        kept = read_whole_table(path).all_but({*superseded, *updates})
        write_atomically(path, table_text(itertools.chain(kept, updates.values())))
