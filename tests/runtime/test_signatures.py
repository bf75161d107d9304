import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.runtime import signatures
from autotune.runtime.signatures import MAGNITUDE, Detail, Signatures

SQUARE = torch.ones(4, 4)
# A kernel could tell any two of these apart, and so could a key.
DISTINCT = [
    *(None, 2, 3, 2**40, 0.5, 0.25, "relu", "gelu", torch.float16, (2, 3), [2, 4], {"a": 1}),
    *(SQUARE, SQUARE.T, SQUARE[:2], SQUARE.half(), torch.ones(17)[1:].view(4, 4)),
    (SQUARE, 2),
]
picks = st.integers(0, len(DISTINCT) - 1)
calls = st.tuples(
    st.lists(picks, max_size=2), st.dictionaries(st.sampled_from(["c", "d", "it's {}"]), picks)
)


def sign(signer, positional, keywords):
    args = tuple(DISTINCT[pick] for pick in positional)
    return signer.sign(args, {name: DISTINCT[pick] for name, pick in keywords.items()})


@given(st.lists(calls, max_size=8))
def test_calls_that_differ_never_share_a_signature_and_repeats_come_to(sequence):
    signer = Signatures("abcd", Detail({*"abcd", "it's {}"}, MAGNITUDE, False))
    first, second, third = ([sign(signer, *call) for call in sequence] for _ in range(3))
    assert second == third
    signed = zip(first + second, 2 * sequence, strict=True)
    for (one, call), (other, other_call) in itertools.combinations(signed, 2):
        assert len({one, other}) == 2 or call == other_call


@pytest.mark.parametrize(
    ("one", "other", "is_same_launch"),
    [
        (SQUARE, SQUARE.clone(), True),
        (SQUARE, SQUARE.T, True),
        (0.5, 0.25, True),
        (SQUARE, SQUARE.half(), False),
        (SQUARE, SQUARE.flatten()[1:], False),
        (16, 17, False),
    ],
)
def test_outside_the_key_only_what_a_kernel_is_told_counts(one, other, is_same_launch):
    signer = Signatures(["x"], Detail(set(), MAGNITUDE, False))
    assert (signer.sign((one,), {}) == signer.sign((other,), {})) == is_same_launch


def test_host_code_can_tell_layouts_apart():
    signer = Signatures(["x"], Detail(set(), MAGNITUDE, True))
    assert signer.sign((SQUARE,), {}) != signer.sign((SQUARE.T,), {})


def test_gpus_of_different_models_are_told_apart(monkeypatch):
    class OnPretendedGpu(torch.Tensor):
        def get_device(self):
            return int(self[0])

    monkeypatch.setattr(signatures, "has_mixed_gpus", lambda: True)
    signer = Signatures(["x"], Detail(set(), MAGNITUDE, False))
    signed = [signer.sign((torch.tensor([i]).as_subclass(OnPretendedGpu),), {}) for i in (0, 1, 0)]
    assert signed[0] == signed[2] != signed[1]


def test_endless_call_sites_are_forgotten():
    signer = Signatures([], Detail(set(), MAGNITUDE, False))
    before = signer.sign((), {"first": 1})
    for index in range(signatures.MAX_CALL_SITES):
        signer.sign((), {f"option_{index}": 1})
    assert signer.sign((), {"first": 1}) != before
