import pytest

from autotune import AutotuneWarning
from autotune.campaign.shapes import Shape, parse_shape, read_shapes
from autotune.errors import InputError

SIZES = {"M": 16, "N": 4096, "K": 512}


@pytest.mark.parametrize(
    "text",
    ["16x4096x512", "16 X 4,096 X 512", "16*4096*512", "M=16,N=4096,K=512", "M = 16 N=4096; K=512"],
)
def test_a_shape_can_be_typed_in_several_ways(text):
    assert parse_shape(text).sizes == SIZES


@pytest.mark.parametrize(
    "text",
    [
        "name,M,N,K\nqkv,16,4096,512\n",
        "```csv\nname,M,N,K\nqkv,16,4096,512\nTotal,16,4096,512\n```\n",
        '\ufeffK,Name,M,N\r\n512,qkv,16,"4,096"\r\n,,,\r\n',
        "Shapes\n\nname;M;N;K;\nqkv;16,0;4.096;512.0;\n",
        "Model shapes,,,\n# A comment\nname\tM\tN\tK\nqkv\t 16\t4 096\t512\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    assert read_shapes(tmp_path / "shapes.csv") == [Shape(SIZES, "qkv")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,N,K\n", "no (header|shapes)"),
        ("1,2,3\n", "no header"),
        ("M,N,K\n1,2,3\n1,2.5,3\n", "line 3, column N: '2.5'"),
        ("M,N,K\n1,2,3\n1,2\n", "line 3, column K"),
        ("M,N,K\n1,2,1.64E+04\n", "ambiguous"),
        ("M,N,K\n1,2,3.000\n", "ambiguous"),
        ("M,N,M\n1,2,3\n", "two columns"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_shapes(tmp_path / "shapes.csv")


def test_a_column_of_remarks_is_named_and_ignored(tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K,remarks\n16,4096,512,checked\n")
    with pytest.warns(AutotuneWarning, match="column remarks"):
        assert read_shapes(tmp_path / "shapes.csv") == [Shape(SIZES)]
