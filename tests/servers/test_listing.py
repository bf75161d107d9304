import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune.servers.listing import SERVERS
from autotune.servers.server import Server, TunedFile
from tests.inputs.test_model_families import DEEPSEEK_V4, NEMOTRON, QWEN3_5
from tests.inputs.test_models import LLAMA_8B
from tests.support import outside_data

pytestmark = pytest.mark.filterwarnings("default::autotune.AutotuneWarning")

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GLM = LLAMA_8B | {"model_type": "glm4_moe", "n_routed_experts": 128, "n_shared_experts": 1}
GLM |= {"moe_intermediate_size": 1408, "num_experts_per_tok": 8, "first_k_dense_replace": 1}


def run(cli, config, *options, status=0):
    Path("config.json").write_text(json.dumps(config))
    return cli("model", "config.json", "--list", *options, status=status)


def files(cli, config, *options, quantised=None, op=None):
    out = run(cli, config | {"quantization_config": quantised}, "--json", *options).out
    return [row for row in json.loads(out) if op in (None, row["op"])]


def compressed(kind, bits, inputs, strategy="channel"):
    tensors = {"type": kind, "num_bits": bits, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": tensors, "input_activations": inputs and tensors}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def test_published_models_give_the_names_of_the_files_that_are_shipped_for_them(cli):
    models = json.loads(outside_data("serving/models.json").read_text())
    cases = [(model["config"], case) for model in models for case in (model, *model["variants"])]
    assert len(cases) > 10
    for config, case in cases:
        server, shipped = case.get("engine", "vllm"), case["moe_file"] or {}
        device = shipped.get("name", "").partition("device_name=")[2].split(",")[0]
        options = ["--for", server, "--tp", case["tp"], *["--ep"] * (case["ep"] > 1)]
        options += ["--device-name", device.removesuffix(".json")]
        rows = json.loads(run(cli, config, "--json", *options).out)
        dense = sorted([row["N"], row["K"]] for row in rows if row["op"] == "block_fp8")
        assert dense == sorted(case["block_fp8"] + case["block_fp8_unconfirmed"])
        moe = [row for row in rows if row["op"] == "moe"]
        assert [{key: row[key] for key in case["moe"]} for row in moe] == [case["moe"]] * bool(
            shipped
        )
        assert shipped.get("engine") != server or moe[0]["file"] == shipped["name"]


@pytest.mark.parametrize(
    ("server", "options", "quantised", "name"),
    [
        ("vllm", [], None, "E=128,N=704,device_name=NVIDIA_H200"),
        ("vllm", ["--ep"], compressed("int", 8, True), "E=64,N=1408,device_name=NVIDIA_H200"),
        (
            "vllm",
            [],
            BLOCK_FP8,
            "E=128,N=704,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[64,64]",
        ),
        (
            "sglang",
            ["--ep"],
            BLOCK_FP8,
            "E=64,N=1408,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 128]",
        ),
        (
            "sglang",
            [],
            BLOCK_FP8,
            "E=129,N=704,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[64, 128]",
        ),
        (
            "sglang",
            [],
            compressed("float", 8, True),
            "E=129,N=704,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,per_channel_quant=True",
        ),
        (
            "sglang",
            [],
            compressed("int", 4, None, "group") | {"ignore": ["re:.*shared.*"]},
            "E=128,N=352,device_name=NVIDIA_H200_NVL,dtype=int4_w4a16",
        ),
    ],
)
def test_each_server_names_the_experts_file_in_its_own_way(cli, server, options, quantised, name):
    options = ["--for", server, "--tp", 2, "--device-name", "NVIDIA H200 NVL", *options]
    [row] = files(cli, GLM, *options, quantised=quantised, op="moe")
    assert (row["file"], row["K"]) == (f"{name}.json", 4096)


@pytest.mark.parametrize(
    ("ignored", "has_attention"),
    [
        (["self_attn"], False),
        (["model.layers.*.self_attn"], False),
        (["re:.*self_attn.*"], False),
        (
            [
                f"model.language_model.layers.{n}.self_attn.{x}_proj"
                for n in range(32)
                for x in "qo"
            ],
            False,
        ),
        (["model.layers.0.self_attn", "mlp.gate", "vision_model.layers.*.self_attn"], True),
    ],
)
def test_modules_that_stay_unquantised_need_no_file(cli, ignored, has_attention):
    rows = files(cli, LLAMA_8B, quantised=BLOCK_FP8 | {"modules_to_not_convert": ignored})
    expected = ["qkv_proj", "o_proj"] * has_attention + ["gate_up_proj", "down_proj"]
    assert {name for row in rows for name in row["projections"]} == {*expected}


def modelopt(algorithm, **more):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **more}}


