from html.parser import HTMLParser
from pathlib import Path

import pytest
from msgspec.structs import replace

from autotune.device.timing import Timing
from autotune.inputs.gemm import torch_gemm
from autotune.jobs.results import ComparisonSetup, StoredComparison
from autotune.search.descent import Round
from autotune.search.verdict import Gain
from autotune.store.records import Measurement, knobs_of
from autotune.store.store import Store
from tests.support import a_problem, a_race, a_record, run_python

HOSTILE = '"><script>alert(1)</script>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.attributes, self._texts = set(), [], []
        self.feed(Path(path).read_text())
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self._texts.append(text)


def a_search(text="qkv", **key):
    record = a_record(a_problem(text, **key), A=2, B=text)
    record.results[0] = replace(
        record.results[0],
        start={"A": 1, "B": text},
        name=text,
        notes=[text],
        trajectory=[
            Round("tile", 4, None, None, False),
            Round(text, 3, {"A": 2, "B": text}, 10, True),
        ],
        library=Gain("library", 12.0, 1.2, 0.01, "faster", 0.04),
    )
    record.add(
        [
            Measurement({"A": 1, "B": text}, "ok", us=[15.0]),
            Measurement({"A": 1, "B": 0}, "ok", us=[13.0]),
            Measurement({"A": 2, "B": 0}, "duplicate", "the same", same_as={"A": 2, "B": text}),
            Measurement({"A": 4, "B": 0}, "too_large", f"needs 70,000 bytes {text}"),
            Measurement({"A": 8, "B": 0}, "too_large", f"needs 140,000 bytes {text}"),
        ]
    )
    Store().save(record)
    return record


def a_comparison(name, problems=(), **times):
    arms = [
        Timing(arm, [us * wobble for wobble in (1, 1.01, 0.99) * 3]) for arm, us in times.items()
    ]
    setup = ComparisonSetup("gemm", "hipBLASLt", "MI300X", "gfx942", 304)
    gemm = torch_gemm(len(name), 8, 8)
    Store().save(
        StoredComparison(
            gemm=gemm, name=name, count=32, setup=setup, arms=arms, problems=[*problems]
        )
    )


def test_knobs_are_ranked_by_what_their_best_value_is_worth():
    knobs = knobs_of(a_search())
    assert [(knob.name, knob.cost_without_best) for knob in knobs] == [("A", 1.3), ("B", 1)]


def test_dropped_configs_are_counted_by_cause(cli):
    a_search()
    cli("report")
    assert "1 duplicate" in Page().text and "2 too large Such as A=4 B=0 : needs" in Page().text


def test_the_page_shows_comparisons_ties_searches_and_races_and_needs_nothing_else(cli):
    a_search(M=1)
    a_comparison("up", [a_search(M=2).problem.id], triton=10, library=10.02)
    a_comparison("down", triton=10, library=20, raced=8)
    a_race(torch_gemm(4, 8, 16))
    counts = cli.json("report")
    assert (counts["searches"], counts["comparisons"], counts["races"]) == (2, 2, 1)
    page = Page()
    for expected in [
        *("1 faster, 1 tied, 0 slower", "tie: triton, hipBLASLt", "2.00x faster raced", "300200"),
        *("qkv M=1 10.0 us ±0.5% 12.0 us ±2.0% 1.20x", "none runs", "A 2 1 +30%", "MI300X (gfx942"),
    ]:
        assert expected in page.text
    links = {value for name, value in page.attributes if name in ("href", "src")}
    assert links == {f"#{value}" for name, value in page.attributes if name == "id"}
    cli("cache", "clear")
    assert "nothing to report" in cli("report", status=2).err


def test_users_text_stays_text(cli):
    a_search(HOSTILE, **{HOSTILE: HOSTILE})
    a_comparison(HOSTILE, triton=1, library=2)
    cli("report", "-o", "page.html")
    page = Page("page.html")
    assert "script" not in page.tags and page.text.count(HOSTILE) > 8


@pytest.mark.launches
def test_a_real_search_exits_with_no_leaks_and_is_reported_under_its_name(cli):
    (shapes := Path("shapes.txt").absolute()).write_text("o_proj 4x16x32")
    run = run_python("-m", "autotune", "tune", "gemm", shapes, "--budget", 2)
    assert "winner" in run.stdout and "leaked" not in run.stderr
    cli("report")
    assert "gemm o_proj B=1 M=4 N=16 K=32" in Page().text and "torch 2." in Page().text


def test_a_stored_comparison_of_too_few_samples_names_no_winner_and_says_why(cli):
    arms = [Timing("triton", [1.0] * 5), Timing("library", [2.0] * 5)]
    setup = ComparisonSetup("gemm", "torch", "MI300X", "gfx942", 304)
    Store().save(comparison := StoredComparison(arms=arms, shape={"M": 1}, setup=setup))
    cli("report")
    assert comparison.winner == "tie" and "too few samples" in Path("report.html").read_text()


def test_two_versions_of_a_kernel_are_told_apart(cli):
    problems = [replace(a_problem(M=1), code=digit * 16) for digit in "12"]
    for problem in problems:
        Store().save(a_record(problem, BLOCK=1))
    cli("report")
    assert all(f"version {problem.version}" in Page().text for problem in problems)
