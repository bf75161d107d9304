"""The GEMMs in the logs of hipBLASLt and rocBLAS, and in the files of PyTorch's TunableOp.

A log has entries of five kinds amid any other output: either library's bench commands, either
library's profile, and hipBLASLt's trace lines. Each kind is a marker, a pattern for what follows
the marker, and a parser. A `_Tally` of each kind counts the entries as the file streams past.
Every parser, TunableOp's too, turns its entry into hipblaslt-bench's options.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError, warn
from autotune.files import LONGEST_ENTRY, log_pieces
from autotune.inputs.bench_text import (
    PROGRAM,
    ROCBLAS_PROGRAM,
    demand_from,
    parse_logged,
    parse_logged_rocblas,
    rocblas_demand_from,
)
from autotune.inputs.gemm import DATATYPES, Demand, Gemm, gemm_from, ranked

_PROFILE = "function: matmul"
_ROCBLAS_PROFILE = "rocblas_function:"
_TRACE = "[Trace][rocblaslt_matmul]"
_MARKERS = (PROGRAM, ROCBLAS_PROGRAM, _PROFILE, _ROCBLAS_PROFILE, _TRACE)

_RANK = r'(?:[\[(][^"{\n]{0,80}?[\])]:? ?)?'
ENTRY_LINE = (
    rf"^{_RANK}(?:(\$ )?([\w./-]*/)?({PROGRAM}|{ROCBLAS_PROGRAM})[ \t]+-"
    rf"|[ \t]*- \{{ *({_PROFILE}|{_ROCBLAS_PROFILE})|{re.escape(_TRACE)})"
)
"""Matches a line that is an entry and nothing else, which no list of shapes has."""

_ARGUMENTS = r"[ \t]+(-.*)"
_PAIRS = rf"([^{{}}]{{0,{LONGEST_ENTRY}}}\}}?)"
_TRACED_CALL = (
    "(?:"
    + "".join(rf" +{operand}=\S+ +{operand}desc=\[([^]\n]*)\]" for operand in "ABCD")
    # The pointers are left out, so that all the calls of one GEMM have the same groups.
    + r" +computeDesc=\[([^]\n]*?)biasPointer=\w+([^]\n]*)\][^[\n]*?"
    + r" alpha=(\S+) +beta=(\S+) +stream=)?"
)
_COMMENTS = {"#": re.compile(r"#(?<!\S#)(?!\d).*"), "//": re.compile(r"//(?<!\S//).*")}
_WORKSPACE = re.compile(r"workSpaceSizeInBytes=(\d{1,18})\s")


def read_logs(paths: Iterable[Path]) -> list[Demand]:
    """Return the logs' GEMMs, ranked. Memory grows with their number, not with the logs' size."""
    commands = _Tally(PROGRAM, _ARGUMENTS, parse_logged)
    profiles = _Tally(_PROFILE, _PAIRS, _parse_profile)
    traces = _Tally(_TRACE, _TRACED_CALL, _parse_traced_call)
    tallies = [
        commands,
        profiles,
        _Tally(ROCBLAS_PROGRAM, _ARGUMENTS, parse_logged_rocblas),
        _Tally(_ROCBLAS_PROFILE, _PAIRS, lambda entry: _parse_profile(_ROCBLAS_PROFILE + entry)),
    ]
    workspaces: Counter[str] = Counter()
    for path in paths:
        for text in _whole_entries(path):
            for tally in tallies:
                tally.add(text)
            # A trace lacks the scales and the solution, so it serves only where nothing else does.
            if commands.demands or profiles.demands:
                traces = _Tally(_TRACE, _TRACED_CALL, _parse_traced_call)
            else:
                traces.add(text)
            workspaces.update(_WORKSPACE.findall(text))
        if faults := sum((tally.finish_file() for tally in (*tallies, traces)), Counter[str]()):
            warn(f"{path}: skipped {faults.total()} of its entries: {commonest_causes(faults)}")
    if any(DATATYPES[demand.gemm.a_type].bits <= 8 for demand in traces.demands.values()):
        warn("a trace does not say how 8-bit operands are scaled; log with mask 34 to keep that")
    # A log with several kinds of entry holds each call once in each, so the fullest count is kept.
    found = (demand for tally in (traces, *tallies) for demand in tally.demands.values())
    by_calls = sorted(found, key=lambda demand: (demand.count, len(demand.ran)))
    demands = ranked({demand.gemm.id: demand for demand in by_calls}.values())
    if workspaces:
        workspace = int(workspaces.most_common(1)[0][0])
        return [replace(demand, workspace=workspace) for demand in demands]
    return demands


def commonest_causes(faults: Counter[str]) -> str:
    return "; ".join(f"{count} because {cause}" for cause, count in faults.most_common(3))


def log_text(demands: Iterable[Demand]) -> str:
    """Write a short log with the same content, in the form of hipBLASLt's profile (mask 64)."""
    lines = []
    for demand in demands:
        options: dict[str, object] = {**demand.gemm.options()}
        if demand.workspace is not None:
            options["workspace"] = demand.workspace
        pairs = ", ".join(
            f"{name.upper() if len(name) == 1 else name}: {value}"
            for name, value in options.items()
        )
        served = {f", solution_index: {index}": count for index, count in demand.ran.items()}
        for solution, count in (served | {"": demand.count - demand.ran.total()}).items():
            if count > 0:
                lines.append(f"- {{ {_PROFILE}, {pairs}{solution}, call_count: {count} }}\n")
    return "".join(lines)


