"""`export aiter`, on a made-up aiter."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.amd.aiter import AITER_VARIABLE
from autotune.inputs.gemm import torch_gemm
from tests.amd.made_up_aiter import a_row, a_table, an_aiter
from tests.amd.real_aiter import padded_m
from tests.support import MI355, a_race, write

pytestmark = pytest.mark.filterwarnings("always::autotune.errors.AutotuneWarning")

MAIN, MODEL = "configs/bf16_tuned_gemm.csv", "configs/model_configs/x_bf16_tuned_gemm.csv"


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    """Races some sizes, and exports them beside aiter's rows. Returns their outcomes."""
    monkeypatch.delenv(AITER_VARIABLE, raising=False)

    def export(sizes, rows=(), *options, N=8192, winner=300200):
        for M in sizes:
            a_race(torch_gemm(M, N, 4096), winner)
        folder = an_aiter(tmp_path, {MODEL: a_table(*rows)})
        placed = cli.json("export", "aiter", "out.csv", "--aiter", folder, *options)
        return {entry["M"]: entry["outcome"] for entry in placed}

    return export


def lines():
    return Path("out.csv").read_text().splitlines()


def served(sizes, N=8192):
    """The libtype and index that each size gets."""
    rows = {int(row["M"]): row for row in csv.DictReader(lines()) if row["N"] == str(N)}
    tried = ([M, padded_m(M, N, 0, 0), padded_m(M, N, 0, 1)] for M in sizes)
    found = (next((rows[M] for M in order if M in rows), None) for order in tried)
    return {(row["libtype"], int(row["solidx"])) if row else ("torch", 0) for row in found}


def test_every_table_that_aiter_merges_is_taken_in(cli, tmp_path, monkeypatch):
    main, model, elsewhere = a_row(1, "asm"), a_row(2, "triton"), a_row(3, "asm", gpu="gfx942,80")
    files = {MAIN: a_table(main), MODEL: a_table(model, elsewhere)}
    files["configs/model_configs/x_untuned_bf16_tuned_gemm.csv"] = a_table(a_row(4, "asm"))
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.syspath_prepend(an_aiter(tmp_path, files | {"__init__.py": "1 / 0"}).parent)
    a_race(torch_gemm(100, 8192, 4096))
    cli("export", "aiter", "out.csv")
    assert lines()[1:-1] == [main, model, elsewhere]


def test_tables_with_other_columns_are_merged_as_aiter_does(cli, tmp_path):
    old = a_table(a_row(1, "asm")).replace("gfx,", "").replace("gfx950,", "")
    write(Path("out.csv"), old)
    a_race(torch_gemm(100, 8192, 4096))
    files = {MODEL: a_table(a_row(2, "opus", gpu="gfx1250,256"))}
    cli("export", "aiter", "out.csv", "--aiter", an_aiter(tmp_path, files).parent)
    rows = [(row["M"], row["gfx"]) for row in csv.DictReader(lines())]
    assert rows == [("1", "gfx950"), ("2", "gfx1250"), ("100", "gfx950")]


def test_tables_that_the_variable_names_are_what_is_replaced(export, monkeypatch):
    mine = write(Path("mine.csv"), a_table(a_row(7, "asm")))
    monkeypatch.setenv(AITER_VARIABLE, f"{mine}:out.csv")
    export([100], [a_row(9, "asm")])
    assert lines()[1:-1] == [a_row(7, "asm")]


@pytest.mark.parametrize("M", [17, 24, 32])
def test_a_kernel_that_was_not_raced_is_kept_unless_replaced(export, M):
    assert export([M], [a_row(32, "asm")]) == {M: "kept"}
    assert export([M], [a_row(32, "asm")], "--replace") == {M: "written"}
    assert served([M]) == {("hipblaslt", 300200)}
    assert served({*range(17, 33)} - {M}) == {("asm", 1)}


