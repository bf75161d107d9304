"""Scheduling, and jobs over the stand-in GPUs of one machine."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from autotune import AutotuneWarning
from autotune.errors import DeviceLost, InputError, TuningError
from autotune.jobs.job import Gpus, Reply
from autotune.jobs.run import ATTEMPTS, device_variables, run_job, schedule
from autotune.jobs.workload import WorkloadJob
from tests.amd.tensile_records import a_name
from tests.jobs.squares import HANGS, KILLS, UNLUCKY, Squares
from tests.stand_ins import StandIn, show_amd_gpus
from tests.support import start_python, stored

lenient = pytest.mark.filterwarnings("default::autotune.errors.AutotuneWarning")


class Scripted:
    name = "scripted"

    def __init__(self, run=lambda item: Reply(item), start=Reply):
        self.run, self.start, self.stop = run, start, lambda: None


def test_the_most_costly_items_go_first():
    reports = schedule(Squares(), [2, 9, 4], [Scripted()])
    assert [report.reply.value for report in reports] == [9, 4, 2]


def test_an_item_that_kills_every_worker_is_given_up_alone():
    seen = []

    def run(item):
        seen.append(item)
        if item == 9:
            raise DeviceLost("it crashed")
        return Reply(item)

    with pytest.warns(AutotuneWarning, match="9 is redone: it crashed"):
        reports = list(schedule(Squares(), [2, 9], [Scripted(run)]))
    assert sorted(seen) == [2] + [9] * ATTEMPTS
    assert {report.position: str(report.reply.error) for report in reports} == {
        1: "it crashed",
        0: "None",
    }


def test_a_gpu_that_does_not_start_is_left_out_unless_it_is_the_last():
    failed = threading.Event()
    broken = Scripted(start=lambda: failed.set() or Reply(error=InputError("it is full")))
    sound = Scripted(lambda item: (failed.wait() and time.sleep(0.1)) or Reply(item))
    with pytest.warns(AutotuneWarning, match="left out: it is full"):
        assert len(list(schedule(Squares(), [1, 2, 3], [broken, sound]))) == 3
    with pytest.raises(InputError, match="it is full"):
        list(schedule(Squares(), [1, 2], [broken]))


@pytest.mark.parametrize(
    ("variables", "is_amd", "devices"),
    [
        ({}, False, ["0", "1"]),
        ({"CUDA": "GPU-ab, 5", "HIP": "0,1"}, False, ["GPU-ab", "5"]),
        ({"CUDA": "0,1", "HIP": "6,3"}, True, ["6", "3"]),
        ({"CUDA": "6,3"}, True, ["6", "3"]),
        ({"ROCR": "6,3"}, True, ["0", "1"]),
    ],
)
def test_workers_stay_within_the_visible_gpus(monkeypatch, variables, is_amd, devices):
    for api in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{api}_VISIBLE_DEVICES", raising=False)
    for api, value in variables.items():
        monkeypatch.setenv(f"{api}_VISIBLE_DEVICES", value)
    names = ["CUDA_VISIBLE_DEVICES", *["HIP_VISIBLE_DEVICES"] * is_amd]
    assert device_variables(Gpus(2, is_amd)) == [dict.fromkeys(names, each) for each in devices]


def test_a_killed_worker_and_a_failed_item_cost_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    shown = []
    failure = pytest.raises(TuningError, match="1 of 5 shapes failed; the first, 13: that is")
    with pytest.warns(AutotuneWarning) as warned, failure:
        run_job(Squares(folder=tmp_path), [1, KILLS, UNLUCKY, 3, 2], shown.extend)
    assert [square for square, _, _ in shown] == [1, 49, 9, 4]
    assert {device for _, device, _ in shown} <= {"4", "6"} and shown[0][2] == "2"
    texts = sorted(str(each.message) for each in warned)
    assert "7 is redone: its process ended with SIGKILL" in texts[0]
    assert texts[1:] == ["every item says this"]


def test_a_hung_worker_is_replaced_and_its_item_redone(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SHAPE_SECONDS", "3")
    shown = []
    with pytest.warns(AutotuneWarning) as warned:
        run_job(Squares(folder=tmp_path), [HANGS, 2], shown.extend)
    assert [square for square, _, _ in shown] == [64, 4]
    assert any("8 is redone: it took more than 3 s" in str(each.message) for each in warned)


@pytest.mark.launches
def test_kernels_are_tuned_on_several_gpus_into_one_store(cli, monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{first},{first}")
    shapes, quick = ["4x16x16", "4x32x16", "4x16x48"], ["--budget", 2, "--no-isolate"]
    with monkeypatch.context() as two_gpus:
        two_gpus.setattr(WorkloadJob, "gpus", lambda job: Gpus(2, is_amd=False))
        two_gpus.setattr("autotune.jobs.run._run_here", None)
        compared = cli.json("compare", *shapes, *quick)
    assert [row["N"] for row in compared] == [16, 32, 16] and len(stored()) == 3
    tuned = cli.json("tune", "gemm", *shapes, *quick)
    assert not any(row["raced"] for row in tuned)
    assert [each["configs"] for each in compared] == [[each["config"]] for each in tuned]


def test_each_race_stays_on_one_gpu_and_a_stopped_job_resumes(cli, bench, tmp_path, monkeypatch):
    show_amd_gpus(tmp_path, monkeypatch, 4)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,1")
    shapes = [f"{M}x64x64" for M in (16, 32, 48)]
    # The largest goes first and holds its GPU, so the other GPU gets both that are left.
    bench.behave(**{"64x48x64": {"hangs": 300100}})
    with start_python("-m", "autotune", "race", *shapes) as process:
        next(line for line in process.stderr if line.startswith("[2/3]"))
        process.send_signal(signal.SIGINT)
        assert "torch M x N x K" in process.communicate(timeout=30)[0]
    used = [
        {call[0] for call in bench.calls_by_device if f"-n {M} " in " ".join(call)}
        for M in (16, 32, 48)
    ]
    assert used in ([{"1"}, {"1"}, {"3"}], [{"3"}, {"3"}, {"1"}])
    bench.behave()
    again = cli.json("race", *shapes)
    assert [(each["M"], each["raced"]) for each in again] == [(16, False), (32, False), (48, True)]


@lenient
def test_tensilelite_searches_several_gemms_each_in_its_folder(cli, tmp_path, monkeypatch, bench):
    StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    show_amd_gpus(tmp_path, monkeypatch, 2)
    bench.behave(tflops={300100: 40}, names={300100: a_name()})
    Path("shapes.txt").write_text("512x1024x8192\n256x1024x8192\n128x1024x8192")
    skipped = ["--skip", "tile,mapping,reads,stores,split-k"]
    found = cli.json("tensile", "tune", "shapes.txt", "--top", 2, "-o", "out", *skipped)
    assert [each["M"] for each in found] == [512, 256]
    for each in found:
        folder = Path(each["config"]).parent
        assert folder.name.startswith(f"tensile-{each['M']}x") and (folder / "advice.txt").exists()
        assert each["winner"] in Path(each["logic"]).read_text()
