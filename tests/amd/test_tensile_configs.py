import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from autotune.amd import tensile_search
from autotune.amd.tensile_names import decode, pinned
from autotune.amd.tensile_problem import Part, find_part
from autotune.amd.tensile_runner import RunSetup, Tree, pin_starts
from autotune.amd.tensile_search import ROUNDS, Rounds
from autotune.errors import AutotuneWarning
from autotune.inputs.gemm import torch_gemm
from autotune.space.values import Point
from tests.amd.tensile_records import a_name, gemm_for, records
from tests.stand_ins.naming import PREFIX
from tests.support import write

MI300X = Part("gfx942", 304)
NAME = a_name(ISA=[9, 4, 2], WorkGroup=[32, 8, 2], LdsBlockSizePerPadA=384)
FAT = NAME.replace(PREFIX, "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs")
COMMAND = "hipblaslt-bench -m 96 -n 12 -k 5120 --transA T -r bf16_r"
REAL_TREE = os.environ.get("TENSILELITE_TREE")


@pytest.fixture
def pin(cli):
    def pin(name, *options, command=COMMAND):
        config = yaml.safe_load(
            cli("tensile", "pin", name, "--bench-command", command, *options).out
        )
        ((problem, group),) = config["BenchmarkProblems"]
        fork = {n: v for entry in group["ForkParameters"] for n, v in entry.items()}
        return problem, fork, group["BenchmarkFinalParameters"]

    return pin


def test_a_pin_is_one_kernel_in_values_that_tensilelite_takes(pin):
    problem, fork, final = pin(NAME.replace("_DTVA", "_DTLA0_DTLB1_DTVA"))
    assert all(len(values) == 1 for values in fork.values())
    assert fork["MatrixInstruction"] == [[16, 16, 16, 1, 1, 2, 2, 2, 2]]
    assert (fork["WorkGroup"], fork["DepthU"], fork["DirectToLds"]) == ([[32, 8, 2]], [64], [3])
    assert fork["StaggerUStride"] == fork["LdsBlockSizePerPadA"] == [-1]
    assert not fork.keys() & {"ISA", "Kernel", "MIWaveTile", "LocalSplitU", "DirectToLdsA"}
    assert (problem["TransposeA"], problem["TransposeB"], problem["Batched"]) == (True, False, True)
    assert final == [{"ProblemSizes": [{"Exact": [96, 12, 1, 5120]}]}] and "UseBias" not in problem


def test_the_exact_kernel_or_the_leanest(pin):
    exact, fork, final = pin(FAT, command=COMMAND + " --bias_vector --ldb 6000")
    assert (exact["ActivationType"], exact["UseScaleAlphaVec"]) == ("hipblaslt_all", 1)
    assert final == [
        {"ProblemSizes": [{"Exact": [96, 12, 1, 5120, 96, 96, 5120, 6000]}]},
        {"BiasTypeArgs": ["B"]},
        {"ActivationArgs": [[{"Enum": "none"}]]},
    ]
    lean, same_fork, _ = pin(FAT, "--lean", command=COMMAND + " --bias_vector")
    assert (lean["UseBias"], lean["Activation"], lean["UseScaleAlphaVec"]) == (1, False, 0)
    assert same_fork == fork


@pytest.mark.filterwarnings("default:the pin may not be the very kernel")
def test_rocm_6s_fp8_is_fnuz_on_gfx942(pin):
    name = "Cijk_Alik_Bljk_F8B8HS_BH_SAB_MT32x32x64_MI16x16x1_SN_GRVW8_GSU1_MIWT1_1"
    command = COMMAND + " -r f16_r --a_type f8_r --b_type bf8_r --scaleA 1"
    problem, fork, _ = pin(name, "--arch", "gfx942", command=command)
    assert (problem["DataType"], fork["GlobalReadVectorWidthB"]) == ("F8B8N", [8])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--bench-command", COMMAND + " --transA N"], "differ in the layout"),
        (["--bench-command", COMMAND + " -r f16_r"], "differ in the types"),
        (["--bench-command", COMMAND + " --bias_vector"], "needs UseBias"),
        (["--bench-command", "-m 1"], "no size n"),
        ([], "give one GEMM"),
        (["1x2x3", "--problem", 2], "no problem 2"),
        (["1x2x3", "--arch", "MI300A", "--partition", "QPX"], "no QPX mode"),
        (["1x2x3", "--arch", "MI3000X"], "did you mean 'MI300X'"),
        (["1x2x3", "--tree", "."], "not a TensileLite"),
    ],
)
def test_what_cannot_be_pinned_is_refused(cli, options, cause):
    assert cause in cli("tensile", "pin", NAME, *options, status=2).err


