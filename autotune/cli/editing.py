"""The commands for someone who is editing a kernel: `explain`, `diff`, `check` and `recheck`.

Each is followed by its views, which `report` also shows. Each reads its arguments before it imports
its job, because that import loads torch and Triton.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import to_builtins

from autotune.cli import arguments
from autotune.cli.arguments import Destination, SearchFlags, ShapeFlags, with_flags
from autotune.cli.view import Marked, Row, View, display, json_fields, markdown, provenance
from autotune.device.fork_server import start_helpers
from autotune.errors import InputError, TuningError
from autotune.jobs import results
from autotune.jobs.job import load_torch
from autotune.jobs.results import Diff, Explanation, LaunchFigures, Margin, Rechecked, ShapeDiff
from autotune.jobs.run import run_and_join
from autotune.space.values import Data, changes, show
from autotune.store.store import read_table
from autotune.terminal import duration

_SIDE = "A bundled kernel, FILE.py:FUNCTION, or REVISION:FILE.py:FUNCTION from git."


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
            **_code_figures(launch, explanation.arch),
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


def _code_figures(launch: LaunchFigures, arch: str) -> Data:
    """Name all that is known of a launch's code, in the vendor's words."""
    terms, loop = results.terms_for(arch), launch.main_loop or {}
    lds = terms.memory if arch.startswith("sm_") else "LDS"
    figures = {
        "registers": launch.registers,
        "VGPRs": launch.vgprs,
        "AGPRs": launch.agprs,
        "SGPRs": launch.sgprs,
        "spills": launch.spills,
        terms.memory: launch.lds_bytes,
        f"programs per {terms.unit}": launch.occupancy,
        "capped by": launch.capped_by and launch.capped_by.replace("LDS", lds),
        "load bytes": launch.load_bytes,
        "matrix instruction": launch.matrix_instruction,
        **{f"main loop: {kind}".replace("LDS", lds): count for kind, count in loop.items()},
    }
    return {name: value for name, value in figures.items() if value is not None}


@with_flags
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help=_SIDE)],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Likewise.")],
    shapes: ShapeFlags,
    search: SearchFlags,
    config: arguments.Config = None,
    target: arguments.CompileFor = None,
    json: arguments.Json = False,
) -> None:
    """Compare the results and times of two versions of an operation."""
    items, options = shapes.read(), search.read_with(shapes, target, config=config)
    start_helpers(search.isolate and target is None)
    load_torch()

    from autotune.jobs.diff import run_diff

    def show(found: Diff) -> None:
        display(json, _diff_json(found), diff_view(found))

    found = run_diff(old, new, items, options, show)
    if failed := sum(shape.failure is not None for shape in found):
        raise TuningError(f"{new} is wrong or cannot run for {failed} of {len(found)} shapes")


def diff_view(diff: Diff) -> View:
    rows = [
        {
            "shape": shape.label,
            ">old": duration(shape.old.us),
            ">new": duration(shape.new.us),
            ">noise": shape.gain and f"{shape.gain.noise:.1%}",
            "verdict": shape.gain or (shape.verdict and Marked(shape.verdict, "failed")),
            "outputs": shape.outputs,
            "what changed": ", ".join(_what_changed(shape)) or None,
        }
        for shape in diff
    ]
    verdicts = _counts_text(Counter(shape.verdict or "compiled" for shape in diff))
    failures = [f"{shape.label}: {shape.failure}" for shape in diff if shape.failure]
    return View(
        title=f"{diff[0].new.name} against {diff[0].old.name}",
        where=provenance(*diff),
        rows=rows,
        summary=f"Overall: {diff.gain or diff.verdict or 'no verdict'}. Shapes: {verdicts}.",
        notes=[*failures, *_counted_notes(diff), *dict.fromkeys(chain(*map(_code_lines, diff)))],
    )


def _diff_json(diff: Diff) -> list[dict[str, Any]]:
    overall = {"verdict": diff.verdict, "speedup": diff.speedup}
    return [
        {
            "verdict": shape.verdict,
            "speedup": shape.speedup,
            **to_builtins(shape),
            "old": json_fields(shape.old, but=["samples"]) | {"us": shape.old.us},
            "new": json_fields(shape.new, but=["samples"]) | {"us": shape.new.us},
            "changes": _what_changed(shape),
            "overall": overall,
        }
        for shape in diff
    ]


def _what_changed(shape: ShapeDiff) -> list[str]:
    """List how the two versions' winning configs, launches and compiled code differ."""
    old, new = shape.old, shape.new
    if not (new.launches or new.samples):
        return []
    lines: list[str] = []
    for old_config, new_config in zip(old.configs, new.configs, strict=False):
        lines += _differences(old_config, new_config)
    old_kernels, new_kernels = ([launch.kernel for launch in side.launches] for side in (old, new))
    if old_kernels != new_kernels:
        was, now = (" + ".join(names) or "none" for names in (old_kernels, new_kernels))
        lines.append(f"launches {was} -> {now}")
    for before, after in zip(old.launches, new.launches, strict=False):
        if len(old_kernels) == len(new_kernels) or before.kernel == after.kernel:
            owner = f"{after.kernel}'s " if len(new_kernels) > 1 else ""
            figures = (_figures(launch, shape.arch) for launch in (before, after))
            lines += [owner + line for line in _differences(*figures)]
    old_code, new_code = ([launch.code for launch in side.launches] for side in (old, new))
    if lines or not (old_code and all(old_code)):
        return lines
    return ["the same machine code" if old_code == new_code else "only the instructions"]


