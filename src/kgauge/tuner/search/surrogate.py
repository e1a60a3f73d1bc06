"""A Gaussian process over a space's points, which learns how much each parameter matters."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.tuner.search.spaces import Axis

Floats = NDArray[np.floating[Any]]
Indexes = NDArray[np.int64]

_TABLED = 64  # an axis with more values is only a position on a line
_PRIOR_WEIGHT, _PRIOR_SPREAD, _PRIOR_NOISE = 1.5, 1.0, 0.02
_LEARNING_RATE = 0.15


def _distance_tables(values: Sequence[Any]) -> list[Floats]:
    """The ways in which two values can be apart, each from 0 to 1."""
    count = len(values)
    tables: list[Floats] = [1 - np.eye(count)]
    if count > 2 and all(isinstance(value, numbers.Real) for value in values):
        rank = np.argsort(np.argsort(values)) / (count - 1)
        tables.append(np.abs(rank[:, None] - rank))
        # Hardware favours powers of two, so those tend to be alike, and unlike their neighbours.
        round_ = np.array([isinstance(v, numbers.Integral) and int(v).bit_count() == 1 for v in values])
        if 1 < round_.sum() < count - 1:
            tables.append((round_[:, None] != round_).astype(float))
    return tables


class Surrogate:
    """The covariance of two points is exp(−Σ weight × distance), over all axes and ways of being apart."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._extents = [len(axis.values) for axis in axes]
        self._tabled = [at for at, extent in enumerate(self._extents) if 1 < extent <= _TABLED]
        self._lines = [at for at, extent in enumerate(self._extents) if extent > _TABLED]
        self._tables = [(at, table) for at in self._tabled for table in _distance_tables(axes[at].values)]
        self._offsets = np.cumsum([0, *(self._extents[at] for at in self._tabled)])
        terms = len(self._tables) + len(self._lines)
        # The logarithms of each term's weight, and then of the noise.
        self._prior = np.log([*[_PRIOR_WEIGHT * 2 / max(terms, 1)] * terms, _PRIOR_NOISE])
        self._logs, self._momentum = self._prior.copy(), np.zeros(terms + 1)

    def fit(self, points: Indexes, scores: Floats, steps: int) -> None:
        """Take some steps up the marginal likelihood, from the weights of the last fit."""
        self._points, count = points, len(points)
        targets = (scores - scores.mean()) / (scores.std() or 1)
        terms = [table[points[:, at]][:, points[:, at]] for at, table in self._tables]
        terms += [self._along(at, points, points) for at in self._lines]
        distances = np.array(terms, np.float32).reshape(len(terms), count * count)
        for step in range(steps + 1):
            weights = np.exp(self._logs)
            covariance = np.exp(-(weights[:-1].astype(np.float32) @ distances), dtype=float).reshape(count, count)
            self._whiten = _inverse_factor(covariance + (weights[-1] + 1e-4) * np.eye(count))
            self._alpha = self._whiten.T @ (self._whiten @ targets)
            self._scale = max(float(targets @ self._alpha) / count, 1e-6)
            if step < steps:
                pull = np.outer(self._alpha, self._alpha) / self._scale - self._whiten.T @ self._whiten
                slopes = np.append(-(distances @ (pull * covariance).astype(np.float32).ravel()), np.trace(pull))
                gradient = 0.5 * weights * slopes - (self._logs - self._prior) / _PRIOR_SPREAD**2
                self._momentum = 0.5 * self._momentum + np.clip(gradient, -2, 2)
                self._logs += _LEARNING_RATE * self._momentum

    def most_promising(self, pool: Indexes, count: int, optimism: float) -> list[int]:
        """The rows of `pool` with the highest upper bound. Each pick lowers the doubt about those that are like it."""
        across = self._covariance(pool, self._points)
        mean, seen = across @ self._alpha.astype(np.float32), across @ self._whiten.T.astype(np.float32)
        variance = 1 - np.einsum("ij,ij->i", seen, seen)
        picks: list[int] = []
        while True:
            bound = mean + optimism * np.sqrt(self._scale * np.maximum(variance, 0))
            bound[picks] = -np.inf
            picks.append(pick := int(bound.argmax()))
            if len(picks) >= min(count, len(pool)):
                return picks
            shared = self._covariance(pool, pool[pick : pick + 1])[:, 0] - seen @ seen[pick]
            shared /= np.sqrt(max(variance[pick], 0) + np.exp(self._logs[-1]))
            seen, variance = np.column_stack([seen, shared]), variance - shared**2

    def _along(self, at: int, these: Indexes, those: Indexes) -> Floats:
        apart: Floats = np.abs(these[:, at, None] - those[:, at]) * (4 / self._extents[at])
        return apart

    def _covariance(self, pool: Indexes, points: Indexes) -> Floats:
        weights = np.exp(self._logs)
        # One row for each value of each axis, so that a product with one-hot rows sums over the axes.
        rows = np.zeros((self._offsets[-1], len(points)), np.float32)
        starts = dict(zip(self._tabled, self._offsets, strict=False))
        for (at, table), weight in zip(self._tables, weights, strict=False):
            rows[starts[at] : starts[at] + len(table)] -= weight * table[:, points[:, at]]
        one_hot = np.zeros((len(pool), len(rows)), np.float32)
        np.put_along_axis(one_hot, pool[:, self._tabled] + self._offsets[:-1], 1, axis=1)
        exponent: Floats = one_hot @ rows
        for at, weight in zip(self._lines, weights[len(self._tables) :], strict=False):
            exponent -= weight * self._along(at, pool, points)
        return np.exp(np.maximum(exponent, -30, out=exponent), out=exponent)


def _inverse_factor(matrix: Floats) -> Floats:
    """The inverse of the lower Cholesky factor."""
    return _invert_lower(np.linalg.cholesky(matrix))


def _invert_lower(lower: Floats) -> Floats:
    # By halves, since NumPy's general inverse does six times the work, and importing SciPy takes longer than a search.
    if len(lower) <= 32:
        return np.linalg.inv(lower)
    half, inverse = len(lower) // 2, np.zeros_like(lower)
    top, bottom = _invert_lower(lower[:half, :half]), _invert_lower(lower[half:, half:])
    inverse[:half, :half], inverse[half:, half:] = top, bottom
    inverse[half:, :half] = -bottom @ lower[half:, :half] @ top
    return inverse
