"""Logs of hipBLASLt and rocBLAS: commands, profiles and traces, amid other output.

The GEMMs in PyTorch TunableOp's files of results and of untuned GEMMs.

rocBLAS's commands, profiles and bench output, as the GEMMs that hipBLASLt would be asked for.

Both libraries are column-major. A solution's index means nothing to the other, and is dropped.

The line that hipBLASLt's trace log, mask 2, has for each call.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError, errors_at, warn
from autotune.files import LONGEST_ENTRY, log_pieces, numbered_lines, read_text
from autotune.inputs import bench_text as bench_commands
from autotune.inputs.bench_text import PROGRAM, demand_from, parse_logged
from autotune.inputs.gemm import DATATYPES, OPERAND_TYPES, Demand, Gemm, gemm_from, ranked

MARKER = "[Trace][rocblaslt_matmul]"
ENTRY = (
    "(?:"
    + "".join(rf" +{operand}=\S+ +{operand}desc=\[([^]\n]*)\]" for operand in "ABCD")
    # The pointers are left out, so that the calls of one GEMM have one entry.
    + r" +computeDesc=\[([^]\n]*?)biasPointer=\w+([^]\n]*)\][^[\n]*?"
    + r" alpha=(\S+) +beta=(\S+) +stream=)?"
)
"""What follows the marker. Its groups are empty if the line is cut short."""

_TYPES = {
    **{f"R_{bits}F": f"f{bits}_r" for bits in (16, 32, 64)},
    "R_16BF": "bf16_r",
    "R_8I": "i8_r",
    "R_32I": "i32_r",
    "R_4F_E2M1": "f4_r",
    "R_8F_E4M3": "f8_r",
    "R_8F_E4M3_FNUZ": "f8_fnuz_r",
    "R_6F_E2M3": "f6_r",
    "R_8F_E5M2": "bf8_r",
    "R_8F_E5M2_FNUZ": "bf8_fnuz_r",
    "R_6F_E3M2": "bf6_r",
}
_COMPUTE_TYPES = {
    "16F": "f16_r",
    "32F": "f32_r",
    "64F": "f64_r",
    "32I": "i32_r",
    "32XF": "xf32_r",
    "32F_16F": "f32_f16_r",
    "32F_16BF": "f32_bf16_r",
}
_EPILOGUE_PARTS: dict[str, dict[str, object]] = {
    **{part: {} for part in ("ROCBLASLT", "EPILOGUE", "DEFAULT", "EXT")},
    **{name: {"activation_type": name.lower()} for name in ("RELU", "GELU", "SWISH", "CLAMP")},
    **{
        f"D{name}": {"activation_type": name.lower(), "gradient": True, "use_e": True}
        for name in ("RELU", "GELU")
    },
    **{
        f"BGRAD{of}": {"bias_vector": True, "gradient": True, "bias_source": of.lower() or "d"}
        for of in ("A", "B", "")
    },
    "BIAS": {"bias_vector": True},
    "AUX": {"use_e": True},
}


def parse_entry(entry: tuple[str, ...]) -> Demand:
    """From the groups of `ENTRY`."""
    *layouts, before_bias, after_bias, alpha, beta = entry
    if not beta:
        raise InputError("it is cut short")
    try:
        options = _options([*map(_fields, layouts)], _fields(f"{before_bias} {after_bias}"))
    except KeyError as error:
        raise InputError(f"{error} is missing or unknown") from None
    return Demand(gemm_from(options | {"alpha": alpha, "beta": beta}))


def _fields(description: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S+)", description))


def _options(layouts: list[dict[str, str]], call: dict[str, str]) -> dict[str, object]:
    a, *_, d = layouts
    trans_a, trans_b = (call[name].removeprefix("OP_") for name in ("transA", "transB"))
    compute = _COMPUTE_TYPES[call["computeType"].removeprefix("COMPUTE_").removesuffix("_PEDANTIC")]
    types = _TYPES | ({"Invalid": "i32_r"} if compute == "i32_r" else {})  # It has no name for it.
    options: dict[str, object] = {
        "m": d["rows"],
        "n": d["cols"],
        "k": a["cols" if trans_a == "N" else "rows"],
        "transA": trans_a,
        "transB": trans_b,
        "batch_count": d.get("batch_count", 1),
        "compute_type": compute,
    }
    for operand, layout in zip("abcd", layouts, strict=True):
        options[f"{operand}_type"], options[f"ld{operand}"] = types[layout["type"]], layout["ld"]
        options[f"stride_{operand}"] = layout.get("batch_stride", 0)
    for field, option in (("biasType", "bias_type"), ("epilogueAuxDataType", "aux_type")):
        if field in call:
            options[option] = types[call[field]]
    for part in call["epilogue"].split("_"):
        options |= _EPILOGUE_PARTS[part]
    return options


ROCBLAS_PROGRAM = "rocblas-bench"
PROFILE = "rocblas_function:"

_FUNCTION = re.compile(
    r"(?:rocblas_)?(?P<precision>[hsdcz])?gemm(?P<batched>(_strided)?_batched)?(?P<ex>_ex)?(_64)?"
)
_PRECISIONS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c"}
_SYNONYMS = {"transposeA": "transA", "transposeB": "transB", "M": "m", "N": "n", "K": "k"}
_OF_THE_GEMM = re.compile(
    r"trans[AB]|[mnk]|alpha|beta|ld[a-d]|stride_[a-d]|([a-d]|compute)_type|(batch|call)_count"
)
_COMMAND = re.compile(rf"{ROCBLAS_PROGRAM}[ \t]+(-.*)")


def rocblas_demand_from(given: Mapping[str, str]) -> Demand:
    """From a command's options, a profile's entry or a row of results."""
    named = {_SYNONYMS.get(name, name): value for name, value in given.items()}
    function = named.get("rocblas_function", named.get("function", "a call with no function"))
    if not (kind := _FUNCTION.fullmatch(function)):
        raise InputError(f"{function[:40]} is no GEMM")
    options = {name: value for name, value in named.items() if _OF_THE_GEMM.fullmatch(name)}
    if precision := kind["precision"] or named.get("precision"):
        options["precision"] = _PRECISIONS.get(precision, precision)
    elif not options.keys() >= {*OPERAND_TYPES}:
        raise InputError("it does not name its types")
    if options.get("precision") == "f16_r" and not kind["ex"]:
        options["compute_type"] = "f16_r"
    if "ldc" in options:  # Only the `_ex` functions have a D apart from C.
        options.setdefault("ldd", options["ldc"])
    if "stride_c" in options:
        options.setdefault("stride_d", options["stride_c"])
    if options.get("batch_count", "1") == "1":
        options = {name: value for name, value in options.items() if "stride" not in name}
    return bench_commands.demand_from(options)


def parse_rocblas_command(text: str) -> Demand:
    with errors_at("cannot use the bench command"):
        return rocblas_demand_from(_rocblas_options(text.rpartition(ROCBLAS_PROGRAM)[2]))


def parse_logged_rocblas(arguments: str) -> Demand:
    """The GEMM of a log's line. A line that was cut short must not pass for a smaller GEMM."""
    options = _rocblas_options(arguments)
    demand, function = rocblas_demand_from(options), options.get("function", "")
    # The library always logs these, and last. A person need type none of the leading dimensions.
    last = ["ldc", *["batch_count"] * ("batched" in function)]
    last += ["compute_type"] * ("a_type" in options)
    if ("lda" in options and not options.keys() >= {*last}) or demand.gemm.ldc < demand.gemm.m:
        raise InputError("it is cut short")
    return demand


