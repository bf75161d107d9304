"""The commands and the output of `hipblaslt-bench` and `rocblas-bench`.

Both are turned into hipblaslt-bench's options, from which `demand_from` makes a `Demand`. rocBLAS's
calls thus become the GEMMs that hipBLASLt would be asked for. Both libraries are column-major.
Columns of output differ between releases, so they are read by name.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from autotune.errors import InputError, errors_at
from autotune.files import read_text
from autotune.inputs.gemm import (
    ACTIVATIONS,
    COMPUTE_TYPES,
    DATATYPES,
    OPERAND_TYPES,
    Demand,
    Gemm,
    gemm_from,
)
from autotune.tables import parse_float

PROGRAM = "hipblaslt-bench"
ROCBLAS_PROGRAM = "rocblas-bench"

_OPTION = re.compile(r"--?([A-Za-z]\w*)")
_SYNONYMS = {
    "sizem": "m", "sizen": "n", "sizek": "k", "M": "m", "N": "n", "K": "k",
    "r": "precision", "i": "iters", "j": "cold_iters", "v": "verify", "f": "function",
    "swizzle_a": "swizzleA", "swizzle_b": "swizzleB",
    "transposeA": "transA", "transposeB": "transB",
}  # fmt: skip
_SWITCHES = {
    "any_stride", "bias_vector", "scaleAlpha_vector", "swizzleA", "swizzleB", "gradient", "use_e",
    "grouped_gemm", "amaxD", "amaxScaleA", "amaxScaleB", "c_equal_d", "use_user_args", "flush",
    "verify", "print_kernel_info", "use_gpu_timer", "adaptive",
}  # fmt: skip
# These say how a call was timed or which solution ran. A split or a mapping that the caller chose
# belongs to its solution, and no deployment format can hold one.
_NOT_THE_GEMM = {
    "algo_method", "solution_index", "requested_solution", "splitk", "wgm", "workspace", "iters",
    "cold_iters", "rotating", "flush", "verify", "print_kernel_info", "use_gpu_timer", "adaptive",
    "initialization", "skip_slow_solution_ratio", "device", "function", "call_count",
    "solution_Name", "kernel_name",
}  # fmt: skip
_KNOWN_OPTIONS = _SWITCHES | _NOT_THE_GEMM | {field.name for field in fields(Gemm)} | {"precision"}
_PER_GROUP = re.compile(r"[mnk]|ld.|stride_.")

_ROCBLAS_FUNCTION = re.compile(
    r"(?:rocblas_)?(?P<precision>[hsdcz])?gemm(?P<batched>(_strided)?_batched)?(?P<ex>_ex)?(_64)?"
)
_ROCBLAS_PRECISIONS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c"}
_ROCBLAS_GEMM_OPTION = re.compile(
    r"trans[AB]|[mnk]|alpha|beta|ld[a-d]|stride_[a-d]|([a-d]|compute)_type|(batch|call)_count"
)


def demand_from(options: Mapping[str, str]) -> Demand:
    """Convert hipblaslt-bench's options, which hipBLASLt's profiles use as their keys too."""
    named = {_SYNONYMS.get(name, name): value for name, value in options.items()}
    gemm = gemm_from({name: value for name, value in named.items() if name not in _NOT_THE_GEMM})
    numbers = {}
    for name, sign in (("call_count", ""), ("solution_index", "-?"), ("workspace", "")):
        if name in named:
            if not re.fullmatch(sign + r"\d{1,18}", named[name]):
                raise InputError(f"{name} cannot be {named[name][:40]!r}")
            numbers[name] = int(named[name])
    count, index = numbers.get("call_count", 1), numbers.get("solution_index", -1)
    ran = Counter({} if index == -1 else {index: count})  # Other negative indices are RocRoller's.
    return Demand(gemm, count, ran, numbers.get("workspace"))


def rocblas_demand_from(given: Mapping[str, str]) -> Demand:
    """Convert rocBLAS's options. Its solution means nothing to hipBLASLt, and is dropped."""
    named = {_SYNONYMS.get(name, name): value for name, value in given.items()}
    function = named.get("rocblas_function", named.get("function", "a call with no function"))
    if not (kind := _ROCBLAS_FUNCTION.fullmatch(function)):
        raise InputError(f"{function[:40]} is no GEMM")
    options = {name: value for name, value in named.items() if _ROCBLAS_GEMM_OPTION.fullmatch(name)}
    if precision := kind["precision"] or named.get("precision"):
        options["precision"] = _ROCBLAS_PRECISIONS.get(precision, precision)
    elif not options.keys() >= set(OPERAND_TYPES):
        raise InputError("it does not name its types")
    if options.get("precision") == "f16_r" and not kind["ex"]:
        options["compute_type"] = "f16_r"
    for of_c, of_d in (("ldc", "ldd"), ("stride_c", "stride_d")):
        if of_c in options:  # Only the `_ex` functions have a D apart from C.
            options.setdefault(of_d, options[of_c])
    return demand_from(_without_unused_strides(options))