def is_log_text(text: str) -> bool:
    """Return whether `log_text` wrote this. The library puts the strides before `transA`."""
    whole_lines = text.split("\n")[:-1] or [text]
    return all(re.match(rf"- \{{ {_PROFILE}, .* ldd: \d+, transA: ", line) for line in whole_lines)


def _whole_entries(path: Path) -> Iterator[str]:
    """Yield a log, without its comments, in pieces that end between entries."""
    rest = ""
    for piece in log_pieces(path, _MARKERS):
        text = (rest + piece).replace("\\\n", " ")
        for mark, comment in _COMMENTS.items():
            text = comment.sub("", text) if mark in text else text
        # The entry that began last may go on in the next piece. Any earlier one has ended.
        floor = max(0, len(text) - LONGEST_ENTRY)
        end = max(floor, *(text.rfind(marker, floor) for marker in _MARKERS))
        if end == floor:
            end = text.rfind("\n", floor) + 1 or floor
        yield text[:end]
        rest = text[end:]
    yield rest + "\n"


class _Tally:
    """Adds up one kind of entry by GEMM. Most lines of a log repeat, and are parsed only once."""

    def __init__(self, marker: str, pattern: str, parse: Callable[[Any], Demand]) -> None:
        self._marker, self._pattern = marker, re.compile(re.escape(marker) + pattern)
        self._parse = parse
        self._unparsed: Counter[Any] = Counter()
        self._faults: Counter[str] = Counter()
        self.demands: dict[str, Demand] = {}
        """By the GEMM's id. It is complete only after `finish_file`."""

    def add(self, text: str) -> None:
        if self._marker in text:
            # Ranks that share a stream can leave two entries on one line.
            lines = text.replace(self._marker, "\n" + self._marker)
            self._unparsed.update(self._pattern.findall(lines))
            if len(self._unparsed) > 2**14 or not self.demands:
                self._parse_entries()

    def finish_file(self) -> Counter[str]:
        """Return how many of the file's entries were skipped for each cause."""
        self._parse_entries()
        faults, self._faults = self._faults, Counter()
        return faults

    def _parse_entries(self) -> None:
        for entry, times in self._unparsed.items():
            try:
                once = self._parse(entry)
            except InputError as error:
                # Garbled lines could each have a cause of their own, and so fill the memory.
                is_one_too_many = str(error) not in self._faults and len(self._faults) > 100
                self._faults["they are garbled" if is_one_too_many else str(error)] += times
                continue
            ran = Counter({index: count * times for index, count in once.ran.items()})
            demand, key = replace(once, count=once.count * times, ran=ran), once.gemm.id
            self.demands[key] = self.demands[key] + demand if key in self.demands else demand
        self._unparsed.clear()


def _parse_profile(entry: str) -> Demand:
    """A profile looks like YAML, but real ones hold empty pairs, which a YAML parser refuses."""
    if not entry.endswith("}"):
        raise InputError("it is cut short")
    pairs = dict(re.findall(r"""(\w+): +["']?([^\s,}"']+)""", entry))
    return rocblas_demand_from(pairs) if "rocblas_function" in pairs else demand_from(pairs)


# hipBLASLt's trace lines (mask 2)

_TRACE_TYPES = {
    "R_16F": "f16_r", "R_32F": "f32_r", "R_64F": "f64_r", "R_16BF": "bf16_r",
    "R_8I": "i8_r", "R_32I": "i32_r",
    "R_8F_E4M3": "f8_r", "R_8F_E4M3_FNUZ": "f8_fnuz_r",
    "R_8F_E5M2": "bf8_r", "R_8F_E5M2_FNUZ": "bf8_fnuz_r",
    "R_6F_E2M3": "f6_r", "R_6F_E3M2": "bf6_r", "R_4F_E2M1": "f4_r",
}  # fmt: skip
_TRACE_COMPUTE_TYPES = {
    "16F": "f16_r", "32F": "f32_r", "64F": "f64_r", "32I": "i32_r",
    "32XF": "xf32_r", "32F_16F": "f32_f16_r", "32F_16BF": "f32_bf16_r",
}  # fmt: skip
_EPILOGUE_PARTS: dict[str, dict[str, object]] = {
    **{part: {} for part in ("ROCBLASLT", "EPILOGUE", "DEFAULT", "EXT")},
    **{name: {"activation_type": name.lower()} for name in ("RELU", "GELU", "SWISH", "CLAMP")},
    "DRELU": {"activation_type": "relu", "gradient": True, "use_e": True},
    "DGELU": {"activation_type": "gelu", "gradient": True, "use_e": True},
    "BGRADA": {"bias_vector": True, "gradient": True, "bias_source": "a"},
    "BGRADB": {"bias_vector": True, "gradient": True, "bias_source": "b"},
    "BGRAD": {"bias_vector": True, "gradient": True, "bias_source": "d"},
    "BIAS": {"bias_vector": True},
    "AUX": {"use_e": True},
}


