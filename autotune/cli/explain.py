"""`explain` says what limits a kernel. `report` shows the same views."""

from collections.abc import Iterator, Sequence

from autotune.cli import arguments
from autotune.cli.arguments import SearchFlags, ShapeFlags, with_flags
from autotune.cli.code_views import code_figures
from autotune.cli.view import Marked, Row, View, display, provenance
from autotune.jobs.job import load_torch
from autotune.jobs.results import Explanation
from autotune.jobs.run import run_and_join
from autotune.space.values import show
from autotune.terminal import duration


@with_flags
def explain(
    kernel: arguments.Kernel,
    shapes: ShapeFlags,
    search: SearchFlags,
    target: arguments.CompileFor = None,
    config: arguments.Config = None,
    json: arguments.Json = False,
) -> None:
    """Say what limits a kernel's winner, and what helps."""
    items, options = shapes.read(), search.read_with(shapes, target, config=config)
    load_torch()

    from autotune.jobs.explain import ExplainJob

    def show(found: list[Explanation]) -> None:
        display(json, found, explanation_views(found))

    run_and_join(ExplainJob(kernel, options), items, show)


def explanation_views(explanations: Sequence[Explanation]) -> Iterator[View]:
    """Yield each winner's launches, the knobs that mattered, and then the findings and advice."""
    for explanation in explanations:
        yield View(
            title=f"What limits {explanation.kernel} at {explanation.label}",
            where=provenance(explanation),
            intro=[Marked(show(explanation.config), "code"), _time_and_roofline(explanation)],
            rows=_launch_rows(explanation),
        )
        knobs, heading = [], "the best config with each other value is slower by"
        for knob in explanation.knobs:
            best, *others = knob.losses
            losses = ", ".join(f"{value}: {knob.losses[value] - 1:.0%}" for value in others)
            knobs.append({"knob": knob.name, "best": best, heading: losses})
        yield View(rows=knobs)
        findings = [finding.text for finding in explanation.findings]
        if not findings and any(launch.code for launch in explanation.launches):
            findings = ["No spills, idle waves or unaligned loads were found."]
        yield View(intro=findings, notes=[f"Note: {note}" for note in explanation.notes])


def _launch_rows(explanation: Explanation) -> list[Row]:
    """Give each figure a row, and each launch a column."""
    rows: dict[str, dict[str, object]] = {}
    for number, launch in enumerate(explanation.launches, 1):
        column = f">{number}: {launch.kernel}" if explanation.launches[1:] else f">{launch.kernel}"
        figures = {
            "time": duration(launch.us),
            "programs": f"{launch.programs:,}",
            "last wave": launch.code and f"{launch.last_wave} of {explanation.cu_count}",
            **code_figures(launch, explanation.arch),
        }
        for name, value in figures.items():
            if value is not None:
                rows.setdefault(name, {"launch": name})[column] = value
    return [*rows.values()]


def _time_and_roofline(explanation: Explanation) -> str:
    time, roofline = duration(explanation.us), explanation.roofline
    if roofline is None:
        return time or ""
    limit, least = f"the {roofline.bound} roofline", duration(roofline.least_us)
    if roofline.share is None:
        return f"{time or 'Not timed'}; {limit} is {least}"
    return f"{time}, which is {roofline.share:.0%} of {limit} ({least})"
