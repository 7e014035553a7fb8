"""Cut continuous attributes into bins."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Literal

from gpuprox._inputs.arrays import count_of
from gpuprox._messages import one_of
from gpuprox._numerics.binning import bin_numbers, cuts_at, frequency_cuts
from gpuprox._numerics.blocks import map_rows, summarize_rows
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.moments import Extremes
from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, dtype_name
from gpuprox.association._partitions import column_costs
from gpuprox.association._variables import Setting
from gpuprox.features._base import Transformer
from gpuprox.features._scaling import refuse_infinite
from gpuprox.features._targets import read_classes

_CANDIDATES = 128  # edges of each kind, among which the best k-means partition is found before it is refined
_MOST_REFINEMENTS = 300


def _group_edges(setting: Setting, ordered: Array) -> Array:
    """0, each place where the value changes, and the length."""
    starts = setting.xp.nonzero(run_starts(setting.xp, ordered))[0]
    return setting.xp.concat([starts, setting.xp.full_like(starts[:1], ordered.shape[0])])


def _kmeans_edges(setting: Setting, ordered: Array, bins: int) -> Array:
    xp, backend, edges = setting.xp, setting.backend, _group_edges(setting, ordered)
    if edges.shape[0] <= bins + 1:
        return edges
    values = difference(xp, ordered, ordered[ordered.shape[0] // 2 :][:1])
    values = values / xp.max(xp.abs(values))
    sums, count = xp.cumulative_sum(values, include_initial=True), max(_CANDIDATES, 2 * bins)
    if edges.shape[0] > 3 * count:  # at equal steps of rank and of value, and at the widest gaps
        even = xp.searchsorted(
            values, xp.linspace(float(values[0]), float(values[-1]), count, dtype=values.dtype, device=backend.device)
        )
        gaps = 1 + xp.argsort(values[1:] - values[:-1], stable=False)[-count:]
        edges = xp.sort(xp.unique_values(xp.concat([edges[:: edges.shape[0] // count], even, gaps, edges[-1:]])))
    sizes = xp.astype(edges - edges[:, None], values.dtype)
    totals = xp.take(sums, edges) - xp.take(sums, edges)[:, None]
    # The scatter within bins is least where Σ total²/size is greatest.
    gains = xp.where(sizes > 0, totals**2 / sizes, -math.inf)
    best, path = [gains[0, :]], [edges.shape[0] - 1]
    for _ in range(bins - 2):
        best.append(xp.max(best[-1][:, None] + gains, axis=0))
    for before in reversed(best):
        path.append(int(xp.argmax(before + gains[:, path[-1]])))
    edges = xp.take(edges, xp.asarray([0, *reversed(path)], device=backend.device))
    for _ in range(_MOST_REFINEMENTS):
        means = xp.diff(xp.take(sums, edges)) / xp.astype(xp.diff(edges), values.dtype)
        moved = xp.concat([edges[:1], xp.searchsorted(values, (means[1:] + means[:-1]) / 2, side="right"), edges[-1:]])
        if bool(xp.all(moved == edges)) or bool(xp.any(xp.diff(moved) == 0)):
            break
        edges = moved
    return edges


def _entropy_edges(setting: Setting, ordered: Array, labels: Array, classes: int) -> tuple[Array, Array]:
    """Fayyad and Irani's splits, and the class entropy of each bin in bits."""
    xp, edges = setting.xp, _group_edges(setting, ordered)
    points = xp.astype(
        labels[:, None] == xp.arange(classes, dtype=labels.dtype, device=setting.backend.device), setting.widest_float
    )
    counts = xp.take(xp.cumulative_sum(points, axis=0, include_initial=True), edges, axis=0)

    def described(first: int, last: int) -> tuple[float, int, float]:
        """The size, number of classes and entropy of a range of groups."""
        inside = counts[last, :] - counts[first, :]
        size = float(xp.sum(inside))
        cost = float(column_costs(xp, counts[first, :], counts[last, :]))
        return size, int(xp.count_nonzero(inside)), max(0.0, cost) / size / math.log(2)

    kept, waiting = [0], [(0, edges.shape[0] - 1)]
    while waiting:
        first, last = waiting.pop()
        if last - first > 1:
            inner, (n, k, whole) = counts[first + 1 : last, :], described(first, last)
            costs = column_costs(xp, counts[first, :], inner) + column_costs(xp, inner, counts[last, :])
            cut = first + 1 + int(xp.argmax(xp.astype(costs <= xp.min(costs) + 1e-13 * n, xp.int8)))
            sides = described(first, cut), described(cut, last)
            gain = whole - sum(size * entropy for size, _, entropy in sides) / n
            price = math.log2(n - 1) + math.log2(3**k - 2) - k * whole + sum(own * entropy for _, own, entropy in sides)
            if k > 1 and gain > price / n:
                waiting += [(cut, last), (first, cut)]
                continue
        kept.append(last)
    entropies = xp.asarray(
        [described(*span)[2] for span in pairwise(kept)], dtype=setting.widest_float, device=setting.backend.device
    )
    return xp.take(edges, xp.asarray(kept, device=setting.backend.device)), entropies


