"""Chatterjee's xi."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from gpuprox._numerics.tails import normal_tail
from gpuprox._types import Array, Namespace
from gpuprox.association import _xi_loops as loops
from gpuprox.association._distance import Distances
from gpuprox.association._listed import ListedCorrelation, PairLoop, PairSums
from gpuprox.association._orderings import Side, gather, sum_of_kept
from gpuprox.association._statistic import AnalyticTest
from gpuprox.association._variables import Columns, Setting

_WORK_PER_POINT = 8


class XiSums(PairSums):
    """The rows, the jumps in the rank of y, the spread of those ranks and, for a test, their distance variance.

    The spread is 0 if either variable is constant.
    """

    def __init__(self, is_tested: bool) -> None:
        self.is_tested = is_tested

    def loop(self, setting: Setting, n: int) -> PairLoop:
        is_tested = int(self.is_tested)
        return PairLoop(loops.xi_sums, loops.SUM_COUNT, 2 * n * is_tested, _WORK_PER_POINT * n, [is_tested])

    def by_array_code(self, setting: Setting, x: Side, y: Side) -> Sequence[Array]:
        xp = setting.xp
        n = x.row_count(setting)
        ranks = gather(xp, y.end, gather(xp, y.place, x.order))
        jumps = sum_of_kept(setting, x, xp.abs(xp.diff(ranks, axis=1, prepend=ranks[:, :1])))
        below = xp.astype(y.first, setting.widest_float)
        spread = sum_of_kept(setting, y, below * (n[:, None] - below))
        spread = xp.where(x.end[:, 0] == x.count[:, 0], 0.0, spread)
        variance = xp.zeros_like(n)
        if self.is_tested:
            centred = xp.where(y.kept_places(setting.backend), y.end - gather(xp, y.end, y.count // 2), 0)
            variance = Distances(setting, y, xp.astype(centred, setting.widest_float)).variance
        return n, jumps, spread, variance

    def finish(self, xp: Namespace, *sums: Array) -> Array:
        n, jumps, spread, variance = sums
        xi = xp.where(spread > 0, 1 - n * jumps / (2 * spread), math.nan)
        if not self.is_tested:
            return xi
        # Chatterjee's variance is a distance variance of the ranks. In that form it does not cancel under heavy ties.
        deviation = xp.sqrt(n * variance) / (2 * spread)
        return xp.stack([xi, xi / deviation])


class Xi(ListedCorrelation):
    is_symmetric = False
    is_directed = True
    shuffles_ties = True
    sums = XiSums(is_tested=False)

    def analytic_test(self, setting: Setting, x: Columns, y: Columns) -> AnalyticTest:
        return AnalyticTest(partial(self._plan, XiSums(is_tested=True)), lambda _, z: normal_tail(z))


XI = Xi()
