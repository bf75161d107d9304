import csv
import math

import pytest
import torch
import triton

from autotune import autotune
from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.kernels import gemm_launch as module
from autotune.kernels.gemm import SPACE, gemm, matmul
from autotune.space.domain import to_config
from autotune.targets import target_named
from tests.support import DEVICE, outside_data, stored
from tests.toys import meta

TILE = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 32}


def operands(M, N, K, layout="NT", dtype=torch.bfloat16):
    def matrix(rows, columns, storage):
        if storage == "T":
            return matrix(columns, rows, "N").T
        step = 2 if storage == "S" else 1
        return torch.randn(rows, columns * step, device=DEVICE).to(dtype)[:, ::step]

    return matrix(M, K, layout[0]), matrix(K, N, layout[1])


def assert_right(a, b, c, bias=None):
    expected = a.double() @ b.double() + (0 if bias is None else bias)
    torch.testing.assert_close(c.double(), expected, rtol=2**-7, atol=2**-12 * a.shape[-1] ** 0.5)


def run(a, b, bias=None, **knobs):
    (*batch, M, K), N = a.shape, b.shape[-1]
    c = torch.full((*batch, M, N + 8), float("nan"), dtype=a.dtype, device=DEVICE)[..., :N]
    gemm.fn(a, b, c, bias, math.prod(batch), M, N, K, True, triton.Config(TILE | knobs))
    assert_right(a, b, c, bias)


@pytest.mark.launches
@pytest.mark.parametrize("layout", ["NT", "NN", "TN", "TT", "SS"])
@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ((1, 1, 1), {}),
        ((1, 65, 100), {"SPLIT_K": 3}),
        ((33, 300, 64), {"SPLIT_K": 16, "cache_modifier": ".cg"}),
        ((77, 45, 31), {"GROUP_M": 4}),
        ((130, 45, 70), {"BLOCK_M": 48, "SPLIT_K": 2}),
    ],
)
def test_the_pointer_kernel_is_right_for_any_sizes_and_layout(shape, knobs, layout):
    run(*operands(*shape, layout), **knobs)


@pytest.mark.launches
@pytest.mark.parametrize("store", ["whole", "halves"])
@pytest.mark.parametrize("layout", ["NT", "NN", "TN", "TT"])
def test_the_descriptor_kernel_is_right_for_any_layout(layout, store):
    run(*operands(72, 88, 40, layout, torch.float16), TMA=store, GROUP_M=2)


@pytest.mark.launches
@pytest.mark.parametrize("knobs", [{}, {"SPLIT_K": 3}, {"TMA": "whole"}, {"TMA": "halves"}])
def test_a_bias_is_added_once_on_every_path(knobs):
    a, b = operands(24, 88, 104, dtype=torch.float16)
    run(a, b, 10 * torch.randn(88, device=DEVICE).half(), **knobs)


@pytest.mark.launches
@pytest.mark.parametrize("split", [1, 3])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_batch_may_be_transposed_or_broadcast(monkeypatch, split, is_shared):
    monkeypatch.setattr(module, "current_target", lambda: target_named("gfx942"))
    a = torch.randn(3, 100, 21, device=DEVICE).bfloat16().mT
    b = torch.randn(1 if is_shared else 3, 100, 40, device=DEVICE).bfloat16().expand(3, -1, -1)
    run(a, b, torch.randn(40, device=DEVICE).bfloat16(), SPLIT_K=split)


@pytest.mark.launches
@pytest.mark.parametrize("M", [16, 50, 16 * 9])
def test_the_chiplet_order_visits_every_tile(monkeypatch, M):
    monkeypatch.setattr(module, "current_target", lambda: target_named("gfx942"))
    run(*operands(M, 90, 16), GROUP_M=4)


@pytest.mark.launches
def test_a_first_call_is_tuned_checked_and_stored():
    a, b = operands(5, 33, 70)
    assert_right(a, b, matmul(a, b))
    (record,) = stored()
    assert record.problem.key == {"B": 1, "M": 8, "N": 33, "K": 70}
    assert record.problem.device == current_target().name
    assert "wrong" not in {measurement.status for measurement in record.measurements}
    assert torch.equal(matmul(a[:, :0], b[:0]), a.new_zeros(5, 33))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 4097, 1000), (333, 129, 77)])
def test_winners_at_awkward_sizes_match_a_wider_reference(shape):
    a, b = operands(*shape)
    assert_right(a, b, matmul(a, b))


@pytest.mark.gpu
def test_operands_past_two_to_the_31_elements():
    a, b = operands(2**17 + 16, 16, 2**14, "NT")
    c = a.new_empty(len(a), 16)
    gemm.fn(a, b, c, None, 1, *c.shape, a.shape[1], True, triton.Config(TILE))
    assert_right(a[-32:], b, c[-32:])


