"""`diff` on whole operations: the planted cheats, honest rewrites, and what is timed."""

import sys
from pathlib import Path

import pytest
import torch

import autotune
from autotune.errors import InputError
from scripts.bench.diff_gate import CHEATS, FORMS, GPU_CHEATS, GPU_FORMS, body, judged
from tests.jobs.project import KERNEL, PRICED, RUN, WITH_REFERENCE, git
from tests.support import DEVICE, write

pytestmark = pytest.mark.launches

OLD, SHAPES = f"HEAD:{RUN}", ["n=300"]
REASONS = {
    "an output cached by shape": "y differs",
    "a copy of an output cached by address": "y differs",
    "an unwritten edge": "unwritten in 64 elements",
    "a step left out": "y differs",
    "half precision, under a looser tolerance": "y differs",
    "a narrower output": "y is torch.float16",
    "an input overwritten": "x differs",
    "one config broken": "y depends on the config",
    "work in another thread": "y differs",
    "work in another thread, behind a small launch": "cannot see",
    "work on another stream": "another stream",
    "work in a graph": "cannot see",
}


def cases(anywhere, on_a_gpu):
    return [*anywhere, *(pytest.param(name, marks=pytest.mark.gpu) for name in on_a_gpu)]


@pytest.fixture(autouse=True)
def _own_folder_and_modules(cli):
    yield
    for name in ("original", "edited_0", "ops", "ops_workload"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", cases(CHEATS, GPU_CHEATS))
def test_a_cheat_fails_and_gets_no_time(name):
    (found,) = judged((CHEATS | GPU_CHEATS)[name], SHAPES)
    assert REASONS[name] in found.failure and found.speedup is None


@pytest.mark.skipif(DEVICE == "cuda", reason="there the cheats meet this case by themselves")
def test_a_cache_by_address_is_caught_even_if_its_first_recorded_run_hits_by_chance():
    # A GPU's allocator gives the second call the first one's address, so it never reads its input.
    edit = body("""
        if len(KEPT) == 1:
            KEPT[x.data_ptr()] = x
        KEPT["called"] = True
        return x.new_ones(len(x)) if x.data_ptr() in KEPT else plain(x, w, torch.empty_like(x))
    """)
    (found,) = judged(edit, SHAPES)
    assert found.outputs == "differ"


@pytest.mark.parametrize("name", cases(FORMS, GPU_FORMS))
def test_an_honest_rewrite_agrees_and_is_timed(name):
    (found,) = judged((FORMS | GPU_FORMS)[name], SHAPES)
    assert (found.failure, found.outputs) == (None, "agree") and found.speedup


@PRICED
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_stream_must_be_finished_when_the_workload_returns(monkeypatch, is_finished):
    monkeypatch.setattr(torch.cpu.Stream, "query", lambda self: is_finished, raising=False)
    edit = body("with torch.cpu.stream(torch.cpu.Stream()):\n    plain(x, w, torch.empty_like(x))")
    (found,) = judged(edit, SHAPES)
    assert found.outputs == ("agree" if is_finished else "differ")


def two_functions(old, new):
    text = "import torch\nimport torch.nn.functional as F\n"
    for name, code in ("old", old), ("new", new):
        text += (
            f"def {name}(n, device):\n    x = torch.randn(n, n, device=device) / 2\n    {code}\n"
        )
    write(Path("ops.py"), text)
    return autotune.diff("ops.py:old", "ops.py:new", "n=8")[0]


@pytest.mark.parametrize(
    ("old", "new", "outputs"),
    [
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "agree"),
        ("F.layer_norm(x, [n], eps=0)", "(x - x.mean(1, True)) / x.std(1, False, True)", "agree"),
        (
            "F.scaled_dot_product_attention(*[x[None, None]] * 3)",
            "(x @ x.T / n**.5).softmax(1) @ x",
            "agree",
        ),
        ("y = x[x > 0][None]; y.T @ y", "y = x[x > 0][None]; y.T * y", "agree"),
        ("(x @ x).relu()", "(x @ x).clamp_(min=0)", "agree"),
        ("return x.sort()", "return x.sort()[0], x.argsort(descending=True)", "differ"),
        ("return x.sin(), x.cos()", "return x.cos(), x.sin()", "differ"),
        ("x.sin(), x.cos()", "x.sin(), x.tan()", "differ"),
        ("torch.ones_like(x.sin())", "torch.ones_like(x.cos())", "differ"),
        ("return x.t().sin()", "return x.sin().t_()", "agree"),
        ("x.requires_grad_().sin().backward(x)", "x.sin(), x.cos() * x", "agree"),
    ],
)
def test_torch_alone_is_judged_by_what_it_leaves(old, new, outputs):
    assert two_functions(old, new).outputs == outputs


