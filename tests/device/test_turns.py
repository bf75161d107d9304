import os
import time
from functools import partial

import pytest

from autotune import settings
from autotune.device.fork_server import ForkServer, Job, Turn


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
    while not server.endings and time.monotonic() < deadline:
        server.collect(0.05)
    return server.endings.popitem()[0] if server.endings else None


def test_ranks_share_the_cores_and_never_do_one_job_at_once(ranks):
    first, second = ranks

    def submit(server, name, call=os.getpid):
        server.submit(name, Job(call, turn=Turn(2, name)))

    submit(first, "slow", partial(time.sleep, 60))
    submit(first, "quick")
    assert finished(first, 30) == "quick"
    submit(second, "slow")
    submit(second, "other")
    assert finished(second, 30) == "other" and finished(second, 0.3) is None
    submit(first, "slower", partial(time.sleep, 60))
    first.submit("no turn", Job(os.getpid))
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
