"""A library that is rebuilt keeps its version, while its indices move."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from autotune.amd.hipblaslt import KERNELS_VARIABLE
from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import read_demands
from autotune.programs import describe_exit
from autotune.store.store import Store
from tests.support import CHECKOUT, MI355, a_race, write

pytestmark = pytest.mark.filterwarnings("always::autotune.errors.AutotuneWarning")

SHAPE, DIRTY = "512x1024x2048", "ab12cd34-dirty"
BEFORE = {"tflops": {300100: 100, 300200: 120}, "names": {300100: "usual", 300200: "best"}}
SHIFTED = {"tflops": {300100: 100, 300200: 50, 300201: 120}}
SHIFTED["names"] = {300100: "usual", 300200: "new", 300201: "best"}
LOGIC = "TensileLibrary_lazy_gfx950.dat"


@pytest.fixture(autouse=True)
def no_named_folder(monkeypatch):
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)


@pytest.fixture
def installed(bench, tmp_path):
    """The folder of kernels beside the library that the bench is linked with."""
    (folder := tmp_path / "my rocm/lib/hipblaslt/library").mkdir(parents=True)
    write(folder / LOGIC, "first")
    linked = f"libhipblaslt.so.1 => {folder.parents[1]}/libhipblaslt.so.1 (0x7f00)"
    write(bench.path.with_name("ldd"), f"#!/bin/sh\necho '{linked}'\n").chmod(0o755)
    return folder


def raced(cli, shape=SHAPE):
    (race,) = cli.json("race", shape)
    return race["raced"], race["winner_index"]


def exported(cli):
    Path("out").unlink(missing_ok=True)
    cli("export", "override", "out")
    return [demand.index for demand in read_demands(Path("out"))]


@pytest.mark.parametrize("git", [DIRTY, ""])
def test_an_index_that_has_another_name_is_not_reused_or_exported(cli, bench, git):
    bench.behave(git=git, **BEFORE)
    assert [raced(cli), raced(cli), exported(cli)] == [(True, 300200), (False, 300200), [300200]]
    bench.behave(git=git, **SHIFTED)
    assert "stale" in cli("export", "override", "new", status=2).err
    assert [raced(cli), exported(cli)] == [(True, 300201), [300201]]


def test_a_race_from_before_the_first_edit_is_not_exported(cli, bench):
    a_race(torch_gemm(16, 8192, 4096))
    bench.behave(git=DIRTY)
    assert "was rebuilt" in cli("export", "aiter", "out.csv", status=2).err


def test_changed_files_are_a_rebuild_though_no_index_moved(cli, bench, installed):
    bench.behave(tflops={300100: 100})
    assert raced(cli)[0]
    write(installed / "TensileLibrary_lazy_gfx942.dat", "another GPU's")
    assert not raced(cli)[0]
    write(installed / LOGIC, "other")
    assert "stale" in cli("export", "override", "out", status=2).err
    assert raced(cli)[0]


def test_a_library_that_the_variable_names_has_races_of_its_own(cli, bench, installed, monkeypatch):
    bench.behave(**BEFORE)
    raced(cli)
    monkeypatch.setenv(KERNELS_VARIABLE, str(shutil.copytree(installed, "copy")))
    assert raced(cli) == (False, 300200)
    write(Path("copy", LOGIC), "tuned")
    bench.behave(**SHIFTED)
    assert [raced(cli), exported(cli)] == [(True, 300201), [300201]]
    assert f"{KERNELS_VARIABLE}=" in cli("export", "override", "out").err
    monkeypatch.delenv(KERNELS_VARIABLE)
    assert [raced(cli), exported(cli)] == [(False, 300200), [300200]]


def test_a_released_race_serves_while_its_indices_keep_their_names(
    cli, bench, installed, store_folder, monkeypatch
):
    shutil.copytree(CHECKOUT / "tests/release/format_1/cpu/store", store_folder)
    (path,) = store_folder.glob("hipblaslt/*/*.json")
    stored = json.loads(path.read_text())
    names = {stored[role]["index"]: stored[role]["name"] for role in ("default", "challenger")}
    bench.behave(names=names)
    assert [raced(cli, "512x1024x8192"), exported(cli)] == [(False, 300200), [300200]]
    with monkeypatch.context() as inner:
        inner.setenv(KERNELS_VARIABLE, "elsewhere")
        assert "stale" in cli("export", "override", "new", status=2).err
    bench.behave(**SHIFTED)
    assert [raced(cli, "512x1024x8192"), exported(cli)] == [(True, 300201), [300201]]


def test_with_no_bench_only_the_latest_rebuild_is_exported(cli, monkeypatch):
    monkeypatch.setattr("autotune.amd.hipblaslt.find_rocm_program", lambda name: None)
    for M, kernels, date in [(1, "01d", "2026-01"), (2, "new", "2026-02")]:
        race = a_race(torch_gemm(M, 64, 32), 10 + M, replace(MI355, git=DIRTY, kernels=kernels))
        Store().save(structs.replace(race, date=date))
    warnings = cli("export", "override", "out").err
    assert "1 GEMM(s) are stale" in warnings and "may have been rebuilt" in warnings
    assert exported(cli) == [12]


@pytest.mark.parametrize("git", ["99ff99ff", DIRTY])
def test_races_of_another_build_than_the_benchs_are_warned_of(cli, bench, git):
    a_race(torch_gemm(1, 64, 32), library=replace(MI355, git=git))
    assert "do not fit" in cli("export", "override", "out").err


@pytest.mark.parametrize(
    ("ours", "torchs", "status"),
    [
        ("ab12cd34", f"100201-{DIRTY}", 2),
        (DIRTY, "100201-ab12cd34", 0),
        ("", "100201-", 0),
        ("", "100100-", 2),
        ("", "100201-ab12cd34", 2),
    ],
)
def test_torchs_build_must_be_the_races(cli, ours, torchs, status):
    a_race(torch_gemm(1, 64, 32), library=replace(MI355, git=ours))
    text = f"Validator,HIPBLASLT_VERSION,{torchs}\nValidator,GCN_ARCH_NAME,gfx950\n"
    validators = write(Path("torch.csv"), text)
    cli("export", "tunableop", "out.csv", "--validators", validators, status=status)
    assert Path("out0.csv").exists() == (status == 0)


@pytest.mark.parametrize(("version", "fields"), [(100201, 38), (1201, 37)])
def test_override_rows_name_their_kernels_from_rocm_7(cli, bench, version, fields):
    bench.behave(git="", version=version, **BEFORE | {"names": {300100: "a", 300200: "b_WGM8"}})
    raced(cli)
    cli("export", "override", "out")
    first, *_, row = text = Path("out").read_text().splitlines()
    assert first == "Git Version: " and len(row.split(",")) == fields
    assert (text[1].endswith(",CUs,kernel_name") and row.endswith(",b")) == (fields == 38)
    assert cli.json("export", "override", "out")[0]["outcome"] == "already there"


def test_a_row_with_an_earlier_builds_kernel_is_not_taken_for_the_winners(cli, bench):
    bench.behave(**BEFORE)
    raced(cli)
    cli("export", "override", "out")
    write(Path("out"), Path("out").read_text().replace(",best", ",earlier"))
    assert cli.json("export", "override", "out", "--replace")[0]["outcome"] == "written"
    assert Path("out").read_text().endswith(",best\n")


def test_hips_report_of_a_memory_fault_names_the_kernel():
    fault = "Memory Fault Error [GPU index: 0, faulting addr: 0x7f00, kernel: Cijk_x]"
    log = f"Memory access fault by GPU node-2\n:0:rocdevice.cpp :3905: {fault}\n"
    assert describe_exit(-6, log) == f"SIGABRT: {fault}"
