import gzip
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.test_page import HOSTILE, Page
from tests.support import CHECKOUT, write


def trace_of(*kernels):
    events = [{"cat": "kernel", "name": name, "dur": us} for name, us in kernels]
    events += [{"cat": "cuda_runtime", "name": "cudaGraphLaunch", "dur": 900}]
    Path("trace.json.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return "trace.json.gz"


@pytest.fixture
def profiled(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=":")
    shutil.copy(CHECKOUT / "tests" / "stand_ins" / "profiled_gpu.py", ".")

    def profiled(program, *arguments, status=0):
        command = sys.executable, write(Path("program.py"), program), *arguments
        shown = cli("profile", "--json", "--", *command, status=status)
        return {row["kernel"]: row for row in json.loads(shown.out)}, shown.err

    return profiled


def test_a_traces_kernels_are_told_by_name(cli):
    kinds = {
        "kernel_unified_attention": ("triton-by-name", "autotune run --all"),
        "_gemm_a16_w16_kernel": ("triton-by-name", "autotune run --all"),
        "triton_poi_fused_addmm_0": ("inductor", None),
        "Cijk_Alik_Bljk_BBS_BH_MT256x256x64": ("vendor-gemm", "autotune race"),
        "nvjet_tst_128x256_64x4_TNT": ("vendor-gemm", None),
        "void cutlass::Kernel2<cutlass_80_tensorop_s16816gemm>(Params)": ("vendor-gemm", None),
        "sm90_xmma_fprop_implicit_gemm_bf16": ("other", None),
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL": ("other", None),
        "void at::native::reduce_kernel<512, 1>(int)": ("other", None),
    }
    rows = cli.json("profile", trace_of(*((f"{name}.kd", 1) for name in kinds)))
    assert {row["kernel"]: (row["kind"], row["tuned_by"]) for row in rows} == kinds


def test_a_profile_is_ranked_stored_reported_and_cleared(cli):
    trace = trace_of((HOSTILE, 10), ("attend", 30), ("Cijk_x", 25), ("attend", 35))
    rows = [(r["kernel"], r["us"], r["calls"], r["share"]) for r in cli.json("profile", trace)]
    assert rows == [("attend", 65, 2, 0.65), ("Cijk_x", 25, 1, 0.25), (HOSTILE, 10, 1, 0.1)]
    assert "10% is out of our reach" in cli("profile", trace).out
    assert cli.json("report")["profiles"] == 1
    assert "65% can be tuned by autotune run --all" in Page().text
    assert HOSTILE in Page().text and "script" not in Page().tags
    assert cli.json("cache", "clear") == {"cleared": 1}


def test_what_cannot_be_profiled_is_refused(cli):
    assert "has no GPU kernels" in cli("profile", trace_of(), status=2).err
    assert "no duration" in cli("profile", trace_of(("k", "long")), status=2).err
    assert "give one trace" in cli("profile", trace_of(), "more", status=2).err
    assert "is no trace" in cli("profile", write(Path("train.py"), "pass"), status=2).err
    assert "absent.json" in cli("profile", "absent.json", status=2).err
    assert "cannot run" in cli("profile", "--", "./absent", status=2).err
    assert "used a GPU" in cli("profile", "--", "true", status=1).err
    assert "exit status 1" in cli("profile", "--", "false", status=1).err


def test_every_process_is_counted_however_it_ends(profiled, store_folder):
    program = """
        import glob, multiprocessing, os, signal, sys, time
        import profiled_gpu as gpu

        def work(name, end, **options):
            gpu.initialise(**options)
            gpu.launch("shared", 5)
            gpu.launch("Memcpy HtoD (Pageable -> Device)", 900)
            gpu.launch(name)
            end()

        def die_once_saved():
            pattern = os.environ["AUTOTUNE_PROFILE_FOLDER"] + f"/{os.getpid()}-*.json"
            while not any("killed" in open(path).read() for path in glob.glob(pattern)):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        def exit_code(target, *args, **kwargs):
            child = multiprocessing.get_context("fork").Process(None, target, None, args, kwargs)
            child.start()
            child.join()
            return child.exitcode

        assert exit_code(work, "returned", lambda: None) == 0
        assert exit_code(work, "terminated", lambda: signal.raise_signal(signal.SIGTERM)) == -15
        assert exit_code(work, "killed", die_once_saved, window_seconds=0.01) == -9
        work("parent", lambda: None)
        # A data loader's workers are forked while the profiler runs.
        assert exit_code(sys.exit, 3) == 3
        assert exit_code(signal.raise_signal, signal.SIGTERM) == -15
        assert not {"autotune", "msgspec"} & {*sys.modules}
    """
    rows, printed = profiled(program, "--token=secret")
    calls = {name: row["calls"] for name, row in rows.items()}
    assert calls == {"shared": 4, "returned": 1, "terminated": 1, "killed": 1, "parent": 1}
    assert rows["shared"]["us"] == 20 and not printed
    (stored,) = store_folder.glob(".profiles/*")
    assert "secret" not in stored.read_text()


def test_recording_goes_on_after_a_window_that_torch_fails_on(profiled, cli):
    program = """
        import time, torch
        import profiled_gpu as gpu

        gpu.initialise(window_seconds=0.005)
        report, failures = torch.autograd._disable_profiler, []

        def fail_once():
            window = report()
            if not failures:
                failures.append(window)
                raise RuntimeError("INTERNAL ASSERT FAILED")
            return window

        torch.autograd._disable_profiler = fail_once
        while not failures:
            time.sleep(0.01)
        gpu.launch("after")
    """
    assert profiled(program)[0].keys() == {"after"}
    cli("report")
    assert "failed on a few seconds" in Page().text


def test_a_capture_and_the_programs_own_profiler_are_left_alone(profiled, cli):
    program = """
        import contextlib, time, torch
        import profiled_gpu as gpu

        gpu.initialise(window_seconds=0.005)
        with contextlib.suppress(TypeError, AttributeError):  # There is no real graph.
            torch.cuda.CUDAGraph.capture_begin(None)
        gpu.waits.clear()
        gpu.launch("before")
        time.sleep(0.1)
        assert not gpu.waits
        with contextlib.suppress(TypeError, AttributeError):
            torch.cuda.CUDAGraph.capture_end(None)
        while not gpu.waits:
            time.sleep(0.01)
        assert set(gpu.waits) == {1}

        with torch.profiler.profile() as own:
            torch.ones(2).add(1)
            gpu.launch("after")
        assert "aten::add" in {event.name for event in own.events()}
    """
    assert profiled(program)[0].keys() == {"before"}
    cli("report")
    assert "not recorded in full: it started torch's profiler" in Page().text


KERNELS = """
    import torch, triton, triton.language as tl
    from triton.experimental import gluon
    from autotune import autotune

    configs = [triton.Config({"BLOCK": 16})]

    @triton.heuristics({"EVEN": lambda arguments: True})
    @triton.jit
    def plain(x, BLOCK: tl.constexpr, EVEN: tl.constexpr, NAME: tl.constexpr = "secret"):
        tl.store(x + tl.arange(0, BLOCK), 1.0)

    @triton.autotune(configs, [])
    @triton.jit
    def listed(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 2.0)

    @autotune(configs, [])
    @triton.jit
    def decorated(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 3.0)

    @gluon.jit
    def glued(x):
        pass

    def launch_all(x):
        plain[1,](x, 32), plain[1,](x, 64), listed[1,](x), decorated[1,](x)
"""
KINDS = {"plain": "triton-plain", "listed": "triton-tuner", "decorated": "triton-decorated"}


@pytest.mark.compiles
def test_a_triton_kernels_tuner_and_constexprs_are_observed(profiled):
    program = """
        import kernels_of_test, torch
        from autotune.targets import target_named
        from tests.stand_ins import backends
        import profiled_gpu as gpu

        gpu.initialise()
        with (backend := backends.StandInGpu(target_named("gfx942"))).selected():
            kernels_of_test.launch_all(torch.zeros(64))
            kernels_of_test.glued[1,](torch.zeros(64))
        for name in ["not_tritons", *(metadata.name for metadata in backend.launched)]:
            gpu.launch(name)
    """
    write(Path("kernels_of_test.py"), KERNELS)
    rows, _ = profiled(program)
    assert (rows["plain"]["tuned_by"], rows.pop("glued")["tuned_by"]) == (
        "autotune run --all",
        None,
    )
    assert {name: row["kind"] for name, row in rows.items()} == KINDS | {"not_tritons": "other"}
    assert rows["plain"]["constexprs"] == {"BLOCK": [32, 64], "EVEN": [True], "NAME": []}


@pytest.mark.gpu
def test_a_childs_graph_is_counted_across_windows(profiled):
    program = """
        import multiprocessing, time, torch

        def work():
            from kernels_of_test import launch_all, plain

            x, graph = torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph()
            launch_all(x)
            x @ x
            with torch.cuda.graph(graph):
                plain[1,](x, 32)
                time.sleep(2.2)  # A window would end here.
            for _ in range(300):
                graph.replay()
                time.sleep(0.01)

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    """
    write(Path("kernels_of_test.py"), KERNELS)
    rows, printed = profiled(program)
    assert 295 <= rows["plain"]["calls"] <= 302 and rows["plain"]["us"] > 100, printed
    # A first launch may fall between two windows.
    assert all(rows[name]["kind"] == kind for name, kind in KINDS.items() if name in rows)
    assert "vendor-gemm" in {row["kind"] for row in rows.values()}
