import re
import sys
from pathlib import Path

import pytest
import torch

import autotune
from tests.jobs.project import KERNEL, PRICED, RUN, WITH_REFERENCE, git

pytestmark = [pytest.mark.launches, PRICED]

OLD = f"HEAD:{RUN}"
ALONE = "--no-isolate"


@pytest.mark.parametrize(("cost", "verdict"), [(1.0, "tie"), (1.05, "slower"), (0.8, "faster")])
def test_an_edit_to_an_imported_file_is_judged_for_each_shape_and_for_all(project, cost, verdict):
    project.commit()
    project.set(cost)
    found = autotune.diff(OLD, RUN, ["n=100", {"n": 60}])
    assert [(each.verdict, each.outputs) for each in found] == [(verdict, "agree")] * 2
    assert found.verdict == verdict and found.speedup == pytest.approx(1 / cost, rel=0.005)


def test_a_gain_and_an_equal_loss_tie_overall(project, command):
    project.commit()
    project.edit("FACTOR, COST, **", "FACTOR, 1.25 if n > 64 else 0.8, **")
    rows = command.json("diff", OLD, RUN, "n=100", "n=60")
    assert [row["verdict"] for row in rows] == ["slower", "faster"]
    assert rows[0]["overall"] == {"verdict": "tie", "speedup": pytest.approx(1, rel=0.005)}


