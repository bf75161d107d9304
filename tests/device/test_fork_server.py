import os
import signal
import time
from functools import partial

import pytest

from autotune import settings
from autotune.device.fork_server import ForkServer, Subprocess, Turn, WorkOrder
from autotune.errors import TuningError
from tests.processes import has_ended, wait_until
from tests.support import start_python


@pytest.fixture
def ranks(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    servers = [ForkServer("test", "builtins:tuple") for _ in range(2)]
    yield servers
    for server in servers:
        if server.is_running:
            server.stop()


def finished(server, seconds):
    deadline = time.monotonic() + seconds
    while not server.exits and time.monotonic() < deadline:
        server.collect(0.05)
    return server.exits.popitem()[0] if server.exits else None


def test_ranks_share_the_cores_and_never_do_the_same_work_at_once(ranks):
    first, second = ranks

    def submit(server, name, call=os.getpid):
        server.submit(name, WorkOrder(call, turn=Turn(2, name)))

    submit(first, "slow", partial(time.sleep, 60))
    submit(first, "quick")
    assert finished(first, 30) == "quick"
    submit(second, "slow")
    submit(second, "other")
    assert finished(second, 30) == "other" and finished(second, 0.3) is None
    submit(first, "slower", partial(time.sleep, 60))
    first.submit("no turn", WorkOrder(os.getpid))
    assert finished(first, 30) == "no turn"
    submit(second, "third")
    assert finished(second, 0.3) is None  # One rank has both cores.
    first.cancel("slow")
    assert {finished(second, 30), finished(second, 30)} == {"slow", "third"}


def test_a_given_number_of_workers_is_each_ranks_own(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert settings.shared_workers() >= settings.cpu_allowance()
    monkeypatch.setenv("AUTOTUNE_WORKERS", "3")
    assert (settings.shared_workers(), settings.workers()) == (None, 3)


PARENT = """
from functools import partial
from autotune.device.fork_server import ForkServer, WorkOrder

server = ForkServer("test", "builtins:tuple")
worker = "import os, time; open({!r}, 'w').write(f'{{os.getpid()}} '); time.sleep(600)"
server.submit("hangs", WorkOrder(partial(exec, worker, {{}})))
server.collect(600)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_die_with_their_parent(tmp_path, number):
    noted = tmp_path / "pid"
    parent = start_python("-c", PARENT.format(str(noted)))
    wait_until(lambda: noted.exists() and noted.read_text())
    worker = int(noted.read_text())
    assert not has_ended(worker)
    parent.send_signal(number)
    parent.communicate(timeout=30)
    wait_until(lambda: has_ended(worker))


def test_a_server_that_dies_is_reported_and_the_next_order_starts_another(ranks):
    server = ranks[0]
    server.submit("parent", WorkOrder(os.getppid))
    server.collect(30)
    kill_server = partial(os.kill, server.exits.pop("parent").value, signal.SIGKILL)
    with pytest.raises(TuningError, match="the test server ended with no message"):
        server.submit("kills", WorkOrder(kill_server))
        server.collect(30)
    server.submit("next", WorkOrder(os.getpid))
    assert finished(server, 30) == "next"


def test_a_subprocess_says_how_it_ended_and_can_start_again():
    process = Subprocess("json:load")  # A connection is no file, so the call fails.
    for _ in range(2):
        with pytest.raises(EOFError):
            process.connection().recv()
        assert "AttributeError" in process.stop() and not process.is_running
