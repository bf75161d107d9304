import pytest

from autotune import Budget
from autotune.errors import InputError
from autotune.search.landscape import Recording, read_landscape, write_landscape
from autotune.search.replay import Replayer
from autotune.space.values import Point
from autotune.spaces import FOLDER

TEXT = "problem,A,cache,us_1,us_2\nM=1,1,.cg,2.5,2.6\nM=1,2,.cg,,\n"
FIRST, SECOND = (Point({"A": a, "cache": ".cg"}) for a in (1, 2))
READ = {"M=1": Recording({FIRST: (2.5, 2.6), SECOND: ()})}


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeffMy landscape\r\n\r\n" + TEXT.replace("\n", "\r\n") + ",,,,\r\n",
        TEXT.replace(",", ";").replace("2.", "2,"),
        TEXT.replace(",", "\t").replace("problem", "Problem").replace("\t1\t", "\t1.0\t"),
    ],
)
def test_a_landscape_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "l.csv").write_text(text)
    assert read_landscape(tmp_path / "l.csv") == READ


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A,B\n1,2\n", "no header row"),
        (TEXT.replace("2.5", "fast"), "line 2: 'fast' is not a time"),
        (TEXT.replace("2.5", "-1"), "line 2"),
        (TEXT.replace(",2,", ",2 rows,"), "line 3: A is '2 rows'"),
        (TEXT.replace("2.5", '"2,500"'), "ambiguous"),
        (TEXT + "M=1,3,.cg,1,2,3\n", "line 4: more cells"),
        (TEXT.replace("cache", "info_programs"), "line 2: info_programs is '.cg'"),
    ],
)
def test_a_bad_landscape_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_landscape(tmp_path / "l.csv")


def test_values_come_back_as_they_were_written_and_text_is_no_formula(tmp_path):
    values = [1, -2, 0.5, True, None, "", "1", "none", "=A1", "a,b"]
    landscape = {"p": Recording({Point({"V": value}): (1.5,) for value in values}, {}, 304)}
    landscape["p"].programs[Point({"V": 1})] = 12
    write_landscape(tmp_path / "l.csv", landscape)
    assert read_landscape(tmp_path / "l.csv") == landscape
    assert ",=" not in (tmp_path / "l.csv").read_text()


def test_a_replay_keeps_its_budget_warm_starts_and_repeats_by_seed():
    landscape = read_landscape(FOLDER / "gemm_H100.csv.gz")
    first, again = (
        [replayer.search(*each, Budget(60)) for each in landscape.items()]
        for replayer in (Replayer(1), Replayer(1))
    )
    assert first == again
    assert [len(each.descent.outcomes) for each in first] == [60] * 3
    assert [each.descent.rounds[0].name for each in first[:2]] == ["tile", "warm start"]
    assert all(each.best_time <= each.time < 1.25 * each.best_time for each in first)