def _parse_traced_call(groups: tuple[str, ...]) -> Demand:
    """Convert the groups of `_TRACED_CALL`, which are all empty if the line is cut short."""
    *operands, before_bias, after_bias, alpha, beta = groups
    if not beta:
        raise InputError("it is cut short")
    descriptions = (*operands, f"{before_bias} {after_bias}")
    *layouts, call = (dict(re.findall(r"(\w+)=(\S+)", text)) for text in descriptions)
    try:
        return Demand(gemm_from(_traced_options(layouts, call) | {"alpha": alpha, "beta": beta}))
    except KeyError as error:
        raise InputError(f"{error} is missing or unknown") from None


def _traced_options(layouts: list[dict[str, str]], call: dict[str, str]) -> dict[str, object]:
    first, *_, output = layouts
    trans_a, trans_b = (call[name].removeprefix("OP_") for name in ("transA", "transB"))
    compute = call["computeType"].removeprefix("COMPUTE_").removesuffix("_PEDANTIC")
    # The library has no name for the type of an integer GEMM's result.
    types = _TRACE_TYPES | ({"Invalid": "i32_r"} if compute == "32I" else {})
    options: dict[str, object] = {
        "compute_type": _TRACE_COMPUTE_TYPES[compute],
        "m": output["rows"],
        "n": output["cols"],
        "k": first["cols" if trans_a == "N" else "rows"],
        "transA": trans_a,
        "transB": trans_b,
        "batch_count": output.get("batch_count", 1),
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


# TunableOp's files of results and of untuned GEMMs

_TUNABLEOP_TYPE = r"Float8_[a-z0-9]+|[A-Za-z0-9]+"
_SIGNATURE = re.compile(
    r"(?P<op>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp"
    rf"(?P<types>(_({_TUNABLEOP_TYPE}))+)_[NT]{{2}},"
    r"(?P<transA>[nt])(?P<transB>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(_B_(?P<batch_count>\d+))?(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    rf"(_rw_(?P<rowwise>[01])_bias_(?P<bias>{_TUNABLEOP_TYPE}))?(?=,|$)"
)


def tunableop_demands(path: Path, text: str) -> list[Demand]:
    lines = [*map(plain_tunableop_row, re.findall(r"(?m)^[^#\n]*TunableOp_.*", text))]
    demands = [*map(parse_tunableop_row, lines)]
    if unread := [line for line, demand in zip(lines, demands, strict=True) if not demand]:
        warn(f"{path}: skipped {len(unread)} of its rows, such as {unread[0][:100]}")
    return [*filter(None, demands)]


def parse_tunableop_row(line: str) -> Demand | None:
    """Return None for a line that has no GEMM which is understood."""
    solution = re.search(r"Gemm_Hipblaslt_(?:[NT]{2}_)?(\d+)", line)
    with suppress(ValueError):
        if match := _SIGNATURE.search(line.partition("#")[0].rstrip()):
            return Demand.once(_signature_gemm(match), int(solution[1]) if solution else None)
    return None


def plain_tunableop_row(line: str) -> str:
    """Return a TunableOp row as torch wrote it, before any spreadsheet saved it."""
    return ",".join(cell.strip(' "') for cell in re.split("[,;\t]", line))


def _signature_gemm(match: re.Match[str]) -> Gemm:
    options: dict[str, Any] = {name: text for name, text in match.groupdict().items() if text}
    operator, types = options.pop("op"), re.findall(_TUNABLEOP_TYPE, options.pop("types"))
    rowwise, bias = options.pop("rowwise", 0), options.pop("bias", "None")
    options |= {"ldd": options.get("ldc", options["m"]), "bias_vector": operator == "GemmAndBias"}
    if operator == "ScaledGemm":
        options["b_type"], options["a_type"], options["precision"] = types
        options["scaleA"] = options["scaleB"] = 1 + int(rowwise)
        if bias != "None":
            options |= {"bias_vector": True, "bias_type": bias}
    elif types == ["tf32"]:
        options |= {"precision": "f32_r", "compute_type": "xf32_r"}
    else:
        options["precision"] = types[0]
    if options.get("batch_count") == "1":  # torch passes a batch's strides all the same.
        return replace(gemm_from(options | {"batch_count": 2}), batch_count=1)
    return gemm_from(options)
