from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.report.replays import print_replays, replay_json
from autotune.search import replay as search
from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.landscape import read_landscape
from autotune.spaces import FOLDER
from autotune.terminal import print_json


def replay(
    file: Annotated[
        Path | None, typer.Argument(help="A landscape. By default, a small one from an H100.")
    ] = None,
    budget: Annotated[int, typer.Option(help="Configs to try for each problem.")] = DEFAULT_CONFIGS,
    seed: Annotated[int, typer.Option(help="Picks which recorded timings the search sees.")] = 0,
    json: arguments.Json = False,
) -> None:
    """Run the search on recorded timings, with no GPU."""
    landscape = read_landscape(file or FOLDER / "gemm_H100.csv.gz")
    replays = list(search.replay(landscape, Budget(budget), seed))
    if json:
        print_json([replay_json(each) for each in replays])
    else:
        print_replays(replays)
