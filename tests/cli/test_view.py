import json

import pytest
from msgspec.structs import replace

from autotune.cli.view import Marked, Time, View, display, markdown, provenance
from autotune.jobs.results import ComparisonSetup, Rechecked
from autotune.search.verdict import Gain
from tests.support import a_problem

VIEW = View(
    title="A *title*",
    where="a GPU",
    intro=[Marked("A=1", "code")],
    rows=[
        {
            "name": "a|b\x1b",
            ">time": Time(10, 0.02),
            "gain": Gain("start", 12, 1.2, 0.01, "faster"),
        },
        {"name": "@c", ">time": None},
    ],
    summary="1 of 2",
    notes=["[a](note)"],
)


def test_a_view_as_text(capsys):
    display(False, None, [VIEW, View(), View(notes=["another"])])
    assert capsys.readouterr().out.splitlines() == [
        "A *title*: a GPU",
        "A=1",
        "name       time (spread)   gain",
        "───────────────────────────────────────",
        "a|b\\x1b   10.0 us (2.0%)   1.20x faster",
        "@c                     -   -",
        "1 of 2",
        "[a](note)",
        "",
        "another",
    ]


def test_a_view_as_markdown():
    assert markdown(VIEW).split("\n\n") == [
        r"## A \*title\*: 1 of 2",
        "a GPU",
        "A=1",
        "| name | time | gain |\n"
        "| --- | ---: | --- |\n"
        "| a\\|b\\\\x1b | 10.0 us (2.0%) | 1.20x faster |\n"
        "| \\@c | - | - |",
        "- \\[a\\](note)\n",
    ]


def test_only_the_form_that_is_printed_is_computed(capsys):
    display(True, iter([1, 2]), map(pytest.fail, ["a view was made"]))
    assert json.loads(capsys.readouterr().out) == [1, 2]
    display(False, map(pytest.fail, ["JSON was made"]), [View()], if_empty="Nothing")
    assert capsys.readouterr().out == "Nothing\n"


def test_every_kind_of_result_says_where_it_was_measured():
    gpu = {"device": "MI300X", "arch": "gfx942", "cu_count": 304}
    problem = replace(a_problem(), **gpu, triton="3.6", switches={"A": "1"})
    assert provenance(problem, problem) == "MI300X (gfx942, 304 compute units), Triton 3.6 with A=1"
    assert (
        provenance(ComparisonSetup("gemm", "hipBLASLt", **gpu))
        == "MI300X (gfx942, 304 compute units)"
    )
    assert provenance(replace(problem, device="interpreter")).startswith(
        "INTERPRETED by Triton 3.6"
    )
    compiled = Rechecked(
        **gpu | {"device": "", "source": "compile-only", "triton": "3.6", "date": ""},
        **dict.fromkeys(["workload", "kernel", "table"], ""),
        **dict.fromkeys(["shape", "key", "config"], None),
        status="ok",
        passes=True,
    )
    assert (
        provenance(compiled) == "gfx942, 304 compute units, Triton 3.6: COMPILED ONLY, nothing ran"
    )