def read_rocblas_output(path: Path, dtype: str | None) -> list[Demand]:
    """Each row of results. It names no types, so they are its command's, or else the user's."""
    demands: list[Demand] = []
    command: dict[str, str] = {}
    header: list[str] = []
    for number, line in numbered_lines(read_text(path).replace("\\\n", " ")):
        cells = [cell.strip() for cell in line.strip(", ").split(",")]
        if found := _COMMAND.search(line):
            command = _rocblas_options(found[1])
        elif "rocblas-Gflops" in cells:
            header = cells if {"transA", "transB", "K"} <= {*cells} else []
        elif header and len(cells) > 3 and not line.lstrip().startswith("#"):
            with errors_at(f"{path}, line {number}"):
                if len(cells) != len(header):
                    raise InputError(f"it has {len(cells)} cells, and its header {len(header)}")
                demands.append(_row_demand(dict(zip(header, cells, strict=True)), command, dtype))
        elif line.startswith("Query device"):  # The next run begins, and its banner has commas.
            header = []
    if not demands:
        raise InputError(f"{path} is the bench's output, but ends before any result")
    return demands


def _row_demand(row: dict[str, str], command: dict[str, str], dtype: str | None) -> Demand:
    if all(command.get(size.lower()) == row.get(size) for size in "MNK"):
        row = command | row
    if "precision" not in row and "a_type" not in row:
        if dtype is None:
            raise InputError("the row names no type; keep the command above it, or give --dtype")
        row["precision"] = dtype
    return rocblas_demand_from({"function": "gemm_ex"} | row)


