"""The files that `autotune model` wrote for vLLM, beside those that it ships and its default.

Run as `python -m scripts.bench.model CONFIG TP OURS SHIPPED [ONLY]`, with two folders of
files. vLLM's own `configs` folders must be empty, as they were for the tuning. The inputs are new,
the routing is even, and the timers are not the tuner's. With only CONFIG and TP, it estimates
the time that vLLM's own tuning script would take.
"""

import itertools
import operator
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from autotune.device.backend import current_backend
from autotune.ops.gemms import LinearLayer
from autotune.ops.moe import MoeInputs, MoeLayer, random_routing
from autotune.servers.kernel import ServerKernel
from autotune.servers.listing import wanted_for_model
from autotune.space.size_table import Nearest, SizeTable, read_json_table
from autotune.space.values import Data, Point
from autotune.tuning.builder import Builder

SAMPLES, WARM_CALLS, RULE = 33, 10, Nearest()
EXHAUSTIVE = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
"""The axes of vLLM's `benchmark_moe.py`."""


def inputs_of(layer: LinearLayer | MoeLayer, tokens: int) -> tuple[object, Callable[[], None]]:
    """With a function that routes the tokens afresh, as vLLM's script does for each sample."""
    inputs = layer.inputs(tokens)

    def reroute() -> None:
        if isinstance(layer, MoeLayer) and isinstance(inputs, MoeInputs):
            inputs.routing.ids.copy_(random_routing(tokens, layer.E, layer.topk, "cuda", 0).ids)

    reroute()
    return inputs, reroute


def graph_of(run: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(calls):
            run()
        graph.capture_end()
    return graph


def times(
    runs: Mapping[Point, Callable[[], object]], reroute: Callable[[], None], is_cold: bool
) -> dict[Point, list[float]]:
    """One call after a flush of the cache, or as vLLM's scripts have it, ten in a row."""
    flush = torch.zeros(2**26, device="cuda")
    graphs = {name: graph_of(run, 1 if is_cold else WARM_CALLS) for name, run in runs.items()}
    spans = defaultdict(list)
    for _ in range(SAMPLES if is_cold else SAMPLES // 3):
        reroute()
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(200_000)
            (flush.sum if is_cold else graphs[name].replay)()
            start.record()
            graphs[name].replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) for start, end in spans[name]] for name in spans}


def _rivals(kernel: ServerKernel, tokens: int, tables: list[SizeTable]) -> dict[str, Point]:
    default = kernel.entry_today(tokens)
    entries = [*(RULE.entry_for(tokens, table) if table else default for table in tables), default]
    return dict(zip(("ours", "shipped", "default"), map(kernel.point_of, entries), strict=True))


def compile_all(kernel: ServerKernel, rivals: Mapping[int, Mapping[str, Point]]) -> None:
    builders = {tokens: Builder(kernel.bound(tokens)) for tokens in rivals}
    builds = (builders[M].trace(point) for M in rivals for point in rivals[M].values())
    sources = [source for build in builds for source in build.sources]
    kernel.backend.compile_pool.compile(sources, kernel.backend.target.lds_bytes)


def judge(kernel: ServerKernel, ours: Path, shipped: Path) -> dict[str, list[float]]:
    """Speed-ups over the shipped entry and the default, at each usual batch size."""
    layer, speedups = kernel.layer, defaultdict(list)
    run = kernel.adapter.run
    tables = [RULE.parse(read_json_table(path)) for path in (ours, shipped)]
    rivals = {tokens: _rivals(kernel, tokens, tables) for tokens in RULE.usual_keys}
    compile_all(kernel, rivals)
    for tokens, points in rivals.items():
        inputs, reroute = inputs_of(layer, tokens)
        runs = {point: partial(run, inputs, kernel.entry_of(point)) for point in points.values()}
        for cache in ("cold", "warm"):
            ms = times(runs, reroute, cache == "cold")  # Equal entries are timed once.
            for name in ("shipped", "default"):
                ratios = map(operator.truediv, ms[points[name]], ms[points["ours"]])
                speedups[f"{name}, {cache}"].append(statistics.median(ratios))
        latest = (f"{each[-1]:.3f}" for each in speedups.values())
        print(tokens, *latest, *([*p.values()] for p in points.values()), file=sys.stderr)
    return speedups


def exhaustive_minutes(kernel: ServerKernel, sampled: int = 6) -> float:
    """For all 18 sizes, from a sample of the script's loop. Each config is compiled only once."""
    configs = [
        dict(zip(EXHAUSTIVE, v, strict=True)) for v in itertools.product(*EXHAUSTIVE.values())
    ]
    run, inputs = kernel.adapter.run, inputs_of(kernel.layer, 128)[0]

    def seconds(entry: Data) -> float:
        began = time.perf_counter()
        with suppress(OutOfResources):
            graph = graph_of(partial(run, inputs, entry), WARM_CALLS)
            for _ in range(25):
                graph.replay()
                torch.cuda.synchronize()
        return time.perf_counter() - began

    sample = random.Random(0).sample(configs, sampled)
    first, later = (statistics.mean(map(seconds, sample)) for _ in range(2))
    print(f"a config takes {first:.2f} s to compile and time, and {later:.2f} s to time again")
    return len(configs) * (first + (len(RULE.usual_keys) - 1) * later) / 60


def report(name: str, speedups: Mapping[str, list[float]]) -> None:
    print(name)
    for against, each in speedups.items():
        short = sum(speedup < 0.98 for speedup in each)
        print(
            f"  over {against}: {statistics.geometric_mean(each):.3f}x, at worst {min(each):.3f}x, "
            f"{short} of {len(each)} under 0.98x",
            flush=True,
        )


def main(config: Path, tp: int, ours: Path, shipped: Path, only: str = "") -> None:
    everything: defaultdict[str, list[float]] = defaultdict(list)
    device = torch.cuda.get_device_name()
    for file in wanted_for_model(config, "vllm", tp, False).files(device):
        if (shipped / file.file).exists() and only in f"{file.op} {file.file}":
            kernel = ServerKernel("vllm", file, current_backend())
            report(file.file, speedups := judge(kernel, ours / file.file, shipped / file.file))
            for against, each in speedups.items():
                everything[against] += each
    report("all files", everything)


def print_exhaustive_cost(config: Path, tp: int) -> None:
    [file] = replace(wanted_for_model(config, "vllm", tp, False), only="moe").files()
    minutes = exhaustive_minutes(ServerKernel("vllm", file, current_backend()))
    print(f"the exhaustive script would take {minutes:.0f} minutes")


if __name__ == "__main__":
    config, tp, *rest = sys.argv[1:]
    if rest:
        main(Path(config), int(tp), Path(rest[0]), Path(rest[1]), *rest[2:])
    else:
        print_exhaustive_cost(Path(config), int(tp))