@pytest.mark.parametrize(
    ("given", "cu_count", "folder", "device"),
    [
        (["gfx942"], 304, "aquavanjaram/gfx942/Equality", "0049"),
        (["MI300X", "cpx"], 38, "aquavanjaram/gfx942_38cu/Equality", "0049"),
        (["mi300a"], 228, "aquavanjaram/gfx942_228cu/Equality", "0049"),
        (["MI350X", "DPX"], 128, "gfx950/gfx950_128cu/Equality", "75a0"),
        (["MI355X", "CPX"], 32, "gfx950/gfx950_id75a3_32cu/Equality", "75a3"),
        (["MI350P"], 128, "gfx950/gfx950_id75a8_128cu/Equality", "75a8"),
        (
            ["gfx950", None, None, 0, "AMD Instinct MI355 OAM"],
            256,
            "gfx950/gfx950_id75a3/Equality",
            "75a3",
        ),
        (["MI355X"], 256, "gfx950/gfx950_id75a3/Equality", "75a3"),
        (["gfx90a", None, 104], 104, "aldebaran/104CU/Equality", "0050"),
    ],
)
def test_the_part_and_its_partition(given, cu_count, folder, device, monkeypatch):
    monkeypatch.setattr("autotune.amd.tensile_problem.rocm_gpu_at", lambda device: None)
    part = find_part(*given)
    assert (part.cu_count, part.logic_folder) == (cu_count, folder)
    assert part.devices[0] == f"Device {device}"


def test_a_logic_file_counts_cus_as_the_shipped_ones_do():
    written = "- aquavanjaram\n- {Architecture: gfx942, CUCount: '%d'}\n- [Device 0049]\n"
    lines = [Part("gfx942", n).with_header(written % n).split("\n")[1] for n in (304, 38)]
    assert lines == ["- gfx942", "- {Architecture: gfx942, CUCount: 38}"]


def test_the_gpu_here_is_the_default_part(tmp_path, monkeypatch):
    agents = [("Zen", 96), ("gfx942", 304), ("gfx942", 38)]
    text = "".join(
        f"Agent {n}\n  Name:  {a}\n  Compute Unit:  {c}\n" for n, (a, c) in enumerate(agents)
    )
    write(tmp_path / "rocminfo", f"#!/bin/sh\necho '{text}'").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert find_part(None) == Part("gfx942", 38)


def candidates(round_name, name=NAME, part=MI300X, gemm=None):
    """Unscreened."""
    decoded = decode(name)
    setup = RunSetup(gemm or torch_gemm(512, 1024, 8192), decoded.problem_type, part)
    start = Point(pinned(decoded, part.arch))
    return tensile_search.candidates(setup, start, round_name)


def of_every_round(setup, start):
    rounds = Rounds(setup, start, [*ROUNDS], None)
    return [point for name in ROUNDS for point in rounds.around(start, [name])]


def values(points, name):
    return {point[name] for point in points}


def test_the_tile_round_frees_what_depends_on_the_tile():
    tiles = candidates("tile")
    assert values(tiles, "LdsPadA") == values(tiles, "VectorWidthB") == {-1}
    assert {tuple(tile["MatrixInstruction"][:3]) for tile in tiles} == {(16, 16, 16), (32, 32, 8)}
    assert candidates("tile", gemm=torch_gemm(1, 16, 64))


@pytest.mark.parametrize(("cu_count", "widest"), [(304, 16), (256, 32), (228, 4), (38, 2)])
def test_the_chiplet_mapping_divides_the_cus(cu_count, widest):
    points = candidates("mapping", part=Part("gfx942", cu_count))
    assert max(values(points, "WorkGroupMappingXCC")) == widest


def test_a_stream_k_start_gets_a_real_split_round_within_the_workspace():
    splits = candidates("split-k", a_name(StreamK=3, GlobalSplitU=0))
    assert values(splits, "StreamK") == {0} and len(values(splits, "GlobalSplitUAlgorithm")) == 2
    assert (min(values(splits, "GlobalSplitU")), max(values(splits, "GlobalSplitU"))) == (1, 32)


