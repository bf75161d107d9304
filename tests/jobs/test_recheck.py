import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import triton

import autotune
from autotune.store.store import read_table
from tests.jobs.project import PRICED, RUN, WITH_REFERENCE
from tests.support import a_problem, a_record, write_table

pytestmark = [pytest.mark.launches, PRICED]

TABLE = Path("table.json")
RECHECK = "recheck", RUN, "--table", TABLE, "--no-isolate"


@pytest.fixture
def ship(project, command, store_folder):
    def tune_and_export(*shapes):
        command("tune", RUN, *shapes or ["n=100"], "--budget=12", "--no-isolate")
        command("cache", "export", TABLE)
        shutil.rmtree(store_folder)
        project.timed.clear()

    return tune_and_export


def edit_table(change):
    table = json.loads(TABLE.read_text())
    for record in table["records"]:
        change(record)
    TABLE.write_text(json.dumps(table))


def test_an_unchanged_table_passes_on_a_gpu_that_is_half_as_fast(project, ship):
    ship("n=100", "n=60")
    project.speed = 0.5
    rows = autotune.recheck(RUN, TABLE)
    assert [(row.key, row.status) for row in rows] == [({"n": 100}, "ok"), ({"n": 60}, "ok")]
    library = rows[0].margins[-1]
    assert len(rows[0].margins) == 4 and library.rival == "library"
    assert library.now.speedup == pytest.approx(library.stored, rel=0.005)


def test_a_loss_in_every_config_shows_against_the_library(project, ship, command):
    ship()
    project.slowed = dict.fromkeys([16, 32, 64, 128], 1.1)
    (row,) = command.json(*RECHECK, status=1)
    assert row["status"] == "slower" and row["reasons"][0].endswith("the library, and was 1.14x")
    command(*RECHECK, "--tolerance=0.2")
    (row,) = command.json(*RECHECK, "--update", status=1)
    assert "no config won back" in row["reasons"][-1]
    command(*RECHECK)


def test_a_table_with_no_stored_shape_or_margin_is_judged_by_its_runners_up(project, ship, command):
    ship()

    def as_a_program_tunes_it(record):
        del record["results"][0]["shape"], record["results"][0]["library"]

    edit_table(as_a_program_tunes_it)
    assert "goes unseen" in command(*RECHECK).out
    project.slowed = {128: 1.4}
    (row,) = command.json(*RECHECK, status=1)
    assert row["status"] == "slower" and "as fast as the config with BLOCK=64" in row["reasons"][0]
    (row,) = command.json(*RECHECK, "--update")
    assert (row["update"], row["updated_config"]["BLOCK"]) == ("raced", 64)
    assert command.json(*RECHECK)[0]["margins"][-1]["stored"]


def test_one_disturbed_measurement_is_no_regression(project, ship):
    ship()

    class Passing(dict):
        def get(self, block, default):
            return 2 if block == 128 and len(project.timed) <= 44 else 1

    project.slowed = Passing()
    assert autotune.recheck(RUN, TABLE)[0].status == "ok" and len(project.timed) == 88


def test_an_update_carries_what_holds_and_races_what_does_not(project, ship, command, monkeypatch):
    ship("n=100", "n=60")
    foreign = a_record(a_problem(N=1), BLOCK=1)
    write_table(TABLE, [*read_table(TABLE).values(), foreign])
    old = triton.__version__
    monkeypatch.setattr(triton, "__version__", "9.0.0")
    price = project.gpu.price

    def worse_at_60(launched):
        return price(launched) * (
            2 if (launched.get("n"), launched.get("BLOCK")) == (60, 128) else 1
        )

    project.library_us = 14
    with replace(project.gpu, price=worse_at_60).selected():
        rows = command.json(*RECHECK, status=1)
        assert [row["status"] for row in rows] == ["missed", "slower"]
        assert f"tuned with Triton {old}, and this is 9.0.0" in rows[0]["reasons"][0]
        rows = command.json(*RECHECK, "--update")
        assert [row["update"] for row in rows] == ["carried", "raced"]
        assert len(project.configs_timed(n=100)) == 4 < len(project.configs_timed(n=60))
        assert [row["status"] for row in command.json(*RECHECK)] == ["ok", "ok"]
    records = [*read_table(TABLE).values()]
    assert records[2] == foreign and [each.problem.triton for each in records[:2]] == ["9.0.0"] * 2
    assert {row["triton"] for row in command.json("cache", "list")} == {old, "9.0.0"}
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", "empty")
    monkeypatch.setenv("AUTOTUNE_TABLE", str(TABLE))
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    served = command.json("tune", RUN, "n=100", "n=60")
    assert [row["config"]["BLOCK"] for row in served] == [128, 64]


