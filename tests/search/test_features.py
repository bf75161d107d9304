import math

import pytest

from autotune.search.bench import Example, Experience, Figures
from autotune.search.features import Features

CUS = 132
AXES = {f"BLOCK_{size}": [32, 64, 128, 256] for size in "MNK"}
SIZES = {"M": 2200, "N": 1280, "K": 4096}
# As among a search's fastest configs, the small tiles are the deep ones.
TILES = [(256, 256, 32), (128, 256, 64), (128, 128, 64), (64, 128, 128), (64, 64, 256)] * 4


def count(rows, columns):
    return math.ceil(SIZES["M"] / rows) * math.ceil(SIZES["N"] / columns)


def estimated_programs(tiles, programs, candidate):
    examples = [
        Example(dict(zip(AXES, tile, strict=True)), 1, Figures(each))
        for tile, each in [(candidate, None), *((tile, programs(*tile[:2])) for tile in tiles)]
    ]
    return Features(AXES, [Experience(SIZES, {}, CUS, examples)]).loads()[0] * CUS


@pytest.mark.parametrize("tiles", [TILES, TILES[1:3]], ids=["varied", "one height"])
@pytest.mark.parametrize("most", [math.inf, CUS], ids=["plain", "persistent"])
def test_a_grid_is_estimated_from_the_tiles_that_divide_it(tiles, most):
    found = estimated_programs(tiles, lambda *tile: min(count(*tile), most), (32, 64, 32))
    assert found == pytest.approx(count(32, 64))


def test_a_tile_that_programs_loop_over_does_not_divide_the_grid():
    tiles = [(rows, columns, 64) for rows in (32, 64, 128) for columns in AXES["BLOCK_N"]]
    found = estimated_programs(tiles, lambda rows, _: count(rows, SIZES["N"]), (256, 32, 64))
    assert found == pytest.approx(count(256, SIZES["N"]))
