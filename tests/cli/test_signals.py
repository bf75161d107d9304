"""A command that a signal stops leaves no temporary file, and ends by that signal."""

import signal
import sys

import pytest

from autotune.files import LOCK_NAME
from autotune.store.store import Store
from tests.support import a_problem, a_record, run_python

EXPORT = """
import os, signal, sys
from pathlib import Path
from autotune.cli.main import main

number, handling, *sys.argv[1:] = sys.argv[1:]
signal.signal(int(number), getattr(signal, handling))
unlink = Path.unlink
os.fsync = lambda descriptor: signal.raise_signal(int(number))
# The signal comes again while the draft is being removed.
Path.unlink = lambda path: (signal.raise_signal(int(number)), unlink(path))
main()
"""


@pytest.mark.parametrize(
    ("number", "handling", "status", "left"),
    [
        (signal.SIGTERM, "SIG_DFL", -signal.SIGTERM, []),
        (signal.SIGHUP, "SIG_DFL", -signal.SIGHUP, []),
        (signal.SIGHUP, "SIG_IGN", 0, ["t.json"]),
    ],
)
def test_a_signal_leaves_no_draft(tmp_path, number, handling, status, left):
    Store().save(a_record(a_problem(M=1), BLOCK=1))
    (out := tmp_path / "out").mkdir()
    run_python(
        "-c", EXPORT, number.value, handling, "cache", "export", out / "t.json", status=status
    )
    assert [path.name for path in out.iterdir() if path.name != LOCK_NAME] == left


def test_a_program_that_is_run_keeps_its_own_signals():
    program = "import signal; assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    run_python("-m", "autotune", "run", "--", sys.executable, "-c", program)
