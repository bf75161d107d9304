import json
import random
import time

import pytest
from msgspec.structs import replace

from autotune import AutotuneWarning
from autotune.errors import StoreError
from autotune.store.records import Record
from autotune.store.store import Store, read_table, winners_of
from tests.support import a_problem, a_record, start_python, stored, write, write_table


def test_a_record_is_readable_and_comes_back_whole(store_folder):
    record = a_record(a_problem(M=16, N=64), BLOCK=32, T={"dtype": "float16"})
    Store().save(record)
    (path,) = store_folder.glob("gemm/M=16,N=64-*.json")
    assert json.loads(path.read_text())["format"] == 1
    assert Store().load(record.problem) == record
    assert not Store().load(replace(record.problem, triton="3.9.0")).results


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"us": 10.0', '"us": "fast"'), "Expected `float`, got `str`"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade autotune"),
    ],
)
def test_an_unusable_file_is_explained_and_kept(edit, message):
    store, record = Store(), a_record(a_problem(M=1), BLOCK=1)
    store.save(record)
    (path,) = store.select(Record)
    path.write_text(text := edit(path.read_text()))
    with pytest.warns(AutotuneWarning, match=message):
        assert not store.load(record.problem).results
        store.save(record)
        assert store.load(record.problem) == record
        store.delete(store.select(Record))
    assert path.read_text() == text


def test_winners_come_nearest_first_and_from_any_gpu():
    store = Store()
    for M, device in [(4096, "MI300X"), (64, "H100"), (32, "MI300X")]:
        store.save(a_record(a_problem(device=device, M=M), BLOCK=M))
    store.save(a_record(a_problem("other", M=64), BLOCK=0))
    assert [c["BLOCK"] for c in winners_of(store.nearest(a_problem(M=64)))] == [32, 64, 4096]


def test_nothing_outside_the_store_is_written_or_deleted(tmp_path, store_folder):
    store, elsewhere = Store(), Store(tmp_path / "elsewhere")
    elsewhere.save(a_record(a_problem(M=1), BLOCK=1))
    for name in ("..", "../elsewhere/gemm", "/"):
        store.save(a_record(a_problem(name, path="../../x"), BLOCK=1))
    (store_folder / "gemm").symlink_to(elsewhere.root / "gemm")
    bystander = write(store_folder / "kernel" / "notes.json", "{}")
    assert len(store.select(Record)) == 3
    store.delete(store.select(Record))
    assert not store.select(Record) and bystander.exists() and len(elsewhere.select(Record)) == 1


def test_a_table_is_imported_or_used_where_it_lies(tmp_path, monkeypatch):
    shipped, table = a_record(a_problem(M=1), BLOCK=2), tmp_path / "table.json"
    write_table(table, [shipped])
    Store().save(a_record(shipped.problem, BLOCK=1))
    Store().merge(read_table(table)[shipped.problem.id])
    (merged,) = stored()
    assert merged.results == shipped.results and len(merged.measurements) == 2

    monkeypatch.setenv("AUTOTUNE_TABLE", str(table))
    assert Store(tmp_path / "empty").load(shipped.problem) == shipped
    assert winners_of(Store(tmp_path / "empty").nearest(a_problem(M=5))) == [{"BLOCK": 2}]
    with pytest.raises(StoreError, match="damaged"):
        read_table(write(tmp_path / "bad.json", '{"format": 1}'))


WRITER = """
    import itertools, sys
    from autotune.store.records import Measurement, Problem
    from autotune.store.store import Store, winners_of

    store = Store()
    for step in range(40) if sys.argv[2] == "finish" else itertools.count():
        problem = Problem("k", {"M": step % 3}, None, {}, {}, "", "", "", "", 1, "", "")
        with store.lock(problem):
            record = store.load(problem)
            record.measurements.append(Measurement({"id": f"{sys.argv[1]}/{step}"}, "ok"))
            store.save(record)
        print(f"{sys.argv[1]}/{step}", flush=True)
"""


def test_eight_writers_lose_no_finished_result_though_half_are_killed(tmp_path):
    script = write(tmp_path / "writer.py", WRITER)
    writers = [start_python(script, n, "finish" if n % 2 else "die") for n in range(8)]
    finished, draw = set(), random.Random(0)
    for writer in writers[::2]:
        finished.add(writer.stdout.readline().strip())
        time.sleep(draw.uniform(0, 0.1))
        writer.kill()
    for writer in writers:
        with writer:
            finished.update(writer.stdout.read().split())
    assert [writer.returncode for writer in writers] == [-9, 0] * 4
    assert finished <= {m.config["id"] for record in stored() for m in record.measurements}
    assert len(finished) >= 4 * 40 + 4
