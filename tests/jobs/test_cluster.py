"""Jobs on a real Ray cluster, on loopback. Its GPUs exist only in its books."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from autotune.amd.race import Race
from autotune.store.store import Store
from tests.amd.tensile_records import a_name
from tests.processes import wait_until
from tests.stand_ins import StandIn
from tests.support import CHECKOUT, INTERPRETED, run_python, stored, write

ray = pytest.importorskip("ray")

pytestmark = [pytest.mark.launches, pytest.mark.skipif(not INTERPRETED, reason="its GPUs are none")]

WORKLOAD = """
    import os, signal, time
    from pathlib import Path
    import torch
    from beside import tuned_on_recorded_times

    def run(M, N, K):
        assert not Path(__file__).is_relative_to({folder!r}), "the caller's disk is not ours"
        assert not os.environ["AUTOTUNE_CACHE_DIR"].startswith({folder!r})
        marker = Path({folder!r}, "killed")
        Path({folder!r}, f"{{os.getpid()}}.store").write_text(os.environ["AUTOTUNE_CACHE_DIR"])
        switches = [name for name in os.environ if name.startswith("AMDGCN")]
        devices = [os.environ[f"{{api}}_VISIBLE_DEVICES"] for api in ("HIP", "CUDA")]
        Path({folder!r}, " ".join(devices + switches) + ".seen").touch()
        end = time.monotonic() + 60  # Wait for the other worker, or this one may take every shape.
        while len([*Path({folder!r}).glob("*.seen")]) < 2 and time.monotonic() < end:
            time.sleep(0.05)

        def on_sample(count):
            if N == 8192 and count == 20 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        tuned_on_recorded_times(f"M={{M}} N={{N}} K={{K}}", on_sample)(torch.ones(1), M, N, K)
"""
BESIDE = """
    import itertools, statistics
    import triton
    from autotune import Budget, autotune
    from autotune.search.replay import read_landscape
    from autotune.spaces import FOLDER

    LANDSCAPE = read_landscape(FOLDER / "gemm_H100.csv.gz")

    def tuned_on_recorded_times(problem, on_sample):
        rows = [*filter(None, LANDSCAPE[problem].timings.values())][::40]
        configs = [triton.Config({"us": statistics.median(times)}) for times in rows]
        samples, latest = itertools.count(), []

        def do_bench(run, quantiles):
            on_sample(next(samples))
            run()
            return latest[-1] / 1000

        @autotune(configs, key=["M", "N", "K"], do_bench=do_bench, check=False)
        def recorded(x, M, N, K, config):
            latest.append(config.kwargs["us"])

        return recorded
"""


@pytest.fixture(scope="module")
def address():
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in quiet.items():
            patch.setenv(name, value)
        for vendor in ("CUDA", "HIP"):  # As servers' clusters often have it.
            patch.setenv(f"RAY_EXPERIMENTAL_NOSET_{vendor}_VISIBLE_DEVICES", "1")
        patch.setenv("AMDGCN_USE_BUFFER_ATOMICS", "0")
        patch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
        patch.delenv("AUTOTUNE_CACHE_DIR", raising=False)
        resources = {"num_cpus": 0, "num_gpus": 2, "object_store_memory": 80 * 2**20}
        cluster = ray.init(
            "local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources
        )
        yield cluster.address_info["gcs_address"]
        ray.shutdown()


def on_cluster(address, *arguments):
    done = run_python("-m", "autotune", *arguments, "--ray", address, "--json")
    return json.loads(done.stdout), done.stderr


def test_a_tuning_run_on_two_workers(address, tmp_path, monkeypatch):
    """One run checks several things, since each worker takes seconds to load torch."""
    monkeypatch.delenv("AMDGCN_USE_BUFFER_ATOMICS")
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    beside = runpy.run_path(str(write(tmp_path / "beside.py", BESIDE)), run_name="beside")
    beside["tuned_on_recorded_times"]("M=2048 N=2048 K=2048", int)(torch.ones(1), 2048, 2048, 2048)
    workload = write(tmp_path / "mine.py", WORKLOAD.format(folder=str(tmp_path)))
    shapes = ["2048x2048x2048", "16x8192x4096", "16x16384x4096"]
    tuned, log = on_cluster(address, "tune", f"{workload}:run", *shapes)

    # The caller's result went out, and the others came home though a worker was killed.
    assert [row["raced"] for row in tuned] == [False, True, True]
    assert "was lost, so M=16 N=8192 K=4096 is redone" in log
    records = sorted(stored(), key=lambda record: record.problem.key["N"])
    for row, record in zip(tuned, records, strict=True):
        assert record.results[0].config == row["config"]
        assert row["us"] <= 1.02 * min(timed.config["us"] for timed in record.measurements)

    # Each worker had its own GPU and the caller's switches, and its folder is gone.
    seen = sorted(path.stem for path in tmp_path.glob("*.seen"))
    assert seen == ["0 0 AMDGCN_USE_BUFFER_OPS", "1 1 AMDGCN_USE_BUFFER_OPS"]
    homes = [Path(note.read_text()).parent for note in tmp_path.glob("*.store")]
    wait_until(lambda: homes and not any(map(Path.exists, homes)))


def test_races_and_tensilelites_files_come_home(address, tmp_path, monkeypatch, bench):
    tensile = StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    bench.behave(tflops={300100: 40}, names={300100: a_name()})
    tools = ["--bench", bench.path, "--tensile", tensile.path, "-o", tmp_path / "out"]
    command = [
        "tensile",
        "tune",
        "512x1024x8192",
        *tools,
        "--skip=tile,mapping,reads,stores,split-k",
    ]
    found, _ = on_cluster(address, *command)
    assert len(Store().select(Race)) == 1 and found["winner"] in Path(found["logic"]).read_text()
    assert Path(found["config"]) == tmp_path / "out" / "winner.yaml"
    runs = len(tensile.calls)
    again, _ = on_cluster(address, *command)
    assert (again["logic"], len(tensile.calls)) == (found["logic"], runs)


@pytest.mark.parametrize("wrong", ["127.0.0.1:1", "somewhere"])
def test_an_address_where_there_is_no_cluster_is_refused_at_once(cli, wrong):
    assert "cannot reach Ray" in cli("tune", "gemm", "1x2x3", "--ray", wrong, status=2).err
