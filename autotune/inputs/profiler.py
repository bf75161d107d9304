"""The GEMMs in a trace of torch's profiler, each with the GPU time of the kernels that it launched.

A trace can be far larger than memory, and a kernel can come anywhere in it. So the events are
streamed into a temporary database, which joins each kernel to its launch and each launch to the
operator around it. The inputs that were recorded for an operator then give the GEMM.
"""

import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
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
    library_type_name,
)
from autotune.inputs.logs import commonest_causes

MAX_EVENT_BYTES = 16 * 2**20
MAX_DEPTH = 1000
MAX_SIGNATURES = 50_000

_ADDING = ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_")
"""The operators whose first input is added to the product."""
_SCALED = {"_scaled_mm": (2, 3, 4, 6), "_scaled_mm_v2": (2, 5, 8, 9)}
"""Where the two scales, the bias and the result's type are among each operator's inputs."""
_GEMM_OPERATORS = {f"aten::{name}" for name in ("mm", "bmm", "_int_mm", *_ADDING, *_SCALED)}
"""The operators that call the library. `linear`, `matmul` and `einsum` call one of these."""
_INPUT_KEYS = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")

_CREATE_TABLES = """
    CREATE TABLE calls (id, thread, start, stop, operator, signature);
    CREATE INDEX calls_by_id ON calls (id) WHERE signature IS NOT NULL;
    CREATE INDEX calls_by_time ON calls (thread, start, stop DESC);
    CREATE TABLE launches (correlation INTEGER PRIMARY KEY, id, thread, time);
    CREATE TABLE kernels (correlation, id, us);
    CREATE TABLE times (call INTEGER PRIMARY KEY, us);
"""
# A kernel belongs to the innermost call around its launch. A GEMM makes few calls of its own, so
# only the last to begin are searched. Where there is none the kernel's id counts, unless that
# merely repeats the correlation, as some profilers' ids do.
_ADD_TIMES = """
    INSERT INTO times SELECT coalesce((
        SELECT call FROM (
            SELECT rowid AS call, stop FROM calls
            WHERE thread = launches.thread AND start <= time ORDER BY start DESC, stop LIMIT 100
        ) WHERE stop >= time
    ), (
        SELECT rowid FROM calls
        WHERE calls.id = coalesce(launches.id, kernels.id) AND signature IS NOT NULL
        AND (time IS NULL OR calls.id != correlation)
    ), 0), total(us)
    FROM kernels LEFT JOIN launches USING (correlation) GROUP BY 1
"""
_TIMED_CALLS = """
    SELECT thread, start, stop, operator, signature, coalesce(us, 0)
    FROM calls LEFT JOIN times ON call = calls.rowid
    WHERE signature IS NOT NULL ORDER BY thread, start, stop DESC
"""


class _OperatorCall(NamedTuple):
    thread: str
    start: float
    stop: float
    operator: str
    signature: int
    us: float

    def holds(self, other: "_OperatorCall") -> bool:
        return self.thread == other.thread and self.start < other.start < other.stop <= self.stop


def read_trace(path: Path) -> list[Demand]:
    counts, times = Counter[int](), defaultdict[int, float](float)
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_CREATE_TABLES)
            signatures = _store_events(path, database)
            database.execute(_ADD_TIMES)
            for call in _library_calls(map(_OperatorCall._make, database.execute(_TIMED_CALLS))):
                counts[call.signature] += 1
                times[call.signature] += call.us
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot sort the events of {path} in a temporary file: {error}") from None
    except (TypeError, AttributeError, OverflowError, sqlite3.Error):
        raise InputError(f"{path} has an event that is not as torch's profiler writes it") from None
    demands, skipped = [], Counter[str]()
    for number, count in sorted(counts.items()):
        try:
            demands.append(Demand(_gemm(signatures[number]), count, gpu_us=times[number] or None))
        except InputError as error:
            skipped[str(error)] += count
    causes = commonest_causes(skipped)
    if not demands:
        why = f"its calls were skipped, {causes}" if skipped else "it has no aten::mm or the like"
        raise InputError(f"{path} is a trace, but names no GEMM: {why}")
    if skipped:
        warn(f"{path}: skipped {skipped.total()} of its calls: {causes}")
    return demands


