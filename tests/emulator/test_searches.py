"""Whole searches on AMD code that really computes. Only the times are dictated."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, Budget, Space, autotune
from autotune.errors import TuningError
from autotune.inputs.gemm import torch_gemm
from autotune.kernels import gemm, scaled_gemm
from autotune.ops.gemms import OPERATIONS, scaled_as_logged
from autotune.runtime.decorator import TunedFunction
from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.emulator.bundled import ARCHES
from tests.emulator.errors import Unsupported
from tests.emulator.results import difference
from tests.support import Clock, stored, write
from tests.toys import blocks, double, over, plain_gemm

pytestmark = pytest.mark.compiles


@pytest.fixture(params=ARCHES)
def gpu(request):
    torch.manual_seed(0)
    with (backend := Emulator(target_named(request.param))).selected():
        yield backend


def statuses(knob):
    return {each.config[knob]: each.status for each in stored()[0].measurements}


def search_afresh(monkeypatch, module, name, clock, configs):
    """Give a bundled kernel a tuner that has seen no calls, with a clock and a small budget."""
    tunable = getattr(module, name).tunable.with_options(budget=Budget(configs), **clock.options)
    monkeypatch.setattr(module, name, TunedFunction(tunable))


def search_plain_gemm(clock, space):
    """The result, and what it should be."""
    a, b = (torch.randn(rows, 80).half() for rows in (35, 48))
    c = torch.zeros(35, 48)
    kernel = autotune(space=space, **clock.options)(plain_gemm)
    kernel[lambda meta: (triton.cdiv(35, meta["BM"]), triton.cdiv(48, meta["BN"]))](
        a, b, c, 35, 48, 80
    )
    return c, a.float() @ b.float().T


def test_a_search_of_the_bundled_gemm_is_checked_stored_and_served(gpu, monkeypatch):
    def multiply_with(clock):
        search_afresh(monkeypatch, gemm, "gemm", clock, configs=4)
        operation = OPERATIONS["gemm"](9, 48, 112, "cpu", bias=True)
        assert difference(operation.arms["triton"](), operation) is None
        return gemm.gemm.best_config.all_kwargs()

    def cost(config):
        return 100 + config["BLOCK_M"] * config["BLOCK_N"] * config["BLOCK_K"]

    winner = multiply_with(Clock(cost))
    tried = [each for each in stored()[0].measurements if each.status != "duplicate"]
    assert {each.status for each in tried} == {"ok"}
    timed = [each.config for each in tried]
    assert cost(winner) == min(map(cost, timed)) < max(map(cost, timed))
    assert multiply_with(Clock(None)) == winner


@pytest.mark.parametrize("reference", [None, lambda x: {"y": 2 * x}], ids=["vote", "reference"])
def test_the_fastest_configs_lose_if_their_code_is_wrong(gpu, reference):
    faults = [triton.Config({"BLOCK": 512, "FAULT": each}) for each in ("edge", "skip", "nan")]
    right = blocks(64, 128, 256, FAULT="")
    kernel = autotune(faults + right, reference=reference, **Clock().options)(double)
    x, y = torch.rand(300) + 1, torch.zeros(300)
    with pytest.warns(AutotuneWarning, match="3 wrong config"):
        kernel[over(300)](x, y, 300)
    assert statuses("FAULT") == {"edge": "wrong", "skip": "wrong", "nan": "wrong", "": "ok"}
    assert kernel.best_config.kwargs["BLOCK"] == 256 and torch.equal(y, 2 * x)


@pytest.mark.parametrize("arch", ARCHES)
def test_a_miscompiled_config_loses_the_vote(arch):
    def drop_a_large_product(assembly):
        return assembly.replace("v_mfma_f32_32x32", "s_nop 0 ;", 1)

    space = Space(
        {
            "BM": [16, 32, 64, 128],
            "BN": 32,
            "BK": 32,
            "num_warps": 1,
            "matrix_instr_nonkdim": [16, 32],
        },
        constraints=["(matrix_instr_nonkdim == 32) == (BM == 128)"],
    )
    clock = Clock(lambda arguments: 1 / arguments["BM"])
    emulator = Emulator(target_named(arch), drop_a_large_product)
    with emulator.selected(), pytest.warns(AutotuneWarning, match="1 wrong config"):
        result, expected = search_plain_gemm(clock, space)
    assert statuses("BM") == {16: "ok", 32: "ok", 64: "ok", 128: "wrong"}
    torch.testing.assert_close(result, expected)


def test_mixed_fp8_formats_on_gfx942_are_right_or_refused(monkeypatch):
    """Triton 3.6 swaps the factors of the matrix instruction, and not their formats."""
    monkeypatch.setattr(scaled_gemm, "refuse_miscompiled", lambda a, b: None)
    search_afresh(monkeypatch, scaled_gemm, "scaled_gemm", Clock(lambda config: 1), configs=2)
    with Emulator(target_named("gfx942")).selected():
        types = scaled_gemm.fp8_dtypes(), torch.bfloat16
        operation = scaled_as_logged(torch_gemm(9, 16, 128), "cpu", *types)
        multiply = operation.arms["triton"]
        if triton.__version__.startswith("3.6."):
            with pytest.raises(TuningError, match="wrong"):
                multiply()
        else:
            assert difference(multiply(), operation) is None


@triton.jit
def unmasked_double(x, y, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, 2 * tl.load(x + offsets))


@pytest.mark.filterwarnings("ignore::autotune.errors.AutotuneWarning")
def test_a_config_that_leaves_its_tensors_fails_to_launch(gpu):
    kernel = autotune(blocks(64, 128, 256), **Clock().options)(unmasked_double)
    x, y = torch.rand(384), torch.zeros(384)
    kernel[over(384)](x, y)
    assert statuses("BLOCK") == {64: "ok", 128: "ok", 256: "launch_error"}
    assert kernel.best_config.kwargs["BLOCK"] == 128 and torch.equal(y, 2 * x)


def test_an_unknown_instruction_ends_the_search_and_is_blamed_on_no_config():
    def add_an_instruction(assembly):
        return assembly.replace("s_endpgm", "v_unheard_of v0\ns_endpgm")

    kernel = autotune(blocks(64, 128), **Clock().options)(double)
    emulator = Emulator(target_named("gfx942"), add_an_instruction)
    with emulator.selected(), pytest.raises(Unsupported, match="lacks v_unheard_of") as caught:
        kernel[over(100)](torch.rand(100), torch.zeros(100), 100)
    assert isinstance(caught.value, pytest.fail.Exception)
    assert not [each for record in stored() for each in record.measurements]


def test_check_runs_amd_code_and_finds_the_one_wrong_config(gpu, cli):
    workload = """
        import torch
        from autotune import autotune
        from tests.toys import blocks, double, over

        def run(n):
            configs = blocks(64, 128, 256) + blocks(512, FAULT="edge")
            x = torch.rand(n)
            autotune(configs, ["n"])(double)[over(n)](x, torch.zeros(n), n)
            return lambda: 2 * x
    """
    write(Path("edge.py"), workload)
    out = cli("check", "edge.py:run", "n=300", "--exact", "--no-isolate", "--json", status=1).out
    assert [failure["config"]["BLOCK"] for failure in json.loads(out)] == [512]
