"""The search on recorded landscapes, each problem held out in turn, beside random sampling.

Run as `python -m scripts.bench.search BUDGET SEEDS LANDSCAPE...`. It needs no GPU.
"""

import math
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

from autotune.search.descent import DEFAULT_CONFIGS, Budget
from autotune.search.replay import Landscape, Replay, Replayer, Timings, read_landscape

FEW = 30

Figure = tuple[str, float, int]
"""A way to search, its pick's time over the best point's, and the configs that it tried."""


def held_out(
    landscape: Landscape, problems: list[str], past: Replayer, seed: int
) -> Iterator[tuple[str, Replayer]]:
    """Each problem, with a history of all the others in which it played no part.

    Half the problems share the searches of the other half, which saves most of the work.
    """
    if len(problems) == 1:
        yield problems[0], past
        return
    halves = problems[::2], problems[1::2]
    for searched, unseen in (halves, halves[::-1]):
        replayer = Replayer(seed, past.searched)
        for problem in searched:
            replayer.search(problem, landscape[problem], Budget(DEFAULT_CONFIGS))
        yield from held_out(landscape, unseen, replayer, seed)


def sampled(timings: Timings, budget: int, seed: int) -> float:
    """Random sampling, which is even granted each point's true time."""
    times = [statistics.median(each) if each else math.inf for each in timings.values()]
    return min(random.Random(seed).sample(times, min(budget, len(times)))) / min(times)


read_once = cache(read_landscape)


def figures(job: tuple[Path, int, int]) -> list[Figure]:
    path, budget, seed = job
    landscape, found = read_once(path), list[Figure]()

    def note(way: str, replay: Replay) -> None:
        found.append((way, replay.time / replay.best_time, replay.tried))

    problems = random.Random(seed).sample(list(landscape), len(landscape))
    for problem, past in held_out(landscape, problems, Replayer(seed), seed):
        recording = landscape[problem]
        found.append(("At random", sampled(recording.timings, budget, seed), budget))
        note("No history", Replayer(seed).search(problem, recording, Budget(budget)))
        note("No history, small budget", Replayer(seed).search(problem, recording, Budget(FEW)))
        if past.searched:
            for way, limit in (("History", Budget(FEW)), ("History, no budget", None)):
                note(way, Replayer(seed, past.searched).search(problem, recording, limit))
            note("History, no timing", past.predict(problem, recording))
    return found


def main(budget: int, seeds: range, paths: list[Path]) -> None:
    ratios, tried = defaultdict(list), defaultdict(list)
    with ProcessPoolExecutor() as pool:
        for job in pool.map(figures, product(paths, [budget], seeds)):
            for way, ratio, count in job:
                ratios[way].append(ratio)
                tried[way].append(count)
    for way, each in ratios.items():
        print(
            f"{way}, {statistics.median(tried[way]):.0f} configs (median): "
            f"{statistics.geometric_mean(each):.3f}x the best (geomean), {max(each):.3f}x at "
            f"worst, {sum(ratio > 1.06 for ratio in each)} of {len(each)} beyond 1.06x"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]), range(int(sys.argv[2])), [*map(Path, sys.argv[3:])])