def stream_events(path: Path) -> Iterator[dict[str, Any]]:
    events = ijson.sendable_list()
    with open_text(path) as file:
        piece = file.read(2**16)
        if not piece.lstrip().startswith(("{", "[")):
            raise InputError(f"{path} is no trace of torch's profiler")
        where = "item" if piece.lstrip().startswith("[") else "traceEvents.item"
        parser = ijson.items_coro(events, where, use_float=True)
        size = depth = 0  # Both are counted from the end of the last event.
        try:
            while piece:
                size += len(piece)
                depth += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
                if size > MAX_EVENT_BYTES or depth > MAX_DEPTH:
                    limits = f"{MAX_EVENT_BYTES // 2**20} MiB or {MAX_DEPTH:,} levels"
                    raise InputError(f"{path}: an event is over the limit of {limits}")
                parser.send(piece.encode())
                if events:
                    size = depth = 0
                yield from (event for event in events if isinstance(event, dict))
                events.clear()
                piece = file.read(2**16)
            parser.close()
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} is a trace, but is damaged or cut short ({cause})") from None


def _store_events(path: Path, database: sqlite3.Connection) -> list[str]:
    """Fill the database, and return the signatures by number: an operator and inputs, as JSON."""
    signatures: dict[str, int] = {}
    for event in stream_events(path):
        name, category = event.get("name"), str(event.get("cat")).lower()
        args = event.get("args") or {}
        external_id = args.get("External id", args.get("external id")) or None
        correlation, thread = args.get("correlation"), f"{event.get('pid')} {event.get('tid')}"
        start, duration = event.get("ts", 0), event.get("dur", 0)
        is_on_host = event.get("ph", "X") == "X" and not category.startswith("gpu_")
        if is_on_host and (name in _GEMM_OPERATORS or category in ("cpu_op", "operator")):
            number = None  # Any other operator only keeps its own kernels from a GEMM's time.
            if name in _GEMM_OPERATORS:
                signature = json.dumps([name, *map(args.get, _INPUT_KEYS)])
                number = signatures.setdefault(signature, len(signatures))
            if number == MAX_SIGNATURES:
                raise InputError(f"{path} has more than the limit of {MAX_SIGNATURES:,} shapes")
            call = external_id, thread, start, start + duration, name, number
            database.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", call)
        elif category == "kernel":
            kernel = correlation, external_id, duration
            database.execute("INSERT INTO kernels VALUES (?, ?, ?)", kernel)
        elif category in ("cuda_runtime", "cuda_driver", "runtime") and correlation is not None:
            # Times are rounded, so either end of a launch may seem to lie in the next operator.
            middle = start + duration / 2 if "ts" in event else None
            launch = correlation, external_id, thread, middle
            database.execute("INSERT OR REPLACE INTO launches VALUES (?, ?, ?, ?)", launch)
    return list(signatures)


def _library_calls(calls: Iterable[_OperatorCall]) -> Iterator[_OperatorCall]:
    """Of each nest of operators, yield those that called the library. `calls` are in order.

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


# From an operator's inputs to the GEMM that torch asks the library for

_C_TYPES = {"signed char": "int8", "int": "int32"}
_SCALAR_TYPES = {
    "3": "int32", "5": "fp16", "6": "fp32", "7": "fp64", "15": "bf16",
    "23": "bf8_r", "24": "f8_r", "25": "bf8_fnuz_r", "26": "f8_fnuz_r",
}  # fmt: skip
"""A dtype that is an argument is recorded as its number in `c10::ScalarType`."""


class _Input(NamedTuple):
    sizes: list[Any]
    """For a list of tensors, there is a list for each."""
    strides: list[Any]
    type: str
    value: str

    @property
    def dtype(self) -> str:
        plain = _C_TYPES.get(self.type, self.type.removeprefix("c10::"))
        if (name := library_type_name(plain)) is None:
            raise InputError(f"the library has no type for {self.type[:40]}")
        return name

    @property
    def elements(self) -> int:
        """The number of a tensor's elements, or of the first tensor's in a list."""
        return int(math.prod(self.sizes[0] if self.type == "TensorList" else self.sizes))

    @property
    def storage(self) -> tuple[str, int | None]:
        """The library's transpose, and its leading dimension unless torch first makes a copy."""
        if not self.strides:
            return "N", None
        rows, columns, row_step, column_step = map(int, self.sizes[-2:] + self.strides[-2:])
        if column_step == 1 and row_step >= columns:
            return "N", row_step
        return ("T", column_step) if row_step == 1 and column_step >= rows else ("N", None)

    def transposed(self) -> "_Input":
        sizes, strides = ([*dims[:-2], dims[-1], dims[-2]] for dims in (self.sizes, self.strides))
        return self._replace(sizes=sizes, strides=strides)


