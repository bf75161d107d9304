import pytest
import triton
from msgspec.structs import replace

from autotune import AutotuneWarning, autotune
from autotune.store.misses import why_missed
from autotune.store.records import Record
from autotune.store.store import Store
from tests.support import a_problem, a_record
from tests.toys import blocks, double, run_double

WANTED = replace(a_problem(N=64), operands={"a": "float16 2D row-major"}, code="0123456789abcdef")


def reason(*records):
    for record in records:
        Store().save(record)
    return why_missed(WANTED, Store().summaries("gemm"))


def tuned(**differences):
    return a_record(replace(WANTED, **differences), BLOCK=1)


@pytest.mark.parametrize(
    ("differences", "said"),
    [
        ({"triton": "3.5.0"}, "it was tuned with Triton 3.5.0, and this is 3.6.0"),
        ({"code": "f" * 16}, "the kernel has been edited, from version ffffffff to 01234567"),
        (
            {"device": "MI308X", "cu_count": 80, "timer": "other"},
            "it was tuned on MI308X (80 compute units), and this is MI300X (304 compute units)",
        ),
        ({"check": "other"}, "its reference, check or tolerance has changed"),
        ({"operands": {"a": "float32"}}, "a was float32 and is now float16 2D row-major"),
        (
            {"switches": {"AMDGCN_USE_BUFFER_OPS": "0"}},
            "AMDGCN_USE_BUFFER_OPS was 0 and is now unset",
        ),
        ({"key": {"N": 32}}, "this key was never tuned, and the nearest tuned key is N=32"),
        ({}, "its space or list of configs has changed"),
    ],
)
def test_each_cause_is_named_and_no_other(differences, said):
    assert reason(tuned(**differences)) == said


def test_the_record_with_the_fewest_differences_gives_the_reason():
    assert reason() == "the kernel has no stored winners"
    both = reason(tuned(key={"N": 65}), tuned(triton="3.5.0", check="other"))
    assert "Triton 3.5.0" in both and "reference" in both
    assert reason(tuned(check="other")) == "its reference, check or tolerance has changed"
    assert "never finished" in reason(Record(WANTED))


def test_the_list_tells_versions_apart_with_the_latest_last(cli):
    for code, date in (("b" * 16, "2026-01-02T03:04:05"), ("a" * 16, "2026-02-03T04:05:06")):
        record = tuned(code=code)
        record.results[0] = replace(record.results[0], date=date)
        Store().save(record)
    earlier, later = (line.split() for line in cli("cache", "list").out.splitlines()[2:])
    assert {"bbbbbbbb", "2026-01-02", "03:04"} < {*earlier} and {"aaaaaaaa", "04:05"} < {*later}
    assert {row["version"]: row["date"][:7] for row in cli.json("cache", "list")} == {
        "aaaaaaaa": "2026-02",
        "bbbbbbbb": "2026-01",
    }


@pytest.mark.launches
def test_a_frozen_miss_warns_of_its_cause(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(triton, "__version__", "3.0.0")
        run_double(autotune(blocks(32, 64), key=["n"])(double))
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.warns(AutotuneWarning, match="missed because it was tuned with Triton 3.0.0"):
        run_double(autotune(blocks(32, 64), key=["n"])(double))
