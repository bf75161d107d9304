"""A Gaussian process over a space's axes, which guesses the cost of points not yet timed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.space.keys import is_number, next_pow2

Positions = NDArray[np.intp]
"""A row for each point, holding the position of its value on each axis."""
Floats = NDArray[np.floating[Any]]

# Two values of an axis differ by how far apart they lie, by differing at all, and by only one
# being a power of two. These first guesses at what each matters are corrected by the timings.
_FIRST_WEIGHTS = np.log([1.0, 0.15, 0.3])
_NOISE = 0.003
_LEARNING_STEPS = 4
_LEARNING_RATE = 0.25


class Model:
    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._steps = [_step(values) for values in axes.values()]
        self._is_pow2 = [np.array([*map(_is_pow2, values)]) for values in axes.values()]
        self._log_weights = np.tile(_FIRST_WEIGHTS, (len(axes), 1))

    def fit(self, timed: Positions, costs: Floats) -> None:
        """Learn which differences matter, by a few more steps up the posterior's gradient."""
        self._timed = timed
        self._costs = (costs - costs.mean()) / (costs.std() or 1)
        gaps = np.array([self._gaps(axis, column, column) for axis, column in enumerate(timed.T)])
        for _ in range(_LEARNING_STEPS):
            weights = np.exp(self._log_weights)
            distances = np.tensordot(weights, gaps)
            precision = np.linalg.inv(_matern(distances) + _NOISE * np.eye(len(timed)))
            pull = precision @ self._costs
            variance = self._costs @ pull / len(timed) or 1
            slopes = (precision - np.outer(pull, pull) / variance) * np.exp(-np.sqrt(3 * distances))
            gradient = 0.75 * weights * np.tensordot(gaps, slopes)
            gradient -= self._log_weights - _FIRST_WEIGHTS
            self._log_weights += _LEARNING_RATE * gradient / np.hypot(1, gradient)

    def best_first(self, pool: Positions, admits: Callable[[int], bool]) -> Iterator[int]:
        """The pool's rows by expected improvement. Each makes those like it less urgent, so
        that a batch does not spend itself on one guess."""
        among = self._likeness(self._timed, self._timed)
        whiten = np.linalg.inv(np.linalg.cholesky(among + _NOISE * np.eye(len(among))))
        evidence, explained = whiten @ self._costs, whiten @ self._likeness(pool, self._timed).T
        gains = (among @ whiten.T @ evidence).min() - evidence @ explained
        scale = np.sqrt(np.mean(evidence**2)) or 1
        doubts = 1 - (explained**2).sum(0)
        is_open = np.ones(len(pool), bool)
        picks = np.empty((0, len(pool)))
        while True:
            hopes = _log_improvement(gains, scale * np.sqrt(doubts.clip(1e-9)))
            for row in np.flatnonzero(is_open)[np.argsort(-hopes[is_open])]:
                is_open[row] = False
                if admits(row):
                    break
            else:
                return
            yield row
            shared = self._likeness(pool, pool[[row]])[:, 0]
            shared -= explained[:, row] @ explained + picks[:, row] @ picks
            picks = np.vstack([picks, shared / np.sqrt(max(doubts[row], 0) + _NOISE)])
            doubts -= picks[-1] ** 2

    def _gaps(self, axis: int, these: Positions, those: Positions) -> Floats:
        apart, is_pow2 = np.abs(these[:, None] - those), self._is_pow2[axis]
        unaligned = is_pow2[these, None] != is_pow2[those]
        return np.array([apart * self._steps[axis], apart > 0, unaligned])

    def _likeness(self, these: Positions, those: Positions) -> Floats:
        distances = np.zeros((len(these), len(those)), np.float32)
        for axis, weights in enumerate(np.exp(self._log_weights)):
            values, rows = np.unique(these[:, axis], return_inverse=True)
            table = np.tensordot(weights, self._gaps(axis, values, those[:, axis]), 1)
            distances += table.astype(np.float32)[rows]
        return _matern(distances)


def _step(values: Sequence[Any]) -> float:
    """How far apart neighbours lie on an axis of length 1. Only numbers have an order."""
    return 1 / max(len(values) - 1, 2) if all(map(is_number, values)) else 0.0


def _is_pow2(value: Any) -> bool:
    return type(value) is int and (value == 0 or value == next_pow2(value))


def _matern(distances: Floats) -> Floats:
    reach = np.sqrt(3 * distances)
    return np.asarray((1 + reach) * np.exp(-reach))


def _log_improvement(gains: Floats, deviations: Floats) -> Floats:
    """The logarithm of the expected improvement, approximately and up to a constant."""
    z = gains / deviations
    losing = np.minimum(z, 0)
    tail = losing**2 / 2 + np.log(1 - 1.25 * losing + losing**2 / 2)
    return np.asarray(np.log(deviations) + np.log1p(2 * (z - losing)) - tail)
