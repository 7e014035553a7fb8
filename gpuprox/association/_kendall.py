"""Kendall's tau-b."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from gpuprox._numerics.ranks import sums_below
from gpuprox._numerics.tails import normal_tail
from gpuprox._types import Array, Namespace
from gpuprox.association import _kendall_loops as loops
from gpuprox.association._listed import ListedCorrelation, PairLoop, PairSums
from gpuprox.association._orderings import Side, gather, sum_of_kept
from gpuprox.association._statistic import AnalyticTest
from gpuprox.association._variables import Columns, Setting

_WORK_PER_POINT_AND_BIT = 3
_MAX_EXACT_ROWS = 33  # as in SciPy


class KendallSums(PairSums):
    """The rows, the concordant less the discordant pairs, and for x and then y the tied pairs and ordered triples."""

    def loop(self, setting: Setting, n: int) -> PairLoop:
        work = _WORK_PER_POINT_AND_BIT * n * n.bit_length()
        return PairLoop(loops.kendall_sums, loops.SUM_COUNT, loops.scratch_size_for(n), work)

    def by_array_code(self, setting: Setting, x: Side, y: Side) -> Sequence[Array]:
        xp = setting.xp
        ranks = gather(xp, y.place, x.order)
        # For each row, those with a smaller x: how many have a smaller y, and how many have no greater y.
        bounds = xp.concat([gather(xp, y.first, ranks), gather(xp, y.end, ranks)], axis=1)
        stops = xp.concat([x.first, x.first], axis=1)
        (counts,) = sums_below(xp, ranks, xp.zeros_like(stops), stops, bounds)
        n = ranks.shape[1]
        sums = [x.row_count(setting), sum_of_kept(setting, x, counts[:, :n] - (x.first - counts[:, n:]))]
        for side in (x, y):
            others = xp.astype(side.end - side.first - 1, setting.widest_float)
            sums += [sum_of_kept(setting, side, others / 2), sum_of_kept(setting, side, others * (others - 1))]
        return sums

    def finish(self, xp: Namespace, *sums: Array) -> Array:
        n, excess, x_pairs, _, y_pairs, _ = sums
        pairs = n * (n - 1) / 2
        return xp.clip(excess / xp.sqrt((pairs - x_pairs) * (pairs - y_pairs)), min=-1, max=1)


class _TestedSums(KendallSums):
    def finish(self, xp: Namespace, *sums: Array) -> Array:
        """Also the parameters of `_p_values`."""
        n, excess, x_pairs, x_triples, y_pairs, y_triples = sums
        pairs = n * (n - 1) / 2
        triples = n * (n - 1) * (n - 2)
        # Kendall's variance under ties, as products that do not cancel.
        of_triples = (triples - x_triples) * (triples - y_triples) / (9 * xp.clip(triples, min=1))
        variance = (pairs - x_pairs) * (pairs - y_pairs) / pairs + of_triples
        fewer = xp.where(x_pairs + y_pairs == 0, (pairs - xp.abs(excess)) / 2, math.nan)
        return xp.stack([super().finish(xp, *sums), xp.abs(excess) / xp.sqrt(variance), n, fewer])


@cache
def _chance_of_few_inversions(n: int) -> np.ndarray:
    """For each number, the chance that a permutation of n has at most that many."""
    chances = np.ones(1)
    for size in range(2, n + 1):
        chances = np.convolve(chances, np.full(size, 1 / size))
    return np.cumsum(chances)


def _p_values(_: np.ndarray, z: np.ndarray, n: np.ndarray, fewer: np.ndarray) -> np.ndarray:
    """Two-sided. `fewer` counts the concordant or the discordant pairs, whichever are fewer, and is NaN with ties."""
    tail = normal_tail(z)
    is_exact = (fewer <= 1) | ((fewer >= 0) & (n <= _MAX_EXACT_ROWS))
    for rows in map(int, np.unique(n[is_exact])):
        chosen = is_exact & (n == rows)
        if rows <= _MAX_EXACT_ROWS:
            tail[chosen] = _chance_of_few_inversions(rows)[fewer[chosen].astype(int)]
        else:
            tail[chosen] = rows ** fewer[chosen] * math.exp(-math.lgamma(rows + 1))
    return np.minimum(2 * tail, 1)


class Kendall(ListedCorrelation):
    sums = KendallSums()

    def analytic_test(self, setting: Setting, x: Columns, y: Columns) -> AnalyticTest:
        return AnalyticTest(partial(self._plan, _TestedSums()), _p_values)


KENDALL = Kendall()
