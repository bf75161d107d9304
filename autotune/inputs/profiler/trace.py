"""The calls of a trace's GEMMs, each with the time of the kernels that it launched."""

import itertools
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError, warn
from autotune.inputs.demand import Demand
from autotune.inputs.profiler.events import read_events
from autotune.inputs.profiler.operators import OPERATORS, Input, gemm_of, linear_strides

MAX_SIGNATURES = 50_000

_INPUTS = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
_CALLS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")

# A kernel may come anywhere in the file, so the events wait in a temporary database, on disk.
_TABLES = """
    CREATE TABLE calls (id, thread, start, stop, operator, signature);
    CREATE TABLE launches (correlation INTEGER PRIMARY KEY, id, thread, time);
    CREATE TABLE kernels (correlation, id, us);
    CREATE TABLE owners (correlation INTEGER PRIMARY KEY, call);
    CREATE INDEX calls_by_id ON calls (id) WHERE signature IS NOT NULL;
    CREATE TABLE times (call INTEGER PRIMARY KEY, us);
"""
_TIMELINE = """
    SELECT thread, start, stop, rowid FROM calls UNION ALL
    SELECT thread, time, NULL, correlation FROM launches WHERE time IS NOT NULL
    ORDER BY 1, 2, 3 DESC
"""
# A kernel belongs to the call around its launch. Only where there is none does its id count, and
# not if that merely repeats the correlation, as some profilers' ids do.
_ADD_TIMES = """
    INSERT INTO times SELECT coalesce(call, (
        SELECT rowid FROM calls
        WHERE calls.id = coalesce(launches.id, kernels.id) AND signature IS NOT NULL
        AND (time IS NULL OR calls.id != correlation)
    ), 0), total(us)
    FROM kernels LEFT JOIN launches USING (correlation) LEFT JOIN owners USING (correlation)
    GROUP BY 1
"""
_TIMED_CALLS = """
    SELECT thread, start, stop, operator, signature, coalesce(us, 0)
    FROM calls LEFT JOIN times ON call = calls.rowid
    WHERE signature IS NOT NULL ORDER BY thread, start, stop DESC
"""


class _Call(NamedTuple):
    thread: str
    start: float
    stop: float
    operator: str
    signature: int
    us: float

    def holds(self, other: "_Call") -> bool:
        return self.thread == other.thread and self.start < other.start < other.stop <= self.stop


def read_trace(path: Path) -> list[Demand]:
    counts: Counter[int] = Counter()
    times: dict[int, float] = {}
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            signatures = _store_events(path, database)
            owners = _owners(database.execute(_TIMELINE))
            database.executemany("INSERT INTO owners VALUES (?, ?)", owners)
            database.execute(_ADD_TIMES)
            for call in _library_calls(map(_Call._make, database.execute(_TIMED_CALLS))):
                counts[call.signature] += 1
                times[call.signature] = times.get(call.signature, 0) + call.us
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot sort the events of {path} in a temporary file: {error}") from None
    except (TypeError, AttributeError, OverflowError, sqlite3.Error):
        raise InputError(f"{path} has an event that is not as torch's profiler writes it") from None
    demands, skipped = [], Counter[str]()
    for number, count in sorted(counts.items()):
        try:
            demands.append(_demand(signatures[number], count, times[number]))
        except InputError as error:
            skipped[str(error)] += count
    causes = "; ".join(f"{n} because {cause}" for cause, n in skipped.most_common(3))
    if not demands:
        why = f"its calls were skipped, {causes}" if skipped else "it has no aten::mm or the like"
        raise InputError(f"{path} is a trace, but names no GEMM: {why}")
    if skipped:
        warn(f"{path}: skipped {skipped.total()} of its calls: {causes}")
    return demands


def _store_events(path: Path, database: sqlite3.Connection) -> list[str]:
    """Returns the calls' signatures by number. Each is an operator and its inputs, as JSON."""
    signatures: dict[str, int] = {}
    for event in read_events(path):
        name, category = event.get("name"), str(event.get("cat")).lower()
        args = event.get("args") or {}
        id = args.get("External id", args.get("external id")) or None
        correlation = args.get("correlation")
        thread, start = f"{event.get('pid')} {event.get('tid')}", event.get("ts", 0)
        is_on_host = event.get("ph", "X") == "X" and not category.startswith("gpu_")
        if is_on_host and (name in OPERATORS or category in _CALLS):
            number = None  # Any other operator only keeps its own kernels from a GEMM's time.
            if name in OPERATORS:
                signature = json.dumps([name, *map(args.get, _INPUTS)])
                number = signatures.setdefault(signature, len(signatures))
            if number == MAX_SIGNATURES:
                raise InputError(f"{path} has more than the limit of {MAX_SIGNATURES:,} shapes")
            row = id, thread, start, start + event.get("dur", 0), name, number
            database.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", row)
        elif category == "kernel":
            kernel = correlation, id, event.get("dur", 0)
            database.execute("INSERT INTO kernels VALUES (?, ?, ?)", kernel)
        elif category in _LAUNCHES and correlation is not None:
            # Times are rounded, so either end of a launch may seem to lie in the next operator.
            middle = start + event.get("dur", 0) / 2 if "ts" in event else None
            launch = correlation, id, thread, middle
            database.execute("INSERT OR REPLACE INTO launches VALUES (?, ?, ?, ?)", launch)
    return list(signatures)


def _owners(timeline: Iterable[tuple[str, float, float | None, int]]) -> Iterator[tuple[int, int]]:
    """Each launch's correlation, with the row of the innermost call around it on its thread."""
    for _, events in itertools.groupby(timeline, itemgetter(0)):
        open_calls: list[tuple[float, int]] = []
        for _, time, stop, number in events:
            while open_calls and open_calls[-1][0] < time:
                open_calls.pop()
            if stop is not None:
                open_calls.append((stop, number))
            elif open_calls:
                yield number, open_calls[-1][1]


def _library_calls(calls: Iterable[_Call]) -> Iterator[_Call]:
    """One for each nest of operators, from calls in the order of their threads and starts.

    Under autocast an operator calls itself again, with the types that count. On a CPU, one may be
    built on others. Whatever launched a kernel did call the library.
    """
    outer = None
    for call in calls:
        if outer is None or not outer.holds(call):
            yield from [outer] if outer else []
            outer = call
        elif not outer.us and (call.us or call.operator == outer.operator):
            outer = call
        elif call.us:
            yield call
    yield from [outer] if outer else []


def _demand(signature: str, count: int, us: float) -> Demand:
    operator, sizes, strides, types, values = json.loads(signature)
    if not sizes:
        raise InputError("no sizes are recorded; profile with record_shapes=True")
    try:
        if not strides:
            warn("a trace of an older torch has no strides, so each GEMM is taken to be x @ w.T")
            strides = linear_strides(operator, sizes)
        columns: Iterable[Any] = zip(
            sizes, strides, types, values or [""] * len(sizes), strict=True
        )
        gemm = gemm_of(operator, [*map(Input._make, columns)])
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, AttributeError):
        raise InputError(f"the inputs are not those of {operator}") from None
    return Demand(gemm, count, gpu_us=us or None)
