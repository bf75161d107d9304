"""Logs of hipBLASLt and rocBLAS: commands, profiles and traces, amid other output."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError, warn
from autotune.files.text import LONGEST_ENTRY, log_pieces
from autotune.inputs import rocblas, trace_lines
from autotune.inputs.bench_commands import PROGRAM, demand_from, parse_logged
from autotune.inputs.datatypes import DATATYPES
from autotune.inputs.demand import Demand, ranked

_PROFILE = "function: matmul"
_MARKERS = (PROGRAM, rocblas.PROGRAM, _PROFILE, rocblas.PROFILE, trace_lines.MARKER)

_RANK = r'(?:[\[(][^"{\n]{0,80}?[\])]:? ?)?'
ENTRY_LINE = (
    rf"^{_RANK}(?:(\$ )?([\w./-]*/)?({PROGRAM}|{rocblas.PROGRAM})[ \t]+-"
    rf"|[ \t]*- \{{ *({_PROFILE}|{rocblas.PROFILE})|{re.escape(trace_lines.MARKER)})"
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
    traces = _Tally(trace_lines.MARKER, trace_lines.ENTRY, trace_lines.parse_entry)
    tallies = [
        *(commands, profiles),
        _Tally(rocblas.PROGRAM, _ARGUMENTS, rocblas.parse_logged),
        _Tally(
            rocblas.PROFILE,
            _PAIRS,
            lambda rest: rocblas.demand_from(_pairs(rocblas.PROFILE + rest)),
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
