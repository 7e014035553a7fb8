"""Put attributes on a common scale."""

from __future__ import annotations

import math
from typing import Any

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._messages import columns_where
from gpuprox._numerics.binning import sorted_present
from gpuprox._numerics.blocks import map_rows, summarize_rows
from gpuprox._numerics.exact import around_nan, difference
from gpuprox._numerics.moments import Extremes, Moments
from gpuprox._types import Array, dtype_name
from gpuprox.association._linear import column_moments
from gpuprox.association._variables import Setting
from gpuprox.features._base import Transformer


def centre_of(setting: Setting, origin: Array, offset: Array) -> dict[str, Array]:
    """A centre as the nearest value of the data's own dtype, and what is left over."""
    xp = setting.xp
    if dtype_name(origin) in ("float32", "float64"):
        nearest = xp.astype(origin + offset, origin.dtype)
        origin, offset = nearest, offset - difference(xp, nearest, origin)
    return {"_origin": origin, "_offset": offset}


def centring(setting: Setting, fitted: Any, rows: Array, narrow: bool = True) -> Any:
    """A function that takes the centre from rows like these: in float32 if that is exact, else in the widest."""
    xp = setting.xp
    origin = setting.route.to_backend(fitted._origin)
    offset = setting.route.to_backend(fitted._offset)
    if narrow and rows.dtype == origin.dtype == xp.float32:
        rest = xp.astype(offset, xp.float32)
        return lambda part: (part - origin) - rest
    return lambda part: difference(xp, part, origin) - offset


def refuse_infinite(setting: Setting, sizes: Array) -> None:
    if setting.backend.can_read_values and bool(setting.xp.any(bad := ~setting.xp.isfinite(sizes))):
        raise ValueError(f"X must be finite, but inf is in {columns_where(setting.xp, bad, setting.names)}")


class _Scaler(Transformer):
    _origin: Array
    _offset: Array
    _divisor: Array
    _narrow: bool

    def _scaled(self, setting: Setting, origin: Array, offset: Array, spread: Array) -> dict[str, Any]:
        divisor = setting.xp.where(spread > 0, spread, 1.0)
        ordinary = setting.backend.can_read_values and bool(setting.xp.all((divisor > 1e-30) & (divisor < 1e30)))
        return centre_of(setting, origin, offset) | {"_divisor": divisor, "_narrow": ordinary}

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp = setting.xp
        real = getattr(setting.xp, setting.result_dtype)
        centred = centring(setting, self, rows, self._narrow)
        divisor = xp.astype(setting.route.to_backend(self._divisor), centred(rows[:0, :]).dtype)

        def scaled(part: Array) -> Array:
            result = (
                around_nan(xp, lambda a: a / divisor, centred(part))
                if setting.backend.needs_gradients
                else centred(part) / divisor
            )
            return xp.astype(result, real, copy=False)

        return map_rows(setting.backend, scaled, rows)

    @on_data_device
    def inverse_transform(self, X: Array) -> Array:
        def restore(setting: Setting, rows: Array) -> Array:
            xp = setting.xp
            origin, offset, divisor = map(setting.route.to_backend, (self._origin, self._offset, self._divisor))
            origin, real = xp.astype(origin, setting.widest_float), getattr(xp, setting.result_dtype)
            return map_rows(
                setting.backend,
                lambda part: xp.astype(xp.astype(part, setting.widest_float) * divisor + offset + origin, real),
                rows,
            )

        return self._apply(restore, X, inverse=True)


def _medians(setting: Setting, rows: Array) -> Array:
    """The median and the median absolute deviation of each row, as columns."""
    xp = setting.xp

    def median(values: Array) -> Array:
        ordered, n = sorted_present(setting.backend, values)
        below, above = (xp.take_along_axis(ordered, xp.clip(k // 2, min=0), axis=-1) for k in (n - 1, n))
        return below / 2 + above / 2

    middle = median(rows)
    return xp.concat([middle, median(xp.abs(rows - middle))], axis=1)


class Standardizer(_Scaler):
    """Take away each column's mean, and divide by its standard deviation over n − `ddof`.

    If `robust`, use the median and the median absolute deviation. NaN is skipped, and stays. A column with no
    spread is only centred. After `fit` it has `mean_` and `var_`, or `center_` if robust, and `scale_`.

    >>> Standardizer().fit_transform([[1, 5], [3, 5]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """

    def __init__(self, ddof: int = 0, robust: bool = False) -> None:
        self.ddof, self.robust = ddof, robust

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp, ddof = setting.xp, count_of(self.ddof, "ddof", 0)
        if self.robust:
            origin = (
                xp.zeros_like(rows[:1, :])
                if "float" in dtype_name(rows)
                else summarize_rows(setting.route, Extremes.of, rows).low
            )
            both = map_rows(
                setting.backend,
                lambda part: _medians(setting, part),
                setting.backend.transposed(difference(xp, rows, origin)),
            )
            offset, spread = xp.where(xp.isnan(both[:, :1]), 0.0, both[:, :1]).mT, both[:, 1:].mT
            refuse_infinite(setting, xp.where(xp.isnan(spread), offset, spread))
            shown = {"center_": xp.astype(origin, setting.widest_float) + offset}
        else:
            moments: Moments = summarize_rows(setting.route, column_moments, rows)
            refuse_infinite(setting, moments.mean)
            origin, offset = moments.origin, moments.unit * moments.mean
            spread = xp.where(moments.count > ddof, moments.deviation(ddof), 0.0)
            shown = {"mean_": xp.where(moments.count > 0, moments.centre, math.nan), "var_": spread**2}
        fitted = self._scaled(setting, origin, offset, spread)
        return fitted | {name: value[0, :] for name, value in (shown | {"scale_": fitted["_divisor"]}).items()}


class RangeScaler(_Scaler):
    """Map each column's least and greatest value to 0 and 1. NaN is skipped, and a constant column becomes 0.

    After `fit` it has `data_min_`, `data_max_` and `data_range_`.

    >>> RangeScaler().fit_transform([[1], [2], [5]]).T
    array([[0.  , 0.25, 1.  ]])
    """

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp, extremes = setting.xp, summarize_rows(setting.route, Extremes.of, rows)
        empty = extremes.low > extremes.high
        low, high = (xp.where(empty, xp.zeros_like(end), end) for end in (extremes.low, extremes.high))
        spread = difference(xp, high, low)
        refuse_infinite(setting, spread)
        shown = {"data_min_": low[0, :], "data_max_": high[0, :], "data_range_": spread[0, :]}
        return self._scaled(setting, low, xp.zeros_like(spread), spread) | shown
