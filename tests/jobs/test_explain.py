from pathlib import Path

import pytest

import autotune
from autotune.jobs.explain import _bounds
from autotune.jobs.results import LaunchFigures, Roofline
from scripts.bench import advice
from tests.jobs.project import PRICED, RUN
from tests.stand_ins.backends import PriceList


@PRICED
@pytest.mark.launches
def test_each_launch_is_timed_and_a_gain_beyond_the_space_is_found(project, command):
    second = "    scale[1,](x, y, n, 2, 0.25, 256, num_warps=4)\n"
    project.edit("\ndef run(", f"{second}\ndef run(")
    (found,) = autotune.explain(RUN, "n=100", budget=12)
    assert [launch.us for launch in found.launches] == pytest.approx([10.5, 2.75], rel=0.005)
    assert found.roofline.bound == "memory"
    assert found.roofline.share == pytest.approx(800 / 8.2e6 / found.us)
    assert [knob.name for knob in found.knobs] == ["BLOCK", "num_warps"]
    (edge,) = found.findings  # One warp is the least there can be.
    assert edge.text.startswith("BLOCK=256 is 1.1") and "outside the space" in edge.text
    assert (edge.cause, edge.change, edge.gain.verdict) == ("edge", {"BLOCK": 256}, "faster")
    assert command.json("report")["explanations"] == 1
    assert edge.text in Path("report.html").read_text()


@PRICED
@pytest.mark.launches
def test_a_winner_inside_its_axis_is_no_edge(project, command):
    project.slowed = {128: 2}
    (row,) = command.json("explain", RUN, "n=100", "--budget=12")
    assert (row["config"]["BLOCK"], row["findings"]) == (64, [])
    assert "BLOCK       64" in command("explain", RUN, "n=100").out


@PRICED
@pytest.mark.launches
def test_a_step_beyond_the_space_that_loses_is_not_advised(project, command):
    project.slowed = {256: 116}
    shown = command("explain", RUN, "n=100", "--budget=12").out
    assert (256, 1) in project.configs_timed()
    assert (
        "BLOCK=256" not in shown and "3 change(s) to one knob, each timed alone, 0 gained" in shown
    )


def advised(command, config, *more):
    (row,) = command.json("explain", RUN, "n=100", "--config", config, *more)
    return [(each["change"], each["gain"]["speedup"]) for each in row["findings"]]


@PRICED
@pytest.mark.launches
def test_a_named_config_is_not_searched_and_its_gains_are_the_true_ones(project, command):
    assert advised(command, "BLOCK=32,num_warps=4") == [
        ({"BLOCK": 64}, pytest.approx(18 / 14, rel=0.003)),
        ({"num_warps": 2}, pytest.approx(18 / 17, rel=0.003)),
    ]
    assert project.configs_timed() == {(32, 4), (16, 4), (64, 4), (32, 2), (32, 8)}


@PRICED
@pytest.mark.launches
@pytest.mark.parametrize(
    ("old", "new", "flags", "knobs"),
    [
        ("", "", [], ["BLOCK", "num_warps"]),
        ("", "", ["--no-isolate"], ["num_warps"]),
        ("FACTOR * tl.load", "(FACTOR + BLOCK // 256) * tl.load", [], ["num_warps"]),
        ('key=["n"]', 'key=["n"], check=False', [], ["num_warps"]),
        ("[1, 2, 4]}", '[1, 2, 4]}, constraints=["BLOCK <= 128"]', [], ["num_warps"]),
        ("torch.rand(n, device=device) + 1", "torch.zeros(n, device=device)", [], []),
    ],
    ids=["right", "no sandbox", "wrong", "unchecked", "forbidden", "blind data"],
)
def test_a_faster_change_is_advised_only_if_known_right(project, command, old, new, flags, knobs):
    if old:
        project.edit(old, new)
    found = advised(command, "BLOCK=128,num_warps=2", *flags)
    assert [knob for change, _ in found for knob in change] == knobs


@PRICED
@pytest.mark.launches
def test_a_change_that_was_only_lucky_when_it_was_chosen_is_not_advised(project, command):
    class Lucky(dict):
        def get(self, block, default):
            choosing = PriceList.sweep_samples + PriceList.confirm_samples
            samples = sum(each["BLOCK"] == 256 for each in project.timed)
            return default if block != 256 else 0.5 if samples <= choosing else 1.2

    project.slowed = Lucky()
    assert advised(command, "BLOCK=128,num_warps=1") == [] and (256, 1) in project.configs_timed()


@PRICED
@pytest.mark.launches
def test_a_change_to_a_listed_config_keeps_its_hook(project, command):
    space = 'space=Space({"BLOCK": [16, 32, 64, 128], "num_warps": [1, 2, 4]})'
    project.edit(space, '[triton.Config({"BLOCK": 64}, num_warps=1, pre_hook=lambda _: None)]')
    assert [change for change, _ in advised(command, "BLOCK=32")] == [{"BLOCK": 64}]


@PRICED
@pytest.mark.launches
def test_the_roofline_is_named_when_nothing_helps(project, command):
    project.speed, project.slowed = 1e5, {256: 2}
    assert "peak memory rate bounds it" in command("explain", RUN, "n=100", "--budget=12").out


def test_the_main_loop_is_named_when_no_peak_rate_is_near():
    loop = {"matrix": 24, "other": 714}
    launch = LaunchFigures(kernel="k", programs=9, last_wave=9, main_loop=loop)
    (note,) = _bounds(Roofline("compute", 3.0, 0.3), [launch])
    assert note == "24 of the 738 instructions in its main loop do matrix work"


@PRICED
@pytest.mark.launches
def test_the_benchmark_tells_a_gain_that_holds_from_one_that_does_not(project, command):
    (row,) = command.json("explain", RUN, "n=100", "--config=BLOCK=32,num_warps=4")
    project.slowed = {64: 1.15}  # It still gains, but by less than was printed.
    pairs = advice.applied(RUN, "n=100", row)
    assert [advice.holds(finding["gain"], gain) for finding, gain in pairs] == [False, True]
