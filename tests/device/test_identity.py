"""What AMD's times depend on besides the kernel: the timer, the compiler's switches, the part."""

from dataclasses import replace

import pytest
import torch
import triton
from msgspec import structs

from autotune import AutotuneWarning, autotune
from autotune.device.backend import CompileOnly
from autotune.device.timing import CustomTimer, EventTimer
from autotune.kernels.gemm import gemm
from autotune.store.records import Record, now
from autotune.store.store import Store
from autotune.targets import target_named
from autotune.tuning.call import bind, problem_of
from tests.stand_ins.backends import StandInGpu
from tests.support import stored
from tests.toys import blocks, double, over

pytestmark = pytest.mark.compiles


def problem():
    tunable = autotune(blocks(32, 64))(double).tunable
    call = tunable.call((torch.empty(9), torch.empty(9), 9), {})
    return problem_of(bind(tunable, call, CompileOnly(target_named("gfx942"))))


@pytest.mark.parametrize(
    ("name", "changes_code"),
    [
        ("TRITON_HIP_USE_BLOCK_PINGPONG", True),
        ("AMDGCN_USE_BUFFER_OPS", True),
        ("AMDGCN_SCALARIZE_PACKED_FOPS", True),
        ("AMDGCN_ENABLE_DUMP", False),
        ("TRITON_DISABLE_LINE_INFO", False),
    ],
)
def test_only_a_variable_that_changes_code_changes_the_problem(monkeypatch, name, changes_code):
    plain = problem().id
    monkeypatch.setenv(name, "1")
    assert (problem().id != plain) == changes_code


class Timed(StandInGpu):
    def new_timer(self):
        return CustomTimer(lambda run, quantiles: 1.0)


def launch():
    kernel = autotune(blocks(32, 64), ["n"], check=False)(double)
    with Timed(target_named("gfx942")).selected():
        kernel[over(100)](torch.ones(100), torch.ones(100), 100)
    return kernel.best_config.kwargs["BLOCK"]


@pytest.mark.parametrize("switch", [None, "AMDGCN_USE_BUFFER_OPS"])
def test_a_table_of_the_first_release_keeps_serving(monkeypatch, cli, switch):
    launch()
    (record,) = stored()
    assert record.problem.timer != EventTimer.name
    result = structs.replace(record.results[0], kernels=None, config=record.measurements[1].config)
    Store().delete(Store().select(Record))
    Store().save(Record(structs.replace(record.problem, timer=EventTimer.name), [result]))
    cli.json("cache", "export", "table.json")
    Store().delete(Store().select(Record))
    monkeypatch.setenv("AUTOTUNE_TABLE", "table.json")
    if switch:
        monkeypatch.setenv(switch, "0")
    for frozen in "10":
        monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
        assert launch() == 64
    monkeypatch.setenv("AUTOTUNE_RETUNE", "1")
    monkeypatch.setattr("autotune.runtime.lookup.PROCESS_BEGAN", now())
    assert launch() == 32


def test_a_winner_is_not_a_hit_under_other_switches(monkeypatch):
    launch()
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.warns(AutotuneWarning, match="no stored winner"):
        launch()


@pytest.mark.parametrize(
    ("cu_count", "chiplets"),
    [(304, 8), (228, 6), (152, 4), (38, 1), (80, 4), (64, 4), (40, 2), (20, 1)],
)
def test_parts_and_partitions_of_gfx942_have_their_chiplets(cu_count, chiplets):
    assert replace(target_named("gfx942"), cu_count=cu_count).chiplets == chiplets


@pytest.mark.parametrize(("arch", "lds_kib"), [("gfx1250", 320), ("gfx1170", 64)])
def test_newer_gpus_are_known_and_compile(arch, lds_kib):
    assert (target_named(arch).lds_bytes, target_named(arch).wave_size) == (lds_kib * 1024, 32)
    if triton.__version__.startswith("3.6"):
        pytest.skip("this Triton makes no matrix instructions for it")
    (start,) = gemm.probe(*meta_gemm(), target=arch, limit=1)
    assert start.status == "ok" and start.matrix_instruction.startswith("v_wmma")


def meta_gemm():
    a = torch.empty(1024, 1024, dtype=torch.bfloat16, device="meta")
    return a, a.T, torch.empty_like(a), None, 1, 1024, 1024, 1024, False


@pytest.mark.parametrize(
    ("name", "arch", "cu_count"), [("MI355X", "gfx950", 256), ("mi308x", "gfx942", 80)]
)
def test_a_product_names_its_target(name, arch, cu_count):
    assert (target_named(name).arch, target_named(name).cu_count) == (arch, cu_count)
