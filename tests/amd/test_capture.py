"""What `capture` saw outlives whatever ends it."""

import errno
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from autotune.inputs.logs import read_logs
from tests.processes import SERVER, server_pid
from tests.support import start_python


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.

    def start(*options, m=128, manner=()):
        server = [*SERVER, sys.executable, tmp_path, m, *manner]
        process = start_python("-m", "autotune", "capture", *options, "--", *server)
        server_pid(tmp_path, m)
        return process

    yield start
    signal.signal(signal.SIGHUP, before)


def sizes_in(*paths):
    return sorted(demand.gemm.m for demand in read_logs(map(Path, paths)))


def test_a_hang_up_that_closes_its_output_and_repeats_loses_nothing(start):
    with start() as capture:
        capture.stdout.close()
        capture.stderr.close()
        while capture.poll() is None:
            capture.send_signal(signal.SIGHUP)
    assert sizes_in("gemms.log") == [128]


def test_what_a_server_logs_as_it_shuts_down_is_kept(start):
    with start(manner=["slow"]) as capture:
        capture.terminate()
        capture.communicate()
    assert (capture.returncode, sizes_in("gemms.log")) == (0, [1, 128])


@pytest.mark.parametrize("options", [(), ("-o", "gemms.log")])
def test_two_captures_at_once_keep_both(start, options):
    captures = [start(*options, m=m) for m in (128, 256)]
    Path("stop").touch()
    said = "".join(capture.communicate()[1] for capture in captures)
    assert sizes_in("gemms.log", "gemms-2.log") == [128, 256]
    assert "wrote gemms-2.log" in said and ("meanwhile" in said) == bool(options)


def test_on_a_full_disk_the_gemms_are_shown_and_the_logs_are_kept(cli, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("stop").touch()
    command = ["capture", "--", *SERVER, sys.executable, tmp_path]
    cli(*command)
    assert not [*tmp_path.glob("autotune-*")]
    monkeypatch.setattr("os.fsync", fail)
    failed = cli(*command, status=2)
    (folder,) = tmp_path.glob("autotune-*")
    assert "128x64x64" in failed.out and str(folder) in failed.err and "No space" in failed.err
    assert sizes_in(*folder.iterdir()) == [128]
