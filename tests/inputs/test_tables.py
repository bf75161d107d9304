"""Tables read whole, or the row that does not line up is named."""

import gzip
import tracemalloc

import pytest

from autotune.errors import AutotuneWarning, InputError
from autotune.inputs.reading import shapes_from
from tests.support import write

ALIGNED = "name     M    N     K     count\nqkv      16   6144  4096  32\n"
COMMAND = "hipblaslt-bench -m 64 -n 64 -k 64 -r bf16_r"


def rows(demands):
    return sorted((d.name, *d.gemm.torch_sizes.values(), d.count) for d in demands)


@pytest.mark.parametrize(
    "text",
    [
        "#,M,N,K\n1,16,6144,4096\n",
        "#  M   N     K\n1  16  6144  4096\n",
        "# M,N,K\n16,6144,4096\n",
        "# M N K\n1.600000000000000000e+01 6.144000000000000000e+03 4.096000000000000000e+03\n",
        ",Unnamed: 0,M,N,K\n0,0,16,6144,4096\n",
        "    M     N     K  count\n0  16  6144  4096    NaN\n",
        '{"M": {"0": 16}, "N": {"0": 6144}, "K": {"0": 4096}}',
        "| # | **M** | `N` | K |\n|-|:-:|-:|-|\n| 1 | **16** | 6144 | 4096\n",
        "+----+------+------+\n| M  | N    | K    |\n+====+======+======+\n| 16 | 6144 | 4096 |\n",
        "┏━━━┳━━━┳━━━┓\n┃ M ┃ N ┃ K ┃\n┡━━━╇━━━╇━━━┩\n│ 16 │ 6144 │ 4096 │\n└───┴───┴───┘\n",
        "#M,N,K\n16,6144,4096\n",
        "M,N,K  # Sizes\n#1,2,3\n16,6144,4096  # Hot, by far\n",
        "# Title\n\n| M | N | K |\n|---|---|---|\n| 16 | 6144 | 4096 |\n\nProse, below.\n",
        "M,N,K,dtype,notes\n16,6144,4096\n",
        "M,N,K\n# K,N,M\n16,6144,4096,\n",
        "M   N     K\n16  6144  4096  # Hot\n",
    ],
)
def test_an_ordinary_table_is_read(read, text):
    assert rows(read(text)) == [("", 16, 6144, 4096, 1)]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ("         256  6144  4096  32", ("", 256, 6144, 4096, 32)),
        ("layer 2  256  6144  4096", ("layer 2", 256, 6144, 4096, 1)),
        ("too_long_a_name 256  6144  4096  2", ("too_long_a_name", 256, 6144, 4096, 2)),
        ("up 256 6144 4096 2", ("up", 256, 6144, 4096, 2)),
    ],
)
def test_aligned_cells_belong_to_the_column_that_they_stand_in(read, row, wanted):
    assert rows(read(ALIGNED + row)) == sorted([("qkv", 16, 6144, 4096, 32), wanted])


def test_pandas_may_leave_one_space_between_cells_and_within_them(read):
    text = "     name    M    N K\n qkv proj   16 6144 8\ndown proj 2048 4096 4\n"
    text += "\n[2 rows x 4 columns]\n"
    assert rows(read(text)) == [("down proj", 2048, 4096, 4, 1), ("qkv proj", 16, 6144, 8, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,M,N,K,count\na,1,2,3,4\n256,6144,4096,32\n", "fewer cells"),
        ("M,N,K,name,dtype\n1,2,3,a,fp16\n1,2,3,fp16\n", "fewer cells"),
        ("| name | M | N | K | count |\n| a | 1 | 2 | 3 | 4 |\n| a | 1 | 3 | 4 |\n", "fewer cells"),
        ("M,N,K,name\n1,2,3,7\n1,2,8\n", "fewer cells"),
        ("M,N,K,name,bias\n1,2,3,a,no\n1,2,3,True\n", "fewer cells"),
        ("M,N,K,count\n1,2,3,4\n16,14,336,512,\n", "more cells"),
        ("M,N,K,count\n1,2,3,4\n16,4,096,512\n", "a comma cuts off 096"),
        ("M,N,K,\n1,2,3,\n16,14,336,512\n", "512 stands in a column with no name"),
        ('M,N,K,name\n1,2,3,a\n1,2,4,"b\n1,2,5,c\n', "a quote opens here"),
        (ALIGNED + "256 6144 4096 32\n", "its cells do not line up"),
        (ALIGNED + "layer 2   256   6144   4096\n", "its cells do not line up"),
        ("name,M,N,K\na,1,2,3\nsum,4,5\n", "fewer cells"),
    ],
)
def test_a_shifted_row_is_named(read, text, cause):
    with pytest.raises(InputError, match=f"line 3: {cause}"):
        read(text)


@pytest.mark.filterwarnings("ignore:.*column source")
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("columns", "whole", "short"),
    [
        ("name", "70b_qkv", ""),
        ("Label,has_bias", "qkv,true", ""),
        ("source", "a trace", ""),
        ("name,dtype,layout", "qkv,fp16,NN", ",down"),
        ("dtype,outdtype,name", "fp16,fp32,qkv", ",fp16"),
        ("count,activation", "2,relu", ",5"),
    ],
)
def test_a_row_may_end_before_columns_of_text(read, delimiter, columns, whole, short):
    text = f"M,N,K,{columns}\n1,2,3,{whole}\n4,5,6{short}"
    padded = text + "," * (columns.count(",") + 1 - short.count(","))
    assert read(text.replace(",", delimiter)) == read(padded)


@pytest.mark.parametrize("name", ["sum", "Total", "--", "==="])
def test_no_row_is_dropped_for_its_name(read, name):
    assert (name, 4, 5, 6, 1) in rows(read(f"name,M,N,K\na,1,2,3\n{name},4,5,6\n"))


