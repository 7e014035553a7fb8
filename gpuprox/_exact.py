"""Subtraction that loses nothing to a distant origin."""

from __future__ import annotations

from array_api_compat import device

from gpuprox._types import Array, Namespace, widest_float


def difference(xp: Namespace, values: Array, origin: Array) -> Array:
    """values − origin in the widest float: exact for close values, even integers that no float holds."""
    wide = widest_float(xp, device(values))
    if all(xp.isdtype(a.dtype, "integral") and xp.iinfo(a.dtype).bits == 64 for a in (values, origin)):
        high, low = (xp.astype(part(values), wide) - xp.astype(part(origin), wide) for part in (_high, _low))
        return high * 2.0**32 + low
    values = values if xp.isdtype(values.dtype, "real floating") else xp.astype(values, wide)
    return values - xp.astype(origin, wide, copy=False)


def _high(integers: Array) -> Array:
    return integers >> 32


def _low(integers: Array) -> Array:
    return integers & (2**32 - 1)