def mixed(name):
    return modelopt("MIXED_PRECISION", quantized_layers={name: {"quant_algo": "FP8"}})


@pytest.mark.parametrize(
    ("name", "content", "dtypes"),
    [
        ("hf_quant_config", modelopt("FP8"), ["fp8_w8a8"]),
        ("hf_quant_config", modelopt("NVFP4"), []),
        ("hf_quant_config", modelopt("NVFP4", exclude_modules=["backbone.layers.1*"]), [None]),
        (
            "hf_quant_config",
            mixed("backbone.layers.3.mixer.experts.0.down_proj"),
            [None, "fp8_w8a8"],
        ),
        ("quantize_config", {"bits": 8, "group_size": 64}, ["int8_w8a16"]),
        ("quant_config", {"w_bit": 4, "zero_point": True}, ["int4_w4a16"]),
    ],
)
def test_quantisation_is_read_from_a_side_file(cli, name, content, dtypes):
    Path(f"{name}.json").write_text(json.dumps(content))
    assert [row["dtype"] for row in files(cli, NEMOTRON)] == dtypes


@pytest.mark.parametrize("name", ["quant_config", "quantize_config"])
def test_awqs_side_file_gives_its_groups_and_zero_points(cli, name):
    Path(f"{name}.json").write_text('{"w_bit": 4, "q_group_size": 64, "zero_point": true}')
    [scheme] = (row["mixture"]["scheme"] for row in files(cli, NEMOTRON))
    assert (scheme["group_size"], scheme["has_zero_points"]) == (64, True)


def test_float32_experts_have_a_file_of_their_own_only_in_a_log(cli):
    [row] = files(cli, NEMOTRON | {"torch_dtype": "float32"})
    assert (row["dtype"], row["activations"]) == (None, "bfloat16")
    name = "E=8,N=64,device_name=X,dtype=float32.json"
    Path("serve.log").write_text(f"Using default MoE config. Config file not found at /a/{name}")
    [row] = cli.json("model", "serve.log", "--list")
    assert (row["file"], row["activations"]) == (name, "float32")


@pytest.mark.parametrize("text", ["{", "[]", '{"quantization": 1}', "{}"])
def test_a_damaged_side_file_is_refused(cli, text):
    Path("hf_quant_config.json").write_text(text)
    assert "hf_quant_config.json" in run(cli, NEMOTRON, status=2).err


def test_quantisation_is_read_from_fields_outside_its_own(cli):
    assert files(cli, LLAMA_8B | {"compression_config": BLOCK_FP8, "expert_dtype": ["fp8"]})
    assert not files(cli, DEEPSEEK_V4, quantised=BLOCK_FP8, op="moe")
    assert files(cli, DEEPSEEK_V4 | {"expert_dtype": "fp8"}, quantised=BLOCK_FP8, op="moe")


@pytest.mark.parametrize(
    ("gpu", "is_apart"), [("AMD_Instinct_MI300X", True), ("NVIDIA_B200", False)]
)
def test_sglang_may_keep_the_indexers_keys_apart(cli, gpu, is_apart):
    config = {"model_type": "glm_moe_dsa", "num_hidden_layers": 1, "indexer_rope_interleave": True}
    rows = files(cli, config, "--for", "sglang", "--device-name", gpu, quantised=BLOCK_FP8)
    assert ((128, 6144) in [(row["N"], row["K"]) for row in rows]) == is_apart


