"""`explain` says what limits a kernel. `report` shows the same views."""

from collections.abc import Iterator, Sequence

from autotune.cli import arguments
from autotune.cli.arguments import SearchFlags, ShapeFlags, with_flags
from autotune.cli.code_views import code_cells
from autotune.cli.view import (
    Marked,
    View,
    display,
    provenance,
)
from autotune.jobs.job import load_torch
from autotune.jobs.results import (
    Explanation,
    terms_for,
)
from autotune.jobs.run import run_and_join
from autotune.space.values import show
from autotune.targets import target_named
from autotune.terminal import duration


@with_flags
def explain(
    kernel: arguments.Kernel,
    shapes: ShapeFlags,
    search: SearchFlags,
    target: arguments.CompileFor = None,
    json: arguments.Json = False,
) -> None:
    """Say what limits a kernel's winner, and what to try."""
    items, gpu = shapes.read(), target_named(target) if target else None
    options = search.read(dtype=shapes.dtype, layout=shapes.layout, target=gpu)
    load_torch()

    from autotune.jobs.explain import ExplainJob

    def show(found: list[Explanation]) -> None:
        display(json, found, explanation_views(found))

    run_and_join(ExplainJob(kernel, options), items, show)


def explanation_views(explanations: Sequence[Explanation]) -> Iterator[View]:
    """Yield each winner's launches, the knobs that mattered, and then the findings."""
    for explanation in explanations:
        terms = terms_for(explanation.arch)
        yield View(
            title=f"What limits {explanation.kernel} at {explanation.label}",
            where=provenance(explanation),
            intro=[Marked(show(explanation.config), "code"), _time_and_roofline(explanation)],
            rows=[
                {
                    "launch": launch.kernel,
                    ">time": duration(launch.us),
                    ">programs": f"{launch.programs:,}",
                    ">last wave": launch.code and f"{launch.last_wave} of {explanation.cu_count}",
                    f">programs per {terms.unit}": launch.occupancy,
                    "capped by": terms.memory if launch.capped_by == "LDS" else launch.capped_by,
                    **code_cells(launch, explanation.arch),
                }
                for launch in explanation.launches
            ],
        )
        knobs, heading = [], "the best config with each other value is slower by"
        for knob in explanation.knobs:
            best, *others = knob.losses
            losses = ", ".join(f"{value}: {knob.losses[value] - 1:.0%}" for value in others)
            knobs.append({"knob": knob.name, "best": best, heading: losses})
        yield View(rows=knobs)
        findings = [finding.text for finding in explanation.findings]
        if not findings and any(launch.code for launch in explanation.launches):
            findings = ["No spills, idle waves, unaligned loads or winners at an edge were found."]
        yield View(intro=findings, notes=[f"Note: {note}" for note in explanation.notes])


def _time_and_roofline(explanation: Explanation) -> str:
    time, roofline = duration(explanation.us), explanation.roofline
    if roofline is None:
        return time or ""
    limit, least = f"the {roofline.bound} roofline", duration(roofline.least_us)
    if roofline.share is None:
        return f"{time or 'Not timed'}; {limit} is {least}"
    return f"{time}, which is {roofline.share:.0%} of {limit} ({least})"
