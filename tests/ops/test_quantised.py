"""fp8 and MX problems, from logs, lists and models to the operations that compute them."""

import json
from pathlib import Path

import pytest
import torch

from autotune.device.backend import CompileOnly
from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import demands_from
from autotune.ops.gemms import Inexpressible, operation_for
from autotune.targets import target_named
from tests.inputs.test_models import LLAMA_8B
from tests.support import DEVICE, outside_data, write

FP8 = {"a_type": "fp8", "b_type": "fp8", "scaleA": 1, "scaleB": 1}
FP4 = {"a_type": "f4_r", "b_type": "f4_r", "scaleA": 3, "scaleB": 3}


def on(arch, gemm):
    with CompileOnly(target_named(arch)).selected():
        return operation_for(gemm, "meta")


@pytest.mark.compiles
def test_a_real_log_keeps_its_types_and_bias():
    log = outside_data("hipblaslt/logs/mask32_fp8_bias-and-mixed.log")
    biased, mixed = (on("gfx942", demand.gemm) for demand in demands_from([str(log)], None, None))
    (*_, out, bias, _, _), (x, w, *_, no_bias, _, _) = (
        operation.arms["triton"].args for operation in (biased, mixed)
    )
    assert (bias.shape, out.dtype, no_bias) == ((4096,), torch.float16, None)
    assert (x.dtype, w.dtype) == (torch.float8_e5m2fnuz, torch.float8_e4m3fnuz)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("arch", "options", "cause"),
    [
        ("gfx942", FP4, "gfx942 has no MXFP4"),
        ("gfx950", FP4 | {"scaleA": 1001}, "modes 1001 and 3"),
        ("gfx950", FP4 | {"bias_vector": True}, "take no bias"),
        ("gfx950", FP8 | {"scaleA": 3, "scaleB": 3}, "takes f8->bf16 with scales of modes 3"),
        ("gfx950", FP8 | {"a_type": "f8_fnuz_r"}, "no kernel for this GPU"),
        ("gfx950", FP8 | {"d_type": "fp8"}, "write no f8_r"),
        ("gfx950", FP8 | {"scaleD": 1}, "a scaled result"),
        ("gfx950", FP8 | {"activation_type": "gelu"}, "gelu"),
        ("gfx950", FP8 | {"bias_vector": True, "bias_type": "fp32"}, "its bias is f32_r"),
        ("gfx950", FP8 | {"lda": 128}, "no slices"),
    ],
)
def test_a_quantised_gemm_is_never_compared_as_another(arch, options, cause):
    with pytest.raises(Inexpressible, match=cause):
        on(arch, torch_gemm(4, 32, 64, **options))


@pytest.mark.launches
def test_each_kind_is_tuned_checked_and_timed(cli, timed_once):
    N = 128 if DEVICE == "cuda" else 16  # cuBLAS takes only whole blocks.
    shapes = "name,M,N,K,quant,bias\na,16,32,64,fp8,1\nb,16,32,64,fp8_row,\n"
    write(Path("shapes.csv"), shapes + f"c,16,{N},{4 * N},fp8_128x128,\nd,16,32,128,mxfp4,\n")
    rows = cli.json("compare", "shapes.csv", "--budget", 1, "--no-isolate")
    for row in rows:
        assert row["triton_us"] > 0 or "no MXFP4" in row["notes"][0]
        assert row["status"] == ("compared" if row["library_us"] else "inexpressible")
    assert DEVICE != "cuda" or rows[0]["status"] == rows[1]["status"] == "compared"
    assert cli.json("report")["comparisons"] == 4


def listed(cli, quantisation, *options):
    config = LLAMA_8B | {"attention_bias": True, "quantization_config": quantisation}
    Path("config.json").write_text(json.dumps(config))
    return cli("problems", "config.json", "--batch", 16, *options)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("quantisation", "details"),
    [
        ({"quant_method": "fp8"}, "f8->bf16 bias scales"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "f8->bf16 128x128 scales"),
        (compressed(type="float", num_bits=4, group_size=32), "f4->bf16 MX"),
        (compressed(type="int", strategy="channel"), "i8->i32"),
    ],
)
def test_a_quantised_model_lists_its_own_types(cli, quantisation, details):
    shown = listed(cli, quantisation)
    assert f"qkv_proj {details}" in shown.out and "lm_head bf16" in shown.out


def test_layers_that_stay_in_16_bits_are_counted_apart(cli):
    quantisation = compressed(type="float", strategy="channel") | {"ignore": ["model.layers.0"]}
    rows = json.loads(listed(cli, quantisation, "--json").out)
    down = [(r["count"], r["a_type"], r["scaleA"]) for r in rows if r["name"] == "down_proj"]
    assert down == [(31, "f8_r", 2), (1, "bf16_r", 0)]
    assert "f8" not in listed(cli, quantisation, "--dtype", "bf16").out


@pytest.mark.filterwarnings("default::autotune.AutotuneWarning")
def test_weights_that_no_library_reads_are_named(cli):
    shown = listed(cli, {"quant_method": "awq", "bits": 4})
    assert "int4 weights" in shown.err and "qkv_proj bf16" in shown.out


def test_the_top_races_go_to_gemms_that_can_be_deployed(cli, bench):
    shapes = "M=16,N=128,K=128,quant=fp8_128x128,count=9", "M=16,N=256,K=128"
    assert [row["count"] for row in cli.json("race", *shapes, "--top", 1)] == [1]


def test_block_scales_are_not_raced_as_another_gemm(cli, bench):
    (row,) = cli.json("race", "M=16,N=128,K=128,quant=fp8_128x128")
    assert row["decision"] == "nothing to deploy" and "scales for blocks" in row["notes"][0]
