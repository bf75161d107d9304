"""What limits a winner."""

from collections.abc import Sequence

from autotune.authoring.results import Explanation
from autotune.report.labels import provenance
from autotune.space.values import show
from autotune.terminal import duration, print_table, say

COLUMNS = (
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
        print_table(COLUMNS, launch_rows(found))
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
