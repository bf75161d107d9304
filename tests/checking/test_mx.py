"""Tensors of `float4_e2m1fn_x2` and `float8_e8m0fnu`, which torch stores and cannot compute on."""

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, autotune
from autotune.checking import fp4
from autotune.checking.closeness import mismatches, tolerance_for
from autotune.checking.tensors import E8M0, FP4, MX_DTYPES
from tests.support import DEVICE, Clock, stored
from tests.toys import blocks, over

N = 100


@triton.jit
def copy_bytes(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    codes = tl.load(x + offsets, offsets < n)
    if FAULT == "edge":
        codes = tl.where(offsets == n - 1, codes ^ 0x88, codes).to(tl.uint8)
    tl.store(y + offsets, codes, offsets < n - 5 * (FAULT == "skip"))


def tuned(fault, reference):
    return autotune(
        blocks(128, FAULT=fault) + blocks(16, 32, 64), reference=reference, **Clock().options
    )


def codes(dtype):
    return torch.randint(0x72, 0x77, (N,), dtype=torch.uint8, device=DEVICE).view(dtype)


def as_floats(x):
    return fp4.unpack(x) if x.dtype == FP4 else x.float()


def as_bytes(x):
    return x.view(torch.uint8)


@pytest.mark.launches
@pytest.mark.parametrize("dtype", MX_DTYPES)
@pytest.mark.parametrize("fault", ["edge", "skip"])
@pytest.mark.parametrize("reference", [None, as_floats, lambda x: x])
def test_a_new_result_is_judged(dtype, fault, reference):
    @tuned(fault, reference)
    def copied(x, config):
        y = torch.empty_like(x)
        copy_bytes[over(N)](as_bytes(x), as_bytes(y), N, **config.all_kwargs())
        return y

    with pytest.warns(AutotuneWarning, match=f"FAULT={fault}.*return"):
        assert torch.equal(as_bytes(copied(x := codes(dtype))), as_bytes(x))
    assert copied.best_config.kwargs == {"BLOCK": 64} and not stored()[0].results[0].flaws


@pytest.mark.launches
@pytest.mark.parametrize("dtype", MX_DTYPES)
@pytest.mark.parametrize("fault", ["edge", "skip"])
@pytest.mark.parametrize("reference", [None, lambda x: {"y": as_floats(x.base)}])
def test_an_argument_is_judged_though_it_holds_the_answer(dtype, fault, reference):
    kernel, x = tuned(fault, reference)(copy_bytes), codes(dtype)
    y = as_bytes(x).clone().view(dtype)
    with pytest.warns(AutotuneWarning, match=f"FAULT={fault}.*y "):
        kernel[over(N)](*(triton.reinterpret(data, tl.uint8) for data in (x, y)), N)
    assert kernel.best_config.kwargs == {"BLOCK": 64} and torch.equal(as_bytes(y), as_bytes(x))


@pytest.mark.parametrize(
    ("dtype", "right", "found", "places", "is_wrong"),
    [
        (FP4, 0x00, 0x88, N, False),  # Zeros of either sign.
        (FP4, 0x77, 0x55, 3, False),  # 6 and 3, where a scale was rounded the other way.
        (FP4, 0x77, 0x67, N, True),
        (FP4, 0x77, 0x47, 1, True),
        (E8M0, 127, 128, 3, False),
        (E8M0, 127, 128, N, True),
        (E8M0, 127, 129, 1, True),
        (E8M0, 254, 255, 1, True),  # NaN.
    ],
)
def test_only_a_few_values_may_round_the_other_way(dtype, right, found, places, is_wrong):
    expected = torch.full((N,), right, dtype=torch.uint8)
    actual = expected.index_fill(0, torch.arange(places), found)
    wrong = mismatches(actual.view(dtype), expected.view(dtype), tolerance_for(dtype, [], []))
    assert wrong.count_nonzero() == places * is_wrong
