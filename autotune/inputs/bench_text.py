"""What `hipblaslt-bench` prints. Columns differ between releases, so they are read by name.

`hipblaslt-bench` command lines, as a person types them or as mask 32 logs them.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from autotune.errors import InputError, errors_at
from autotune.files import read_text
from autotune.inputs.gemm import COMPUTE_TYPES, DATATYPES, Demand, Gemm, gemm_from
from autotune.tables import number_in

PROGRAM = "hipblaslt-bench"

_OPTION = re.compile(r"--?([A-Za-z]\w*)")
_SYNONYMS = {
    "sizem": "m",
    "sizen": "n",
    "sizek": "k",
    "M": "m",
    "N": "n",
    "K": "k",
    "r": "precision",
    "i": "iters",
    "j": "cold_iters",
    "v": "verify",
    "f": "function",
    "swizzle_a": "swizzleA",
    "swizzle_b": "swizzleB",
}
_SWITCHES = {
    *("any_stride", "bias_vector", "scaleAlpha_vector", "swizzleA", "swizzleB", "gradient"),
    *("use_e", "grouped_gemm", "amaxD", "amaxScaleA", "amaxScaleB", "c_equal_d", "use_user_args"),
    *("flush", "verify", "print_kernel_info", "use_gpu_timer", "adaptive"),
}
# How it was timed, or which solution ran: no property of the GEMM. A split or a mapping that the
# caller chose belongs to its solution, and no deployment format can hold one.
_NOT_THE_GEMM = {
    *("algo_method", "solution_index", "requested_solution", "splitk", "wgm", "workspace"),
    *("iters", "cold_iters", "rotating", "flush", "verify", "print_kernel_info", "use_gpu_timer"),
    *("adaptive", "initialization", "skip_slow_solution_ratio", "device", "function"),
    *("call_count", "solution_Name", "kernel_name"),
}
_KNOWN = {*_SWITCHES, *_NOT_THE_GEMM, *(field.name for field in fields(Gemm)), "precision"}
_PER_GROUP = re.compile(r"[mnk]|ld.|stride_.")
_ACTIVATIONS = ("none", "gelu", "relu", "swish", "clamp", "sigmoid")


def parse_command(text: str) -> Demand:
    """The GEMM of one command, with or without the program's name."""
    arguments = text.rpartition(PROGRAM)[2].replace("\\\n", " ")
    with errors_at("cannot use the bench command"):
        options, rest = split_options(arguments.split())
        if rest and rest[0][0] not in "|>&;#" and not rest[0].startswith("2>"):
            raise InputError(f"{rest[0][:40]!r} is no option")
        return demand_from(options)


def parse_logged(arguments: str) -> Demand:
    """The GEMM of a log's line. A line that was cut short must not pass for a smaller GEMM."""
    options, _ = split_options(arguments.split())
    for name, known in (("compute_type", COMPUTE_TYPES), ("activation_type", _ACTIVATIONS)):
        if name in options:
            options[name] = _last_word(options[name], known)
    names = list(options)
    if "activation_type" in options:  # A cut in the timing options that follow loses nothing.
        tail = names[names.index("activation_type") + 1 :]
        options = {n: v for n, v in options.items() if n not in tail or _is_known(n)}
    elif names and options[names[-1]] == "true" and names[-1] not in _SWITCHES:
        raise InputError("it is cut short")
    # The library always logs its strides before its types, and ends after the compute type.
    is_typed = "precision" in options or ("d_type" in options and "stride_a" not in options)
    # From ROCm 6.4 it goes on to the activation, except for MX, whose writer has no scale_type.
    goes_on = "scale_type" in options and (options.get("scaleA") == "0" or "algo_method" in options)
    if not (is_typed or ("activation_type" if goes_on else "compute_type") in options):
        raise InputError("it is cut short")
    return demand_from(options)


def _is_known(option: str) -> bool:
    return option in _KNOWN or option.startswith("group_")


def _last_word(text: str, known: tuple[str, ...]) -> str:
    """A value that may end a line, where other output can follow with no space between."""
    whole = next((word for word in known if text.startswith(word)), None)
    if whole is None and (text == "true" or any(word.startswith(text) for word in known)):
        raise InputError("it is cut short")
    return whole or text


def split_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options up to the first word that is none, and the words from there on."""
    words = [part for word in words for part in word.split("=", int(word.startswith("--")))]
    values: dict[str, list[str]] = {}
    position = 0
    while position < len(words) and (option := _OPTION.fullmatch(words[position])):
        name = _SYNONYMS.get(option[1], option[1])
        following = words[position + 1 : position + 2]
        has_value = name not in _SWITCHES and following and not _OPTION.fullmatch(following[0])
        values.setdefault(name, []).append(following[0].strip("'\"") if has_value else "true")
        position += 2 if has_value else 1
    # The bench takes the first of a repeated size, and the last of anything else.
    options = {name: v[0 if _PER_GROUP.fullmatch(name) else -1] for name, v in values.items()}
    if "grouped_gemm" in options:
        repeated = [name for name, each in values.items() if len(each) > 1]
        options |= {f"group_{name}": "/".join(values[name]) for name in repeated}
    return options, words[position:]


def demand_from(options: Mapping[str, str]) -> Demand:
    named = {_SYNONYMS.get(name, name): value for name, value in options.items()}
    gemm = gemm_from({name: value for name, value in named.items() if name not in _NOT_THE_GEMM})
    count, index, workspace = (
        _integer(named, name) for name in ("call_count", "solution_index", "workspace")
    )
    count = 1 if count is None else count
    # Other negative indices are real: they are RocRoller's.
    return Demand(gemm, count, Counter({} if index in (None, -1) else {index: count}), workspace)


def _integer(options: Mapping[str, str], name: str) -> int | None:
    if name not in options:
        return None
    if not re.fullmatch(r"-?\d{1,18}" if name == "solution_index" else r"\d{1,18}", options[name]):
        raise InputError(f"{name} cannot be {options[name][:40]!r}")
    return int(options[name])


def arguments_of(options: Mapping[str, object]) -> list[str]:
    """Options as words. The value `true` makes a switch."""
    words = []
    for name, value in options.items():
        words += [("-" if len(name) == 1 else "--") + name] + [str(value)] * (value != "true")
    return words


OVERRIDE_COLUMNS = (
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,"
    "stride_c,ldd,stride_d,a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,"
    "amaxD,activation_type,bias_vector,bias_type,rotating_buffer,hipblaslt-Gflops,hipblaslt-GB/s,"
    "us,solution_index,gcnArchName,CUs"
)
"""ROCm 6.4's override files have no header, and exactly these columns."""

