import sys

import pytest

from autotune.terminal import print_json, print_table


def test_columns_line_up_whatever_they_hold(capsys):
    print_table(["name", ">time", "note"], [("né", 5, None), ("[b]\x1b", "10 us", "x")])
    assert capsys.readouterr().out.splitlines() == [
        "name       time   note",
        "──────────────────────",
        "né            5   -",
        "[b]\\x1b   10 us   x",
    ]


def test_on_a_narrow_terminal_the_widest_column_is_folded(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "20")
    print_table(["M", "winner"], [(16, "BLOCK_M=16 BLOCK_N=32")])
    assert capsys.readouterr().out.splitlines()[2:] == ["16   BLOCK_M=16", "     BLOCK_N=32"]


@pytest.mark.parametrize("items", [[], [{"a": [1, 2]}], [{"a": {}}, 2, "b"]])
def test_a_streamed_list_prints_as_a_whole_one(capsys, items):
    print_json(items)
    whole = capsys.readouterr().out
    print_json(iter(items))
    assert capsys.readouterr().out == whole
