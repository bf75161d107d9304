import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from autotune import AutotuneWarning
from autotune.errors import InputError, StoreError
from autotune.store import store
from autotune.store.records import Measurement
from autotune.store.store import Store, read_table
from tests.support import a_problem, a_record, stored, write_table

RECORDS = [a_record(a_problem(M=M), BLOCK=M, text="é \udc80"[:M]) for M in (1, 2, 3)]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    ],
)
def test_a_table_comes_back_whole_however_it_was_saved(tmp_path, save):
    write_table(path := tmp_path / "table.json", RECORDS)
    path.write_bytes(save(path.read_text()))
    assert list(read_table(path).values()) == RECORDS


def test_a_damaged_record_costs_a_table_only_that_record(tmp_path):
    write_table(path := tmp_path / "table.json", RECORDS)
    text = path.read_text()
    path.write_text(text.replace('"us": 10.0', '"us": -1', 1))
    with pytest.warns(AutotuneWarning, match="record 1 of .* 1 of its 3 records are left out"):
        assert list(read_table(path).values()) == RECORDS[1:]
    for damaged in (text.replace('"us": 10.0', '"us": NaN'), text[:-20]):
        path.write_text(damaged)
        with pytest.raises(StoreError, match="damaged"):
            read_table(path)


def test_a_table_may_be_larger_than_a_record_and_export_keeps_to_the_limit(cli, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 2000)
    for record in RECORDS:
        Store().save(record)
    cli("cache", "export", "t.json")
    text = Path("t.json").read_text()
    assert len(text) > store.MAX_FILE_BYTES
    cli("cache", "clear")
    monkeypatch.setattr(store, "MAX_TABLE_BYTES", len(text))
    assert cli.json("cache", "import", "t.json") == {"imported": 3} and stored() == RECORDS
    Store().save(a_record(a_problem(M=4), BLOCK=4))
    assert "larger than the limit" in cli("cache", "export", "t.json", status=2).err
    assert Path("t.json").read_text() == text


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_table_past_the_limit_is_refused_before_it_is_held(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(store, "MAX_TABLE_BYTES", 2**23)
    (tmp_path / "table").write_bytes(pack(b" " * (2**23 + 1)))

    def refuse():
        with pytest.raises(InputError, match="limit of 8 MiB"):
            read_table(tmp_path / "table")

    assert peak_bytes(refuse) < 2**20


@pytest.mark.parametrize("command", [["list"], ["export", "t.json"], ["clear"]])
def test_a_store_is_never_held_whole(cli, command):
    cli("cache", "list")  # Loads the modules.
    for M in range(40):
        record = a_record(a_problem(M=M), BLOCK=M)
        record.add([Measurement({}, "compile_error", "x" * 100_000)])
        Store().save(record)
    assert peak_bytes(lambda: cli("cache", *command)) < 2_000_000
