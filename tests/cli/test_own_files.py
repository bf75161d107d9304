"""A command replaces only a file that it wrote, and a table loses no winner."""

import gzip
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from autotune import Space
from autotune.inputs.gemm import Demand, torch_gemm
from autotune.inputs.logs import is_log_text, log_text
from autotune.space.space import is_space_text
from autotune.spaces import FOLDER
from autotune.store.store import Store, read_table
from autotune.targets import target_named
from tests.amd.tensile_records import a_name
from tests.support import a_problem, a_race, a_record, write, write_table

pytestmark = pytest.mark.filterwarnings("ignore:the pin may not be", "ignore:aiter's own tables")

SHAPE = "512x1024x8192"
TABLE = Path("t.json")
DRY_RUN = ["tensile", "tune", SHAPE, "--start", a_name(), "--arch=gfx950", "--dry-run", "-o", "."]
PIN = ["tensile", "pin", a_name(), SHAPE, "--arch=gfx950", "-o"]


@pytest.fixture(autouse=True)
def results(cli):
    Store().save(a_record(a_problem(M=1), BLOCK=1))


def winners():
    return {r.problem.key["M"]: r.results[0].config["BLOCK"] for r in read_table(TABLE).values()}


@pytest.mark.parametrize("content", [b"my,notes\n", b'{"name": "mine"}', b"\x1f\x8bcut short"])
@pytest.mark.parametrize(
    "command",
    [
        ["report", "-o"],
        ["cache", "export"],
        ["compare", SHAPE, "--csv"],
        ["recheck", "gemm", "--table", TABLE, "--markdown"],
        ["probe", "gemm", SHAPE, "--narrow"],
        ["capture", "true", "-o"],
        ["export", "vllm", "--kernel=gemm"],
        ["export", "aiter-triton", "--kernel=gemm"],
        ["export", "aiter"],
        ["export", "override"],
        PIN,
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_anothers_file_is_refused_before_the_work(cli, command, content):
    a_race(torch_gemm(1, 64, 64))
    write_table(TABLE, [])
    Path("theirs").write_bytes(content)
    (said,) = cli(*command, "theirs", status=2).err.splitlines()
    assert "theirs" in said and Path("theirs").read_bytes() == content


@pytest.mark.parametrize("name", ["out", "out.gz"])
@pytest.mark.parametrize("command", [["report", "-o"], ["cache", "export"], PIN])
def test_an_empty_file_and_then_the_commands_own_are_replaced(cli, command, name):
    Path(name).touch()
    for _ in range(2):
        cli(*command, name)
    assert [path.name for path in Path().glob("out*") if path.stat().st_size] == [name]


def test_a_default_name_gives_way_and_its_substitute_is_reused(cli):
    theirs = write(Path("report.html"), "<p>An autotune report of my own</p>")
    assert [cli.json("report")["page"] for _ in range(2)] == ["report-2.html"] * 2
    assert "my own" in theirs.read_text()


@pytest.mark.parametrize("name", ["tile.yaml", "winner.yaml", "winner.json", "advice.txt"])
def test_a_search_leaves_anothers_file_in_its_folder(cli, name):
    theirs = write(Path(name), "mine")
    assert name in cli(*DRY_RUN, status=2).err and theirs.read_text() == "mine"


def test_a_capture_is_told_from_the_librarys_own_log():
    ours = log_text([Demand(torch_gemm(1, 2, 3))])
    assert is_log_text(ours * 2) and not is_log_text(ours + "a note\n")
    assert not is_log_text(ours.replace("transA", "stride_a: 0, transA"))


def test_a_narrowed_space_is_told_from_a_persons():
    space = Space.load(FOLDER / "gluon_gemm.yaml")
    target = target_named("gfx942")
    ours = space.narrowed_text(target, [(space.bind(target, dict.fromkeys("MNK", 512)), {})])
    assert is_space_text(ours) and not is_space_text(f"# Mine now.\n{ours}")
    assert not is_space_text("axes:\n  BLOCK: [1, 2]\n")


@pytest.mark.parametrize("narrowing", [[], ["gemm"], ["--shape", "M=1"]])
def test_an_export_updates_its_winners_and_keeps_the_tables_others(cli, narrowing):
    held = [a_record(a_problem(kernel, M=M), BLOCK=9) for kernel, M in [("gemm", 1), ("other", 2)]]
    held[0].results.append(replace(held[0].results[0], space={"rules": ["of another space"]}))
    write_table(TABLE, held)
    assert cli.json("cache", "export", TABLE, *narrowing) == {"exported": 1}
    assert winners() == {1: 1, 2: 9} and "of another space" in (text := TABLE.read_text())
    cli("cache", "export", TABLE, *narrowing)
    assert TABLE.read_text() == text


def test_an_export_keeps_fields_that_a_later_release_added(cli):
    write_table(TABLE, [a_record(a_problem(M=2), BLOCK=9)])
    later = json.loads(TABLE.read_text())
    later["records"][0]["added"] = "later"
    TABLE.write_bytes(gzip.compress(json.dumps(later).encode()))
    cli("cache", "export", TABLE)
    assert later["records"][0] in json.loads(TABLE.read_text())["records"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "upgrade autotune"),
        ('"us": 10.0', '"us": -1', "would lose its damaged records"),
        ("\n  ]\n}", "", "damaged"),
    ],
)
def test_a_table_that_cannot_be_read_whole_is_left_alone(cli, old, new, cause):
    write_table(TABLE, [a_record(a_problem(M=M), BLOCK=9) for M in (2, 3)])
    TABLE.write_text(text := TABLE.read_text().replace(old, new, 1))
    (said,) = cli("cache", "export", TABLE, status=2).err.splitlines()
    assert cause in said and TABLE.read_text() == text
