"""`autotune model` on a stand-in server, whose kernels take the time that a test gives them."""

import itertools
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import triton

from autotune.servers.kernel import ServerKernel, finalists
from autotune.servers.listing import wanted_for_model
from autotune.space.size_table import Nearest
from autotune.space.values import Point
from autotune.tuning.call import problem_of
from tests.stand_ins.backends import PriceList, priced_mi355
from tests.stand_ins.server import DEFAULT, DEVICE_NAME, Vllm
from tests.support import INTERPRETED, write

pytestmark = pytest.mark.launches
priced = pytest.mark.skipif(not INTERPRETED, reason="its times are made up")

MODEL = {
    "model_type": "qwen3_moe",
    "torch_dtype": "float16",
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 128,
}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GEMM = f"N=128,K=128,device_name={DEVICE_NAME},dtype=fp8_w8a8,block_shape=[128,128].json"
OURS = Path("out", GEMM)
SPACE = "axes: {{BLOCK_SIZE_M: 64, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, GROUP_SIZE_M: {}}}"


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    return Vllm(tmp_path / "vllm", monkeypatch)


@pytest.fixture
def tune(cli, vllm):
    """Tunes the block GEMM over some values of GROUP_SIZE_M. The default's 1 takes 10 us."""

    def run(prices, *more, batch=16, status=0):
        def price(arguments, is_warm):
            us = prices.get(arguments["GROUP_SIZE_M"], 10)
            return us(arguments["M"], is_warm) if callable(us) else us

        write(Path("config.json"), json.dumps(MODEL | BLOCK_FP8))
        write(Path("space.yaml"), SPACE.format([*prices]))
        options = "--only", "N=128,K=128", "--batch", batch, "--space", "space.yaml", "-o", "out"
        with priced_mi355(price).selected():
            return cli("model", "config.json", *options, *more, status=status)

    return run


def groups(path=OURS):
    return {int(key): entry["GROUP_SIZE_M"] for key, entry in json.loads(path.read_text()).items()}


def served(sizes):
    return [Nearest().entry_for(size, groups()) for size in sizes]


def table(**groups):
    return json.dumps({key[1:]: DEFAULT | {"GROUP_SIZE_M": n} for key, n in groups.items()})


@priced
def test_a_win_is_written_and_every_other_size_keeps_the_default(tune, vllm, cli):
    shown, progress = tune({2: 8, 4: 5})
    assert list(groups().items()) == [(M, 4 if M == 16 else 1) for M in Nearest.usual_keys]
    assert "2.00x faster" in shown and "against its default" in shown
    assert "new, for 13 to 20" in shown
    assert shlex.join(["cp", str(OURS.absolute()), str(vllm.shipped / GEMM)]) in shown
    cli("report")
    assert "vllm_block_fp8 against its default" in (page := Path("report.html").read_text())
    assert "13 to 20<" in page
    again = tune({2: 8, 4: 5})
    assert "tried" in progress and "tried" not in again.err and "2.00x faster" in again.out


@priced
def test_with_nothing_to_gain_no_file_is_written_and_little_time_is_spent(tune, monkeypatch):
    steps, measure = [], PriceList.measure
    monkeypatch.setattr(PriceList, "warm_up", lambda timer, arm: steps.append("warm up"))
    monkeypatch.setattr(PriceList, "measure", lambda *args: steps.append("time") or measure(*args))
    assert "Nothing was gained" in tune({2: 9.97, 4: 12}, batch=1).out
    assert not Path("out").exists()
    assert "warm up" in steps and ("warm up", "warm up") not in itertools.pairwise(steps)


@priced
@pytest.mark.parametrize(
    "fastest",
    [{4: lambda M, is_warm: 10.8 if is_warm else 3}, {13: 3}],
    ids=["slower when warm", "wrong above"],
)
def test_the_fastest_config_may_be_passed_over(tune, fastest):
    tune({2: 9} | fastest)
    assert served(range(12, 22)) == [1, *[2] * 8, 1]


