import json

import pytest

from autotune import AutotuneWarning
from autotune.errors import InputError
from autotune.inputs import reading
from autotune.inputs.reading import demands_from, shapes_from
from autotune.inputs.rows import Shape, parse_shape

SIZES = {"M": 16, "N": 4096, "K": 512}


def read_shapes(path):
    return shapes_from([str(path)], None, None, None)


@pytest.mark.parametrize(
    "text",
    [
        "16x4096x512",
        "16 X 4,096 X 512",
        "16*4096*512",
        "M=16,N=4096,K=512",
        "M = 16 N=4096; K=512",
        "k=512,m=16,n=4,096",
    ],
)
def test_a_shape_can_be_typed_in_several_ways(text):
    assert parse_shape(text).sizes == SIZES


@pytest.mark.parametrize(
    "text",
    [
        "name,M,N,K\nqkv,16,4096,512\n",
        "```csv\nname,M,N,K\nqkv,16,4096,512\nTotal,,,\n```\n",
        '\ufeffK,Name,M,N\r\n512,qkv,16,"4,096"\r\n,,,\r\n',
        "Shapes\n\nname;M;N;K;\nqkv;16,0;4.096;512.0;\n",
        "Model shapes,,,\n# A comment\nname\tM\tN\tK\nqkv\t 16\t4 096\t512\n",
        "name  m   n     k\n----  --  ----  ---\nqkv   16  4096  512 \n",
        "| Layer name | M | N | K |\n|:--|--:|--:|--:|\n| qkv | 16 | 4,096 | 512 |\n",
        "name,shape,calls\nqkv,16x4096x512,3\n",
        "qkv 16x4096x512\n",
        "Model: Mixtral 8x7B\nM x N x K\n\n\x1b[32m16 x 4,096 x 512\x1b[0m, qkv  # Hot\n",
        "qkv M=16 N=4096 K=512\n",
        "qkv: 16x4096x512\n",
        "qkv: [16, 4096, 512]\n",
        "- {name: qkv, M: 16, N: 4096, K: 512, tags: [hot], seen: {}}",
        "---\nshapes:\n\t- name: qkv\n\t\tk: 512\n\t\tm: 16.0\n\t\tn: 4,096\n",
        "M: 16\nshapes:\n  qkv: {N: 4096, K: 512}\n",
        "- {<<: {M: 16, K: 1}, name: qkv, N: 4096, K: 512}\n",
        '[{"name":"qkv","M":16,"N":"4,096","K":512.0}]',
        '\ufeff{\r\n\t"shapes": [{"name": "qkv", "shape": [16, 4096, 512]}]\r\n}',
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    assert read_shapes(tmp_path / "shapes.csv") == [Shape(SIZES, "qkv")]
    (demand,) = demands_from([str(tmp_path / "shapes.csv")], None, None)
    assert (demand.name, demand.gemm.torch_sizes) == ("qkv", SIZES)


@pytest.mark.parametrize(
    "text",
    [
        "1x8x4\n2x8x4",
        "- 1x8x4\n- M=2,N=8,K=4",
        "[[1, 8, 4], [2, 8, 4]]",
        'shapes: [\n  "1x8x4",\n  "2x8x4"\n]',
        "M: [1, 2]\nN: 8\nK: 4",
        "M: [1, 2]\nshapes: [{N: 8, K: 4}]",
        '{"M": 1, "N": 8, "K": 4}\n{"M": 2, "N": 8, "K": 4}\n',
    ],
)
def test_several_shapes_keep_their_order(tmp_path, text):
    (tmp_path / "shapes").write_text(text)
    assert read_shapes(tmp_path / "shapes") == [Shape({"M": M, "N": 8, "K": 4}) for M in (1, 2)]


def test_a_name_may_hold_what_json_escapes(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps([{"name": "\N{FIRE} a/b", **SIZES}]))
    assert read_shapes(tmp_path / "s.json") == [Shape(SIZES, "\N{FIRE} a/b")]


def test_a_rows_settings_reach_every_command(cli, tmp_path):
    (tmp_path / "s.yaml").write_text(
        "dtype: fp16\nshapes:\n- {M: 1, N: 8, K: 4, bias: yes, count: 3}"
    )
    assert read_shapes(tmp_path / "s.yaml")[0].settings == {"dtype": "fp16", "bias": True}
    (row,) = cli.json("problems", "s.yaml")
    assert (row["a_type"], row["bias_vector"], row["count"]) == ("f16_r", True, 3)


@pytest.mark.parametrize("text", ["heads;tokens\n8;1,024\n", "- {heads: 8, tokens: 1024}"])
def test_problems_shows_the_sizes_of_a_kernel_that_is_no_gemm(cli, tmp_path, text):
    (tmp_path / "shapes.txt").write_text(text)
    assert cli.json("problems", "shapes.txt")[0]["sizes"] == {"heads": 8, "tokens": 1024}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,N,K\n", "no (header|shapes)"),
        ("1,2,3\n", "no header"),
        ("M,N,K\n1,2,3\n1,2.5,3\n", "line 3, column N: '2.5'"),
        ("M,N,K\n1,2,3\n1,2\n", "line 3: fewer cells.*column K"),
        ("M,N,K\n1,2,1.64E+04\n", "ambiguous"),
        ("M,N,K\n1,2,3.000\n", "ambiguous"),
        ("M,N,M\n1,2,3\n", "two columns"),
        ("M,N,m\n1,2,3\n", "line 2: M is given twice"),
        ("1x2x3\n1x2\n", "line 2: '1x2' is not one shape"),
        ("1x2\n1x2x3\n", "line 1"),
        ("1x2x3\n1x2x3x4\n", "line 2"),
        ("1x2x3 4x5x6\n", "line 1"),
        ("1x2x3,10\n", "line 1"),
        ("1x4096x512,100\n", "line 1.*ambiguous"),
        ("- 1x2x3\n- {M: 1, N: 4,096, K: 3}", "line 2: a comma cuts off 096"),
        ("- [4,096, 512]", "line 1: a comma cuts off 096"),
        ("M: [1, 1,024]\nN: 1\nK: 1", "a comma cuts off 024"),
        ("- [4, 512]", "2 numbers are not"),
        ("M: [1, 2]\nN: [3, 4]\nK: 5", "paired or crossed"),
        ("- M: 1\n  N: two\n  K: 3", "line 1, column N: 'two'"),
        ('[{"M": 1,\n "N" 2]', "line 2"),
        ("[]", "no shapes"),
        ("[" * 10**6, "nested more than 32 deep"),
        ("a: &a [*a]", "nested more than 32 deep"),
        ("1x2x3\n" * 101, "limit of 100 shapes"),
        ("1x2x3\n" * 2**21, "limit of 8 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_list_is_refused_with_its_line(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(reading, "MAX_SHAPES", 100)
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_shapes(tmp_path / "shapes.csv")


@pytest.mark.parametrize(("batch", "sizes"), [("", SIZES), ("2", SIZES | {"batch": 2})])
def test_a_blank_batch_is_no_batch_whatever_the_other_rows_have(tmp_path, batch, sizes):
    (tmp_path / "shapes.csv").write_text(f"M,N,K,batch\n16,4096,512,\n16,4096,512,{batch}\n")
    assert read_shapes(tmp_path / "shapes.csv") == [Shape(SIZES), Shape(sizes)]


def test_a_kernels_own_sizes_keep_names_that_a_gemm_would_respell(tmp_path):
    (tmp_path / "shapes.csv").write_text("B,batch_size,precision\n1,2,3\n")
    assert read_shapes(tmp_path / "shapes.csv") == [
        Shape({"B": 1, "batch_size": 2, "precision": 3})
    ]


def test_a_column_of_remarks_is_named_and_ignored(tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K,remarks\n16,4096,512,checked\n")
    with pytest.warns(AutotuneWarning, match="column remarks"):
        assert read_shapes(tmp_path / "shapes.csv") == [Shape(SIZES)]


def test_a_tuners_measurements_are_not_taken_for_sizes(tmp_path):
    path = tmp_path / "tuned_gemm.csv"
    path.write_text("cu_num,M,N,K,libtype,solidx,us\n256,16,4096,512,hipblaslt,526744,12.5\n")
    with pytest.warns(AutotuneWarning, match="column libtype"):
        assert read_shapes(path) == [Shape(SIZES)]
