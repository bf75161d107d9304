"""`@autotune` beside `triton.autotune`, on one plain GEMM and the same lists of configs.

Each tuner runs in a process of its own, with nothing compiled. Run as
`python -m scripts.bench.drop_in`.
"""

import functools
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from operator import truediv
from typing import Any

import torch
import triton
import triton.language as tl

from autotune import autotune, current_target, patch_triton
from autotune.device.backend import current_backend
from autotune.device.timing import Arm
from autotune.errors import without_advice
from autotune.search.verdict import judge
from scripts.bench.fresh import run_fresh

SHAPES = [(2048, 2048, 2048), (1024, 4096, 4096)]
CONFIGS = [
    triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in itertools.product(
        (64, 128, 256), (64, 128, 256), (32, 64), (4, 8), (3, 4)
    )
]
LISTS = {"72": CONFIGS, "4": CONFIGS[36:40]}
HOST_ROUNDS, LAUNCHES = 200, 200
TUNERS = {"triton": triton.autotune, "ours": autotune}


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        down, across = start + tl.arange(0, BK)[:, None], start + tl.arange(0, BK)[None, :]
        x = tl.load(a + rows * stride_am + across * stride_ak, (rows < M) & (across < K), 0.0)
        y = tl.load(b + down * stride_bk + columns * stride_bn, (columns < N) & (down < K), 0.0)
        total = tl.dot(x, y, total)
    tl.store(c + rows * stride_cm + columns * stride_cn, total, (rows < M) & (columns < N))


def operands(M: int, N: int, K: int) -> tuple[Callable[..., object], tuple[Any, ...]]:
    """The grid and the arguments of a launch."""
    a, w, c = (torch.randn(s, device="cuda").bfloat16() for s in ((M, K), (N, K), (M, N)))
    torch.cuda.synchronize()

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return -(-M // meta["BM"]), -(-N // meta["BN"])

    return grid, (a, w.T, c, M, N, K, *a.stride(), *w.T.stride(), *c.stride())


def tune(tuner: str, configs: str) -> list[dict[str, Any]]:
    kernel = TUNERS[tuner](LISTS[configs], key=["M", "N", "K"])(matmul)
    results = []
    for grid, arguments in [operands(*shape) for shape in SHAPES]:
        began = time.perf_counter()
        kernel[grid](*arguments)
        torch.cuda.synchronize()
        results.append({"s": time.perf_counter() - began, "pick": kernel.best_config.all_kwargs()})
    return results


def compare_tuning(configs: str) -> None:
    theirs, ours = (run_fresh("-m", __spec__.name, tuner, configs)[0] for tuner in TUNERS)
    timer = current_backend().new_timer()
    for shape, one, other in zip(SHAPES, ours, theirs, strict=True):
        grid, arguments = operands(*shape)
        call = functools.partial(matmul[grid], *arguments)
        picks = {i: Arm(functools.partial(call, **r["pick"])) for i, r in enumerate((one, other))}
        timer.warm_up(picks[0])
        times = timer.measure(picks, 100)
        print(
            f"{configs} configs, {shape}: {one['s']:.2f} s against {other['s']:.2f} s, "
            f"{other['s'] / one['s']:.1f}x sooner; our pick is {judge(times[0], times[1])}",
            flush=True,
        )


def compare_host_time(warps: int, stages: int, lengths_change: bool) -> None:
    """With `lengths_change`, M is outside the key, and each launch has another M than the last."""
    grid, (a, b, c, M, *rest) = operands(256, 64, 64)  # The GPU never holds the host up.
    rows = (
        random.Random(0).choices(range(1, M + 1), k=LAUNCHES) if lengths_change else [M] * LAUNCHES
    )
    calls = [(a[:count], b, c[:count], count, *rest) for count in rows]
    # Whichever of the two wins, all launch with the same options.
    configs = [triton.Config({"BM": 128, "BN": 128, "BK": k}, warps, stages) for k in (32, 64)]
    tuners = TUNERS | {"patched": triton.autotune}
    kernels = {name: tuner(configs, key=["N", "K"])(matmul) for name, tuner in tuners.items()}
    kernels["bare"] = matmul
    samples: dict[str, list[float]] = {name: [] for name in kernels}
    for _, (name, kernel) in itertools.product(range(1 + HOST_ROUNDS), kernels.items()):
        config = configs[0].all_kwargs() if kernel is matmul else {}
        with patch_triton() if name == "patched" else nullcontext(), without_advice():
            kernel[grid](*calls[0], **config)
            began = time.perf_counter()
            for arguments in calls:
                kernel[grid](*arguments, **config)
            samples[name].append((time.perf_counter() - began) / LAUNCHES * 1e6)
        torch.cuda.synchronize()
    theirs = samples.pop("triton")[1:]
    print(
        f"host time with {warps} warps, {stages} stages and "
        f"{'changing' if lengths_change else 'fixed'} lengths: "
        f"Triton's tuner takes {statistics.median(theirs):.1f} us"
    )
    for name, (_, *times) in samples.items():
        low, ratio, high = statistics.quantiles(map(truediv, times, theirs))
        us = statistics.median(times)
        print(
            f"  {name}: {us:.1f} us, {ratio:.2f}x (quartiles {low:.2f} and {high:.2f})", flush=True
        )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(tune(*sys.argv[1:])))
    else:
        print(f"{current_target().name}, Triton {triton.__version__}")
        for name in LISTS:
            compare_tuning(name)
        # 4 warps and 3 stages are Triton's defaults, which a launch can leave out.
        for options, change in itertools.product([(4, 3), (8, 4)], [False, True]):
            compare_host_time(*options, lengths_change=change)
