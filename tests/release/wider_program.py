"""A user's program, whose winners the release 8116260 stored in `format_1/8116260`.

It must not be edited, since its source is part of each stored problem. Each case makes its own
tuner, so that none remembers an earlier run, and returns the BLOCK of each of its calls.
"""

import torch
import triton
import triton.language as tl

from autotune import Space, autotune, patch_triton
from autotune.kernels.gemm import matmul

SETTINGS = {"factor": 3}


@triton.jit
def scale(x, y, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, FACTOR * tl.load(x + offsets, offsets < n), offsets < n)


@triton.jit
def faulty_scale(x, y, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    """It is wrong for a BLOCK above 128."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    factor = FACTOR + BLOCK // 256
    tl.store(y + offsets, factor * tl.load(x + offsets, offsets < n), offsets < n)


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}) for size in sizes]


def launch(kernel, n, factor, **constexprs):
    x, y = torch.arange(1.0, n + 1), torch.zeros(n)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, **constexprs)
    assert torch.equal(y, factor * x)
    return kernel.best_config.kwargs["BLOCK"]


def patched():
    """Triton's own tuner has one key for both calls."""
    kernel = triton.autotune(blocks(16, 32, 64), key=["n"])(scale)
    with patch_triton():
        return [launch(kernel, 100, factor, FACTOR=factor) for factor in (2, 4)]


def strings():
    """The function compares `mode`, and reads neither `tag`, the label nor the inputs' keys."""

    @autotune(blocks(16, 32, 64), key=["n"])
    def total(inputs, n, tag, options, mode, config):
        factor = -options["factor"] if mode == "negate" else options["factor"]
        parts = []
        for x in inputs.values():
            parts.append(torch.empty_like(x))
            scale[triton.cdiv(n, config.kwargs["BLOCK"]),](x, parts[-1], n, factor, **config.kwargs)
        return sum(parts)

    def call(tag, mode, sign):
        x, options = torch.arange(1.0, 111), {"label": f"{tag}'s sum", "factor": 2}
        found = total({"left": x, "right": x + 1}, 110, tag, options, mode)
        assert torch.equal(found, sign * (4 * x + 2))
        return total.best_config.kwargs["BLOCK"]

    return [call("first", "keep", 1), call("second", "keep", 1), call("first", "negate", -1)]


def heuristic():
    guided = triton.heuristics({"FACTOR": lambda arguments: SETTINGS["factor"]})(scale)
    return [launch(autotune(blocks(16, 32, 64), key=["n"])(guided), 120, 3)]


def bucketed():
    """All three sizes share a bucket. On a GPU the last is a part of its own."""
    kernel = autotune(
        space=Space({"BLOCK": [16, 32, 64]}),
        key=["n"],
        buckets={"n": [1024]},
        reference=lambda x, FACTOR: {"y": FACTOR * x.double()},
        tolerance=1e-3,
    )(scale)
    return [launch(kernel, n, 2, FACTOR=2) for n in (1000, 990, 90)]


def voted():
    """With no reference, three configs outvote the fastest."""
    kernel = autotune(blocks(256, 16, 32, 64), key=["n"])(faulty_scale)
    return [launch(kernel, 200, 2, FACTOR=2)]


def baseline():
    """The baseline is not in the list."""
    kernel = autotune(blocks(16, 32, 64), key=["n"], baseline={"BLOCK": 128})(scale)
    return [launch(kernel, 130, 2, FACTOR=2)]


def bundled():
    a = torch.ones(4, 32, dtype=torch.float16)
    assert matmul(a, a.T).eq(32).all()
    return []


def workload(n, device):
    """For the commands that take `FILE.py:FUNCTION`."""
    x = torch.rand(n, device=device) + 1
    kernel = autotune(space=Space({"BLOCK": [16, 32, 64], "num_warps": [2, 4]}), key=["n"])(scale)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, torch.empty_like(x), n, FACTOR=2)
    return lambda: 2 * x
