"""Emptying the last-level cache by reading.

Reading leaves clean lines. Dirty ones would be written back on the timed kernel's time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from autotune.targets import MIB, Target

BLOCK = 4096


@triton.jit
def read_zeros(zeros: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = zeros + tl.program_id(0) * BLOCK
    total = tl.sum(tl.load(block + tl.arange(0, BLOCK)))
    tl.store(block, total, total != 0)  # It never stores, but the compiler must keep the loads.


def new_zeros(size: int, device: str = "cuda") -> torch.Tensor:
    """At least `size` bytes, in whole blocks."""
    return torch.zeros(triton.cdiv(size, 4 * BLOCK) * BLOCK, dtype=torch.float32, device=device)


def read(zeros: torch.Tensor) -> Any:
    return read_zeros[len(zeros) // BLOCK,](zeros, BLOCK)


def new_flush(target: Target) -> Callable[[], object]:
    zeros = new_zeros(max(2 * target.cache_bytes, 128 * MIB))
    if target.vendor == "amd":
        # torch's reductions make non-temporal loads on gfx942, which may pass the cache by.
        return functools.partial(read, zeros)
    return functools.partial(torch.sum, zeros, 0, out=zeros.new_empty(()))  # It needs no compile.
