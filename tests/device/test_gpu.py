"""What only a real GPU can show."""

import time

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, autotune
from autotune.device.backend import current_backend
from autotune.device.timing import Arm
from tests.support import Clock, run_python, stored, write
from tests.toys import blocks, double, over, run_double

pytestmark = pytest.mark.gpu


def test_the_hosts_time_is_kept_out_of_a_sample():
    x = torch.zeros(16, device="cuda")

    def slow_to_launch():
        end = time.perf_counter() + 300e-6
        while time.perf_counter() < end:
            pass
        x.add_(1)

    (samples,) = current_backend().new_timer().measure({0: Arm(slow_to_launch)}, 9).values()
    assert sorted(samples)[4] < 100


def test_a_miss_during_graph_capture_times_nothing_and_is_tuned_later():
    kernel = autotune(blocks(16, 32), ["n"], **(clock := Clock()).options)(double)
    run_double(kernel, 100)
    clock.timed.clear()
    x, y, graph = (
        torch.rand(90, device="cuda"),
        torch.zeros(90, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with pytest.warns(AutotuneWarning, match="graph is being captured"), torch.cuda.graph(graph):
        kernel[over(90)](x, y, 90)
    graph.replay()
    assert torch.equal(y, 2 * x) and not clock.timed
    run_double(kernel, 90)
    assert clock.timed


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.filterwarnings("ignore:.*without isolation")
def test_a_kernel_that_reads_most_of_the_gpus_memory_can_be_tuned(isolate):
    torch.cuda.empty_cache()
    pool = torch.empty(int(0.6 * torch.cuda.mem_get_info()[0]) // 4, device="cuda")
    pool[:100] = 1
    y = torch.zeros(100, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    autotune(blocks(16, 32, 64), isolate=isolate)(double)[over(100)](pool, y, 100)
    assert y.tolist() == [2] * 100
    assert torch.cuda.max_memory_allocated() < pool.nbytes + 2**31
    del pool
    torch.cuda.empty_cache()


def test_an_output_with_no_room_for_copies_is_still_restored(monkeypatch):
    monkeypatch.setattr("autotune.device.backend.Gpu.has_room", lambda gpu, size: False)
    x = torch.ones(100, device="cuda")
    with pytest.warns(AutotuneWarning, match="no room"):
        autotune(blocks(16, 32))(double)[over(100)](x, x, 100)
    assert x.tolist() == [2] * 100


def test_an_isolated_search_survives_hostile_configs():
    assert (
        "one launch took more than 2 s" in run_python("-m", "tests.device.hostile_program").stdout
    )


@triton.jit
def far(x, OFFSET: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + OFFSET + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < 16)


def test_without_isolation_an_illegal_access_is_skipped_by_the_next_run(tmp_path):
    script = """
        import torch
        from tests.device.test_gpu import autotune, blocks, far

        configs = blocks(16, OFFSET=2**40) + blocks(16, 256, OFFSET=0)
        autotune(configs)(far)[1,](torch.zeros(16, device="cuda"))
    """
    script = write(tmp_path / "run.py", script)
    with pytest.raises(AssertionError, match=r"broke this process's GPU|Memory access fault"):
        run_python(script)
    assert f"skipping OFFSET={2**40}" in run_python(script).stderr.replace("BLOCK=16 ", "")
    assert stored()[0].results[0].config["OFFSET"] == 0
