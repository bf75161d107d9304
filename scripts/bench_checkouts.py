"""Tuning time and host time of this checkout, beside those of another.

Run as `python -m scripts.bench_checkouts OTHER [ROUNDS]`. The two take turns, each job in a
process of its own with nothing compiled. A row gives the median and the range over the rounds.
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.fresh import CHECKOUT, run_fresh

HOST_ROUNDS = 100
LAUNCHES = 200


def host_times() -> dict[str, float]:
    """Over `triton.autotune`'s in the same process, since processes differ more than checkouts."""
    import torch
    import triton

    from autotune.kernels.gemm import matmul as bundled
    from scripts.bench_drop_in import TUNERS, matmul, operands

    grid, arguments = operands(64, 64, 64)
    configs = [triton.Config({"BM": 128, "BN": 128, "BK": k}, 8, 4) for k in (32, 64)]
    theirs, ours = (tuner(configs, key=["M", "N", "K"])(matmul) for tuner in TUNERS.values())
    calls: dict[str, Callable[[], object]] = {
        "triton": lambda: theirs[grid](*arguments),
        "a tuned launch": lambda: ours[grid](*arguments),
        "the bundled matmul": lambda: bundled(*arguments[:2]),
    }
    seconds = defaultdict(list)
    for _ in range(1 + HOST_ROUNDS):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(LAUNCHES):
                call()
            seconds[name].append(time.perf_counter() - began)
            torch.cuda.synchronize()
    peer = seconds.pop("triton")[1:]
    return {
        name: statistics.median(a / b for a, b in zip(times[1:], peer, strict=True))
        for name, times in seconds.items()
    }


def measure(checkout: Path) -> Iterator[tuple[str, float]]:
    shapes = ("2048x2048x2048", "16x8192x4096")
    _, seconds = run_fresh("-m", "autotune", "tune", "gemm", *shapes, "--json", checkout=checkout)
    yield "tune gemm on two shapes, s", seconds
    for configs in ("72", "4"):
        results, _ = run_fresh("-m", "scripts.bench_drop_in", "ours", configs, checkout=checkout)
        for shape, result in zip(("first", "next"), results, strict=True):
            yield f"{configs} configs, {shape} shape, s", result["s"]
    for name, ratio in run_fresh(__file__, checkout=checkout)[0].items():
        yield f"host time of {name}", ratio


def main(other: str, rounds: str = "3") -> None:
    checkouts = [CHECKOUT, Path(other).resolve()]
    figures: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(int(rounds)):
        for checkout in checkouts[:: -1 if turn % 2 else 1]:
            for name, figure in measure(checkout):
                figures[name][checkout].append(figure)
                print(f"{checkout.name}: {name}: {figure:.3f}", file=sys.stderr, flush=True)
    for name, row in figures.items():
        cells = [f"{statistics.median(v):.3f} ({min(v):.3f} to {max(v):.3f})" for v in row.values()]
        print(f"{name}: {' against '.join(cells)}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        print(json.dumps(host_times()))
