"""The calls of a trace's GEMMs, each with the time of the kernels that it launched.

From the inputs that the profiler records of an operator to the GEMM that torch asks for.

A trace's events, one at a time: a trace can be far larger than memory.
"""

import itertools
import json
import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from autotune.errors import InputError, warn
from autotune.files import open_text
from autotune.inputs.gemm import (
    MX_SCALE,
    NVFP4_SCALE,
    ROW_SCALE,
    SCALE_BLOCK,
    TENSOR_SCALE,
    Demand,
    Gemm,
    gemm_from,
    library_name,
)

MAX_EVENT_BYTES = 16 * 2**20
MAX_DEPTH = 1000

_PIECE = 2**16


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    events = ijson.sendable_list()
    with open_text(path) as file:
        piece = file.read(_PIECE)
        where = "item" if piece.lstrip().startswith("[") else "traceEvents.item"
        parser = ijson.items_coro(events, where, use_float=True)
        size = depth = 0  # Since the last event.
        try:
            while piece:
                size += len(piece)
                depth += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
                if size > MAX_EVENT_BYTES or depth > MAX_DEPTH:
                    raise InputError(
                        f"{path}: an event is over the limit of {MAX_EVENT_BYTES // 2**20} MiB or "
                        f"{MAX_DEPTH:,} levels"
                    )
                parser.send(piece.encode())
                if events:
                    size = depth = 0
                yield from (event for event in events if isinstance(event, dict))
                events.clear()
                piece = file.read(_PIECE)
            parser.close()
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} is a trace, but is damaged or cut short ({cause})") from None


_ADDING = ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_")
_SCALED = {"_scaled_mm": (2, 3, 4, 6), "_scaled_mm_v2": (2, 5, 8, 9)}
"""Where the two scales, the bias and the result's type are among the inputs."""
OPERATORS = {f"aten::{name}" for name in ("mm", "bmm", "_int_mm", *_ADDING, *_SCALED)}
"""Those that call the library. `linear`, `matmul` and `einsum` call one of these."""

_C_TYPES = {"signed char": "int8", "int": "int32"}
_SCALAR_TYPES = {
    "3": "int32",
    "5": "fp16",
    "6": "fp32",
    "7": "fp64",
    "15": "bf16",
    "23": "bf8_r",
    "24": "f8_r",
    "25": "bf8_fnuz_r",
    "26": "f8_fnuz_r",
}
"""A dtype that is an argument is recorded as its number in `c10::ScalarType`."""

Options = dict[str, Any]


class Input(NamedTuple):
    sizes: list[Any]
    """For a list of tensors, a list for each."""
    strides: list[Any]
    type: str
    value: str

    @property
    def dtype(self) -> str:
        plain = _C_TYPES.get(self.type, self.type.removeprefix("c10::"))
        if (name := library_name(plain)) is None:
            raise InputError(f"the library has no type for {self.type[:40]}")
        return name


def gemm_of(operator: str, inputs: list[Input]) -> Gemm:
    name = operator.removeprefix("aten::")
    a, b, *rest = inputs[name in _ADDING :]
    scalars = [each.value for each in rest if each.type == "Scalar"]
    options: Options = {"precision": "int32" if name == "_int_mm" else a.dtype}
    if name in _SCALED:
        options |= _scaled(a, b, *(inputs[index] for index in _SCALED[name]))
    elif len(scalars) % 2 and name != "_addmm_activation":  # One more than none, or beta and alpha.
        options["precision"] = _scalar_type(scalars.pop(0))
    if name in _ADDING:
        options |= _epilogue(name, inputs[0], scalars)
    last = inputs[0] if name.endswith("_") else inputs[-1]
    out = last if last is not b and len(last.sizes) == len(a.sizes) else None
    if out and _storage(out)[0] == "T":  # It is as the library writes it, so nothing is swapped.
        a, b, out = _transposed(b), _transposed(a), _transposed(out)
    return gemm_from(options | _operands(a, b, out) | {"a_type": b.dtype, "b_type": a.dtype})


