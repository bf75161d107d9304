"""A winner or a prediction is checked before it serves a new kind of call."""

import pytest
import torch
import triton
import triton.language as tl

from autotune import autotune
from autotune.errors import TuningError
from tests.support import DEVICE, Clock
from tests.toys import blocks, double, over

pytestmark = [
    pytest.mark.launches,
    pytest.mark.filterwarnings(
        "ignore:.*(wrong config.s. rejected|fails for this|no stored winner)"
    ),
]


@triton.jit
def double_in_steps(x, y, n, steps, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    for step in range(STEPS * steps):
        offsets = (tl.program_id(0) * STEPS * steps + step) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


def narrow_is_fast():
    return Clock(lambda arguments: arguments["BLOCK"])


def doubling(x):
    return {"y": 2 * x}


@pytest.mark.parametrize("reference", [None, doubling])
@pytest.mark.parametrize("then", ["tuned", "frozen", "another size"])
@pytest.mark.parametrize("edited", ["constexpr", "number", "grid"])
def test_an_edit_that_no_fingerprint_shows_is_checked(edited, then, reference, monkeypatch):
    settings = {"constexpr": 1, "number": 1, "grid": 1} | {edited: 4}

    def process(n):
        derived = {"STEPS": lambda _: settings["constexpr"], "steps": lambda _: settings["number"]}
        inner = triton.heuristics(derived)(double_in_steps)
        options = (clock := narrow_is_fast()).options | {"reference": reference}
        kernel = autotune(blocks(32, 64, 128, 256), **options)(inner)
        kernel[settings["grid"],](
            torch.ones(n, device=DEVICE), y := torch.zeros(n, device=DEVICE), n
        )
        return y.unique().tolist(), kernel.best_config.kwargs["BLOCK"], bool(clock.timed)

    assert [process(128), process(128)] == [([2], 32, True), ([2], 32, False)]
    settings[edited] = 2
    monkeypatch.setenv("AUTOTUNE_FROZEN", str(int(then == "frozen")))
    n = 127 if then == "another size" else 128
    assert [process(n), process(n)] == [([2], 64, then == "tuned"), ([2], 64, False)]


@triton.jit
def sum_whole_blocks(x, y, n, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(n // BLOCK):
        total += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(y, tl.sum(total))


def summing(**options):
    options |= {"reference": lambda x: {"y": x.sum()[None]}, **Clock().options}
    kernel = autotune(blocks(32, 64, 128, 256), ["n"], **options)(sum_whole_blocks)

    def call(n, fill=1.0):
        kernel[1,](torch.full((n,), fill, device=DEVICE), y := torch.zeros(1, device=DEVICE), n)
        return y.item()

    return call


@pytest.mark.parametrize("frozen", ["0", "1"])
@pytest.mark.parametrize("options", [{"buckets": {"n": "pow2"}}, {}], ids=["bucket", "own key"])
def test_a_tile_that_does_not_divide_a_size_is_checked_there(options, frozen, monkeypatch):
    assert (call := summing(**options))(1024) == 1024
    monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
    sizes = [640, 768, 704, 896, 544, 1024]
    assert [call(n) for n in sizes] == sizes


def test_a_warm_up_on_zeros_vouches_for_nothing():
    (call := summing(buckets={"n": "pow2"}))(1024)
    assert [call(640, fill=0.0), call(640), call(896)] == [0, 640, 896]


def test_a_call_that_every_config_fails_is_refused(monkeypatch):
    (call := summing())(1024)
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    with pytest.raises(TuningError, match="and so do the configs that could stand in"):
        call(1000)


@pytest.mark.parametrize("frozen", ["0", "1"])
def test_checks_are_few_however_many_sizes_come(frozen, monkeypatch):
    checked = []

    def reference(x):
        checked.append(len(x))
        return doubling(x)

    def process(sizes):
        options = {"buckets": {"n": "pow2"}, "reference": reference, **Clock().options}
        kernel = autotune(blocks(32, 64), ["n"], **options)(double)
        checked.clear()
        for n in sizes:
            kernel[over(n)](torch.ones(n, device=DEVICE), torch.zeros(n, device=DEVICE), n)
        return len(checked)

    assert process([256]) == 1
    monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
    assert process([256]) == 0 and 1 <= process(range(129, 257)) <= 4
