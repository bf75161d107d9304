"""The adapters on a real vLLM, SGLang or aiter, of which the Python files are enough.

`scripts/test_servers` runs these on the Python files of vLLM's and SGLang's wheels.
"""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.servers.test_listing import compressed
from tests.support import HAS_GPU, INTERPRETED, run_python, write

pytestmark = pytest.mark.skipif(HAS_GPU or INTERPRETED, reason="it pretends to have a GPU")

MODEL = {
    "model_type": "qwen3_moe",
    "torch_dtype": "float16",
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 2,  # With 1 and no GPU, SGLang sums a buffer that it never wrote.
    "moe_intermediate_size": 128,
}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = INT4 | {"quant_method": "awq"}

SPACE = """
axes:
  BLOCK_SIZE_M: 16
  BLOCK_SIZE_N: [16, 32]
  BLOCK_SIZE_K: 128
  GROUP_SIZE_M: 1
"""
AITER_AXES = "  NUM_KSPLIT: 1\n  cache_modifier: [null]\n  waves_per_eu: 5\n"
TUNE = """
    import torch
    import triton.language as tl
    from triton.runtime import interpreter
    from autotune.cli.main import main
    from tests.stand_ins.backends import priced_mi355

    # aiter assumes a stride above 0 that it sets to 0, which only the interpreter checks.
    interpreter.InterpreterBuilder.create_assume = lambda *condition: None

    # The interpreter rounds 127 to 64 in fp8, not to 128, which spoils SGLang's quantisation.
    def convert(values, source, target, rounding, otherwise=interpreter._convert_float):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return otherwise(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = convert

    def price(given, is_warm):
        # No default has the cheapest values.
        return 10 + abs(given["BLOCK_SIZE_N"] - 16) + (given.get("waves_per_eu") != 5)

    if __name__ == "__main__":
        with priced_mi355(price).selected():
            main()
"""
LOOK_UP = """
    import json, sys
    from pathlib import Path
    from autotune.servers.kernel import ServerKernel
    from autotune.servers.listing import SERVERS, wanted_for_model
    from tests.stand_ins.backends import priced_mi355

    installed, backend = SERVERS[server := sys.argv[1]], priced_mi355(None)
    # As if the files had been copied into the package.
    if server == "aiter":
        lookup = installed.find(".ops.triton.utils.gemm_config_utils:")
        lookup.AITER_TRITON_CONFIGS_PATH = "package"
    else:
        installed.find(installed.adapters["block_fp8"].module + ":").__file__ = "package/module.py"
    with backend.selected():
        for file in wanted_for_model(Path("config.json"), server, 1, False).files(sys.argv[2]):
            print("entry", json.dumps(ServerKernel(server, file, backend).entry_today(4)))
"""


COMPUTE = """
    import sys
    from pathlib import Path
    import tune
    from autotune.servers.kernel import ServerKernel
    from autotune.servers.listing import wanted_for_model
    from tests.stand_ins.backends import priced_mi355

    server, tp, is_expert_parallel = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
    wanted = wanted_for_model(Path("config.json"), server, tp, is_expert_parallel)
    with (backend := priced_mi355(None)).selected():
        kernel = ServerKernel(server, wanted.files("AMD_Instinct_MI355X")[0], backend)
        inputs, entry = kernel.layer.inputs(5), kernel.entry_today(5) | kernel.adapter.fixed_knobs()
        served, exact = kernel.adapter.run(inputs, entry), kernel.layer.reference(inputs)
    print(float((served - exact).norm() / exact.norm()), inputs.w1.values.stride(1))
"""


def bare(server, quantisation, *arguments, model=MODEL, **environment):
    if find_spec(server) is None:
        pytest.skip(f"{server} is not installed")
    write(Path("config.json"), json.dumps(model | {"quantization_config": quantisation}))
    return run_python(
        "-m", "tests.stand_ins.bare_servers", server, *arguments, **environment
    ).stdout


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("server", "quantisation"),
    [
        *((server, method) for server in ("vllm", "sglang") for method in (None, BLOCK_FP8, INT4)),
        *(("aiter", method) for method in (BLOCK_FP8, MXFP4)),
    ],
    ids=lambda value: value.get("quant_method") if isinstance(value, dict) else value,
)
def test_its_kernels_compile(cli, server, quantisation, target):
    options = "--target", target, "--batch", 64, "--limit", 1, "--json"
    shown = bare(server, quantisation, "autotune", "probe", server, "config.json", *options)
    starts = [probe["configs"][0] for probe in json.loads(shown)]
    assert starts and all(start["matrix_instruction"].startswith("v_mfma") for start in starts)


UNGATED = MODEL | {"model_type": "nemotron_h", "hybrid_override_pattern": "E", "n_groups": 1}


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("model", "quantisation", "split", "error"),
    [
        (MODEL, None, (2, True), 0.005),
        (UNGATED, None, (1, False), 0.005),
        (MODEL, AWQ, (1, False), 0.005),
        (MODEL, BLOCK_FP8, (2, False), 0.08),
        (MODEL, compressed("float", 8, True), (1, False), 0.08),
    ],
    ids=["divided", "ungated", "zero points", "finer blocks", "row scales"],
)
def test_its_experts_compute_our_layer(cli, server, model, quantisation, split, error):
    write(Path("tune.py"), TUNE)
    write(Path("compute.py"), COMPUTE)
    shown = bare(server, quantisation, "compute", server, *split, model=model, TRITON_INTERPRET="1")
    found, stride = map(float, shown.split()[-2:])
    assert found < error
    assert quantisation or stride == (256 + 128 if server == "vllm" else 256)


@pytest.mark.parametrize("server", ["vllm", "sglang", "aiter"])
def test_its_lookups_find_and_accept_our_files(cli, server):
    write(Path("tune.py"), TUNE)
    write(Path("look_up.py"), LOOK_UP)
    write(Path("space.yaml"), SPACE + (AITER_AXES if server == "aiter" else ""))
    options = "--for", server, "--batch", 4, "--space", "space.yaml", "-o", "out", "--json"
    options += "--only", "json"
    shown = bare(server, BLOCK_FP8, "tune", "model", "config.json", *options, TRITON_INTERPRET="1")
    results = json.loads(shown)
    assert len(results) >= 3 and all(file["is_written"] for file in results)
    if server == "aiter":
        for default in Path(find_spec(server).origin).parent.rglob("gfx950-GEMM-A*[6E].json"):
            shutil.copy(default, "out/gemm")
    shutil.copytree("out", "package" if server == "aiter" else "package/configs")
    variables = dict.fromkeys(["VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR"], "out")
    lines = bare(server, BLOCK_FP8, "look_up", server, "AMD_Instinct_MI355X", **variables)
    found = [json.loads(line[5:]) for line in lines.splitlines() if line.startswith("entry")]
    assert found == [file["entries"][0]["entry"] for file in results]