def _without_unused_strides(options: dict[str, str]) -> dict[str, str]:
    """A bench makes up batch strides for a single GEMM, where hipBLASLt's log shows none."""
    is_batched = options.get("batch_count", "1") != "1"
    return {name: value for name, value in options.items() if is_batched or "stride" not in name}


# Commands


def parse_command(text: str) -> Demand:
    """Parse a typed command of either bench. hipblaslt-bench's may lack the program's name."""
    with errors_at("cannot use the bench command"):
        if ROCBLAS_PROGRAM in text:
            return rocblas_demand_from(_rocblas_options(text.rpartition(ROCBLAS_PROGRAM)[2]))
        options, rest = _split_options(text.rpartition(PROGRAM)[2])
        if rest and rest[0][0] not in "|>&;#" and not rest[0].startswith("2>"):
            raise InputError(f"{rest[0][:40]!r} is no option")
        return demand_from(options)


def parse_logged(arguments: str) -> Demand:
    """Parse a command that hipBLASLt logged. One that is cut short is refused, not misread."""
    options, _ = _split_options(arguments)
    for name, known in (("compute_type", COMPUTE_TYPES), ("activation_type", ACTIVATIONS)):
        if name in options:
            options[name] = _word_that_may_end_a_line(options[name], known)
    names = list(options)
    if "activation_type" in options:  # A cut in the timing options that follow loses nothing.
        for name in names[names.index("activation_type") + 1 :]:
            if name not in _KNOWN_OPTIONS and not name.startswith("group_"):
                del options[name]
    elif names and options[names[-1]] == "true" and names[-1] not in _SWITCHES:
        raise InputError("it is cut short")
    # The library always logs its strides before its types, and ends after the compute type.
    is_typed = "precision" in options or ("d_type" in options and "stride_a" not in options)
    # From ROCm 6.4 it goes on to the activation, except for MX, whose writer has no scale_type.
    goes_on = "scale_type" in options and (options.get("scaleA") == "0" or "algo_method" in options)
    if not (is_typed or ("activation_type" if goes_on else "compute_type") in options):
        raise InputError("it is cut short")
    return demand_from(options)


def parse_logged_rocblas(arguments: str) -> Demand:
    """Parse a command that rocBLAS logged. One that is cut short is refused, not misread."""
    options = _rocblas_options(arguments)
    demand = rocblas_demand_from(options)
    # The library logs these last. A person need type none of the leading dimensions.
    is_cut = "lda" in options and (
        "ldc" not in options
        or ("batched" in options.get("function", "") and "batch_count" not in options)
        or ("a_type" in options and "compute_type" not in options)
    )
    if is_cut or demand.gemm.ldc < demand.gemm.m:
        raise InputError("it is cut short")
    return demand


def arguments_of(options: Mapping[str, object]) -> list[str]:
    """Return options as the words of a command. The value `true` makes a switch."""
    words = []
    for name, value in options.items():
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        words += [flag] if value == "true" else [flag, str(value)]
    return words


def _word_that_may_end_a_line(text: str, known: tuple[str, ...]) -> str:
    """Return the known word without any other output that follows it with no space between."""
    whole = next((word for word in known if text.startswith(word)), None)
    if whole is None and (text == "true" or any(word.startswith(text) for word in known)):
        raise InputError("it is cut short")
    return whole or text


