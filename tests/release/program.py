"""A user's program, whose winners the release stored in `format_1/cpu`.

Its kernels must not be edited, since their source is part of each stored problem.
"""

import torch
import triton
import triton.language as tl

from autotune import Regime, Space, autotune
from autotune.kernels.gemm import matmul

FACTOR = tl.constexpr(2)
DEFAULTS = {"offset": 0}


@triton.jit
def twice(value):
    return value * FACTOR


@triton.jit
def double(x, y, bias, n, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, twice(tl.load(x + offsets, offsets < n).to(DTYPE)), offsets < n)


def keep_small(configs, arguments, **keywords):
    return [config for config in configs if config.kwargs["BLOCK"] <= 64]


def run(device="cpu"):
    """Make one call of each kind, and return the BLOCK that each launched."""
    configs = [triton.Config({"BLOCK": block}) for block in (4, 64, 128)]
    space = Space(
        {"BLOCK": [4, 128]},
        constraints=["BLOCK <= 2 * n", lambda BLOCK: BLOCK > 1],
        regimes=[Regime("small", "n <= 8", {"BLOCK": [2, 8]})],
    )
    listed = autotune(configs, ["n"], {"early_config_prune": keep_small})(double)
    searched = autotune(
        space=space, key=["n"], buckets={"n": "pow2"}, reference=lambda x: {"y": 2 * x}
    )(triton.heuristics({"DTYPE": lambda arguments: tl.float32})(double))

    @autotune(configs, key=["xs"], tolerance=1e-3)
    def function(xs, sizes, scale, mode, config):
        y = torch.empty_like(xs[0])
        grid = (triton.cdiv(len(y), config.kwargs["BLOCK"]) + DEFAULTS["offset"],)
        double[grid](xs[0], y, None, sizes[0], **config.kwargs)
        return y

    x, y = torch.ones(100, device=device), torch.zeros(100, device=device)
    for kernel in (listed, searched):
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, None, 100)
    assert torch.equal(function([x, x], (100, 1), 0.5, "plain"), 2 * x)
    a = torch.ones(4, 16, dtype=torch.float16, device=device)
    assert matmul(a, a.T).eq(16).all()
    return [tuned.best_config.kwargs["BLOCK"] for tuned in (listed, searched, function)]
