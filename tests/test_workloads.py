import os
import pty
import signal
import subprocess
import sys

import pytest

from autotune.programs import run_workload
from tests.processes import SERVER, has_ended, server_pid, state_of, wait_until
from tests.support import CHECKOUT, start_python

RUN = """
import os, signal, sys
from autotune import programs
for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
    signal.signal(number, signal.SIG_DFL)
{}
print(programs.run_workload(sys.argv[1:], os.environ))
"""


def start(folder, *more, setup=""):
    return start_python("-c", RUN.format(setup), *SERVER, sys.executable, folder, *more)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_the_server_under_a_script(tmp_path, number):
    with start(tmp_path) as ours:
        server = server_pid(tmp_path)
        ours.send_signal(number)
        wait_until(lambda: has_ended(server))
        assert ours.stdout.read() == ("" if number == signal.SIGKILL else "None\n")


def test_a_server_that_ignores_the_signal_is_killed_after_a_while(tmp_path):
    with start(tmp_path, 128, "deaf", setup="programs.GRACE_SECONDS = 0.2") as ours:
        server = server_pid(tmp_path)
        ours.terminate()
        wait_until(lambda: has_ended(server))
        assert "was killed" in ours.stderr.read()


def test_under_nohup_a_hang_up_stops_nothing(tmp_path):
    with start(tmp_path, setup="signal.signal(signal.SIGHUP, signal.SIG_IGN)") as ours:
        server_pid(tmp_path)
        ours.send_signal(signal.SIGHUP)
        (tmp_path / "stop").touch()
        assert ours.stdout.read() == "0\n"


def test_ctrl_z_suspends_the_workload_too(tmp_path):
    with start(tmp_path) as ours:
        server = server_pid(tmp_path)
        ours.send_signal(signal.SIGTSTP)
        wait_until(lambda: state_of(server) == state_of(ours.pid) == "T")
        ours.send_signal(signal.SIGCONT)
        (tmp_path / "stop").touch()
        assert ours.stdout.read() == "0\n"


def test_a_workload_that_ends_by_itself_may_leave_a_server_running(tmp_path, capfd):
    assert run_workload(["sh", "-c", "sleep 60 & echo $!; exit 3"], os.environ) == 3
    server = int(capfd.readouterr().err)
    assert not has_ended(server)
    os.kill(server, signal.SIGKILL)


def test_a_workload_reads_from_the_terminal():
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"7\n")
    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    command = [sys.executable, "-c", RUN.format(take_terminal), "sh", "-c", "read n; exit $n"]
    status = subprocess.check_output(
        command, stdin=terminal, start_new_session=True, cwd=CHECKOUT, timeout=30
    )
    os.close(keyboard)
    os.close(terminal)
    assert status == b"7\n"
