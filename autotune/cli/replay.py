from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.errors import InputError
from autotune.report.replays import print_replays, replay_json
from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.landscape import read_landscape
from autotune.search.replay import Replayer
from autotune.spaces import FOLDER
from autotune.terminal import print_json


def replay(
    file: Annotated[
        Path | None, typer.Argument(help="A landscape. By default, a small one from an H100.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=0, help="Configs to try for each problem. With 0, it is predicted."),
    ] = None,
    history: Annotated[
        Path | None, typer.Option(help="A landscape whose other problems are searched first.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Picks which recorded timings the search sees.")] = 0,
    json: arguments.Json = False,
) -> None:
    """Run the search on recorded timings, with no GPU."""
    landscape = read_landscape(file or FOLDER / "gemm_H100.csv.gz")
    earlier = read_landscape(history) if history else {}
    if budget == 0 and earlier.keys() <= landscape.keys():
        raise InputError("--budget 0 predicts, which takes a --history of other problems")
    replayer = Replayer(seed)
    for problem in earlier:
        if problem not in landscape:
            replayer.search(problem, earlier[problem], Budget(DEFAULT_CONFIGS))
    limit = Budget(budget) if budget else None
    replays = [
        replayer.predict(*each) if budget == 0 else replayer.search(*each, limit)
        for each in landscape.items()
    ]
    if json:
        print_json([replay_json(each) for each in replays])
    else:
        print_replays(replays)
