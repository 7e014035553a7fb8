"""Arithmetic that loses nothing to a distant origin, or to a NaN nearby."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpuprox._inputs.arrays import detached, is_traced, library
from gpuprox._inputs.integers import (
    ROUNDED_INTEGERS,
    exceeds_float64,
    integer_difference,
    may_be_rounded,
    rounding_loss,
)
from gpuprox._inputs.sharding import device_of
from gpuprox._types import Array, Namespace, dtype_name, widest_float


def difference(xp: Namespace, values: Array, origin: Array) -> Array:
    """values − origin in the widest float: exact for close values, even integers that no float holds."""
    wide = widest_float(xp, device_of(values))
    rounds_values, rounds_origin = may_be_rounded(xp, values, wide), may_be_rounded(xp, origin, wide)
    if rounds_values and rounds_origin:
        return integer_difference(xp, values, origin, wide)
    floats = values if xp.isdtype(values.dtype, "real floating") else xp.astype(values, wide)
    result = floats - xp.astype(origin, wide, copy=False)
    if wide == xp.float32 and rounds_values:
        return result + rounding_loss(xp, values, wide)
    if wide == xp.float32 and rounds_origin:
        return result - rounding_loss(xp, origin, wide)
    return result


def around_nan(xp: Namespace, function: Callable[[Array], Array], values: Array) -> Array:
    """An elementwise function, applied so that a NaN does not reach the gradient of what else it reads."""
    missing = xp.isnan(values)
    return xp.where(missing, math.nan, function(xp.where(missing, 0.0, values)))


def _can_read_as_float64(xp: Namespace, rows: Array) -> bool:
    if library(rows) in ("numpy", "cupy"):  # spares small calls the other questions
        return True
    return widest_float(xp, device_of(rows)) != xp.float32 and not is_traced(rows)


def distant_origin(xp: Namespace, rows: Array) -> Array | None:
    """A row to subtract from integers that are too large for the widest float: each column's least value, or None.

    Under `jit`, or with no float64, the values are not read, and the row has 0 for a column that needs no offset.
    """
    if dtype_name(rows) not in ROUNDED_INTEGERS["float32"] or not math.prod(rows.shape):
        return None
    if _can_read_as_float64(xp, rows):
        return xp.min(rows, axis=-2, keepdims=True) if exceeds_float64(xp, rows) else None
    wide = widest_float(xp, device_of(rows))
    if not may_be_rounded(xp, rows, wide):
        return None
    least = xp.min(rows, axis=-2, keepdims=True)
    is_distant = xp.max(xp.abs(xp.astype(rows, wide)), axis=-2, keepdims=True) >= 2 / float(xp.finfo(wide).eps)
    return xp.where(is_distant, least, xp.zeros_like(least))


def harmless_origin(xp: Namespace, rows: Array) -> Array | None:
    """A float32 row that these rows lose nothing by subtracting, or None if there are none.

    It has the least value of each column whose values are within a factor of two, and 0 for the other columns.
    """
    if not math.prod(rows.shape):
        return None
    floats = xp.astype(detached(rows), xp.float32)
    is_finite = xp.isfinite(floats)
    least = xp.min(xp.where(is_finite, floats, math.inf), axis=-2, keepdims=True)
    greatest = xp.max(xp.where(is_finite, floats, -math.inf), axis=-2, keepdims=True)
    is_narrow = greatest - least <= xp.minimum(xp.abs(least), xp.abs(greatest))
    return xp.where(is_narrow & xp.isfinite(least), least, 0.0)