def _figures(launch: LaunchFigures, arch: str) -> Data:
    return {"programs": launch.programs} | _code_figures(launch, arch)


def _code_lines(shape: ShapeDiff) -> Iterator[str]:
    for name, side in ("old", shape.old), ("new", shape.new):
        for launch in filter(lambda launch: launch.code, side.launches):
            figures = (f"{key} {value}" for key, value in _code_figures(launch, shape.arch).items())
            yield f"{shape.label}: {name} {launch.kernel}: {', '.join(figures)}"


def _differences(before: Data, after: Data) -> Iterator[str]:
    for name in before | after:
        if before.get(name) != after.get(name):
            # The list keeps `show` from taking a value that is a mapping for a config.
            old, new = (show([side.get(name, "unset")])[1:-1] for side in (before, after))
            yield f"{name} {old} -> {new}"


@with_flags
def check(
    kernel: arguments.Kernel,
    shapes: ShapeFlags,
    space: arguments.SpaceFile = None,
    config: arguments.Config = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most configs to check.")] = None,
    seed: Annotated[int, typer.Option(help="Picks the sample of configs.")] = 0,
    exact: Annotated[bool, typer.Option("--exact", help="Check only the given sizes.")] = False,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Check that every config is right, at these sizes and at awkward ones near them."""
    given, search = shapes.read(), SearchFlags(space, isolate=isolate)
    options = search.read_with(shapes, config=config)
    load_torch()

    from autotune.jobs.check import Checked, CheckJob, awkward_shapes

    job, found = CheckJob(kernel, options, given, limit, seed), list[Checked]()
    try:
        for items in (given, [] if exact else awkward_shapes(given)):
            run_and_join(job, items, found.extend)
    finally:
        if found:
            _display_checks(json, found)
    if failed := sum(len(checked.failures) for checked in found):
        raise TuningError(f"{kernel} fails {failed} of its checks")


def _display_checks(json: bool, found: list[Any]) -> None:
    data, rows, notes = [], [], []
    for each in found:
        where = {"kernel": each.kernel, "shape": each.shape, "source": each.source}
        data += [where | {"config": config, "reason": reason} for config, reason in each.failures]
        row = {"kernel": each.kernel, "shape": each.label, ">passed": len(each.passed)}
        row |= {">failed": len(each.failures), ">skipped": each.skipped, "judged by": each.judge}
        rows.append(row)
        first_few = [f"{show(config)}: {reason}" for config, reason in each.failures[:3]]
        notes += [f"{each.label}: {note}" for note in first_few + each.notes]
    display(json, data, View(where=provenance(*found), rows=rows, notes=notes))


@with_flags
def recheck(
    kernel: arguments.Kernel,
    table: Annotated[Path, typer.Option(metavar="FILE", help="What `cache export` wrote.")],
    shapes: ShapeFlags,
    search: SearchFlags,
    update: Annotated[
        bool, typer.Option("--update", help="Rewrite the table, tuning only what needs it.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(help="The share of a lead that may be lost, beyond the noise.")
    ] = results.TOLERANCE,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a summary here.")
    ] = None,
    target: arguments.CompileFor = None,
    json: arguments.Json = False,
) -> None:
    """Check that a table's winners are still found, and still compile, fit, agree and win.

    Without SHAPE, the shapes are those that the table was tuned for.
    """
    if not shapes.shapes and (shapes.tp or shapes.batch):
        raise InputError("--tp and --batch are for a model's config.json, and no shape names one")
    named, options = shapes.read() if shapes.shapes else None, search.read_with(shapes, target)
    read_table(table)  # This refuses a bad table at once.
    if markdown and markdown.exists() and markdown.samefile(table):
        raise InputError(f"--markdown would replace the table, {table}")
    destination = None
    # Each command of a GitHub step appends to the step's one summary. Any other file is replaced.
    if markdown and markdown != Path(os.environ.get("GITHUB_STEP_SUMMARY", "")):
        destination = Destination(markdown, _is_recheck_markdown)
    start_helpers(search.isolate and target is None)
    load_torch()

    from autotune.jobs.recheck import RecheckJob, run_recheck

    def show(rows: list[Rechecked]) -> None:
        try:
            if destination:
                destination.write(_recheck_markdown(rows))
            elif markdown:
                with markdown.open("a", encoding="utf-8") as summary:
                    gap = "\n" if summary.tell() else ""
                    summary.write(gap + _recheck_markdown(rows))
        finally:
            display(json, rows, recheck_view(rows))

    rows = run_recheck(RecheckJob(kernel, options, table, named, tolerance, update), show)
    if failed := sum(not row.passes for row in rows):
        raise TuningError(f"{failed} of {len(rows)} winners in {table} do not pass")


def recheck_view(winners: Sequence[Rechecked]) -> View:
    outcomes: Counter[str] = Counter(winner.status for winner in winners)
    outcomes.update(winner.update for winner in winners if winner.update)
    passed = sum(winner.passes for winner in winners)
    return View(
        title=f"Recheck of {winners[0].table}",
        where=provenance(*winners),
        rows=[_recheck_row(winner) for winner in winners],
        summary=f"{passed} of {len(winners)} pass ({_counts_text(outcomes)})",
        notes=_counted_notes(winners),
    )


def _recheck_row(winner: Rechecked) -> Row:
    def lead(margin: Margin | None) -> str | None:
        if margin is None:
            return None
        stored = f" (was {margin.stored:.2f}x)" if margin.stored else ""
        return f"{margin.now.speedup:.2f}x{stored}"

    library = next((margin for margin in winner.margins if margin.rival == "library"), None)
    runners_up = (margin for margin in winner.margins if margin is not library)
    closest = min(runners_up, key=lambda margin: (margin.holds, margin.now.speedup), default=None)
    status = ", ".join(filter(None, [winner.status, winner.update]))
    spills = [launch.spills for launch in winner.launches if launch.spills is not None]
    reasons = list(winner.reasons)
    if changed := show(changes(winner.config or {}, winner.updated_config or {})):
        reasons.append(f"the new winner has {changed}")
    return {
        "kernel": winner.kernel,
        "shape": winner.label,
        "status": status if winner.passes else Marked(status, "failed"),
        "vs runner-up": lead(closest),
        "vs library": lead(library),
        ">spills": sum(spills) if spills else None,
        "why": "; ".join(reasons),
    }


def _recheck_markdown(winners: Sequence[Rechecked]) -> str:
    """Return a summary for a CI job, with the failures first."""
    return markdown(recheck_view(sorted(winners, key=lambda winner: winner.passes)))


def _is_recheck_markdown(text: str) -> bool:
    """Return whether the text is a summary that `recheck` wrote, with nothing added to it."""
    table, note = r"\n.*\n\n(\| .*\n)+", r"\n?- For \d+ of .*\n"
    return bool(re.fullmatch(rf"## .*: \d+ of \d+ pass .*\n({table})+({note})*", text))


def _counted_notes(shapes: Sequence[results.ShapeResult]) -> list[str]:
    notes = Counter(note for shape in shapes for note in dict.fromkeys(shape.notes))
    return [f"For {count} of {len(shapes)}: {note}" for note, count in notes.items()]


def _counts_text(counts: Counter[Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
