import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.amd import hipblaslt
from autotune.amd.hipblaslt import KERNELS_VARIABLE
from autotune.amd.tensile_deploy import TensileWinner
from autotune.amd.tensile_problem import Part
from autotune.inputs.gemm import torch_gemm
from autotune.store.store import write_file
from tests.amd.tensile_records import a_name
from tests.amd.tensile_trees import LAYOUTS, a_checkout
from tests.amd.test_tensile_tune import DEFAULT, SHAPE, SHORT, START, race_of, true_time
from tests.stand_ins import StandIn
from tests.stand_ins.tensile import PROBLEM_TYPE
from tests.support import write

TUNED = a_name(StreamK=3, GlobalSplitU=0)
MI355X = Part("gfx950", 256, "75a3")
OWN, SHARED = "gfx950/gfx950_id75a3/Equality", "gfx950/gfx950/Equality"

pytestmark = pytest.mark.filterwarnings("default::autotune.errors.AutotuneWarning")


def logic_of(*names, size=(8, 8, 1, 8), **problem_type):
    solutions = [{"SolutionNameMin": name, "WorkGroup": [16, 4, 1]} for name in names]
    header = [{}, "gfx950", "gfx950", ["Device 75a3"], PROBLEM_TYPE | problem_type]
    return yaml.dump([*header, solutions, [], [[[*size], [0, 1.0]]]], default_flow_style=None)


def names_in(path):
    return [solution["SolutionNameMin"] for solution in yaml.safe_load(path.read_text())[5]]


def a_search(folder, name=TUNED, part=MI355X, objection=None):
    folder.mkdir(parents=True)
    write(folder / "ours.yaml", logic_of(name, size=(1024, 512, 1, 8192)))
    write_file(
        folder / "winner.json",
        TensileWinner(name, torch_gemm(512, 1024, 8192), 0, part, "ours.yaml", objection),
    )
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.yaml")}


@pytest.fixture
def benches(tmp_path, monkeypatch):
    """The bench on the installed library, and on the one that the variable names."""
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    installed, rebuilt = (
        StandIn("hipblaslt_bench", tmp_path / "bin" / name, monkeypatch) for name in ("old", "new")
    )
    (tmp_path / "bin/hipblaslt-bench").touch(0o755)
    run_tool = hipblaslt.run_tool

    def choose(command, seconds, environment=None, **options):
        if command[0].endswith("hipblaslt-bench"):
            index = Path(environment.get(KERNELS_VARIABLE, "/"), "TensileLibrary_lazy_gfx950.dat")
            command = [(rebuilt if index.exists() else installed).path, *command[1:]]
        return run_tool(command, seconds, environment, **options)

    monkeypatch.setattr(hipblaslt, "run_tool", choose)
    race_of(installed, {DEFAULT: (START, true_time(START))})
    return installed, rebuilt


def build(folder, bench, solutions, depth="library/gfx950", **scenario):
    (folder / depth).mkdir(parents=True)
    write(folder / depth / "TensileLibrary_lazy_gfx950.dat", "an index")
    race_of(bench, solutions, git="ffff0000", **scenario)
    return folder


def test_from_a_search_to_a_confirmed_library(cli, tensile, benches, tmp_path):
    tuned = cli.json("tensile", "tune", SHAPE, *SHORT, "-o", "a search")
    tree = a_checkout(tmp_path / "checkout", "old", {f"{OWN}/old.yaml": logic_of("shipped")})
    _, *advised = shlex.split(tuned["advice"][1].replace("YOUR_TENSILELITE", str(tree)))
    steps = cli(*advised, "-o", "a library").out.splitlines()
    assert names_in(Path("a library/logic", OWN, "old.yaml")) == ["shipped", tuned["winner"]]
    *_, logic, built, _, _, arch = shlex.split(steps[-3])
    assert (Path(logic), arch) == (tmp_path / "a library/logic", "gfx950")

    build(Path(built), benches[1], {7: (tuned["winner"], tuned["us"]), 8: (START, 200)})
    out = cli(*shlex.split(steps[-1])[1:]).out
    assert f"export {KERNELS_VARIABLE}='{built}/library/gfx950'" in out and "x faster" in out
    assert KERNELS_VARIABLE not in os.environ


@pytest.mark.parametrize("layout", LAYOUTS)
def test_winners_join_the_file_of_their_type_and_the_checkout_stays(cli, tmp_path, layout):
    shipped = {
        f"{OWN}/a_bias.yaml": logic_of("biased", UseBias=1),
        f"{OWN}/b_other_sizes.yaml": logic_of("other"),
        f"{OWN}/c_our_size.yaml": logic_of("shipped", size=(1024, 512, 1, 8192)),
        f"{SHARED}/c_our_size.yaml": logic_of("fallback"),
    }
    tree = a_checkout(tmp_path / "checkout", layout, shipped)
    before = contents(tree)
    for name in ("first", "second"):
        a_search(tmp_path / "searches" / name, name)
    for _ in range(2):
        result = cli.json("tensile", "deploy", "searches", "--tree", tree)
    assert [names_in(Path(result["logic"], name)) for name in shipped] == [
        *(["biased"], ["other"], ["shipped", "first", "second"], ["fallback"])
    ]
    tool = "-m tensilelite create-library" if layout == "newest" else "bin/TensileCreateLibrary"
    assert tool in result["build"] and contents(tree) == before