def _rocblas_options(arguments: str) -> dict[str, str]:
    options, _ = bench_commands.split_options(arguments.split())
    # The library logs every type, so a line with none was typed, and gets the bench's default.
    is_typed = "a_type" not in options and "_ex" not in options.get("function", "_ex")
    return {"precision": "f32_r"} | options if is_typed else options


_TYPE = r"Float8_[a-z0-9]+|[A-Za-z0-9]+"
_SIGNATURE = re.compile(
    rf"(?P<op>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp(?P<types>(_({_TYPE}))+)"
    r"_[NT]{2},(?P<transA>[nt])(?P<transB>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(_B_(?P<batch>\d+))?(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    rf"(_rw_(?P<rowwise>[01])_bias_(?P<bias>{_TYPE}))?(?=,|$)"
)


class TunableOpRow(NamedTuple):
    text: str
    signature: str | None
    gemm: Gemm | None
    solution_index: int | None


def tunableop_demands(path: Path, text: str) -> list[Demand]:
    rows = list(read_rows(text))
    if unread := [row.text for row in rows if "TunableOp_" in row.text and not row.gemm]:
        warn(f"{path}: skipped {len(unread)} of its rows, such as {unread[0][:100]}")
    return [Demand.once(row.gemm, row.solution_index) for row in rows if row.gemm]


def read_rows(text: str) -> Iterator[TunableOpRow]:
    for line in map(plain_row, filter(str.strip, text.splitlines())):
        match, gemm = _SIGNATURE.search(line), None
        with suppress(ValueError):
            gemm = _gemm(match) if match else None
        index = re.search(r"Gemm_Hipblaslt_(?:[NT]{2}_)?(\d+)", line)
        yield TunableOpRow(
            line, match and match[0], gemm, int(index[1]) if gemm and index else None
        )


def plain_row(line: str) -> str:
    """A row as torch wrote it, before any spreadsheet."""
    return ",".join(cell.strip(' "') for cell in re.split("[,;\t]", line))