_HEADER = re.compile(r"(?:\[\d+\]:?\s*)?(transA,.*)")
_VALUES = re.compile(r"(?:\[\d+\]:?\s*)?([NTC],\s*[NTC],.*)")
_DETAIL = re.compile(r"--(Solution index|Solution name|kernel name):\s*(\S+)")
_FAILURES = re.compile(
    r"(?i)no solution found.*|no paths matched.*|MX data types do not support.*"
    r"|Initialization of microscaling.*|Option \S+ is not defined.*"
    r"|(?:Invalid|Missing required) value for.*|Invalid Device ID.*|hipBLASLt status error.*"
)
GEMM_COLUMNS = re.compile(
    r"trans[AB]|[mnkMNK]|batch_count|grouped_gemm|alpha|beta|ld.|stride_.|\w+_type|scale[A-D]"
    r"|amaxD|swizzle_.|bias_vector"
)


@dataclass
class Row:
    """One solution's line. The number in brackets before it is only a position, and is dropped."""

    cells: dict[str, str]

    @property
    def us(self) -> float | None:
        us = number_in(self.cells.get("us", ""))
        return us if us is not None and 0 < us < math.inf else None

    @property
    def index(self) -> int | None:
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
    def gemm(self) -> Gemm:
        options = {name: cell for name, cell in self.cells.items() if GEMM_COLUMNS.fullmatch(name)}
        if options.get("batch_count") == "1":  # The bench makes up strides that no log shows.
            options = {name: cell for name, cell in options.items() if "stride" not in name}
        if "d_type" not in options:
            raise InputError("its rows name no type; keep the command above the output")
        # Up to ROCm 6.2 only the output's type is shown.
        return demand_from({"precision": options["d_type"]} | options).gemm

    @property
    def error(self) -> float | None:
        """Against the CPU, in the Frobenius norm. None if it was not verified."""
        return number_in(self.cells.get("norm_error", self.cells.get("norm_error_1", "")))

    def fault(self, gemm: Gemm) -> str | None:
        """Why a verified row is wrong. The bench itself names a winner, and exits 0, regardless."""
        output = DATATYPES[gemm.d_type]
        is_coarse = gemm.compute_type not in ("f32_r", "f64_r", "i32_r")
        tolerance = max(output.tolerance, DATATYPES["bf16_r"].tolerance * is_coarse)
        if self.error is not None and not abs(self.error) <= tolerance:
            return f"its error against the CPU is {self.error:.3g}"
        # The bench's loosest step, 10%, is less than the spacing of 8-bit floats.
        if "failed" in (self.cells.get("atol"), self.cells.get("rtol")) and output.bits > 8:
            return "some elements are off by more than 10%"
        return None


def parse_rows(text: str, is_strict: bool = False) -> list[Row]:
    """Every whole row, less the copy of one that follows `Winner:`. If strict, all must be."""
    rows: list[Row] = []
    header = _cells(OVERRIDE_COLUMNS)
    current, is_copy = None, False
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line.startswith("Winner:"):
            current, is_copy = None, bool(rows)
        elif match := _HEADER.match(line):
            current, header = None, _cells(match[1])
        elif match := _VALUES.match(line):
            cells = _cells(match[1])
            is_whole = len(cells) == len(header)
            if is_strict and not is_whole:
                raise InputError(
                    f"line {number} has {len(cells)} cells, and its header {len(header)}"
                )
            current = Row(dict(zip(header, cells, strict=True))) if is_whole else None
            if current and not is_copy:
                rows.append(current)
            is_copy = False
        elif current and (match := _DETAIL.match(line)):
            current.cells[match[1]] = match[2]
    return rows


def failure_in(text: str) -> str | None:
    """Several failures end with exit status 0, and one even prints a row."""
    return match[0].strip()[:300] if (match := _FAILURES.search(text)) else None


def read_output(path: Path) -> list[Demand]:
    """Each GEMM of a saved output once, with its fastest solution. A race's rows are no calls."""
    text = read_text(path)
    with errors_at(path):
        return _demands(text)


def _demands(text: str) -> list[Demand]:
    rows = parse_rows(text, is_strict=True)
    if cause := failure_in(text) or next(filter(None, (row.fault(row.gemm) for row in rows)), None):
        raise InputError(f"it records a failed run: {cause}")
    if not rows:
        raise InputError("it is the bench's output, but ends before any result")
    by_gemm: dict[str, list[Row]] = {}
    for row in rows:
        by_gemm.setdefault(row.gemm.id, []).append(row)
    fastest = (min(own, key=lambda row: row.us or math.inf) for own in by_gemm.values())
    return [Demand.once(row.gemm, row.index) for row in fastest]


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split(",")]