@priced
@pytest.mark.parametrize(
    ("is_fast", "other_us", "expected"),
    [
        (lambda M: M <= 16, 9, "1 4444 2222 1"),
        (lambda M: M <= 18, 9, "1 444444 22 1"),
        (lambda M: M >= 16, 9, "1 222 44444 1"),
        (lambda M: M == 16, 9, "1 222 4 2222 1"),
        (lambda M: M == 16, 10, "1 111 4 1111 1"),
    ],
)
def test_a_config_that_loses_at_an_end_gets_a_narrower_reach(tune, is_fast, other_us, expected):
    prices = {2: other_us, 4: lambda M, is_warm: 3 if is_fast(M) else 11}
    [found] = json.loads(tune(prices, "--json").out)
    assert served(range(12, 22)) == [*map(int, expected.replace(" ", ""))]
    for entry in found["entries"]:
        reach = range(entry["reach"]["low"], entry["reach"]["high"] + 1)
        assert {*served(reach)} == {entry["entry"]["GROUP_SIZE_M"]} and entry["verdict"] == "faster"
    if len(found["entries"]) < 3:
        return  # The most divided reach is enough to show that a second run changes nothing.
    before = OURS.read_text()
    [again] = json.loads(tune(prices, "--json").out)
    assert OURS.read_text() == before and len(again["entries"]) == len(found["entries"])
    assert not any(entry["is_new"] for entry in again["entries"])


@priced
def test_stored_searches_of_experts_keep_their_identity(vllm, tmp_path):
    """The id holds function names, the nesting of the inputs and the text of a `Scheme`."""
    pytest.importorskip("transformers")
    write(config := tmp_path / "config.json", json.dumps(MODEL | BLOCK_FP8))
    file = wanted_for_model(config, "vllm", 1, False).files(DEVICE_NAME)[0]
    with (backend := priced_mi355(None)).selected():
        problem = problem_of(ServerKernel("vllm", file, backend).bound(4))
    assert (problem.code, problem.check) == ("212bd82f5df647bb", "b92868c373770868")
    assert problem.constants["quantisation"] == (
        "Scheme(weights='fp8', quantises_inputs=True, block=(128, 128), is_per_channel=False, "
        "group_size=None, has_zero_points=False), 0 shared"
    )
    weights = [f"inputs[{matrix}][{part}]" for matrix in (1, 2) for part in (0, 1)]
    routings = [f"inputs[3][{skew}][{part}]" for skew in (0, 1, 2) for part in (0, 1)]
    assert [*problem.operands] == ["inputs[0]", *weights, *routings]


def test_the_finalists_have_several_tiles():
    tiles = [*[32] * 9, 64, 64, 128]
    fastest = [Point({"BLOCK_SIZE_N": n, "GROUP_SIZE_M": place}) for place, n in enumerate(tiles)]
    slow, quick = ({p["GROUP_SIZE_M"] for p in finalists(fastest, us)} for us in (300, 6))
    assert (slow, quick) == ({0, 1, 2, 3, 9, 11}, {*range(8), 9, 11})


@priced
def test_a_shipped_file_is_the_one_to_beat_and_its_other_entries_are_carried(tune, vllm):
    write(vllm.shipped / GEMM, table(M1=5, M16=2, M64=6, M72=7))
    [found] = json.loads(tune({2: 8, 4: 7, 6: 6}, "--json", batch="16,64").out)
    assert groups() == {1: 5, 16: 6, 64: 6, 72: 7} and found["against"] == "file"
    new, kept = found["entries"]
    assert (new["verdict"], kept["verdict"], kept["is_new"]) == ("faster", "tie", False)
    assert {trial["M"] for trial in new["trials"]} == {10, 16, 32}
    assert new["trials"][0]["gain"]["speedup"] == pytest.approx(8 / 6, 0.01)


@priced
def test_an_entry_in_the_folder_stays_until_it_is_beaten(tune):
    OURS.parent.mkdir()
    write(OURS, table(M25=9, M16=3))
    before = OURS.read_text()
    assert "2.00x faster" in tune({3: 5, 4: 4.98}).out and OURS.read_text() == before
    tune({3: 5, 8: 4})
    assert list(groups().items()) == [(16, 8), (25, 9)]


