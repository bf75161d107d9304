"""What differs between TensileLite's releases: types, layout, Stream-K and logic folders."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.amd.tensile_names import (
    KNOWN,
    LATER_SWITCHES,
    LENGTHS,
    LOOSE_TYPES,
    WORDS,
    complete,
    decode,
    pinned,
)
from autotune.amd.tensile_problem import Part, find_part
from autotune.amd.tensile_runner import Runner, RunSetup, Tree
from autotune.amd.tensile_search import ROUNDS, candidates
from autotune.cli.doctor import check_tensilelite
from autotune.inputs.gemm import torch_gemm
from autotune.space.values import Point
from tests.amd.tensile_records import a_name, records
from tests.amd.tensile_trees import CLIENT, LAYOUTS, a_checkout
from tests.stand_ins.naming import PREFIX
from tests.support import outside_data, write

SHAPE = "512x1024x8192"
MI350X = Part("gfx950", 256)
TWO_ROUNDS = "--skip=tile,mapping,reads,stores"
AUTO_MAPPED = {"StreamK": 3, "GlobalSplitU": 0, "WorkGroupMappingXCC": -1}

pytestmark = pytest.mark.filterwarnings("ignore:this tree can screen values only")


def written(config):
    """Every parameter and value in a config's text."""
    ((_, group),) = yaml.load(config, yaml.CSafeLoader)["BenchmarkProblems"]
    fork = {name: values for each in group["ForkParameters"] for name, values in each.items()}
    (entries,) = fork.pop("Groups", [[]])
    shared = [(name, value) for name, (value,) in fork.items()]
    return shared + [pair for entry in entries for pair in entry.items()]


def setup_and_start(name, arch="gfx950"):
    decoded = decode(name, arch)
    setup = RunSetup(torch_gemm(512, 1024, 8192), decoded.problem_type, Part(arch, 256))
    return setup, Point(pinned(decoded, arch))


def with_new_values(kernels):
    """Keep the kernels that have a value which no earlier one had, since YAML is slow to write."""
    first_with = {}
    for kernel in kernels:
        for name, value in kernel.data.items():
            first_with.setdefault((name, repr(value)), kernel)
    return list(dict.fromkeys(first_with.values()))


def test_every_pin_and_round_has_upstreams_types():
    allowed = json.loads(outside_data("tensilelite/parameter_types.json").read_text())
    real = [*records("solutions.jsonl.gz"), *records("solutions-regenerated.jsonl.gz")]
    names = [(r["name"], r["arch"]) for r in real if r["style"] != "custom"][::12]
    unlisted = {*decode(a_name()).parameters, *LENGTHS, *WORDS, "ISA", "Kernel", "LocalSplitU"}
    names.append((a_name(newest=True, **dict.fromkeys({*KNOWN} - unlisted, 1)), "gfx950"))
    seen = set()
    for number, (name, arch) in enumerate(reversed(names)):
        setup, start = setup_and_start(name, arch)
        rounds = [candidates(setup, start, name) for name in ROUNDS if number % 100 == 0]
        for points in [[], *rounds]:
            config = setup.config(with_new_values([start, *points]))
            seen |= {(parameter, type(value).__name__) for parameter, value in written(config)}
    assert not {(name, kind) for name, kind in seen if kind not in allowed.get(name, [kind])}
    # Upstream checks no type for the first two, and has dropped the last.
    assert {name for name, _ in seen} - allowed.keys() == {
        *("AssertAIGreaterThanEqual", "AssertAILessThanEqual", "MbskPrefetchOpt")
    }


@pytest.mark.filterwarnings("ignore:the pin may not be")
def test_a_pin_has_exact_types(cli):
    name = a_name(GlobalReadPerMfma=1, **dict.fromkeys(LATER_SWITCHES, 1))
    fork = dict(written(cli("tensile", "pin", name, SHAPE).out))
    kinds = {name: type(fork[name]) for name in ("GlobalReadPerMfma", "TailloopInNll", "StreamK")}
    assert kinds == {"GlobalReadPerMfma": float, "TailloopInNll": bool, "StreamK": int}


