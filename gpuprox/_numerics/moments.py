"""Summaries of columns that can be taken a chunk of rows at a time, and then added."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace, is_lazy_array

from gpuprox._inputs.arrays import is_traced
from gpuprox._inputs.sharding import device_of
from gpuprox._numerics.exact import difference
from gpuprox._types import Array, Namespace, bool_as_uint8, diagonal_of, sign_of, widest_float


def _is_lazy(array: Array) -> bool:
    return is_lazy_array(array) or is_traced(array)


def _folded(xp: Namespace, reduction: Any, rows: Array) -> Array:
    """A reduction over the rows. Narrow ones are first laid side by side, so that it runs on whole vectors."""
    n, width = rows.shape[-2:]
    if rows.ndim == 2 and width < 128 and n > 1024:
        side_by_side = reduction(xp.reshape(rows[: n - n % 64, :], (-1, 64 * width)), axis=0)
        rows = xp.concat([xp.reshape(side_by_side, (64, width)), rows[n - 64 :, :]])
    return reduction(rows, axis=-2, keepdims=True)


@dataclass(frozen=True)
class Extremes:
    """Each column's least and greatest value, less NaN, as one row. With no values they are inf and −inf."""

    low: Array
    high: Array

    @staticmethod
    def of(xp: Namespace, rows: Array) -> Extremes:
        rows = bool_as_uint8(xp, rows)
        low = _folded(xp, xp.min, rows)
        high = _folded(xp, xp.max, rows)
        if xp.isdtype(rows.dtype, "real floating") and (_is_lazy(low) or bool(xp.any(xp.isnan(low)))):
            low = _folded(xp, xp.min, xp.where(xp.isnan(rows), math.inf, rows))
            high = _folded(xp, xp.max, xp.where(xp.isnan(rows), -math.inf, rows))
        return Extremes(low, high)

    def __add__(self, other: Extremes) -> Extremes:
        xp = array_namespace(self.low)
        return Extremes(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))


