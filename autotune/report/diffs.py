"""Two versions of a kernel, side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import to_builtins

from autotune.authoring.results import Diff, ShapeDiff, Side
from autotune.report.labels import provenance
from autotune.space.values import Data, show
from autotune.terminal import duration, print_table, say

_FIGURES = {
    "programs": "programs",
    "registers": "registers",
    "lds_bytes": "LDS",
    "spills": "spills",
    "load_bytes": "load width",
    "occupancy": "occupancy",
    "matrix_instruction": "matrix instruction",
}


def grouped(shapes: Sequence[ShapeDiff]) -> list[Diff]:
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


def summary(diff: Diff) -> str:
    counts = Counter(each.verdict or "compiled" for each in diff)
    shapes = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    overall = (
        f"{diff.speedup:.3f}x {diff.verdict}" if diff.speedup else diff.verdict or "no verdict"
    )
    return f"{overall} ({shapes})"


def remarks(diff: Diff) -> list[str]:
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
    say(f"Overall: {summary(diff)}")
    for line in remarks(diff):
        say(line)
