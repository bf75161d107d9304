import json
import statistics
from pathlib import Path

import pytest
import yaml

from autotune.amd.tensile_names import decode
from autotune.amd.tensile_runner import read_timings
from autotune.files import read_text
from tests.amd.tensile_records import a_name
from tests.stand_ins.tensile import true_us
from tests.support import outside_data, start_python

SHAPE = "512x1024x8192"
FLOPS = 2 * 512 * 1024 * 8192
START = a_name()
SHORT = ["--skip", "tile,mapping,reads", "--skip", "stores"]
DEFAULT, BEST = 300100, 300200

pytestmark = pytest.mark.filterwarnings("default::autotune.errors.AutotuneWarning")


def true_time(name):
    return true_us(decode(name).parameters)


def race_of(bench, solutions, **scenario):
    """Make the stand-in bench offer these names, at these times."""
    rates = {index: FLOPS / us / 1e6 for index, (_, us) in solutions.items()}
    names = {index: name for index, (name, _) in solutions.items()}
    bench.behave(tflops=rates, names=names, **scenario)


def configs(tensile):
    return [yaml.load(Path(call[0]).read_text(), yaml.CSafeLoader) for call in tensile.calls]


def first_kernel(config):
    fork = config["BenchmarkProblems"][0][1]["ForkParameters"]
    shared = {name: values[0] for entry in fork for name, values in entry.items()}
    return shared | shared.pop("Groups", [{}])[0]


def test_the_real_runs_csv_and_log_both_give_its_logic_files_winner():
    folder = outside_data("tensilelite/run-gfx950")
    table, log = (read_text(folder / name) for name in ("00_Final.csv.gz", "tensile.log.gz"))
    (solution,) = yaml.safe_load(next(folder.glob("gfx950_*.yaml")).read_text())[5]
    for texts in [(table, ""), ("", log), (table, log)]:
        timings = read_timings(*texts)
        winner = min(timings.us, key=lambda name: statistics.median(timings.us[name]))
        assert winner == solution["SolutionNameMin"] and not timings.faults
        assert timings.us[winner] == pytest.approx([51647.1, 51612.1], rel=1e-5)


def test_only_finite_rates_above_zero_are_times():
    table = "GFlops, TotalFlops, Cijk_a, Cijk_b, Cijk_c, Cijk_d\n0, 2000, 1e+00, -1, 0, -nan\n0, 20"
    timings = read_timings(table, "")
    assert timings.us == {"Cijk_a": [2]} and timings.faults.keys() == {"Cijk_b", "Cijk_d"}


def test_a_whole_trajectory(cli, tensile, bench):
    faster = a_name(WorkGroupMappingXCC=2)
    solutions = {DEFAULT: START, BEST: faster, 300300: f"Custom_{START}"}
    race_of(
        bench,
        {index: (name, 1.1 * true_time(name[-len(START) :])) for index, name in solutions.items()},
    )
    result = cli.json("tensile", "tune", SHAPE)
    steps = result["steps"]
    assert [step["round"] for step in steps] == [
        *("start", "tile", "split-k", "mapping", "reads", "stores", "stream-k", "final")
    ]
    assert result["start"] == faster and all(step["adopted"] for step in steps[1:-1])
    assert true_time(result["winner"]) == pytest.approx(95)
    assert sum(step["candidates"] for step in steps) <= 1800
    assert result["gain"]["speedup"] == pytest.approx(true_time(faster) / 95, rel=0.01)
    default, _ = result["against_library"]
    assert default["baseline"] == "default"
    assert default["speedup"] == pytest.approx(true_time(START) / 95, rel=0.01)
    assert result["deploy"] and "gfx950_id75a3" in Path(f"tensile-{SHAPE}/advice.txt").read_text()
    assert result["winner"] in Path(result["logic"]).read_text()
    assert first_kernel(yaml.safe_load(Path(result["config"]).read_text()))["StreamK"] == 3

    runs = configs(tensile)
    assert len({call[1] for call in tensile.calls}) == len(runs)
    assert len({json.dumps(run["GlobalParameters"] | {"NumBenchmarks": 0}) for run in runs}) == 1
    incumbents = [true_us(first_kernel(run)) for run in runs[1:13]]
    assert incumbents == sorted(incumbents, reverse=True) and incumbents[0] == true_time(faster)

    table = cli("tensile", "tune", SHAPE).out
    assert len(tensile.calls) == len(runs)
    assert "against the start" in table and "against the default" in table and "To deploy" in table


