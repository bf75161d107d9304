"""`--target`, on real machine code."""

import dataclasses
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

import autotune
from autotune.device.backend import CompileOnly
from autotune.inputs.rows import Shape
from autotune.jobs.calls import first_call
from autotune.jobs.job import TuneOptions
from autotune.jobs.workload import Workload, running_on
from autotune.store.store import read_table
from autotune.targets import target_named
from autotune.tuning.call import problem_of
from tests.servers.test_tuning import BLOCK_FP8, MODEL
from tests.stand_ins.server import Vllm
from tests.support import CHECKOUT, write_table

pytestmark = pytest.mark.compiles

GEMM = f"{CHECKOUT}/scripts/bench/plain_gemm.py:run"
SMALL = {"ROWS": 32, "COLUMNS": 32, "DEPTH": 64, "num_warps": 4, "num_stages": 2}


def only(**knobs):
    return autotune.Space({name: [value] for name, value in (SMALL | knobs).items()})


def causes(found):
    return {finding.cause: finding.text for finding in found.findings}


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_one_program_too_many_and_an_odd_K_are_named(arch):
    cu_count = target_named(arch).cu_count
    shapes = [f"{32 * cu_count}x32x512", f"{32 * cu_count + 32}x32x512", f"{32 * cu_count}x31x513"]
    whole, over, odd = autotune.explain(GEMM, shapes, target=arch, space=only())
    assert (whole.source, whole.us, whole.findings) == ("compile-only", None, [])
    assert whole.launches[0].load_bytes == 16 and whole.launches[0].occupancy > 1
    assert [*causes(over)] == ["last wave"] and over.launches[0].last_wave == 1
    assert (
        "loads 2 bytes a thread, because K=513 is no multiple of 16. "
        in causes(odd)["unaligned loads"]
    )


@pytest.mark.parametrize(
    ("arch", "multiplies", "loads"), [("gfx942", 8, 4), ("gfx950", 4, 4), ("sm_90", 4, 8)]
)
def test_the_main_loop_does_one_step_of_the_tile(arch, multiplies, loads):
    """The counts follow from the tile, the matrix instruction's shape, and loads of 16 bytes."""
    space = only(ROWS=64, COLUMNS=64, DEPTH=64, waves_per_eu=1, matrix_instr_nonkdim=32)
    (found,) = autotune.explain(GEMM, "8192x8192x512", target=arch, space=space)
    (launch,) = found.launches
    assert (launch.main_loop["matrix"], launch.main_loop["memory"]) == (multiplies, loads)
    if arch != "sm_90":
        assert launch.registers - 4 < launch.vgprs + launch.agprs <= launch.registers
        assert 16 < launch.sgprs < 100 and launch.main_loop["LDS"] and launch.main_loop["wait"]
        assert (launch.occupancy, launch.capped_by) == (1, "waves_per_eu")


def test_narrow_loads_that_alignment_would_not_widen_are_not_named(project):
    project.edit("tl.load(x + offsets,", "tl.load(x + 2 * offsets,")
    (strided,) = autotune.explain("scale.py:run", "n=9727", target="gfx942")
    assert strided.launches[0].load_bytes == 4 and not strided.findings


def test_the_one_knob_that_causes_spills_is_found(command):
    Path("space.yaml").write_text("axes: {ROWS: [64], COLUMNS: [64], DEPTH: [64]}")
    arguments = GEMM, "8192x8192x512", "--target=gfx942", "--space=space.yaml"
    (row,) = command.json("explain", *arguments, "--config=waves_per_eu=8")
    (spills,) = row["findings"]
    assert spills["cause"] == "spills"
    assert spills["text"].endswith("waves_per_eu=8 causes that: with 0, nothing spills.")


def test_a_diff_gives_what_changed_in_the_code(project, command):
    project.commit()
    diff = "diff", "HEAD:scale.py:run", "scale.py:run", "n=64", "--target=gfx950"
    assert command.json(*diff)[0]["changes"] == ["the same machine code"]
    project.edit("FACTOR * tl.load(x + offsets, offsets < n)", "tl.cumsum(tl.load(x + offsets), 0)")
    shown = command(*diff).out
    assert "COMPILED ONLY" in shown and "registers " in shown and "no verdict" in shown
    project.edit("tl.cumsum", "tl.absent")
    assert command.json(*diff, status=1)[0]["verdict"] == "failed"


def test_a_diff_compiles_plain_kernels_too(project, command):
    plain = "scale[1,](x, torch.empty_like(x), n, FACTOR, COST, 64)"
    project.edit("scaled(x, torch.empty_like(x), n)", plain)
    project.commit()
    diff = "diff", "HEAD:scale.py:run", "scale.py:run", "n=64", "--target=gfx950"
    project.edit("COST, 64)", "COST, 4096)")
    (row,) = command.json(*diff)
    old, new = (row[side]["launches"][0]["vgprs"] for side in ("old", "new"))
    assert f"VGPRs {old} -> {new}" in row["changes"]
    project.edit("tl.arange", "tl.absent")
    assert "scale does not compile" in command.json(*diff, status=1)[0]["failure"]


def test_a_released_table_is_compiled_for_its_own_gpu(command, monkeypatch):
    records = read_table(CHECKOUT / "tests/release/format_1/h100/table.json.gz").values()
    record = next(
        each for each in records if each.problem.regime == "decode" and each.kernel == "gemm"
    )
    monkeypatch.setattr("triton.__version__", record.problem.triton)
    recheck = "recheck", "gemm", "--table=table.json", "--target=sm_90"
    write_table(Path("table.json"), [record])
    (row,) = command.json(*recheck, status=1)
    assert row["status"] == "missed" and "the kernel has been edited" in row["reasons"][0]
    h100 = dataclasses.replace(target_named("sm_90"), name=record.problem.device)
    shape = Shape({name: record.results[0].sizes[name] for name in "MNK"})
    with running_on(backend := CompileOnly(h100)):
        bound = first_call(Workload("gemm", TuneOptions()), shape, backend)
        record.problem = problem_of(bound)
    record.results = [replace(record.results[0], space=bound.domain.outline())]
    write_table(Path("table.json"), [record])
    (row,) = command.json(*recheck)
    assert (row["status"], row["source"]) == ("ok", "compile-only") and "H100" in row["device"]
    huge = record.results[0].config | {
        "BLOCK_N": 64,
        "BLOCK_K": 512,
        "num_stages": 8,
        "num_warps": 8,
    }
    record.results = [replace(record.results[0], config=huge)]
    write_table(Path("table.json"), [record])
    (row,) = command.json(*recheck, status=1)
    assert row["status"] == "broken" and "and the limit is" in row["reasons"][0]


def test_a_servers_kernels_are_probed_for_each_file_and_batch_size(cli, tmp_path, monkeypatch):
    Vllm(tmp_path / "vllm", monkeypatch)
    Path("config.json").write_text(json.dumps(MODEL | BLOCK_FP8))
    probes = cli.json("probe", "vllm", "config.json", "--batch=1,16", "--limit=1")
    assert probes and [probe["shape"]["M"] for probe in probes] == [1, 16] * (len(probes) // 2)
    assert {probe["configs"][0]["status"] for probe in probes} == {"ok"}
