"""Hopper's GEMM. No interpreter runs Gluon, so without such a GPU it is only compiled."""

import pytest
import torch
import triton

from autotune.backends.current import current_target
from autotune.kernels.gemm_launch import Product, launch
from tests.support import DEVICE

FP8 = torch.float8_e4m3fn
on_hopper = pytest.mark.skipif(
    DEVICE != "cuda" or current_target().arch != "sm_90", reason="needs a Hopper GPU"
)


def config(block_m, block_n, block_k, split=1):
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "SPLIT_K": split}
    return triton.Config({"TMA": "warpgroups", "GROUP_M": 4, **tile}, num_stages=16)


def matrix(rows, columns, storage, dtype):
    """With its rows apart, as a slice's are."""
    if storage == "T":
        return matrix(columns, rows, "N", dtype).T
    return torch.randn(rows, columns + -columns % 16, device=DEVICE).to(dtype)[:, :columns]


def assert_right(shape, tile, layout="NT", dtype=torch.bfloat16, scales=(), fast_accum=True):
    M, N, K = shape
    a, b = matrix(M, K, layout[0], dtype), matrix(K, N, layout[1], dtype)
    memory = torch.full((M + 1, N + 8), torch.nan, dtype=torch.float16, device=DEVICE)
    bias, scales = torch.randn_like(memory[0, :N]), [torch.rand(s, device=DEVICE) for s in scales]
    product = Product(a, b, memory[:M, :N], bias, *scales or (None, None), fast_accum)
    launch(product, config(*tile))
    a_scale, b_scale = scales or (1, 1)
    expected = (a.double() * a_scale) @ (b.double() * b_scale) + bias
    error = K**0.5 * (2**-7 if dtype == FP8 else 2**-12)
    torch.testing.assert_close(product.c.double(), expected, rtol=2**-9, atol=error)
    assert memory[M:].isnan().all() and memory[:, N:].isnan().all()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("layout", ["NT", "NN", "TN", "TT"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((3, 72, 9), (16, 64, 128)),
        ((333, 1000, 777), (144, 128, 64, 3)),
        ((4100, 2104, 200), (208, 256, 64)),
    ],
)
def test_it_is_right_for_ragged_sizes_in_any_layout(shape, tile, layout):
    assert_right(shape, tile, layout)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("scales", [[(), ()], [(2500, 1), (1, 1904)]])
@pytest.mark.parametrize("tile", [(256, 128, 128), (80, 192, 128, 2), (48, 64, 256)])
def test_it_is_right_in_fp8(tile, scales, fast_accum):
    assert_right((2500, 1904, 1000), tile, "NT", FP8, scales, fast_accum)
