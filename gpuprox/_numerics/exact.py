"""Arithmetic that loses nothing to a distant origin, or to a NaN nearby."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpuprox._inputs.integers import exceeds_float64, integer_difference, may_be_rounded
from gpuprox._inputs.sharding import device_of
from gpuprox._types import Array, Namespace, widest_float


def difference(xp: Namespace, values: Array, origin: Array) -> Array:
    """values − origin in the widest float: exact for close values, even integers that no float holds."""
    wide = widest_float(xp, device_of(values))
    if may_be_rounded(xp, values, wide) and may_be_rounded(xp, origin, wide):
        return integer_difference(xp, values, origin, wide)
    values = values if xp.isdtype(values.dtype, "real floating") else xp.astype(values, wide)
    return values - xp.astype(origin, wide, copy=False)


def around_nan(xp: Namespace, function: Callable[[Array], Array], values: Array) -> Array:
    """An elementwise function, applied so that a NaN does not reach the gradient of what else it reads."""
    missing = xp.isnan(values)
    return xp.where(missing, math.nan, function(xp.where(missing, 0.0, values)))


def distant_origin(xp: Namespace, rows: Array) -> Array | None:
    """A row to subtract from integers that are too large for float64: each column's least value. Else None."""
    return xp.min(rows, axis=-2, keepdims=True) if exceeds_float64(xp, rows) else None
