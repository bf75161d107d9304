import json

import pytest

from autotune import targets as rocm
from autotune.amd.hipblaslt import BenchProgram
from autotune.amd.race import Race
from autotune.inputs.bench_text import parse_command
from autotune.inputs.gemm import torch_gemm
from autotune.store.store import Store
from tests.stand_ins.hipblaslt_workload import line
from tests.support import start_python, write

DEFAULT, BEST, RIVAL = 300100, 300200, 300300
SHAPE = "512x1024x2048"
REAL_BENCH = rocm.find_rocm_program("hipblaslt-bench")


def option(call, name):
    return call[call.index(name) + 1] if name in call else None


def test_only_replays_decide(cli, bench, tmp_path):
    """AMD's published MI355 figures: default and winner in TFLOPS, and what the race claimed."""
    published = {
        (4096, 4096, 4096): (1174, 1238, 1.33),
        (8192, 1024, 8192): (956, 1057, 1.40),
        (2048, 8192, 2048): (1212, 1185, 1.19),
        (1024, 4096, 4096): (746, 848, 1.35),
    }
    bench.behave(
        inflation=1.1,
        **{
            "x".join(map(str, sizes)): {
                "tflops": {DEFAULT: default, BEST: best},
                "claimed": {BEST: default * claim},
            }
            for sizes, (default, best, claim) in published.items()
        },
    )
    log = write(tmp_path / "log", "".join(line(*sizes) for sizes in published))
    races = cli.json("race", log, "--bench", bench.path)
    assert [(r["default_index"], r["winner_index"], r["verdict"]) for r in races] == [
        (DEFAULT, BEST, "faster"),
        (DEFAULT, BEST, "faster"),
        (DEFAULT, DEFAULT, "slower"),
        (DEFAULT, BEST, "faster"),
    ]
    for race, (default, best, claim) in zip(races, published.values(), strict=True):
        assert race["gain"]["speedup"] == pytest.approx(best / default, abs=0.01)
        raced = race["gain"]["baseline_us"] / race["challenger"]["raced_us"]
        assert raced == pytest.approx(claim, abs=0.02)
    table = cli("race", log).out
    assert "challenger: tile 128x128x64, 16x16 instruction, 2x2 waves" in table
    assert "inflated" in table and table.count("adopt") == 3 and "keep the default" in table


def test_commands_are_rebuilt_and_run_in_a_clean_environment(cli, bench, tmp_path, monkeypatch):
    bench.in_process = False
    monkeypatch.setenv("HIPBLASLT_TUNING_FILE", "spoils-replays")
    text = line(1024, 512, 2048, more="--splitk 2 --flush") + "workSpaceSizeInBytes=1048576 "
    (race,) = cli.json("race", write(tmp_path / "log", text), "--device", 1)
    assert race["winner_index"] == BEST and race["timed"] == 4
    calls = [call for call in bench.calls if "--rotating" in call]
    size = 2 * (1024 * 2048 + 512 * 2048 + 1024 * 512)
    for call in calls:
        rotating = int(option(call, "--rotating"))
        assert 256 < rotating < 2048 and int(option(call, "--iters")) * size >= rotating * 2**20
        assert (option(call, "--workspace"), option(call, "--device")) == ("1048576", "1")
        assert "--flush" not in call and call.count("--iters") == 1
    final = [option(call, "--solution_index") for call in calls[-18:]]
    assert all(sorted(final[i : i + 2]) == [str(DEFAULT), str(BEST)] for i in range(0, 18, 2))


@pytest.mark.parametrize(
    ("scenario", "decision", "winner"),
    [
        ({"tflops": {DEFAULT: 100, BEST: 100.5}}, "keep the default", DEFAULT),
        ({"tflops": {DEFAULT: 100, BEST: 120}, "short_heuristic": True}, "adopt", BEST),
        ({"tflops": {DEFAULT: 100}}, "keep the default", DEFAULT),
        ({"tflops": {DEFAULT: 100, BEST: 200, RIVAL: 110}, "wrong": [BEST]}, "adopt", RIVAL),
        ({"tflops": {DEFAULT: 100, BEST: 9000}}, "keep the default", DEFAULT),
        ({"tflops": {DEFAULT: 100, BEST: 50}, "wrong": [DEFAULT]}, "adopt", BEST),
        ({"tflops": {DEFAULT: 9, BEST: 8}, "wrong": [DEFAULT, BEST]}, "no correct solution", None),
    ],
)
def test_normal_outcomes(cli, bench, scenario, decision, winner):
    bench.behave(**scenario)
    (race,) = cli.json("race", SHAPE)
    assert (race["decision"], race["winner_index"]) == (decision, winner)