def test_values_from_logic_files_get_exact_types_and_old_names(tmp_path):
    name = f"{PREFIX}_MT64x64x64_MI16x16x1_SN_MIWT2_2"
    solution = {"SolutionNameMin": name, "ClusterLocalRead": True, "GlobalReadPerMfma": 1}
    solution |= {"TDMSplit": 0, "TileProcessingStrategy": "StreamK", "PersistentXCCMapping": 8}
    logic = {"ArchitectureName": "gfx950", "DefaultSolution": {"WorkAssignment": "Hybrid"}}
    path = write(tmp_path / "logic.yaml", yaml.dump(logic | {"Solutions": [solution]}))
    kernel = pinned(complete(decode(name, "gfx950"), path), "gfx950")
    asked = ("ClusterLocalRead", "GlobalReadPerMfma", "TDMSplit", "StreamK", "StreamKXCCMapping")
    assert [repr(kernel[each]) for each in asked] == ["1", "1.0", "False", "5", "8"]


def test_a_tree_that_checks_types_gets_its_own_and_screens_them(tmp_path):
    strict, old = (Tree(a_checkout(tmp_path / layout, layout)) for layout in ("newest", "old"))
    types = strict.types()
    assert types["SwInstructionPrefetch"] is bool and "LocalWritePerMfma" not in types
    setup, start = setup_and_start(a_name(SwInstructionPrefetch=1))
    assert "cannot be of type int" in strict.screen(setup, [start])[0].reason
    assert old.screen(setup, [start])[0].reason is None


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("TPSN", (0, 0, 0, 0)),
        ("PXCCM8_TPSSK_WASG_WQS0", (3, 0, 8, 0)),
        ("PXCCM0_TPSSK_WADWQ_WQS1", (4, 0, 0, 1)),
        ("PXCCM0_TPSSK_WAH_WQS0", (5, 0, 0, 0)),
        ("PXCCM4_TPSDP_WASG_WQS0", (3, 1, 4, 0)),
        ("SK4_SKFDPO0_SKWS1_SKXCCM0", (4, 0, 0, 1)),
    ],
)
def test_stream_ks_new_tokens_are_pinned_under_the_old_names(tokens, expected):
    decoded = decode(a_name().replace("SK0_SKXCCM0", tokens))
    kernel = pinned(decoded, "gfx950")
    names = ("StreamK", "StreamKForceDPOnly", "StreamKXCCMapping", "StreamKWorkStealing")
    assert tuple(kernel[name] for name in names) == expected
    assert not decoded.unknown and kernel.keys() <= {*KNOWN}


def test_a_new_kernels_name_does_not_settle_a_fixed_mapping():
    name = a_name(newest=True).replace("_WGM8_", "_")
    assert "WorkGroupMappingXCC" not in decode(name).parameters
    assert decode(name.replace("WGMXCC1_", "WGMXCCn1_")).parameters["WorkGroupMappingXCC"] == -1


@pytest.mark.parametrize("round_name", ["split-k", "stream-k"])
def test_no_candidate_keeps_an_option_that_its_mode_refuses(round_name):
    setup, start = setup_and_start(a_name(newest=True, StreamKForceDPOnly=1, **AUTO_MAPPED))
    points = candidates(setup, start, round_name)
    assert points and not any(point["StreamKForceDPOnly"] for point in points)
    for point in points:
        may_be_derived = point["StreamK"] != 0 and point["StreamKXCCMapping"] == 0
        assert (point["WorkGroupMappingXCC"] == -1) == may_be_derived


@pytest.mark.filterwarnings("ignore:the pin may not be")
@pytest.mark.parametrize(
    ("layout", "modes"), [("old", {0, 1, 2, 3}), ("newest", {0, 3, 4, 5}), (None, {0, 3})]
)
def test_only_the_modes_that_the_tree_lists_are_offered(cli, tmp_path, layout, modes):
    tree = ["--tree", a_checkout(tmp_path, layout)] if layout else []
    options = ["--start", a_name(), f"{TWO_ROUNDS},split-k", "--dry-run", *tree]
    (row,) = cli.json("tensile", "tune", SHAPE, *options)
    assert {v for n, v in written(Path(row["config"]).read_text()) if n == "StreamK"} == modes


