"""The vote counts distinct tiles over the whole list, and tells rounding from a fault."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from autotune import AutotuneWarning, Space, autotune
from autotune.errors import InputError, TuningError
from autotune.store.records import Measurement
from autotune.store.store import Store
from tests.support import DEVICE, Clock, stored
from tests.toys import blocks, double, over

pytestmark = [pytest.mark.launches, pytest.mark.filterwarnings("ignore:.*wrong config.s. rejected")]


@triton.jit
def sum_row(x, y, n, BLOCK: tl.constexpr):
    """A block that is narrower than the row misses its end."""
    offsets = tl.arange(0, BLOCK)
    tl.store(y, tl.sum(tl.load(x + offsets, offsets < n, other=0.0)))


def with_warps(*sizes):
    return [triton.Config({"BLOCK": b}, num_warps=w) for b in sizes for w in (2, 4, 8)]


def summed(configs=None, **options):
    clock = Clock(lambda arguments: arguments["BLOCK"])
    kernel = autotune(configs, **clock.options, **options)(sum_row)
    kernel[1,](torch.ones(100, device=DEVICE), y := torch.zeros(1, device=DEVICE), 100)
    return y.item()


def rejected():
    return sorted(m.config["BLOCK"] for m in stored()[0].measurements if m.status == "wrong")


@pytest.mark.parametrize("sizes", [*itertools.permutations([64, 128, 256])])
def test_the_warps_of_one_wrong_tile_lose_in_any_order(sizes):
    assert summed(with_warps(*sizes)) == 100 and rejected() == [64] * 3


def test_a_space_recovers_from_a_wrong_start():
    space = Space({"BLOCK": [64, 128, 256, 512], "num_warps": [2, 4, 8]}, start={"BLOCK": 64})
    assert summed(space=space, budget=12) == 100 and rejected() == [64] * 3


def test_many_different_faults_lose_to_the_tiles_that_come_after_them():
    assert summed(blocks(1, 2, 4, 8, 16, 32, 64, 128, 256, 512)) == 100
    assert rejected() == [1, 2, 4, 8, 16, 32, 64]


def doubling_winner(configs):
    kernel = autotune(configs, **Clock().options)(double)
    kernel[over(100)](torch.ones(100, device=DEVICE), torch.zeros(100, device=DEVICE), 100)
    return kernel.best_config.kwargs


@pytest.mark.filterwarnings("ignore:.*(has no stored winner|unchecked)")
@pytest.mark.parametrize("then", ["tuned", "alone", "frozen"])
def test_a_verdict_lapses_when_its_voters_go(then, monkeypatch):
    right = blocks(128, 256, FAULT="")
    assert doubling_winner(blocks(16, 32, 64, FAULT="edge") + right)["FAULT"] == "edge"
    monkeypatch.setenv("AUTOTUNE_FROZEN", str(int(then == "frozen")))
    winner = doubling_winner(right[1:] if then == "alone" else right)
    assert winner["FAULT"] == "" and (then == "frozen" or winner["BLOCK"] == 256)


@pytest.mark.filterwarnings("ignore:.*has no stored winner")
@pytest.mark.parametrize("frozen", ["0", "1"])
def test_an_earlier_releases_miscount_does_not_serve(frozen, monkeypatch):
    configs = with_warps(64, 128, 256)
    summed(configs)
    (record,) = stored()
    outvoted = {"status": "wrong", "reason": "y differs from 3 configs that agree in 1 of 1"}
    record.measurements = [
        Measurement(m.config, "ok", us=[1.0]) if m.status == "wrong" else replace(m, **outvoted)
        for m in record.measurements
    ]
    narrow = record.fastest_configs()[0]
    record.results = [replace(record.results[0], config=narrow, checked=None)]
    Store().write(record)
    monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
    assert narrow["BLOCK"] == 64 and summed(configs) == 100


@triton.jit
def quantise(x, q, copy, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets).to(tl.float32)
    tl.store(copy + offsets, values * (1.01 if FAULT == "copy" else 1.0))
    # These two ways to round differ only at ties.
    levels = tl.floor(values + 0.5) if BLOCK > 256 else tl.ceil(values - 0.5)
    if FAULT == "scale":
        levels = tl.floor(0.85 * values + 0.5)
    if FAULT == "truncate":
        levels = values
    if FAULT == "edge":
        levels += offsets == 1023
    tl.store(q + offsets, levels.to(tl.int8))


def quantised(configs, dtype=torch.float32, **options):
    x = 6 * torch.randn(1024, generator=torch.Generator().manual_seed(0))
    x[7], x[1023] = 0.5, 2.1
    outputs = (
        torch.zeros(1024, dtype=dtype, device=DEVICE) for dtype in (torch.int8, torch.float32)
    )
    kernel = autotune(configs, **Clock().options, **options)(quantise)
    kernel[over(1024)](x.to(DEVICE, dtype), *outputs)
    return {(m.config["BLOCK"], m.status) for m in stored()[0].measurements}


def rounded(x):
    return {"q": x.round().to(torch.int8), "copy": x.float()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("reference", [None, rounded])
@pytest.mark.parametrize("fault", ["scale", "truncate", "edge"])
def test_a_quantiser_may_round_a_tie_either_way_and_nothing_else(fault, reference, dtype):
    configs = blocks(512, 256, 128, 64) + blocks(1024, FAULT=fault)
    verdicts = {(block, "ok") for block in (64, 128, 256, 512)} | {(1024, "wrong")}
    assert quantised(configs, dtype, reference=reference) == verdicts


def test_each_output_may_have_its_own_tolerance():
    configs = blocks(512, 1024, FAULT="copy")
    verdicts = quantised(configs, reference=rounded, tolerance={"copy": 0.02})
    assert verdicts == {(512, "ok"), (1024, "ok")}
    for tolerance in ({"q": 0.02}, {"copy": 0.02, "q": 0}):
        with pytest.raises(TuningError, match="2 wrong"):
            quantised(configs, reference=rounded, tolerance=tolerance)
    for bad, message in [({"qq": 1}, "did you mean 'q'"), ({"q": "1%"}, "takes a relative error")]:
        with pytest.raises(InputError, match=message):
            autotune(configs, tolerance=bad)(quantise)


@triton.jit
def sum_in_steps(x, y, BLOCK: tl.constexpr, DTYPE: tl.constexpr, FAULT: tl.constexpr = ""):
    """Each step's sum is rounded to `DTYPE`, as a chunked kernel's operands are."""
    rows, total = tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for start in tl.static_range(0, 16, BLOCK):
        step = tl.load(x + rows[:, None] * 16 + start + tl.arange(0, BLOCK)).to(tl.float32)
        total += tl.sum(step, 1).to(DTYPE).to(tl.float32)
    if FAULT == "row":
        total = tl.where(rows == 511, 1.5 * total, total)
    if FAULT == "scale":
        total *= 1.05
    tl.store(y + rows, total)


@pytest.mark.parametrize("fault", ["row", "scale"])
@pytest.mark.parametrize(
    ("dtype", "inside"), [(torch.float16, tl.float16), (torch.float, tl.float32)]
)
def test_a_few_sums_that_cancel_may_differ_by_the_rounding_of_their_terms(dtype, inside, fault):
    x = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))
    x[:4] *= 1e3 if dtype == torch.float16 else 1e6
    x[:4, 8:] = -x[:4, torch.randperm(8, generator=torch.Generator().manual_seed(0))]
    configs = blocks(16, 4, 2) + blocks(8, FAULT=fault)
    kernel = autotune(configs, **Clock().options)(sum_in_steps)
    with pytest.warns(AutotuneWarning, match="^sum_in_steps: 1 wrong config"):
        kernel[1,](x.to(DEVICE, dtype), torch.zeros(512, device=DEVICE), DTYPE=inside)
    assert rejected() == [8]
