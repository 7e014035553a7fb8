"""CuPy's array API, with sorts that put NaN last as the other libraries do, and a `clip` that does not block."""

from __future__ import annotations

import math
from typing import Any

from array_api_compat import cupy as xp

from gpuprox._types import Array


def _with_positive_nan(values: Array) -> Array:
    # Up to 14.2, CuPy sorts floats by their bits, so a NaN whose sign bit is set would come first.
    return xp.where(xp.isnan(values), math.nan, values) if values.dtype.kind == "f" else values


def sort(values: Array, /, **options: Any) -> Array:
    return xp.sort(_with_positive_nan(values), **options)


def argsort(values: Array, /, **options: Any) -> Array:
    return xp.argsort(_with_positive_nan(values), **options)


def clip(values: Array, /, min: Any = None, max: Any = None) -> Array:
    """array_api_compat's assigns through masks, and so waits for the GPU."""
    return values.clip(min, max).astype(values.dtype, copy=False)


def __getattr__(name: str) -> Any:
    return getattr(xp, name)