def _gemm(match: re.Match[str]) -> Gemm:
    fields = {name: text for name, text in match.groupdict().items() if text}
    named = ("transA", "transB", "m", "n", "k", "lda", "ldb", "ldc")
    options: dict[str, object] = {name: fields[name] for name in named if name in fields}
    options["ldd"] = fields.get("ldc", fields["m"])
    types = re.findall(_TYPE, fields["types"])
    if fields["op"] == "ScaledGemm":
        options["b_type"], options["a_type"], options["precision"] = types
        options["scaleA"] = options["scaleB"] = 1 + int(fields.get("rowwise", 0))
        if fields.get("bias", "None") != "None":
            options |= {"bias_vector": True, "bias_type": fields["bias"]}
    elif types == ["tf32"]:
        options |= {"precision": "f32_r", "compute_type": "xf32_r"}
    else:
        options["precision"] = types[0]
    options.setdefault("bias_vector", fields["op"] == "GemmAndBias")
    if fields.get("batch") == "1":  # It has a batch's strides all the same.
        return replace(gemm_from(options | {"batch_count": 2}), batch_count=1)
    return gemm_from(options | {"batch_count": fields.get("batch", 1)})


_PROFILE = "function: matmul"
_MARKERS = (PROGRAM, ROCBLAS_PROGRAM, _PROFILE, PROFILE, MARKER)

_RANK = r'(?:[\[(][^"{\n]{0,80}?[\])]:? ?)?'
ENTRY_LINE = (
    rf"^{_RANK}(?:(\$ )?([\w./-]*/)?({PROGRAM}|{ROCBLAS_PROGRAM})[ \t]+-"
    rf"|[ \t]*- \{{ *({_PROFILE}|{PROFILE})|{re.escape(MARKER)})"
)
"""A line that is an entry and nothing else, which no list of shapes has."""

_ARGUMENTS = r"[ \t]+(-.*)"
_PAIRS = rf"([^{{}}]{{0,{LONGEST_ENTRY}}}\}}?)"
_COMMENTS = {"#": re.compile(r"#(?<!\S#)(?!\d).*"), "//": re.compile(r"//(?<!\S//).*")}
_WORKSPACES = re.compile(r"workSpaceSizeInBytes=(\d{1,18})\s")
# Not YAML: real profiles hold empty pairs, which a YAML parser refuses.
_PAIR = re.compile(r"""(\w+): +["']?([^\s,}"']+)""")


def read_logs(paths: Iterable[Path]) -> list[Demand]:
    """The GEMMs in some logs. Memory grows with the number of distinct ones, not with the size."""
    commands = _Tally(PROGRAM, _ARGUMENTS, parse_logged)
    profiles = _Tally(_PROFILE, _PAIRS, lambda entry: demand_from(_pairs(entry)))
    traces = _Tally(MARKER, ENTRY, parse_entry)
    tallies = [
        *(commands, profiles),
        _Tally(ROCBLAS_PROGRAM, _ARGUMENTS, parse_logged_rocblas),
        _Tally(
            PROFILE,
            _PAIRS,
            lambda rest: rocblas_demand_from(_pairs(PROFILE + rest)),
        ),
    ]
    workspaces: Counter[str] = Counter()
    for path in paths:
        for text in _chunks(path):
            for tally in tallies:
                tally.add(text)
            # A trace lacks the scales and the solution, so it serves only where nothing else does.
            if commands.demands() or profiles.demands():
                traces.clear()
            else:
                traces.add(text)
            workspaces.update(_WORKSPACES.findall(text))
        if faults := sum((tally.take_faults() for tally in (*tallies, traces)), Counter[str]()):
            causes = "; ".join(f"{n} because {cause}" for cause, n in faults.most_common(3))
            warn(f"{path}: skipped {faults.total()} of its entries: {causes}")
    if any(DATATYPES[demand.gemm.a_type].bits <= 8 for demand in traces.demands()):
        warn("a trace does not say how 8-bit operands are scaled; log with mask 34 to keep that")
    # A log of several kinds holds each call once in each.
    found = (demand for tally in (traces, *tallies) for demand in tally.demands())
    by_calls = sorted(found, key=lambda demand: (demand.count, len(demand.ran)))
    demands = ranked({demand.gemm.identity: demand for demand in by_calls}.values())
    if workspaces:
        workspace = int(workspaces.most_common(1)[0][0])
        return [replace(demand, workspace=workspace) for demand in demands]
    return demands


