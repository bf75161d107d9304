import csv
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import read_demands
from autotune.search.verdict import judge
from autotune.store.store import Store
from tests.amd.made_up_aiter import an_aiter
from tests.stand_ins import hipblaslt_workload as workload
from tests.support import MI355, a_problem, a_race, a_record, write

LINEAR = torch_gemm(16, 8192, 4096)
ROCM_6_4 = replace(MI355, version=1201, arch="gfx942:sramecc+:xnack-", cu_count=304)
VALIDATORS = (
    "Validator,PT_VERSION,2.9.1\nValidator,HIPBLASLT_VERSION,100201-ab12cd3\n"
    "Validator,GCN_ARCH_NAME,gfx950:sramecc+:xnack-\n"
)


def outcomes(cli, *arguments):
    return {(row["M"], row["outcome"]) for row in cli.json("export", *arguments)}


def lines(name):
    return Path(name).read_text().splitlines()


def test_rocm_7_gets_a_header_over_every_row_and_only_gains(cli):
    for M, winner in [(1, 11), (2, 12), (3, 300100)]:
        a_race(torch_gemm(M, 64, 32), winner)
    assert outcomes(cli, "override", "out") == {(1, "written"), (2, "written"), (3, "no gain")}
    first, *rest = lines("out")
    assert first == "Git Version: ab12cd34" and len(rest) == 4 and rest[0] == rest[2]
    assert [(d.gemm.id, d.index) for d in read_demands(Path("out"))] == [
        (torch_gemm(M, 64, 32).id, 10 + M) for M in (1, 2)
    ]


def test_rocm_6_4_gets_37_fields_in_the_places_that_it_reads(cli):
    fp8 = torch_gemm(16, 64, 32, "f8_fnuz_r", c_type="f16_r", d_type="f16_r")
    a_race(fp8, library=ROCM_6_4)
    a_race(torch_gemm(1, 8, 8, "fp32", compute_type="xf32_r"), library=ROCM_6_4)
    assert outcomes(cli, "override", "out") == {(16, "written"), (1, "unfit")}
    fields = lines("out")[1].strip().split(",")
    assert len(fields) == 37
    read = [fields[place] for place in (0, 1, 3, 4, 5, 6, 17, 19, 21, 34)]
    assert read == ["T", "N", "1", "64", "16", "32", "f8_r", "f16_r", "f32_r", "300200"]


@pytest.mark.parametrize(("library", "outcome"), [(MI355, "written"), (ROCM_6_4, "collision")])
def test_the_type_of_b_is_in_the_key_only_from_rocm_7(cli, library, outcome):
    a_race(torch_gemm(1, 8, 8, "f8_r"), 11, library)
    a_race(torch_gemm(1, 8, 8, "f8_r", b_type="bf8_r"), 12, library)
    assert outcomes(cli, "override", "out") == {(1, outcome)}


def test_a_row_never_serves_a_gemm_that_it_was_not_raced_for(cli):
    a_race(LINEAR)
    both = ["16x8192x4096", "M=16,N=8192,K=4096,bias=1"]
    assert outcomes(cli, "override", "out", *both) == {(16, "collision"), (16, "not raced")}
    assert not Path("out").exists()
    a_race(torch_gemm(16, 8192, 4096, bias_vector=True))
    assert outcomes(cli, "override", "out") == {(16, "written"), (16, "already there")}
    assert len(lines("out")) == 3


def test_alpha_and_beta_get_a_caveat(cli):
    a_race(replace(LINEAR, beta=1.0))
    assert "other alpha and beta" in cli("export", "override", "out").out


@pytest.fixture(params=["override", "tunableop", "aiter"])
def export(request, tmp_path):
    options = ["--validators", write(tmp_path / "torch.csv", VALIDATORS), "--devices", 1]
    if request.param == "tunableop":
        return [request.param, "out.csv", *options]
    if request.param == "aiter":
        return [request.param, "out0.csv", "--aiter", an_aiter(tmp_path), "--padded"]
    return [request.param, "out0.csv"]


def test_rows_in_a_file_are_kept_unless_replaced(cli, export):
    a_race(LINEAR, 11)
    a_race(torch_gemm(1, 1024, 8), 12)
    cli("export", *export)
    before = lines("out0.csv")
    cli("cache", "clear")
    a_race(LINEAR, 13)
    a_race(torch_gemm(2, 1024, 8), 14)
    assert outcomes(cli, *export) == {(16, "kept"), (2, "written")}
    assert lines("out0.csv")[: len(before)] == before
    assert outcomes(cli, *export, "--replace") == {(16, "written"), (2, "already there")}
    assert {d.index for d in read_demands(Path("out0.csv"))} == {12, 13, 14}


