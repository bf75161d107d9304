"""A config and its problem as numbers, chosen so that one shape's timings predict another's.

A kernel declares nothing. Which axes are tiles, and which tiles divide the grid, is worked out from
their names, their values and the numbers of programs that they launch. Sizes and counts are held as
base-2 logarithms, so a sum below stands for a product. A wave is one program on each compute unit
(CU).
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.search.bench import Experience
from autotune.space.values import is_number, next_pow2
from autotune.targets import KNOBS

Floats = NDArray[np.floating[Any]]

INITIAL_WEIGHTS = {
    "axis": 0.3,
    "axis value": 0.03,
    "axis is a power of two": 0.1,
    "tile per warp": 0.3,
    "tile": 0.05,
    "bytes staged": 0.2,
    "lds_bytes": 0.02,
    "registers": 0.1,
    "programs per CU": 0.06,
    "idle CUs": 0.5,
    "waves": 0.2,
    "fill of the last wave": 1.0,
    "padding": 0.1,
    "work per program": 0.03,
    "size": 0.001,
    "work": 0.002,
    "label": 0.1,
    "problem": 0.02,
}
"""How much a difference in each kind of feature is assumed to matter, before any timing."""

_TILE_NAME = re.compile(r"block|tile|^b[a-z]$", re.IGNORECASE)
_LEAST_TILE = 16
_GRID_SLOPE = -0.25
"""A tile divides the grid if doubling it takes at least this many doublings off the programs."""
_USUAL_CUS = 128


class Features:
    """A row of numbers for each example of each problem. `axes` belong to the first problem."""

    def __init__(self, axes: Mapping[str, Sequence[Any]], problems: Sequence[Experience]) -> None:
        self._axes, self._problems = axes, problems
        examples = [example for problem in problems for example in problem.examples]
        counts = [len(problem.examples) for problem in problems]
        self.owners = np.repeat(np.arange(len(problems)), counts)
        """For each row, the index of its problem."""
        self._zeros = np.zeros(len(examples))
        self._values = {axis: [row.config.get(axis) for row in examples] for axis in axes}
        self._ordered = {
            axis: sorted(values)
            for axis, values in axes.items()
            if all(map(is_number, values)) and len(values) > 1
        }
        self._logs = {
            axis: _logs(self._values[axis])
            for axis, values in axes.items()
            if all(is_number(value) and value > 0 for value in values)
        }
        self._sizes = {
            name: _logs([problem.sizes.get(name) for problem in problems])[self.owners]
            for name in problems[0].sizes
        }
        figures = np.array([row.figures for row in examples], float).reshape(-1, 3)
        self._programs, self._lds_bytes, self._registers = np.log2(figures.clip(1)).T
        self._cus = np.array([problem.cus or _USUAL_CUS for problem in problems])[self.owners]
        self._tiles = [axis for axis in self._logs if _is_tile(axis, axes[axis])]
        self._tile_counts = {
            tile: np.log2(np.ceil(np.exp2(self._sizes[size] - self._logs[tile]) - 1e-9).clip(1))
            for tile in self._tiles
            if (size := _size_of(tile, self._sizes))
        }
        """For each tile that is named after a size, how many tiles cover that size."""
        self._grid_tiles = self._find_grid_tiles()
        self._has_grid = bool(self._tile_counts) or not np.isnan(self._programs).all()

    def loads(self) -> Floats:
        """Return the programs per CU. A persistent kernel's tiles count as programs."""
        tiles = self._sum(self._tile_counts, self._grid_tiles)
        programs = self._completed(np.maximum(self._programs, tiles), tiles + self._splits())
        return np.asarray(np.exp2(programs).round().clip(1) / self._cus)

    def waste(self) -> Floats:
        """Return the logarithm of a first guess at the time, up to a constant for each problem.

        A wave takes as long however empty it is. Padding costs only a compute-bound kernel. Reading
        operands again, or adding up a split's parts, costs only a memory-bound one. The bound is
        not known, so both costs count half.
        """
        if not self._has_grid:
            return self._zeros
        doublings = (self._padding() + self._edges() - self._area() + self._splits()) / 2
        return np.asarray(np.log(2) * doublings - np.log(_fill(self.loads())))

    def squared_distances(self, origin: Mapping[str, Any]) -> Floats:
        """Return each row's squared distance from a config, in steps along the numeric axes.

        A step counts as its share of the axis's length, but as no less than a sixth or over a half.
        """
        lengths = {axis: np.clip(len(values) - 1, 2, 6) for axis, values in self._ordered.items()}
        parts = (self._places(axis, origin[axis]) / lengths[axis] for axis in lengths)
        return sum((part**2 for part in parts), self._zeros)

    def _places(self, axis: str, origin: float) -> Floats:
        """Return how many of an axis's values each row's lies above `origin`."""
        ordered = self._ordered[axis]
        numbers = _numbers(self._values[axis], self._axes[axis][0])
        return np.asarray(np.interp(numbers, ordered, range(len(ordered))) - ordered.index(origin))

    def columns(self) -> dict[tuple[str, str], Floats]:
        """Return the features by kind and name. Each kind is a key of `INITIAL_WEIGHTS`."""
        columns: dict[tuple[str, str], Floats] = {}
        for axis, values in self._axes.items():
            columns["axis value", axis] = _one_hot(self._values[axis])
            if ordered := self._ordered.get(axis):
                numbers = _numbers(self._values[axis], values[0])
                columns["axis", axis] = self._places(axis, ordered[0]) / max(len(ordered) - 1, 2)
                columns["axis is a power of two", axis] = 1.0 * (np.frexp(numbers)[0] <= 0.5)
        columns |= {("size", name): logs for name, logs in self._sizes.items()}
        for name in self._problems[0].labels:
            labels = _one_hot([problem.labels.get(name) for problem in self._problems])
            columns["label", name] = labels[self.owners]
        derived = {
            "problem": _one_hot(range(len(self._problems)))[self.owners],
            **self._of_code(),
            **self._of_grid(),
        }
        return columns | {(kind, ""): column for kind, column in derived.items()}

    def _of_code(self) -> dict[str, Floats]:
        """Return the features that describe what one program holds."""
        area = self._area()
        depth = self._sum(self._logs, [*{*self._tiles} - {*self._grid_tiles}, "num_stages"])
        return {
            "tile": area,
            "tile per warp": area - self._sum(self._logs, ["num_warps"]),
            "bytes staged": self._edges() + depth,
            "lds_bytes": self._completed(self._lds_bytes, self._zeros),
            "registers": self._completed(self._registers, self._zeros),
        }

    def _of_grid(self) -> dict[str, Floats]:
        """Return the features that describe how the programs fill the GPU."""
        work = self._sum(self._sizes, [*self._sizes])
        if not self._has_grid:
            return {"work": work}
        doublings = np.log2(loads := self.loads())
        return {
            "work": work,
            "programs per CU": doublings,
            "idle CUs": doublings.clip(max=0),
            "waves": doublings.clip(0, 2),
            "fill of the last wave": _fill(loads),
            "padding": self._padding(),
            "work per program": work - doublings,
        }

    def _area(self) -> Floats:
        return self._sum(self._logs, self._grid_tiles)

    def _edges(self) -> Floats:
        edges = [self._logs[tile] for tile in self._grid_tiles]
        return np.asarray(np.logaddexp2.reduce([self._zeros, *edges]))

    def _padding(self) -> Floats:
        sizes = [_size_of(tile, self._sizes) or "" for tile in self._tile_counts]
        counts = self._sum(self._tile_counts, self._tiles)
        return counts + self._sum(self._logs, [*self._tile_counts]) - self._sum(self._sizes, sizes)

    def _find_grid_tiles(self) -> list[str]:
        """Assume that all tiles but K's divide the grid, unless the counted programs disagree."""
        by_name = [tile for tile in self._tiles if tile[-1] not in "Kk"]
        expected = self._splits() + sum(self._tile_counts.get(t, -self._logs[t]) for t in by_name)
        # A persistent kernel's grid stops at a multiple of the CUs, whatever its tiles are.
        is_capped = np.exp2(self._programs).round() % self._cus == 0
        errors = np.where(is_capped, np.nan, self._programs - expected)
        slopes = self._slopes(errors, [*self._logs.values(), *self._sizes.values()])
        by_axis = dict(zip(self._logs, slopes, strict=False))
        return [tile for tile in self._tiles if by_axis[tile] - (tile in by_name) < _GRID_SLOPE]

    def _splits(self) -> Floats:
        return self._sum(self._logs, [axis for axis in self._logs if "split" in axis.lower()])

    def _completed(self, known: Floats, guess: Floats) -> Floats:
        """Fill in unknown figures with the guess, corrected by its errors on the known rows."""
        if (is_unknown := np.isnan(known)).all():
            return guess
        if not is_unknown.any():
            return known
        terms = [*self._logs.values(), *self._sizes.values()]
        fitted = guess + self._slopes(known - guess, terms) @ np.reshape(terms, (-1, len(guess)))
        return np.where(is_unknown, fitted + np.nanmean(known - fitted), known)

    @staticmethod
    def _slopes(figure: Floats, terms: Sequence[Floats]) -> Floats:
        """Fit the figure to the terms by ridge regression, over the rows where it is known."""
        is_known = ~np.isnan(figure)
        design = np.reshape(terms, (-1, len(figure)))[:, is_known]
        design = design - design.sum(1, keepdims=True) / max(1, is_known.sum())
        return np.linalg.solve(design @ design.T + np.eye(len(design)), design @ figure[is_known])

    def _sum(self, logs: Mapping[str, Floats], names: Sequence[str]) -> Floats:
        return sum((logs[name] for name in names if name in logs), self._zeros)


