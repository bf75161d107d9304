import json
from pathlib import Path

import pytest

from tests.support import outside_data

LLAMA_8B = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def gemms(cli, config, *options):
    Path("config.json").write_text(json.dumps(config))
    rows = cli.json("problems", "config.json", "--batch", 16, *options)
    return {row["name"]: (row["N"], row["K"], row["count"]) for row in rows}


def test_a_model_is_fused_and_sharded(cli):
    assert gemms(cli, LLAMA_8B, "--tp", 2) == {
        "qkv_proj": (3072, 4096, 32),
        "o_proj": (4096, 2048, 32),
        "gate_up_proj": (14336, 4096, 32),
        "down_proj": (4096, 7168, 32),
        "lm_head": (64128, 4096, 1),
    }
    assert gemms(cli, {"text_config": LLAMA_8B, "model_type": "llava"}, "--tp", 16)["qkv_proj"] == (
        (2 + 1 + 1) * 128,
        4096,
        32,
    )


def test_a_checkpoints_own_fused_qkv_gives_each_gpu_a_whole_key_head(cli):
    assert gemms(cli, LLAMA_8B | {"model_type": "phi3"}, "--tp", 16)["qkv_proj"][0] == 4 * 128


QWEN3_32B = LLAMA_8B | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"num_attention_heads": 64, "head_dim": 128, "vocab_size": 151936}


@pytest.mark.parametrize(
    ("log", "config", "tp"),
    [
        ("mask64_empty-keys_llama31-8b.yaml", LLAMA_8B, 1),
        ("mask32_6.3-style_qwen3-32b.log", QWEN3_32B, 8),
    ],
)
def test_a_models_gemms_are_among_those_that_it_really_logged(cli, log, config, tp):
    logged = cli.json("problems", outside_data(f"hipblaslt/logs/{log}"))
    ours = {(N, K) for N, K, _ in gemms(cli, config, "--tp", tp).values()}
    assert len(ours) == 5 and ours <= {(row["N"], row["K"]) for row in logged}


@pytest.mark.filterwarnings("default:.*routed experts")
def test_latent_attention_and_shared_experts(cli):
    config = LLAMA_8B | {"model_type": "deepseek_v3", "hidden_size": 7168, "num_hidden_layers": 61}
    config |= {"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    config |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
    config |= {"first_k_dense_replace": 3, "intermediate_size": 18432, "vocab_size": 129280}
    assert gemms(cli, config, "--tp", 8) == {
        "qkv_a_proj": (2112, 7168, 61),
        "q_b_proj": (3072, 1536, 61),
        "kv_b_proj": (4096, 512, 61),
        "o_proj": (7168, 2048, 61),
        "gate_up_proj": (4608, 7168, 3),
        "down_proj": (7168, 2304, 3),
        "router": (256, 7168, 58),
        "shared_gate_up_proj": (512, 7168, 58),
        "shared_down_proj": (7168, 256, 58),
        "lm_head": (16160, 7168, 1),
    }


@pytest.mark.filterwarnings("ignore:.*skinny kernels")
def test_a_folder_stands_for_its_config_whose_dtype_and_bias_are_kept(cli):
    Path("model").mkdir()
    config = LLAMA_8B | {"model_type": "qwen2", "torch_dtype": "float16"}
    Path("model/config.json").write_text(json.dumps(config))
    rows = cli.json("problems", "model", "--batch", "1, 8", "--batch", 8)
    assert {(row["M"], row["a_type"]) for row in rows} == {(1, "f16_r"), (8, "f16_r")}
    assert {row["name"] for row in rows if row["bias_vector"]} == {"qkv_proj"}
    assert cli.json("problems", "model", "--dtype", "bf16")[0]["a_type"] == "bf16_r"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, ["--tp", 3], "--tp 3 does not divide its 32 attention heads"),
        ({}, ["--batch", "1,024"], "a comma cuts off 024"),
        ({"hidden_size": None}, [], "hidden_size"),
        ({"num_attention_heads": 0}, [], "cannot build config.json"),
        ({"model_type": "newer"}, [], "it has no model_type newer); the server's log or"),
        ({"num_attention_heads": 16, "num_key_value_heads": 6}, ["--tp", 4], "6 key-value heads"),
        ({"model_type": "phi3", "num_key_value_heads": 6}, ["--tp", 4], "6 key-value heads"),
        ({"model_type": "llava"}, [], "it ignores the vocab_size"),
        ({"num_hidden_layers": "1001"}, [], "limit of 1,000 layers"),
        ({"model_type": "minicpm3"}, [], "in a way of its own"),
        ({"is_encoder_decoder": True}, [], "only decoders"),
    ],
)
def test_what_cannot_be_worked_out_is_refused(cli, change, options, message):
    Path("config.json").write_text(json.dumps(LLAMA_8B | change))
    assert message in cli("problems", "config.json", *options, status=2).err


def test_a_config_that_was_edited_by_hand_reads_the_same(cli):
    expected = gemms(cli, LLAMA_8B)
    edited = json.dumps(LLAMA_8B | {"hidden_size": 4096.0, "vocab_size": "128256"}, indent="\t")
    edited = edited.replace("{", '{"head_dim": 128.0,')
    Path("config.json").write_text("// Ours\n" + edited.replace("\n}", ",\n}"))
    rows = cli.json("problems", "config.json", "--batch", 16)
    assert {row["name"]: (row["N"], row["K"], row["count"]) for row in rows} == expected


def test_no_code_of_the_models_own_is_run(cli):
    Path("own.py").write_text("open('ran', 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    own |= {"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}
    assert gemms(cli, LLAMA_8B | own) == gemms(cli, LLAMA_8B)
    Path("config.json").write_text(json.dumps(LLAMA_8B | own | {"model_type": "own"}))
    cli("problems", "config.json", status=2)
    assert not Path("ran").exists()


def test_without_transformers_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr("autotune.inputs.model_weights.find_spec", lambda name: None)
    Path("config.json").write_text(json.dumps(LLAMA_8B))
    assert "pip install transformers" in cli("problems", "config.json", status=2).err


def test_a_models_options_are_not_silently_ignored(cli):
    assert "none is named" in cli("tune", "gemm", "1x2x3", "--tp", 2, status=2).err
