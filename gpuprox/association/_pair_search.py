"""The walk over all the pairs of one call of `top_pairs`, and the choice of those that it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.limits import Share
from gpuprox._types import Array
from gpuprox.association._significance import shuffled
from gpuprox.association._statistic import Plan, Statistic, filled_tiles
from gpuprox.association._variables import Columns, Setting

_BYTES_PER_SCORE = 32  # of a tile: its place, its size and its key
_BYTES_PER_KEPT_PAIR = 128  # in the list of the best, and in the tally of shuffled scores


class Scores(NamedTuple):
    """Some pairs, with their places in the flat matrix, and any parameters of their null distributions."""

    values: Array
    places: Array
    parameters: tuple[Array, ...] = ()


class Tested(NamedTuple):
    """Some pairs, on the host."""

    values: np.ndarray
    places: np.ndarray
    p: np.ndarray
    q: np.ndarray

    def at(self, index: np.ndarray) -> Tested:
        return Tested(*(field[index] for field in self))


class Wanted(NamedTuple):
    """The caller's `k` and `q`, of which one may be None."""

    k: int | None
    level: float | None

    def among(self, q: np.ndarray, dtype: str) -> np.ndarray:
        """The places of the pairs to return, in a list that has the strongest first."""
        if self.level is None:
            return np.arange(q.size)[: self.k]
        return np.flatnonzero(q.astype(dtype) <= np.asarray(self.level, dtype))[: self.k]


class Strongest:
    """The best `k` by size and then by place, as the neighbours of one row. An index is a place and a sign."""

    def __init__(self, setting: Setting, statistic: Statistic, k: int) -> None:
        self._xp = setting.xp
        self._statistic = statistic
        self._best = setting.backend.top_k((1,), k, setting.result_dtype)

    def add(self, scores: Scores) -> None:
        xp = self._xp
        distances = -self._statistic.sizes(scores.values)
        can_enter = distances <= self._best.bounds()
        distances = distances[can_enter]
        is_negated = xp.astype(scores.values[can_enter] != -distances, scores.places.dtype)
        indices = 2 * scores.places[can_enter] + is_negated
        self._best.add(Pairs(xp.zeros_like(indices), indices, distances))

    def result(self) -> Scores:
        xp = self._xp
        distances, indices = self._best.result()
        is_filled = ~xp.isnan(distances)
        sizes = 0 - distances[is_filled]  # unlike a minus sign, this gives no −0
        indices = indices[is_filled]
        return Scores(xp.where(indices % 2 == 1, -sizes, sizes), indices // 2)


class PairSearch:
    """Owns one call's columns, and scores all their pairs: as they are, or for a shuffle."""

    def __init__(self, setting: Setting, statistic: Statistic, x: Columns, y: Columns) -> None:
        self.setting = setting
        self.quiet = setting._replace(doubtful_labels=None)
        self.statistic = statistic
        self.x = x
        self.y = y
        pair_count = x.count * y.count
        if y is x:
            pair_count = (1 + statistic.is_directed) * math.comb(x.count, 2)
        self.pair_count = max(1, pair_count)

    @property
    def capacity(self) -> int:
        """How many pairs `memory` lets a test keep."""
        return max(1, int(self.setting.limits.bytes_for(Share.INDEX) / _BYTES_PER_KEPT_PAIR))

    def with_room_for(self, count: int, advice: str) -> int:
        """This many pairs, or all of them if they are fewer. Raises if they cannot be kept."""
        count = min(count, self.pair_count)
        self.setting.backend.ensure_room(count * _BYTES_PER_KEPT_PAIR, (count,), advice)
        return count

    def scores(
        self, seed: int | None = None, planner: Callable[[Setting, Columns, Columns], Plan] | None = None
    ) -> Iterator[Scores]:
        """Of the pairs that have one, a tile at a time. With a seed, the columns of y are shuffled.

        `planner` stands in for the statistic's `plan`. If its tiles have a first axis, they hold parameters too.
        """
        setting = self.setting if seed is None else self.quiet
        is_self_join = self.y is self.x
        y = self.y if seed is None else shuffled(setting, self.y, seed)
        x = y if is_self_join else self.x
        if self.statistic.is_directed:
            x = x._replace()  # no longer the same object as y, so that the walk covers the whole matrix
        setting = setting.with_workspace(self.statistic.wanted_memory(setting, x, y))
        plan = (planner or self.statistic.plan)(setting, x, y)
        plan = plan._replace(pair_bytes=plan.pair_bytes + _BYTES_PER_SCORE, measure_both_ways=None)
        for tile, values, _ in filled_tiles(setting, plan, x, y, Share.INPUT):
            values, *parameters = setting.xp.unstack(values) if values.ndim > 2 else [values]
            i = setting.backend.arange(*tile.rows)[:, None]
            j = setting.backend.arange(*tile.columns)
            is_tested = ~setting.xp.isnan(values)
            if tile.is_diagonal:
                is_tested = is_tested & (i < j)
            elif is_self_join and self.statistic.is_directed:
                is_tested = is_tested & (i != j)
            places = (i * y.count + j)[is_tested]
            yield Scores(setting.as_result(values[is_tested]), places, tuple(line[is_tested] for line in parameters))

    def strongest(self, k: int) -> Scores:
        best = Strongest(self.setting, self.statistic, k)
        for scores in self.scores():
            best.add(scores)
        return best.result()