def _fill(loads: Floats) -> Floats:
    return np.asarray(loads / np.ceil(loads))


def _is_tile(axis: str, values: Sequence[Any]) -> bool:
    is_sized = all(_LEAST_TILE <= value < math.inf for value in values)
    looks_like_one = is_sized and all(value == next_pow2(value) for value in values)
    return axis not in KNOBS and (looks_like_one or _TILE_NAME.search(axis) is not None)


def _size_of(tile: str, sizes: Mapping[str, Any]) -> str | None:
    """Return the size that a tile is named after: `M` for `BLOCK_M`, `BLOCK_SIZE_M` or `BM`."""
    ending = re.sub(r"^(block|tile|b(?=.$))_?(size)?_?", "", tile.lower())
    return next((name for name in sizes if name.lower() == ending), None)


def _numbers(values: Sequence[Any], otherwise: float) -> Floats:
    return np.array([item if type(item) in (int, float) else otherwise for item in values], float)


def _logs(values: Sequence[Any]) -> Floats:
    """Return base-2 logarithms. A missing value, such as another regime's axis, counts as 1."""
    return np.asarray(np.log2(_numbers(values, 1).clip(1e-9)))


def _one_hot(values: Sequence[Any]) -> Floats:
    """Encode values so that two rows with different values are at a distance of 1."""
    codes: dict[str, int] = {}
    places = [codes.setdefault(text, len(codes)) for text in map(repr, values)]
    return np.asarray(np.eye(len(codes))[places] * 0.5**0.5)


class Slowdown(NamedTuple):
    """A config's time at another size, over its time at the one that was measured."""

    by_waves: float
    """For a compute-bound kernel, this is the ratio of the numbers of waves."""
    by_programs: float
    """For a memory-bound kernel, this is the ratio of the numbers of programs."""

    @property
    def likely(self) -> float:
        """The geometric mean of the two, since the kernel's bound is not known."""
        return math.sqrt(self.by_waves * self.by_programs)


def slowdowns(
    axes: Mapping[str, Sequence[Any]], before: Experience, after: Experience
) -> list[Slowdown]:
    """Estimate each config's slowdown from its grid. Both problems list the same configs."""
    if not before.examples:
        return []
    new, old = np.split(Features(axes, [after, before]).loads(), 2)
    return [*map(Slowdown, (np.ceil(new) / np.ceil(old)).tolist(), (new / old).tolist())]
