"""The compiled operators that vLLM's and SGLang's MoE layers call around their Triton kernels.

On a GPU the activation and the block quantisation are one launch each, as the real ones are.
"""

import torch
import triton
import triton.language as tl

from autotune.device.triton_api import LAUNCH_RECEIVER
from autotune.kernels.quantisation import quantise


def align(ids, experts, block, tokens, owners, total, expert_map=None, scatter=None):
    """Sort the pairs by expert, and pad each expert's run to whole tiles."""
    flat = (ids if expert_map is None else expert_map[ids]).flatten().long()
    flat, pairs = (flat + 1).sort(stable=True)  # Another GPU's experts are -1, and come first.
    counts = flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))
    padded = (counts + block - 1) // block * block
    ends = padded.cumsum(0)
    shifts = ends - padded - (counts.cumsum(0) - counts)
    tokens.fill_(len(flat))[shifts[flat] + torch.arange(len(flat), device=ids.device)] = pairs.int()
    starts = block * torch.arange(len(owners), device=ids.device)
    owners.copy_((torch.searchsorted(ends, starts, right=True) - 1).where(starts < ends[-1], -1))
    total.copy_(ends[-1])


def moe_sum(results, out, ids=None, expert_map=None):
    torch.sum(results, 1, out=out)


@triton.jit
def _silu_and_mul(out, x, size, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = x + at + at // width * width
    gate, up = tl.load(gates, at < size).to(tl.float32), tl.load(gates + width, at < size)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, at < size)


def silu_and_mul(out, x):
    if not x.is_cuda:
        gate, up = x.float().chunk(2, -1)
        out.copy_(torch.nn.functional.silu(gate) * up)
        return
    with LAUNCH_RECEIVER.set(None):  # A search does not see inside the real one.
        _silu_and_mul[triton.cdiv(out.numel(), 2048),](out, x, out.numel(), out.shape[-1], 2048)


@triton.jit
def _quantise_groups(x, out, scales, groups, largest, GROUP: tl.constexpr):
    group = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    at = group * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + at, group < groups).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) / largest
    tl.store(out + at, (values / scale).to(out.dtype.element_ty), group < groups)
    tl.store(scales + group, scale, group < groups)


def quantise_groups(x, out, scales, group, eps, least, largest, *layout):
    if not x.is_cuda:
        _quantise_into(out, scales, x, (1, group))
        return
    with LAUNCH_RECEIVER.set(None):
        groups = scales.numel()
        _quantise_groups[triton.cdiv(groups, 16),](x, out, scales, groups, largest, group)


def silu_and_quantise(out, x, scales, group, *bound_and_layout):
    gate, up = x.float().chunk(2, -1)
    _quantise_into(out, scales, torch.nn.functional.silu(gate) * up, (1, group))


def relu_squared(out, x):
    out.copy_(x.relu().square())


def quantise_rows(out, x, scales, *bound):
    _quantise_into(out, scales, x, (1, x.shape[1]) if scales.ndim == 2 else x.shape)


def quantise_by(out, x, scale, *group):
    largest = torch.finfo(out.dtype).max
    out.copy_((x / scale).clamp(-largest, largest))


def _quantise_into(out, scales, x, block):
    values, found = quantise(x.float(), block, out.dtype)
    out.copy_(values)
    scales.copy_(found.view_as(scales))


_VLLM = {
    "_moe_C::moe_align_block_size": (
        "(Tensor ids, int experts, int block, Tensor(a!) tokens, Tensor(b!) owners, "
        "Tensor(c!) total, Tensor? expert_map, Tensor? scatter=None) -> ()",
        align,
    ),
    "_moe_C::moe_sum": (
        "(Tensor x, Tensor(a!) out, Tensor? ids=None, Tensor? map=None) -> ()",
        moe_sum,
    ),
    "_C::silu_and_mul": ("(Tensor(a!) out, Tensor x) -> ()", silu_and_mul),
    "_C::per_token_group_fp8_quant": (
        "(Tensor x, Tensor(a!) out, Tensor(b!) scales, int group, float eps, float least, "
        "float largest, bool e8m0, bool by_columns, bool aligned) -> ()",
        quantise_groups,
    ),
    "_C::silu_and_mul_per_block_quant": (
        "(Tensor(a!) out, Tensor x, Tensor(b!) scales, int group, Tensor? bound, bool by_columns)"
        " -> ()",
        silu_and_quantise,
    ),
    "_C::relu_squared": ("(Tensor(a!) out, Tensor x) -> ()", relu_squared),
    "_C::static_scaled_fp8_quant": (
        "(Tensor(a!) out, Tensor x, Tensor scale, int[]? group=None) -> ()",
        quantise_by,
    ),
    "_C::dynamic_scaled_fp8_quant": (
        "(Tensor(a!) out, Tensor x, Tensor(b!) scale) -> ()",
        quantise_rows,
    ),
    "_C::dynamic_per_token_scaled_fp8_quant": (
        "(Tensor(a!) out, Tensor x, Tensor(b!) scales, Tensor? bound) -> ()",
        quantise_rows,
    ),
}


def register():
    """Under vLLM's names, those that are missing. Returns their names."""
    missing = [name for name in _VLLM if not torch._C._jit_get_schemas_for_operator(name)]
    for name in missing:
        schema, function = _VLLM[name]
        torch.library.define(name, schema)
        torch.library.impl(name, ("cpu", "cuda"), function)
    for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, question, lambda capability: False)  # Asked as vLLM is imported.
    return missing
