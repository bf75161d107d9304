"""Damage that leaves a stored file valid JSON costs a warning, and nothing else."""

import dataclasses
import json
import math
import shutil
import warnings

import pytest
from msgspec.structs import replace

from autotune import AutotuneWarning
from autotune.amd.race import Race
from autotune.amd.tensile_runner import TensileRun
from autotune.errors import StoreError
from autotune.inputs.gemm import torch_gemm
from autotune.jobs.results import StoredComparison
from autotune.search.verdict import judge
from autotune.servers.output import EntryResult, EntryTiming, FileResult
from autotune.store.records import Measurement, Record
from autotune.store.store import Store, read_file, read_if_usable
from tests.support import CHECKOUT, MI355, a_problem, a_race, a_record, stored, write

RELEASED = CHECKOUT / "tests/release/format_1/cpu"


def with_one_value_changed(data):
    """Each copy of some JSON that differs from it in one place, and mostly keeps the type there."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield from (data | {name: other} for other in with_one_value_changed(value))
    elif isinstance(data, list) and data:
        yield from ([other, *data[1:]] for other in with_one_value_changed(data[0]))
        yield data[:-1]
    if isinstance(data, dict | list):
        yield from (type(data)(), None)
    else:
        yield from ["?", None] if isinstance(data, str) else [0, -1, 1e308, None]


@pytest.mark.parametrize(
    ("kind", "pattern", "commands"),
    [
        (Record, "double/n=100-*", ["report", "cache list --shape n=100", "cache show"]),
        (StoredComparison, ".comparisons/*", ["report", "report --shape M=4"]),
        (Race, "hipblaslt/*/*", ["report", "cache list", "export override out --replace"]),
        (FileResult, ".servers/*", ["report", "report --shape M=16"]),
    ],
)
def test_no_changed_value_stops_a_command(cli, store_folder, tmp_path, kind, pattern, commands):
    shutil.copytree(RELEASED / "store", tmp_path / "released")
    trials = [EntryTiming(16, cache, 5.0, judge([5] * 9, [6] * 9)) for cache in ("cold", "warm")]
    entries = [EntryResult(16, {"BLOCK": 1}, True, trials, "id")]
    Store(tmp_path / "released").save(
        FileResult("f", "d", "k", {"N": 1}, "vllm", "3.6", "MI", "file", "cp", entries, True)
    )
    original = min((tmp_path / "released").glob(pattern))
    (path := store_folder / original.relative_to(tmp_path / "released")).parent.mkdir(parents=True)
    Store().save(a_record(a_problem(M=4, n=100), BLOCK=1))
    Store().save(a_record(a_problem(M=16), BLOCK=1))
    a_race(torch_gemm(1, 8, 8), library=dataclasses.replace(MI355, cu_count=None))
    warned = 0
    copies = with_one_value_changed(json.loads(original.read_text()))
    for damaged in dict.fromkeys(map(json.dumps, copies)):
        path.write_text(damaged)
        try:
            read_file(path, kind)
        except StoreError:
            if warned:  # To a command, one refused file is like another.
                continue
        for command in commands:
            with warnings.catch_warnings():
                warnings.simplefilter("always")
                warned += path.name in cli(*command.split()).err
    assert warned


def test_a_damaged_tensilelite_run_is_not_reused(tmp_path):
    run = json.loads(min(RELEASED.glob("tensile/runs/*/run.json")).read_text())
    run["timings"]["us"] = dict.fromkeys(run["timings"]["us"], (0.0,))
    with pytest.warns(AutotuneWarning, match="a time cannot be 0"):
        assert read_if_usable(write(tmp_path / "run.json", json.dumps(run)), TensileRun) is None


def test_what_could_not_be_read_again_never_replaces_a_record(monkeypatch):
    Store().save(record := a_record(a_problem(M=1), BLOCK=1))
    monkeypatch.setattr("autotune.store.store.MAX_FILE_BYTES", 2**20)
    for measurement, cause in [
        (Measurement({}, "ok", us=[math.nan]), "could not be read again"),
        (Measurement({}, "compile_error", "x" * 2**20), "limit of 1 MiB"),
    ]:
        with pytest.warns(AutotuneWarning, match=cause):
            Store().save(replace(record, measurements=[measurement]))
    assert stored() == [record]
