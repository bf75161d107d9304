"""`autotune check`, and the rivals that both it and `tune` check."""

import pytest

from autotune.inputs.rows import Shape
from autotune.jobs.check import awkward_shapes, sample_of
from autotune.space.space import Space
from autotune.targets import target_named
from tests.jobs.project import PRICED, RUN, WITH_REFERENCE
from tests.support import stored

QUICK = "--no-isolate"
ONE_WARP = '"num_warps": [1, 2, 4]', '"num_warps": [1]'
GRID = 'triton.cdiv(n, config.kwargs["BLOCK"])'
LIBRARY = "lambda: 2 * x"


@pytest.fixture
def author(project):
    project.edit(*ONE_WARP)
    project.edit("torch.empty_like(x)", "y := torch.zeros_like(x)")
    return project


def failures(command, *arguments, status=1):
    rows = command.json("check", RUN, *arguments, QUICK, status=status)
    return {(row["shape"]["N"], row["config"]["BLOCK"]): row["reason"] for row in rows}


def test_awkward_sizes_move_one_size_at_a_time():
    shapes = awkward_shapes([Shape({"M": 64, "causal": 1}), Shape({"M": 65, "causal": 1})])
    assert [shape.sizes["M"] for shape in shapes] == [80, 1, 66, 81]


def test_a_large_space_gives_a_seeded_sample_of_its_allowed_configs():
    space = Space({name: range(32) for name in "ABC"}, constraints=["A < B"])
    domain = space.bind(target_named("gfx942"), {})
    sample = sample_of(domain, None, 0)
    assert len(set(sample)) == 64 and sample[0] == domain.start
    assert all(point["A"] < point["B"] for point in sample)
    assert sample == sample_of(domain, None, 0) != sample_of(domain, None, 1)


@pytest.mark.launches
def test_a_right_kernel_passes_and_nothing_is_stored(author, command):
    rows = [line.split() for line in command("check", RUN, "n=128", QUICK).out.splitlines()[3:]]
    assert rows == [["scaled", f"N={n}", "4", "0", "0", "library"] for n in (128, 129, 144, 1)]
    assert not stored() and not author.timed


@pytest.mark.launches
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_dropped_edge_fails_only_at_awkward_sizes(author, command, has_reference):
    author.edit(GRID, 'max(1, n // config.kwargs["BLOCK"])')
    if has_reference:
        author.edit(*WITH_REFERENCE)
    assert not failures(command, "n=128", "--exact", status=0)
    found = failures(command, "n=128")
    # At 129 all the configs agree, so that only the reference or the library can tell.
    assert {(129, 16), (129, 128), (144, 32), (144, 128)} <= found.keys()
    assert ("reference" if has_reference else "library differs") in found[129, 16]
    assert (144, 16) not in found or not has_reference


@pytest.mark.launches
def test_a_named_config_is_judged_by_the_others(author, command):
    author.edit(LIBRARY, "None")
    author.edit("FACTOR * tl.load", "(FACTOR + (BLOCK >= 128)) * tl.load")
    assert not failures(command, "n=128", "--exact", "--config", "BLOCK=32", status=0)
    found = failures(command, "n=128", "--exact", "--config", "BLOCK=256")
    assert [*found] == [(128, 256)] and "the configs that agree" in found[128, 256]


@pytest.mark.launches
def test_a_disagreement_with_no_majority_fails(author, command):
    author.edit("FACTOR * tl.load", "(FACTOR + (BLOCK >= 64)) * tl.load")
    assert "no majority" in failures(command, "n=128", "--exact")[128, 64]


@pytest.mark.launches
def test_a_refusal_is_no_failure_unless_the_size_was_given(author, command):
    author.edit("    scale[", '    assert n % config.kwargs["BLOCK"] == 0\n    scale[')
    out = command("check", RUN, "n=128", QUICK).out
    assert "N=129: refused: AssertionError" in out
    assert ["scaled", "N=144", "1", "0", "3", "library"] in map(str.split, out.splitlines())
    assert len(failures(command, "n=129", "--exact")) == 4
    assert "unknown knob" in command("check", RUN, "n=128", "--config", "BLOK=1", status=2).err


@pytest.mark.launches
def test_a_missing_mask_is_caught_in_another_process(author, command):
    author.edit("offsets < n), offsets < n)", "offsets < n))")
    (row,) = command.json("check", RUN, "n=129", "--exact", "--limit=1", status=1)
    assert "writes outside" in row["reason"]


@PRICED
@pytest.mark.launches
def test_the_library_is_timed_afresh(author, command):
    def library_us():
        (row,) = command.json("tune", RUN, "n=128", QUICK)
        return row["library"] and round(row["library"]["baseline_us"])

    assert library_us() == 12
    author.library_us = 5
    assert library_us() == 5 == round(stored()[0].results[0].library.baseline_us)
    author.edit(LIBRARY, "None")
    assert library_us() is None


@PRICED
@pytest.mark.launches
def test_each_named_rival_is_checked(author, command):
    rivals = """{
        "sum": lambda: x + x, "out": lambda: torch.mul(x, 2, out=y), "wrong": lambda: 3 * x,
        "idle": lambda: y, "broken": lambda: x @ x[1:], "silent": lambda: None,
    }"""
    author.edit(LIBRARY, rivals)
    (row,) = command.json("tune", RUN, "n=128", QUICK)
    assert [name for name, gain in row["rivals"].items() if gain] == ["sum", "out", "silent"]
    assert row["library"] == row["rivals"]["sum"] and row["library"]["baseline"] == "sum"
    beginnings = ["wrong differs", "idle differs", "broken fails:", "silent is"]
    assert [" ".join(note.split()[:2]) for note in row["notes"]] == beginnings
    assert "vs silent" in command("tune", RUN, "n=128", QUICK).out
    author.edit('"sum"', '"winner"')
    assert "cannot be called 'winner'" in command("tune", RUN, "n=128", QUICK, status=2).err


@pytest.mark.launches
@pytest.mark.parametrize(
    ("store", "library"),
    [("tl.atomic_add(y + offsets", LIBRARY), ("tl.store(x + offsets", "lambda: x.mul_(2)")],
    ids=["accumulates", "in place"],
)
def test_a_kernel_that_reads_its_output_agrees_with_its_rival(author, command, store, library):
    author.edit("tl.store(y + offsets", store)
    author.edit(LIBRARY, library)
    assert command("check", RUN, "n=128", "--exact", QUICK).out.split()[-1] == "library"
