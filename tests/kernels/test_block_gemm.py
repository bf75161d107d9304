"""The GEMMs whose scales change along K: block-scaled fp8 and MXFP4."""

import csv
import gzip
from functools import partial

import pytest
import torch
import triton

from autotune.device.backend import CompileOnly, current_target
from autotune.errors import InputError
from autotune.inputs.rows import parse_shape
from autotune.jobs.job import TuneOptions
from autotune.jobs.survey import ProbeJob
from autotune.kernels import block_gemm, mxfp4_gemm
from autotune.ops.gemms import LinearLayer
from autotune.targets import target_named
from tests.support import DEVICE, outside_data, stored
from tests.toys import meta

TILE = {"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 128}
PATHS = [{}, {"SWAP": 1, "SPLIT_K": 2, "SCALES_AHEAD": 1}, {"BLOCK_N": 256, "GROUP_M": 2}]


class Product:
    """A layer's operands, which a test may replace."""

    def __init__(self, op, M, N, K, device=DEVICE, dtype=torch.bfloat16, block=(128, 128)):
        self.layer = LinearLayer(op, N, K, device, dtype, block)
        self.x, self.w, self.x_scale, self.w_scale = self.layer.inputs(M)
        self.out = torch.empty(M, N, dtype=dtype, device=device)

    def reference(self):
        return self.layer.reference(inputs(self))


block_fp8 = partial(Product, "block_fp8")


def mxfp4(*sizes):
    if reason := mxfp4_gemm.why_unsupported(current_target()):
        pytest.skip(reason)
    return Product("mxfp4", *sizes, block=(1, 32))


def inputs(operation):
    return operation.x, operation.w, operation.x_scale, operation.w_scale


def launch(operation, knobs):
    config, (M, N) = triton.Config(TILE | knobs, num_stages=2), operation.out.shape
    tensors, width = (*inputs(operation), operation.out.fill_(torch.nan)), operation.x.shape[1]
    if operation.layer.op == "block_fp8":
        block_gemm.block_gemm.fn(*tensors, M, N, width, *operation.layer.block, config)
    else:
        mxfp4_gemm.mxfp4_gemm.fn(*tensors, M, N, 2 * width, config)


def is_close(result, expected):
    return torch.allclose(result.float(), expected, rtol=2**-7, atol=2**-8 * expected.std().item())


@pytest.mark.launches
@pytest.mark.parametrize("knobs", PATHS)
@pytest.mark.parametrize("sizes", [(21, 140, 300), (1, 64, 256)])
def test_every_path_is_right(knobs, sizes):
    for operation in (block_fp8(*sizes), mxfp4(*sizes)):
        launch(operation, knobs)
        assert is_close(operation.out, operation.reference())


@pytest.mark.launches
@pytest.mark.parametrize(("block", "step"), [((1, 64), 64), ((48, 96), 32), ((128, 256), 128)])
def test_any_block_and_any_layout_is_right(block, step):
    operation = block_fp8(20, 100, 300, DEVICE, torch.float16, block)
    for name in ("w", "x_scale", "w_scale", "out"):
        setattr(operation, name, getattr(operation, name).T.contiguous().T)
    launch(operation, {"BLOCK_K": step, "SPLIT_K": 3})
    assert is_close(operation.out, operation.reference())


@pytest.mark.launches
@pytest.mark.parametrize("name", ["x_scale", "w_scale"])
def test_a_misread_scale_fails_the_check(name):
    torch.manual_seed(0)
    for operation in (block_fp8(4, 256, 512), mxfp4(4, 64, 256)):
        right = operation.reference()
        setattr(operation, name, getattr(operation, name).roll(1, 1))
        assert (operation.reference() - right).norm() > right.norm() / 4


@pytest.mark.launches
def test_a_first_call_is_tuned_checked_and_stored():
    fp8, fp4 = block_fp8(5, 15, 100), mxfp4(5, 15, 100)
    assert is_close(block_gemm.block_matmul(*inputs(fp8)), fp8.reference())
    types = 2 * [torch.float4_e2m1fn_x2] + 2 * [torch.float8_e8m0fnu]
    typed = map(torch.Tensor.view, inputs(fp4), types)
    assert is_close(mxfp4_gemm.mxfp4_matmul(*typed), fp4.reference())
    assert [record.problem.key["M"] for record in stored()] == [8, 8]
    assert "wrong" not in {each.status for record in stored() for each in record.measurements}


@pytest.mark.launches
@pytest.mark.parametrize("sizes", [(0, 8, 64), (8, 0, 64), (8, 8, 0)])
def test_an_empty_product_is_zeros(sizes):
    fp8, fp4 = block_fp8(*sizes), mxfp4(*sizes)
    for result in (block_gemm.block_matmul(*inputs(fp8)), mxfp4_gemm.mxfp4_matmul(*inputs(fp4))):
        assert result.shape == sizes[:2] and not result.any()


@pytest.mark.gpu
@pytest.mark.parametrize("make", [block_fp8, mxfp4])
def test_offsets_may_pass_32_bits(make):
    operation = make(3, 64, 512)
    wide = torch.empty(3, 2**30 + 2**20, dtype=operation.x.dtype, device=DEVICE)
    operation.x = wide[:, : operation.x.shape[1]].copy_(operation.x)
    launch(operation, {"SPLIT_K": 2})
    assert is_close(operation.out, operation.reference())


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": meta(4, 256)}, "operands must be torch.float8_e4m3fnuz or"),
        ({"w_scale": meta(2, 1, dtype=torch.float32)}, r"w_scale must be torch.float32 \[1, 2\]"),
        ({"x": meta(4, 250, dtype=torch.float8_e4m3fnuz)}, "cannot multiply"),
        ({"block": (128, 48)}, "multiple of 32"),
        ({"out_dtype": torch.int32}, "out_dtype"),
    ],
)
def test_bad_operands_are_refused(change, message):
    with CompileOnly(target_named("gfx942")).selected(), pytest.raises(InputError, match=message):
        given = inputs(block_fp8(4, 8, 256, "meta"))
        block_gemm.block_matmul(
            **dict(zip(("x", "w", "x_scale", "w_scale"), given, strict=True)) | change
        )


