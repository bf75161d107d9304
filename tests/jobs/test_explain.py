from pathlib import Path

import pytest

import autotune
from autotune.device.compile import Binary
from autotune.jobs.calls import occupancy
from autotune.targets import KIB, target_named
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


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "lds_bytes", "waves_per_simd", "expected"),
    [
        ("sm_90", 4, 32, 0, None, (16, "warp slots")),
        ("sm_90", 8, 129, 0, None, (1, "registers")),
        ("sm_90", 4, 64, 113 * KIB, None, (2, "LDS")),
        ("sm_90", 4, 64, 114 * KIB, None, (1, "LDS")),
        ("gfx942", 4, 130, 0, 3, (3, "registers")),
        ("gfx942", 4, 100, 32 * KIB, 4, (2, "LDS")),
        ("gfx950", 4, 100, 32 * KIB, 2, (2, "waves_per_eu or scalar registers")),
        ("gfx1201", 4, 100, 0, 10, None),
    ],
)
def test_occupancy_names_its_cap(arch, warps, registers, lds_bytes, waves_per_simd, expected):
    binary = Binary(lds_bytes, registers=registers, warps=warps, waves_per_simd=waves_per_simd)
    assert occupancy(binary, target_named(arch)) == expected