def test_someone_elses_file_is_left_alone(cli, export):
    a_race(LINEAR)
    write(Path("out0.csv"), "my,notes\n")
    cli("export", *export, status=2)
    assert lines("out0.csv") == ["my,notes"]


def test_another_builds_indices_are_refused(cli):
    assert "autotune race" in cli("export", "override", "out", status=2).err
    a_race(LINEAR, library=replace(MI355, git="99ff99ff"))
    write(Path("out"), "Git Version: ab12cd34\n")
    assert "is for build ab12cd34" in cli("export", "override", "out", status=2).err
    tunableop = ["tunableop", "out.csv", "--validators", write(Path("torch.csv"), VALIDATORS)]
    assert "has hipBLASLt 100201-ab12cd3" in cli("export", *tunableop, status=2).err
    a_race(LINEAR)
    assert "--build" in cli("export", "override", "out", status=2).err
    assert outcomes(cli, "override", "out", "--build", "ab12") == {(16, "written")}
    a_race(LINEAR, library=replace(MI355, version=1000, git="0ld"))
    assert "ROCm 6.4" in cli("export", "override", "new", "--build", "0ld", status=2).err


@pytest.mark.parametrize(
    ("version", "row"),
    [
        ("2.9.1", "tn_8192_16_4096_ld_4096_4096_8192,Gemm_Hipblaslt_300200,0.01"),
        ("2.4.0", "tn_8192_16_4096,Gemm_Hipblaslt_TN_300200,0.01"),
    ],
)
def test_tunableop_gets_a_file_for_each_device_in_its_own_dialect(cli, version, row):
    a_race(LINEAR)
    validators = write(Path("torch.csv"), VALIDATORS.replace("2.9.1", version))
    cli("export", "tunableop", "out.csv", "--validators", validators, "--devices", 2)
    wanted = [*lines(validators), f"GemmTunableOp_BFloat16_TN,{row}"]
    assert lines("out0.csv") == lines("out1.csv") == wanted


def test_a_results_file_that_a_spreadsheet_saved_becomes_one_that_torch_reads(cli):
    a_race(LINEAR)
    saved = write(Path("out0.csv"), VALIDATORS.replace(",", '";"').replace("\n", "\r\n"))
    cli("export", "tunableop", "out.csv", "--validators", saved, "--devices", 1)
    assert lines(saved)[:-1] == VALIDATORS.splitlines()


def test_a_row_that_is_commented_out_is_no_row(cli):
    a_race(LINEAR)
    export = ["tunableop", "out.csv", "--validators", write(Path("torch.csv"), VALIDATORS)]
    cli("export", *export, "--devices", 1)
    row = lines("out0.csv")[-1]
    write(Path("out0.csv"), f"{VALIDATORS}# {row}\n")
    assert outcomes(cli, *export, "--devices", 1) == {(16, "written")}
    assert lines("out0.csv")[-2:] == [f"# {row}", row]
    assert [demand.count for demand in read_demands(Path("out0.csv"))] == [1]


def test_the_validator_that_differs_is_named(cli):
    a_race(LINEAR)
    write(Path("out0.csv"), VALIDATORS.replace("2.9.1", "2.8.0"))
    export = ["export", "tunableop", "out.csv"]
    refused = cli(*export, "--validators", write(Path("torch.csv"), VALIDATORS), status=2)
    assert "PT_VERSION 2.8.0 and the target torch has 2.9.1" in refused.err
    assert "--validators" in cli(*export, "--python", "false", status=2).err


