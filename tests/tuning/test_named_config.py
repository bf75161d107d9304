"""`--config`, from the text that is typed to the one config that is left to a call."""

import pytest
import triton
import triton.language as tl
import typer

from autotune import Space, autotune
from autotune.cli.arguments import _parse_config
from autotune.device.backend import CompileOnly
from autotune.errors import InputError
from autotune.targets import target_named
from autotune.tuning.call import bind, with_config

SPACE = Space(
    {"A": [16, 32, 64], "B": [16, 32, 64], "ACC": [tl.float32, tl.float16]},
    constraints={"the tile is small": "A * B <= 2048"},
    start={"A": 32, "B": 64},
)


def hook(arguments):
    pass


LISTED = [
    triton.Config({"A": 16, "B": 16}, pre_hook=hook),
    triton.Config({"A": 32, "B": 64}, num_warps=8),
]


def config_named(text, **options):
    tunable = autotune(**options)(lambda n, config: None).tunable
    bound = bind(tunable, tunable.call((1,), {}), CompileOnly(target_named("gfx942")))
    bound = with_config(bound, _parse_config(text))
    (point,) = bound.domain.points()
    return bound.config(point)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A=16", (16, 64, tl.float32)),
        ("A=64", (64, 32, tl.float32)),  # B gives way to the constraint.
        ("A=8, B=256", (8, 256, tl.float32)),
        (" A=16 B=16 ACC=float16", (16, 16, tl.float16)),  # This is how commands show a config.
    ],
)
def test_the_rest_comes_from_near_the_start(text, expected):
    assert tuple(config_named(text, space=SPACE).kwargs.values()) == expected


def test_a_list_gives_its_own_config_or_an_edit_of_its_first():
    assert config_named("A=32", configs=LISTED) is LISTED[1]
    edited = config_named("B=128,num_warps=2", configs=LISTED)
    assert (edited.kwargs, edited.num_warps, edited.pre_hook) == ({"A": 16, "B": 128}, 2, hook)
    assert (LISTED[0].kwargs, LISTED[0].num_warps) == ({"A": 16, "B": 16}, 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "takes NAME=V"),
        ("1x2x3", "takes NAME=V"),
        ("A=", "takes NAME=V"),
        ("A=16,A=32", "twice"),
        ("num_warp=4", "num_warps"),
        ("A=big", "such as 16, 32, 64"),
        ("num_stages=1.5", "whole numbers"),
        ("A=64,B=64", "the tile is small"),
        ("num_warps=32", "rules out"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(text, cause):
    with pytest.raises((InputError, typer.BadParameter), match=cause):
        config_named(text, space=SPACE)
