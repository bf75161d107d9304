"""The search on recorded landscapes, beside random sampling and a descent with no model.

Run as `python -m scripts.bench_search BUDGET SEEDS LANDSCAPE...`. It needs no GPU.
"""

import random
import statistics
import sys
import time
from pathlib import Path

from autotune.search.descent import Budget, descend
from autotune.search.landscape import Landscape, Timings, read_landscape
from autotune.search.ranking import Ranker
from autotune.search.replay import RecordedBench, replay
from autotune.space.space import Space
from autotune.space.values import Point
from autotune.targets import target_named


def searched(
    landscapes: list[Landscape], budget: int, seeds: range, use_model: bool
) -> list[float]:
    return [
        each.time / each.best_time
        for landscape in landscapes
        for seed in seeds
        for each in replay(landscape, Budget(budget), seed, use_model)
    ]


def sampled(timings: Timings, budget: int, seed: int) -> float:
    """Random sampling, which is even granted each point's true time."""
    times = [statistics.median(each) if each else float("inf") for each in timings.values()]
    return min(random.Random(seed).sample(times, min(budget, len(times)))) / min(times)


class Bowl(dict[Point, tuple[float, ...]]):
    def __missing__(self, point: Point) -> tuple[float, ...]:
        return (1 + sum((value - 7) ** 2 for value in point.values()),)


def seconds_in_a_million_points(budget: int) -> float:
    space = Space({axis: range(10) for axis in "ABCDEF"}, constraints=["A * B + C < 70"])
    began = time.process_time()
    domain = space.bind(target_named("gfx942"), {})
    descend(domain, RecordedBench(Bowl(), 0), Budget(budget), ranker=Ranker(domain))
    return time.process_time() - began


def summary(ratios: list[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    far = f"{sum(ratio > 1.06 for ratio in ratios)} of {len(ratios)} beyond 1.06x"
    return f"{mean:.3f}x the best point's time (geomean), {max(ratios):.3f}x at worst, {far}"


def main(budget: int, seeds: range, paths: list[Path]) -> None:
    landscapes = [read_landscape(path) for path in paths]
    problems = [timings for landscape in landscapes for timings in landscape.values()]
    print(f"{len(problems)} problems, {len(seeds)} seeds, {budget} configs each")
    began = time.process_time()
    ratios = searched(landscapes, budget, seeds, use_model=True)
    seconds = (time.process_time() - began) / len(ratios)
    print(f"The search: {summary(ratios)}; {seconds:.2f} s of CPU a problem")
    print(f"With no model: {summary(searched(landscapes, budget, seeds, use_model=False))}")
    print(f"At random: {summary([sampled(p, budget, seed) for p in problems for seed in seeds])}")
    print(f"In a million points: {seconds_in_a_million_points(budget):.2f} s of CPU")


if __name__ == "__main__":
    main(int(sys.argv[1]), range(int(sys.argv[2])), [*map(Path, sys.argv[3:])])
