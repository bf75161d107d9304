"""The first training step of unedited libraries, under `autotune run` and with Triton's tuner.

Run as `python -m scripts.bench.libraries time|agree [LAYER...]`, with `fla`, `liger_kernel` and
`mamba_ssm` installed.

`time` runs ours alone, each from empty caches and then once more. Triton's tuner uses one core, so
its runs share the machine with each other. `agree` only compares the results, so several layers
run at once, and all share one cache of compiled kernels.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autotune.store.records import Record
from autotune.store.store import Store
from scripts.bench.library_layers import LAYERS

LATER_STEPS = 300
AT_ONCE = 6


def train(layer: str, results: str, later_steps: str) -> None:
    """The unedited program."""
    torch.manual_seed(0)
    forward, inputs = LAYERS[layer]()
    for each in inputs:
        each.requires_grad_()

    def step() -> tuple[float, list[torch.Tensor]]:
        torch.cuda.synchronize()
        began, output = time.perf_counter(), forward()
        gradients = torch.autograd.grad(output, inputs, output.detach().flip(0), allow_unused=True)
        torch.cuda.synchronize()
        outputs = [each.detach() for each in (output, *gradients) if each is not None]
        return time.perf_counter() - began, outputs

    first, outputs = step()
    later = [step()[0] * 1e3 for _ in range(int(later_steps))]
    torch.save(outputs, results)
    times = {"first step, s": first, "second, ms": later[0], "later, ms": statistics.median(later)}
    print(json.dumps({name: round(value, 3) for name, value in times.items()}))


def run(root: Path, is_timed: bool, layer: str, is_patched: bool) -> list[torch.Tensor]:
    """Returns the first step's output and gradients."""
    (folder := root / f"{layer}, {'ours' if is_patched else 'stock'}").mkdir(exist_ok=True)
    compiled = (folder if is_timed else root) / "triton"
    caches: dict[str, Any] = {"AUTOTUNE_CACHE_DIR": folder, "TRITON_CACHE_DIR": compiled}
    patch = [sys.executable, "-m", "autotune", "run", "--json", "--"] if is_patched else []
    steps = str(LATER_STEPS if is_timed else 1)
    program = [sys.executable, "-m", __spec__.name, "train", layer, f"{folder}/results", steps]
    done = subprocess.run(
        [*patch, *program], env=os.environ | caches, text=True, capture_output=True
    )
    if done.returncode:
        raise RuntimeError(f"{folder.name} failed: {done.stderr[-1500:]}")
    summary = done.stderr.splitlines()[-1] if is_patched else ""
    print(f"{folder.name}: {done.stdout.strip()} {summary}", flush=True)
    return list(torch.load(folder / "results", map_location="cpu"))


def report(root: Path, layer: str, ours: list[torch.Tensor], stock: list[torch.Tensor]) -> None:
    pairs = zip(ours, stock, strict=True)
    errors = [(a.float() - b).norm() / b.float().norm().clamp(min=1e-30) for a, b in pairs]
    records = Store(root / f"{layer}, ours").select(Record).values()
    statuses = [each.status for record in records for each in record.measurements]
    print(
        f"{layer}: the output and gradients differ by {torch.stack(errors).max():.1e} of their "
        f"norms; {statuses.count('ok')} configs timed, {statuses.count('wrong')} called wrong"
    )
    for record in records:
        for remark in record.results[0].remarks if record.results else ():
            if "never changed" not in remark:
                print(f"  {record.kernel}: {remark}", flush=True)


def time_layers(root: Path, layers: list[str]) -> None:
    ours = [run(root, True, layer, True) for layer in layers]
    with ThreadPoolExecutor() as threads:
        stock = list(threads.map(partial(run, root, True, is_patched=False), layers))
    for layer, found, expected in zip(layers, ours, stock, strict=True):
        run(root, True, layer, True)
        report(root, layer, found, expected)


def compare_layers(root: Path, layers: list[str]) -> None:
    def compare(layer: str) -> None:
        try:
            report(root, layer, *(run(root, False, layer, patched) for patched in (True, False)))
        except RuntimeError as error:
            print(error, flush=True)

    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(compare, layers))


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode == "train":
        train(*arguments)
    else:
        with tempfile.TemporaryDirectory() as name:
            {"time": time_layers, "agree": compare_layers}[mode](Path(name), arguments or [*LAYERS])
