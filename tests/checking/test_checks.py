import random

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, Work, autotune
from autotune.errors import InputError, TuningError
from tests.support import DEVICE, Clock, stored
from tests.toys import accumulate, blocks, double, over, run_double

pytestmark = pytest.mark.launches

FAULTS = {"nan": "NaN|nan", "edge": "1 of 100 elements", "skip": "5 (of 100 )?elements"}


def reference(x):
    return {"y": 2 * x}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("expected", [reference, None])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fastest_config_loses_if_it_is_wrong(fault, expected, first):
    good, bad = blocks(16, 32, 64), blocks(128, FAULT=fault)
    configs = bad + good if first else good + bad
    kernel = autotune(configs, ["n"], reference=expected, **Clock().options)(double)
    with pytest.warns(AutotuneWarning, match=f"FAULT={fault}.*y .*({FAULTS[fault]})"):
        assert run_double(kernel) == 64


@pytest.mark.parametrize("expected", [reference, None])
def test_an_output_that_already_holds_the_answer_hides_nothing(expected):
    configs = blocks(128, FAULT="skip") + blocks(16, 32, 64)
    kernel = autotune(configs, ["n"], reference=expected, **Clock().options)(double)
    x = torch.rand(100, device=DEVICE) + 1
    with pytest.warns(AutotuneWarning, match="left unwritten in 5 elements"):
        kernel[over(100)](x, 2 * x, 100)
    assert kernel.best_config.kwargs == {"BLOCK": 64}


@pytest.mark.parametrize("expected", [lambda x: 2 * x, None])
def test_a_functions_result_is_checked_though_its_memory_is_recycled(expected):
    @autotune(blocks(16, 32, 64) + blocks(128, FAULT="skip"), reference=expected, **Clock().options)
    def doubled(x, config):
        y = torch.empty_like(x)
        double[over(len(x))](x, y, len(x), **config.all_kwargs())
        return y

    x = torch.rand(100, device=DEVICE)
    with pytest.warns(AutotuneWarning, match="FAULT=skip.*return"):
        assert torch.equal(doubled(x), 2 * x)


def test_a_config_that_is_added_later_faces_the_vote_of_the_earlier_ones():
    good, clock = blocks(16, 32, 64, FAULT=""), Clock()
    run_double(autotune(good, ["n"], **Clock().options)(double))
    kernel = autotune(good + blocks(128, FAULT="edge"), ["n"], **clock.options)(double)
    with pytest.warns(AutotuneWarning, match="FAULT=edge"):
        assert run_double(kernel) == 64
    assert clock.values() == {64}


def test_nan_loses_without_a_majority():
    kernel = autotune(blocks(128, FAULT="nan") + blocks(16), ["n"], **Clock().options)(double)
    with pytest.warns(AutotuneWarning) as warned:
        assert run_double(kernel) == 16
    assert any("1 NaN" in str(warning.message) for warning in warned)


def test_the_reference_overrides_a_majority():
    configs = blocks(32, 64, 128, FAULT="edge") + blocks(16)
    kernel = autotune(configs, ["n"], reference=reference, **Clock().options)(double)
    with pytest.warns(AutotuneWarning, match="3 wrong"):
        assert run_double(kernel) == 16


def test_when_all_are_wrong_the_call_fails_and_its_tensors_are_untouched():
    kernel = autotune(blocks(16, 32), ["n"], reference=lambda x: {"y": 3 * x})(double)
    x, y = torch.ones(8, device=DEVICE), torch.full((8,), 5.0, device=DEVICE)
    with pytest.raises(TuningError, match=r"2 wrong .*such as 2 for 3"):
        kernel[over(8)](x, y, 8)
    assert y.tolist() == [5] * 8


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (lambda x: {"yy": x}, "did you mean 'y'"),
        (lambda x: {"y": x[1:]}, r"shape \[99\]"),
        (lambda x: x, "does not return"),
        (lambda x: None, "must return"),
        (lambda x, y: {"y": y.add_(2 * x)}, "changed y"),
        (lambda xs: {}, "did you mean 'x'"),
    ],
)
def test_a_bad_reference_is_explained(expected, message):
    with pytest.raises(InputError, match=message):
        run_double(autotune(blocks(16, 32), ["n"], reference=expected)(double))


