import itertools
import tracemalloc

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from autotune import Regime, Space
from autotune.errors import InputError
from autotune.space.values import Point, bucket_function
from autotune.targets import target_named
from tests.toys import double

GFX942 = target_named("gfx942")
KNOBBED = Space(
    {
        "BLOCK": [64],
        "num_warps": [8],
        "waves_per_eu": [0, 2],
        "matrix_instr_nonkdim": [16, 32],
        "kpack": [1, 2],
    }
)


@pytest.mark.parametrize(
    ("target", "knobs"),
    [
        ("gfx942", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}),
        ("gfx90a", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}),
        ("gfx950", {"waves_per_eu", "matrix_instr_nonkdim"}),
        ("gfx1151", {"waves_per_eu"}),
        ("gfx1201", {"waves_per_eu"}),
        ("sm_90", set()),
    ],
)
def test_amds_knobs_are_in_the_positional_dict_where_they_apply(target, knobs):
    configs = KNOBBED.configs(target)
    assert len(configs) == 2 ** len(knobs)
    assert all(c.kwargs.keys() == {"BLOCK", *knobs} and c.num_warps == 8 for c in configs)
    assert triton.autotune(configs, key=["n"])(double).configs == configs


def test_a_knob_that_the_kernel_declares_stays_on_every_target():
    assert "kpack" in KNOBBED.bind(target_named("sm_90"), {}, declared=["kpack"]).axes


def test_a_misspelt_knob_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'waves_per_eu'"):
        Space({"waves_per_ue": [1, 2]}).configs("gfx942")
    assert len(Space({"NUM_WARPS": [1, 2], "num_splits": [1]}).configs("gfx942")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": {}}, "at least one axis"),
        ({"axes": {"A": []}}, "no values"),
        ({"axes": {"num_warps": ["4"]}}, "whole numbers"),
        ({"axes": {"BLOCK": [1]}, "start": {"BLOKC": 1}}, "did you mean 'BLOCK'"),
        ({"axes": {"BLOCK": [1]}, "start": {"BLOCK": 2}}, "not on that axis"),
        ({"axes": {"BLOCK": [1]}, "rounds": [["BLOCKS"]]}, "did you mean 'BLOCK'"),
        ({"axes": {"A": [1]}, "constraints": [3]}, "expression or a function"),
        ({"axes": {"A": [1]}, "regimes": [Regime("r", "A > 1")]}, "before A has a value"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        Space(**arguments)


def test_regimes_are_chosen_from_the_calls_arguments():
    space = Space(
        {"BM": [64, 128], "BK": [32]},
        regimes=[Regime("decode", lambda M: M <= 16, {"BM": [4, 16]}, start={"BM": 16})],
    )
    decode, prefill = (space.bind(GFX942, {"M": M}) for M in (1, 512))
    assert (decode.regime, decode.start) == ("decode", {"BM": 16, "BK": 32})
    assert (prefill.regime, prefill.axes["BM"]) == ("default", (64, 128))
    assert len(space.configs("gfx942")) == 4
    assert [config.kwargs["BM"] for config in space.configs("gfx942", M=1)] == [4, 16]


def test_the_census_gives_each_rules_share():
    space = Space(
        {"A": [1, 2, 3, 4], "num_warps": [4, 32], "other": range(1000)},
        constraints={"small": "A <= M", "odd": lambda A: A % 2},
    )
    census = space.bind(GFX942, {"M": 3}).rule_shares()
    removed = {rule: share for rule, share in census.removed.items() if share}
    assert census.exact
    assert removed == {"at most 1024 threads": 0.5, "small": 0.125, "odd": 0.125}


def test_the_start_moves_to_the_nearest_allowed_point():
    space = Space({"A": [1, 2, 4, 8]}, constraints=["A <= M"], start={"A": 8})
    assert space.bind(GFX942, {"M": 5}).start == {"A": 4}
    with pytest.raises(InputError, match="leave no config"):
        _ = space.bind(GFX942, {"M": 0}).start


def test_a_huge_space_is_never_built():
    tracemalloc.start()
    space = Space({f"A{i}": range(10) for i in range(12)}, constraints=["A0 + A1 < 9"])
    domain = space.bind(GFX942, {})
    assert len(list(itertools.islice(domain.around(domain.start), 100))) == 100
    assert domain.rule_shares().removed_share == pytest.approx(0.55)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    with pytest.raises(InputError, match="1,000,000,000,000 points"):
        space.configs("gfx942")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_look_around_visits_each_point_once_from_the_centre(lengths, data):
    domain = Space({f"A{i}": range(n) for i, n in enumerate(lengths)}).bind(GFX942, {})
    centre = data.draw(st.sampled_from(list(domain.points())))
    seen = list(domain.around(centre))
    assert seen[0] == centre
    assert len(seen) == domain.size and set(seen) == set(domain.points())


def test_a_round_holds_only_the_given_axes_that_can_move():
    axes = {"BLOCK": [1, 2], "kpack": [1, 2], "GROUP": [1], "SPLIT": [1, 2]}
    space = Space(axes, rounds={"tile": ["BLOCK", "GROUP"], "matrix": ["kpack"]})
    assert space.bind(GFX942, {}).rounds == {"tile": ("BLOCK",), "matrix": ("kpack",)}
    assert space.bind(target_named("sm_90"), {}).rounds == {"tile": ("BLOCK",)}
    assert Space(axes).bind(GFX942, {}).rounds == {}


def test_values_of_any_kind_are_found_again_from_their_stored_form():
    values = [1, True, "1", "", None, 0.5, (1, 2), tl.float16, tl.bfloat16, torch.float16]
    domain = Space({"V": values, "N": np.array([3])}).bind(GFX942, {})
    for value in values:
        found = domain.find(Point({"V": value, "N": 3}).data)
        assert found["V"] is value and type(found["N"]) is int


@pytest.mark.parametrize(
    ("bucket", "expected"),
    [
        ("pow2", [1, 1, 16, 32, 8192]),
        ([64, 16], [16, 16, 16, 64, 65]),
        (lambda M: M > 16, [False, False, False, True, True]),
    ],
)
def test_buckets_round_up(bucket, expected):
    assert [*map(bucket_function("M", bucket), [0, 1, 16, 17, 5000])] == expected


@pytest.mark.parametrize("bucket", ["log2", [], ["8"], 8])
def test_a_bad_bucket_is_refused(bucket):
    with pytest.raises(InputError, match="bucket of M"):
        bucket_function("M", bucket)
