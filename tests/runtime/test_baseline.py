import json

import pytest
import triton

from autotune import AutotuneWarning, Space, autotune
from autotune.errors import InputError
from autotune.inputs.reading import read_baseline
from autotune.tuning.tunable import Options
from tests.support import Clock, stored, write
from tests.toys import double, run_double

SPACE = Space({"BLOCK": [16, 32, 64]})
CLOSE = {"BLOCK": 32}


def tuned(clock, baseline, space=SPACE, **options):
    return autotune(space=space, key=["n"], baseline=baseline, **clock.options, **options)(double)


@pytest.mark.launches
@pytest.mark.parametrize(
    "baseline",
    [
        {"BLOCK": 16},
        triton.Config({"BLOCK": 16}),
        lambda n: {"BLOCK": 16 if n == 100 else 32},
        {"1": CLOSE, "128": {"BLOCK": 16}, "triton_version": "3.6.0"},
    ],
)
def test_the_gain_is_stated_against_the_baseline(baseline):
    assert run_double(tuned(Clock(), baseline)) == 64
    result = stored()[0].results[0]
    assert (result.against, result.start["BLOCK"]) == ("baseline", 16)
    assert result.gain.speedup == pytest.approx(4)


@pytest.mark.launches
def test_a_baseline_outside_the_space_can_win_and_is_forgotten_with_the_argument():
    assert run_double(tuned(Clock(), {"BLOCK": 128}, budget=1)) == 128
    assert stored()[0].results[0].gain.verdict == "tie"
    assert run_double(tuned(Clock(None), {"BLOCK": 128}, budget=1)) == 128
    assert run_double(tuned(Clock(), None)) in SPACE.values_of("BLOCK")


@pytest.mark.launches
def test_a_new_baseline_is_raced_against_the_stored_winner_alone():
    run_double(tuned(Clock(), None))
    assert run_double(tuned(clock := Clock(), {"BLOCK": 128})) == 128
    assert clock.values() == {64, 128}


@pytest.mark.launches
def test_a_wrong_baseline_never_wins_and_is_named():
    space = Space({"BLOCK": [16, 32], "FAULT": [""]})
    baseline, reference = {"BLOCK": 128, "FAULT": "edge"}, lambda x: {"y": 2 * x}
    with pytest.warns(AutotuneWarning) as warned:
        assert run_double(tuned(Clock(), baseline, space, reference=reference)) == 32
    assert any("the baseline, BLOCK=128" in str(each.message) for each in warned)
    assert stored()[0].results[0].against == "start"


@pytest.mark.launches
def test_a_frozen_call_with_nothing_stored_runs_the_baseline(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.warns(AutotuneWarning, match="untuned"):
        assert run_double(tuned(Clock(None), {"BLOCK": 128})) == 128


@pytest.mark.launches
def test_a_larger_budget_goes_on_from_the_stored_search():
    space = Space({"BLOCK": [2**power for power in range(1, 9)]})
    run_double(tuned(first := Clock(), None, space, budget=3))
    run_double(tuned(Clock(None), None, space, budget=3))
    run_double(tuned(second := Clock(), None, space, budget=6))
    assert len(first.values()) == len(second.values() - first.values()) == 3
    assert len(second.values() & first.values()) == 1
    assert stored()[0].results[0].tried == 6


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ({"BLOK": 16}, "unknown knob 'BLOK'"),
        ({"BLOCK": "16"}, "no number"),
        ({"num_warps": 4}, "sets none of BLOCK"),
        ({"16": CLOSE, "large": CLOSE}, "'large', which is no size"),
        ([CLOSE], "must be a config, a function or a table"),
    ],
)
def test_a_bad_baseline_is_refused_at_decoration(baseline, message):
    with pytest.raises(InputError, match=message):
        tuned(Clock(), baseline)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["1", "64", "1024"], ["1", "64", "64", "1024"]),
        (["M_LEQ_64", "M_LEQ_16", "any"], ["M_LEQ_16", "M_LEQ_64", "any", "any"]),
        (["M_LEQ_16", "M_GEQ_64", "M_GEQ_512"], ["M_LEQ_16", None, "M_GEQ_64", "M_GEQ_512"]),
    ],
)
def test_a_table_is_read_as_its_owner_reads_it(names, expected):
    look_up = Options(baseline={name: name for name in names}, key=["M"]).baseline_function
    assert [look_up(M=size) for size in (16, 40, 500, 9000)] == expected


def test_a_file_holds_a_config_or_a_table(tmp_path):
    table = {"1": CLOSE, "64": {"BLOCK": 64}}
    assert read_baseline(write(tmp_path / "table.json", json.dumps(table, indent="\t"))) == table
    assert read_baseline(write(tmp_path / "config.yaml", "BLOCK: 32")) == CLOSE
    with pytest.raises(InputError, match=r"list\.json"):
        read_baseline(write(tmp_path / "list.json", "[1, 2]"))
