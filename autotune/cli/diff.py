from typing import Annotated

import typer

from autotune.authoring.results import Diff
from autotune.campaign.head_start import load_torch_beside_helpers
from autotune.cli import arguments
from autotune.errors import TuningError
from autotune.inputs.arguments import shapes_from
from autotune.report.diffs import diff_json, print_diff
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

    from autotune.authoring import diff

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
