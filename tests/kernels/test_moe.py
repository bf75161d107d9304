import pytest
import torch
import triton

from autotune.checking.closeness import mismatches
from autotune.errors import InputError
from autotune.kernels import moe
from autotune.ops.moe import OPERATIONS, MoeLayer, random_routing, random_weights
from tests.support import DEVICE

CONFIG = triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 64}, num_stages=2)


@pytest.fixture
def untuned(monkeypatch):
    function = moe.moe.fn
    monkeypatch.setattr(moe, "moe", lambda *arguments: function(*arguments, config=CONFIG))


def test_the_reference_is_the_sum_over_each_tokens_experts():
    x, (weights, ids) = torch.randn(5, 8), random_routing(5, 3, 2, "cpu")
    w1, w2 = (random_weights(s, torch.float32, "cpu").values for s in ((3, 12, 8), (3, 8, 6)))
    gate, up = torch.einsum("mk,mtnk->mtn", x, w1[ids]).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    expected = torch.einsum("mtn,mtkn,mt->mk", hidden, w2[ids], weights)
    torch.testing.assert_close(moe.moe_reference(x, w1, w2, None, None, weights, ids), expected)


def test_the_reference_of_ungated_experts_squares_a_relu():
    layer = MoeLayer(3, 24, 16, 2, 3, "cpu", torch.float32, None, is_gated=False)
    x, w1, w2, [(weights, ids)] = inputs = layer.inputs(50, [0.0])
    hidden = torch.einsum("mk,mtnk->mtn", x, w1.values[ids]).relu().square()
    expected = torch.einsum("mtn,mtkn,mt->mk", hidden, w2.values[ids], weights)
    torch.testing.assert_close(layer.reference(inputs), expected)


@pytest.mark.launches
@pytest.mark.parametrize("kind", OPERATIONS)
def test_ragged_sizes_an_idle_expert_and_another_gpus(kind, untuned):
    layer = OPERATIONS[kind](M=21, E=5, N=136, K=200, topk=2, device=DEVICE)
    ids = layer.arms["triton"].args[4]
    ids[:, 0], ids[:, 1] = 3, torch.tensor([0, 4, -1, 7, 1, 4, 0] * 3)
    assert not mismatches(layer.arms["triton"](), layer.reference(), moe.TOLERANCE).any()


@pytest.mark.launches
@pytest.mark.parametrize(
    ("dtype", "E", "expert"),
    [
        (torch.uint8, 256, 255),
        (torch.uint8, 300, 7),
        (torch.int8, 128, 127),
        (torch.int8, 200, 100),
        (torch.int8, 200, -100),
        (torch.int16, 4, 3),
        (torch.uint16, 4, 3),
    ],
)
def test_ids_of_a_narrow_type_reach_their_expert(dtype, E, expert, untuned):
    layer = OPERATIONS["moe"](M=1, E=E, N=16, K=32, topk=1, device=DEVICE)
    *operands, ids, _, _ = layer.arms["triton"].args
    result = moe.fused_experts(*operands, ids.fill_(expert).to(dtype))
    assert not mismatches(result, layer.reference(), moe.TOLERANCE).any()


@pytest.mark.launches
def test_torchs_grouped_gemm_computes_the_same():
    layer = OPERATIONS["moe"](M=9, E=4, N=32, K=64, topk=2, device=DEVICE)
    assert not mismatches(layer.arms["library"](), layer.reference(), moe.TOLERANCE).any()


def test_only_the_experts_with_tokens_count_as_read():
    work = moe.work(torch.empty(0, dtype=torch.bfloat16), torch.tensor([0, 0, 5, 5, 6]), N=8, K=16)
    assert (work.flops, work.bytes) == (6 * 6 * 8 * 16, 2 * 3 * 8 * 16 * 2)


def test_bad_operands_are_named():
    layer = OPERATIONS["moe"](M=2, E=2, N=8, K=16, topk=1, device="cpu")
    x, w1, w2, *routing, _, _ = layer.arms["triton"].args
    with pytest.raises(InputError, match="the shapes must be"):
        moe.fused_experts(x, w2, w1, *routing)
    with pytest.raises(InputError, match=r"without scales are .*bfloat16"):
        moe.fused_experts(x, w1.half(), w2, *routing)
    assert moe.fused_experts(x[:0], w1, w2, *(each[:0] for each in routing)).shape == (0, 16)


@pytest.mark.compiles
@pytest.mark.parametrize(("kernel", "target"), [("moe", "gfx942"), ("block_moe", "gfx950")])
def test_the_start_compiles_for_amd(cli, kernel, target):
    shape = "M=64,E=128,N=768,K=2048,topk=8"
    [probe] = cli.json("probe", kernel, shape, "--target", target, "--limit", 1)
    [start] = probe["configs"]
    assert (start["status"], start["spills"]) == ("ok", 0)
    assert start["matrix_instruction"].startswith("v_mfma")
