"""Searches that run after their launch, on the emulator, which both compiles and computes."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, patch_triton
from autotune.backends.compile_pool import POOL
from autotune.checking.access import stays_within
from autotune.runtime import deferred
from autotune.runtime.deferred import DEFERRED
from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.stand_ins.backends import PriceList
from tests.support import run_python, stored, write
from tests.toys import blocks, double, over

pytestmark = pytest.mark.compiles

SIZES = 512, 64, 128, 256, 1024


@dataclass(frozen=True)
class PricedEmulator(Emulator):
    def new_timer(self):
        return PriceList(lambda arguments: 1 / arguments["BLOCK"])


@triton.jit
def add_into(x, total, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(total + offsets, tl.load(total + offsets, mask) + tl.load(x + offsets, mask), mask)


@triton.jit
def add_from_address(address, total, n, BLOCK: tl.constexpr):
    add_into(tl.load(address).to(tl.pointer_type(tl.float32)), total, n, BLOCK)


@pytest.fixture(autouse=True)
def background(monkeypatch):
    """No config compiles until it is waited for, and some other kernel has come first."""
    held_back = []
    monkeypatch.setattr(POOL, "compiled", {})
    monkeypatch.setattr(POOL, "compile_in_background", lambda *what: held_back.append(what))
    monkeypatch.setattr(DEFERRED, "_kernels", {"earlier"})
    POOL.start()
    with PricedEmulator(target_named("gfx942")).selected(), patch_triton():
        yield held_back
    for kernel in (double, add_into):
        kernel.device_caches.clear()


def adder():
    return triton.autotune(blocks(*SIZES), ["n"])(add_into)


def block_of_adding(kernel, n=100):
    x, total = torch.rand(n), torch.ones(n)
    kernel[over(n)](x, total, n)
    assert torch.equal(total, x + 1)
    return kernel.best_config.kwargs["BLOCK"]


def winners():
    return [record.results[0].config["BLOCK"] for record in stored()]


def test_the_first_launch_takes_a_quick_config_and_the_next_the_winner():
    kernel = adder()
    assert (block_of_adding(kernel), len(kernel.cache), winners()) == (64, 1, [])
    assert (block_of_adding(kernel), winners()) == (1024, [1024])
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == [1024]


def test_the_search_keeps_aliases_and_needs_neither_the_callers_tensors_nor_its_variables():
    kernel, n, memory = adder(), 100, torch.ones(300)
    with torch.inference_mode():
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](memory[4:104], memory[4:104], n)
    assert memory.tolist() == [1] * 4 + [2] * 100 + [1] * 196
    n, alive = 10**9, weakref.ref(memory.untyped_storage())
    del memory
    gc.collect()
    assert alive() is None and not winners()
    DEFERRED.finish()
    assert winners() == [1024] and {each.status for each in stored()[0].measurements} == {"ok"}


def test_reading_the_timings_ends_the_wait():
    block_of_adding(kernel := adder())
    fastest = min(kernel.configs_timings, key=kernel.configs_timings.get)
    assert (fastest.kwargs["BLOCK"], len(kernel.configs_timings)) == (1024, len(SIZES))
    assert kernel.best_config.kwargs["BLOCK"] == 64  # Libraries read it to lay out the results.


def test_the_end_of_the_patch_ends_the_wait():
    with patch_triton():
        assert block_of_adding(adder()) == 64
    assert winners() == [1024]


def test_the_end_of_a_backward_pass_ends_the_wait():
    x, blocks_launched = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda gradient: blocks_launched.append(block_of_adding(adder())))
    x.sum().backward()
    assert (blocks_launched, winners()) == ([64], [1024])


def test_the_start_of_a_capture_ends_the_wait(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda graph: seen.extend(winners()))
    deferred._finish_before_captures.cache_clear()
    seen = [block_of_adding(adder())]
    torch.cuda.CUDAGraph.capture_begin(None)
    deferred._finish_before_captures.cache_clear()
    assert seen == [64, 1024]


def test_the_end_of_the_program_ends_the_wait(tmp_path):
    program = """
        from tests.runtime.test_deferred import *

        (backend := PricedEmulator(target_named("gfx942")).selected()).__enter__()
        patch_triton()
        POOL.compile_in_background = lambda *what: None
        POOL.start()
        DEFERRED._kernels.add("earlier")
        print(block_of_adding(adder()))
    """
    done = run_python(write(tmp_path / "program.py", program))
    assert (done.stdout, winners()) == ("64\n", [1024])


def test_a_search_runs_while_the_next_kernel_compiles(background):
    block_of_adding(adder())
    POOL.compile(*background.pop())
    assert launch_double(blocks(*SIZES)) == (64, True) and winners() == [1024]


def launch_double(configs):
    x, y = torch.rand(100) + 1, torch.zeros(100)
    (kernel := triton.autotune(configs, ["n"])(double))[over(100)](x, y, 100)
    return kernel.best_config.kwargs["BLOCK"], torch.equal(y, 2 * x)


def test_a_launch_waits_for_the_whole_list_if_the_quick_configs_disagree():
    assert launch_double([*blocks(*SIZES), *blocks(32, FAULT="edge")]) == (1024, True)


def test_quick_configs_that_agree_and_are_wrong_are_reported():
    configs = [*blocks(256, 512, 1024), *blocks(32, 64, 128, FAULT="edge")]
    assert launch_double(configs) == (32, False)
    with pytest.warns(AutotuneWarning, match="double was launched once with .*outvoted"):
        DEFERRED.finish()


def test_a_kernel_that_follows_a_stored_address_cannot_run_on_copies():
    assert stays_within(add_into, {"x", "total"})
    assert not stays_within(add_from_address, {"address", "total"})


@pytest.mark.parametrize("obstacle", ["switch", "memory", "first kernel"])
def test_what_else_is_searched_at_once(monkeypatch, obstacle):
    if obstacle == "switch":
        monkeypatch.setenv("AUTOTUNE_NO_DEFER", "1")
    elif obstacle == "memory":
        monkeypatch.setattr(PricedEmulator, "has_room", lambda self, size: size < 12_000)
    else:
        DEFERRED._kernels.clear()
    assert block_of_adding(adder()) == 1024
