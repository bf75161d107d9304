"""The file that `autotune model` writes, when another run or a person has changed it."""

from types import SimpleNamespace

import pytest

from autotune import AutotuneWarning
from autotune.errors import InputError
from autotune.jobs.model import entries_to_tune
from autotune.search.verdict import Gain
from autotune.servers.output import EntryResult, EntryTiming, FileResult, FileSurvey, OutputFile
from autotune.servers.server import TunedFile
from autotune.space.size_table import Nearest, Reach, read_json_table
from autotune.store.store import Store


@pytest.fixture
def companions():
    return {}


@pytest.fixture
def start(tmp_path, companions):
    today = {M: {"BLOCK_SIZE_M": 16} for M in (1, 64)}
    paths = str(tmp_path / "out" / "f"), str(tmp_path / "out")
    blank = FileResult(*paths, "gemm", {}, "vllm", "3.6.0", "MI300X", "default", "")
    file = TunedFile("gemm", "f", 8, 8)
    survey = FileSurvey(file, Nearest(), [*today], today, companions, False, blank)
    return lambda: OutputFile(survey, [], Store())


def win(M, block, reach=None):
    trial = EntryTiming(M, "cold", 5.0, Gain("today", 6.0, 1.2, 0.01, "faster"))
    reach = reach or Nearest().reach(M, [1, 64])
    return EntryResult(M, {"BLOCK_SIZE_M": block}, True, [trial], "id", reach)


def blocks(output):
    """In the file, and in the stored result."""
    table = Nearest().parse(read_json_table(output.path))
    (result,) = Store().select(FileResult).values()
    assert {found.M: found.entry for found in result.entries} == table
    return [entry["BLOCK_SIZE_M"] for entry in table.values()]


def test_both_runs_entries_are_kept_or_the_loss_is_told(start):
    first, second = start(), start()
    first.take(win(1, 32))
    second.take(win(64, 128))
    assert blocks(second) == [32, 128]
    with pytest.warns(AutotuneWarning, match="for 64 that another run wrote"):
        first.take(win(64, 256))
    assert blocks(first) == [32, 256]


def test_a_companion_is_written_beside_the_first_win_and_then_left_alone(start, companions):
    companions["f_down"] = {1: {"BLOCK_SIZE_M": 8}}
    (output := start()).take(win(1, 32))
    down = output.path.with_name("f_down")
    assert read_json_table(down) == {"1": {"BLOCK_SIZE_M": 8}}
    down.write_text("{}")
    output.take(win(64, 32))
    assert down.read_text() == "{}"


def test_a_narrow_entry_does_not_narrow_a_later_run(start):
    start().take(win(64, 128, Reach(48, 96)))
    output = start()
    assert [*output.held] == [1, 47, 48, 64, 96, 97] and output.keys == [1, 64]
    output.take(win(1, 32))
    output.take(win(64, 256))
    assert blocks(output) == [32, 256]


def test_damaged_gains_are_not_resumed_from(start):
    start().take(win(1, 32))
    assert len(start().result.entries) == 1
    (path,) = Store().select(FileResult)
    path.write_text(path.read_text().replace('"speedup": 1.2', '"speedup": 0'))
    with pytest.warns(AutotuneWarning, match="damaged"):
        assert not start().result.entries


def test_a_file_whose_tile_is_no_number_is_refused(start):
    (output := start()).take(win(1, 32))
    output.path.write_text(output.path.read_text().replace("32", '"32"'))
    with pytest.raises(InputError, match="has '32' as its BLOCK_SIZE_M"):
        start()


def test_files_that_share_a_kernel_share_its_larger_first_budgets():
    def output(op, N):
        survey = SimpleNamespace(file=TunedFile(op, f"{N}.json", N, 128), rule=Nearest())
        keys = Nearest.usual_keys
        return SimpleNamespace(survey=survey, keys=keys, tuned_keys=keys, held={})

    jobs = entries_to_tune([output("block_fp8", 128), output("block_fp8", 256), output("moe", 128)])
    first = [48] * 3 + [32] * 15
    assert [job.configs for job in jobs] == [*first, *[24] * 18, *first]
