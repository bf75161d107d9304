"""A list of configs that abort, hang, fault, overrun, make NaN or skip work, beside good ones.

With `isolate=True` the best good one must win. Run as `python -m tests.device.hostile_program`.
"""

import os
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl

from autotune import autotune
from autotune.store.records import Record
from autotune.store.store import Store

FAULTS = ["abort", "hang", "fault", "overrun", "nan", "skip"]
BEST = triton.Config({"FAULT": "", "BLOCK": 1024})
CONFIGS = [
    *(triton.Config({"FAULT": fault, "BLOCK": 1024}) for fault in FAULTS),
    *(triton.Config({"FAULT": "", "BLOCK": block}) for block in (16, 32, 64)),
    BEST,
]


@triton.constexpr_function
def crash_the_compiler_on(fault: str) -> None:
    from os import abort  # Triton refuses a global that is a plain function.

    if fault == "abort":
        abort()


@autotune(CONFIGS, key=["n"], isolate=True)
@triton.jit
def double(
    x: tl.tensor, y: tl.tensor, n: tl.tensor, FAULT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    crash_the_compiler_on(FAULT)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    if FAULT == "hang":
        while tl.load(x, volatile=True) > 0:
            pass
    if FAULT == "fault":
        x += 2**40
    if FAULT == "skip":
        mask = offsets < n // 2
    values = 2 * tl.load(x + offsets, mask)
    if FAULT == "nan":
        values = tl.sqrt(-values)
    tl.store(y + offsets, values, None if FAULT == "overrun" else mask)


def main() -> int:
    x = torch.rand(2**24 + 16, device="cuda") + 1
    y = torch.empty_like(x)
    began = time.perf_counter()
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    print(f"tuned in {time.perf_counter() - began:.1f} s; the winner is {double.best_config}")
    (record,) = Store().select(Record).values()
    for tried in record.measurements:
        name = tried.config["FAULT"] or tried.config["BLOCK"]
        print(f"  {name}: {tried.status} {tried.time or tried.reason}")
    rejected = {tried.config["FAULT"] for tried in record.measurements if tried.status != "ok"}
    return not (double.best_config is BEST and rejected == set(FAULTS) and torch.equal(y, 2 * x))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        os.environ |= {"AUTOTUNE_CACHE_DIR": store, "AUTOTUNE_LAUNCH_SECONDS": "2"}
        sys.exit(main())