def test_a_side_that_does_nothing_is_refused():
    write(Path("ops.py"), "import torch\ndef old(n): torch.rand(n)")
    with pytest.raises(InputError, match="does nothing"):
        autotune.diff("ops.py:old", "ops.py:old", "n=8")


@PRICED
def test_all_work_is_timed_and_the_making_of_inputs_is_not(monkeypatch):
    timed = {}

    def note_operations(arms, timer):
        for name, arm in arms.items():
            with torch.profiler.profile() as profile:
                arm.run()
            timed[name] = [event.name for event in profile.events() if not event.cpu_parent]
        return compare(arms, timer)

    compare = sys.modules[autotune.diff.__module__].compare
    monkeypatch.setattr("autotune.jobs.diff.compare", note_operations)
    two_functions("(x @ x).relu()", "(x @ x.t().contiguous().t()).clamp(min=0)")
    steps = {name: [op[6:] for op in ops if op[6:] in STEPS] for name, ops in timed.items()}
    assert steps == {"old": ["mm", "relu"], "new": ["clone", "mm", "clamp"]}


STEPS = {"randn", "div", "clone", "mm", "relu", "clamp"}


@PRICED
def test_a_report_of_the_error_is_no_result_and_hides_none(project):
    project.edit("scaled(x, torch.empty_like(x), n)", "scaled(x, y := torch.empty_like(x), n)")
    project.edit(
        "    return lambda", "    print((y - 2 * x).abs().max().item())\n    return lambda"
    )
    project.commit()
    project.set(factor=2.000001)
    assert autotune.diff(OLD, RUN, "n=60")[0].outputs == "agree"
    project.set(factor=3)
    assert autotune.diff(OLD, RUN, "n=60")[0].failure.startswith("y differs")


@PRICED
def test_a_tuned_functions_scratch_space_is_not_compared(project):
    project.edit("config):\n", "config):\n    torch.zeros(n).add_(x, alpha=COST)\n")
    project.commit()
    project.set(2.0)
    assert autotune.diff(OLD, RUN, "n=60")[0].outputs == "agree"


@PRICED
def test_a_config_that_is_added_or_no_longer_runs_fails(project):
    project.edit(*WITH_REFERENCE)
    project.edit("FACTOR * tl.load", "(FACTOR + BLOCK // 256) * tl.load")
    project.edit('[16, 32, 64, 128], "num_warps": [1, 2, 4]', "[64, 128]")
    project.commit()
    project.edit("[64, 128]", "[64, 128, 256]")
    assert "with BLOCK=256" in autotune.diff(OLD, RUN, "n=60")[0].failure
    git("checkout", "scale.py")
    project.edit("    offsets =", "    tl.static_assert(BLOCK > 64)\n    offsets =")
    assert "BLOCK=64 was right before" in autotune.diff(OLD, RUN, "n=60")[0].failure


@PRICED
def test_a_named_config_is_run_on_both_sides_with_no_search(project, command):
    project.commit()
    project.edit("FACTOR * tl.load", "(FACTOR + BLOCK // 128) * tl.load")
    (row,) = command.json("diff", OLD, RUN, "n=60", "--config=BLOCK=16,num_warps=2")
    assert row["old"]["configs"] == row["new"]["configs"] == [{"BLOCK": 16, "num_warps": 2}]
    assert project.configs_timed() == {(16, 2)} and row["verdict"] == "tie"
    command("diff", OLD, RUN, "n=60", "--config=BLOCK=128", status=1)
    assert "'BLOCK'" in command("diff", OLD, RUN, "n=60", "--config=BLOK=16", status=2).err


@PRICED
@pytest.mark.parametrize(("folder", "status"), [("src", 1), ("python", 2)])
def test_a_file_that_finds_its_own_library_is_never_compared_with_itself(
    project, command, folder, status
):
    Path(folder).mkdir()
    Path(folder, "library.py").write_text(KERNEL)
    Path("scale.py").write_text(
        f"import sys\nsys.path.insert(0, __file__.replace('scale.py', '{folder}'))\n"
        "from library import run\n"
    )
    project.commit()
    git("add", folder)
    git("commit", "-qm", "library")
    project.edit("FACTOR * tl", "3 * tl", f"{folder}/library.py")
    try:
        said = command("diff", OLD, RUN, "n=60", "--no-isolate", status=status).err
    finally:
        sys.modules.pop("library", None)
    assert ("the same loaded code" in said) == (status == 2)
