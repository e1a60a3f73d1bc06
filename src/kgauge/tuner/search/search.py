"""Chooses which configs to try when there are too many to try them all."""

import itertools
import math
import numbers
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgauge.errors import InputError, TuneError
from kgauge.runtime.bounded import BoundedDict
from kgauge.tuner.search.spaces import Constraint, Point, Space, SpaceLike, first_allowed
from kgauge.tuner.search.surrogate import Indexes, Surrogate
from kgauge.tuner.values import Config

_RANDOM_STARTS = 16
_POOL, _POOL_TURNOVER = 600, 25  # random points that the model ranks, and how many are replaced for each choice
_LEADERS = 5  # the model also ranks all points one change away from this many of the best
_NEIGHBOURS = 100  # for each of them, at most
_MODELLED = 240  # a fit is cubic in this
_OPTIMISM = 1.5


class Search:
    """Ask for points, and tell their costs. The same seed and costs give the same points."""

    def __init__(self, space: Space, constraint: Constraint | None, seed: int) -> None:
        self._space, self._constraint, self._rng = space, constraint, random.Random(seed)
        self._verdicts: BoundedDict[Point, bool] = BoundedDict(200_000)
        self._neighbours: BoundedDict[Point, list[Point]] = BoundedDict(256)
        self._fresh = space.shuffled(self._rng)
        self._pool: dict[Point, None] = {}
        self._spare: list[Point] = []  # drawn earlier, and turned out of the pool
        self._asked: set[Point] = set()
        self._costs: dict[Point, float] = {}
        self._model = Surrogate(space.axes)

    def tell(self, point: Point, cost: float | None) -> None:
        """`cost` is None where the config failed."""
        self._asked.add(point)
        self._pool.pop(point, None)
        self._costs[point] = math.inf if cost is None else cost

    def ask(self, count: int) -> list[Point]:
        """Up to `count` points that are allowed and new; none when there are no more."""
        ranked = sorted(self._costs, key=self._costs.__getitem__)
        exploring = len(ranked) < _RANDOM_STARTS or self._costs[ranked[0]] == self._costs[ranked[-1]]
        self._refill(count if exploring else max(count, _POOL))
        points = list(itertools.islice(self._pool, count)) if exploring else []
        if not points and ranked:
            points = self._promising(ranked, count)
        for point in points:
            self._asked.add(point)
            self._pool.pop(point, None)
        return points

    def _allows(self, point: Point) -> bool:
        if self._constraint is None:
            return point in self._space
        if (verdict := self._verdicts.get(point)) is None:
            verdict = point in self._space and bool(self._constraint(self._space.config(point)))
            self._verdicts.put(point, verdict)
        return verdict

    def _refill(self, size: int) -> None:
        if len(self._pool) > size - _POOL_TURNOVER > 0:
            for point in list(itertools.islice(self._pool, _POOL_TURNOVER)):
                del self._pool[point]
                self._spare.append(point)
        while len(self._pool) < size:
            fresh: Iterator[Point] = filter(self._allows, self._fresh)
            drawn = next(fresh, None) or (self._spare.pop(0) if self._spare else None)
            if drawn is None:
                return
            if drawn not in self._asked:
                self._pool[drawn] = None

    def _around(self, point: Point) -> list[Point]:
        if (found := self._neighbours.get(point)) is None:
            axes = enumerate(self._space.axes)
            moves = [(at, index) for at, axis in axes for index in _moves(point[at], len(axis.values))]
            moves = self._rng.sample(moves, _NEIGHBOURS) if len(moves) > _NEIGHBOURS else moves
            moved = ((*point[:at], index, *point[at + 1 :]) for at, index in moves)
            found = self._neighbours.put(point, list(filter(self._allows, moved)))
        return found

    def _promising(self, ranked: list[Point], count: int) -> list[Point]:
        near = (point for leader in ranked[:_LEADERS] for point in self._around(leader))
        pool = list(self._pool | dict.fromkeys(point for point in near if point not in self._asked))
        if not pool:
            return []
        # The logarithm of the rank spreads the best few apart, and makes units and outliers irrelevant.
        costs = np.array([self._costs[point] for point in ranked])
        scores = -np.log((np.searchsorted(costs, costs) + np.searchsorted(costs, costs, "right") + 1) / 2 + 1)
        rows = np.arange(len(ranked))
        if len(rows) > _MODELLED:
            half = _MODELLED // 2
            rows = np.array([*range(half), *self._rng.sample(range(half, len(ranked)), half)])
        self._model.fit(_rows(ranked)[rows], scores[rows], steps=min(count, 8))
        picks = [pool[row] for row in self._model.most_promising(_rows(pool), max(count, 3), _OPTIMISM)]
        # A second look, one change away from the model's own favourites, reaches points that no sample held.
        near = (point for pick in picks[:3] for point in self._around(pick))
        pool = list(dict.fromkeys([*picks, *(point for point in near if point not in self._asked)]))
        return [pool[row] for row in self._model.most_promising(_rows(pool), count, _OPTIMISM)]


def _rows(points: list[Point]) -> Indexes:
    return np.fromiter(itertools.chain.from_iterable(points), np.int64).reshape(len(points), -1)


def _moves(index: int, extent: int) -> Iterable[int]:
    if extent <= 32:
        return (other for other in range(extent) if other != index)
    jumps = (index + sign * 2**power for power in range(extent.bit_length()) for sign in (-1, 1))
    return (other for other in jumps if 0 <= other < extent)


class Evaluation(NamedTuple):
    config: Config
    cost: float | None


@dataclass(frozen=True)
class SearchResult:
    """The config with the lowest cost, and every evaluation. One that failed has a cost of None."""

    best: Config
    cost: float
    trials: tuple[Evaluation, ...]  # in the order in which they were made


def check_budget(max_trials: object, max_time_s: object) -> None:
    if max_trials is not None and (not isinstance(max_trials, numbers.Integral) or int(max_trials) < 1):
        raise InputError(f"max_trials must be a whole number of at least 1, but is {max_trials!r}.")
    if max_time_s is not None and not (isinstance(max_time_s, numbers.Real) and float(max_time_s) > 0):
        raise InputError(f"max_time_s must be a number of seconds above 0, but is {max_time_s!r}.")


def search(
    space: SpaceLike,
    cost: Callable[[Config], float | None],
    *,
    max_trials: int = 100,
    max_time_s: float | None = None,
    constraint: Constraint | None = None,
    seed: int = 0,
) -> SearchResult:
    """Look for the config of lowest `cost`, which gives None for a config that fails. No config is tried twice."""
    check_budget(0 if max_trials is None else max_trials, max_time_s)
    deadline = time.monotonic() + (max_time_s or math.inf)
    grid = Space(space)
    strategy, trials = Search(grid, constraint, seed), list[Evaluation]()
    points = [grid.find(first_allowed(grid, constraint)) or grid.default]
    while points:
        value = cost(grid.config(points[0]))
        if value is not None and not hasattr(value, "__float__"):
            raise InputError(f"cost must give a number, or None for a config that fails, but gave {value!r:.80}.")
        trials.append(
            Evaluation(grid.config(points[0]), None if value is None or not value < math.inf else float(value))
        )
        strategy.tell(points[0], trials[-1].cost)
        points = strategy.ask(1) if len(trials) < max_trials and time.monotonic() < deadline else []
    found = [(trial.cost, at) for at, trial in enumerate(trials) if trial.cost is not None]
    if not found:
        raise TuneError(f"All {len(trials)} configs that were tried failed. Check the cost function, or try more.")
    return SearchResult(trials[min(found)[1]].config, min(found)[0], tuple(trials))