def _split_options(arguments: str) -> tuple[dict[str, str], list[str]]:
    """Return the options up to the first word that is none, and the words from there on."""
    words = []
    for word in arguments.replace("\\\n", " ").split():
        words += word.split("=", 1) if word.startswith("--") else [word]
    values: dict[str, list[str]] = {}
    position = 0
    while position < len(words) and (option := _OPTION.fullmatch(words[position])):
        name = _SYNONYMS.get(option[1], option[1])
        following = words[position + 1 : position + 2]
        has_value = name not in _SWITCHES and following and not _OPTION.fullmatch(following[0])
        values.setdefault(name, []).append(following[0].strip("'\"") if has_value else "true")
        position += 2 if has_value else 1
    # The bench takes the first of a repeated size, and the last of anything else.
    options = {name: seen[0 if _PER_GROUP.fullmatch(name) else -1] for name, seen in values.items()}
    if "grouped_gemm" in options:
        options |= {f"group_{name}": "/".join(seen) for name, seen in values.items() if seen[1:]}
    return options, words[position:]


def _rocblas_options(arguments: str) -> dict[str, str]:
    options, _ = _split_options(arguments)
    # The library logs every type, so a line with none was typed, and gets the bench's default.
    is_typed = "a_type" not in options and "_ex" not in options.get("function", "_ex")
    return {"precision": "f32_r"} | options if is_typed else options


# Output

OVERRIDE_COLUMNS = (
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,"
    "stride_c,ldd,stride_d,a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,"
    "amaxD,activation_type,bias_vector,bias_type,rotating_buffer,hipblaslt-Gflops,hipblaslt-GB/s,"
    "us,solution_index,gcnArchName,CUs"
)
"""ROCm 6.4's override files have no header, and exactly these columns."""

_HEADER = re.compile(r"(?:\[\d+\]:?\s*)?((?:\w+,)*transA,.*)")
_VALUES = re.compile(r"(?:\[\d+\]:?\s*)?((?:\w+, *)*[NTC],.*)")
_DETAIL = re.compile(r"--(Solution index|Solution name|kernel name):\s*(\S+)")
_FAILURES = re.compile(
    r"(?i)no solution found.*|no paths matched.*|MX data types do not support.*"
    r"|Initialization of microscaling.*|Option \S+ is not defined.*"
    r"|(?:Invalid|Missing required) value for.*|Invalid Device ID.*|hipBLASLt status error.*"
)
_READ_COLUMN = re.compile(
    r"trans[AB]|[mnkMNK]|batch_count|grouped_gemm|alpha|beta|ld.|stride_.|\w+_type|scale[A-D]"
    r"|amaxD|swizzle(_.|[AB])|bias_vector|call_count|solution_index"
)


@dataclass
class BenchRow:
    """What a bench prints of one solution."""

    line: int
    cells: dict[str, str]

    @property
    def us(self) -> float | None:
        us = parse_float(self.cells.get("us", ""))
        return us if us is not None and 0 < us < math.inf else None

    @property
    def index(self) -> int | None:
        """The solution's index. The number in brackets before a row is only its position."""
        names = ("Solution index", "solution_index", "soulution_index")  # So spelt in ROCm 6.4.
        text = next((self.cells[name] for name in names if name in self.cells), "")
        return int(text) if re.fullmatch(r"-?\d{1,18}", text) else None

    @property
    def name(self) -> str:
        return self.cells.get("Solution name", "")

    @property
    def kernel(self) -> str:
        return self.cells.get("kernel name", self.cells.get("kernel_name", ""))

    @property
    def error(self) -> float | None:
        """The error against the CPU in the Frobenius norm, or None if it was not verified."""
        return parse_float(self.cells.get("norm_error", self.cells.get("norm_error_1", "")))

    def fault(self, gemm: Gemm) -> str | None:
        """Say why a verified row is wrong. The bench names a winner and exits 0 regardless."""
        output = DATATYPES[gemm.d_type]
        tolerance = output.tolerance
        if gemm.compute_type not in ("f32_r", "f64_r", "i32_r"):
            tolerance = max(tolerance, DATATYPES["bf16_r"].tolerance)
        if self.error is not None and not abs(self.error) <= tolerance:
            return f"its error against the CPU is {self.error:.3g}"
        # The bench's loosest step, 10%, is less than the spacing of 8-bit floats.
        if "failed" in (self.cells.get("atol"), self.cells.get("rtol")) and output.bits > 8:
            return "some elements are off by more than 10%"
        return None


