"""A bundled GEMM from nothing compiled: time to tune, and speed beside the vendor's library.

Run as `python -m scripts.bench.gemm KERNEL SHAPES...`. Each list of shapes is tuned by one command,
and finds the earlier lists' results in the store. The winners are then timed as a server runs
them: in a graph, on copies of the operands that together overflow the cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from autotune.device.backend import current_backend
from autotune.device.timing import GRAPH_CALL, Arm
from autotune.inputs.gemm import torch_gemm
from autotune.kernels.gemm import matmul
from autotune.ops.gemms import matrices_of
from autotune.ops.operation import operations
from autotune.search.verdict import judge

COPIES, SAMPLES = range(4, 17), 15
HOST_ROUNDS, HOST_CALLS = 9, 20


def replayed_speedup(
    kernel: str, sizes: Mapping[str, Any], peer: Callable[[Any], object] | None = None
) -> tuple[float, float]:
    """The library's microseconds, and our speed-up. A `peer` of the operation takes its place."""
    backend, make = current_backend(), operations()[kernel]
    weights = sizes["N"] * sizes["K"]
    count = next((n for n in COPIES if n * weights > 3 * backend.target.cache_bytes), COPIES[-1])
    inputs = [make(**sizes, device="cuda") for _ in range(count)]
    copies = [each.arms | ({"library": partial(peer, each)} if peer else {}) for each in inputs]

    def run(arm: str) -> None:
        copies[GRAPH_CALL.get()][arm]()

    arms = {name: Arm(partial(run, name)) for name in ("triton", "library")}
    timer = backend.new_graph_timer(count)
    timer.warm_up(arms["library"])
    samples = timer.measure(arms, SAMPLES)
    gain = judge(samples["triton"], samples["library"])
    return gain.baseline_us, gain.speedup


def host_us(sizes: Mapping[str, Any]) -> list[float]:
    """Of `matmul` and of `torch.mm`, each making its own output."""

    def us(multiply: Callable[..., object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(HOST_CALLS):
            multiply(a, b)
        return (time.perf_counter() - began) * 1e6 / HOST_CALLS

    a, b, _ = matrices_of(torch_gemm(**sizes), "cuda")
    rounds = [(us(matmul), us(torch.mm)) for _ in range(HOST_ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def measure(kernel: str, shapes: str, options: Mapping[str, str], isolate: bool) -> None:
    command = [sys.executable, "-m", "autotune", "tune", kernel, shapes, "--json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += [] if isolate else ["--no-isolate"]
    began = time.perf_counter()
    results = json.loads(subprocess.check_output(command))
    print(f"{kernel} {shapes}: tuned in {time.perf_counter() - began:.1f} s", flush=True)
    figures: dict[str, list[float]] = {"replayed": [], "single launches": [], "host time": []}
    for tuned in results:
        sizes = {name: tuned["shape"][name] for name in "MNK"}
        row = f"{'x'.join(map(str, sizes.values())):>17}"
        sizes |= options
        library_us, speedup = replayed_speedup(kernel, sizes)
        figures["replayed"].append(speedup)
        figures["single launches"].append(single := tuned["library"]["speedup"])
        row += f" {speedup:.3f}x of {library_us:6.1f} us, single {single:.3f}x"
        if kernel == "gemm":
            ours, theirs = host_us(sizes)
            figures["host time"].append(ours / theirs)
            row += f", host {ours:.1f} and {theirs:.1f} us"
        print(f"{row}, searched in {tuned['seconds']:.1f} s: {[*tuned['config'].values()]}")
    for name, ratios in figures.items():
        if ratios:
            middle = statistics.geometric_mean(ratios)
            print(
                f"  {name}: {middle:.3f}x, from {min(ratios):.3f} to {max(ratios):.3f}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel")
    parser.add_argument("lists", nargs="+", metavar="SHAPES")
    parser.add_argument("--layout")
    parser.add_argument("--no-isolate", dest="isolate", action="store_false")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"AUTOTUNE_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
        for shapes in given.lists:
            measure(
                given.kernel,
                shapes,
                {"layout": given.layout} if given.layout else {},
                given.isolate,
            )
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