def linear_strides(operator: str, sizes: list[list[Any]]) -> list[list[int]]:
    """For each input, with the weights stored by columns and the other matrices by rows."""
    weights = 1 + (operator.removeprefix("aten::") in _ADDING)

    def strides(index: int, rows: int, columns: int) -> list[int]:
        return [rows * columns, *([1, rows] if index == weights else [columns, 1])]

    return [strides(i, *each[-2:]) if len(each) > 1 else [] for i, each in enumerate(sizes)]


def _operands(a: Input, b: Input, out: Input | None) -> Options:
    *batch, M, K, N = map(int, [*a.sizes, b.sizes[-1]])
    packing = 2 if a.dtype == "f4_r" else 1  # torch counts pairs.
    options: Options = {"m": N, "n": M, "k": K * packing, "batch_count": math.prod(batch)}
    for operand, tensor in (("a", b), ("b", a), ("c", out), ("d", out)):
        if tensor is None:
            continue
        trans, leading = _storage(tensor)
        if operand in "ab":
            options[f"trans{operand.upper()}"] = trans
        if leading:
            options[f"ld{operand}"] = leading * (packing if operand in "ab" else 1)
            if options["batch_count"] > 1:
                options[f"stride_{operand}"] = tensor.strides[0]
    return options


def _storage(matrix: Input) -> tuple[str, int | None]:
    """The library's transpose and leading dimension, which is None if torch first makes a copy."""
    rows, columns, row_step, column_step = map(int, matrix.sizes[-2:] + matrix.strides[-2:])
    if column_step == 1 and row_step >= columns:
        return "N", row_step
    if row_step == 1 and column_step >= rows:
        return "T", column_step
    return "N", None


def _transposed(matrix: Input) -> Input:
    sizes, strides = ([*each[:-2], each[-1], each[-2]] for each in (matrix.sizes, matrix.strides))
    return matrix._replace(sizes=sizes, strides=strides)


def _epilogue(name: str, addend: Input, scalars: list[str]) -> Options:
    beta, alpha, is_gelu = (*scalars, "", "", "")[:3]
    options: Options = {"alpha": alpha or 1}
    if name == "_addmm_activation":
        options["activation_type"] = "gelu" if is_gelu == "True" else "relu"
    is_bias = len(addend.sizes) == 1 and "baddbmm" not in name and float(beta or 1) == 1
    return options | ({"bias_vector": True} if is_bias else {"beta": beta or 1})


def _scaled(
    a: Input, b: Input, scale_a: Input, scale_b: Input, bias: Input, dtype: Input
) -> Options:
    """The kind of scales is told by how many there are, since a list of them has no type."""
    (M, K), N = a.sizes, b.sizes[1]
    counts = _elements(scale_a), _elements(scale_b)
    options: Options = {"bias_vector": True, "bias_type": bias.dtype} if bias.type else {}
    options |= {"precision": _scalar_type(dtype.value)} if dtype.type else {}
    if b.dtype == "f4_r":
        is_nvfp4 = "e4m3" in scale_b.type or (
            scale_b.type == "TensorList" and counts[1] >= N * K / 8
        )
        mode = NVFP4_SCALE if is_nvfp4 else MX_SCALE
    elif counts in ((1, 1), (M, N)):
        mode = TENSOR_SCALE if counts == (1, 1) else ROW_SCALE
    elif counts[1] >= N * K / 32:
        mode = MX_SCALE
    else:
        return options | {SCALE_BLOCK: "1x128" if counts[1] >= N * K / 128 else "128x128"}
    return options | {"scaleA": mode, "scaleB": mode}


def _elements(tensor: Input) -> int:
    """Of a list of tensors, the first one's."""
    return int(math.prod(tensor.sizes[0] if tensor.type == "TensorList" else tensor.sizes))


def _scalar_type(number: str) -> str:
    if number not in _SCALAR_TYPES:
        raise InputError("the type of its result is not recorded, or is none of the library's")
    return _SCALAR_TYPES[number]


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
