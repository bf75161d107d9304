"""A kernel as a library would ship it. It uses `triton.autotune`, and never imports our package.

autotune run -- python unedited_library.py

Run that twice. The second run finds the winner in the store, and times nothing.
"""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[triton.Config({"BLOCK": block}) for block in (256, 1024, 4096)], key=["n"]
)
@triton.jit
def swiglu_kernel(gate, up, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + offsets, offsets < n)
    ups = tl.load(up + offsets, offsets < n)
    tl.store(out + offsets, gates * tl.sigmoid(gates) * ups, offsets < n)


def swiglu(gate, up):
    out, n = torch.empty_like(gate), gate.numel()
    swiglu_kernel[lambda config: (triton.cdiv(n, config["BLOCK"]),)](gate, up, out, n)
    return out


if __name__ == "__main__":
    device, n = ("cuda", 2**24) if torch.cuda.is_available() else ("cpu", 2048)
    gate, up = torch.randn(2, n, device=device)
    torch.testing.assert_close(swiglu(gate, up), torch.nn.functional.silu(gate) * up)
    print("The result matches torch.")
