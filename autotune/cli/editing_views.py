"""What became of a table's winners: as a table, and as Markdown for a CI job's summary.

What limits a winner.

Two versions of a kernel, side by side.

Where a diff, an explanation or a recheck was made.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import to_builtins

from autotune.jobs.results import Diff, Explanation, Margin, Rechecked, ShapeDiff, ShapeResult, Side
from autotune.space.values import Data, changes, show
from autotune.terminal import duration, print_table, printable, say


def provenance(result: ShapeResult) -> str:
    gpu, triton = f"{result.arch}, {result.cu_count} CUs", f"Triton {result.triton}"
    if result.source == "interpreted":
        return f"INTERPRETED by {triton} on the CPU; the times say nothing of a GPU"
    where = f"{result.device} ({gpu})" if result.device else gpu
    return f"{where}, {triton}" + ": COMPILED ONLY, nothing ran" * (result.source != "device")


_FIGURES = {
    "programs": "programs",
    "registers": "registers",
    "lds_bytes": "LDS",
    "spills": "spills",
    "load_bytes": "load width",
    "occupancy": "occupancy",
    "matrix_instruction": "matrix instruction",
}


def group_diffs(shapes: Sequence[ShapeDiff]) -> list[Diff]:
    """The store also holds shapes from before the last edit. Only one run's have one verdict."""
    groups: defaultdict[str, Diff] = defaultdict(Diff)
    for each in shapes:
        groups[each.date].append(each)
    return [groups[date] for date in sorted(groups, reverse=True)]


def changes_of(found: ShapeDiff) -> list[str]:
    old, new = found.old, found.new
    if not new.configs:
        return []
    changes = [
        line for pair in zip(old.configs, new.configs, strict=False) for line in _moved(*pair)
    ]
    names = [[launch.kernel for launch in side.launches] for side in (old, new)]
    if names[0] != names[1]:
        changes.append(f"launches {' + '.join(names[0])} -> {' + '.join(names[1])}")
    is_paired = len(old.launches) == len(new.launches)
    for before, after in zip(old.launches, new.launches, strict=is_paired):
        if is_paired or before.kernel == after.kernel:
            figures = (
                {label: getattr(e, n) for n, label in _FIGURES.items()} for e in (before, after)
            )
            owner = f"{after.kernel}'s " * (len(new.launches) > 1)
            changes += [owner + line for line in _moved(*figures)]
    codes = [[launch.code for launch in side.launches] for side in (old, new)]
    if changes or not all(codes[0]):
        return changes
    return ["the same machine code" if codes[0] == codes[1] else "only the instructions"]


def _moved(before: Data, after: Data) -> Iterator[str]:
    for name in before | after:
        if before.get(name) != after.get(name):
            old, new = (show([side.get(name, "unset")])[1:-1] for side in (before, after))
            yield f"{name} {old} -> {new}"


def diff_summary(diff: Diff) -> str:
    counts = Counter(each.verdict or "compiled" for each in diff)
    shapes = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    overall = (
        f"{diff.speedup:.3f}x {diff.verdict}" if diff.speedup else diff.verdict or "no verdict"
    )
    return f"{overall} ({shapes})"


def diff_remarks(diff: Diff) -> list[str]:
    """A note that all shapes have is given once."""
    common = [note for note in diff[0].notes if all(note in each.notes for each in diff)]
    own = (
        f"{each.label}: {note}"
        for each in diff
        for note in [each.failure, *each.notes]
        if note and note not in common
    )
    return [*dict.fromkeys([*own, *common])]


def diff_json(diff: Diff) -> list[dict[str, Any]]:
    def side_json(side: Side) -> dict[str, Any]:
        return {name: v for name, v in to_builtins(side).items() if name != "samples"} | {
            "us": side.us
        }

    overall = {"verdict": diff.verdict, "speedup": diff.speedup}
    return [
        {"verdict": each.verdict, "speedup": each.speedup}
        | to_builtins(each)
        | {"old": side_json(each.old), "new": side_json(each.new)}
        | {"changes": changes_of(each), "overall": overall}
        for each in diff
    ]


def print_diff(diff: Diff) -> None:
    say(f"{diff[0].old.name} -> {diff[0].new.name}")
    for line in dict.fromkeys(map(provenance, diff)):
        say(line)
    print_table(
        ["shape", ">old", ">new", ">speed-up", ">noise", "verdict", "outputs", "what changed"],
        (
            (
                *(each.label, duration(each.old.us), duration(each.new.us)),
                each.gain and f"{each.gain.speedup:.3f}x",
                each.gain and f"{each.gain.noise:.1%}",
                *(each.verdict, each.outputs, ", ".join(changes_of(each)) or None),
            )
            for each in diff
        ),
    )
    say(f"Overall: {diff_summary(diff)}")
    for line in diff_remarks(diff):
        say(line)