def test_bad_operands_are_refused():
    with pytest.raises(InputError, match="cannot multiply"):
        matmul(meta(2, 3), meta(4, 5))
    with pytest.raises(InputError, match="cannot multiply"):
        matmul(meta(2, 2, 3), meta(4, 3, 5))
    with pytest.raises(InputError, match=r"bias must be .* \[5\]"):
        matmul(meta(2, 3), meta(3, 5), bias=meta(2))
    with pytest.raises(InputError, match="bf16"):
        matmul(meta(2, 3), meta(3, 5, dtype=torch.float16))


def lattice_for(arch, M, N, K):
    return SPACE.bind(target_named(arch), {"B": 1, "M": M, "N": N, "K": K, "describable": True})


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "shape", [(1, 128, 16384), (16, 8192, 4096), (64, 256, 7168), (128, 128, 16384), (4096,) * 3]
)
def test_rules_remove_a_third_of_amds_spaces_before_any_compile(arch, shape):
    assert lattice_for(arch, *shape).rule_shares().removed_share >= 1 / 3


def test_no_rule_removes_a_config_that_amd_ships():
    with outside_data("triton/aiter_a16w16_winners.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 110
    names = {f"BLOCK_{size}": f"BLOCK_SIZE_{size}" for size in "MNK"}
    names |= {"GROUP_M": "GROUP_SIZE_M", "SPLIT_K": "NUM_KSPLIT"}
    for row in rows:
        M = 16384 if row["M_bucket"] == "any" else int(row["M_bucket"].removeprefix("M_LEQ_"))
        domain = lattice_for(row["arch"], M, int(row["N"] or 4096), int(row["K"] or 4096))
        cells = {axis: row[names.get(axis, axis)] for axis in domain.axes}
        config = {axis: int(cell) if cell.isdigit() else cell for axis, cell in cells.items()}
        assert domain.find(config) is not None, row


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_each_knob_reaches_amds_backend(arch):
    start = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "matrix_instr_nonkdim": 16}
    moves = [{"matrix_instr_nonkdim": 32}, {"waves_per_eu": 2}, {"cache_modifier": ".cg"}]
    moves += [{"kpack": 2}, {"SPLIT_K": 3}, {"GROUP_M": 4}]
    configs = [triton.Config(start | move, num_stages=2) for move in [{}, *moves]]
    configs += [triton.Config(start, num_stages=1), triton.Config(start, 8, num_stages=2)]
    a, w, c = meta(512, 4096), meta(512, 4096), meta(512, 512)
    probe = autotune(configs)(gemm.fn).probe(a, w.T, c, None, 1, 512, 512, 4096, True, target=arch)
    unchanged = [record.config.kwargs for record in probe if record.status != "ok"]
    assert unchanged == ([start | {"kpack": 2}] if arch == "gfx950" else [])
    assert "16x16" in probe[0].matrix_instruction and "32x32" in probe[1].matrix_instruction


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_80", "sm_90"])
@pytest.mark.parametrize("M", [16, 2048])
def test_the_start_fits_and_uses_matrix_cores_and_the_spaces_own_does_not_spill(arch, M):
    a, w, c = meta(M, 4096), meta(8192, 4096), meta(M, 8192)
    domain = lattice_for(arch, M, 8192, 4096)
    points = dict.fromkeys([domain.start, domain.declared_start])
    kernel = autotune([to_config(point, target_named(arch)) for point in points])(gemm.fn)
    probed = kernel.probe(a, w.T, c, None, 1, M, 8192, 4096, True, target=arch)
    for start in probed:
        assert start.status == "ok" and start.matrix_instruction
        assert start.load_bytes == (None if start.point.get("TMA", "none") != "none" else 16)
    # AMD tuned its configs for another kernel, and some of them spill a little in this one.
    assert probed[-1].spills == 0


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_probe_shows_that_an_odd_K_narrows_the_loads(arch):
    a, w, c = meta(16, 1001), meta(512, 1001), meta(16, 512)
    start = gemm.probe(a, w.T, c, None, 1, 16, 512, 1001, False, target=arch, limit=1)[0]
    assert start.load_bytes == 2


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize("batch", [(), (4,)])
def test_a_bias_and_a_batch_compile(arch, batch):
    a, b, c = (meta(*batch, 512, 512) for _ in "abc")
    sizes = (math.prod(batch), 512, 512, 512, not batch)
    start = gemm.probe(a, b, c, meta(512), *sizes, target=arch, limit=1)[0]
    assert (start.status, start.spills) == ("ok", 0) and start.matrix_instruction
