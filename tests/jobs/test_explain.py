from pathlib import Path

import pytest

import autotune
from tests.jobs.project import PRICED, RUN


@PRICED
@pytest.mark.launches
def test_each_launch_is_timed_and_a_winner_at_an_edge_is_named(project, command):
    second = "    scale[1,](y, y, n, 1, 0.25, 256, num_warps=4)\n"
    project.edit("\ndef run(", f"{second}\ndef run(")
    (found,) = autotune.explain(RUN, "n=100", budget=12)
    assert [launch.us for launch in found.launches] == pytest.approx([10.5, 2.75], rel=0.005)
    assert found.roofline.bound == "memory"
    assert found.roofline.share == pytest.approx(800 / 8.2e6 / found.us)
    assert [knob.name for knob in found.knobs] == ["BLOCK", "num_warps"]
    (edge,) = found.findings  # One warp is the least there can be.
    assert edge.text.startswith("BLOCK=128 is the largest value") and "19% slower" in edge.text
    assert command.json("report")["explanations"] == 1
    assert edge.text in Path("report.html").read_text()


@PRICED
@pytest.mark.launches
def test_a_winner_inside_its_axis_is_no_edge(project, command):
    project.slowed = {128: 2}
    (row,) = command.json("explain", RUN, "n=100", "--budget=12")
    assert (row["config"]["BLOCK"], row["findings"]) == (64, [])
    assert "BLOCK       64" in command("explain", RUN, "n=100").out
