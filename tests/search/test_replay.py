import itertools
import math

import pytest

from autotune import Budget
from autotune.errors import InputError
from autotune.search.replay import Recording, Replayer, as_recorded, read_landscape, write_landscape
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
    assert [each.descent.rounds[0].name for each in first[:2]] == ["all", "warm start"]
    assert all(each.best_time <= each.time < 1.25 * each.best_time for each in first)


def tiled(M):
    """A GEMM's tiles on 132 CUs. Each takes time for its area and its edges."""
    recording = Recording(cus=132)
    for rows, columns, stages in itertools.product(*[(16, 32, 64, 128, 256)] * 2, range(1, 7)):
        point = Point({"BLOCK_M": rows, "BLOCK_N": columns, "num_stages": stages})
        recording.programs[point] = programs = math.ceil(M / rows) * (4096 // columns)
        each = (rows * columns + 32 * (rows + columns)) * (1 + (stages - 4) ** 2 / 20)
        recording.timings[point] = (math.ceil(programs / 132) * each,)
    return f"M={M} N=4096", recording


def test_after_other_shapes_a_search_stops_early_and_a_prediction_is_close():
    replayer = Replayer(0)
    tried = [replayer.search(*tiled(M), None).tried for M in (16, 2048, 128, 512)]
    assert min(tried[1:3]) > 48 >= tried[3]
    for M in (64, 256, 1024):
        guess = replayer.predict(*tiled(M))
        assert guess.tried == 0 and guess.time <= 1.1 * guess.best_time


def test_replay_searches_a_history_first_and_predicts_with_no_budget(cli, tmp_path):
    write_landscape(tmp_path / "new.csv", dict([tiled(256)]))
    write_landscape(tmp_path / "old.csv", dict(map(tiled, (32, 128, 256, 1024))))
    for budget in (0, 10):
        [replay] = cli.json("replay", "new.csv", "--history", "old.csv", "--budget", budget)
        assert (replay["problem"], replay["tried"]) == ("M=256 N=4096", budget)
    assert "--history" in cli("replay", "new.csv", "--budget", 0, status=2).err


def test_a_landscapes_text_stays_text_and_reads_back_as_it_was_written(tmp_path):
    point = Point({"MODE": "a\x1b]0;title\x07", "PAIR": ("\x9b2J", 1), "SHIFT": -1})
    write_landscape(path := tmp_path / "l.csv", {"=1+1 \x1b[2J": Recording({point: (1.0,)})})
    assert all(map(str.isprintable, path.read_text().split("\n")))
    [(problem, recording)] = (landscape := read_landscape(path)).items()
    assert problem == r"'=1+1 \x1b[2J" and [*recording.timings] == [as_recorded(point)]
    write_landscape(path, landscape)
    assert read_landscape(path) == landscape
