"""Tuning time and host time of this checkout, beside those of another.

Run as `python -m scripts.bench.checkouts OTHER [ROUNDS]`. The two take turns at tuning, each job
in a process of its own with nothing compiled. A row gives the median and the range over the rounds.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import truediv
from pathlib import Path

import torch
import triton

from scripts.bench.drop_in import LISTS, matmul, operands
from scripts.bench.fresh import CHECKOUT, run_fresh

HOST_ROUNDS = 200
LAUNCHES = 200
LIST_SHAPES = [(2048, 2048, 2048), *((rows, 4096, 4096) for rows in range(768, 1408, 128))]


def use_checkout(checkout: str) -> None:
    """Make `autotune` mean that checkout's package. The benchmark's own code stays this one's."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "autotune"]:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    os.chdir(checkout)


def tune_list(checkout: str, configs: str) -> dict[str, float]:
    """Later shapes are averaged: a pass of the garbage collector takes a third of one's time."""
    use_checkout(checkout)
    from autotune import autotune

    kernel, seconds = autotune(LISTS[configs], key=["M", "N", "K"])(matmul), []
    for shape in LIST_SHAPES:
        grid, arguments = operands(*shape)
        began = time.perf_counter()
        kernel[grid](*arguments)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return {"first shape": seconds[0], "a later shape": statistics.mean(seconds[1:])}


def tuned_calls(checkout: str) -> dict[str, Callable[[], object]]:
    """Tune two calls with a checkout's package."""
    use_checkout(checkout)
    from autotune import Space, autotune
    from autotune.kernels import gemm

    grid, arguments = operands(64, 64, 64)
    configs = [triton.Config({"BM": 128, "BN": 128, "BK": k}, 8, 4) for k in (32, 64)]
    kernel = autotune(configs, key=["M", "N", "K"])(matmul)
    # Winners differ in their number of launches, so both checkouts get the same few to choose from.
    space = Space({"BLOCK_M": [64], "BLOCK_N": [64], "BLOCK_K": [32, 64]})
    gemm.gemm = autotune(space=space, key=["B", "M", "N", "K"])(gemm.gemm.fn)
    calls: dict[str, Callable[[], object]] = {
        "a tuned launch": lambda: kernel[grid](*arguments),
        "the bundled matmul": lambda: gemm.matmul(*arguments[:2]),
    }
    for call in calls.values():
        call()
    return calls


def host_times(*checkouts: str) -> dict[str, str]:
    """In one process, since processes differ by more than checkouts do."""
    calls = {checkout: tuned_calls(checkout) for checkout in checkouts}
    rows = {}
    for name in calls[checkouts[0]]:
        us: dict[str, list[float]] = {checkout: [] for checkout in checkouts}
        for turn in range(HOST_ROUNDS):
            for checkout in checkouts[:: -1 if turn % 2 else 1]:
                call, began = calls[checkout][name], time.perf_counter()
                for _ in range(LAUNCHES):
                    call()
                us[checkout].append((time.perf_counter() - began) / LAUNCHES * 1e6)
                torch.cuda.synchronize()
        medians = " against ".join(f"{statistics.median(each):.2f}" for each in us.values())
        low, ratio, high = statistics.quantiles(map(truediv, *us.values()))
        rows[name] = f"{medians}, {ratio:.3f}x (quartiles {low:.3f} and {high:.3f})"
    return rows


def tuning_times(checkout: Path) -> Iterator[tuple[str, float]]:
    shapes = ("2048x2048x2048", "16x8192x4096")
    _, seconds = run_fresh("-m", "autotune", "tune", "gemm", *shapes, "--json", checkout=checkout)
    yield "tune gemm on two shapes, s", seconds
    for configs in ("72", "4"):
        for shape, seconds in run_fresh(__file__, "list", str(checkout), configs)[0].items():
            yield f"{configs} configs, {shape}, s", seconds


def main(other: str, rounds: str = "3") -> None:
    checkouts = [CHECKOUT, Path(other).resolve()]
    for name, row in run_fresh(__file__, "host", *map(str, checkouts))[0].items():
        print(f"host time of {name}, us: {row}", flush=True)
    figures: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(int(rounds)):
        for checkout in checkouts[:: -1 if turn % 2 else 1]:
            for name, figure in tuning_times(checkout):
                figures[name][checkout].append(figure)
                print(f"{checkout.name}: {name}: {figure:.3f}", file=sys.stderr, flush=True)
    for name, row in figures.items():
        cells = [f"{statistics.median(v):.3f} ({min(v):.3f} to {max(v):.3f})" for v in row.values()]
        print(f"{name}: {' against '.join(cells)}")


JOBS: dict[str, Callable[..., object]] = {"list": tune_list, "host": host_times}

if __name__ == "__main__":
    if sys.argv[1] in JOBS:
        print(json.dumps(JOBS[sys.argv[1]](*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