def parse_bench_rows(text: str, is_strict: bool = False) -> list[BenchRow]:
    """Return either bench's rows of GEMMs, without the copy of one that follows `Winner:`.

    A row that is cut short is skipped, or refused if `is_strict`.
    """
    rows: list[BenchRow] = []
    command: dict[str, str] = {}  # rocblas-bench's rows name no types, but its command does.
    header, current, is_copy = _cells(OVERRIDE_COLUMNS), None, False
    for number, line in enumerate(map(str.strip, text.replace("\\\n", " ").splitlines()), 1):
        if line.startswith("Winner:"):
            current, is_copy = None, bool(rows)
        elif match := re.search(rf"{ROCBLAS_PROGRAM}[ \t]+(-.*)", line):
            command = _rocblas_options(match[1])
        elif match := _HEADER.match(line):
            current, header = None, _cells(match[1].rstrip(","))
        elif (match := _VALUES.match(line)) and "transB" in header and {"k", "K"} & {*header}:
            if (cells := _cells(match[1]))[len(header) :] == [""]:  # A comma may end the row.
                cells.pop()
            current = BenchRow(number, dict(zip(header, cells, strict=False)))
            if all(command.get(size.lower(), "") == current.cells.get(size) for size in "MNK"):
                current.cells = command | current.cells
            if len(cells) == len(header) and not is_copy:
                rows.append(current)
            elif len(cells) != len(header) and is_strict:
                counts = f"{len(cells)} cells, and its header {len(header)}"
                raise InputError(f"line {number}: it has {counts}")
            is_copy = False
        elif current and (match := _DETAIL.match(line)):
            current.cells[match[1]] = match[2]
    return rows


def failure_in(text: str) -> str | None:
    """Find the bench's complaint. Several failures end with status 0, and one even prints a row."""
    return match[0].strip()[:300] if (match := _FAILURES.search(text)) else None


def read_output(path: Path, dtype: str | None) -> list[Demand]:
    """Return each GEMM of a bench's saved output once, with its fastest solution."""
    text = read_text(path)
    fastest: dict[str, tuple[float, Demand]] = {}
    with errors_at(path):
        if cause := failure_in(text):
            raise InputError(f"it records a failed run: {cause}")
        for row in parse_bench_rows(text, is_strict=True):
            with errors_at(f"line {row.line}"):
                gemm, us = row_demand(row.cells, dtype).gemm, row.us or math.inf
            is_hipblaslts = "rocblas-Gflops" not in row.cells
            if is_hipblaslts and (cause := row.fault(gemm)):
                raise InputError(f"it records a failed run: {cause}")
            if gemm.id not in fastest or us < fastest[gemm.id][0]:
                fastest[gemm.id] = us, Demand.once(gemm, row.index if is_hipblaslts else None)
        if not fastest:
            raise InputError("it is the bench's output, but ends before any result")
    return [demand for _, demand in fastest.values()]


def row_demand(cells: Mapping[str, str], dtype: str | None = None) -> Demand:
    """Convert a row of a bench's results or of a profile, even one saved again as a list."""
    row = {"call_count" if name == "count" else name: text for name, text in cells.items() if text}
    # Up to ROCm 6.2 only the output's type is shown.
    precision = row.get("precision") or row.get("dtype") or row.get("d_type") or dtype
    if not (precision or "rocblas_function" in row):
        raise InputError("the row names no type; keep the command above it, or give --dtype")
    if row.keys() & {"rocblas_function", "rocblas-Gflops"}:
        return rocblas_demand_from({"function": "gemm_ex"} | row | {"precision": precision or ""})
    options = {name: cell for name, cell in row.items() if _READ_COLUMN.fullmatch(name)}
    return demand_from(_without_unused_strides(options) | {"precision": str(precision)})


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split(",")]