LAUNCH_COLUMNS = (
    *("launch", ">time", ">programs", ">last wave", ">programs a CU", "capped by"),
    *(">registers", ">spills", ">LDS", ">load", "matrix instruction"),
)
NO_FINDINGS = "No spills, idle waves, unaligned loads or winners at an edge were found."


def launch_rows(found: Explanation) -> list[tuple[object, ...]]:
    return [
        (
            *(each.kernel, duration(each.us), f"{each.programs:,}"),
            f"{each.last_wave} of {found.cu_count}" if each.code else None,
            *(each.occupancy, each.capped_by, each.registers, each.spills, each.lds_bytes),
            *(each.load_bytes, each.matrix_instruction),
        )
        for each in found.launches
    ]


def headline(found: Explanation) -> str | None:
    time, roofline = duration(found.us), found.roofline
    if roofline is None:
        return time
    limit = f"the {roofline.bound} roofline"
    if roofline.share is None:
        return f"{time or 'Not timed'}; {limit} is {duration(roofline.least_us)}"
    return f"{time}, which is {roofline.share:.0%} of {limit} ({duration(roofline.least_us)})"


def statements(found: Explanation) -> list[str]:
    was_compiled = any(launch.code for launch in found.launches)
    return [finding.text for finding in found.findings] or [NO_FINDINGS] * was_compiled


def print_explanations(explanations: Sequence[Explanation]) -> None:
    for found in explanations:
        say(f"{found.kernel} {found.label}: {provenance(found)}")
        say(show(found.config))
        if line := headline(found):
            say(line)
        say()
        print_table(LAUNCH_COLUMNS, launch_rows(found))
        if found.knobs:
            say()
            print_table(
                ["knob", "best", "the best config with each other value is slower by"],
                (
                    (knob.name, best, ", ".join(f"{v}: {knob.losses[v] - 1:.0%}" for v in others))
                    for knob in found.knobs
                    for best, *others in [knob.losses]
                ),
            )
        say()
        for line in [*statements(found), *(f"Note: {note}" for note in found.notes)]:
            say(line)
        say()


RECHECK_COLUMNS = (
    "kernel",
    "shape",
    "status",
    "vs runner-up",
    "vs library",
    ">registers",
    ">spills",
    "why",
)


def group_rechecks(rows: Sequence[Rechecked]) -> list[list[Rechecked]]:
    groups: defaultdict[object, list[Rechecked]] = defaultdict(list)
    for row in rows:
        groups[row.workload, row.table, provenance(row)].append(row)
    return [*groups.values()]


def latest(rows: Sequence[Rechecked]) -> list[list[Rechecked]]:
    """Of each group, the last run. An earlier one's may be of records that are gone."""
    return [
        [r for r in group if r.date == max(e.date for e in group)] for group in group_rechecks(rows)
    ]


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


def recheck_summary(rows: Sequence[Rechecked]) -> str:
    counts = Counter(row.status for row in rows) + Counter(filter(None, (r.update for r in rows)))
    statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{sum(row.passes for row in rows)} of {len(rows)} pass ({statuses})"


def recheck_remarks(rows: Sequence[Rechecked]) -> list[str]:
    counts = Counter(note for row in rows for note in row.notes)
    return [f"For {count} of {len(rows)}: {note}" for note, count in counts.items()]


def print_rechecks(rows: Sequence[Rechecked]) -> None:
    for group in group_rechecks(rows):
        say(provenance(group[0]))
        print_table(RECHECK_COLUMNS, map(cells, group))
    for line in [recheck_summary(rows), *recheck_remarks(rows)]:
        say(line)


def markdown(rows: Sequence[Rechecked]) -> str:
    lines = [f"## {_escaped(rows[0].table)}: {recheck_summary(rows)}", ""]
    for group in group_rechecks(rows):
        header = [column.lstrip(">") for column in RECHECK_COLUMNS]
        rule = ["---:" if column.startswith(">") else "---" for column in RECHECK_COLUMNS]
        body = ([*map(_escaped, cells(row))] for row in sorted(group, key=lambda row: row.passes))
        lines += [_escaped(provenance(group[0])), ""]
        lines += [*(f"| {' | '.join(line)} |" for line in (header, rule, *body)), ""]
    return (
        "\n".join([*lines, *(f"- {_escaped(line)}" for line in recheck_remarks(rows))]).rstrip()
        + "\n"
    )


def is_markdown(text: str) -> bool:
    """Whether it is a summary of ours, with no prose added."""
    table, remark = r"\n.*\n\n(\| .*\n)+", r"\n?- For \d+ of .*\n"
    return bool(re.fullmatch(rf"## .*: \d+ of \d+ pass .*\n({table})+({remark})*", text))


def _escaped(text: str) -> str:
    """Also against what GitHub would turn into a link, a mention or a formula."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@!:]|(?<=www)\.", r"\\\g<0>", printable(text))
