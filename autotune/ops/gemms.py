"""The GEMM operations, and the choice of one for a GEMM from a log or a list.

`Matmul` is `a @ b + bias` in 16 bits. A `QuantisedMatmul` is `x @ w.T` with scaled operands. Some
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


@dataclass
class Matmul(Operation):
    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    bias: torch.Tensor | None
    multiply: Multiply = matmul
    activation: str = "none"

    name = "gemm"
    calls_blas = True

    @classmethod
    def from_sizes(
        cls,
        M: int,
        N: int,
        K: int,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
        layout: str = "NT",
        batch: int = 1,
        bias: bool = False,
    ) -> "Matmul":
        gemm = torch_gemm(M, N, K, str(dtype), layout, batch_count=batch, bias_vector=bias)
        return cls.from_log(gemm, device)

    @classmethod
    def from_log(cls, gemm: Gemm, device: str, multiply: Multiply = matmul) -> "Matmul":
        """Make random operands with the logged strides."""

        def matrix(rows: int, columns: int, trans: str, pitch: int, stride: int) -> torch.Tensor:
            shape, strides = [rows, columns], [pitch, 1] if trans == "N" else [1, pitch]
            if gemm.batch_count > 1:
                shape, strides = [gemm.batch_count, *shape], [stride, *strides]
            extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            return torch.randn(extent, dtype=_dtype(gemm), device=device).as_strided(shape, strides)

        M, N, K = gemm.torch_sizes.values()
        a = matrix(M, K, gemm.transB, gemm.ldb, gemm.stride_b)
        return cls(
            # On the large sums of unscaled operands, GELU could not be told from ReLU.
            a if gemm.activation_type == "none" else a.mul_(K**-0.5),
            matrix(K, N, gemm.transA, gemm.lda, gemm.stride_a),
            matrix(M, N, "N", gemm.ldd, gemm.stride_d),
            torch.randn(N, dtype=_dtype(gemm), device=device) if gemm.bias_vector else None,
            multiply,
            gemm.activation_type,
        )

    def arms(self) -> Arms:
        optional = {name: getattr(self, name) for name in optional_parameters(self.multiply)}
        if self.activation == "none":  # A function has its own word for that.
            optional.pop("activation", None)
        ours = partial(self.multiply, self.a, self.b, **optional)
        # An epilogue in the bundled GEMM would be an edit, after which no stored winner would hit.
        activate = ACTIVATIONS[self.activation if self.multiply is matmul else "none"]
        return {"triton": lambda: activate(ours()), "library": self.by_library}

    def by_library(self) -> torch.Tensor:
        if self.bias is not None and self.activation != "none":
            operands, is_gelu = (self.bias, self.a, self.b), self.activation == "gelu"
            return torch._addmm_activation(*operands, use_gelu=is_gelu, out=self.out)
        is_batch = self.a.ndim == 3
        if self.bias is None:
            return (torch.bmm if is_batch else torch.mm)(self.a, self.b, out=self.out)
        return (torch.baddbmm if is_batch else torch.addmm)(self.bias, self.a, self.b, out=self.out)

    def reference(self) -> torch.Tensor:
        return ACTIVATIONS[self.activation](reference(self.a, self.b, self.bias)["c"])


class GluonMatmul(Matmul):
    name = "gluon_gemm"

    @classmethod
    def from_sizes(  # type: ignore[override]
        cls, M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> Matmul:
        return cls.from_log(torch_gemm(M, N, K, str(dtype)), device, lambda a, b: linear(a, b.T))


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


@dataclass
class QuantisedMatmul(Operation):
    x: torch.Tensor
    w: torch.Tensor
    x_scale: torch.Tensor
    w_scale: torch.Tensor
    out: torch.Tensor

    calls_blas = True

    def beside_library(self, ours: Callable[[], object], *operands: Any, **options: Any) -> Arms:
        """Pair our kernel with `torch._scaled_mm`, unless this torch refuses these arguments."""
        options |= {"out": self.out, "out_dtype": self.out.dtype}
        theirs = partial(torch._scaled_mm, *operands, **options)
        if not self.out.is_meta:
            with suppress(RuntimeError, ValueError):
                theirs()
                return {"triton": ours, "library": theirs}
        return {"triton": ours}


@dataclass
class ScaledMatmul(QuantisedMatmul):
    """Each operand is in fp8, with one scale or a scale for each row."""

    bias: torch.Tensor | None = None

    name = "scaled_gemm"
    tolerance = 2**-3  # Fast accumulation can lose several percent over a long K.
    fast_accum = False

    @classmethod
    def from_sizes(
        cls, M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> "ScaledMatmul":
        return cls.from_types(M, N, K, device, (fp8_dtypes()[0],) * 2, dtype)

    @classmethod
    def from_types(
        cls,
        M: int,
        N: int,
        K: int,
        device: str,
        operands: tuple[torch.dtype, ...],
        result: torch.dtype,
        rowwise: tuple[bool, bool] = (False, False),
        bias: bool = False,
    ) -> "ScaledMatmul":
        """`operands` and `rowwise` each describe `x` first, and then `w`."""
        x = torch.randn(M, K, device=device).to(operands[0])
        w = torch.randn(N, K, device=device).to(operands[1])
        x_scale = 0.25 + torch.rand((M, 1) if rowwise[0] else (), device=device) / 2
        w_scale = 0.25 + torch.rand((1, N) if rowwise[1] else (), device=device) / 2
        out = torch.empty(M, N, dtype=result, device=device)
        return cls(x, w, x_scale, w_scale, out, torch.randn_like(out[0]) if bias else None)

    def arms(self) -> Arms:
        operands, out, bias = (self.x, self.w.T, self.x_scale, self.w_scale), self.out, self.bias
        ours = partial(scaled_matmul, *operands, out, bias, out.dtype, self.fast_accum)
        return self.beside_library(ours, *operands, bias=bias, use_fast_accum=self.fast_accum)

    def reference(self) -> torch.Tensor:
        return scaled_reference(self.x, self.w.T, self.bias, self.x_scale, self.w_scale)["c"]


class FastScaledMatmul(ScaledMatmul):
    name = "scaled_gemm_fast"
    fast_accum = True


@dataclass
class BlockMatmul(QuantisedMatmul):
    block: Block

    name = "block_gemm"
    tolerance = LinearLayer.tolerance

    @classmethod
    def from_sizes(
        cls,
        M: int,
        N: int,
        K: int,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
        block_n: int = 128,
        block_k: int = 128,
    ) -> "BlockMatmul":
        check_block(block := (block_n, block_k))
        inputs = LinearLayer("block_fp8", N, K, device, dtype, block).inputs(M)
        return cls(*inputs, torch.empty(M, N, dtype=dtype, device=device), block)

    def arms(self) -> Arms:
        x, w, x_scale, w_scale = self.x, self.w, self.x_scale, self.w_scale
        ours = partial(block_matmul, x, w, x_scale, w_scale, self.block, self.out, self.out.dtype)
        if self.block != (128, 128):  # cuBLAS takes only this, on Hopper. hipBLASLt takes none.
            return {"triton": ours}
        # cuBLAS reads the scales of `x` by columns, and those of `w` in rows padded to four.
        blocks = w_scale.shape[1]
        padded = pad(w_scale, (0, -blocks % 4))[:, :blocks]
        return self.beside_library(ours, x, w.T, x_scale.T.contiguous().T, padded.T)

    def reference(self) -> torch.Tensor:
        return block_reference(self.x, self.w, self.x_scale, self.w_scale, *self.block)["out"]


class Mxfp4Matmul(QuantisedMatmul):
    name = "mxfp4_gemm"

    @classmethod
    def from_sizes(
        cls, M: int, N: int, K: int, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> "Mxfp4Matmul":
        inputs = LinearLayer("mxfp4", N, K, device, dtype).inputs(M)
        return cls(*inputs, torch.empty(M, N, dtype=dtype, device=device))

    def arms(self) -> Arms:
        scales = self.x_scale, self.w_scale
        ours = partial(mxfp4_matmul, self.x, self.w, *scales, self.out, self.out.dtype)
        if current_target().vendor != "amd":  # On NVIDIA, torch wants the scales shuffled.
            return {"triton": ours}
        x, w = self.x.view(torch.float4_e2m1fn_x2), self.w.view(torch.float4_e2m1fn_x2)
        # torch wants the scales' rows padded to 128.
        padded = [pad(scale, (0, 0, 0, -len(scale) % 128)) for scale in scales]
        typed = [scale.view(torch.float8_e8m0fnu) for scale in padded]
        return self.beside_library(ours, x, w.T, *typed)

    def reference(self) -> torch.Tensor:
        return mxfp4_reference(self.x, self.w, self.x_scale, self.w_scale)["out"]


class Inexpressible(Exception):
    """No kernel here computes the GEMM as it was asked for."""


def operation_for(gemm: Gemm, device: str, multiply: Multiply = matmul) -> Operation:
    """Return the operation that computes this very GEMM, or raise `Inexpressible`."""
    # A user's `multiply` takes no scales, so only the bundled kernels serve quantised GEMMs.
    is_quantised = gemm.scaleA or gemm.scaleB or gemm.scale_block
    if is_quantised and multiply is matmul:
        return _quantised(gemm, device)
    if obstacle := why_inexpressible(gemm, multiply):
        raise Inexpressible(obstacle)
    return Matmul.from_log(gemm, device, multiply)


def why_inexpressible(gemm: Gemm, multiply: Multiply = matmul) -> str | None:
    """Say what keeps `multiply` or torch from computing this very GEMM, if anything does."""
    types = {gemm.a_type, gemm.b_type, gemm.c_type, gemm.d_type}
    types |= {gemm.bias_type} if gemm.bias_vector else set()
    if len(types) > 1:
        return f"it mixes the types {', '.join(sorted(types))}"
    if _dtype(gemm) not in (DTYPES if multiply is matmul else (*DTYPES, torch.float32)):
        return f"the kernel takes no {gemm.a_type}"
    fused = ACTIVATIONS if gemm.bias_vector else ()  # torch asks for one only beside a bias.
    plain = replace(gemm, batch_count=1, bias_vector=False)
    if extras := [extra for extra in plain.features if extra not in fused]:
        return f"it has {', '.join(extras)}"
    if gemm.bias_vector and (gemm.batch_count > 1 or gemm.ldd != gemm.m):
        return "torch cannot ask the library for a bias on a batched or sliced output"
    if gemm.k == 0:
        return "it multiplies nothing"
    is_short = any(getattr(gemm, name) < least for name, least in gemm.least_leading.items())
    # A batch's results may lie side by side in each row, as attention heads do.
    is_apart = gemm.stride_d >= gemm.ldd * (gemm.n - 1) + gemm.m
    is_apart |= gemm.m <= gemm.stride_d <= (gemm.ldd - gemm.m) / max(1, gemm.batch_count - 1)
    if is_short or (gemm.batch_count > 1 and not is_apart):
        return "its rows or its results overlap"
    if gemm.bias_vector and "bias" not in optional_parameters(multiply):
        return "the kernel takes no bias"
    return None


def _quantised(gemm: Gemm, device: str) -> Operation:
    if obstacle := _why_no_quantised_kernel(gemm):
        raise Inexpressible(obstacle)
    (M, N, K), result = gemm.torch_sizes.values(), _logged_dtype(gemm.d_type)
    # The library's A is torch's second operand.
    types = _logged_dtype(gemm.b_type), _logged_dtype(gemm.a_type)
    modes = gemm.scaleB, gemm.scaleA
    is_fp8 = {*types} <= {*fp8_dtypes()}
    if is_fp8 and {*modes} <= {TENSOR_SCALE, ROW_SCALE}:
        rowwise = modes[0] == ROW_SCALE, modes[1] == ROW_SCALE
        return ScaledMatmul.from_types(M, N, K, device, types, result, rowwise, gemm.bias_vector)
    if gemm.bias_vector and (gemm.is_mx or gemm.scale_block):
        raise Inexpressible("the block-scaled kernels take no bias")
    if is_fp8 and (block := gemm.scale_block) and block[1] % 32 == 0:
        return BlockMatmul.from_sizes(M, N, K, device, result, *block)
    if {*types} == {torch.float4_e2m1fn_x2} and {*modes} == {MX_SCALE} and K % 2 == 0:
        if obstacle := why_unsupported(current_target()):
            raise Inexpressible(obstacle)
        return Mxfp4Matmul.from_sizes(M, N, K, device, result)
    scales = gemm.more.get(SCALE_BLOCK) or f"modes {gemm.scaleA} and {gemm.scaleB}"
    raise Inexpressible(f"no kernel for this GPU takes {gemm.types} with scales of {scales}")


def _why_no_quantised_kernel(gemm: Gemm) -> str | None:
    more = {name: text for name, text in gemm.more.items() if name != SCALE_BLOCK}
    if extras := replace(gemm, scaleA=0, scaleB=0, bias_vector=False, more=more).features:
        return f"it has {', '.join(extras).replace('scales', 'a scaled result')}"
    if gemm.d_type not in ("bf16_r", "f16_r"):
        return f"the kernels write no {gemm.d_type}"
    if gemm.bias_vector and gemm.bias_type != gemm.d_type:
        return f"its bias is {gemm.bias_type}, and its result {gemm.d_type}"
    if gemm.torch_layout != "NT" or not gemm.is_packed:
        return "quantised GEMMs are compared only as x @ w.T, with no slices"
    if not all(DATATYPES[name].torch for name in (gemm.a_type, gemm.b_type)):
        return f"torch has no type for {gemm.types}"
    return "it multiplies nothing" if gemm.k == 0 else None


def _logged_dtype(name: str) -> Any:
    return getattr(torch, datatype_on(name, current_target().arch).torch or "")
