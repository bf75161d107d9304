"""Find which knobs of a Gluon kernel are worth tuning, by compiling for an MI300X. Nothing runs.

python gluon_probe.py

Leave TRITON_INTERPRET unset, since the interpreter cannot run Gluon.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune import Space, autotune

SPACE = Space(
    {"BLOCK": [1024, 2048], "num_warps": [4, 8], "num_stages": [1, 2]},
    start={"BLOCK": 1024, "num_warps": 4},
)


@autotune(space=SPACE, key=["n"])
@gluon.jit
def double(x, y, n, BLOCK: gl.constexpr):
    # This layout is for four waves of 64 lanes, so no other `num_warps` can compile.
    layout: gl.constexpr = gl.BlockedLayout([4], [64], [4], [0])
    offsets = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout)
    gl.store(y + offsets, 2 * gl.load(x + offsets, offsets < n), offsets < n)


if __name__ == "__main__":
    n = 2**20
    x, y = torch.empty(n, device="meta"), torch.empty(n, device="meta")

    def grid(config):
        return (triton.cdiv(n, config["BLOCK"]),)

    probed = double.probe(x, y, n, grid=grid, target="gfx942", knobs=True)
    for name, knob in probed.knobs.items():
        print(f"{name} is {knob.kind}: keep {knob.values}")