@pytest.mark.filterwarnings("ignore:the pin may not be")
@pytest.mark.parametrize("layout", [*LAYOUTS, None])
def test_a_search_runs_in_each_layout(cli, tensile, tmp_path, layout):
    tree = ["--tree", a_checkout(tmp_path / "a checkout", layout)] if layout else []
    tensile.behave(newest=layout != "old")
    start = a_name(SwInstructionPrefetch=1, **({} if layout == "old" else AUTO_MAPPED))
    result = cli.json("tensile", "tune", SHAPE, "--start", start, TWO_ROUNDS, *tree)
    assert all(step["timed"] and not step["notes"] for step in result["steps"][:3])
    assert result["gain"]["verdict"] == "faster" and result["logic"]
    client = ["--prebuilt-client", str(tmp_path / "a checkout/tensilelite" / CLIENT)]
    assert {tuple(call[2:]) for call in tensile.calls} == {tuple(client * (layout == "renamed"))}


def test_what_is_wrong_with_the_client_is_told_before_any_run(cli, tensile, tmp_path):
    renamed, newest = (a_checkout(tmp_path / layout, layout) for layout in ("renamed", "newest"))
    (renamed / "tensilelite" / CLIENT).unlink()
    tune = ["tensile", "tune", SHAPE, "--start", a_name(), "--tree"]
    assert "invoke build-client" in cli(*tune, renamed, status=2).err
    assert "configure_client" in cli(*tune, newest, "--client", tensile.path, status=2).err
    assert not tensile.calls
    assert "invoke build-client" in check_tensilelite(renamed).text


def test_runs_from_before_exact_types_are_reused(tensile, tmp_path):
    setup, start = setup_and_start(a_name(GlobalReadPerMfma=1, TailloopInNll=1))
    loose, config = replace(setup, types=LOOSE_TYPES), setup.config([start])
    former = config.replace("Mfma: [1.0]", "Mfma: [1]").replace("Nll: [true]", "Nll: [1]")
    assert former != config and former == loose.config([start])
    runners = [Runner(["Tensile"], own, tmp_path) for own in (loose, setup)]
    folders = {runner.run("starts", [start])[1] for runner in runners}
    assert len(folders) == len(tensile.calls) == 1


@pytest.mark.filterwarnings("ignore:the pin may not be")
@pytest.mark.parametrize(
    ("gpu", "shipped", "device"),
    [
        ("MI350X", "gfx950_id75a3", "75a0"),
        ("MI355X", "gfx950_id75a3", "75a3"),
        ("MI355X", "gfx950", "75a0"),
    ],
)
def test_mi355x_has_its_own_logic_where_the_tree_does(cli, tensile, tmp_path, gpu, shipped, device):
    tree = a_checkout(tmp_path, "old", {f"gfx950/{shipped}/Equality/a.yaml": ""})
    config = cli.json("tensile", "pin", a_name(), SHAPE, "--arch", gpu, "--tree", tree)
    assert config["LibraryLogic"]["DeviceNames"] == [f"Device {device}"]


def test_the_gpu_here_gives_its_chip_id(tmp_path, monkeypatch):
    agent = "Agent 1\n Name: gfx950\n Marketing Name: AMD Instinct MI355X\n Compute Unit: 256"
    write(tmp_path / "rocminfo", f"#!/bin/sh\necho '{agent}'").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    chip_ids = [find_part(name).chip_id for name in (None, "gfx950", "MI350X", "gfx942")]
    assert chip_ids == ["75a3", "75a3", None, None]


def test_a_logic_file_in_the_map_form_names_the_part_too():
    text = "CUCount: '256'\nDeviceNames: [Device 75a3]\n"
    assert MI350X.with_header(text) == "CUCount: null\nDeviceNames: [Device 75a0]\n"
