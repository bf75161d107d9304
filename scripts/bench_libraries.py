"""The first training step of unedited libraries, under `autotune run` and with Triton's tuner.

Run as `python -m scripts.bench_libraries [LIBRARY...]`, with `mamba_ssm` and `fla` installed.
Ours run alone, each from empty caches and then once more. Triton's tuner uses one core, so its
runs share the machine with each other.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

LATER_STEPS = 300

Layer = tuple[Callable[[], torch.Tensor], list[torch.Tensor]]
"""A forward pass, and its inputs."""


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def mamba2() -> Layer:
    """A layer of Mamba2-1.3B."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    tokens, heads = (4, 2048), 64
    x, steps = _random(*tokens, heads, 64), _random(*tokens, heads).abs() / 10
    decay = -torch.rand(heads, device="cuda") - 0.5
    inputs = [x, steps, decay, _random(*tokens, 1, 128), _random(*tokens, 1, 128)]
    return partial(mamba_chunk_scan_combined, *inputs, chunk_size=256), inputs


def gla() -> Layer:
    from fla.ops.gla import chunk_gla

    inputs = [_random(4, 2048, 16, 128) for _ in range(4)]
    inputs[3] = torch.nn.functional.logsigmoid(inputs[3]) / 16
    return lambda: chunk_gla(*inputs)[0], inputs


LIBRARIES = {each.__name__: each for each in (mamba2, gla)}


def train(library: str, results: str) -> None:
    """The unedited program."""
    torch.manual_seed(0)
    forward, inputs = LIBRARIES[library]()
    gradient = torch.randn_like(inputs[0])
    for each in inputs:
        each.requires_grad_()

    def step() -> tuple[float, list[torch.Tensor]]:
        torch.cuda.synchronize()
        began = time.perf_counter()
        outputs = [output := forward(), *torch.autograd.grad(output, inputs, gradient)]
        torch.cuda.synchronize()
        return time.perf_counter() - began, [each.detach() for each in outputs]

    first, outputs = step()
    later = [step()[0] * 1e3 for _ in range(LATER_STEPS)]
    torch.save(outputs, results)
    times = {"first step, s": first, "second, ms": later[0], "later, ms": statistics.median(later)}
    print(json.dumps({name: round(value, 3) for name, value in times.items()}))


def run(folder: Path, library: str, is_patched: bool) -> list[torch.Tensor]:
    """Prints the times, and returns the first step's output and gradients."""
    folder /= f"{library}, {'ours' if is_patched else 'stock'}"
    folder.mkdir(exist_ok=True)
    caches: dict[str, Any] = {"AUTOTUNE_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder / "triton"}
    patch = [sys.executable, "-m", "autotune", "run", "--"] if is_patched else []
    program = [sys.executable, "-m", __spec__.name, "train", library, f"{folder}/results"]
    times = subprocess.check_output([*patch, *program], env=os.environ | caches, text=True)
    print(f"{folder.name}: {times.strip()}", flush=True)
    return list(torch.load(folder / "results", map_location="cpu"))


def main(libraries: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        ours = [run(folder, library, True) for library in libraries]
        stock = list(threads.map(partial(run, folder, is_patched=False), libraries))
        for library, found, expected in zip(libraries, ours, stock, strict=True):
            run(folder, library, True)
            pairs = zip(found, expected, strict=True)
            error = max(float((a.float() - b).norm() / b.float().norm()) for a, b in pairs)
            print(f"{library}: the output and gradients differ by {error:.1e} of their norms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*sys.argv[2:])
    else:
        main(sys.argv[1:] or list(LIBRARIES))
