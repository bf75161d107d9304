"""Logs, commands and lists. These inputs are synthetic, laid out as each release's source does."""

import gzip
import os
import sys
import threading
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import AutotuneWarning, InputError
from autotune.files import open_text
from autotune.inputs import logs
from autotune.inputs.bench_text import arguments_of, parse_bench_rows, parse_command, parse_logged
from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import read_demands
from tests.stand_ins import hipblaslt_workload as workload
from tests.stand_ins.hipblaslt_workload import line
from tests.support import write

RUN = [sys.executable, workload.__file__]
ROCM_6_2 = (
    "hipblaslt-bench -m 8 -n 4 -k 2 --lda 2 --ldb 2 --ldc 8 --ldd 8 --stride_a 0 --stride_b 0 "
    "--stride_c 0 --stride_d 0 --alpha 1 --beta 0 --transA T --transB N --batch_count 1 --scaleA "
    "--scaleB --a_type f8_r --b_type f8_r --c_type f16_r --d_type f16_r --scale_type f32_r "
    "--bias_type f16_r --compute_type f32_r --activation_type relu --bias_vector\n"
)


def counts(demands):
    return [(demand.gemm.m, demand.count) for demand in demands]


def test_ranks_and_other_output_may_share_the_stream(read):
    joined = line(1, 8, 8).rstrip() + line(2, 8, 8)
    text = f"loading 50%\r[rank1]: {line(2, 8, 8, 7)}{joined}\x1b[0mINFO ready\n"
    first, second = read(text + line(2, 8, 8).rstrip() + "INFO done")
    assert counts([first, second]) == [(2, 3), (1, 1)]
    assert first.ran == {300100: 2, 7: 1}


def test_a_line_that_is_cut_short_never_passes_for_another_gemm():
    whole = line(1024, 512, 256, more="--bias_vector --bias_source d").partition(" ")[2]
    wanted, refused = parse_logged(whole), 0
    for end in range(len(whole)):
        try:
            found = parse_logged(whole[:end])
        except InputError:
            refused += 1
        else:
            assert (found.gemm.id, found.ran) == (wanted.gemm.id, wanted.ran), whole[:end]
    assert refused > whole.index("--activation_type")


def test_skipped_lines_are_counted(read):
    with pytest.warns(AutotuneWarning, match="skipped 1 of its entries: 1 because it is cut short"):
        assert counts(read(line(1, 8, 8)[:200] + line(2, 8, 8))) == [(2, 1)]


def test_the_lines_of_other_writers(read):
    (old,) = read(ROCM_6_2)
    assert old.gemm.details == "f8->f16 bias relu scales" and old.index is None
    mx = line(8, 8, 8, -2147479552).replace("A 0 --scaleB 0", "A 3 --scaleB 3")
    (demand,) = read(mx.replace("--scale_type f32_r", "").partition("--activation")[0])
    assert demand.gemm.is_mx and demand.index == -2147479552
    (grouped,) = read(line(8, 8, 8, more="--grouped_gemm -m 16 -n 8 -k 8"))
    assert grouped.gemm.is_grouped and grouped.gemm.more["group_m"] == "8/16"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(" ", " \x1b[0m").encode(),
        lambda text: b"\xff\x00 binary\n" + text.encode(),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(read, saved):
    text = line(1, 8, 8) + 2 * line(2, 8, 8)
    assert read(saved(text)) == read(text)


@pytest.mark.parametrize("position", [0, 100, 4095, 8191, 100_000])
@pytest.mark.parametrize("saved", [bytes, gzip.compress])
def test_a_streamed_file_keeps_its_letters_wherever_the_first_lies(tmp_path, position, saved):
    text = "x" * position + "Größe\n"
    (tmp_path / "log").write_bytes(saved(text.encode()))
    with open_text(tmp_path / "log") as file:
        assert file.read() == text