# With only two rounds, the runs are 01 starts, 02 and 03 Split-K, 04 and 05 Stream-K, 06 final.
@pytest.mark.parametrize(
    ("scenario", "note", "us"),
    [
        ({"traps": {"04": "none valid"}}, "0 valid solutions", 100),
        ({"rejected": ["_SK1", "_SK2", "_SK3"]}, "", 100),
        ({"traps": {"02": "crashes"}}, "Memory access fault", 95),
        ({"traps": {"02": "hangs"}}, "stopped at the limit", 95),
        ({"traps": {"06": "crashes"}}, "Memory access fault", 95),
        ({"traps": dict.fromkeys(["05", "06"], "loses the incumbent")}, "INCUMBENT WAS NOT", 100),
        ({"ungenerable": ["_SK1"]}, "ZeroDivisionError", 95),
        ({"wrong": ["_SK3"]}, "wrong results", 100),
    ],
)
def test_a_round_that_goes_wrong_loses_nothing(cli, tensile, scenario, note, us):
    best_but_for_k = {"MatrixInstruction": [16, 16, 32, 1, 1, 4, 2, 2, 2], "LdsPadA": 16}
    start = a_name(**best_but_for_k, WorkGroupMappingXCC=16, GlobalReadVectorWidthA=8)
    tensile.behave(**scenario)
    result = cli.json("tensile", "tune", SHAPE, "--start", start, *SHORT)
    assert true_time(result["winner"]) == pytest.approx(us)
    assert note in " ".join(note for step in result["steps"] for note in step["notes"])


@pytest.mark.parametrize("run", ["02", "04"])
def test_a_kernel_that_was_wrong_once_never_wins(cli, tensile, run):
    tensile.behave(traps={run: "the incumbent is wrong"}, rejected=["_SK1", "_SK2", "_SK3"])
    result = cli.json("tensile", "tune", SHAPE, "--start", START, *SHORT)
    split = decode(result["winner"]).parameters["GlobalSplitU"]
    if run == "02":
        assert result["gain"] is None and split == 4
    else:  # That algorithm's kernel was wrong, and the other's is as fast.
        wrong = first_kernel(configs(tensile)[3])["GlobalSplitUAlgorithm"]
        assert split == 4 and decode(result["winner"]).parameters["GlobalSplitUAlgorithm"] != wrong


def test_a_round_with_nothing_to_try_is_not_run(cli, tensile):
    skipped = ["--skip", "tile,mapping,reads,stores,stream-k"]
    steps = cli.json("tensile", "tune", "512x1024x64", "--start", START, *skipped)["steps"]
    assert [(step["round"], step["timed"]) for step in steps[1:]] == [("final", 0)]


def test_a_killed_search_resumes(cli, tensile):
    arguments = ["tensile", "tune", SHAPE, "--start", START, *SHORT]
    tensile.behave(traps={"04": "kills the search"})
    killed = start_python("-m", "autotune", *arguments)
    killed.communicate(timeout=60)
    assert killed.returncode == -9
    tensile.behave()
    assert cli.json(*arguments)["gain"]["verdict"] == "faster"
    assert [Path(call[1]).parent.name[:2] for call in tensile.calls] == ["04", "05", "06", "07"]
    cli(*arguments, "--retune")
    assert len(tensile.calls) == 4 + 7


def test_a_kernel_slower_than_the_default_is_never_advised(cli, tensile, bench):
    race_of(bench, {DEFAULT: (f"Custom_{START}", 110), BEST: (START, true_time(START))})
    out = cli("tensile", "tune", SHAPE, *SHORT).out
    assert "Do not deploy this kernel: it does not beat the library's default" in out
    assert "merge" not in out and "against the start" in out


def test_a_baseline_that_the_bench_contradicts_is_flagged(cli, tensile, bench):
    race_of(bench, {DEFAULT: (START, true_time(START) / 10)})
    result = cli.json("tensile", "tune", SHAPE, *SHORT)
    assert "BASELINE IS IN DOUBT" in result["doubts"][0] and not result["deploy"]


def test_a_start_that_cannot_be_built_is_an_error_and_another_takes_its_place(cli, tensile):
    tensile.behave(rejected=["_WGM8_"])
    tensile.in_process = False
    arguments = ["tensile", "tune", SHAPE, "--start", START, *SHORT]
    assert "the first rejection: the scenario says so" in cli(*arguments, status=1).err
    other = a_name(WorkGroupMapping=1)
    result = cli.json(*arguments, "--start", other)
    assert result["start"] == other and "not compared" in result["advice"][0]


def test_a_dry_run_needs_no_tool(cli):
    rows = cli.json("tensile", "tune", SHAPE, "--start", START, "--dry-run", "--skip", "tile")
    assert [row["round"] for row in rows] == ["split-k", "mapping", "reads", "stores", "stream-k"]
    for row in rows:
        config = yaml.safe_load(Path(row["config"]).read_text())
        (group,) = config["BenchmarkProblems"][0][1]["ForkParameters"][-1]["Groups"]
        assert len(group) == row["kept"] + 1 and true_us(first_kernel(config)) == true_time(START)
    assert "--tree" in cli("tensile", "tune", SHAPE, "--start", START, status=2).err
    assert "did you mean 'tile'" in cli("tensile", "tune", SHAPE, "--skip", "tiles", status=2).err