def test_only_the_stream_k_modes_with_a_grid_are_remapped():
    modes = {(point["StreamK"], point["StreamKXCCMapping"]) for point in candidates("stream-k")}
    assert modes == {(1, 0), (2, 0), (2, 8), (3, 0), (3, 8), (4, 0), (5, 0)}


def test_no_local_read_is_wider_than_a_threads_share_of_one_loop():
    shallow = a_name(ISA=[9, 4, 2], DepthU=32, WorkGroup=[32, 8, 2], LocalReadVectorWidth=4)
    assert values(candidates("reads", shallow), "LocalReadVectorWidth") == {4}
    tiles = candidates("tile", shallow)
    short = [t for t in tiles if t["DepthU"] == t["WorkGroup"][2] * t["MatrixInstruction"][2]]
    assert values(short, "LocalReadVectorWidth") == {4}


def test_no_read_is_wider_than_16_bytes():
    reads = candidates("reads")
    assert max(values(reads, "LocalReadVectorWidth") | values(reads, "GlobalReadVectorWidthA")) == 8


def test_no_real_start_has_more_than_1800_candidates():
    for record in records("solutions.jsonl.gz")[::160]:
        if record["style"] != "custom":
            decoded, part = decode(record["name"], record["arch"]), Part(record["arch"], 256)
            setup = RunSetup(torch_gemm(4096, 1024, 8192), decoded.problem_type, part)
            start = Point(pinned(decoded, part.arch))
            assert 100 < len(of_every_round(setup, start)) <= 1800


def test_a_tree_whose_inner_steps_differ_still_screens_values(tmp_path):
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    valid = "validParameters = {'DepthU': [32, 64], 'MatrixInstruction': -1}"
    write(tmp_path / "Tensile" / "Common" / "ValidParameters.py", valid)
    setup = RunSetup(torch_gemm(8, 8, 8), decode(NAME).problem_type, MI300X)
    kernels = [Point({"DepthU": depth, "Newer": 1}) for depth in (32, 48, 64)]
    with pytest.warns(AutotuneWarning) as warned:
        screened = Tree(tmp_path).screen(setup, kernels)
    kept = [kernel for kernel, _, reason in screened if reason is None]
    assert kept == [{"DepthU": 32}, {"DepthU": 64}]
    assert "values only" in str(warned[0].message) and "lacks: Newer" in str(warned[1].message)


def test_the_tree_imports_the_users_modules_and_not_ours(tmp_path, monkeypatch):
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    (tmp_path / "theirs").mkdir()
    write(tmp_path / "theirs" / "aiter.py", "validParameters = {}")
    write(tmp_path / "Tensile/Common/ValidParameters.py", "from aiter import validParameters")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
    for is_safe in ("", "1"):  # With a safe path, the script's folder is not the first entry.
        monkeypatch.setenv("PYTHONSAFEPATH", is_safe)
        assert Tree(tmp_path).types()


@pytest.mark.vendor
@pytest.mark.skipif(not REAL_TREE, reason="needs TENSILELITE_TREE, and perhaps TENSILELITE_PYTHON")
def test_real_tensilelite_gives_each_name_back_and_takes_every_round():
    tree = Tree(Path(REAL_TREE), os.environ.get("TENSILELITE_PYTHON", sys.executable))
    names = [r["name"] for r in records("solutions-regenerated.jsonl.gz") if r["arch"] == "gfx942"]
    staggered = re.sub(r"_SU\d+_SUM\d_SUS\d+", "_SU0_SUM3_SUS2048", names[0])
    with pytest.warns(AutotuneWarning, match="another kernel.*StaggerUMapping 0 for 3"):
        pin_starts([staggered], RunSetup(gemm_for(staggered), {}, MI300X), False, None, tree)
    for name in names[::100]:
        setup, (start,) = pin_starts(
            [name], RunSetup(gemm_for(name), {}, MI300X), False, None, None
        )
        first, *others = tree.screen(setup, [start, *of_every_round(setup, start)])
        assert first.name == name
        assert not [entry.reason for entry in others if "abort" in (entry.reason or "")]
        assert sum(entry.reason is None for entry in others) > len(others) / 2