def test_the_repository_and_the_callers_imports_are_left_as_they_were(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    project.commit()
    project.set(1.5)

    def files():
        paths = (p for p in Path().rglob("*") if p.is_file() and p.parts[0] != "store")
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    before, path, generator = files(), list(sys.path), torch.get_rng_state()
    monkeypatch.setitem(sys.modules, "constants", own := type(sys)("constants"))
    assert autotune.diff(OLD, RUN, "n=60").verdict == "slower"
    assert (files(), sys.path, sys.modules["constants"]) == (before, path, own)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_module_that_is_imported_at_each_call_is_the_sides_own(project):
    project.edit("    scale[triton", "    from constants import COST\n    scale[triton")
    project.commit()
    project.set(2.0)
    assert autotune.diff(OLD, RUN, "n=60").speedup == pytest.approx(0.5, rel=0.005)


def test_two_folders_and_a_file_that_only_git_has(project):
    project.commit()
    Path("other").mkdir()
    Path("scale.py").rename("other/scale.py")
    Path("other/constants.py").write_text("COST, FACTOR = 0.5, 2\n")
    assert autotune.diff(OLD, f"other/{RUN}", "n=60").verdict == "faster"
    git("checkout", "scale.py")
    assert autotune.diff(f"other/{RUN}", RUN, "n=60").verdict == "slower"


def test_the_new_side_tries_the_old_ones_best_and_tune_still_searches_the_rest(project, command):
    project.commit()
    command("tune", RUN, "n=100", "--budget=12", ALONE)
    project.edit("FACTOR, COST, **", 'FACTOR, 0.5 if config.kwargs["BLOCK"] == 64 else 1.1, **')
    project.timed.clear()
    (row,) = command.json("diff", OLD, RUN, "n=100", ALONE)
    assert project.configs_timed(COST=1.0) == {(128, 1)}
    assert len(project.configs_timed(COST=1.1) | project.configs_timed(COST=0.5)) == 8
    assert row["changes"] == ["BLOCK 128 -> 64", "programs 1 -> 2"] and row["verdict"] == "faster"
    assert "8 fastest configs" in row["notes"][0]
    assert "(of a shortlist)" in command("cache", "list").out.splitlines()[-1]
    assert command.json("cache", "export", "table.json") == {"exported": 1}
    assert command.json("tune", RUN, "n=100", ALONE)[0]["raced"]
    assert (16, 1) in project.configs_timed(COST=1.1)


def test_a_shortlist_in_the_store_does_not_hide_a_shipped_winner(project, command, monkeypatch):
    project.commit()
    project.edit("FACTOR * tl", "1.0 * FACTOR * tl")
    command("diff", OLD, RUN, "n=60", ALONE)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("AUTOTUNE_CACHE_DIR", "elsewhere")
        command("tune", RUN, "n=60", ALONE)
        command("cache", "export", "table.json")
    monkeypatch.setenv("AUTOTUNE_TABLE", "table.json")
    assert not command.json("tune", RUN, "n=60", ALONE)[0]["raced"]


def test_both_sides_are_timed_on_the_same_memory(project):
    project.commit()
    project.set(1.5)
    autotune.diff(OLD, RUN, "n=60")
    last = project.timed[-22:]
    assert {each["COST"] for each in last} == {1.0, 1.5}
    assert len({(each["x"].data_ptr(), each["y"].data_ptr()) for each in last}) == 1


@pytest.mark.parametrize(
    ("has_reference", "edit", "said"),
    [
        (False, ("FACTOR * tl", "3 * tl"), "y differs from the old one in 60 of 60"),
        (False, ("n), offsets < n)", "n), offsets < n - 1)"), "y "),
        (False, ("tl.store(y + offsets,", "tl.store(x + offsets,"), "x differs from the old one"),
        (True, ("FACTOR * tl", "3 * tl"), "differs from the reference"),
    ],
)
def test_a_wrong_edit_fails_and_is_not_timed(project, command, has_reference, edit, said):
    if has_reference:
        project.edit(*WITH_REFERENCE)
    project.commit()
    project.edit(*edit)
    (row,) = command.json("diff", OLD, RUN, "n=60", ALONE, status=1)
    assert (row["verdict"], row["speedup"], row["overall"]["verdict"]) == ("wrong", None, "wrong")
    assert said in row["failure"]


@pytest.mark.parametrize("has_reference", [True, False])
def test_an_edit_that_breaks_only_the_old_winner_fails(project, command, has_reference):
    if has_reference:
        project.edit(*WITH_REFERENCE)
    project.commit()
    project.edit("FACTOR * tl.load", "(FACTOR + BLOCK // 128) * tl.load")
    (row,) = command.json("diff", OLD, RUN, "n=60", "--budget=12", ALONE, status=1)
    assert row["verdict"] == "wrong"
    assert re.match(r"BLOCK=128 .*was right before, but now y differs", row["failure"])


def test_an_edit_is_wrong_if_it_skips_elements_that_hold_the_right_answer_by_luck(project):
    project.edit("torch.empty_like(x)", "2 * x")
    project.commit()
    project.edit("n), offsets < n)", "n), offsets < n - 5)")
    assert "unwritten in 5 elements" in autotune.diff(OLD, RUN, "n=60")[0].failure


def test_a_kernel_that_works_in_place_is_compared_on_its_first_launch(project):
    project.edit("x, torch.empty_like(x), n", "x, x, n")
    project.edit(
        "FACTOR * tl.load(x + offsets, offsets < n)",
        "tl.minimum(tl.load(x + offsets, offsets < n), 1.5)",
    )
    project.commit()
    assert autotune.diff(OLD, RUN, "n=60")[0].outputs == "agree"
    project.edit("1.5", "1.6")
    assert autotune.diff(OLD, RUN, "n=60").verdict == "wrong"


def test_a_renamed_output_and_a_returned_one_are_compared(project):
    project.commit()
    project.edit("def scaled(x, y, n, config):", "def scaled(x, n, config):\n    y = x * 0")
    project.edit("all_kwargs())", "all_kwargs())\n    return y")
    project.edit("x, torch.empty_like(x), n", "x, n")
    assert autotune.diff(OLD, RUN, "n=60")[0].outputs == "agree"
    project.set(factor=3)
    assert autotune.diff(OLD, RUN, "n=60").verdict == "wrong"


def test_sides_that_draw_their_inputs_in_another_order_still_get_the_same(project):
    project.commit()
    project.edit("    x = torch.rand", "    torch.rand(7)\n    x = torch.rand")
    assert autotune.diff(OLD, RUN, "n=60")[0].outputs == "agree"
    project.set(factor=3)
    assert autotune.diff(OLD, RUN, "n=60").verdict == "wrong"


def test_an_output_that_differs_from_run_to_run_is_not_held_against_the_new_side(project):
    project.edit("all_kwargs())", "all_kwargs())\n    y += time.perf_counter_ns() % 99991")
    project.edit("import torch,", "import time, torch,")
    (found,) = autotune.diff(RUN, RUN, "n=60", budget=1)
    assert (found.verdict, found.outputs) == ("tie", "unchecked")
    assert "differs between two runs" in found.notes[0]


def test_what_could_not_be_compared_is_said(project):
    project.edit("torch.rand(n, device=device) + 1", "torch.zeros(n, device=device)")
    (found,) = autotune.diff(RUN, RUN, "n=60")
    assert found.outputs == "unchecked"
    assert "no output could be compared" in found.notes[0]


def test_a_new_side_that_cannot_run_fails(project, command):
    project.commit()
    project.edit("FACTOR * tl", "absent * tl")
    (row,) = command.json("diff", OLD, RUN, "n=60", ALONE, status=1)
    assert row["verdict"] == "failed" and "absent" in row["failure"]


@pytest.mark.parametrize(
    ("old", "said"),
    [
        (f"HEAD~3:{RUN}", "HEAD~3"),
        (f"--help:{RUN}", "--help"),
        ("HEAD:absent.py:run", "HEAD has no file absent.py"),
        ("HEAD:scale.py:rnu", "HEAD:scale.py: unknown function 'rnu'; did you mean 'run'"),
        ("HEAD:scale.py", "name the function"),
        (f"HEAD:../{RUN}", "not a git repository"),
        ("gemm", "unknown argument"),
    ],
)
def test_a_bad_side_gets_one_line(project, command, old, said):
    project.commit()
    error = command("diff", "--", old, RUN, "q=60" if old == "gemm" else "n=60", status=2).err
    assert said in error and error.count("\n") == 1


def test_the_report_shows_it_and_keeps_names_as_text(project, command):
    Path("<i>.py").write_text(KERNEL.replace("FACTOR, COST, **", "FACTOR, 2.0, **"))
    assert (
        "Overall: 2.00x slower. Shapes: 1 slower" in command("diff", RUN, "<i>.py:run", "n=60").out
    )
    assert command.json("report")["diffs"] == 1
    page = Path("report.html").read_text()
    assert "&lt;i&gt;.py:run against scale.py:run" in page and "2.00x slower" in page
    command("cache", "clear", "scaled")
    command("report", status=2)
