import pytest
import torch

from autotune.checking.closeness import mismatches, tolerance_for


def wrong(actual, expected):
    return int(mismatches(actual, expected, tolerance_for(actual.dtype, [], [])).sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [1e-4, 1, 100])
def test_rounding_passes_and_one_wrong_element_fails_at_any_scale(dtype, scale):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 64, 4096, generator=generator)
    expected = (a.double() @ b.double().T) * scale
    actual = (a @ b.T * scale).to(dtype)
    assert wrong(actual, expected) == 0
    actual[-1, -1] += 32 * scale  # Half the deviation of the elements.
    assert wrong(actual, expected) == 1


def test_nan_and_infinity_match_only_themselves():
    values = torch.tensor([1, float("nan"), float("inf"), -float("inf")])
    assert wrong(values, values) == 0
    assert all(wrong(values, values.roll(shift)) == 4 for shift in (1, 2, 3))


def test_an_output_may_overflow_where_its_reference_is_too_large_for_it():
    overflowed = torch.tensor([torch.inf], dtype=torch.float16)
    assert [wrong(overflowed, torch.tensor([value])) for value in (7e4, 6e4, -7e4)] == [0, 1, 1]


def test_a_few_huge_values_do_not_hide_errors_in_the_rest():
    expected = torch.ones(1000).index_fill(0, torch.arange(10), -1e30)
    assert wrong(expected + 0.1, expected) == 990


def test_integers_are_exact_and_a_matrix_instruction_loosens_float32():
    assert wrong(torch.tensor([2**40 + 1]), torch.tensor([2**40])) == 1
    exact, tf32 = (tolerance_for(torch.float32, [], [i]) for i in (None, "v_mfma_f32_16x16x8_xf32"))
    assert exact < 2**-11 < tf32
