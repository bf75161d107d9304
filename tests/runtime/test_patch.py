import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import triton

from autotune import patch_triton
from autotune.runtime.patch import patch_this_process
from tests.support import CHECKOUT, DEVICE, Clock, run_python, start_python, stored, write
from tests.toys import accumulate, blocks, double, over

RUN = "-m", "autotune", "run"

LIBRARY = """
    import torch, triton
    from tests.support import DEVICE
    from tests.toys import accumulate, blocks, double, over

    class Subclass(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class OwnTiming(triton.runtime.Autotuner):
        def _bench(self, *args, config, **meta):
            return [1.0]

    configs = [*blocks(16, FAULT="edge"), *blocks(16, 32, 64)]
    checked = Subclass(double, double.arg_names, configs, ["n"], None, None)
    unusual = OwnTiming(accumulate, accumulate.arg_names, blocks(16, 32), ["n"], None, None)

    def step(n):
        x, y, total = (torch.full([size], 1.0, device=DEVICE) for size in (n, n, 1))
        checked[over(n)](x, y, n)
        unusual[over(n)](y, total, n)
        assert total.item() == 2 * n + 1
"""


@pytest.fixture
def library(cli):
    write(Path("library.py"), LIBRARY)


def doubled(kernel, n=100):
    x, y = torch.rand(n, device=DEVICE), torch.zeros(n, device=DEVICE)
    kernel[over(n)](x, y, n)
    return torch.equal(y, 2 * x)


def test_a_program_keeps_its_arguments_status_and_sitecustomize_and_loads_no_torch(cli, tmp_path):
    write(tmp_path / "sitecustomize.py", "own = True")
    program = """
        import sitecustomize, sys
        heavy = {"torch", "triton", "numpy", "msgspec"} & {*sys.modules}
        print(sitecustomize.own, sys.argv[1:], heavy)
        sys.exit(7)
    """
    command = sys.executable, write(tmp_path / "program.py", program), "--help", "a b", "--"
    done = run_python(*RUN, "--", *command, status=7, PYTHONPATH=f"{tmp_path}:{CHECKOUT}")
    assert (done.stdout, done.stderr) == ("True ['--help', 'a b', '--'] set()\n", "")


def test_a_signal_reaches_the_program_itself():
    process = start_python(*RUN, "--", "sh", "-c", "echo $$; exec sleep 60")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(signal.SIGPIPE)  # Python ignores it, and must not pass that on.
    process.communicate()
    assert process.returncode == -signal.SIGPIPE


def test_a_missing_program_or_a_bad_setting_gets_one_line():
    assert "cannot run no-such" in run_python(*RUN, "--", "no-such", status=2).stderr
    assert "must be 1 or 0" in run_python(*RUN, "--", "true", status=2, AUTOTUNE_FROZEN="?").stderr


@pytest.mark.launches
def test_all_processes_are_covered_by_one_summary_and_a_second_run_times_nothing(library):
    program = """
        import subprocess, sys
        ranks = [subprocess.Popen([sys.executable, "-c", "import library; library.step(100)"])
                 for _ in range(int(sys.argv[1]))]
        sys.exit(any([rank.wait() for rank in ranks]))
    """
    command = "--", sys.executable, write(Path("launcher.py"), program)
    first = json.loads(run_python(*RUN, "--json", *command, 2).stderr)
    assert (first["kernels"], first["tuned"], first["wrong"]) == (2, 1, {"double": 1})
    assert first["left_to_triton"] == {"accumulate": "its tuner has a _bench of its own"}
    assert run_python(*RUN, *command, 1).stderr.splitlines() == [
        "autotune: 2 kernel(s); 0 key(s) tuned in 0.0 s, 1 found in the store",
        "  left to Triton's tuner: accumulate: its tuner has a _bench of its own",
    ]


@pytest.mark.launches
def test_verify_sees_a_frozen_program_hit_a_table_and_miss_it(library, cli):
    program = """
        import autotune, library, subprocess, sys
        autotune.patch_triton()
        subprocess.run([sys.executable, "-c", f"import library; library.step({sys.argv[1]})"])
        library.step(100)
    """
    write(Path("program.py"), program)
    with patch_this_process():
        runpy.run_path("library.py")["step"](100)
    cli.json("cache", "export", "table.json")
    served = {"AUTOTUNE_CACHE_DIR": "empty", "AUTOTUNE_TABLE": "table.json", "AUTOTUNE_FROZEN": "1"}
    command = "-m", "autotune", "verify", "--json", "--", sys.executable, "program.py", 300
    done = run_python(*command, **served)
    assert [use["lookup"] for use in json.loads(done.stdout)] == [
        "predicted",
        "triton",
        "hit",
    ]
    assert "1 key(s) missed" in done.stderr and "Warning" not in done.stderr


@pytest.mark.launches
@pytest.mark.parametrize("own_timer", [None, lambda launch, quantiles: [(launch() and 0) or 1.0]])
def test_a_wrapper_of_tritons_default_timer_runs_once_around_ours(own_timer):
    records_seen = []

    def wrapper(launch, quantiles):
        timer = own_timer or triton.runtime.driver.active.get_benchmarker()
        answer = timer(launch, quantiles=quantiles)
        records_seen.append(len(stored()))
        return answer

    with patch_triton():
        assert doubled(triton.autotune(blocks(32, 64), ["n"], do_bench=wrapper)(double))
    assert (stored()[0].problem.timer == "do_bench") == bool(own_timer)
    assert len(records_seen) > 2 if own_timer else records_seen == [0, 1]


@pytest.mark.launches
def test_the_patch_ends_with_its_block():
    kernel = triton.autotune(blocks(32, 64), ["n"], **Clock().options)(double)
    before = triton.runtime.Autotuner.run, dict(os.environ)
    with patch_triton():
        with patch_triton():
            assert doubled(kernel, 100)
        assert doubled(kernel, 200)
    assert doubled(kernel, 300)
    assert sorted(record.problem.key["n"] for record in stored()) == [100, 200]
    changed = before[1].items() ^ os.environ.items()
    assert triton.runtime.Autotuner.run is before[0]
    assert {name for name, _ in changed} <= {"AUTOTUNE_SUMMARY_LOG"}


@pytest.mark.launches
def test_a_first_launch_resets_its_outputs_as_tritons_does():
    for _ in ("tuned", "stored"):
        kernel = triton.autotune(blocks(32, 64), ["n"], reset_to_zero=["total"])(accumulate)
        x, total = torch.ones(100, device=DEVICE), torch.full([1], 7.0, device=DEVICE)
        with patch_triton():
            kernel[over(100)](x, total, 100)
        assert total.item() == 100


@pytest.mark.launches
def test_a_call_that_we_cannot_serve_gets_tritons_own_error():
    pruning = {"early_config_prune": lambda configs, arguments, **keywords: []}
    kernel = triton.autotune(blocks(32, 64), ["n"], pruning)(double)
    with patch_triton(), pytest.raises(triton.TritonError, match="No valid autotuner configs"):
        doubled(kernel)


@pytest.mark.launches
def test_a_patched_program_compiles():
    kernel = triton.autotune(blocks(32, 64), ["n"])(double)

    def model(x):
        y = torch.empty_like(x)
        kernel[over(len(x))](x + 1, y, len(x))
        return y + 1

    torch.compiler.reset()
    x = torch.rand(100, device=DEVICE)
    with patch_triton():
        torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), 2 * x + 3)
    assert len(stored()) == 1
