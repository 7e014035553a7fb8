"""Put attributes on a common scale."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from gpuprox._backends.base import Backend
from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._numerics.binning import sorted_present
from gpuprox._numerics.blocks import map_rows, summarize_rows
from gpuprox._numerics.exact import around_nan, difference
from gpuprox._numerics.moments import Extremes, Moments
from gpuprox._types import Array, dtype_name
from gpuprox.association._variables import Setting
from gpuprox.features._base import Transformer
from gpuprox.features._centre import Centre
from gpuprox.features._finite import check_column_statistic

_MAX_FLOAT32_SPREAD = 1e30  # between this and its reciprocal, float32 arithmetic neither overflows nor underflows


class _Scaler(Transformer):
    """Owns a centre and a divisor for each column. A subclass says how they are fitted."""

    _origin: Array
    _offset: Array
    _divisor: Array
    _fits_float32: bool
    # None, unless a centre is so large that subtracting it could overflow. Then 1/2 for such columns and 1 for the
    # others. The three arrays above are already multiplied by it.
    _prescale: Array | None

    def _scaling_attributes(self, setting: Setting, centre: Centre, divisor: Array) -> dict[str, Any]:
        xp = setting.xp
        origin, offset = centre.normalized(xp)
        if not setting.backend.can_read_values:  # a range that is not finite could not be refused
            divisor = xp.where(xp.isfinite(divisor), divisor, math.nan)
        is_moderate = (divisor > 1 / _MAX_FLOAT32_SPREAD) & (divisor < _MAX_FLOAT32_SPREAD)
        limits = xp.finfo(setting.widest_float)
        is_huge = xp.abs(xp.astype(origin, setting.widest_float)) > float(limits.max) * float(limits.eps) / 8
        prescale = None
        if setting.backend.is_true(xp.any(is_huge)):
            prescale = xp.where(is_huge, 0.5, xp.ones_like(divisor))
            origin, offset, divisor = (array * prescale for array in (origin, offset, divisor))
        return {
            "_origin": origin,
            "_offset": offset,
            "_divisor": divisor,
            "_fits_float32": setting.backend.is_true(xp.all(is_moderate)),
            "_prescale": prescale,
        }

    def _on_backend(self, setting: Setting) -> tuple[Centre, Array, Array | None]:
        """The centre, the divisor and the prescale."""
        to_backend = setting.route.to_backend
        centre = Centre(to_backend(self._origin), to_backend(self._offset))
        prescale = None if self._prescale is None else to_backend(self._prescale)
        return centre, to_backend(self._divisor), prescale

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp = setting.xp
        centre, divisor, prescale = self._on_backend(setting)

        def divide(centred: Array) -> Array:
            return centred / xp.astype(divisor, centred.dtype, copy=False)

        def scale(block: Array) -> Array:
            if prescale is not None:
                block = xp.astype(block, prescale.dtype) * prescale
            centred = centre.subtract_from(xp, block, self._fits_float32)
            scaled = around_nan(xp, divide, centred) if setting.backend.needs_gradients else divide(centred)
            return xp.astype(scaled, getattr(xp, setting.result_dtype), copy=False)

        return map_rows(setting.backend, scale, rows)

    def _inverse_transform(self, setting: Setting, rows: Array) -> Array:
        xp = setting.xp
        centre, divisor, prescale = self._on_backend(setting)
        origin = xp.astype(centre.origin, setting.widest_float)

        def restore(block: Array) -> Array:
            restored = xp.astype(block, setting.widest_float) * divisor + centre.offset + origin
            if prescale is not None:
                restored = restored / prescale
            return xp.astype(restored, getattr(xp, setting.result_dtype))

        return map_rows(setting.backend, restore, rows)

    @on_data_device
    def inverse_transform(self, X: Array) -> Array:
        self._require_fit()
        # A table from `transform` has its names as text, so other names cannot be matched.
        has_text_names = self._schema and all(isinstance(name, str) for name in self._schema.names)
        data = self._read(X, self._schema if has_text_names else None)
        return self._apply(self._inverse_transform, data, self.n_features_in_)


def _divisor_for(setting: Setting, spread: Array) -> Array:
    return setting.xp.where(spread > 0, spread, 1.0)


def _median(backend: Backend, variables: Array) -> Array:
    """Of each row, skipping NaN."""
    xp = backend.xp
    ordered, count = sorted_present(backend, variables)
    lower = xp.take_along_axis(ordered, xp.clip((count - 1) // 2, min=0), axis=-1)
    upper = xp.take_along_axis(ordered, count // 2, axis=-1)
    return lower / 2 + upper / 2


def _median_and_deviation(backend: Backend, variables: Array) -> Array:
    """The median and the median absolute deviation of each row, as two columns."""
    median = _median(backend, variables)
    deviation = _median(backend, backend.xp.abs(variables - median))
    return backend.xp.concat([median, deviation], axis=1)


class Standardizer(_Scaler):
    """Take away each column's mean, and divide by its standard deviation over n − `ddof`.

    If `robust`, use the median and the median absolute deviation. NaN is skipped, and stays. A column with no
    spread is only centred. After `fit` it has `mean_` and `var_`, or `center_` if robust, and `scale_`.

    >>> Standardizer().fit_transform([[1, 5], [3, 5]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """

    def __init__(self, ddof: int = 0, robust: bool = False) -> None:
        self.ddof = ddof
        self.robust = robust

    def _check_parameters(self) -> None:
        count_of(self.ddof, "ddof", 0)

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        return self._fit_median(setting, rows) if self.robust else self._fit_mean(setting, rows)

    def _fit_mean(self, setting: Setting, rows: Array) -> dict[str, Any]:
        xp = setting.xp
        ddof = int(self.ddof)
        moments = summarize_rows(setting.route, partial(Moments.of, full=False), rows)
        spread = xp.where(moments.count > ddof, moments.deviation(ddof), 0.0)
        offset = moments.unit * moments.mean
        check_column_statistic(setting, rows, xp.where(xp.isfinite(offset), spread, offset))
        divisor = _divisor_for(setting, spread)
        return self._scaling_attributes(setting, Centre(moments.origin, offset), divisor) | {
            "mean_": xp.where(moments.count > 0, moments.centre, math.nan)[0, :],
            "var_": spread[0, :] ** 2,
            "scale_": divisor[0, :],
        }

    def _fit_median(self, setting: Setting, rows: Array) -> dict[str, Any]:
        xp = setting.xp
        backend = setting.backend
        if "float" in dtype_name(rows):
            origin = xp.zeros_like(rows[:1, :])
        else:  # integers may be too large for a float
            origin = summarize_rows(setting.route, Extremes.of, rows).low
        variables = backend.transposed(difference(xp, rows, origin))
        statistics = map_rows(backend, partial(_median_and_deviation, backend), variables).mT
        median = xp.where(xp.isnan(statistics[:1, :]), 0.0, statistics[:1, :])
        spread = statistics[1:, :]
        check_column_statistic(setting, rows, xp.where(xp.isnan(spread), median, spread))
        divisor = _divisor_for(setting, spread)
        return self._scaling_attributes(setting, Centre(origin, median), divisor) | {
            "center_": (xp.astype(origin, setting.widest_float) + median)[0, :],
            "scale_": divisor[0, :],
        }


class RangeScaler(_Scaler):
    """Map each column's least and greatest value to 0 and 1. NaN is skipped, and a constant column becomes 0.

    After `fit` it has `data_min_`, `data_max_` and `data_range_`.

    >>> RangeScaler().fit_transform([[1], [2], [5]]).T
    array([[0.  , 0.25, 1.  ]])
    """

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp = setting.xp
        extremes = summarize_rows(setting.route, Extremes.of, rows)
        is_empty = extremes.low > extremes.high
        low = xp.where(is_empty, xp.zeros_like(extremes.low), extremes.low)
        high = xp.where(is_empty, xp.zeros_like(extremes.high), extremes.high)
        spread = difference(xp, high, low)
        check_column_statistic(setting, rows, spread)
        centre = Centre(low, xp.zeros_like(spread))
        return self._scaling_attributes(setting, centre, _divisor_for(setting, spread)) | {
            "data_min_": low[0, :],
            "data_max_": high[0, :],
            "data_range_": spread[0, :],
        }