def _gemm(signature: str) -> Gemm:
    operator, sizes, strides, types, values = json.loads(signature)
    name = operator.removeprefix("aten::")
    if not sizes:
        raise InputError("no sizes are recorded; profile with record_shapes=True")
    if not strides:
        warn("a trace of an older torch has no strides, so each GEMM is taken to be x @ w.T")
    try:
        blanks: list[Any] = [""] * len(sizes)
        columns = zip(sizes, strides or blanks, types, values or blanks, strict=True)
        options = _gemm_options(name, [_Input(*column) for column in columns])
        return gemm_from(options if strides else options | {"transA": "T"})
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, AttributeError):
        raise InputError(f"the inputs are not those of {operator}") from None


def _gemm_options(name: str, inputs: list[_Input]) -> dict[str, Any]:
    left, right, *rest = inputs[1:] if name in _ADDING else inputs
    scalars = [argument.value for argument in rest if argument.type == "Scalar"]
    options: dict[str, Any] = {"precision": "int32" if name == "_int_mm" else left.dtype}
    if name in _SCALED:
        options |= _scale_options(left, right, *(inputs[i] for i in _SCALED[name]))
    elif len(scalars) % 2 and name != "_addmm_activation":  # Beta and alpha come as a pair.
        options["precision"] = _result_type(scalars.pop(0))
    if name in _ADDING:
        beta, alpha, is_gelu = (*scalars, "", "", "")[:3]
        is_bias = len(inputs[0].sizes) == 1 and "baddbmm" not in name and float(beta or 1) == 1
        options |= {"alpha": alpha or 1} | ({"bias_vector": 1} if is_bias else {"beta": beta or 1})
        if name == "_addmm_activation":
            options["activation_type"] = "gelu" if is_gelu == "True" else "relu"
    last = inputs[0] if name.endswith("_") else inputs[-1]
    out = last if last is not right and len(last.sizes) == len(left.sizes) else None
    if out and out.storage[0] == "T":  # The library writes it so, and torch swaps nothing.
        left, right, out = right.transposed(), left.transposed(), out.transposed()
    return options | _operand_options(left, right, out)


def _operand_options(left: _Input, right: _Input, out: _Input | None) -> dict[str, Any]:
    *batch, M, K, N = map(int, [*left.sizes, right.sizes[-1]])
    packing = 2 if left.dtype == "f4_r" else 1  # torch counts pairs of fp4.
    options: dict[str, Any] = {"m": N, "n": M, "k": K * packing, "batch_count": math.prod(batch)}
    options |= {"transA": right.storage[0], "transB": left.storage[0]}
    for operand, tensor in (("a", right), ("b", left), ("c", out), ("d", out)):
        if tensor and (leading := tensor.storage[1]):
            options[f"ld{operand}"] = leading * (packing if operand in "ab" else 1)
            if options["batch_count"] > 1:
                options[f"stride_{operand}"] = tensor.strides[0]
    return options | {"a_type": right.dtype, "b_type": left.dtype}


def _scale_options(
    left: _Input, right: _Input, left_scale: _Input, right_scale: _Input, bias: _Input, out: _Input
) -> dict[str, Any]:
    """The kind of scales is told by how many there are, since a list of them has no type."""
    (M, K), N = left.sizes, right.sizes[1]
    counts = left_scale.elements, right_scale.elements
    options: dict[str, Any] = {"bias_vector": True, "bias_type": bias.dtype} if bias.type else {}
    options |= {"precision": _result_type(out.value)} if out.type else {}
    if right.dtype == "f4_r":
        has_blocks_of_16 = right_scale.type == "TensorList" and counts[1] >= N * K / 8
        mode = NVFP4_SCALE if "e4m3" in right_scale.type or has_blocks_of_16 else MX_SCALE
    elif counts in ((1, 1), (M, N)):
        mode = TENSOR_SCALE if counts == (1, 1) else ROW_SCALE
    elif counts[1] >= N * K / 32:
        mode = MX_SCALE
    else:
        return options | {SCALE_BLOCK: "1x128" if counts[1] >= N * K / 128 else "128x128"}
    return options | {"scaleA": mode, "scaleB": mode}


def _result_type(number: str) -> str:
    if number not in _SCALAR_TYPES:
        raise InputError("the type of its result is not recorded, or is none of the library's")
    return _SCALAR_TYPES[number]
