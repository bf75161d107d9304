"""What became of a table's winners: as a table, and as Markdown for a CI job's summary."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from autotune.authoring.results import Margin, Rechecked
from autotune.report.labels import provenance
from autotune.space.values import changes, show
from autotune.terminal import print_table, printable, say

COLUMNS = (
    "kernel",
    "shape",
    "status",
    "vs runner-up",
    "vs library",
    ">registers",
    ">spills",
    "why",
)


def grouped(rows: Sequence[Rechecked]) -> list[list[Rechecked]]:
    groups: defaultdict[object, list[Rechecked]] = defaultdict(list)
    for row in rows:
        groups[row.workload, row.table, provenance(row)].append(row)
    return [*groups.values()]


def latest(rows: Sequence[Rechecked]) -> list[list[Rechecked]]:
    """Of each group, the last run. An earlier one's may be of records that are gone."""
    return [[r for r in group if r.date == max(e.date for e in group)] for group in grouped(rows)]


def cells(row: Rechecked) -> list[str]:
    def lead(margin: Margin | None) -> str | None:
        if margin is None:
            return None
        return f"{margin.now.speedup:.2f}x" + (
            f" (was {margin.stored:.2f}x)" if margin.stored else ""
        )

    def most(figure: str) -> int | None:
        figures = (getattr(launch, figure) for launch in row.launches)
        return max((each for each in figures if each is not None), default=None)

    library = next((each for each in row.margins if each.rival == "library"), None)
    others = (each for each in row.margins if each is not library)
    closest = min(others, key=lambda each: (each.holds, each.now.speedup), default=None)
    moved = show(changes(row.config or {}, row.updated_config or {}))
    found = (
        *(row.kernel, row.label, ", ".join(filter(None, [row.status, row.update]))),
        *(lead(closest), lead(library), most("registers"), most("spills")),
        "; ".join([*row.reasons, *[f"the new winner has {moved}"] * bool(moved)]),
    )
    return ["-" if cell is None else str(cell) for cell in found]


def summary(rows: Sequence[Rechecked]) -> str:
    counts = Counter(row.status for row in rows) + Counter(filter(None, (r.update for r in rows)))
    statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{sum(row.passes for row in rows)} of {len(rows)} pass ({statuses})"


def remarks(rows: Sequence[Rechecked]) -> list[str]:
    counts = Counter(note for row in rows for note in row.notes)
    return [f"For {count} of {len(rows)}: {note}" for note, count in counts.items()]


def print_rechecks(rows: Sequence[Rechecked]) -> None:
    for group in grouped(rows):
        say(provenance(group[0]))
        print_table(COLUMNS, map(cells, group))
    for line in [summary(rows), *remarks(rows)]:
        say(line)


def markdown(rows: Sequence[Rechecked]) -> str:
    lines = [f"## {_escaped(rows[0].table)}: {summary(rows)}", ""]
    for group in grouped(rows):
        header = [column.lstrip(">") for column in COLUMNS]
        rule = ["---:" if column.startswith(">") else "---" for column in COLUMNS]
        body = ([*map(_escaped, cells(row))] for row in sorted(group, key=lambda row: row.passes))
        lines += [_escaped(provenance(group[0])), ""]
        lines += [*(f"| {' | '.join(line)} |" for line in (header, rule, *body)), ""]
    return "\n".join([*lines, *(f"- {_escaped(line)}" for line in remarks(rows))]).rstrip() + "\n"


def is_markdown(text: str) -> bool:
    """Whether it is a summary of ours, with no prose added."""
    table, remark = r"\n.*\n\n(\| .*\n)+", r"\n?- For \d+ of .*\n"
    return bool(re.fullmatch(rf"## .*: \d+ of \d+ pass .*\n({table})+({remark})*", text))


def _escaped(text: str) -> str:
    """Also against what GitHub would turn into a link, a mention or a formula."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@!:]|(?<=www)\.", r"\\\g<0>", printable(text))