@dataclass(frozen=True)
class Moments:
    """The mean is `origin + unit·mean`, and `scatter` sums products of deviations, in units.

    The origin is among the column's values, so a constant column has no scatter and a distant one loses nothing.
    All but a full `scatter` have one row. Missing values are left out: by column, or by whole rows if `full`.
    """

    count: Array
    origin: Array
    unit: Array
    mean: Array
    scatter: Array
    full: bool

    @staticmethod
    def of(xp: Namespace, rows: Array, full: bool, narrow: bool = False) -> Moments:
        """With `narrow`, float32 rows are centred and multiplied in float32."""
        rows = bool_as_uint8(xp, rows)
        if _is_lazy(rows):
            return Moments._of_any(xp, rows, full)
        ordinary = Moments._of_ordinary(xp, rows, full, narrow and rows.dtype == xp.float32)
        return ordinary or Moments._of_any(xp, rows, full)

    @staticmethod
    def _of_ordinary(xp: Namespace, rows: Array, full: bool, narrow: bool) -> Moments | None:
        """In a third of the passes, if no value is missing and no square is out of range."""
        origin = xp.astype(rows[..., :1, :], rows.dtype, copy=True)
        if narrow:  # so near the mean that the rest of it can be taken from the sums
            origin += xp.mean(rows[..., :: 1 + rows.shape[-2] // 64, :] - origin, axis=-2, keepdims=True)
        centred = rows - origin if narrow else difference(xp, rows, origin)
        ones = xp.ones_like(centred[..., :1]).mT
        mean = ones @ centred / rows.shape[-2]
        if not narrow:
            centred -= mean
        scatter = centred.mT @ centred if full else ones @ (centred * centred)
        if narrow:
            scatter -= rows.shape[-2] * (mean.mT * mean if full else mean**2)
        squares = diagonal_of(xp, scatter)[..., None, :] if full else scatter
        limits = xp.finfo(mean.dtype)
        small = squares < float(limits.smallest_normal) ** 0.5
        if not bool(xp.all(squares < float(limits.max) ** 0.5)):
            return None
        if bool(xp.any(small)) and bool(xp.any(small & (centred != 0))):
            return None
        mean, scatter, squares = (xp.astype(a, widest_float(xp, device_of(rows))) for a in (mean, scatter, squares))
        divisor = xp.sqrt(xp.where(small, 1.0, squares))
        scatter = scatter / (divisor.mT * divisor if full else divisor**2)
        count = xp.full_like(mean[..., :1] if full else mean, rows.shape[-2])
        return Moments(count, origin, xp.where(small, 0.0, divisor), mean / divisor, scatter, full)

    @staticmethod
    def _of_any(xp: Namespace, rows: Array, full: bool) -> Moments:
        missing = xp.isnan(rows)
        missing = xp.any(missing, axis=-1, keepdims=True) if full else missing
        if xp.isdtype(rows.dtype, "real floating"):
            origin = xp.max(xp.where(missing, -math.inf, rows), axis=-2, keepdims=True)
            origin = xp.where(origin == -math.inf, 0.0, origin)
        else:
            origin = xp.max(rows, axis=-2, keepdims=True)
        shifted = xp.where(missing, 0.0, difference(xp, rows, origin))
        count = xp.sum(xp.astype(~missing, shifted.dtype), axis=-2, keepdims=True)
        unit = -xp.min(shifted, axis=-2, keepdims=True)
        shifted = shifted / xp.where(unit == 0, 1.0, unit)
        mean = xp.sum(shifted, axis=-2, keepdims=True) / xp.clip(count, min=1)
        centred = xp.where(missing, 0.0, shifted - mean)
        scatter = centred.mT @ centred if full else xp.sum(centred**2, axis=-2, keepdims=True)
        return Moments(count, origin, unit, mean, scatter, full)

    def _products(self, deviations: Array) -> Array:
        return deviations.mT * deviations if self.full else deviations**2

    def __add__(self, other: Moments) -> Moments:
        xp = array_namespace(self.mean)
        count = self.count + other.count
        origin = xp.where(self.count > 0, self.origin, other.origin)
        shift = xp.where(other.count > 0, difference(xp, other.origin, origin), 0.0)
        unit = xp.maximum(xp.maximum(self.unit, other.unit), xp.abs(shift))
        first, second, shift = (size / xp.where(unit == 0, 1.0, unit) for size in (self.unit, other.unit, shift))
        step = shift + other.mean * second - self.mean * first
        share = other.count / xp.clip(count, min=1)
        scatter = self.scatter * self._products(first) + other.scatter * self._products(second)
        scatter = scatter + self._products(step) * (self.count * share)
        return Moments(count, origin, unit, self.mean * first + step * share, scatter, self.full)

    @property
    def centre(self) -> Array:
        return array_namespace(self.mean).astype(self.origin, self.mean.dtype) + self.unit * self.mean

    def centred(self, rows: Array) -> Array:
        return difference(array_namespace(self.mean), rows, self.origin) - self.unit * self.mean

    def covariance(self, ddof: int = 1) -> Array:
        """The variances, or the whole matrix if `full`."""
        return self.scatter / (self.count - ddof) * self._products(self.unit)

    def deviation(self, ddof: int = 1) -> Array:
        xp = array_namespace(self.mean)
        squares = diagonal_of(xp, self.scatter)[..., None, :] if self.full else self.scatter
        return self.unit * xp.sqrt(xp.where(squares == 0, 1.0, squares) / (self.count - ddof)) * sign_of(xp, squares)

    def correlation(self) -> Array:
        """With zeros for a constant column."""
        xp = array_namespace(self.mean)
        squares = diagonal_of(xp, self.scatter)[..., None, :]
        return self.scatter / self._products(xp.sqrt(xp.where(squares == 0, 1.0, squares)))


def column_moments(xp: Namespace, rows: Array) -> Moments:
    return Moments.of(xp, rows, full=False)
