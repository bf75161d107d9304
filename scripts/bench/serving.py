"""What a server gets from the bundled GEMM at a size that it was not tuned for.

Run as `python -m scripts.bench.serving SHAPES.csv`, with the columns M, N and K. It starts with
empty caches. No shape is in the store when it is judged.
"""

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
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from autotune import autotune
from autotune.device.backend import current_backend
from autotune.device.timing import Arm
from autotune.inputs.reading import shapes_from
from autotune.kernels import gemm
from autotune.kernels.gemm_launch import is_describable, work

SAMPLES = 31

Losses = Iterator[tuple[str, float]]
"""Each way to serve a shape, with its time over that of the pick tuned for it."""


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


def new_kernel(store: Path, frozen: bool = False) -> Any:
    """As a new process would have it."""
    os.environ.update(AUTOTUNE_CACHE_DIR=str(store), AUTOTUNE_FROZEN=str(int(frozen)))
    return autotune(
        space=gemm.SPACE,
        key=["B", "M", "N", "K"],
        buckets={"B": "pow2", "M": "pow2"},
        reference=gemm.reference,
        work=work,
    )(gemm.gemm.fn)


def pick(store: Path, shape: Shape, frozen: bool = False) -> triton.Config:
    kernel = new_kernel(store, frozen)
    kernel(*arguments(shape))
    return kernel.best_config


def ms_to_predict(kernel: Any, shape: Shape) -> float:
    given, began = arguments(shape), time.perf_counter()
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


def losses(shape: Shape, tuned: triton.Config, picks: Mapping[Any, triton.Config]) -> Losses:
    us = times(shape, {None: tuned, **picks})
    for way, first in picks:
        print(*shape, way, first.M, f"{us[way, first] / us[None]:.3f}", file=sys.stderr, flush=True)
        yield way, us[way, first] / us[None]


def bucket_losses(history: Path, shape: Shape) -> Losses:
    """At the shape's M and at both ends of its bucket, after a first race at each of the others."""
    top = triton.next_power_of_2(shape.M)
    sizes = [shape._replace(M=rows) for rows in sorted({top // 2 + 1, shape.M, top})]
    stores = {size: copy_of(history) for size in sizes}
    tuned = {size: pick(stores[size], size) for size in sizes}
    for size in sizes:
        picks = {}
        for first in set(sizes) - {size}:
            picks["first raced at another M", first] = pick(copy_of(stores[first]), size)
            picks["first raced at another M, frozen", first] = pick(stores[first], size, True)
            picks["the first M's winner", first] = tuned[first]
        if size == shape:
            picks["frozen miss, after half the shapes", size] = pick(history, size, frozen=True)
        yield from losses(size, tuned[size], picks)


def miss_losses(history: Path, unseen: list[Shape]) -> Losses:
    """Each shape with all the others in the store, in whose searches it played no part."""
    if len(unseen) == 1:
        [shape] = unseen
        miss = {("frozen miss, after all other shapes", shape): pick(history, shape, frozen=True)}
        yield from losses(shape, pick(history, shape), miss)
        return
    for searched, rest in permutations((unseen[::2], unseen[1::2])):
        store = copy_of(history)
        for shape in searched:
            pick(store, shape)
        yield from miss_losses(store, rest)


def report(found: Losses) -> None:
    ratios = defaultdict(list)
    for way, ratio in found:
        ratios[way].append(ratio)
    for way, each in ratios.items():
        print(
            f"{way}: {statistics.geometric_mean(each):.3f}x the tuned pick's time (geomean), "
            f"{min(each):.3f}x to {max(each):.3f}x, {sum(ratio > 1.1 for ratio in each)} of "
            f"{len(each)} beyond 1.10x",
            flush=True,
        )


def tune_all(name: str, store: Path, shapes: list[Shape]) -> None:
    seconds = [seconds_to_tune(store, shape) for shape in shapes]
    each = ", ".join(f"{each:.1f}" for each in seconds)
    print(f"{name}: {statistics.median(seconds):.2f} s (median) of {each}", flush=True)


def read_halves(path: str) -> tuple[list[Shape], list[Shape]]:
    shapes = [Shape(**each.sizes) for each in shapes_from([path], None, None, None)]
    random.Random(0).shuffle(shapes)
    return shapes[::2], shapes[1::2]


def judge(unseen_by_store: Mapping[Path, list[Shape]]) -> None:
    halves = unseen_by_store.items()
    for history, unseen in halves:
        kernel = new_kernel(history)
        first, *ms = (ms_to_predict(kernel, shape) for shape in unseen)
        later = f"{statistics.median(ms):.0f} ms (median), {max(ms):.0f} ms at most"
        print(f"a kernel's first prediction: {first:.0f} ms; a later one: {later}")
    report(e for store, unseen in halves for shape in unseen for e in bucket_losses(store, shape))
    report(each for store, unseen in halves for each in miss_losses(store, unseen))


def main(path: str, folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    first, second = read_halves(path)
    tune_all(f"the first {len(first)} shapes", folder / "first", first)
    tune_all(f"{len(second)} more shapes", copy_of(folder / "first"), second)
    tune_all("those from an empty store, compiled", folder / "second", second)
    judge({folder / "first": second, folder / "second": first})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
