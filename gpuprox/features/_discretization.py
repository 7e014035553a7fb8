"""Cut continuous attributes into bins."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

from gpuprox._inputs.arrays import count_of
from gpuprox._inputs.door import Data
from gpuprox._messages import one_of
from gpuprox._numerics.binning import bin_numbers, cuts_at, frequency_cuts
from gpuprox._numerics.blocks import map_rows, summarize_rows
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.moments import Extremes
from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, dtype_name
from gpuprox.association._variables import Setting
from gpuprox.features._base import Transformer
from gpuprox.features._entropy_bins import entropy_edges
from gpuprox.features._finite import check_column_statistic
from gpuprox.features._kmeans_bins import kmeans_edges
from gpuprox.features._targets import Target, check_target_order, read_target


def _finite_extremes(setting: Setting, rows: Array) -> tuple[Array, Array]:
    """Each column's least and greatest value, as rows. Raises if a column holds inf."""
    xp = setting.xp
    extremes = summarize_rows(setting.route, Extremes.of, rows)
    low = xp.astype(extremes.low, setting.widest_float)
    high = xp.astype(extremes.high, setting.widest_float)
    check_column_statistic(setting, rows, xp.where(low > high, 0.0, high / 2 - low / 2))
    return low, high


def _equal_width_cuts(setting: Setting, rows: Array, bins: int) -> Array:
    xp = setting.xp
    low, high = (extreme.mT for extreme in _finite_extremes(setting, rows))
    bin_width = high / bins - low / bins
    steps = xp.astype(setting.backend.arange(1, bins), setting.widest_float)
    cuts = low + bin_width * steps
    cuts = xp.where(xp.isinf(cuts), high - bin_width * (bins - steps), cuts)  # where the range overflows
    is_useful = run_starts(xp, cuts) & (cuts < high)
    return xp.sort(xp.where(is_useful, cuts, math.inf), axis=-1)


def _run_edges(setting: Setting, ordered: Array) -> Array:
    """0, each position where the sorted value changes, and the length. A bin may end only at one of these."""
    xp = setting.xp
    starts = xp.nonzero(run_starts(xp, ordered))[0]
    return xp.concat([starts, xp.full_like(starts[:1], ordered.shape[0])])


def _cuts_between(setting: Setting, ordered: Array, edges: Array) -> Array:
    return cuts_at(setting.backend, ordered[None, :], edges[1:-1][None, :], edges[-1])[0, :]


def _kmeans_cuts(setting: Setting, bins: int, values: Array) -> Array:
    xp = setting.xp
    ordered = xp.sort(values[~xp.isnan(values)], stable=False)
    if not ordered.shape[0]:
        return xp.astype(ordered, setting.widest_float)
    edges = kmeans_edges(setting.backend, ordered, _run_edges(setting, ordered), bins)
    return _cuts_between(setting, ordered, edges)


def _entropy_cuts(setting: Setting, target: Target, values: Array) -> tuple[Array, Array]:
    """The cuts of one column, and the class entropy of each bin."""
    xp = setting.xp
    is_present = ~xp.isnan(values)
    values = values[is_present]
    if not values.shape[0]:
        empty = xp.astype(values, setting.widest_float)
        return empty, empty
    order = xp.argsort(values, stable=False)
    ordered = xp.take(values, order)
    labels = xp.take(target.values[is_present], order)
    edges, entropies = entropy_edges(setting.backend, labels, target.require_classes(), _run_edges(setting, ordered))
    return _cuts_between(setting, ordered, edges), entropies


def _map_columns(setting: Setting, function: Any, rows: Array) -> list[Any]:
    variables = setting.backend.transposed(rows)
    return list(setting.backend.map(lambda k: function(variables[k, :]), range(rows.shape[1]), setting.limits))


def _padded(setting: Setting, cuts: list[Array]) -> Array:
    xp = setting.xp
    length = max(column_cuts.shape[0] for column_cuts in cuts)
    padding = xp.full(length, math.inf, dtype=setting.widest_float, device=setting.backend.device)
    return xp.stack([xp.concat([column_cuts, padding])[:length] for column_cuts in cuts])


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

    _padded_cuts: Array  # a row for each column, from the origin and padded with inf
    _origin: Array | None  # of integers that are too large for float64

    def __init__(self, method: Literal["frequency", "width", "kmeans", "entropy"] = "frequency", bins: int = 5) -> None:
        self.method = method
        self.bins = bins

    def _check_parameters(self) -> None:
        one_of("method", self.method, ("frequency", "width", "kmeans", "entropy"))
        count_of(self.bins, "bins", 2)

    def _fit_data(self, data: Data, y: Array | None) -> None:
        if self.method == "entropy":
            check_target_order(data, y)
        super()._fit_data(data, y)

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp = setting.xp
        backend = setting.backend
        bins = int(self.bins)
        if not backend.can_read_values:
            raise TypeError(
                "Discretizer cannot be fitted under jit, since its number of cuts depends on the values: "
                "fit it outside, and call only transform inside"
            )
        origin = distant_origin(xp, rows)
        if origin is not None:
            rows = difference(xp, rows, origin)

        attributes: dict[str, Any] = {"_origin": origin}
        if self.method == "frequency":
            cuts = map_rows(backend, lambda block: frequency_cuts(backend, block, bins), backend.transposed(rows))
        elif self.method == "width":
            cuts = _equal_width_cuts(setting, rows, bins)
        elif self.method == "kmeans":
            _finite_extremes(setting, rows)
            cuts = _padded(setting, _map_columns(setting, partial(_kmeans_cuts, setting, bins), rows))
        else:
            target = read_target(setting, y, rows.shape[0])
            target.require_classes()
            results = _map_columns(setting, partial(_entropy_cuts, setting, target), rows)
            cuts = _padded(setting, [column_cuts for column_cuts, _ in results])
            attributes["entropies_"] = [entropies for _, entropies in results]

        attributes["_padded_cuts"] = cuts
        if origin is not None:
            cuts = cuts + xp.astype(origin, cuts.dtype).mT
        attributes["cuts_"] = [cuts[k, :][cuts[k, :] < math.inf] for k in range(cuts.shape[0])]
        return attributes

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp = setting.xp
        cuts = setting.route.to_backend(self._padded_cuts)
        origin = None if self._origin is None else setting.route.to_backend(self._origin)

        def binned(block: Array) -> Array:
            if origin is not None:
                block = difference(xp, block, origin)
            numbers = xp.astype(bin_numbers(setting.backend, block, cuts), getattr(xp, setting.result_dtype))
            if "float" in dtype_name(block) and setting.backend.may_be_true(xp.any(xp.isnan(block))):
                return xp.where(xp.isnan(block), math.nan, numbers)
            return numbers

        return map_rows(setting.backend, binned, rows)
