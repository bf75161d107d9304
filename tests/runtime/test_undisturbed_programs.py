"""A program keeps its own signals, children and modules, and runs where we cannot serve it."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import triton

from autotune import autotune, patch_triton
from autotune.runtime.dispatch import signal_errors_raised
from tests.processes import wait_until
from tests.support import CHECKOUT, INTERPRETED, run_python, stored, write
from tests.toys import blocks, double, run_double

RUN = "-m", "autotune", "run", "--"

PROGRAM = """
    import triton
    from tests_toys import blocks, double, run_double

    timer = lambda run, quantiles: [1.0] * 3
    print(run_double(triton.autotune(blocks(32, 64), ["n"], do_bench=timer)(double)))
"""


@pytest.fixture
def app(tmp_path):
    """A folder with a program that imports nothing of ours."""
    toys = (CHECKOUT / "tests/toys.py").read_text()
    device = f"DEVICE = {'cpu' if INTERPRETED else 'cuda'!r}"
    write(tmp_path / "tests_toys.py", toys.replace("from tests.support import DEVICE", device))
    return write(tmp_path / "main.py", PROGRAM)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("module", "source", "reason"),
    [
        ("autotune", "MINE = True", "an `autotune` module of its own"),
        ("msgspec", "raise ImportError('No module named msgspec')", "No module named msgspec"),
    ],
)
def test_we_step_aside_and_say_why(app, module, source, reason):
    write(app.with_name(f"{module}.py"), source)
    if module == "autotune":
        app.write_text(app.read_text() + "from autotune import MINE\n")
    done = run_python(*RUN, sys.executable, app)
    assert done.stdout == "32\n" and reason in done.stderr and not stored()


def test_the_start_up_hook_is_silent_in_old_pythons():
    pythons = [shutil.which(f"python{version}") for version in ("2.7", "3.6", "3.8", "3.9")]
    pythons += Path.home().glob(".pyenv/versions/[23].[6-9].*/bin/python")
    working = [
        p for p in pythons if p and not subprocess.run([p, "-V"], capture_output=True).returncode
    ]
    if not working:
        pytest.skip("no old Python is installed")
    for python in (working[0], working[-1]):
        done = run_python(*RUN, python, "-c", "print(1)")
        assert (done.stdout, done.stderr) == ("1\n", "")


def test_the_compile_server_is_not_a_child_and_ends_with_its_program():
    program = """if True:
        import os
        from autotune.device.fork_server import COMPILE_SERVER
        COMPILE_SERVER.connection()
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print(COMPILE_SERVER.is_running, COMPILE_SERVER._process.pid, flush=True)
        os._exit(0)
    """
    is_running, group = run_python("-c", program).stdout.split()
    assert is_running == "True"
    wait_until(lambda: not has_living_member(int(group)))


def has_living_member(group):
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, own_group, *_ = status.read_text().rpartition(")")[2].split()
            if state != "Z" and int(own_group) == group:
                return True
    return False


@pytest.mark.launches
@pytest.mark.parametrize("tune", [autotune, triton.autotune])
@pytest.mark.parametrize("during", ["a trial", "a write to the store"])
def test_a_signal_handlers_exception_reaches_the_program(tune, during, monkeypatch, request):
    def time_out(number, frame):
        raise TimeoutError

    def signal_once(*arguments):
        if armed:
            signal.raise_signal(armed.pop())

    armed, before = [signal.SIGUSR1], signal.signal(signal.SIGUSR1, time_out)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    hook = signal_once if during == "a trial" else None
    if hook is None:
        monkeypatch.setattr("autotune.store.store.write_file", signal_once)
    kernel = tune([triton.Config({"BLOCK": b}, pre_hook=hook) for b in (32, 64)], [])(double)
    with patch_triton(), pytest.raises(TimeoutError):
        run_double(kernel)
    assert signal.getsignal(signal.SIGUSR1) is time_out
    assert all(m.status == "ok" for record in stored() for m in record.measurements)


def test_a_signal_handlers_exception_passes_a_search_within_a_search(request):
    before = signal.signal(signal.SIGUSR1, lambda number, frame: 1 / 0)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    outer, inner = signal_errors_raised(), signal_errors_raised()
    with pytest.raises(ZeroDivisionError), outer, suppress(Exception), inner, suppress(Exception):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.launches
@pytest.mark.skipif(not INTERPRETED, reason="a fork cannot use its parent's GPU")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("forker", ["the searching thread", "another thread"])
def test_a_fork_made_during_a_search_can_tune_the_same_key(forker):
    parent, statuses = os.getpid(), []

    def fork_and_launch():
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(30)
            try:
                os._exit(run_double(kernel))
            finally:
                os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def timer(run, quantiles):
        if os.getpid() == parent and not statuses:
            thread = threading.Thread(target=fork_and_launch)
            thread.run() if forker == "the searching thread" else (thread.start(), thread.join())
        return [1.0] * 3

    kernel = triton.autotune(blocks(32, 64), ["n"], do_bench=timer)(double)
    with patch_triton():
        assert [run_double(kernel)] == statuses == [32]
