import os
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.cli import editing_views as rechecks
from autotune.cli.arguments import Destination
from autotune.cli.editing_views import diff_json, print_diff, print_explanations
from autotune.errors import InputError, TuningError
from autotune.inputs.reading import shapes_from
from autotune.jobs.job import load_torch, load_torch_beside_helpers
from autotune.jobs.results import TOLERANCE, Diff, Rechecked
from autotune.store.store import read_table
from autotune.terminal import print_json

_SIDE = "A bundled kernel, FILE.py:FUNCTION, or REVISION:FILE.py:FUNCTION from git."


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help=_SIDE)],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Likewise.")],
    shapes: arguments.Shapes = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    target: arguments.CompileFor = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Tune two versions of a kernel, compare their outputs, and time them in turns."""
    todo, chosen = shapes_from(shapes, tp, batch, dtype), arguments.space_from(space)
    limit = arguments.budget_from(budget, seconds)
    load_torch_beside_helpers(isolate and target is None)

    from autotune.jobs import diff

    def show(found: Diff) -> None:
        if json:
            print_json(diff_json(found))
        else:
            print_diff(found)

    found = diff.diff(
        *(old, new, todo),
        target=target,
        space=chosen,
        dtype=dtype,
        layout=layout,
        budget=limit,
        isolate=isolate,
        show=show,
    )
    if failed := sum(each.failure is not None for each in found):
        raise TuningError(f"{new} is wrong or cannot run for {failed} of {len(found)} shapes")


def explain(
    kernel: arguments.Kernel,
    shapes: arguments.Shapes = None,
    target: arguments.CompileFor = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Say what limits a kernel's winner, and what to try."""
    todo, chosen = shapes_from(shapes, None, None, dtype), arguments.space_from(space)
    limit = arguments.budget_from(budget, seconds)
    load_torch()

    from autotune.jobs import explain

    explain.explain(
        *(kernel, todo),
        target=target,
        space=chosen,
        dtype=dtype,
        layout=layout,
        budget=limit,
        isolate=isolate,
        show=print_json if json else print_explanations,
    )


def recheck(
    kernel: arguments.Kernel,
    table: Annotated[Path, typer.Option(metavar="FILE", help="What `cache export` wrote.")],
    shapes: arguments.Shapes = None,
    update: Annotated[
        bool, typer.Option("--update", help="Rewrite the table, racing only what needs it.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(help="The share of a margin that may be lost, beyond the noise.")
    ] = TOLERANCE,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a summary here.")
    ] = None,
    target: arguments.CompileFor = None,
    space: arguments.SpaceFile = None,
    dtype: arguments.Dtype = None,
    layout: arguments.Layout = None,
    budget: arguments.Configs = None,
    seconds: arguments.Seconds = None,
    isolate: arguments.Isolate = True,
    json: arguments.Json = False,
) -> None:
    """Check that a table's winners are still found, and still compile, fit, agree and win.

    Without SHAPE, the shapes are those that the table was tuned for.
    """
    todo = shapes_from(shapes, None, None, dtype) if shapes else None
    chosen, limit = arguments.space_from(space), arguments.budget_from(budget, seconds)
    read_table(table)  # So that a bad one is refused at once.
    if markdown and markdown.exists() and markdown.samefile(table):
        raise InputError(f"--markdown would replace the table, {table}")
    # GitHub shows this one file, to which each of a step's commands adds its part.
    is_own = markdown != Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))
    destination = Destination(markdown, rechecks.is_markdown) if markdown and is_own else None
    load_torch_beside_helpers(isolate and target is None)

    from autotune.jobs import recheck

    def show(rows: list[Rechecked]) -> None:
        try:
            if destination:
                destination.write(rechecks.markdown(rows))
            elif markdown:
                with markdown.open("a", encoding="utf-8") as summary:
                    summary.write("\n" * bool(summary.tell()) + rechecks.markdown(rows))
        finally:
            (print_json if json else rechecks.print_rechecks)(rows)

    rows = recheck.recheck(
        *(kernel, table, todo),
        update=update,
        tolerance=tolerance,
        target=target,
        space=chosen,
        dtype=dtype,
        layout=layout,
        budget=limit,
        isolate=isolate,
        show=show,
    )
    if failed := sum(not row.passes for row in rows):
        raise TuningError(f"{failed} of {len(rows)} winners in {table} do not pass")
