"""When a call is tuned, and when the store answers."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, Budget, Space, autotune
from autotune.store.records import Record, now
from autotune.store.store import Store
from autotune.tuning.rehearsal import INTERCEPTOR
from tests.support import DEVICE, Clock, run_python, start_python, stored, write, write_table
from tests.toys import blocks, double, over, run_double

pytestmark = pytest.mark.launches


def fresh(sizes, kernel=double, n=40, form="list", call=None, **options):
    """Decorate anew, as another process would. Returns the winner and what was timed."""
    clock = Clock()
    given = {"configs": blocks(*sizes)} if form == "list" else {"space": Space({"BLOCK": sizes})}
    tuned = autotune(**given, key=["n"], **clock.options, **options)(kernel)
    return run_double(tuned, n, **call or {}), clock.values()


@pytest.mark.parametrize("form", ["list", "space"])
def test_editing_the_space_times_only_what_is_new_beside_the_incumbent(form):
    assert fresh([8, 16, 32], form=form) == (32, {8, 16, 32})
    assert fresh([8, 16, 32], form=form) == (32, set())
    assert fresh([16, 32], form=form) == (32, set())
    assert fresh([4, 8, 16, 32, 64], form=form) == (64, {4, 32, 64})
    assert fresh([8, 16, 32], form=form) == (32, set())
    assert fresh([8, 16], form=form) == (16, {8, 16})
    # What was timed before, but never lost to the incumbent, is timed against it.
    assert fresh([8, 16, 64], form=form) == (64, {16, 64})


def test_an_edit_does_not_reopen_what_the_budget_left_out():
    sizes = [2, 4, 8, 16, 32, 64]
    winner, _ = fresh(sizes, form="space", budget=2)
    assert fresh([*sizes, 128], form="space", budget=2) == (128, {winner, 128})


def test_another_dtype_constant_check_or_kernel_is_tuned_again():
    @triton.jit
    def double(x, y, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)

    for change in (
        {},
        {"call": {"dtype": torch.float16}},
        {"call": {"FAULT": "harmless"}},
        {"reference": lambda x: {"y": 2 * x}},
        {"kernel": double},
    ):
        assert fresh([16, 32], **change) == (32, {16, 32})


def test_the_nearest_shapes_winner_is_tried_first():
    sizes = [1, 2, 4, 8, 16, 32, 64, 128]
    assert fresh(sizes, n=20, form="space")[0] == 128
    assert fresh(sizes, n=30, form="space", budget=2) == (128, {8, 128})


def test_retune_tunes_each_key_once_and_retries_failures(monkeypatch):
    broken = threading.Event()
    broken.set()

    def fail_while_broken(arguments):
        assert not broken.is_set()

    configs = [*blocks(16, 32), triton.Config({"BLOCK": 64}, pre_hook=fail_while_broken)]
    assert run_double(autotune(configs, **Clock().options)(double)) == 32
    broken.clear()
    assert run_double(autotune(configs, **Clock().options)(double)) == 32

    monkeypatch.setenv("AUTOTUNE_RETUNE", "1")
    monkeypatch.setattr("autotune.runtime.lookup.PROCESS_BEGAN", now())
    kernel = autotune(configs, **(clock := Clock()).options)(double)
    assert [run_double(kernel, n) for n in (100, 101)] == [64, 64]
    assert clock.values() == {16, 32, 64} and clock.values("n") == {100}


def test_an_interrupted_search_keeps_its_measurements_and_resumes():
    def tuned(cost):
        space = Space({"BLOCK": [2, 4, 8, 16, 32, 64], "num_warps": [1, 2]}, rounds=["BLOCK"])
        return autotune(space=space, budget=12, **(clock := Clock(cost)).options)(double), clock

    def interrupt(arguments):
        if arguments["num_warps"] == 2:
            raise KeyboardInterrupt
        return 1 / arguments["BLOCK"]

    with pytest.raises(KeyboardInterrupt):
        run_double(tuned(interrupt)[0], 20)
    assert (stored()[0].results, len(stored()[0].measurements)) == ([], 6)
    kernel, clock = tuned(lambda arguments: 1 / arguments["BLOCK"])
    assert run_double(kernel, 20) == 64
    assert (2, 1) not in {(each["BLOCK"], each["num_warps"]) for each in clock.timed}


def test_a_budget_of_seconds_cuts_a_round_short():
    clock = Clock()
    kernel = autotune(blocks(8, 16, 32), budget=Budget(seconds=1e-9), **clock.options)(double)
    assert run_double(kernel) == 8 and clock.values() == {8}


def test_threads_tune_a_key_once():
    one_at_a_time, all_ready = threading.RLock(), threading.Barrier(4)

    def doubled(x, config):
        with one_at_a_time:  # The interpreter is not safe for threads.
            double[over(len(x))](x, y := torch.empty_like(x), len(x), **config.kwargs)
        return y

    def call(tuned, value):
        all_ready.wait()
        return tuned(torch.full((40,), value, device=DEVICE)).tolist()

    tuned = autotune(blocks(16, 32), **(shared := Clock()).options)(doubled)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(call, [tuned] * 4, [1.0, 2.0, 3.0, 4.0]))
    assert results == [[value] * 40 for value in (2, 4, 6, 8)]
    Store().delete(Store().select(Record))
    autotune(blocks(16, 32), **(alone := Clock()).options)(doubled)(torch.ones(40, device=DEVICE))
    assert len(shared.timed) == len(alone.timed) > 0


def test_frozen_never_times_and_says_what_it_looked_for(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.warns(AutotuneWarning, match="no stored winner for n=40.*untuned"):
        assert fresh([16, 32]) == (16, set())
    monkeypatch.setenv("AUTOTUNE_FROZEN", "0")
    fresh([16, 32])
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    assert fresh([16, 32]) == (32, set())
    with pytest.warns(AutotuneWarning, match="n=90.*nearest stored"):
        assert fresh([16, 32], n=90) == (32, set())


def test_a_shipped_table_serves_where_nothing_can_be_written(tmp_path, monkeypatch):
    fresh([16, 32])
    write_table(tmp_path / "table.json", stored())
    monkeypatch.setenv("AUTOTUNE_TABLE", str(tmp_path / "table.json"))
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "table.json" / "unwritable"))
    assert fresh([16, 32]) == (32, set())
    with pytest.warns(AutotuneWarning, match="not being stored"):
        assert fresh([16, 32], n=50) == (32, {16, 32})


RANK = """
    import random
    from autotune import autotune
    from tests.support import Clock
    from tests.toys import blocks, double, run_double

    luck = {block: random.uniform(1, 9) for block in (8, 16, 32, 64)}
    clock = Clock(lambda arguments: luck[arguments["BLOCK"]])
    kernel = autotune(blocks(8, 16, 32, 64), ["n"], **clock.options)(double)
    print(run_double(kernel), bool(clock.timed))
