"""Mutual information from nearest neighbours, for a pair in which at least one variable is continuous.

Kraskov, Stögbauer and Grassberger's first estimator takes the square around each point that reaches its k-th nearest
neighbour. If x and y hold `a` and `b` other points strictly inside its sides, the point's information is

    ψ(n) + ψ(k) − ψ(a + 1) − ψ(b + 1)

Ross's estimator is the same with labels as y, so far apart that a neighbour always has the point's own label.

With ties, many points may lie on the square's edge. Noise would put them in a random order, and stop at the k-th. We
take the expectation over those orders instead, to second order. With one point on the edge, that is the formula above.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprox._numerics.ranks import count_before, sums_below
from gpuprox._numerics.standardization import nonzero_scale
from gpuprox._types import Array, Namespace
from gpuprox.association import _neighbour_loops as loops
from gpuprox.association._listed import PairLoop, PairSums
from gpuprox.association._orderings import Side, gather, sum_of_kept
from gpuprox.association._tree_loops import TOLERANCE
from gpuprox.association._variables import Setting
from gpuprox.neighbors import knn

_WORK_PER_POINT = 400
_WORK_PER_NEIGHBOUR = 40
_MIN_TOLERANCE_STEPS = 8  # in units of the last place, for a device that has only float32


def _digamma_table(n: int) -> np.ndarray:
    """ψ(m) − ψ(1) at index m, from 1 to n + 1. The constant cancels in every term."""
    return np.concatenate([[0, 0], np.cumsum(1 / np.arange(1, n + 1))])


class _Counts(NamedTuple):
    """For each point, the others that are strictly inside its reach, and those that are inside or on the edge."""

    inside: Array
    within: Array


def _either(xp: Namespace, condition: Array, a: _Counts, b: _Counts) -> _Counts:
    return _Counts(*(xp.where(condition, *fields) for fields in zip(a, b)))


def _terms(setting: Setting, k: Array, square: _Counts, x: _Counts, y: _Counts, n: Array) -> Array:
    """Each point's information.

    The edge is taken to lie across the axis that has the greater share of its points there. Along that axis, the k-th
    neighbour is at a random place between the points that are inside and those that are within.
    """
    xp, backend = setting.xp, setting.backend
    table = xp.asarray(_digamma_table(k.shape[1]), dtype=setting.widest_float, device=backend.device)

    def digamma(whole: Array) -> Array:
        places = xp.clip(xp.astype(whole, backend.index_dtype), min=0, max=k.shape[1] + 1)
        return xp.reshape(xp.take(table, xp.reshape(places, (-1,))), whole.shape)

    x_share = x.inside * y.within
    y_share = y.inside * x.within
    is_x_edge = (x_share < y_share) | ((x_share == y_share) & (x.within <= y.within))
    edge = _either(xp, is_x_edge, x, y)
    other = _either(xp, is_x_edge, y, x)
    inner = edge.inside * xp.minimum(other.inside + 1, other.within) / other.within
    draw = k - square.inside, square.within - square.inside, inner, edge.within
    mean = xp.clip(loops.mean_place(*draw), min=1)
    variance = xp.clip(loops.place_variance(*draw), min=0)
    whole = xp.floor(mean)
    of_edge = digamma(k) - digamma(whole) - loops.digamma_excess(whole, mean, variance)
    return of_edge + (digamma(n) - digamma(other.within + 1))


class _Axis:
    """Owns the coordinates of one side of some pairs. The rows that are left out lie beyond every other's reach."""

    def __init__(self, setting: Setting, side: Side, holds_labels: Array) -> None:
        xp = self._xp = setting.xp
        n = self._n = side.order.shape[1]
        self._zeros = xp.zeros_like(side.order)
        count = side.row_count(setting)
        values = side.sorted_values(setting.backend, around_median=False)
        mean = xp.sum(values, axis=1) / count
        deviation = xp.sqrt(sum_of_kept(setting, side, (values - mean[:, None]) ** 2) / count)
        gap = 4 * math.sqrt(n)  # between labels: twice any range of values with unit variance
        labels = xp.astype(side.first, values.dtype) * gap
        values = xp.where(holds_labels, labels, values / nonzero_scale(xp, deviation)[:, None])
        is_kept = side.kept_places(setting.backend)
        self.is_finite = xp.all(xp.isfinite(values) | ~is_kept, axis=1)
        self.ordered = xp.where(is_kept & self.is_finite[:, None], values, 2 * n * gap)

    def places(self, low: Array, high: Array, is_closed: bool) -> tuple[Array, Array]:
        """Where the values between two bounds start and stop."""
        xp = self._xp

        def before(bounds: Array, or_equal: bool) -> Array:
            return count_before(xp, self.ordered, self._n, bounds, self._n.bit_length(), or_equal, self._zeros)

        start = before(low, or_equal=not is_closed)
        return start, xp.maximum(start, before(high, or_equal=is_closed))