@pytest.mark.parametrize(
    ("edit", "status", "said"),
    [
        (("FACTOR * tl", "3 * tl"), "wrong", "differs from the reference"),
        (("FACTOR * tl", "absent * tl"), "broken", "absent"),
        (("FACTOR * tl", "1.0 * FACTOR * tl"), "missed", "the kernel has been edited"),
        (("64, 128]", "64]"), "missed", "its space or list of configs has changed"),
    ],
)
def test_each_kind_of_regression_is_named(project, ship, command, edit, status, said):
    project.edit(*WITH_REFERENCE)
    project.library_us = 30
    ship()
    project.edit(*edit)
    (row,) = command.json(*RECHECK, status=1)
    assert row["status"] == status and said in row["reasons"][0]
    before, is_mendable = TABLE.read_bytes(), status == "missed"
    command(*RECHECK, "--update", "--tolerance=0.5", status=0 if is_mendable else 1)
    assert (TABLE.read_bytes() != before) == is_mendable


def test_another_gpus_winner_misses_is_raced_and_stays_in_the_table(project, ship, command):
    ship()
    edit_table(lambda record: record["problem"].update(device="MI300X"))
    (row,) = command.json(*RECHECK, "--update")
    assert "tuned on MI300X" in row["reasons"][0] and row["update"] == "raced"
    assert len(read_table(TABLE)) == 2 and len(command.json(*RECHECK)) == 1


def test_a_winner_that_no_shape_reaches_does_not_pass(project, ship, command):
    ship("n=100", "n=60")
    project.edit("    x = torch", "    assert n != 60, 'too small'\n    x = torch")
    rows = command.json(*RECHECK, status=1)
    assert [row["status"] for row in rows] == ["ok", "unreached"]
    assert "too small" in rows[1]["reasons"][0]


def test_another_kernels_shapes_add_no_rows(project, ship, command):
    project.edit('key=["n"]', 'key=["n"], buckets={"n": "pow2"}')
    ship()
    others = [a_record(a_problem(n=size), BLOCK=1) for size in (100, 90, 7)]
    write_table(TABLE, [*others, *read_table(TABLE).values()])
    assert [(row["shape"], row["status"]) for row in command.json(*RECHECK)] == [({"N": 100}, "ok")]


def test_each_part_of_a_split_bucket_is_rechecked_and_carried(project, ship, command, monkeypatch):
    project.edit('key=["n"]', 'key=["n"], buckets={"n": [1024]}')
    ship("n=20", "n=200")
    variants = [record.problem.variant for record in read_table(TABLE).values()]
    assert set(variants) == {None, "bucket, part 2"}
    assert [row["status"] for row in command.json(*RECHECK)] == ["ok", "ok"]
    monkeypatch.setattr(triton, "__version__", "9.0.0")
    assert [row["update"] for row in command.json(*RECHECK, "--update")] == ["carried", "carried"]
    assert {record.problem.variant for record in read_table(TABLE).values()} == set(variants)
    assert [row["status"] for row in command.json(*RECHECK)] == ["ok", "ok"]


def test_named_shapes_are_checked_in_place_of_the_tables(project, ship, command):
    ship()
    project.edit("def run(n, device):", "def run(length, device):\n    n = length")
    assert "name the shapes" in command(*RECHECK, status=2).err
    rows = command.json(*RECHECK, "length=100", "length=50", status=1)
    assert [row["status"] for row in rows] == ["ok", "missed"]
    assert "never tuned, and the nearest tuned key is n=100" in rows[1]["reasons"][0]


def test_a_summary_replaces_only_a_summary_and_is_added_to_githubs(ship, command, monkeypatch):
    ship("n=100")
    for _ in range(2):
        command(*RECHECK, "--markdown", summary := Path("summary.md"))
    summary.write_text(text := summary.read_text() + "\nThe tests passed too.\n")
    command(*RECHECK, "--markdown", summary, status=2)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    command(*RECHECK, "--markdown", summary)
    assert summary.read_text().startswith(text + "\n## ") and text.count("## ") == 1


def test_markdown_and_the_report_keep_names_as_text(project, ship, command):
    Path("shapes.csv").write_text("name,n\n<b>a|[x](y)</b>,100\n")
    ship("shapes.csv")
    command(*RECHECK, "--markdown", "summary.md")
    text = Path("summary.md").read_text()
    assert "1 of 1 pass" in text and r"| \<b\>a\|\[x\](y)\</b\> N=100 | ok |" in text
    assert command.json("report")["rechecks"] == 1
    assert "&lt;b&gt;a|[x](y)&lt;/b&gt; N=100<td>ok" in Path("report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*left out")
def test_bad_input_gets_one_line_and_the_table_stays(project, ship, command):
    ship("n=100", "n=60")
    edit_table(lambda record: record["problem"]["key"] == {"n": 60} and record.pop("results"))
    edit_table(lambda record: record.setdefault("results", 7))
    before = TABLE.read_bytes()
    write_table(Path("other.json"), [a_record(a_problem(n=8), BLOCK=1)])
    for arguments, said in [
        (["--update"], "damaged records"),
        (["--update", "--target=gfx942"], "nothing runs with a target"),
        (["--tolerance=3"], "a share such as 0.03"),
        (["--markdown", TABLE], "would replace the table"),
        (["--table=absent.json"], "absent.json"),
        (["--table=other.json"], "other.json has no winners of scaled"),
    ]:
        assert said in command(*RECHECK, *arguments, status=2).err.splitlines()[-1]
    assert TABLE.read_bytes() == before