"""


def test_processes_that_share_a_store_tune_once_and_agree(tmp_path):
    script = write(tmp_path / "rank.py", RANK)
    answers = [rank.communicate()[0].split() for rank in [start_python(script) for _ in range(2)]]
    assert len({winner for winner, _ in answers}) == 1
    assert sorted(timed for _, timed in answers) == ["False", "True"]


DANGERS = []


def run_into_danger(arguments):
    if INTERCEPTOR.get() is None:  # It is no dry run.
        for danger in DANGERS:
            danger()


def run_with_a_dangerous_config(*dangers):
    """Returns the winner, and whether anything was timed."""
    DANGERS[:] = dangers
    configs = [triton.Config({"BLOCK": 128}, pre_hook=run_into_danger), *blocks(32, 64)]
    kernel = autotune(configs, ["n"], **(clock := Clock()).options)(double)
    return run_double(kernel), bool(clock.timed)


def test_a_config_during_which_a_run_died_is_skipped_and_then_gets_one_more_try(
    tmp_path, store_folder, monkeypatch
):
    def new_process(folder, *dangers):
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(folder))
        monkeypatch.setattr("autotune.runtime.lookup.PROCESS_BEGAN", now())
        return run_with_a_dangerous_config(*dangers)

    def leave_the_store_as_a_kill_would():
        shutil.copytree(store_folder, tmp_path / "killed twice", dirs_exist_ok=True)
        DANGERS.clear()

    killed = """
        import os, signal
        from tests.runtime.test_storing import run_with_a_dangerous_config

        run_with_a_dangerous_config(lambda: os.kill(os.getpid(), signal.SIGKILL))
    """
    run_python(write(tmp_path / "run.py", killed), status=-signal.SIGKILL)
    with pytest.warns(AutotuneWarning, match="skipping BLOCK=128"):
        assert new_process(store_folder, pytest.fail) == (64, True)
    assert new_process(store_folder, leave_the_store_as_a_kill_would) == (128, True)
    with pytest.warns(AutotuneWarning, match="skipping BLOCK=128"):
        assert new_process(tmp_path / "killed twice", pytest.fail)[0] == 64
    assert new_process(tmp_path / "killed twice", pytest.fail) == (64, False)


@pytest.mark.parametrize(
    ("error", "is_forgiven_twice"),
    [
        (OSError(28, "No space left on device"), True),
        (torch.OutOfMemoryError("out of memory"), False),
    ],
)
@pytest.mark.parametrize("failures", [1, 2])
def test_a_fault_of_the_machine_is_not_held_against_a_config(
    error, is_forgiven_twice, failures, monkeypatch
):
    faults, winners = [], []

    def fail_on_a_bad_day(arguments):
        for fault in faults:
            raise fault

    configs = [*blocks(16, 32), triton.Config({"BLOCK": 64}, pre_hook=fail_on_a_bad_day)]
    monkeypatch.setattr("autotune.runtime.lookup.PROCESS_BEGAN", "9999")  # Each day is a process.
    for day in range(3):
        faults[:] = [error] if day < failures else []
        winners.append(run_double(autotune(configs, **Clock().options)(double)))
    assert winners == [32] * failures + [64 if failures == 1 or is_forgiven_twice else 32] * (
        3 - failures
    )


@triton.jit
def tagged(x, y, n, TAG: tl.constexpr, BLOCK: tl.constexpr):
    double(x, y, n, BLOCK, "")


def test_no_text_from_the_callers_data_is_stored(cli, store_folder):
    @autotune(blocks(16, 32, 64), **(clock := Clock()).options)
    def layer(prompt, batch, by_request, config):
        if config.kwargs["BLOCK"] == 16:
            raise ValueError(f"cannot take {prompt}")
        return (batch["x"] + sum(by_request.values())) * (batch["mode"] == "exact")

    x = torch.ones(4, device=DEVICE)
    for secret in ("a private prompt", "another private prompt"):
        clock.timed.clear()
        layer(secret, {"x": x, "mode": "exact", "tokens": [secret]}, {"private id": x})
    assert not clock.timed and stored()[0].problem.constants == {"batch[mode]": "exact"}
    autotune(blocks(16, 32), **clock.options)(tagged)[over(4)](x, x.clone(), 4, "a private tag")
    cli("cache", "export", "table.json"), cli("report")
    files = [*store_folder.rglob("*.json"), Path("table.json"), Path("report.html")]
    assert not any("private" in file.read_text() for file in files)
