import signal
import sys

import pytest

from autotune.programs import END_BYTES, run_tool
from tests.processes import SERVER, has_ended, server_pid, wait_until
from tests.support import start_python


def shell(script, seconds=60, **options):
    return run_tool(["sh", "-c", script], seconds, **options)


def test_both_streams_and_the_cause_come_back():
    done = shell("printf 'out\\nno newline'; echo 'x: error: no GPU' >&2; exit 3")
    assert (done.output, done.failure) == ("out\nno newline", "exit status 3: no GPU")
    assert run_tool(["/no/such/tool"], 60).status == 127


def test_results_amid_noise_are_kept_and_the_noise_is_only_logged(tmp_path):
    noise = "yes noise | head -n 1000000"
    done = shell(
        f"echo banner; {noise}; echo row 1; echo row 2 >&2; {noise}; echo last",
        log=tmp_path / "log",
        has_result=lambda lines: "row" in lines,
    )
    kept = [line for line in done.output.splitlines() if line != "noise"]
    assert kept == ["banner", "row 1", "row 2", "last"] and done.failure is None
    assert len(done.output) < 3 * END_BYTES < 12_000_000 < (tmp_path / "log").stat().st_size


def test_an_endless_line_is_cut():
    done = shell("head -c 9000000 /dev/zero; echo; echo last")
    assert len(done.output) < 3 * END_BYTES and done.output.endswith("\nlast\n")


@pytest.mark.parametrize("is_result", [True, False])
def test_a_tool_that_never_stops_printing_is_stopped(monkeypatch, is_result):
    if not is_result:
        monkeypatch.setattr("autotune.programs.MAX_PRINTED_BYTES", 2**23)
    done = shell("yes row", has_result=lambda lines: is_result)
    assert done.failure == "stopped at the limit on its output"


@pytest.mark.parametrize(("ending", "status"), [("sleep 60", None), ("exit 0", 0)])
def test_nothing_that_a_tool_started_outlives_it(ending, status):
    done = shell(f"sleep 60 & echo $!; {ending}", seconds=0.5)
    assert done.status == status
    wait_until(lambda: has_ended(int(done.output)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_tool_ends_with_us(tmp_path, number):
    code = "import sys; from autotune.programs import run_tool; run_tool(sys.argv[1:], 60)"
    with start_python("-c", code, *SERVER, sys.executable, tmp_path) as ours:
        server = server_pid(tmp_path)
        ours.send_signal(number)
        wait_until(lambda: has_ended(server))
