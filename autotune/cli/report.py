from pathlib import Path
from typing import Annotated

import typer

from autotune import settings
from autotune.authoring.results import Explanation, Rechecked, ShapeDiff
from autotune.cli import arguments
from autotune.cli.destination import Destination
from autotune.cli.stored import KernelName, select
from autotune.errors import InputError
from autotune.hipblaslt.race import Race
from autotune.ops.comparison import StoredComparison
from autotune.report.contents import Contents
from autotune.report.page import is_page
from autotune.servers.results import FileResult
from autotune.store.records import Record
from autotune.terminal import print_json, say


def report(
    kernel: KernelName = None,
    shape: arguments.Key = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. By default, report.html.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Write the stored searches, comparisons, races and other results as one HTML page."""
    destination = Destination(output or Path("report.html"), is_page, is_default=output is None)
    contents = Contents(
        records=select(Record, kernel, shape),
        comparisons=select(StoredComparison, kernel, shape),
        races=select(Race, kernel, shape),
        files=select(FileResult, kernel, shape),
        diffs=select(ShapeDiff, kernel, shape),
        explanations=select(Explanation, kernel, shape),
        rechecks=select(Rechecked, kernel, shape),
    )
    page = contents.render()
    counts = {"searches": sum(bool(record.results) for record in contents.records.values())}
    counts |= {"comparisons": len(contents.comparisons), "races": len(contents.races)}
    for kind in ("files", "diffs", "explanations", "rechecks"):
        counts |= {kind: len(found)} if (found := getattr(contents, kind)) else {}
    if not any(counts.values()):
        raise InputError(f"nothing to report in {settings.cache_dir()}; run tune, compare or race")
    written = destination.write(page)
    if json:
        print_json({"page": str(written), **counts})
    else:
        say(f"Wrote {written}: " + ", ".join(f"{what} {n}" for what, n in counts.items() if n))
