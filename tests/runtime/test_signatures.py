import itertools

import pytest
import torch

from autotune.runtime.dispatch import BY_MAGNITUDE, Signature

SQUARE = torch.ones(4, 4)
# A kernel could tell any two of these apart, and so could a key.
DISTINCT = [
    *(None, 1, True, 1.0, 2, 3, 2**40, 0.5, 0.25, "0.5", "relu", "gelu", "c", torch.float16),
    *((2, 3), [2, 4], {"a": 1}, (SQUARE, 2)),
    *(SQUARE, SQUARE.T, SQUARE[:2], SQUARE.half(), torch.ones(17)[1:].view(4, 4)),
]


def test_calls_that_differ_never_share_a_signature_and_repeats_do():
    signature = Signature("abcd", {*"abcd"}, BY_MAGNITUDE)
    calls = [((), {})]
    for one in DISTINCT:
        calls += [((one,), {}), ((), {"c": one}), ((), {"d": one})]
    for one, other in itertools.product(DISTINCT, repeat=2):
        calls += [((one, other), {}), ((one,), {"c": other}), ((), {"c": one, "d": other})]
    first, second = ([signature.of(*call) for call in calls] for _ in range(2))
    assert first == second and len(set(first)) == len(calls)


@pytest.mark.parametrize(
    ("one", "other", "is_same_launch"),
    [
        (SQUARE, SQUARE.clone(), True),
        (SQUARE, SQUARE.T, True),
        (SQUARE, torch.nn.Parameter(SQUARE), True),
        (0.5, 0.25, True),
        (SQUARE, SQUARE.half(), False),
        (SQUARE, SQUARE.flatten()[1:], False),
        (16, 17, False),
    ],
)
def test_outside_the_key_only_what_a_kernel_is_told_counts(one, other, is_same_launch):
    signature = Signature(["x"], set(), BY_MAGNITUDE)
    assert (signature.of((one,), {}) == signature.of((other,), {})) == is_same_launch


def test_host_code_can_tell_layouts_apart():
    signature = Signature(["x"], set(), BY_MAGNITUDE, geometry=True)
    assert signature.of((SQUARE,), {}) != signature.of((SQUARE.T,), {})


def test_gpus_are_told_apart():
    class OnPretendedGpu(torch.Tensor):
        def get_device(self):
            return int(self[0])

    signature = Signature(["x"], set(), BY_MAGNITUDE)
    tensors = [torch.tensor([index]).as_subclass(OnPretendedGpu) for index in (0, 1, 0)]
    first, second, third = (signature.of((tensor,), {}) for tensor in tensors)
    assert first == third != second
