"""No stored or fallback config serves a call for which it is wrong or was never checked."""

import enum
import runpy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from autotune import AutotuneWarning, autotune
from autotune.errors import TuningError
from autotune.runtime import checks
from autotune.store.records import Measurement
from autotune.store.store import Store, read_table, winners_of
from tests.support import DEVICE, Clock, a_problem, a_record, stored, write, write_table
from tests.toys import blocks, double, over

pytestmark = [
    pytest.mark.launches,
    pytest.mark.filterwarnings("ignore:.*wrong config.s. rejected"),
]
NAN = float("nan")


@triton.jit
def double_rows(x, y, columns, BLOCK: tl.constexpr):
    """One program for each row, so a block narrower than the row is wrong."""
    offsets = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < columns
    tl.store(y + offsets, 2 * tl.load(x + offsets, mask), mask)


def narrow_is_fast():
    return Clock(lambda arguments: arguments["BLOCK"])


def rows_kernel(*sizes, clock=None, **options):
    clock = clock or narrow_is_fast()
    return autotune(blocks(*sizes), ["columns"], **clock.options, **options)(double_rows)


def run_rows(kernel, x=None, columns=24):
    x = torch.rand(2, columns, device=DEVICE) + 1 if x is None else x
    kernel[len(x),](x, y := torch.zeros_like(x), x.shape[1])
    return y, kernel.best_config.kwargs["BLOCK"]


def doubling(x):
    return {"y": 2 * x}


INCONCLUSIVE = {
    "empty": lambda: torch.ones(0, 24, device=DEVICE),
    "zeros": lambda: torch.zeros(2, 24, device=DEVICE),
}


@pytest.mark.parametrize("reference", [doubling, None])
@pytest.mark.parametrize("then", ["same process", "next process", "frozen"])
@pytest.mark.parametrize("data", INCONCLUSIVE)
def test_an_inconclusive_winner_is_checked_on_the_next_call_that_can(
    data, then, reference, monkeypatch
):
    kernel = rows_kernel(16, 32, 64, 128, clock=(clock := narrow_is_fast()), reference=reference)
    assert run_rows(kernel, INCONCLUSIVE[data]())[1] == 16
    clock.timed.clear()
    assert [run_rows(kernel, INCONCLUSIVE[data]())[1] for _ in range(3)] == [16] * 3
    assert not clock.timed and "will be repeated" in stored()[0].results[0].remarks[0]
    if then != "same process":
        kernel = rows_kernel(16, 32, 64, 128, clock=clock, reference=reference)
    if then == "frozen":
        monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
        with pytest.warns(AutotuneWarning, match="the stored winner BLOCK=16 .* fails"):
            assert run_rows(kernel)[1] == 32
        assert not clock.timed
    assert run_rows(kernel)[1] == 32
    assert then == "frozen" or stored()[0].results[0].flaws == {}


@pytest.mark.filterwarnings("ignore:.*fails for this call")
@pytest.mark.parametrize("frozen", ["0", "1"])
def test_an_older_records_winner_of_an_empty_batch_is_checked_before_it_serves(frozen, monkeypatch):
    assert run_rows(rows_kernel(16, 32, 64, 128), INCONCLUSIVE["empty"]())[1] == 16
    (record,) = stored()
    record.results = [replace(record.results[0], flaws=None, checked=None, kernels=None)]
    Store().write(record)
    monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
    y, block = run_rows(rows_kernel(16, 32, 64, 128), x := torch.rand(2, 24, device=DEVICE) + 1)
    assert block == 32 and torch.equal(y, 2 * x)


def test_an_input_that_stays_zero_is_looked_at_ever_more_seldom(monkeypatch):
    looks = []
    monkeypatch.setattr("autotune.runtime.dispatch.EVERY_CALL_UNTIL", 4)
    monkeypatch.setattr(checks, "flaw_of", lambda tensor: looks.append(1) or "is all zeros")

    @autotune(blocks(16, 32), **Clock().options)
    def biased(x, bias, config):
        return x + bias

    for _ in range(200):
        biased(torch.ones(4, device=DEVICE), torch.zeros(4, device=DEVICE))
    assert 4 < len(looks) < 30 and stored()[0].results[0].flaws == {"bias": "is all zeros"}