@pytest.mark.parametrize(
    ("server", "gpu", "variables", "expected"),
    [
        ("vllm", "MI300X", "", {"moe": "yes", "block_fp8": "yes"}),
        ("vllm", "MI300X", "VLLM_ROCM_USE_AITER=1", {"moe": "no", "block_fp8": "no"}),
        (
            "vllm",
            "MI300X",
            "VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_MOE=0",
            {"moe": "yes", "block_fp8": "no"},
        ),
        ("vllm", "NVIDIA_H200", "VLLM_ROCM_USE_AITER=1", {"moe": "maybe", "block_fp8": "maybe"}),
        ("vllm", "NVIDIA_H200", "VLLM_BATCH_INVARIANT=1", {"moe": "no", "block_fp8": "no"}),
        ("vllm", "gfx1250", "", {"moe": "yes", "block_fp8": "no"}),
        ("sglang", "MI300X", "SGLANG_USE_AITER=on", {"moe": "no", "block_fp8": "no"}),
        ("aiter", "MI300X", "", {"gemm": "no", "block_fp8": "no"}),
        ("aiter", "MI355X", "", {"gemm": "no", "block_fp8": "maybe"}),
    ],
)
def test_the_list_says_which_files_are_read(cli, monkeypatch, server, gpu, variables, expected):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    config = GLM | {"num_hidden_layers": 2}
    rows = files(cli, config, "--for", server, "--device-name", gpu, quantised=BLOCK_FP8)
    assert {row["op"]: row["read"] for row in rows} == expected
    assert "backend triton" not in str(rows) or "NVIDIA" in gpu


def test_aiter_has_a_file_for_each_dense_shape_and_dtype(cli):
    quark = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
    options = ["--for", "aiter", "--device-name", "AMD Instinct MI355X"]
    rows = files(cli, LLAMA_8B, *options, quantised=quark | {"exclude": ["*mlp*"]})
    assert [row["op"] for row in rows] == ["mxfp4"] * 2 + ["gemm"] * 3
    assert [rows[0]["file"], rows[-1]["file"]] == [
        "gfx950/triton/gemm/gemm_afp4wfp4/GEMM-AFP4WFP4-N=6144-K=4096.json",
        "gfx950/triton/gemm/gemm_a16w16/GEMM-A16W16-N=128256-K=4096.json",
    ]


def test_a_server_is_listed_once_it_is_registered(cli, monkeypatch):
    class Tiny(Server):
        def caveat(self, file, gpu):
            return None

        def files(self, model, device):
            for name, N, K, *_ in model.projections:
                yield TunedFile("gemm", f"{device}-{N}x{K}.json", N, K, projections=(name,))

    monkeypatch.setitem(SERVERS, "tiny", Tiny())
    assert files(cli, LLAMA_8B, "--for", "tiny")[0]["file"] == "<device>-6144x4096.json"


