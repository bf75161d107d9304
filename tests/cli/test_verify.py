"""`verify --metric`. The programs print figures that follow from what they were served."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from autotune.runtime.patch import patch_this_process
from autotune.servers.output import EntryResult, FileResult
from autotune.store.store import Store
from tests.stand_ins import hipblaslt_workload as workload
from tests.support import CHECKOUT, write

SERVER = """
    import os, sys
    path = os.path.join(os.environ.get("VLLM_TUNED_CONFIG_FOLDER", "tree"), "N=1.json")
    is_tuned = os.path.exists(path) and open(path).read() == "ours"
    print(f"prefill: {57.1 if is_tuned else 73.6} ms")
    print(f"decode: {900 if is_tuned else 1000} tok/s", file=sys.stderr)
    print("score: 5.00")
    print(int(is_tuned), end="", file=open("order", "a"))
"""
PREFILL = "--metric", r"prefill: (\S+)"
SERVE = "--", sys.executable, "server.py"


@pytest.fixture
def server(cli, monkeypatch):
    write(Path("server.py"), SERVER)
    for folder in ("out", "tree"):
        Path(folder).mkdir()
    ours = write(Path("out/N=1.json").absolute(), "ours")
    entry = EntryResult(1, {}, True, [], "id")
    about = "moe", {}, "vllm", "3.6.0", "MI300X", "default", "export it"
    Store().write(FileResult(str(ours), str(ours.parent), *about, [entry], is_written=True))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "out")


def test_one_set_of_runs_judges_each_figure_in_its_own_direction(cli, server):
    shown = cli("verify", "--json", *PREFILL, "--metric", r"decode: (\d+)", "--repeat", 3, *SERVE)
    trial = json.loads(shown.out)
    judged = [(m["better"], round(m["speedup"], 2), m["verdict"]) for m in trial["metrics"]]
    assert judged == [("lower", 1.29, "faster"), ("higher", 0.9, "slower")]
    assert (trial["verdict"], round(trial["speedup"], 2)) == ("slower", 1.08)
    assert trial["unset"] == ["VLLM_TUNED_CONFIG_FOLDER"]
    assert Path("order").read_text() == "10" + "100110"
    assert "run 3 without our results: 73.6 ms" in shown.err and "score: 5.00" in shown.err


def test_a_tie_is_a_normal_answer(cli, server):
    out = cli("verify", "--metric", r"score: (\S+)", "--better=higher", "--repeat=2", *SERVE).out
    assert "higher" in out and "tie (1.00x)" in out and "99% confidence" in out


def test_a_cold_first_run_does_not_hide_a_gain(cli, server):
    write(Path("server.py"), SERVER.replace("57.1", "(57.1 if os.path.exists('order') else 70.0)"))
    trial = json.loads(cli("verify", "--json", *PREFILL, "--repeat=2", *SERVE).out)
    assert (trial["verdict"], trial["metrics"][0]["with_results"]) == ("faster", [57.1, 57.1])


def test_rounding_is_no_gain(cli, server):
    write(Path("server.py"), SERVER.replace("57.1", "12").replace("73.6", "13"))
    assert (
        json.loads(cli("verify", "--json", *PREFILL, "--repeat=2", *SERVE).out)["verdict"] == "tie"
    )


def test_a_file_that_cannot_be_hidden_or_is_not_read_gives_no_verdict(cli, server, monkeypatch):
    monkeypatch.delenv("VLLM_TUNED_CONFIG_FOLDER")
    assert "did not read" in cli("verify", *PREFILL, *SERVE, status=1).err
    write(Path("tree/N=1.json"), "ours")
    refused = cli("verify", *PREFILL, *SERVE, status=1)
    assert "cannot be hidden" in refused.err and not refused.out
    assert Path("order").read_text() == "011"


def test_a_copy_in_the_servers_tree_is_the_same_result_as_its_original(cli, server):
    write(Path("tree/N=1.json"), "ours")
    refused = cli("verify", *PREFILL, *SERVE, status=1)
    assert "cannot be hidden" in refused.err and not refused.out


def test_results_that_leak_only_after_the_first_runs_give_no_verdict(cli, server):
    folder = "'out' if os.path.exists('order') and os.path.getsize('order') >= 2 else 'tree'"
    write(Path("server.py"), SERVER.replace('"tree"', folder))
    assert "cannot be hidden" in cli("verify", *PREFILL, *SERVE, status=1).err


@pytest.mark.parametrize(
    ("options", "script", "status", "cause"),
    [
        (PREFILL, "echo prefill: 5 ms", 1, "used no tuned config"),
        (PREFILL, "echo ValueError: no room; exit 3", 1, "exit status 3: ValueError: no room"),
        (PREFILL, "echo decode: 5 ms", 2, "matches nothing"),
        (PREFILL, "sleep 600 & echo prefill: 0 ms", 2, "no positive number"),
        ((*PREFILL, "--better=up"), "", 2, "unknown direction"),
        ((*PREFILL, *PREFILL, "--better=lower"), "", 2, "once for each"),
        (("--repeat=3",), "", 2, "need a --metric"),
    ],
)
def test_a_fault_is_named_after_one_run_at_most(cli, options, script, status, cause):
    runs = write(Path("runs"), "")
    command = "--", "sh", "-c", f"echo >> runs; {script}"
    assert cause in cli("verify", *options, *command, status=status).err
    assert len(runs.read_text()) == bool(script)


def test_exported_solutions_are_hidden_and_measured_with_no_log(cli, bench, monkeypatch):
    gemm = [sys.executable, workload.__file__, 1024, 512, 2048, 3]
    cli("capture", "--", *gemm)
    cli("race", "gemms.log")
    cli("export", "override", "out")
    monkeypatch.setenv("HIPBLASLT_TUNING_OVERRIDE_FILE", "out")
    script = """
        [ -n "$HIPBLASLT_LOG_MASK" ] && echo prefill: 9.0 s && exec "$@"
        [ -n "$HIPBLASLT_TUNING_OVERRIDE_FILE" ] && echo prefill: 1.0 s || echo prefill: 2.0 s
    """
    shown = cli("verify", "--json", *PREFILL, "--repeat=2", "--", "sh", "-c", script, "sh", *gemm)
    trial = json.loads(shown.out)
    assert (trial["verdict"], trial["compared"]) == ("faster", ["out"])


@pytest.mark.launches
def test_only_the_runs_with_our_results_are_patched_and_nothing_is_tuned(cli, monkeypatch):
    program = """
        import sys, torch, triton
        from tests.support import DEVICE
        from tests.toys import blocks, double, over

        kernel = triton.autotune(blocks(64, 128), ["n"], do_bench=lambda *_, **__: [1.0])(double)
        for n in (100, 200) if __name__ == "__main__" else (100,):
            kernel[over(n)](torch.rand(n, device=DEVICE), torch.rand(n, device=DEVICE), n)
    """
    # Only a patched run needs the kernel, which is slow to import.
    launcher = """
        import runpy, sys
        if is_patched := "autotune.runtime.patch" in sys.modules:
            runpy.run_path("program.py", run_name="__main__")
        print(f"prefill: {1.0 if is_patched else 2.0} s")
    """
    write(Path("program.py"), program)
    write(Path("launcher.py"), launcher)
    with patch_this_process():
        runpy.run_path("program.py")
    cli("cache", "export", "table.json")
    monkeypatch.setenv("AUTOTUNE_TABLE", "table.json")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", "empty")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=":")
    command = "--", sys.executable, "-m", "autotune", "run", "--", sys.executable, "launcher.py"
    trial = json.loads(cli("verify", "--json", *PREFILL, "--repeat=2", *command).out)
    assert (trial["speedup"], trial["unset"]) == (2, ["AUTOTUNE_TABLE"])
    assert trial["compared"] == trial["missed"] == ["double"]
    assert not list(Path("empty").rglob("*.json"))