@triton.jit
def sum_rows(x, y, columns, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + offsets, offsets < columns, 0.0)
    tl.store(y + tl.program_id(0), tl.sum(row))


@pytest.mark.parametrize("kernel", [double_rows, sum_rows])
@pytest.mark.parametrize("sizes", [(16, 32, 64, 128), (32, 64, 128, 16)])
def test_one_nan_in_the_input_does_not_elect_the_config_that_skips_it(kernel, sizes):
    x = torch.ones(2, 24, device=DEVICE)
    x[-1, -1] = NAN
    y, block = run_rows(autotune(blocks(*sizes), **narrow_is_fast().options)(kernel), x)
    assert block == 32 and y.isnan().sum() == 1
    assert stored()[0].results[0].flaws["x"] == "holds NaN"


def test_nan_still_loses_where_the_inputs_only_hold_a_mask():
    configs = blocks(128, 256, 512, FAULT="nan") + blocks(16)
    x = torch.ones(100, device=DEVICE).index_fill(0, torch.tensor(9, device=DEVICE), -torch.inf)
    kernel = autotune(configs, **Clock().options)(double)
    with pytest.warns(AutotuneWarning, match="unchecked"):
        kernel[over(100)](x, y := torch.zeros_like(x), 100)
    assert torch.equal(y, 2 * x)


@pytest.mark.filterwarnings("ignore:.*has no stored winner")
def test_frozen_launches_no_config_that_is_stored_as_wrong(monkeypatch):
    assert run_rows(rows_kernel(16, 32, 64, reference=doubling))[1] == 32
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    assert run_rows(rows_kernel(16, 128, reference=doubling))[1] == 128
    # Wrong on a similar call, so it is the last resort.
    assert run_rows(rows_kernel(16, 128, reference=doubling), columns=25)[1] == 128
    with pytest.raises(TuningError, match=r"only config, BLOCK=16 .* is stored as wrong"):
        run_rows(rows_kernel(16, reference=doubling))


@pytest.mark.filterwarnings("ignore:.*has no stored winner")
def test_frozen_fails_if_only_wrong_configs_are_left(monkeypatch):
    run_rows(rows_kernel(8, 16, 32, reference=doubling))
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.raises(TuningError, match="known to fail"):
        run_rows(rows_kernel(8, 16, reference=doubling))


def test_a_wrong_config_cannot_win_later_on_data_that_hides_its_fault():
    run_rows(rows_kernel(16, 32, reference=doubling))
    assert run_rows(rows_kernel(16, 64, reference=doubling), INCONCLUSIVE["zeros"]())[1] == 64


def test_a_tables_winner_that_is_wrong_here_is_not_served(tmp_path):
    shipped = a_record(a_problem(M=1), BLOCK=1)
    write_table(tmp_path / "table.json", [shipped])
    own = a_record(shipped.problem, BLOCK=2)
    own.add([Measurement({"BLOCK": 1}, "wrong", "it differs")])
    Store().save(own)
    Store().merge(read_table(tmp_path / "table.json")[shipped.problem.id])
    assert stored()[0].result_for(shipped.results[0].space) is None
    assert winners_of(Store().nearest(a_problem(M=2))) == []


def test_the_interpreters_winners_never_serve_a_gpu():
    interpreted = a_problem(device="interpreter", M=1)
    Store().save(a_record(interpreted, BLOCK=1))
    assert winners_of(Store().nearest(a_problem(M=1))) == []
    assert winners_of(Store().nearest(replace(interpreted, key={"M": 2}))) == [{"BLOCK": 1}]


class Plan(enum.Enum):
    TILED, WHOLE = range(2)


class Level(enum.IntEnum):
    TILED, WHOLE = range(2)