@pytest.mark.parametrize("folder", [SHARED, "gfx950/Equality"])
def test_a_new_type_gets_a_file_where_an_older_tree_looks(cli, tmp_path, folder):
    tree = a_checkout(tmp_path, "old", {f"{folder}/ours.yaml": logic_of("biased", UseBias=1)})
    result = cli.json("tensile", "deploy", a_search(tmp_path / "search"), "--tree", tree)
    added = Path(result["logic"], result["merged"][0]["file"])
    assert added.parent == Path(result["logic"], folder) and names_in(added) == [TUNED]
    assert "[Device 75a0]" in added.read_text()
    assert names_in(added.with_name("ours.yaml")) == ["biased"]


def test_a_partitions_winner_stays_out_of_the_whole_gpus_file(cli, tmp_path):
    tree = a_checkout(tmp_path, "old", {f"{OWN}/ours.yaml": logic_of("shipped")})
    search = a_search(tmp_path / "search", part=Part("gfx950", 32, "75a3"))
    logic = Path(cli.json("tensile", "deploy", search, "--tree", tree)["logic"])
    assert names_in(logic / OWN / "ours.yaml") == ["shipped"]
    assert names_in(logic / "gfx950/gfx950_id75a3_32cu/Equality/ours.yaml") == [TUNED]


def test_a_failed_merge_keeps_the_earlier_logic(cli, tmp_path):
    search = a_search(tmp_path / "search")
    sound = a_checkout(tmp_path / "sound", "old", {f"{OWN}/a.yaml": logic_of("shipped")})
    logic = Path(cli.json("tensile", "deploy", search, "--tree", sound)["logic"])
    before = contents(logic.parent)
    broken = a_checkout(tmp_path / "broken", "old", {f"{OWN}/a.yaml": logic_of()})
    assert "no solutions" in cli("tensile", "deploy", search, "--tree", broken, status=1).err
    assert contents(logic.parent) == before


def test_what_cannot_be_deployed_is_refused(cli, tmp_path):
    tree = a_checkout(tmp_path / "checkout", "old", {f"{OWN}/a.yaml": logic_of("shipped")})
    good, slow = a_search(tmp_path / "good"), a_search(tmp_path / "slow", objection="it is slow")
    other = a_search(tmp_path / "other", part=replace(MI355X, arch="gfx942", chip_id=None))
    (tmp_path / "mine/logic").mkdir(parents=True)
    for arguments, cause in [
        (["absent"], "no finished search"),
        ([slow], "it is slow; --force"),
        ([good, other], "a library for each"),
        ([other], "has no aquavanjaram/"),
        ([good, "-o", "mine"], "was not made by"),
        ([good, "--logic", tmp_path], "must lie outside"),
        ([good, "--tree", a_checkout(tmp_path / "bare", "old")], "name it with --logic"),
    ]:
        assert cause in cli("tensile", "deploy", "--tree", tree, *arguments, status=2).err
    assert len(cli.json("tensile", "deploy", good, slow, "--tree", tree)["merged"]) == 1
    assert cli.json("tensile", "deploy", slow, "--tree", tree, "--force")["confirm"].endswith(
        "force"
    )


@pytest.mark.parametrize(
    ("solutions", "scenario", "objection"),
    [
        ({7: (START, 90)}, {}, "picks another solution"),
        ({7: (START, 200), 8: (TUNED, 90)}, {}, "is not the library's own pick"),
        ({7: (TUNED, 90)}, {"wrong": [7]}, "it fails in hipblaslt-bench"),
        ({7: (TUNED, 900)}, {}, "does not beat"),
        ({7: (TUNED, 90)}, {"unsupported": True}, "could not be raced"),
    ],
)
def test_a_race_that_does_not_confirm_the_winner(
    cli, benches, tmp_path, solutions, scenario, objection
):
    library = build(tmp_path / "build", benches[1], solutions, "library", **scenario)
    out = cli("tensile", "confirm", a_search(tmp_path / "s"), "--library", library, status=1).out
    assert "NOT CONFIRMED" in out and objection in out and KERNELS_VARIABLE not in out


def test_what_cannot_be_confirmed_is_refused(cli, benches, tmp_path, monkeypatch):
    confirm = ["tensile", "confirm", a_search(tmp_path / "search"), "--library", tmp_path / "build"]
    assert "holds no library for gfx950" in cli(*confirm, status=2).err
    monkeypatch.setenv(KERNELS_VARIABLE, str(build(tmp_path / "build", benches[1], {}, ".")))
    assert f"unset {KERNELS_VARIABLE}" in cli(*confirm, status=2).err
