"""Two programs whose Triton kernels have no tuner. They played no part in designing `run --all`.

Run as `python -m scripts.bench.programs training|decode`, with `liger_kernel` and `mamba_ssm`
installed. Each prints the time of a step.
"""

import sys
from collections.abc import Callable

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from triton.testing import do_bench

HIDDEN = 2048
EAGER_STEPS = 10

Step = Callable[[], object]


def _weights(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).div_(shape[-1] ** 0.5)


def training() -> Step:
    """Four layers of a Llama with Liger's kernels, on 4 x 2,048 tokens."""
    from liger_kernel.transformers import functional as liger

    shapes = [(HIDDEN,)] * 2 + [(HIDDEN, HIDDEN)] * 4 + [(5632, HIDDEN)] * 2 + [(HIDDEN, 5632)]
    layers = [[_weights(*shape).requires_grad_() for shape in shapes] for _ in range(4)]
    table = _weights(32000, HIDDEN).requires_grad_()
    optimiser = torch.optim.AdamW([table, *(w for layer in layers for w in layer)], fused=True)
    angles = torch.rand(1, 2048, 64, device="cuda").repeat(1, 1, 2).bfloat16()

    def step() -> None:
        tokens = torch.randint(len(table), (4, 2049), device="cuda")
        x = torch.embedding(table, tokens[:, :-1])
        for first, second, *projections, out, gate, up, down in layers:
            normed = liger.liger_rms_norm(x, first, 1e-6, offset=1.0)
            q, k, v = (linear(normed, w).view(4, -1, 16, 128).transpose(1, 2) for w in projections)
            q, k = liger.liger_rope(q, k, angles.cos(), angles.sin())
            attended = scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(attended.transpose(1, 2).flatten(2), out)
            normed = liger.liger_rms_norm(x, second, 1e-6, offset=1.0)
            x = x + linear(liger.liger_swiglu(linear(normed, gate), linear(normed, up)), down)
        liger.liger_cross_entropy(
            linear(x, table).flatten(0, 1), tokens[:, 1:].flatten()
        ).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def decode() -> Step:
    """A decode step of eight layers of Mamba2-1.3B for 64 sequences, as a graph."""
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    batch, heads, width, size = 64, 64, 64, 128
    splits = [heads * width, heads * width, size, size, heads]
    layers = [(_weights(sum(splits), HIDDEN), _weights(HIDDEN, heads * width)) for _ in range(8)]
    states = [_weights(batch, heads, width, size) for _ in layers]
    decay = -torch.rand(heads, 1, 1, device="cuda").expand(heads, width, size)
    bias, norm = _weights(heads, 1).expand(heads, width), _weights(heads * width) + 1
    tokens = _weights(batch, HIDDEN) * HIDDEN**0.5

    def step() -> None:
        x = tokens
        for (up, down), state in zip(layers, states, strict=True):
            gate, inner, b, c, dt = linear(x, up).split(splits, -1)
            inner, dt = inner.view(batch, heads, width), dt[..., None].expand(batch, heads, width)
            y = selective_state_update(
                state, inner, dt, decay, b[:, None], c[:, None], bias, None, bias, dt_softplus=True
            )
            x = x + linear(rmsnorm_fn(y.flatten(1), norm, None, z=gate), down)

    for _ in range(EAGER_STEPS):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # A graph does not keep its tensors alive.
    return lambda keep=step: graph.replay()  # type: ignore[misc]


if __name__ == "__main__":
    torch.manual_seed(0)
    one_step = {"training": training, "decode": decode}[sys.argv[1]]()
    for _ in range(EAGER_STEPS):
        one_step()
    print(f"step: {do_bench(one_step, warmup=100, rep=700, return_mode='median'):.4f} ms")