def test_sglangs_folder_has_only_the_numbers_of_a_triton_version(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0+rocm7.2.gitab12")
    adapter = SimpleNamespace(file=TunedFile("moe", "E=2.json", 1, 1))
    assert SERVERS["sglang"].adapters["moe"].path(adapter) == "configs/triton_3_6_0/E=2.json"


def test_what_no_file_would_help_is_said(cli):
    assert "reads no tuned file" in run(cli, LLAMA_8B).out
    out, err = run(cli, QWEN3_5 | {"quantization_config": {"quant_method": "mxfp4"}})
    assert "mxfp4 experts are left out" in err and "E=" not in out


def test_a_log_names_the_files_that_its_server_missed(cli):
    moe = "E=8,N=1792,device_name=AMD_Instinct_MI300X"
    dense = "N=2112,K=7168,device_name=,dtype=fp8_w8a8,block_shape=[128, 128].json"
    missed = "config. Performance might be sub-optimal! Config file not found at"
    Path("serve.log").write_text(
        "{'args': 1}\n"
        f"\x1b[33mWARNING\x1b[0m Using default MoE {missed} /a/{moe}.json, /b/{moe}.json\n"
        f"[TP1] Using default MoE kernel {missed} /c/{moe}_down.json, you can create them\n"
        f"[TP0] Using default W8A8 Block FP8 kernel {missed} /d/{dense}\n"
        "Using configuration from /e/E=16,N=64,device_name=X.json for MoE layer.\n"
    )
    rows = cli.json("model", "serve.log", "--list")
    assert [(row["op"], row["E"], row["N"], row["K"], row["file"]) for row in rows] == [
        ("moe", 8, 1792, None, f"{moe}.json"),
        ("block_fp8", None, 2112, 7168, dense),
    ]
    Path("serve.log").write_text("INFO: ready: all is well\n" * 400_000)
    assert "no log with a line" in cli("model", "serve.log", "--list", status=2).err


AITER_LOG = """\
[aiter] shape is M:24, N:2560, K:5120, not found tuned config in /a/a8w8_blockscale_tuned_gemm.csv, will use default config!
[aiter] shape is M:48, N:1280, K:5120 dtype='torch.float16' otype='torch.float32' bias=True, scaleAB=False, bpreshuffle=False, not found tuned config in /a/bf16_tuned_gemm.csv, will use default config!
[aiter] shape is M:8, N:64, K:256, q_dtype_w:torch.int8, not found tuned config in /a/a8w8_tuned_gemm.csv, will use default config!
[aiter] shape is B:16, M:4, N:64, K:128, not found tuned config in CKGEMM, will use default config!
[aiter] [fused_moe] using 2stage default for (256, 16, 7168, 256, 257, 9)
"""  # noqa: E501
UNTUNABLE_LOG = """\
Using default Mamba SSU config. Config file not found at /a/headdim=64,dstate=128.json
Using default FlyDSL MoE config. Config file not found at /a/E=8,N=64,device_name=X,backend=flydsl.json
Using default W8A8 Block INT8 kernel config. Not found at /a/N=8,K=8,device_name=X,dtype=int8_w8a8.json
"""  # noqa: E501
DENSE_MISS = "Using default W8A8 Block FP8 kernel config. Not found at "
DENSE_MISS += "/a/N=256,K=512,device_name=X,dtype=fp8_w8a8,block_shape=[128,128].json\n"


def test_the_gemms_that_a_server_missed_are_problems(cli):
    Path("serve.log").write_text(2 * AITER_LOG + UNTUNABLE_LOG + DENSE_MISS)
    out, err = cli("problems", "serve.log", "--batch", 16, "--json")
    found = {(r["M"], r["N"], r["K"]): (r["a_type"], r["d_type"]) for r in json.loads(out)}
    assert found == {
        (24, 2560, 5120): ("f8_r", "bf16_r"),
        (48, 1280, 5120): ("f16_r", "f32_r"),
        (8, 64, 256): ("i8_r", "i32_r"),
        (16, 256, 512): ("f8_r", "bf16_r"),
    }
    assert all(name in err for name in ("CKGEMM", "fused_moe", "Mamba SSU", "FlyDSL", "INT8"))


def test_the_misses_that_no_file_would_help_are_named(cli):
    def listed(log, *options):
        Path("serve.log").write_text(log)
        out, err = cli("model", "serve.log", "--list", "--json", *options)
        return [(row["N"], row["K"]) for row in json.loads(out)], err

    sizes, err = listed(UNTUNABLE_LOG)
    assert not sizes and all(name in err for name in ("Mamba SSU", "FlyDSL", "INT8"))
    sizes, err = listed(AITER_LOG + DENSE_MISS)
    assert sizes == [(256, 512)] and "a8w8_blockscale" in err and "bf16_tuned_gemm" in err
    assert listed(AITER_LOG + DENSE_MISS, "--for", "aiter")[0] == [(2560, 5120)]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA_8B, ["--for", "vlm"], "unknown server 'vlm'"),
        (LLAMA_8B, ["--ep"], "has none"),
        (LLAMA_8B, ["--for", "aiter", "--device-name", "H100"], "H100 is neither"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, [], "limit of 1,000 layers"),
        (LLAMA_8B | {"quantization_config": {"weight_block_size": [0, 128]}}, [], "block_size"),
        (LLAMA_8B | {"quantization_config": {"ignore": ["re:("]}}, [], "quantization_config"),
        (GLM | {"num_experts_per_tok": None}, [], "num_experts_per_tok"),
        (GLM | {"quantization_config": BLOCK_FP8}, ["--tp", 8], "no server splits fp8 blocks"),
        (GLM | {"quantization_config": {"quant_algo": "FP8"}}, [], "has no quant_method"),
        ({"1": {"BLOCK_SIZE_M": 16}}, [], "is no model's config.json"),
    ],
)
def test_what_cannot_be_worked_out_is_refused(cli, config, options, message):
    assert message in run(cli, config, *options, status=2).err
