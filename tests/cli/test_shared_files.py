"""Commands that write one file at once, or whose reader leaves."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from autotune import AutotuneWarning
from autotune.cli.arguments import Destination
from autotune.errors import InputError
from autotune.files import LOCK_NAME, file_version, locked, write_atomically, write_together
from autotune.inputs.gemm import torch_gemm
from autotune.jobs.survey import LandscapeWriter
from autotune.search.replay import Recording, read_landscape
from autotune.space.values import Point
from autotune.store.store import Store
from tests.amd.test_deploy import VALIDATORS
from tests.support import CHECKOUT, a_problem, a_race, a_record, write

TUNABLEOP = ["tunableop", "out.csv", "--validators", "torch.csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("torch.csv"), VALIDATORS)


def test_writers_take_turns_and_leave_only_the_lock_beside_the_file(tmp_path):
    (tmp_path / "own").mkdir()
    counter = write(tmp_path / "own" / "counter", "0")
    (tmp_path / "link").symlink_to(counter)

    def add_one(path):
        with locked(path):
            write_atomically(path, str(int(path.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, [counter, tmp_path / "link"] * 50))
    assert counter.read_text() == "100"
    assert {path.name for path in counter.parent.iterdir()} == {"counter", LOCK_NAME}


def test_locking_makes_no_folder():
    with locked(Path("absent/file")):
        assert not Path("absent").exists()


@pytest.mark.filterwarnings("ignore:aiter's own tables")
@pytest.mark.parametrize(
    "export",
    [
        ["override", "out0.csv"],
        ["aiter", "out0.csv"],
        [*TUNABLEOP, "--devices", 2],
        ["vllm", "out0.csv", "--kernel", "gemm"],
    ],
    ids=lambda export: export[0],
)
def test_exports_from_several_stores_to_one_file_keep_every_row(export, cli, monkeypatch):
    """Each export but the last finds the lock taken by the next, which writes meanwhile."""
    marks = [7001, 7002, 7003]
    waiting = list(marks)

    def export_from_next_store():
        mark = waiting.pop()
        with monkeypatch.context() as patch:
            patch.setenv("AUTOTUNE_CACHE_DIR", str(Path(str(mark)).absolute()))
            a_race(torch_gemm(mark, 64, 64))
            Store().save(a_record(a_problem(M=mark), BLOCK=1))
            assert "written" in cli("export", *export).out

    @contextmanager
    def contended_lock(path, **options):
        if waiting:
            export_from_next_store()
        before = file_version(Path("out0.csv"))
        with FileLock(path, **options):
            yield
            assert file_version(Path("out0.csv")) != before, "it did not write under the lock"

    monkeypatch.setattr("autotune.files.FileLock", contended_lock)
    export_from_next_store()
    assert [mark for mark in marks if str(mark) in Path("out0.csv").read_text()] == marks


def test_a_whole_file_never_replaces_one_that_was_written_meanwhile(capfd):
    path = write(Path("t.json.gz"), "old")
    first, second = (Destination(path, "old".__eq__) for _ in range(2))
    assert first.write(b"first") == path and "replaced the earlier" in capfd.readouterr().err
    with pytest.warns(AutotuneWarning, match="this result is in t-2.json.gz"):
        other = second.write(b"second")
    assert (path.read_text(), other.read_text()) == ("first", "second")


def test_two_recordings_of_one_landscape_keep_both():
    writers = [LandscapeWriter(Path("l.csv")) for _ in range(2)]
    for block, writer in enumerate(writers, 1):
        timings = {Point({"BLOCK": block}): (1.0,)}
        writer.landscape |= {"both": Recording(dict(timings)), f"own {block}": Recording(timings)}
        writer.save()
    rows = {name: len(each.timings) for name, each in read_landscape(Path("l.csv")).items()}
    assert rows == {"both": 2, "own 1": 1, "own 2": 1}


def test_a_landscape_never_grows_too_large_to_read(monkeypatch):
    monkeypatch.setattr("autotune.search.replay.MAX_CELLS", 12)
    writer = LandscapeWriter(Path("l.csv"))
    writer.landscape["first"] = Recording({Point({"BLOCK": n}): (1.0,) for n in (1, 2)})
    writer.save()
    writer.landscape["second"] = writer.landscape["first"]
    with pytest.raises(InputError, match="would pass 12 cells"):
        writer.save()
    assert [*read_landscape(Path("l.csv"))] == ["first"]


def test_a_full_disk_changes_none_of_the_files():
    def too_much():
        yield "half"
        raise OSError(errno.ENOSPC, "No space left on device")

    first = write(Path("first"), "old")
    with pytest.raises(OSError, match="second"):
        write_together({first: "new", Path("second"): too_much()})
    assert first.read_text() == "old" and {*Path().iterdir()} == {first, Path("torch.csv")}


def test_one_devices_unfit_file_stops_the_export_before_any_is_written(cli):
    a_race(torch_gemm(1, 64, 64))
    write(Path("out2.csv"), "my,notes\n")
    cli("export", *TUNABLEOP, "--devices", 4, status=2)
    assert [*Path().glob("out*")] == [Path("out2.csv")]


def status_with(output, *arguments):
    command = [sys.executable, "-m", "autotune", *arguments]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    return subprocess.run(command, stdout=output, stderr=output, env=environment).returncode


def test_a_closed_pipe_changes_neither_the_files_nor_the_status():
    a_race(torch_gemm(1, 64, 64))
    reader, writer = os.pipe()
    os.close(reader)
    assert status_with(writer, "export", *TUNABLEOP, "--devices", "8") == 0
    assert status_with(writer, "export", "override", "torch.csv") == 2
    os.close(writer)
    assert len([*Path().glob("out?.csv")]) == 8
    assert json.loads(next(Store().root.rglob("last_export.json")).read_text())["path"]


def test_results_that_cannot_be_printed_are_an_error():
    with Path("/dev/full").open("w") as full:
        assert status_with(full, "cache", "list") == 2