class NeighbourSums(PairSums):
    """The rows that a pair shares, and its information in nats. The masks say which variables hold labels."""

    def __init__(self, neighbors: int, x_are_labels: Array, y_are_labels: Array) -> None:
        self.neighbors = neighbors
        self.x_are_labels = x_are_labels
        self.y_are_labels = y_are_labels

    def loop(self, setting: Setting, n: int) -> PairLoop:
        masks = (setting.backend.contiguous(mask, "int64") for mask in (self.x_are_labels, self.y_are_labels))
        arguments = *masks, self.neighbors, setting.xp.asarray(_digamma_table(n))
        work = (_WORK_PER_POINT + _WORK_PER_NEIGHBOUR * self.neighbors) * n
        return PairLoop(
            loops.neighbour_sums, loops.SUM_COUNT, int(loops.scratch_size_for(n, self.neighbors)), work, arguments
        )

    def by_array_code(self, setting: Setting, x: Side, y: Side) -> Sequence[Array]:
        xp, backend = setting.xp, setting.backend
        shared = x.row_count(setting)
        if x.order.shape[1] <= self.neighbors:
            return shared, shared
        x_holds_labels = xp.take(self.x_are_labels, x.variable)[:, None]
        y_holds_labels = xp.take(self.y_are_labels, y.variable)[:, None]
        label_counts = xp.where(y_holds_labels, gather(xp, y.end - y.first, y.place), self.neighbors + 1)
        label_counts = xp.where(x_holds_labels, gather(xp, x.end - x.first, x.place), label_counts)
        is_usable = (x.place < x.count) & (label_counts > 1)
        x = x.restricted(backend, is_usable)
        y = y.restricted(backend, is_usable)
        k = xp.clip(gather(xp, label_counts, x.order) - 1, min=1, max=self.neighbors)
        x_axis = _Axis(setting, x, x_holds_labels)
        y_axis = _Axis(setting, y, y_holds_labels)
        square, along_x, along_y = self._counts(setting, x_axis, y_axis, gather(xp, y.place, x.order), k)
        n = x.row_count(setting)
        terms = _terms(setting, xp.astype(k, n.dtype), square, along_x, along_y, n[:, None])
        information = sum_of_kept(setting, x, terms) / xp.clip(n, min=1)
        return shared, xp.where(x_axis.is_finite & y_axis.is_finite, information, math.nan)

    def _counts(self, setting: Setting, x: _Axis, y: _Axis, ranks: Array, k: Array) -> list[_Counts]:
        """In each point's square, along x and along y. The points are in order of x, and have these ranks in y."""
        xp = setting.xp
        a = x.ordered
        b = gather(xp, y.ordered, ranks)
        memory = setting.limits.memory if setting.limits.is_memory_given else None
        found = knn(xp.stack([a, b], axis=-1), metric="chebyshev", k=self.neighbors, memory=memory)
        radius = xp.take_along_axis(found.distances, k[..., None] - 1, axis=-1)[..., 0]
        tolerance = max(TOLERANCE.item(), _MIN_TOLERANCE_STEPS * float(xp.finfo(radius.dtype).eps))
        counts = []
        for reach, is_closed in ((radius * (1 - tolerance), False), (radius * (1 + tolerance), True)):
            x_start, x_stop = x.places(a - reach, a + reach, is_closed)
            y_start, y_stop = y.places(b - reach, b + reach, is_closed)
            below_stop, below_start = (sums_below(xp, ranks, x_start, x_stop, bound)[0] for bound in (y_stop, y_start))
            with_itself = below_stop - below_start, x_stop - x_start, y_stop - y_start
            counts.append([xp.astype(xp.clip(count - 1, min=0), radius.dtype) for count in with_itself])
        return [_Counts(*both) for both in zip(*counts)]

    def finish(self, xp: Namespace, *sums: Array) -> Array:
        n, information = sums
        return xp.where(n > self.neighbors, xp.clip(information, min=0), math.nan)