@priced
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is not JSON"),
        ('{"a": {}}', "no batch size"),
        ('{"4": 1}', "entry for 4 is no config"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(tune, text, cause):
    OURS.parent.mkdir()
    write(OURS, text)
    assert cause in tune({4: 5}, status=2).err and OURS.read_text() == text


@priced
def test_a_changed_server_gets_one_line(tune, vllm):
    vllm.fp8.w8a8_triton_block_scaled_mm = lambda A, B, As, Bs, block_size: None
    assert "expected vllm 0.36, and 0.0 fails: TypeError" in tune({4: 5}, status=2).err
    del vllm.fp8.w8a8_triton_block_scaled_mm
    assert "fp8_utils:w8a8_triton_block_scaled_mm, as in" in tune({4: 5}, status=2).err


@priced
@pytest.mark.filterwarnings("always::autotune.errors.AutotuneWarning")
def test_another_backend_is_named_and_two_tritons_never_share_a_file(tune, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    assert "unless VLLM_ROCM_USE_AITER_LINEAR=0" in tune({4: 5}, batch=1).err
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    assert "not 9.9.9; write to another folder" in tune({4: 5}, batch=32, status=2).err


@priced
@pytest.mark.filterwarnings("always::autotune.errors.AutotuneWarning")
def test_no_time_goes_on_files_that_the_server_would_not_read(cli, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    write(Path("config.json"), json.dumps(MODEL | BLOCK_FP8))
    with priced_mi355(None).selected():
        out, err = cli("model", "config.json", "-o", "out", "--json")
    assert json.loads(out) == [] and "files are left out, unless --only" in err


@priced
@pytest.mark.parametrize(("wrong_tile", "written"), [(16, 32), (DEFAULT["BLOCK_SIZE_M"], 16)])
@pytest.mark.filterwarnings("ignore::autotune.errors.AutotuneWarning")
def test_fp8_experts_that_are_a_fifth_too_small_get_no_entry(cli, vllm, wrong_tile, written):
    """A config is held to today's, but only if today's is right."""

    def faulty(*tensors, w2_scale, right=vllm._fused_experts, **others):
        is_wrong = vllm._package._config["BLOCK_SIZE_M"] == wrong_tile
        is_wrong &= vllm._package._config["BLOCK_SIZE_K"] == 128
        return right(*tensors, w2_scale=w2_scale * (0.8 if is_wrong else 1), **others)

    vllm._fused_experts = faulty
    write(Path("config.json"), json.dumps(MODEL | BLOCK_FP8))
    write(Path("space.yaml"), SPACE.format(1).replace("M: 64", "M: [16, 32]"))
    options = "--only", "moe", "--batch", 1, "--space", "space.yaml", "-o", "out"
    with priced_mi355(lambda arguments, is_warm: arguments["BLOCK_M"]).selected():
        [found] = cli.json("model", "config.json", *options)
    assert found["entries"][0]["entry"]["BLOCK_SIZE_M"] == written


@priced
def test_verify_tells_which_copy_a_server_read(tune, vllm, cli, monkeypatch):
    def statuses(status):
        reader = "import sys, glob; print(sys.mark); [*map(open, glob.glob('vllm/configs/*'))]"
        shown = cli("verify", "--json", "--", sys.executable, "-c", reader, status=status)
        assert "the user's" in shown.err
        return [read["status"] for read in json.loads(shown.out)]

    tune({4: 5}, batch=1)
    write(Path("sitecustomize.py"), 'import sys; sys.mark = "the user\'s"')
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    assert statuses(1) == ["not read"]
    write(vllm.shipped / GEMM, table(M1=5))
    assert statuses(1) == ["read another"]
    shutil.copy(OURS, vllm.shipped)
    assert statuses(0) == ["read"]


@priced
def test_a_mixture_named_by_a_log_is_tuned_and_says_its_triton(cli, vllm):
    name = f"E=2,N=64,device_name={DEVICE_NAME}.json"
    write(Path("log"), f"WARNING Using default MoE config. Config file not found at /a/{name}\n")
    write(Path("other"), Path("log").read_text().replace("MI355X", "MI300X"))
    write(Path("space.yaml"), SPACE.format(1).replace("M: 64", "M: [16, 64]"))
    options = "-o", "out", "--batch", 2, "--space", "space.yaml"
    with priced_mi355(lambda arguments, is_warm: arguments["BLOCK_M"]).selected():
        assert "add --hidden and --topk" in cli("model", "log", *options, status=2).err
        options += "--hidden", 128, "--topk", 1
        refusal = cli("model", "other", *options, status=2).err
        assert "the log's GPU is AMD_Instinct_MI300X" in refusal
        shown = cli("model", "log", *options).out
    written = json.loads(Path("out", name).read_text())
    assert f"export VLLM_TUNED_CONFIG_FOLDER={Path('out').absolute()}" in shown
    assert written.pop("triton_version") == triton.__version__
    assert (written["2"]["BLOCK_SIZE_M"], written["4"]) == (16, DEFAULT)


@priced
def test_the_interpreters_times_make_no_file(cli, vllm):
    write(Path("config.json"), json.dumps(MODEL))
    assert "unset TRITON_INTERPRET" in cli("model", "config.json", "-o", "out", status=2).err


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:on NVIDIA")
def test_experts_divided_between_gpus_are_timed_in_graphs(cli, vllm):
    write(Path("config.json"), json.dumps(MODEL | {"num_attention_heads": 2}))
    options = "--tp", 2, "--ep", "--batch", 32, "--budget", 4, "-o", "out"
    [found] = cli.json("model", "config.json", *options)
    [entry] = found["entries"]
    assert len(entry["trials"]) == 6 and all(1 < trial["us"] < 1000 for trial in entry["trials"])