def test_a_utf_16_table_with_a_damaged_character_is_refused(read):
    half_an_emoji = "M,N,K,name\n1,2,3,up\ud83d\n".encode("utf-16", "surrogatepass")
    with pytest.raises(InputError, match="not a text file in UTF-8, UTF-16 or Windows-1252"):
        read(half_an_emoji)


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["M,N,K\n1,2,3\n"], daemon=True).start()
    assert counts(read_demands(pipe)) == [(2, 1)]


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.files._PIECE", 2**15 + 1)
    path = write(tmp_path / "log", (line(1, 8, 8) + "noise\n" + line(2, 8, 8).rstrip()) * 10_000)
    tracemalloc.start()
    demands = read_demands(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(counts(demands)) == [(1, 10_000), (2, 10_000)]
    assert peak < path.stat().st_size / 10


gemms = st.builds(
    torch_gemm,
    *[st.integers(1, 2**20)] * 3,
    dtype=st.sampled_from(["bf16", "fp32", "f8_fnuz_r", "int8"]),
    layout=st.sampled_from(["NT", "NN", "TN", "TT"]),
    batch_count=st.integers(1, 4),
    alpha=st.sampled_from([1, -0.5, 1e-7]),
    bias_vector=st.booleans(),
    scaleA=st.integers(0, 3),
    swizzleA=st.booleans(),
)


@given(gemms)
def test_a_rebuilt_command_names_the_same_gemm(gemm):
    assert parse_command(" ".join(arguments_of(gemm.options()))).gemm == gemm


def test_a_short_log_keeps_everything(read, tmp_path):
    demands = read(line(1, 8, 8, 5) + 2 * line(1, 8, 8) + ROCM_6_2 + "workSpaceSizeInBytes=64 ")
    (tmp_path / "short").write_text(logs.log_text(demands))
    assert read_demands(tmp_path / "short") == demands


def test_columns_are_read_by_name_and_the_winner_is_not_counted_twice():
    def row(bracket, us, index):
        return (
            f"[{bracket}]:transA,transB,m,n,k,us,extra\n    T,N,8,8,8,{us},1\n"
            f"    --Solution index: {index}\n"
        )

    skipped = "Skip solution: 1 (best warm-up = 1 us , warm-up = 9 us, skip ratio = 0.5)\n"
    text = row(0, 3, 77) + skipped + row(2, 2, 5) + row(3, "nan", 6) + "Winner: \n" + row(2, 2, 5)
    assert [(r.index, r.us) for r in parse_bench_rows(text)] == [(77, 3), (5, 2), (6, None)]


def test_a_list_is_in_torchs_terms(read):
    first, second = read(
        "Label;m;n;k;Calls;bias;batch;dtype;layout\nqkv;16;8,192;4096;3;yes;;;\n"
        "heads;1;2;3;40;;5;fp16;nn\n"
    )
    assert (first.name, first.count) == ("heads", 40)
    assert first.gemm == torch_gemm(1, 2, 3, "fp16", "NN", batch_count=5)
    assert (first.gemm.lda, first.gemm.stride_a, first.gemm.stride_b) == (2, 6, 3)
    assert str(second.gemm) == "m=8192 n=16 k=4096 TN bf16 bias"


def test_one_gemm_has_one_identity_whatever_names_it(read):
    listed, logged, untuned = (
        read(text)[0].gemm
        for text in ("M,N,K\n4,8,2", line(8, 4, 2), "GemmTunableOp_BFloat16_TN,tn_8_4_2_ld_2_2_8")
    )
    assert listed.id == logged.id == untuned.id != replace(listed, ldb=4).id


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no GEMMs"),
        ("M,N,K\n", "lists no shapes"),
        ("M,N,K\n1,2,x\n", "line 2: K: 'x' is not a positive whole number"),
        ("M,N,K,bias\n1,2,3,maybe\n", "neither True nor False"),
        ("M,N,K,dtype\n1,2,3,bf61\n", "unknown datatype"),
        ("M,N,K,count,calls\n1,2,3,4,5\n", "count is given twice"),
    ],
)
def test_a_bad_file_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_misspelt_column_is_pointed_out(read):
    with pytest.warns(AutotuneWarning, match="did you mean bias"):
        read("M,N,K,bais\n1,2,3,True\n")


def test_capture_merges_ranks_and_never_overwrites_by_default(cli, monkeypatch):
    monkeypatch.setenv("HIPBLASLT_LOG_LEVEL", "0")
    ranks = ["sh", "-c", '"$@" 64 16 32 2 & "$@" 64 16 32 3 & "$@" 8 8 8 4; wait', "sh", *RUN]
    cli("capture", "--", *ranks)
    assert "gemms-2.log" in cli("capture", "--", *RUN, 1, 1, 1, 1).err
    first, second = cli.json("problems", "gemms.log")
    assert [first[name] for name in ("m", "n", "k", "M", "N", "count")] == [64, 16, 32, 16, 64, 5]
    assert (second["count"], second["workspace"], second["solution_index"]) == (4, 2**25, 300100)
    assert "64x16x32 TN" in (table := cli("problems", "gemms.log").out) and "16x64x32 NT" in table


def test_an_empty_capture_fails_and_says_why(cli, tmp_path):
    assert "no process called hipBLASLt" in cli("capture", "--", "true", status=1).err
    assert "exit status 1 before any GEMM" in cli("capture", "--", "false", status=1).err
    assert "logged no GEMM" in cli("capture", "--", *RUN, 1, 1, 1, 0, status=1).err
    assert not list(tmp_path.glob("*.log"))


@pytest.mark.parametrize(("ending", "status"), [("exit 3", 1), ("kill $PPID; exec sleep 30", 0)])
def test_what_was_captured_outlives_a_failure_or_a_stop(cli, ending, status):
    cli("capture", "--", "sh", "-c", f'"$@" 8 8 8 2; {ending}', "sh", *RUN, status=status)
    assert cli.json("problems", "gemms.log")[0]["count"] == 2