@triton.jit
def partial_sums(x, partials, copy, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n, other=0.0)
    tl.store(partials + tl.program_id(0), tl.sum(values))
    tl.store(copy + offsets, values, offsets < n)


def run_partial_sums(**options):
    agreeing = [triton.Config({"BLOCK": 16}, num_warps=warps) for warps in (1, 2, 4)]
    kernel = autotune(agreeing + blocks(64), ["n"], **Clock().options, **options)(partial_sums)
    x = torch.rand(128, device=DEVICE)
    partials = torch.full((8,), 7.0, device=DEVICE)
    kernel[over(128)](x, partials, torch.empty_like(x), 128)
    assert kernel.best_config.kwargs["BLOCK"] == 64
    torch.testing.assert_close(partials[:2], x.view(2, 64).sum(1))
    assert partials[2:].tolist() == [7] * 6
    return stored()[0].results[0].notes


def test_partial_sums_laid_out_by_block_size_are_unchecked_and_not_rejected():
    with pytest.warns(AutotuneWarning, match="partials is unchecked"):
        assert len(run_partial_sums()) == 1


def test_the_user_can_name_the_outputs_to_compare():
    assert run_partial_sums(check=["copy"]) == []


def test_an_output_that_differs_between_runs_is_unchecked_and_not_rejected():
    @autotune(blocks(16, 32, 64, 128), **Clock().options)
    def noisy(x, y, noise, config):
        double[over(len(x))](x, y, len(x), **config.all_kwargs())
        noise.fill_(random.SystemRandom().random())

    with pytest.warns(AutotuneWarning, match="noise is unchecked: it differs between two runs"):
        noisy(*torch.rand(3, 100, device=DEVICE))
    assert noisy.best_config.kwargs["BLOCK"] == 128


def test_an_atomic_kernel_is_right_on_its_first_call_without_reset_to_zero():
    kernel = autotune(blocks(16, 32, 64), ["n"], **Clock().options)(accumulate)
    x, total = torch.ones(100, device=DEVICE), torch.full((1,), 0.5, device=DEVICE)
    kernel[over(100)](x, total, 100)
    assert total.item() == 100.5


def test_aliased_and_strided_arguments_keep_their_relations():
    @triton.jit
    def add_into(source, target, n, stride, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        pointers = target + offsets * stride
        values = tl.load(source + offsets * stride, offsets < n) + tl.load(pointers, offsets < n)
        tl.store(pointers, values, offsets < n)

    kernel = autotune(blocks(16, 32, 64), ["n"], **Clock().options)(add_into)
    table = torch.rand(50, 3, device=DEVICE, requires_grad=True)
    expected, version = table.detach() * torch.tensor([1, 2, 1], device=DEVICE), table._version
    kernel[over(50)](table[:, 1], table[:, 1], 50, 3)
    assert torch.equal(table, expected) and table._version == version


def test_a_function_that_updates_an_argument_with_torch_does_so_once():
    @autotune(blocks(16, 32, 64), **Clock().options)
    def add_double(x, total, config):
        y = torch.empty_like(x)
        double[over(len(x))](x, y, len(x), **config.all_kwargs())
        total += y + 1

    x, total = torch.ones(40, device=DEVICE), torch.ones(40, device=DEVICE)
    add_double(x, total)
    assert total.tolist() == [4] * 40


@pytest.mark.gpu
def test_a_time_beyond_the_hardwares_peak_is_a_fault():
    kernel = autotune(blocks(16, 32), ["n"], work=lambda n: Work(flops=1e15))(double)
    with pytest.raises(TuningError, match="the hardware's peak"):
        run_double(kernel)