def test_a_row_of_totals_is_told_by_its_numbers(read):
    table = "name,M,N,K,count\na,1,2,3,1\nb,10,20,30,2\n"
    assert read(table + "Total,,,,3\n") == read(table)
    with pytest.warns(AutotuneWarning, match="line 4: it adds up the rows above"):
        assert read(table + "sum,11,22,33,3\n") == read(table)


@pytest.mark.filterwarnings("ignore:.*column notes")
@pytest.mark.parametrize(
    "mention",
    [COMMAND, "rocblas-bench -f gemm -m 1 -n 1 -k 1", "GemmTunableOp_float_NN,nn_1_1_1", "M,N,K"],
)
@pytest.mark.parametrize(
    "form",
    [
        "# {}\nM,N,K\n1,2,3\n",
        'M,N,K,notes\n1,2,3,"see {}"\n',
        "// {}\n1x2x3\n",
        "notes: |\n  see: {}\nshapes: [[1, 2, 3]]\n",
        "1x2x3  # {}\n",
        "- {{M: 1, N: 2, K: 3, notes: '{}'}}\n",
        '# {}\n{{"M": 1, "N": 2, "K": 3}}\n',
    ],
)
def test_a_comment_or_a_note_never_changes_the_format(read, form, mention):
    assert rows(read(form.format(mention))) == [("", 1, 2, 3, 1)]


def test_a_comment_is_no_header_if_the_table_has_one(tmp_path):
    path = write(tmp_path / "list", "heads,rows,cols\n# M,N,K\n1,2,3\n")
    (shape,) = shapes_from([str(path)], None, None, None)
    assert shape.sizes == {"heads": 1, "rows": 2, "cols": 3}


@pytest.mark.parametrize(
    "text", [f"M,N,K,notes\n1,2,3,see {COMMAND}\n1,2\n", f"M,N,K\n1,2,3\n{COMMAND}\n"]
)
def test_a_file_that_is_both_a_list_and_a_log_says_which_was_read(read, text):
    with pytest.warns(AutotuneWarning, match="the shapes that it also lists are left out"):
        read(text)


@pytest.mark.parametrize(
    ("columns", "cells", "details"),
    [
        ("Data Type", "fp16", "f16"),
        ("precision,has_bias", "fp32,1", "f32 bias"),
        ("alpha,beta,activation", "2,1,GELU", "bf16 alpha 2 beta 1 gelu"),
        ("q_dtype_w", "torch.float8_e4m3fnuz", "f8_fnuz->bf16 scales"),
        ("q_dtype_w", "torch.int8", "i8->i32"),
        ("kernelId,kernelName", "7,a8w8_blockscale_1x128x128", "f8->bf16 128x128 scales"),
    ],
)
def test_a_column_that_changes_the_gemm_is_read(read, columns, cells, details):
    assert read(f"M,N,K,{columns}\n1,2,3,{cells}\n")[0].gemm.details == details


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M,N,K,transA,transB\n1,2,3,T,N", "column trans. would change the GEMM"),
        ("M,N,K,weights\n1,2,3,int8", "column weights would change the GEMM"),
        ("M,N,K,lda\n1,2,3,64", "column lda would change the GEMM"),
        ("M,N,K,kernelId,kernelName\n1,2,3,7,flydsl_32x64", "does not tell the types"),
        ("transA;transB;M;N;K;lda\nN;N;1;2;3;1", "names no type"),
        ("transA,transB,m,n,k,us\nN,N,1,2,3,9.5", "names no type"),
        ("- {M: 1, N: 2, K: 3, dtype: [fp16, bf16]}", "dtype can have only one value"),
    ],
)
def test_or_else_it_is_refused_and_no_type_is_made_up(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_typed_shape_may_have_a_dtype(read):
    assert str(read("qkv 1x2x3 fp16")[0]) == "qkv m=2 n=1 k=3 TN f16"


def test_aiter_names_the_quantisation_of_an_untuned_table_in_the_files_name(read):
    table, name = "M,N,K\n1,64,64\n", "a4w4_blockscale_untuned_gemm.csv"
    assert read(table, name)[0].gemm.details == "f4->bf16 MX"
    assert read(table, name, dtype="fp16")[0].gemm.details == "f16"
    with pytest.raises(InputError, match="does not tell the types"):
        read(table, "a6w6_untuned_gemm.csv")


def test_a_solution_index_survives_pandas(read):
    table = "M,N,K,libtype,solidx\n1,2,3,hipBLASLt,{}\n"
    assert read(table.format("300200.0"))[0].index == 300200
    with pytest.raises(InputError, match="line 2: solidx"):
        read(table.format("best"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_name_keeps_its_letters(read, encoding):
    assert read("name;M;N;K\nGröße;1;2;4\xa0096\n".encode(encoding))[0].name == "Größe"


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (lambda: b"M,N,K" + b",c" * 6000 + b"\n1,2,3\n", "5,000 columns"),
        (lambda: b"M,N,K" + b"," * 4000 + b"\n" + b"1,2,3\n" * 1000, "2,000,000 cells"),
        (lambda: gzip.compress(b"M,N,K\n") + gzip.compress(b"1,2,3\n" * 10**5) * 100, "8 MiB"),
    ],
)
def test_a_limit_is_met_before_the_memory_is_spent(tmp_path, content, limit):
    write(tmp_path / "warm", "M,N,K\n1,2,3\n")
    shapes_from([str(tmp_path / "warm")], None, None, None)
    (tmp_path / "list").write_bytes(content())
    tracemalloc.start()
    with pytest.raises(InputError, match=f"limit of {limit}"):
        shapes_from([str(tmp_path / "list")], None, None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
