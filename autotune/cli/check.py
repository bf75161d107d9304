"""The `check` command, with its view and its JSON."""

from typing import Annotated, Any

import typer

from autotune.cli import arguments
from autotune.cli.arguments import SearchFlags, ShapeFlags, with_flags
from autotune.cli.view import View, display, provenance
from autotune.errors import TuningError
from autotune.jobs.job import load_torch
from autotune.jobs.run import run_and_join
from autotune.space.values import show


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
