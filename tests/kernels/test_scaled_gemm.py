import pytest
import torch
import triton

from autotune.device.backend import CompileOnly
from autotune.errors import InputError
from autotune.kernels.scaled_gemm import fp8_dtypes, scaled_gemm, scaled_matmul
from autotune.targets import target_named
from tests.support import DEVICE, stored
from tests.toys import meta

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def operands(M, N, K, a_shape=(), b_shape=()):
    x, w = (torch.randn(rows, K, device=DEVICE).to(fp8_dtypes()[0]) for rows in (M, N))
    return x, w.T, *(0.5 + torch.rand(shape, device=DEVICE) for shape in (a_shape, b_shape))


def assert_right(a, b, a_scale, b_scale, c, bias=0):
    expected = (a.double() * a_scale) @ (b.double() * b_scale) + bias
    torch.testing.assert_close(c.double(), expected, rtol=2**-7, atol=2**-7 * len(b) ** 0.5)


@pytest.mark.launches
@pytest.mark.parametrize("knobs", [{}, {"SPLIT_K": 3}, {"TMA": "halves", "PER_CU": 2}])
@pytest.mark.parametrize("shapes", [((), ()), ((72, 1), (1, 88)), ((1,), (1, 88))])
def test_scales_and_the_bias_apply_once_on_every_path(knobs, shapes):
    a, b, *scales = operands(72, 88, 208, *shapes)
    c, bias = (torch.randn(shape, device=DEVICE).half() for shape in ((72, 88), 88))
    config = triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 64} | knobs)
    scaled_gemm.fn(a, b, c, bias, *scales, 72, 88, 208, True, False, True, config)
    assert_right(a, b, *scales, c, bias)


@pytest.mark.launches
def test_a_first_call_is_tuned_checked_and_stored():
    inputs = operands(5, 33, 70, (5, 1), (1, 33))
    assert_right(*inputs, scaled_matmul(*inputs))
    (record,) = stored()
    assert record.problem.key == {"M": 8, "N": 33, "K": 70, "rowwise": True, "fast_accum": False}
    assert "wrong" not in {measurement.status for measurement in record.measurements}


@pytest.mark.gpu
def test_the_default_accumulation_is_as_exact_as_torchs():
    a, b, *scales = operands(128, 128, 16384)
    c = torch.empty(128, 128, dtype=torch.float16, device=DEVICE)
    config = triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 128}, num_warps=8)
    scaled_gemm.fn(a, b, c, None, *scales, 128, 128, 16384, False, False, True, config)
    exact = (a.double() * scales[0]) @ (b.double() * scales[1])
    theirs = torch._scaled_mm(a, b, *scales, out_dtype=torch.float16)
    assert (c - exact).norm() <= 1.2 * (theirs - exact).norm()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dtype", "a_scale", "message"),
    [
        (OCP, meta(1, dtype=torch.float32), "e4m3fnuz or .* on gfx942"),
        (FNUZ, meta(1), "a_scale must be float32"),
        (FNUZ, meta(32, dtype=torch.float32), r"shape \[32, 1\]"),
    ],
)
def test_bad_operands_are_refused(dtype, a_scale, message):
    a = meta(32, 32, dtype=dtype)
    with CompileOnly(target_named("gfx942")).selected(), pytest.raises(InputError, match=message):
        scaled_matmul(a, a, a_scale, meta(1, dtype=torch.float32))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [("gfx942", FNUZ, "fp8_fp8"), ("gfx950", OCP, "f8"), ("sm_90", OCP, "e4m3")],
)
@pytest.mark.parametrize("M", [16, 2048])
def test_every_start_config_multiplies_in_fp8_and_does_not_spill(arch, dtype, instruction, M):
    a, w, c = meta(M, 4096, dtype=dtype), meta(8192, 4096, dtype=dtype), meta(M, 8192)
    scale = meta(1, dtype=torch.float32)
    arguments = (a, w.T, c, None, scale, scale, M, 8192, 4096, False, False, True)
    start = scaled_gemm.probe(*arguments, target=arch, limit=1)[0]
    assert (start.status, start.spills) == ("ok", 0)
    assert start.load_bytes == (None if start.point.get("TMA", "none") != "none" else 16)
    # Triton widens fp8 for Hopper's instruction of 16 rows.
    assert instruction in start.matrix_instruction or (arch, M) == ("sm_90", 16)