def log_text(demands: Iterable[Demand]) -> str:
    """A short log with the same content, in the form of mask 64."""
    lines = []
    for demand in demands:
        options = {n.upper() if len(n) == 1 else n: v for n, v in demand.gemm.options().items()}
        if demand.workspace is not None:
            options["workspace"] = str(demand.workspace)
        pairs = ", ".join(f"{name}: {value}" for name, value in options.items())
        served = {f", solution_index: {index}": count for index, count in demand.ran.items()}
        for index, count in (served | {"": demand.count - demand.ran.total()}).items():
            lines += [f"- {{ {_PROFILE}, {pairs}{index}, call_count: {count} }}\n"] * (count > 0)
    return "".join(lines)


def is_log_text(text: str) -> bool:
    """Whether `log_text` made it. The library's own profiles have the strides before `transA`."""
    whole_lines = text.split("\n")[:-1] or [text]
    return all(re.match(rf"- \{{ {_PROFILE}, .* ldd: \d+, transA: ", line) for line in whole_lines)


def _pairs(profile: str) -> dict[str, str]:
    if not profile.endswith("}"):
        raise InputError("it is cut short")
    return dict(_PAIR.findall(profile))


def _chunks(path: Path) -> Iterator[str]:
    """Pieces of a file that end between entries, without its comments."""
    rest = ""
    for piece in log_pieces(path, _MARKERS):
        text = (rest + piece).replace("\\\n", " ")
        for mark, comment in _COMMENTS.items():
            text = comment.sub("", text) if mark in text else text
        # Whatever began last may go on in the next piece. Anything earlier has ended.
        floor = max(0, len(text) - LONGEST_ENTRY)
        end = max(floor, *(text.rfind(marker, floor) for marker in _MARKERS))
        if end == floor:
            end = text.rfind("\n", floor) + 1 or floor
        yield text[:end]
        rest = text[end:]
    yield rest + "\n"


class _Tally:
    """Counts entries by what they mean. Most lines of a log repeat, and are parsed once."""

    def __init__(self, marker: str, pattern: str, parse: Callable[[Any], Demand]) -> None:
        self._marker, self._pattern = marker, re.compile(re.escape(marker) + pattern)
        self._parse = parse
        self._unparsed: Counter[Any] = Counter()
        self._demands: dict[str, Demand] = {}
        self._faults: Counter[str] = Counter()

    def add(self, text: str) -> None:
        if self._marker not in text:
            return
        # Ranks that share a stream can leave two entries on one line.
        lines = text.replace(self._marker, "\n" + self._marker)
        self._unparsed.update(self._pattern.findall(lines))
        if len(self._unparsed) > 2**14 or not self._demands:
            self._parse_entries()

    def _parse_entries(self) -> None:
        entries, self._unparsed = self._unparsed, Counter()
        for entry, times in entries.items():
            try:
                once = self._parse(entry)
            except InputError as error:
                # Garbled lines could each have a cause of their own.
                is_new = str(error) not in self._faults and len(self._faults) > 100
                self._faults["they are garbled" if is_new else str(error)] += times
                continue
            ran = Counter({index: count * times for index, count in once.ran.items()})
            demand, key = replace(once, count=once.count * times, ran=ran), once.gemm.id
            self._demands[key] = self._demands[key] + demand if key in self._demands else demand

    def clear(self) -> None:
        self._unparsed.clear()
        self._demands.clear()
        self._faults.clear()

    def take_faults(self) -> Counter[str]:
        """At the end of a file, after which `demands` is complete."""
        self._parse_entries()
        faults, self._faults = self._faults, Counter()
        return faults

    def demands(self) -> Collection[Demand]:
        return self._demands.values()
