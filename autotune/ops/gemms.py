"""The GEMM operations, and the choice of one for a GEMM from a log or a list.

In 16 bits a GEMM is `a @ b + bias`. A quantised one is `x @ w.T` with scaled operands, and some
get those from a `LinearLayer`, as a server's kernels do. `operation_for` finds the operation that
computes a logged GEMM, or says why none does.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch.nn.functional import pad

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.inputs.gemm import (
    DATATYPES,
    MX_SCALE,
    ROW_SCALE,
    SCALE_BLOCK,
    TENSOR_SCALE,
    Gemm,
    datatype_on,
    torch_gemm,
)
from autotune.kernels.block_gemm import block_matmul, block_reference, check_block
from autotune.kernels.gemm import DTYPES, matmul, reference
from autotune.kernels.gluon_gemm import linear
from autotune.kernels.mxfp4_gemm import mxfp4_matmul, mxfp4_reference, why_unsupported
from autotune.kernels.quantisation import MX_BLOCK, Block, quantise, quantise_mxfp4, uneven_normal
from autotune.kernels.scaled_gemm import fp8_dtypes, scaled_matmul, scaled_reference
from autotune.ops.operation import Arms, Operation

Multiply = Callable[..., Any]
"""Takes `a` and `b`, and may take `out`, `bias` and `activation`."""
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda values: values,
    "relu": torch.relu_,
    "gelu": lambda values: torch.ops.aten.gelu_(values, approximate="tanh"),
}
"""Each works in place. GELU is the approximation that hipBLASLt's and cuBLAS's epilogues use."""


def plain_gemm(
    M: int,
    N: int,
    K: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "NT",
    batch: int = 1,
    bias: bool = False,
) -> Operation:
    gemm = torch_gemm(M, N, K, str(dtype), layout, batch_count=batch, bias_vector=bias)
    return _as_logged(gemm, device, matmul)


def gluon_gemm(
    M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> Operation:
    return _as_logged(torch_gemm(M, N, K, str(dtype)), device, lambda a, b: linear(a, b.T))


def _as_logged(gemm: Gemm, device: str, multiply: Multiply) -> Operation:
    (a, b, out), activation = matrices_of(gemm, device), gemm.activation_type
    bias = torch.randn(gemm.m, dtype=out.dtype, device=device) if gemm.bias_vector else None
    given = {"out": out, "bias": bias, "activation": activation}
    optional = {name: given[name] for name in optional_parameters(multiply)}
    if activation == "none":  # A function has its own word for that.
        optional.pop("activation", None)
    else:  # On the large sums of unscaled operands, GELU could not be told from ReLU.
        a.mul_(gemm.k**-0.5)
    # An epilogue in the bundled GEMM would be an edit, after which no stored winner would hit.
    activate = ACTIVATIONS[activation if multiply is matmul else "none"]

    def by_library() -> torch.Tensor:
        if bias is None:
            return (torch.bmm if a.ndim == 3 else torch.mm)(a, b, out=out)
        if activation == "none":
            return (torch.baddbmm if a.ndim == 3 else torch.addmm)(bias, a, b, out=out)
        return torch._addmm_activation(bias, a, b, use_gelu=activation == "gelu", out=out)

    arms: Arms = {"triton": lambda: activate(multiply(a, b, **optional)), "library": by_library}
    return Operation(arms, lambda: ACTIVATIONS[activation](reference(a, b, bias)["c"]), out)


def matrices_of(gemm: Gemm, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Make a random `a`, `b` and result with the logged strides."""

    def matrix(rows: int, columns: int, trans: str, pitch: int, stride: int) -> torch.Tensor:
        shape, strides = [rows, columns], [pitch, 1] if trans == "N" else [1, pitch]
        if gemm.batch_count > 1:
            shape, strides = [gemm.batch_count, *shape], [stride, *strides]
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        return torch.randn(extent, dtype=_dtype(gemm), device=device).as_strided(shape, strides)

    M, N, K = gemm.torch_sizes.values()
    a = matrix(M, K, gemm.transB, gemm.ldb, gemm.stride_b)
    b = matrix(K, N, gemm.transA, gemm.lda, gemm.stride_a)
    return a, b, matrix(M, N, "N", gemm.ldd, gemm.stride_d)


def optional_parameters(multiply: Multiply) -> list[str]:
    """Return the optional parameters that a function takes, and refuse one that needs others."""
    signature = inspect.signature(multiply)
    names = [name for name in ("out", "bias", "activation") if name in signature.parameters]
    try:
        signature.bind("a", "b", **dict.fromkeys(names))
    except TypeError:
        name = multiply.__name__
        raise InputError(f"{name} must take a and b, and may take out, bias, activation") from None
    return names


def _dtype(gemm: Gemm) -> Any:
    return getattr(torch, DATATYPES[gemm.a_type].torch or "", None)


