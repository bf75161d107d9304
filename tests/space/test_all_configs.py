import pytest
import triton
from hypothesis import given
from hypothesis import strategies as st

from autotune import Regime, Space
from autotune.spaces import FOLDER
from autotune.targets import target_named
from tests.toys import double

VALUES = st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True)


@given(VALUES, VALUES, VALUES, VALUES)
def test_each_config_that_a_regime_allows_comes_once_and_in_order(a, b, small_a, small_b):
    regime = Regime("small", "M < 8", {"B": small_b, "A": small_a}, constraints=["A != 2"])
    space = Space({"A": a, "B": b}, constraints=["A > 0", "B % A == 0"], regimes=[regime])
    domains = [space.bind(target_named("gfx942"), {"M": size}) for size in (1, 9)]
    expected = dict.fromkeys(p for each in domains for p in each.allowed(each.points()))
    assert [config.kwargs for config in space.configs("gfx942")] == [*map(dict, expected)]


def test_a_regime_that_the_target_rules_out_is_left_out():
    space = Space({"A": [1]}, regimes=[Regime("r", "vendor == 'amd' and M < 8", {"A": [2]})])
    assert [len(space.configs(target)) for target in ("gfx942", "sm_90")] == [2, 1]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
def test_every_bundled_space_gives_its_configs(path, target):
    configs = Space.load(path).configs(target)
    ends = [configs[0], *configs[-2:]]
    assert all(isinstance(each, triton.Config) for each in ends) and len({*map(str, ends)}) == 3


def test_tritons_tuner_takes_a_million_configs():
    configs = Space({"BLOCK": range(1000), "FAULT": range(1000)}, constraints="BLOCK").configs(
        "gfx942"
    )
    assert len(configs) == 999_000 and configs[1001].kwargs == {"BLOCK": 2, "FAULT": 1}
    assert triton.autotune(configs, key=[])(double).configs is configs
    with pytest.raises(IndexError):
        configs[999_000]
