"""Hopper's GEMM. No interpreter runs Gluon, so without such a GPU it is only compiled."""

import pytest
import torch
import triton

from autotune import autotune
from autotune.device.backend import CompileOnly, current_target
from autotune.device.triton_api import LAUNCH_RECEIVER
from autotune.kernels import gemm, scaled_gemm
from autotune.kernels.gemm_launch import Product, is_describable, launch
from autotune.kernels.product import admits_next
from autotune.targets import target_named
from tests.support import DEVICE
from tests.toys import meta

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
        ((100, 200, 300), (112, 256, 64)),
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


@pytest.mark.gpu
@on_hopper
def test_a_hit_uses_each_calls_own_tensors(monkeypatch):
    tuned = autotune([config(48, 64, 64, 2)], static=True)(gemm.gemm.fn)
    monkeypatch.setattr(gemm, "gemm", tuned)
    pairs = [
        [matrix(*each, torch.float16) for each in ((40, 512, "N"), (512, 256, "T"))] for _ in "ab"
    ]
    for (a, b), c in [(pair, gemm.matmul(*pair)) for pair in pairs * 3]:
        torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2**-9, atol=0.01)


def test_a_row_that_ends_within_sixteen_bytes_is_not_stored_by_descriptor():
    a, b, memory = meta(8, 64), meta(64, 80), meta(8, 80)
    assert [is_describable(a, b[:, :N], memory[:, :N]) for N in (70, 72)] == [False, True]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dtype", "layout", "tile"),
    [
        (torch.bfloat16, "NT", (192, 256, 64)),
        (torch.bfloat16, "NT", (176, 256, 64)),
        (torch.bfloat16, "TN", (144, 128, 64, 3)),
        (FP8, "NT", (48, 64, 256)),
        (FP8, "NT", (256, 128, 128)),
    ],
)
def test_each_method_compiles_without_spills(dtype, layout, tile):
    @autotune([config(*tile)])
    def multiply(product, config):
        launch(product, config)

    a, b = (meta(1024, 1024, dtype=dtype) for _ in "ab")
    a, b = (
        each.T if storage == "T" else each for each, storage in zip((a, b), layout, strict=True)
    )
    scales = [meta(1024, dtype=torch.float32) if dtype == FP8 else None] * 2
    product = Product(a, b, meta(1024, 1024), meta(1024), *scales, fast_accum=dtype != FP8)
    (probed,) = multiply.probe(product, target="sm_90")
    assert (probed.status, probed.spills) == ("ok", 0) and "wgmma" in probed.matrix_instruction


def start_for(space, a, b, arch="sm_90"):
    sizes = {"B": 1, "M": len(a), "N": b.shape[1], "K": len(b), "describable": True}
    return space.bind(target_named(arch), {"a": a, "b": b, **sizes}).start


@pytest.mark.parametrize(
    ("shape", "tile"), [((704, 7680, 5120), (176, 256, 1)), ((2560, 1280, 8192), (208, 128, 1))]
)
def test_the_search_starts_from_tiles_that_fill_one_wave(shape, tile):
    M, N, K = shape
    start = start_for(gemm.SPACE, meta(M, K), meta(N, K).T)
    assert (start["BLOCK_M"], start["BLOCK_N"], start["SPLIT_K"]) == tile


def test_it_is_proposed_only_where_it_can_run():
    x, w = meta(512, 4096, dtype=FP8), meta(4096, 4096, dtype=FP8)
    kernels = [
        start_for(scaled_gemm.SPACE, x, b, arch).get("TMA")
        for b, arch in ((w.T, "sm_90"), (w, "sm_90"), (w.T, "sm_100"), (w.T[:, :64], "sm_90"))
    ]
    assert kernels == ["warpgroups", "halves", "halves", None]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("shape", "tile", "is_admitted"),
    [
        ((288, 5376, 21504), (96, 128, 1), False),
        ((288, 5376, 21504), (96, 128, 2), True),
        ((288, 5376, 21504), (96, 256, 1), True),
        ((12, 5376, 4096), (16, 64, 1), False),
        ((12, 8192, 4096), (16, 64, 1), True),
        ((512, 512, 512), (64, 32, 1), True),
    ],
)
def test_the_next_kernel_starts_early_only_where_its_place_matters_little(shape, tile, is_admitted):
    M, N, K = shape
    with CompileOnly(target_named("sm_90")).selected():
        assert admits_next(M, N, 2 * K, *tile) == is_admitted


@pytest.mark.compiles
@pytest.mark.parametrize(("K", "splits"), [(256, 1), (512, 2)])
def test_only_splits_with_work_admit_the_next_kernel_as_their_sum(K, splits):
    knobs = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 256, "SPLIT_K": 4}
    launches, product = [], Product(meta(2**15, K), meta(K, 2**15), meta(2**15, 2**15), None)
    with CompileOnly(target_named("sm_90")).selected(), LAUNCH_RECEIVER.set(launches.append):
        launch(product, triton.Config(knobs))
    assert launches[0].grid[1] == splits
    assert launches[0].arguments["admits_next"] == (splits > 1)