@pytest.mark.parametrize(("trap", "cause"), [("crashes", "Memory access"), ("hangs", "the limit")])
def test_a_race_that_dies_keeps_its_rows(cli, bench, trap, cause):
    bench.behave(**{trap: RIVAL})
    bench.in_process = False
    (race,) = cli.json("race", SHAPE, "--seconds", 1)
    assert race["winner_index"] == BEST
    assert "ended after 3 of 4" in race["notes"][0] and cause in race["notes"][0]


def test_a_failure_with_status_0_is_a_failure_and_the_next_gemm_is_raced(cli, bench):
    bench.behave(**{"8x8x8": {"unsupported": True}})
    failed, good = cli.json("race", "8x8x8", SHAPE)
    assert failed["decision"] == "failed" and "NO solution found" in failed["notes"][0]
    assert good["winner_index"] == BEST
    assert "NO solution found" in cli("race", "8x8x8", status=1).err


def test_mx_is_enumerated_and_has_nothing_to_deploy(cli, bench):
    (race,) = cli.json("race", "hipblaslt-bench -m 512 -n 512 -k 512 -r f8_r --scaleA 3 --scaleB 3")
    assert (race["decision"], race["timed"], race["winner_index"]) == ("nothing to deploy", 4, None)


def test_what_the_workload_ran_is_the_default(cli, bench, tmp_path):
    bench.behave(tflops={DEFAULT: 100, BEST: 120})
    log = write(tmp_path / "log", line(512, 512, 512, BEST) + line(256, 256, 256, 17))
    ran_best, ran_stranger = cli.json("race", log)
    assert (ran_best["default_index"], ran_best["decision"]) == (BEST, "keep the default")
    assert ran_stranger["default_index"] == DEFAULT
    assert "different builds" in ran_stranger["notes"][0]


def test_options_follow_the_release(cli, bench):
    command = "hipblaslt-bench -m 64 -n 64 -k 64 -r f8_r --scaleA 1 --scaleD"
    bench.behave(tflops={DEFAULT: 1})
    cli("race", command)
    assert option(bench.calls[-1], "--scaleD") == "1"
    bench.behave(tflops={DEFAULT: 1}, version=1201)
    with pytest.warns(match="no --scaleD"):
        assert BenchProgram().default(parse_command(command).gemm, 0).rows


def test_results_are_stored_for_one_build(cli, bench):
    def is_raced(*options, **scenario):
        bench.behave(tflops={DEFAULT: 100}, **scenario)
        return cli.json("race", SHAPE, *options)[0]["raced"]

    assert [is_raced(), is_raced(), is_raced("--retune")] == [True, False, True]
    assert is_raced("--workspace", 1) and is_raced(git="99ff99ff")
    assert [race["kernel"] for race in cli.json("cache", "list")] == ["hipblaslt"] * 2
    assert cli.json("cache", "clear", "hipblaslt", "--shape", "1x1x1") == {"cleared": 0}
    assert cli.json("cache", "clear", "hipblaslt", "--shape", SHAPE) == {"cleared": 2}
    assert not Store().select(Race)


def test_a_missing_bench_says_how_to_get_one(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    for options in ([], ["--bench", "absent"]):
        assert "install.sh -c" in cli("race", SHAPE, *options, status=2).err


@pytest.mark.vendor
@pytest.mark.skipif(not REAL_BENCH, reason="needs hipblaslt-bench and an AMD GPU")
def test_the_real_bench(cli):
    (race,) = cli.json("race", "256x512x1024")
    assert race["decision"] in ("adopt", "keep the default") and race["timed"] > 1
    assert race["library"]["arch"].startswith("gfx") and race["default"]["us"] > 0


def test_rows_amid_a_flood_of_warnings_are_all_read(bench, tmp_path):
    noise = "yes 'warning: retrying' | head -n 150000"
    noisy = write(tmp_path / "noisy", f'#!/bin/sh\n{noise}\n"{bench.path}" "$@"\n{noise}\n')
    noisy.chmod(0o755)
    program = BenchProgram(noisy)
    run = program.race(torch_gemm(512, 1024, 2048), 2**25, us=20)
    assert program.library == BenchProgram(bench.path).library
    assert sorted(row.index for row in run.rows) == [DEFAULT, BEST, RIVAL, 300400]
    assert run.number_after("Is supported") == 4 and all(row.name for row in run.rows)


def test_two_commands_race_one_gemm_once(bench):
    races = [start_python("-m", "autotune", "race", SHAPE, "--json") for _ in range(2)]
    raced = [json.loads(race.communicate()[0])[0]["raced"] for race in races]
    assert sorted(raced) == [False, True]