@pytest.mark.filterwarnings("default::autotune.AutotuneWarning")
def test_the_rows_that_sglang_would_drop_are_warned_of(cli, monkeypatch):
    (tables := Path("sglang/srt/utils/aiter_tuned_configs/bf16")).mkdir(parents=True)
    (tables / "model.csv").touch()
    Path("sglang/__init__.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    a_race(torch_gemm(16, 8192, 4096))
    assert "SGLang drops its own rows" in cli("export", "aiter", "new.csv", "--padded").err


@pytest.mark.filterwarnings("ignore:aiter's own tables were not found")
def test_aiters_table_is_in_torchs_terms_and_follows_the_files_header(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    a_race(torch_gemm(16, 8192, 4096, bias_vector=True))
    a_race(torch_gemm(1, 8, 8, layout="NN"))
    assert outcomes(cli, "aiter", "new.csv", "--padded") == {(16, "written"), (1, "unfit")}
    (row,) = csv.DictReader(lines("new.csv"))
    assert list(row.values())[:12] == [
        *("gfx950", "256", "16", "8192", "4096", "True", "torch.bfloat16", "torch.bfloat16"),
        *("False", "False", "hipblaslt", "300200"),
    ]
    header = "M,N,K,bias,dtype,outdtype,scaleAB,cu_num,libtype,solidx,soltimes,kernelName"
    problem = "16,8192,4096,True,torch.bfloat16,torch.bfloat16,False"
    write(Path("old.csv"), f"{header}\n{problem},304,asm,1,9,other")
    cli("export", "aiter", "old.csv", "--padded")
    assert lines("old.csv")[1:] == [
        f"{problem},304,asm,1,9,other",
        f"{problem},256,hipblaslt,300200,10.0,Cijk_x",
    ]


def test_tables_by_token_count(cli):
    for M, N in [(2, 64), (4, 64), (100, 64), (1, 128)]:
        Store().save(a_record(a_problem("theirs", M=M, N=N), BLOCK_SIZE_M=M))
    assert "{N}" in cli("export", "vllm", "all.json", "--kernel", "theirs", status=2).err
    write(Path("N=64.json"), '{"4": {"BLOCK_SIZE_M": 0}, "7": {}}')
    cli("export", "vllm", "N={N}.json", "--kernel", "theirs")

    def blocks(name):
        return {k: v.get("BLOCK_SIZE_M") for k, v in json.loads(Path(name).read_text()).items()}

    assert blocks("N=64.json") == {"2": 2, "4": 0, "7": None, "100": 100}
    assert blocks("N=128.json") == {"1": 1}


def test_an_exported_table_is_sorted_and_has_one_tritons_winners(cli):
    old = structs.replace(a_problem("theirs", M=8), triton="3.5.0")
    Store().save(a_record(old, BLOCK_SIZE_M=8))
    newer = a_record(a_problem("theirs", M=2), BLOCK_SIZE_M=2)
    newer.results[0] = structs.replace(newer.results[0], date="2999")
    Store().save(newer)
    write(Path("t.json"), '{"triton_version": "3.6.0", "64": {}}')
    write(Path("old.json"), '{"triton_version": "3.4.0"}')
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert "not those of 3.5.0" in cli("export", "vllm", "t.json", "--kernel", "theirs").err
        refusal = cli("export", "vllm", "old.json", "--kernel", "theirs", status=2).err
    assert list(json.loads(Path("t.json").read_text())) == ["triton_version", "2", "64"]
    assert "is for Triton 3.4.0" in refusal


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"SPLIT_K": 2}, "has SPLIT_K"), ({"BLOCK_SIZE_K": 256}, "divides its block")],
)
def test_a_config_that_would_break_a_server_is_not_exported_under_its_name(cli, change, cause):
    tile = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    Store().save(a_record(a_problem("theirs", M=2), **tile | change))
    name = "N=8,K=8,device_name={device},dtype=fp8_w8a8,block_shape=[128,128].json"
    assert cause in cli("export", "vllm", name, "--kernel", "theirs", status=2).err
    assert not list(Path().glob("N=8*"))


def test_a_servers_name_is_checked_even_for_experts_that_model_cannot_tune(cli):
    Store().save(a_record(a_problem("theirs", M=2), BLOCK=16))
    name = "E=8,N=8,device_name={device},dtype=fp8_w8a16.json"
    assert "would crash" in cli("export", "vllm", name, "--kernel", "theirs", status=2).err


def test_an_exported_winner_replaces_the_entry_that_it_has_beaten(cli):
    for M, speedup in ((2, 1.2), (4, 1.0)):
        record = a_record(a_problem("theirs", M=M), BLOCK=M)
        raced = {"baseline": {"BLOCK": 1, "num_warps": 4}, "against": "baseline"}
        gain = judge([1] * 9, [speedup] * 9)
        record.results[0] = structs.replace(record.results[0], gain=gain, **raced)
        Store().save(record)
    write(Path("t.json"), '{"2": {"BLOCK": 1}, "4": {"BLOCK": 1}}')
    [table] = cli.json("export", "vllm", "t.json", "--kernel", "theirs")
    assert (table["written"], table["kept"]) == (["2"], ["4"])


def test_from_capture_to_verify(cli, bench, monkeypatch):
    command = ["--", sys.executable, workload.__file__, 1024, 512, 2048, 3]
    cli("capture", *command)
    cli("race", "gemms.log")
    cli("export", "override", "out")
    forgotten = cli("verify", *command, status=1)
    assert "IGNORED" in forgotten.out and "may not be told" in forgotten.err

    monkeypatch.setenv("HIPBLASLT_TUNING_OVERRIDE_FILE", "out")
    (row,) = json.loads(cli("verify", "--json", *command).out)
    assert (row["exported"], row["ran"], row["status"]) == (300200, {"300200": 3}, "engaged")
    assert "no exported GEMM" in cli("verify", *command[:-2], 8, 1, status=1).err

    write(Path("out"), Path("out").read_text().replace("ab12cd34", "99ff99ff"))
    assert "another build" in cli("verify", *command, status=1).err