def start_of(kernel, M, arch):
    shape = parse_shape(f"{M}x8192x4096")
    [(_, probe)] = ProbeJob(kernel, TuneOptions(target=target_named(arch)), limit=1).run(shape)
    return probe[0]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("kernel", "arch", "instruction"),
    [
        ("block_gemm", "gfx942", "fp8_fp8"),
        ("block_gemm", "gfx950", "f8f6f4"),
        ("block_gemm", "sm_90", "e4m3"),
        ("mxfp4_gemm", "gfx950", "v_mfma_scale_"),
    ],
)
@pytest.mark.parametrize("M", [1, 2048])
def test_every_start_config_multiplies_in_its_own_type(kernel, arch, instruction, M):
    start = start_of(kernel, M, arch)
    assert start.status == "ok" and instruction in start.matrix_instruction
    # AMD's large tiles fill every register, so a few spill with one Triton or another.
    assert start.spills <= (64 if M > 1 and arch.startswith("gfx") else 0)


@pytest.mark.compiles
def test_mxfp4_is_emulated_on_hopper_and_refused_on_gfx942():
    assert start_of("mxfp4_gemm", 1, "sm_90").scaled_dot == "emulated"
    with pytest.raises(InputError, match="gfx942 has no MXFP4 instructions"):
        start_of("mxfp4_gemm", 1, "gfx942")


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("a8w8_blockscale", block_gemm), ("afp4wfp4", mxfp4_gemm)]
)
def test_the_space_holds_amds_published_winners(dtype, kernel):
    with gzip.open(outside_data("serving/amd_gemm_winners.csv.gz"), "rt") as file:
        rows = [r for r in csv.DictReader(file) if (r["dtype"], r["preshuffled"]) == (dtype, "0")]

    def is_held(row):
        sizes = {name: int(row[name] or 4096) for name in "MNK"} | {"block_n": 128, "block_k": 128}
        domain = kernel.SPACE.bind(target_named(row["device"]), sizes, ())
        cells = {name.replace("_SIZE", ""): cell for name, cell in row.items()}
        cells["SPLIT_K"] = row["NUM_KSPLIT"]
        config = {a: int(c) if c.isdigit() else c for a in domain.axes if (c := cells[a])}
        return domain.find(domain.start.data | {"cache_modifier": ""} | config) is not None

    assert sum(map(is_held, rows)) >= 0.95 * len(rows) > 0
