"""What a server gets from the bundled GEMM at a size that it was not tuned for.

Run as `python -m scripts.bench_serving SHAPES.csv`, with the columns M, N and K. It starts with
empty caches. Each half of the shapes is judged with only the other half in the store.
"""

import csv
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from autotune import Budget, autotune
from autotune.backends.current import current_backend
from autotune.backends.timing import Arm
from autotune.kernels import gemm
from autotune.kernels.gemm_launch import is_describable, work
from autotune.search.descent import DEFAULT_CONFIGS

SAMPLES = 31


class Shape(NamedTuple):
    M: int
    N: int
    K: int


@lru_cache(maxsize=3)
def arguments(shape: Shape) -> tuple[Any, ...]:
    """Of a linear layer, whose weights are transposed."""
    random_matrix = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    a, weights = random_matrix(shape.M, shape.K), random_matrix(shape.N, shape.K)
    c = a.new_empty(shape.M, shape.N)
    return a, weights.T, c, None, 1, *shape, is_describable(a, weights.T, c)


def new_kernel(store: Path, frozen: bool = False, budget: Budget | None = None) -> Any:
    """As a new process would have it."""
    os.environ.update(AUTOTUNE_CACHE_DIR=str(store), AUTOTUNE_FROZEN=str(int(frozen)))
    return autotune(
        space=gemm.SPACE,
        key=["B", "M", "N", "K"],
        buckets={"B": "pow2", "M": "pow2"},
        reference=gemm.reference,
        work=work,
        budget=budget,
    )(gemm.gemm.fn)


def pick(store: Path, shape: Shape, **options: Any) -> triton.Config:
    kernel = new_kernel(store, **options)
    kernel(*arguments(shape))
    return kernel.best_config


def ms_to_predict(store: Path, shape: Shape) -> float:
    kernel, given = new_kernel(store), arguments(shape)
    began = time.perf_counter()
    kernel.predict(*given)
    return 1e3 * (time.perf_counter() - began)


def seconds_to_tune(store: Path, shape: Shape) -> float:
    arguments(shape)
    began = time.perf_counter()
    pick(store, shape)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def copy_of(store: Path) -> Path:
    return shutil.copytree(store, Path(tempfile.mkdtemp(dir=store.parent)), dirs_exist_ok=True)


def times(shape: Shape, picks: Mapping[Any, triton.Config]) -> dict[Any, float]:
    """In turns. A config that was picked twice is timed once."""
    run, timer = partial(gemm.gemm.fn, *arguments(shape)), current_backend().new_timer()
    arms = {str(config): Arm(partial(run, config=config)) for config in picks.values()}
    for arm in arms.values():
        timer.warm_up(arm)
    samples = timer.measure(arms, SAMPLES)
    return {name: statistics.median(samples[str(config)]) for name, config in picks.items()}


def losses(history: Path, shape: Shape) -> Iterator[tuple[str, float]]:
    """Each way to serve a shape, with its time over that of the pick tuned for it."""
    top = triton.next_power_of_2(shape.M)
    sizes = [shape._replace(M=rows) for rows in sorted({top // 2 + 1, shape.M, top})]
    stores = {size: copy_of(history) for size in sizes}
    tuned = {size: pick(stores[size], size) for size in sizes}
    for size in sizes:
        picks = {("tuned", size): tuned[size]}
        for first in set(sizes) - {size}:
            picks["first raced at another M, frozen", first] = pick(
                stores[first], size, frozen=True
            )
            picks["first raced at another M", first] = pick(copy_of(stores[first]), size)
            picks["the first M's winner", first] = tuned[first]
        if size == shape:
            picks["frozen miss", size] = pick(history, size, frozen=True)
            longer = pick(copy_of(history), size, budget=Budget(DEFAULT_CONFIGS))
            picks[f"tuned with {DEFAULT_CONFIGS} configs", size] = longer
        us = times(size, picks)
        tuned_us = us.pop(("tuned", size))
        for (way, first), each in us.items():
            print(*size, way, first.M, f"{each / tuned_us:.3f}", file=sys.stderr, flush=True)
            yield way, each / tuned_us


def main(path: str, folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    warnings.simplefilter("ignore")
    with Path(path).open(newline="") as file:
        shapes = [Shape(*(int(row[size]) for size in "MNK")) for row in csv.DictReader(file)]
    random.Random(0).shuffle(shapes)
    first, second = shapes[::2], shapes[1::2]

    def tune_all(name: str, store: Path, some: list[Shape]) -> None:
        seconds = [seconds_to_tune(store, shape) for shape in some]
        each = ", ".join(f"{each:.1f}" for each in seconds)
        print(f"{name}: {statistics.median(seconds):.2f} s (median) of {each}", flush=True)

    tune_all(f"the first {len(first)} shapes", folder / "first", first)
    tune_all(f"{len(second)} more shapes", copy_of(folder / "first"), second)
    tune_all("those from an empty store, compiled", folder / "second", second)
    ms = [ms_to_predict(folder / "first", shape) for shape in second]
    print(f"a prediction: {statistics.median(ms):.0f} ms (median), {max(ms):.0f} ms at most")
    ratios = defaultdict(list)
    for history, unseen in ((folder / "first", second), (folder / "second", first)):
        for way, ratio in (loss for shape in unseen for loss in losses(history, shape)):
            ratios[way].append(ratio)
    for way, each in ratios.items():
        print(
            f"{way}: {statistics.geometric_mean(each):.3f}x the tuned pick's time (geomean), "
            f"{min(each):.3f}x to {max(each):.3f}x, {sum(ratio > 1.1 for ratio in each)} of "
            f"{len(each)} beyond 1.10x"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