@dataclass
class Settings:
    plan: str
    request: str = ""


def cover(plan):
    return plan


SELECTORS = {
    "enum": lambda name: Plan[name],
    "int enum": lambda name: Level[name],
    "list": lambda name: [name, "exact"],
    "set": lambda name: {name, "exact"},
    "dict": lambda name: {"plan": name},
    "flags": lambda name: (3, name == "WHOLE"),
    "dataclass": Settings,
    "partial": lambda name: partial(cover, name),
}


@pytest.mark.parametrize("selector", SELECTORS.values(), ids=SELECTORS)
def test_an_argument_that_selects_code_has_its_own_record(selector):
    whole = repr(selector("WHOLE"))

    @autotune(blocks(16, 128), reference=doubling, **narrow_is_fast().options)
    def function(x, y, choice, config):
        is_whole = getattr(choice, "plan", "") == "WHOLE" or repr(choice) == whole
        double[(1,) if is_whole else over(100)](x, y, 100, **config.kwargs)

    for name, winner in [("TILED", 16), ("WHOLE", 128), ("TILED", 16)]:
        function(
            torch.ones(100, device=DEVICE), y := torch.zeros(100, device=DEVICE), selector(name)
        )
        assert y.unique().tolist() == [2] and function.best_config.kwargs["BLOCK"] == winner


def test_numbers_and_attributes_that_are_never_read_share_a_record():
    @autotune(blocks(16, 32), **Clock().options)
    def function(x, sizes, settings, config):
        return x * sizes[0] * (settings.plan == "TILED")

    for number in (1, 2, 300):
        function(torch.ones(4, device=DEVICE), [number], Settings("TILED", f"request {number}"))
    assert [record.problem.constants for record in stored()] == [{"settings.plan": "TILED"}]


LIBRARY = """
    import sys, types
    import triton, triton.language as tl

    @triton.jit
    def double(x, y, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)

    def grid(n, block):
        return (triton.cdiv(n, block),)

    class Base:
        @classmethod
        def grid(cls, n, block):
            return grid(n, block)

    class Derived(Base):
        pass

    TABLE = {{"kernels": [double], "grids": {{"plain": grid}}}}
    REGISTRY = types.SimpleNamespace(table=TABLE)
    sys.modules["imported_late"] = types.SimpleNamespace(double=double)

    def run(x, y, config):
        {launch}(x, y, 100, **config.kwargs)
"""
KERNEL_EDIT = ("tl.program_id(0) * BLOCK + ", "")
GRID_EDIT = ("triton.cdiv(n, block)", "1")


@pytest.mark.parametrize(
    ("launch", "edit"),
    [
        ('TABLE["kernels"][0][7,]', KERNEL_EDIT),
        ('REGISTRY.table["kernels"][0][7,]', KERNEL_EDIT),
        ("import imported_late; imported_late.double[7,]", KERNEL_EDIT),
        ('double[TABLE["grids"]["plain"](100, config.kwargs["BLOCK"])]', GRID_EDIT),
        ('double[Derived.grid(100, config.kwargs["BLOCK"])]', GRID_EDIT),
    ],
)
def test_an_edit_is_noticed_however_the_code_is_reached(tmp_path, launch, edit):
    def winner(file, source):
        run = runpy.run_path(str(write(tmp_path / file, source)), run_name="library")["run"]
        tuned = autotune(
            blocks(16, 128), reference=doubling, **(clock := narrow_is_fast()).options
        )(run)
        tuned(torch.ones(100, device=DEVICE), y := torch.zeros(100, device=DEVICE))
        assert y.unique().tolist() == [2]
        return tuned.best_config.kwargs["BLOCK"], bool(clock.timed)

    source = LIBRARY.format(launch=launch)
    versions = [source, source, source.replace(*edit), source.replace(*edit)]
    found = [winner(f"version_{number}.py", text) for number, text in enumerate(versions)]
    assert found == [(16, True), (16, False), (128, True), (128, False)]
