"""Székely's distance correlation, between two variables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuprox._numerics.ranks import sums_below
from gpuprox._types import Array, Namespace
from gpuprox.association import _distance_loops as loops
from gpuprox.association._listed import ListedCorrelation, PairLoop, PairSums
from gpuprox.association._orderings import Side, gather, sum_of_kept
from gpuprox.association._significance import flatness_class
from gpuprox.association._variables import Setting

_WORK_PER_POINT_AND_BIT = 12


class Distances:
    """Owns the sums of the distances between the sorted values of one side, which are 0 where a row is left out."""

    def __init__(self, setting: Setting, side: Side, values: Array) -> None:
        xp = setting.xp
        n = side.row_count(setting)
        places = xp.astype(setting.backend.arange(values.shape[1]), values.dtype)
        before = xp.cumulative_sum(values, axis=1, include_initial=True)
        whole = before[:, -1]
        self.values = values
        self.row_sums = (2 * places - n[:, None]) * values + (whole[:, None] - 2 * before[:, :-1])
        self.total = sum_of_kept(setting, side, self.row_sums)
        squares = 2 * (n * xp.vecdot(values, values) - whole * whole)
        row_squares = sum_of_kept(setting, side, self.row_sums**2)
        self.variance = loops.centred_product(squares, row_squares, self.total, self.total, n)


class DistanceSums(PairSums):
    """The rows, and n² times the squared distance covariance, the distance variance of x and that of y."""

    def loop(self, setting: Setting, n: int) -> PairLoop:
        work = _WORK_PER_POINT_AND_BIT * n * n.bit_length()
        return PairLoop(loops.distance_sums, loops.SUM_COUNT, loops.scratch_size_for(n), work)

    def by_array_code(self, setting: Setting, x: Side, y: Side) -> Sequence[Array]:
        """See `distance_covariance` among the loops."""
        xp, backend = setting.xp, setting.backend
        a = Distances(setting, x, x.sorted_values(backend, around_median=True))
        b = Distances(setting, y, y.sorted_values(backend, around_median=True))
        ranks = gather(xp, x.place, y.order)
        values = gather(xp, a.values, ranks)
        x_sums = gather(xp, a.row_sums, ranks)
        starts = xp.zeros_like(ranks)
        places = starts + backend.arange(ranks.shape[1])
        lower_counts, lower_sums = sums_below(xp, ranks, starts, places, ranks, values)
        to_lower = xp.astype(lower_counts, values.dtype) * values - lower_sums
        earlier_sums = xp.cumulative_sum(values, axis=1) - values
        to_earlier = 2 * to_lower - (xp.astype(places, values.dtype) * values - earlier_sums)
        products = 2 * xp.vecdot(b.values, 2 * to_earlier - x_sums)
        row_products = sum_of_kept(setting, y, x_sums * b.row_sums)
        n = x.row_count(setting)
        return n, loops.centred_product(products, row_products, a.total, b.total, n), a.variance, b.variance

    def finish(self, xp: Namespace, *sums: Array) -> Array:
        _, covariance, x_variance, y_variance = sums
        # Each root is taken of 1 where it is not needed, since its gradient at 0 is infinite.
        is_defined = (x_variance > 0) & (y_variance > 0)
        squared = covariance / xp.sqrt(xp.where(is_defined, x_variance * y_variance, 1.0))
        is_positive = squared > 0
        scores = xp.where(is_positive, xp.sqrt(xp.where(is_positive, squared, 1.0)), 0.0)
        return xp.where(is_defined, xp.clip(scores, max=1), xp.nan)


class DistanceCorrelation(ListedCorrelation):
    requirements = ListedCorrelation.requirements._replace(needs_finite=True)
    reads_only_order = False
    sums = DistanceSums()

    def shape_class(self, scores: np.ndarray) -> int:
        return flatness_class(scores)


DISTANCE = DistanceCorrelation()