@dataclass
class LinearLayer:
    """The inputs and the reference of `x @ w.T`. The weights are made once, for all batch sizes."""

    op: Literal["gemm", "block_fp8", "mxfp4"]
    N: int
    K: int
    device: str
    dtype: torch.dtype
    block: Block = (1, MX_BLOCK)
    """The rows and columns of weights that share a scale. In `x`, a block is one row high."""

    tolerance = 2**-5  # Hopper sums a block's products in about 14 bits.

    def inputs(self, tokens: int) -> tuple[Any, Any, Any, Any]:
        """Return `x`, `w` and their scales, which are None in 16 bits."""
        (x, x_scale), (w, w_scale) = self._operand(tokens, 1), self.weights
        return x, w, x_scale, w_scale

    def reference(self, inputs: tuple[Any, Any, Any, Any]) -> torch.Tensor:
        if self.op == "gemm":
            return reference(inputs[0], inputs[1].T, None)["c"]
        if self.op == "mxfp4":
            return mxfp4_reference(*inputs)["out"]
        return block_reference(*inputs, *self.block)["out"]

    @cached_property
    def weights(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._operand(self.N, self.block[0])

    def _operand(self, rows: int, block_rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.op == "gemm":
            return torch.randn(rows, self.K, dtype=self.dtype, device=self.device), None
        block = block_rows, self.block[1]
        values = uneven_normal(rows, self.K, block, self.device)
        if self.op == "mxfp4":
            return quantise_mxfp4(values)
        return quantise(values, block, fp8_dtypes()[0])


def scaled_gemm(
    fast_accum: bool, M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> Operation:
    gemm = torch_gemm(M, N, K, str(dtype))
    return scaled_as_logged(gemm, device, (fp8_dtypes()[0],) * 2, dtype, fast_accum)


def scaled_as_logged(
    gemm: Gemm,
    device: str,
    operands: tuple[torch.dtype, ...],
    result: torch.dtype,
    fast_accum: bool = False,
) -> Operation:
    """`x` and `w` are of the fp8 types in `operands`. Each has one scale, or one for each row."""
    M, N, K = gemm.torch_sizes.values()
    x = torch.randn(M, K, device=device).to(operands[0])
    w = torch.randn(N, K, device=device).to(operands[1])
    x_scale = 0.25 + torch.rand((M, 1) if gemm.scaleB == ROW_SCALE else (), device=device) / 2
    w_scale = 0.25 + torch.rand((1, N) if gemm.scaleA == ROW_SCALE else (), device=device) / 2
    inputs, out = (x, w.T, x_scale, w_scale), torch.empty(M, N, dtype=result, device=device)
    bias = torch.randn_like(out[0]) if gemm.bias_vector else None
    arms: Arms = {"triton": partial(scaled_matmul, *inputs, out, bias, result, fast_accum)}
    arms |= _library_arm(out, *inputs, bias=bias, use_fast_accum=fast_accum)
    tolerance = 2**-3  # Fast accumulation can lose several percent over a long K.
    expected = partial(scaled_reference, x, w.T, bias, x_scale, w_scale)
    return Operation(arms, lambda: expected()["c"], out, tolerance)


def block_gemm(
    M: int,
    N: int,
    K: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    block_n: int = 128,
    block_k: int = 128,
) -> Operation:
    check_block(block := (block_n, block_k))
    layer = LinearLayer("block_fp8", N, K, device, dtype, block)
    x, w, x_scale, w_scale = inputs = layer.inputs(M)
    out = torch.empty(M, N, dtype=dtype, device=device)
    arms: Arms = {"triton": partial(block_matmul, *inputs, block, out, dtype)}
    if block == (128, 128):  # cuBLAS takes only this, on Hopper. hipBLASLt takes none.
        # cuBLAS reads the scales of `x` by columns, and those of `w` in rows padded to four.
        blocks = w_scale.shape[1]
        padded = pad(w_scale, (0, -blocks % 4))[:, :blocks]
        arms |= _library_arm(out, x, w.T, x_scale.T.contiguous().T, padded.T)
    return Operation(arms, partial(layer.reference, inputs), out, layer.tolerance)


def mxfp4_gemm(
    M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> Operation:
    layer = LinearLayer("mxfp4", N, K, device, dtype)
    inputs, out = layer.inputs(M), torch.empty(M, N, dtype=dtype, device=device)
    arms: Arms = {"triton": partial(mxfp4_matmul, *inputs, out, dtype)}
    if current_target().vendor == "amd":  # On NVIDIA, torch wants the scales shuffled.
        x, w = (operand.view(torch.float4_e2m1fn_x2) for operand in inputs[:2])
        # torch wants the scales' rows padded to 128.
        padded = [pad(scale, (0, 0, 0, -len(scale) % 128)) for scale in inputs[2:]]
        arms |= _library_arm(out, x, w.T, *(scale.view(torch.float8_e8m0fnu) for scale in padded))
    return Operation(arms, partial(layer.reference, inputs), out)


def _library_arm(out: torch.Tensor, *operands: Any, **options: Any) -> Arms:
    """Return `torch._scaled_mm` as an arm, unless this torch refuses these arguments."""
    options |= {"out": out, "out_dtype": out.dtype}
    theirs = partial(torch._scaled_mm, *operands, **options)
    if not out.is_meta:
        with suppress(RuntimeError, ValueError):
            theirs()
            return {"library": theirs}
    return {}


OPERATIONS: dict[str, Callable[..., Operation]] = {
    "gemm": plain_gemm,
    "gluon_gemm": gluon_gemm,
    "scaled_gemm": partial(scaled_gemm, False),
    "scaled_gemm_fast": partial(scaled_gemm, True),
    "block_gemm": block_gemm,
    "mxfp4_gemm": mxfp4_gemm,
}


class Inexpressible(Exception):
    """No kernel here computes the GEMM as it was asked for."""


def operation_for(gemm: Gemm, device: str, multiply: Multiply = matmul) -> Operation:
    """Return the operation that computes this very GEMM, or raise `Inexpressible`."""
    if gemm.k == 0:
        raise Inexpressible("it multiplies nothing")
    # A user's `multiply` takes no scales, so only the bundled kernels serve quantised GEMMs.
    is_quantised = gemm.scaleA or gemm.scaleB or gemm.scale_block
    if is_quantised and multiply is matmul:
        return _quantised(gemm, device)
    types = {gemm.a_type, gemm.b_type, gemm.c_type, gemm.d_type}
    types |= {gemm.bias_type} if gemm.bias_vector else set()
    if len(types) > 1:
        raise Inexpressible(f"it mixes the types {', '.join(sorted(types))}")
    if _dtype(gemm) not in (DTYPES if multiply is matmul else (*DTYPES, torch.float32)):
        raise Inexpressible(f"the kernel takes no {gemm.a_type}")
    fused = ACTIVATIONS if gemm.bias_vector else ()  # torch asks for one only beside a bias.
    plain = replace(gemm, batch_count=1, bias_vector=False)
    if extras := [extra for extra in plain.features if extra not in fused]:
        raise Inexpressible(f"it has {', '.join(extras)}")
    if gemm.bias_vector and (gemm.batch_count > 1 or gemm.ldd != gemm.m):
        raise Inexpressible("torch cannot ask the library for a bias on a batched or sliced output")
    is_short = any(getattr(gemm, name) < least for name, least in gemm.least_leading.items())
    # A batch's results may lie side by side in each row, as attention heads do.
    is_apart = gemm.stride_d >= gemm.ldd * (gemm.n - 1) + gemm.m
    is_apart |= gemm.m <= gemm.stride_d <= (gemm.ldd - gemm.m) / max(1, gemm.batch_count - 1)
    if is_short or (gemm.batch_count > 1 and not is_apart):
        raise Inexpressible("its rows or its results overlap")
    if gemm.bias_vector and "bias" not in optional_parameters(multiply):
        raise Inexpressible("the kernel takes no bias")
    return _as_logged(gemm, device, multiply)


def _quantised(gemm: Gemm, device: str) -> Operation:
    more = {name: text for name, text in gemm.more.items() if name != SCALE_BLOCK}
    if extras := replace(gemm, scaleA=0, scaleB=0, bias_vector=False, more=more).features:
        raise Inexpressible(f"it has {', '.join(extras).replace('scales', 'a scaled result')}")
    if gemm.d_type not in ("bf16_r", "f16_r"):
        raise Inexpressible(f"the kernels write no {gemm.d_type}")
    if gemm.bias_vector and gemm.bias_type != gemm.d_type:
        raise Inexpressible(f"its bias is {gemm.bias_type}, and its result {gemm.d_type}")
    if gemm.torch_layout != "NT" or not gemm.is_packed:
        raise Inexpressible("quantised GEMMs are compared only as x @ w.T, with no slices")
    if not all(DATATYPES[name].torch for name in (gemm.a_type, gemm.b_type)):
        raise Inexpressible(f"torch has no type for {gemm.types}")
    (M, N, K), result = gemm.torch_sizes.values(), _logged_dtype(gemm.d_type)
    # The library's A is torch's second operand.
    types = _logged_dtype(gemm.b_type), _logged_dtype(gemm.a_type)
    modes, is_fp8 = {gemm.scaleA, gemm.scaleB}, {*types} <= {*fp8_dtypes()}
    if is_fp8 and modes <= {TENSOR_SCALE, ROW_SCALE}:
        return scaled_as_logged(gemm, device, types, result)
    if gemm.bias_vector and (gemm.is_mx or gemm.scale_block):
        raise Inexpressible("the block-scaled kernels take no bias")
    if is_fp8 and (block := gemm.scale_block) and block[1] % 32 == 0:
        return block_gemm(M, N, K, device, result, *block)
    if {*types} == {torch.float4_e2m1fn_x2} and modes == {MX_SCALE} and K % 2 == 0:
        if obstacle := why_unsupported(current_target()):
            raise Inexpressible(obstacle)
        return mxfp4_gemm(M, N, K, device, result)
    scales = gemm.more.get(SCALE_BLOCK) or f"modes {gemm.scaleA} and {gemm.scaleB}"
    raise Inexpressible(f"no kernel for this GPU takes {gemm.types} with scales of {scales}")


def _logged_dtype(name: str) -> Any:
    return getattr(torch, datatype_on(name, current_target().arch).torch or "")
