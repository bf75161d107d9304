"""The expected sizes are those that vLLM builds, as `scripts/check_models.py` shows."""

import json
from pathlib import Path

import pytest

from tests.inputs.test_models import LLAMA_8B

pytestmark = pytest.mark.filterwarnings("default::autotune.AutotuneWarning")

QWEN3_5 = {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_size": 2304,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
}


def listed(cli, config, *options):
    Path("config.json").write_text(json.dumps(config))
    out, err = cli("problems", "config.json", "--batch", 16, "--json", *options)
    return {(row["N"], row["K"]): row["count"] for row in json.loads(out)}, err


@pytest.mark.parametrize(
    "layout", [{}, {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10}]
)
def test_qwen_mixes_gated_and_linear_attention(cli, layout):
    gemms, err = listed(
        cli, {"model_type": "qwen3_5_moe", "text_config": QWEN3_5 | layout}, "--tp", 2
    )
    assert gemms == {
        (4608, 2048): 10,
        (6144, 2048): 30,
        (32, 2048): 30,
        (2048, 2048): 40,
        (256, 2048): 40,
        (1, 2048): 40,
        (512, 2048): 40,
        (2048, 256): 40,
        (124160, 2048): 1,
    }
    assert "assumed" not in err


@pytest.mark.parametrize(
    "wide_heads",
    [
        {"global_head_dim": 512},
        {"per_layer_config": {f"{index:02}": {"head_dim": 512} for index in range(5, 30, 6)}},
    ],
)
def test_gemma_4_has_wider_heads_in_some_layers_and_no_keys_in_the_last(cli, wide_heads):
    shared = {"num_kv_shared_layers": 6, "use_double_wide_mlp": True}
    assert listed(cli, GEMMA4 | wide_heads | shared)[0] == {
        (4096, 2304): 20 + 1,
        (8192, 2304): 4,
        (2048, 2304): 5,
        (2304, 2048): 25,
        (2304, 4096): 5,
        (18432, 2304): 24,
        (2304, 9216): 24,
        (36864, 2304): 6,
        (2304, 18432): 6,
        (262144, 2304): 1,
    }


def test_gemma_4_has_experts_beside_its_mlp(cli):
    experts = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    experts |= {"moe_intermediate_size": 704}
    gemms = listed(cli, GEMMA4 | experts)[0]
    assert gemms[128, 2304] == gemms[2304, 9216] == 30


def test_llama_4_alternates_an_mlp_with_experts_and_a_shared_one(cli):
    config = LLAMA_8B | {"model_type": "llama4_text", "num_local_experts": 128}
    config |= {"intermediate_size": 1024, "intermediate_size_mlp": 8192}
    gemms = listed(cli, config | {"interleave_moe_layer_step": 4})[0]
    assert (gemms[128, 4096], gemms[4096, 1024], gemms[4096, 8192]) == (8, 8, 24)


NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*E", "hidden_size": 4096}
NEMOTRON |= {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 2688}
NEMOTRON |= {"moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376}


def test_nemotron_has_mamba_and_experts_in_a_latent_space(cli):
    gemms, _ = listed(cli, NEMOTRON | {"time_step_limit": [0.0, float("inf")]}, "--tp", 2)
    assert (gemms[9280, 4096], gemms[1024, 4096], gemms[2688, 4096]) == (1, 2, 2)
    [file] = cli.json("model", "config.json", "--list")
    assert (file["E"], file["N"], file["K"], file["topk"]) == (512, 2688, 1024, 22)
    assert not file["mixture"]["is_gated"]


DEEPSEEK_V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [128, 4]}
DEEPSEEK_V4 |= {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536}
DEEPSEEK_V4 |= {"o_groups": 16, "o_lora_rank": 1024, "moe_intermediate_size": 3072}


def test_deepseek_v4_has_low_rank_attention_and_compressors(cli):
    gemms, _ = listed(cli, DEEPSEEK_V4, "--tp", 8)
    assert (gemms[8192, 1536], gemms[7168, 2048], gemms[2048, 7168]) == (2 + 1, 2, 2 + 1)


@pytest.mark.parametrize(("tp", "N"), [(2, 32 * 192 + 2 * (192 + 128)), (8, 8 * 192 + 192 + 128)])
def test_values_may_be_narrower_than_keys(cli, tp, N):
    assert (N, 4096) in listed(cli, {"model_type": "mimo_v2_flash"}, "--tp", tp)[0]


def test_a_part_with_an_unknown_weight_is_named_and_left_out(cli):
    gemms, err = listed(cli, LLAMA_8B | {"model_type": "falcon_h1"})
    assert gemms[6144, 4096] == 32 and len(gemms) == 5
    assert "how servers run mamba.in_proj" in err and "assumed to fuse and divide falcon_h1" in err


def test_a_size_that_transformers_ignores_is_refused(cli):
    inner = QWEN3_5 | {"routed_expert_hidden_size": 3584}
    Path("config.json").write_text(json.dumps({"model_type": "newer", "text_config": inner}))
    assert "routed_expert_hidden_size" in cli("problems", "config.json", status=2).err


GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48}
GEMMA3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 15360}


def test_what_gemma_3_leaves_out_is_its_familys_default(cli):
    gemms, _ = listed(cli, {"model_type": "gemma3", "text_config": GEMMA3})
    assert {(8192, 3840), (3840, 4096), (262208, 3840)} <= gemms.keys()


def test_gemms_that_a_server_does_not_ask_of_the_library_are_left_out_or_named(cli):
    Path("config.json").write_text(json.dumps(GEMMA3))
    out, err = cli("problems", "config.json", "--batch", "1,2048", "--json")
    assert [row["M"] for row in json.loads(out) if row["N"] == 262208] == [1]
    assert "skinny kernels" in err and "skinny" not in listed(cli, GEMMA3)[1]