class Discretizer(Transformer):
    """Replace each value by the number of its bin. A value equal to a cut is in the lower bin, and NaN stays.

    Args:
        method: "frequency" or "width" for bins that are equal in that, "kmeans" for the least scatter within bins,
            or "entropy" to split by the classes `y` for as long as Fayyad and Irani's rule allows.
        bins: The most bins. Equal values are never parted, so there may be fewer. "entropy" finds its own number.

    After `fit`, `cuts_` has each column's ascending cuts and, for "entropy", `entropies_` its bins' entropies in bits.

    >>> Discretizer(bins=2).fit([[2]] * 7 + [[6], [9]]).cuts_
    [array([4.])]
    """

    _table: Array
    _origins: list[Array]

    def __init__(self, method: Literal["frequency", "width", "kmeans", "entropy"] = "frequency", bins: int = 5) -> None:
        self.method, self.bins = method, bins

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        one_of("method", self.method, ("frequency", "width", "kmeans", "entropy"))
        xp, backend, bins, fitted = setting.xp, setting.backend, count_of(self.bins, "bins", 2), {}
        if not backend.can_read_values:
            raise TypeError("Discretizer cannot be fitted under jit, since its number of cuts depends on the values")
        origin = distant_origin(xp, rows)
        rows = rows if origin is None else difference(xp, rows, origin)
        if self.method in ("width", "kmeans"):
            extremes = summarize_rows(setting.route, Extremes.of, rows)
            low, high = (xp.astype(end, setting.widest_float).mT for end in (extremes.low, extremes.high))
            refuse_infinite(setting, xp.where(low > high, 0.0, high / 2 - low / 2).mT)
        if self.method == "frequency":
            table = map_rows(backend, lambda part: frequency_cuts(backend, part, bins), backend.transposed(rows))
        elif self.method == "width":
            table = low + (high / bins - low / bins) * xp.astype(backend.arange(1, bins), setting.widest_float)
            distinct = run_starts(xp, table) & (table < high)
            table = xp.sort(xp.where(distinct, table, math.inf), axis=-1)
        else:
            target = read_classes(setting, y, rows.shape[0]) if self.method == "entropy" else None
            columns = backend.transposed(rows)
            found = list(
                backend.map(
                    lambda k: self._column(setting, columns[k, :], target), range(rows.shape[1]), setting.limits
                )
            )
            most = max(own.shape[0] for own, _ in found)
            padding = xp.full(most, math.inf, dtype=setting.widest_float, device=backend.device)
            table = xp.stack([xp.concat([own, padding])[:most] for own, _ in found])
            fitted = {"entropies_": [own for _, own in found]} if target else {}
        shown = table if origin is None else table + xp.astype(origin, table.dtype).mT
        cuts = [shown[k, :][shown[k, :] < math.inf] for k in range(table.shape[0])]
        return fitted | {"_table": table, "_origins": [] if origin is None else [origin], "cuts_": cuts}

    def _column(self, setting: Setting, values: Array, target: tuple[Array, int] | None) -> tuple[Array, Array]:
        xp, present = setting.xp, ~setting.xp.isnan(values)
        values, entropies = values[present], None
        if not values.shape[0]:
            return (xp.astype(values, setting.widest_float),) * 2
        ordered = xp.sort(values, stable=False)
        if target:
            labels = xp.take(target[0][present], xp.argsort(values, stable=False))
            edges, entropies = _entropy_edges(setting, ordered, labels, target[1])
        else:
            edges = _kmeans_edges(setting, ordered, self.bins)
        return cuts_at(setting.backend, ordered[None, :], edges[1:-1][None, :], edges[-1])[0, :], entropies

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp, table = setting.xp, setting.route.to_backend(self._table)

        def numbers(part: Array) -> Array:
            for origin in self._origins:
                part = difference(xp, part, setting.route.to_backend(origin))
            found = xp.astype(bin_numbers(setting.backend, part, table), getattr(xp, setting.result_dtype))
            has_gaps = "float" in dtype_name(part) and (
                not setting.backend.can_read_values or bool(xp.any(xp.isnan(part)))
            )
            return xp.where(xp.isnan(part), math.nan, found) if has_gaps else found

        return map_rows(setting.backend, numbers, rows)
