"""The `diff` command, with its view and its JSON."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import typer
from msgspec import to_builtins

from autotune.cli import arguments
from autotune.cli.arguments import SearchFlags, ShapeFlags, with_flags
from autotune.cli.code_views import code_figures
from autotune.cli.tuning_views import counted_notes, counts_text
from autotune.cli.view import Marked, View, display, json_fields, provenance
from autotune.device.fork_server import start_helpers
from autotune.errors import TuningError
from autotune.jobs.job import load_torch
from autotune.jobs.results import Diff, LaunchFigures, ShapeDiff
from autotune.space.values import Data, show
from autotune.terminal import duration

_SIDE = "A bundled kernel, FILE.py:FUNCTION, or REVISION:FILE.py:FUNCTION from git."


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
        display(json, diff_json(found), diff_view(found))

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
    verdicts = counts_text(Counter(shape.verdict or "compiled" for shape in diff))
    failures = [f"{shape.label}: {shape.failure}" for shape in diff if shape.failure]
    return View(
        title=f"{diff[0].new.name} against {diff[0].old.name}",
        where=provenance(*diff),
        rows=rows,
        summary=f"Overall: {diff.gain or diff.verdict or 'no verdict'}. Shapes: {verdicts}.",
        notes=[*failures, *counted_notes(diff), *dict.fromkeys(chain(*map(_code_lines, diff)))],
    )


def diff_json(diff: Diff) -> list[dict[str, Any]]:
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
    return {"programs": launch.programs} | code_figures(launch, arch)


def _code_lines(shape: ShapeDiff) -> Iterator[str]:
    for name, side in ("old", shape.old), ("new", shape.new):
        for launch in filter(lambda launch: launch.code, side.launches):
            figures = (f"{key} {value}" for key, value in code_figures(launch, shape.arch).items())
            yield f"{shape.label}: {name} {launch.kernel}: {', '.join(figures)}"


def _differences(before: Data, after: Data) -> Iterator[str]:
    for name in before | after:
        if before.get(name) != after.get(name):
            # The list keeps `show` from taking a value that is a mapping for a config.
            old, new = (show([side.get(name, "unset")])[1:-1] for side in (before, after))
            yield f"{name} {old} -> {new}"