@pytest.mark.parametrize("M", [4, 16, 48, 256, 288, 2048, 4224, 16384])
def test_sizes_that_are_padded_to_a_winners_keep_their_kernels(export, M):
    rows = [a_row(3, "asm", 3), a_row(208, "triton", 4), a_row(8192, "asm", 5)]
    others = [size for size in range(1, 17_000) if size != M]
    Path("out.csv").write_text(a_table(*rows))

    def kernels():
        return {kind: served(sizes) for kind, sizes in by_kernel.items()}

    by_kernel = {("asm", 3): [3], ("triton", 4): range(193, 209)}
    by_kernel["asm", 5] = [size for size in others if size > 4096]
    by_kernel["torch", 0] = {*others}.difference(*by_kernel.values())
    assert kernels() == {kind: {kind} for kind in by_kernel}
    assert export([M], rows, "--replace") == {M: "written"}
    assert kernels() == {kind: {kind} for kind in by_kernel}
    assert served([M]) == {("hipblaslt", 300200)}


def test_a_row_that_only_guards_the_default_gives_way_to_a_later_winner(export):
    export([32])
    assert export([24], winner=7) == {32: "already there", 24: "written"}
    assert served([24]) == {("hipblaslt", 7)} and served([23, 25]) == {("torch", 0)}


def test_a_replaced_index_is_not_left_to_the_sizes_below(export):
    export([32], (), "--padded", winner=7)
    assert served(range(17, 33)) == {("hipblaslt", 7)}
    assert export([32], winner=8) == {32: "kept"}
    export([32], (), "--replace", winner=8)
    assert served([32]) == {("hipblaslt", 8)} and served(range(17, 32)) == {("torch", 0)}


@pytest.mark.parametrize(("M", "rows"), [(8192, []), (32, [a_row(24, "flydsl")])])
def test_a_winner_that_no_rows_can_confine_to_its_size_needs_consent(export, M, rows):
    assert export([M], rows, "--replace") == {M: "kept"}
    assert export([M], rows, "--padded") == {M: "written"}


def test_aiters_own_defaults_count_as_its_kernels(export, cli, tmp_path):
    assert export([4, 16], N=256) == {4: "kept", 16: "written"}
    assert served(range(1, 9), 256) == {("skinny", 2)} and served([9], 256) == {("torch", 0)}
    a_race(torch_gemm(100, 8192, 4096), library=replace(MI355, arch="gfx1250"))
    options = ["--aiter", an_aiter(tmp_path), "--build", "gfx1250"]
    assert "its triton kernel" in cli("export", "aiter", "new.csv", *options).out


def test_a_file_made_without_aiter_is_warned_of_and_later_completed(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    a_race(torch_gemm(100, 8192, 4096))
    assert "--aiter" in cli("export", "aiter", "out.csv").err
    folder = an_aiter(tmp_path, {MODEL: a_table(a_row(1, "asm"), a_row(100, "asm"))})
    assert "1 row(s) of out.csv hide" in cli("export", "aiter", "out.csv", "--aiter", folder).err
    assert a_row(1, "asm") in lines() and a_row(100, "asm") not in lines()
    assert "no configs" in cli("export", "aiter", "out.csv", "--aiter", ".", status=2).err


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (a_row(2, "asm")[:40], "line 3 has 7 cells, and the header 18"),
        (a_row("2x", "asm"), "line 3 has '2x' as its m"),
        (a_row(2, "asm", gpu="gfx942,80").replace("False", "no", 1), "line 3 has 'no' as its bias"),
        (a_row(2, "asm").replace(",torch", ", torch"), "has ' torch.bfloat16' as its dtype"),
        (a_row(2, "ASM"), "line 3 has 'ASM' as its libtype"),
        (a_row(1, "triton"), "line 3 has the key of line 2"),
    ],
)
def test_a_damaged_row_is_reported_and_not_lost(cli, tmp_path, damaged, cause):
    a_race(torch_gemm(100, 8192, 4096))
    write(Path("out.csv"), a_table(a_row(1, "asm"), damaged))
    assert cause in cli("export", "aiter", "out.csv", "--aiter", an_aiter(tmp_path)).err
    assert lines()[2] == damaged
