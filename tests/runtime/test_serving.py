"""Predictions and buckets on gfx942's 304 CUs, for a kernel that takes as long as its waves."""

import traceback

import pytest
import torch
import triton

from autotune import AutotuneWarning, Space, autotune
from autotune.runtime.lookup import MOST_PARTS, Finder, Miss, Policy, ProcessCache
from autotune.space.values import bucket_function, sizes_across
from autotune.store.store import Store
from autotune.targets import target_named
from autotune.tuning.call import bind
from tests.stand_ins.backends import StandInGpu
from tests.support import Clock, stored, write, write_table
from tests.toys import double, over

pytestmark = pytest.mark.compiles

CUS, BLOCKS = 304, [64, 128, 256, 512, 1024, 2048]


@pytest.fixture(autouse=True)
def gpu():
    with (backend := StandInGpu(target_named("gfx942"))).selected():
        yield backend
    double.device_caches.clear()


def time_of(n, block):
    return triton.cdiv(triton.cdiv(n, block), CUS) * (block + 32)


def loss(n, block):
    return time_of(n, block) / min(time_of(n, each) for each in BLOCKS)


def waves():
    return Clock(lambda arguments: time_of(arguments["n"], arguments["BLOCK"]))


def tuned(clock, **options):
    options = {"key": ["n"], "check": False, **clock.options, **options}
    return autotune(space=Space({"BLOCK": BLOCKS}), **options)(double)


def launch(kernel, n):
    kernel[over(n)](torch.ones(n), torch.ones(n), n)
    return kernel.best_config.kwargs["BLOCK"]


def predict(kernel, n):
    return kernel.predict(torch.ones(n), torch.ones(n), n, grid=over(n))


def test_a_prediction_follows_the_grid_and_launches_nothing(gpu):
    assert predict(tuned(Clock(None)), 4096).lookup == "untuned"
    for block in (64, 256, 1024):
        launch(tuned(waves()), block * CUS)
    gpu.launched.clear()
    kernel = tuned(Clock(None))
    hit, miss = predict(kernel, 256 * CUS), predict(kernel, 512 * CUS)
    assert isinstance(miss, triton.Config) and hit == triton.Config({"BLOCK": 256}, num_stages=2)
    assert (hit.lookup, miss.lookup, miss.kwargs) == ("hit", "predicted", {"BLOCK": 512})
    assert not gpu.launched and len(stored()) == 3


def test_a_frozen_miss_is_predicted_from_a_table_alone(cli, monkeypatch, tmp_path):
    for block in (64, 256, 1024):
        launch(tuned(waves()), block * CUS)
    cli("cache", "export", "table.json")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("AUTOTUNE_TABLE", "table.json")
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.warns(AutotuneWarning, match="a config predicted"):
        assert launch(tuned(Clock(None)), 512 * CUS) == 512
    assert not (tmp_path / "empty").exists()


def test_a_bucket_is_split_where_one_config_cannot_serve_it():
    full, one_more = 256 * CUS, 256 * CUS + 16
    kernel = tuned(waves(), buckets={"n": "pow2"})
    assert launch(kernel, full) == 256 and loss(one_more, 256) > 1.1
    assert launch(kernel, full - 160) == 256 and len(stored()) == 1
    assert loss(one_more, launch(kernel, one_more)) == 1 and len(stored()) == 2
    later = tuned(Clock(None), buckets={"n": "pow2"})
    assert [loss(n, launch(later, n)) for n in (one_more, full)] == [1, 1]


def test_a_bucket_is_split_where_a_smaller_size_leaves_cus_idle():
    """The config that would keep them busy was never timed, so no stored time speaks for it."""
    full, smaller = 2048 * CUS, 1536 * CUS
    space = Space({"BLOCK": [512, 2048, 4096]}, constraints=[f"BLOCK > 512 or n < {full}"])
    options = {"key": ["n"], "buckets": {"n": [2**20]}, "check": False, **waves().options}
    kernel = autotune(space=space, **options)(double)
    assert [launch(kernel, n) for n in (full, smaller)] == [2048, 512]


@pytest.mark.filterwarnings("ignore:.*has no stored winner")
def test_a_prediction_a_frozen_call_and_a_tables_lookup_give_one_answer(gpu, monkeypatch, tmp_path):
    full, kernel = 256 * CUS, tuned(waves(), buckets={"n": "pow2"})
    assert launch(kernel, full) != launch(kernel, full + 16)  # The bucket is split.
    write_table(tmp_path / "table.json", stored())
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    later = tuned(Clock(None), buckets={"n": "pow2"})
    for n in (full, full + 16, 2**17, 2**16 + 16, 2**12):
        predicted = predict(later, n)
        assert predicted.kwargs["BLOCK"] == launch(later, n)
        call = later.tunable.call((torch.ones(n), torch.ones(n), n), {}, over(n))
        table = Store.of_table(tmp_path / "table.json")
        bound = bind(later.tunable, call, gpu)
        found = Finder(bound, table, Policy("frozen"), ProcessCache()).find()
        assert isinstance(found, Miss) == (predicted.lookup != "hit") == (n == 2**12)
        assert isinstance(found, Miss) or found.point["BLOCK"] == predicted.kwargs["BLOCK"]


def test_a_miss_reaches_the_search_within_three_calls_of_the_dispatch():
    stacks = []
    launch(tuned(Clock(lambda _: stacks.append(traceback.extract_stack()) or 1.0)), 4096)
    names = [frame.name for frame in stacks[0]]
    assert names.index("search", names.index("dispatch")) - names.index("dispatch") <= 3


def test_however_sizes_vary_a_bucket_is_tuned_a_few_times():
    kernel = tuned(clock := waves(), buckets={"n": [2**20]})
    losses = [loss(n, launch(kernel, n)) for n in range(2**14, 2**19, 16 * 1171)]
    assert 1 < len(clock.values("n")) <= MOST_PARTS
    assert sum(losses) / len(losses) < 1.05


def test_the_sizes_across_a_bucket_stay_in_it():
    assert sizes_across(bucket_function("M", "pow2"), 96, 4) == [128, 112, 80]
    assert sizes_across(bucket_function("M", "pow2"), 1) == []
    assert sizes_across(bucket_function("M", [8]), 100, 2) == [200, 125]


def test_tune_can_cover_whole_buckets_and_names_its_baseline(cli, tmp_path):
    source = """
        from tests.runtime.test_serving import launch, tuned, waves

        def run(n):
            launch(tuned(waves(), buckets={"n": "pow2"}), n)
    """
    write(tmp_path / "mine.py", source)
    write(tmp_path / "today.json", '{"BLOCK": 64}')
    full = 256 * CUS
    rows = cli.json("tune", "mine.py:run", f"n={full}", "--whole-buckets", "--baseline=today.json")
    assert 1 < len(rows) <= MOST_PARTS and {row["against"] for row in rows} == {"baseline"}
    assert all(2**16 < row["sizes"]["n"] <= 2**17 for row in rows)


def test_a_runner_up_steps_in_with_no_search_where_the_winner_is_not_allowed():
    space, clock = Space({"BLOCK": [4, 8, 16, 32]}, constraints=["n % BLOCK == 0"]), Clock()
    options = {"key": ["n"], "buckets": {"n": "pow2"}, "check": False, **clock.options}
    kernel = autotune(space=space, **options)(double)
    assert [launch(kernel, n) for n in (64, 48, 40)] == [32, 16, 8]
    assert clock.values("n") == {64}
