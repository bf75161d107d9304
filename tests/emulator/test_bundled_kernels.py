"""The bundled kernels' AMD code against their references.

`EMULATE_SAMPLE=N` checks every listed start, and N random configs of each kernel on each GPU.
"""

import os

import pytest
import torch
import triton

from autotune.errors import InputError
from autotune.inputs.gemm import ROW_SCALE, torch_gemm
from autotune.kernels.block_gemm import block_matmul
from autotune.kernels.scaled_gemm import fp8_dtypes, scaled_matmul
from autotune.ops.gemms import scaled_as_logged
from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.emulator.bundled import ARCHES, KERNELS, listed_starts, sample, small_case, starts

pytestmark = pytest.mark.compiles

WIDE_SAMPLE = int(os.environ.get("EMULATE_SAMPLE", 0))


def cases(choose, *arguments):
    chosen = [case for kernel, arch in KERNELS for case in choose(kernel, arch, *arguments)]
    return pytest.mark.parametrize("case", chosen, ids=str)


@cases(starts)
def test_a_search_starts_from_a_right_config(case):
    assert case.difference() is None


@cases(listed_starts, None if WIDE_SAMPLE else 1)
def test_a_listed_start_is_right(case):
    assert case.difference() is None


@cases(sample, WIDE_SAMPLE or 1)
def test_a_random_config_is_right(case):
    assert case.difference() is None


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("knobs", "options"),
    [
        ({"matrix_instr_nonkdim": 32}, {"layout": "NN", "dtype": torch.float16}),
        ({"matrix_instr_nonkdim": 16, "SPLIT_K": 3}, {"layout": "TN", "batch": 2, "bias": True}),
        ({"matrix_instr_nonkdim": 16, "BLOCK_M": 48}, {"bias": True}),
    ],
    ids=["fp16", "split batch with a bias", "a tile of two pieces"],
)
def test_the_gemm_is_right_in_other_layouts(arch, knobs, options):
    case = small_case("gemm", arch, **knobs)
    assert case.difference(case.operation(**options)) is None


@pytest.mark.parametrize("arch", ARCHES)
def test_the_fp8_gemm_is_right_with_e5m2_and_a_scale_for_each_row(arch):
    with Emulator(target_named(arch)).selected():
        types = (fp8_dtypes()[1],) * 2, torch.float16
    gemm = torch_gemm(35, 48, 368, scaleA=ROW_SCALE, scaleB=ROW_SCALE, bias_vector=True)
    operation = scaled_as_logged(gemm, "cpu", *types)
    assert small_case("scaled_gemm", arch).difference(operation) is None


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="later ones are right")
def test_what_triton_miscompiles_is_refused_even_where_nothing_is_checked(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with Emulator(target_named("gfx942")).selected():
        a, b = (torch.ones(128, 128).to(dtype) for dtype in fp8_dtypes())
        with pytest.raises(InputError, match="miscompiles"):
            scaled_matmul(a, b, torch.ones(1), torch.ones(1))
        with pytest.raises(InputError, match="miscompiles"):
            block_matmul(a, b, torch.ones(128, 1), torch.ones(1, 1))
