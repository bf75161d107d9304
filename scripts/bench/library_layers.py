"""Layers of unedited libraries that use Triton's tuner, in bf16 with 4 x 2,048 tokens."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import logsigmoid, softplus

TOKENS, HIDDEN = (4, 2048), 2048

Layer = tuple[Callable[[], torch.Tensor], list[torch.Tensor]]
"""A forward pass, and the inputs and weights that get gradients."""


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _weights(*shape: int) -> torch.Tensor:
    return _random(*shape).div_(shape[-1] ** 0.5)


def fla_module(package: str, name: str, **options: Any) -> Layer:
    module = getattr(import_module(f"fla.{package}"), name)(hidden_size=HIDDEN, **options)
    module, x = module.to("cuda", torch.bfloat16), _random(*TOKENS, HIDDEN)

    def forward() -> torch.Tensor:
        result = module(x)
        return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]

    return forward, [x, *module.parameters()]


def chunk_gla() -> Layer:
    from fla.ops.gla import chunk_gla

    inputs = [_random(*TOKENS, 16, 128) for _ in range(4)]
    inputs[3] = logsigmoid(inputs[3]) / 16
    return lambda: chunk_gla(*inputs)[0], inputs


def mamba2() -> Layer:
    """The scan of Mamba2-1.3B."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    x, steps = _random(*TOKENS, 64, 64), _random(*TOKENS, 64).abs() / 10
    decay = -torch.rand(64, device="cuda") - 0.5
    inputs = [x, steps, decay, _random(*TOKENS, 1, 128), _random(*TOKENS, 1, 128)]
    return partial(mamba_chunk_scan_combined, *inputs, chunk_size=256), inputs


def mamba3() -> Layer:
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

    by_head = TOKENS[0], 32, TOKENS[1]
    steps = softplus(_random(*by_head, dtype=torch.float32) - 3)
    inputs = [_random(*TOKENS, 1, 128), _random(*TOKENS, 1, 128), _random(*TOKENS, 32, 64)]
    inputs += [-steps, steps, _random(*by_head), _random(32, 128).float(), _random(32, 128).float()]
    inputs += [_random(*TOKENS, 32, 32).float()]
    return partial(mamba3_siso_combined, *inputs), inputs


def mamba_norm() -> Layer:
    from mamba_ssm.ops.triton.layer_norm import layer_norm_fn

    inputs = [_random(*TOKENS, HIDDEN), _random(HIDDEN), _random(HIDDEN), _random(*TOKENS, HIDDEN)]
    return partial(layer_norm_fn, *inputs), inputs


def mamba_swiglu() -> Layer:
    from mamba_ssm.ops.triton.k_activations import swiglu

    return partial(swiglu, x := _random(*TOKENS, 2 * HIDDEN)), [x]


def liger_dyt() -> Layer:
    from liger_kernel.ops.dyt import LigerDyTFunction

    inputs = [_random(*TOKENS, HIDDEN), _random(1).abs(), _random(HIDDEN), _random(HIDDEN)]
    return partial(LigerDyTFunction.apply, *inputs), inputs


def liger_mlp() -> Layer:
    from liger_kernel.ops.mlp import LigerMLPFunction

    inputs = [_random(*TOKENS, HIDDEN), _weights(4096, HIDDEN), _weights(4096, HIDDEN)]
    inputs += [_weights(HIDDEN, 4096)]
    return partial(LigerMLPFunction.apply, *inputs), inputs


def liger_moe() -> Layer:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    x = _random(*TOKENS, HIDDEN).flatten(0, 1)
    up, down = _weights(8, 1024, HIDDEN), _weights(8, HIDDEN, 512)
    shares, experts = _random(len(x), 8).softmax(-1).topk(2)
    forward = partial(LigerFusedMoEFunction.apply, x, up, down, experts.int(), shares)
    return forward, [x, up, down, shares]


_FLA_LAYERS: dict[str, dict[str, Any]] = {
    "KimiDeltaAttention": {"num_heads": 16, "head_dim": 128},
    "HGRN2Attention": {"num_heads": 16},
    "DeltaNet": {"num_heads": 16},
    "MultiScaleRetention": {"num_heads": 16, "expand_v": 1},
    "HGRNAttention": {},
    "LinearAttention": {"num_heads": 16},
    "GatedSlotAttention": {"num_heads": 16, "num_slots": 64},
    "RWKV6Attention": {"num_heads": 16},
    "LightNetAttention": {"num_heads": 16, "layer_idx": 0},
}
LAYERS: dict[str, Callable[[], Layer]] = {
    **{name: partial(fla_module, "layers", name, **given) for name, given in _FLA_LAYERS.items()},
    "GatedMLP": partial(fla_module, "modules", "GatedMLP"),
    **{layer.__name__: layer for layer in (chunk_gla, mamba2, mamba3, mamba_norm, mamba_swiglu)},
    **{layer.__name__: layer for layer in (liger_dyt, liger_mlp, liger_moe)},
}
