"""NumPy's functions of traced vectors, each written with simpler ones that NumPy hands back to the tracer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuprox._compiler.trace import refuse


def _sum(x: Any) -> Any:
    return x.reduced("sum", 0)


def _max(x: Any) -> Any:
    if x.is_boolean:
        return _any(x)
    largest = x.reduced("max", -math.inf)
    return np.where(x.size == 0, math.nan, largest) if x.may_be_empty else largest


def _min(x: Any) -> Any:
    return _all(x) if x.is_boolean else -_max(-x)


def _any(x: Any) -> Any:
    return _sum(x != 0) > 0


def _all(x: Any) -> Any:
    return _sum(x == 0) == 0


def _mean(x: Any) -> Any:
    return _sum(x) / x.size


def _variance(x: Any, *, ddof: float = 0) -> Any:
    return _sum(np.square(x - _mean(x))) / np.maximum(x.size - ddof, 0)


def _deviation(x: Any, *, ddof: float = 0) -> Any:
    return np.sqrt(_variance(x, ddof=ddof))


def _average(x: Any, *, weights: Any = None) -> Any:
    return _mean(x) if weights is None else _sum(x * weights) / np.sum(weights)


def _dot(a: Any, b: Any) -> Any:
    product = np.multiply(a, b)
    if not (np.ndim(a) and np.ndim(b)):
        return product
    return _any(product) if product.is_boolean else _sum(product)


def _norm(x: Any, ord: float | None = None) -> Any:
    if ord is None or ord == 2:
        return np.sqrt(_sum(np.square(x)))
    if ord == 0:
        return _sum(x != 0)
    if abs(ord) == math.inf:
        return _max(abs(x)) if ord > 0 else _min(abs(x))
    return _sum(abs(x) ** ord) ** (1 / ord)


def _skipping_nan(reduction: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: reduction(x[~np.isnan(x)] if x.ndim else x)


def _clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    for limit, bound in ((np.maximum, min), (np.maximum, a_min), (np.minimum, max), (np.minimum, a_max)):
        if bound is not None:
            x = limit(x, bound)
    return x


def _ignoring_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(a != a, b, np.where(b != b, a, choose(a, b)))


def _round(x: Any, decimals: int = 0) -> Any:
    return np.rint(x * 10.0**decimals) / 10.0**decimals


def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf)) | (a == b)


def _log_add_exp(a: Any, b: Any) -> Any:
    gap = np.where(a == b, 0, abs(a - b))  # equal infinities have no difference
    return np.maximum(a, b) + np.log1p(np.exp(-gap))


def _nan_to_num(x: Any, *, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Any:
    # NumPy's default is the largest number of the dtype, which is not known yet. An infinity stays as it is.
    if posinf is not None:
        x = np.where(x == math.inf, posinf, x)
    if neginf is not None:
        x = np.where(x == -math.inf, neginf, x)
    return np.where(np.isnan(x), nan, x)


def _astype(x: Any, dtype: Any) -> Any:
    match np.dtype(dtype).kind:
        case "b":
            return x != 0
        case "f":
            return x * 1
        case "i":
            return np.trunc(x)
    refuse(f"a cast to {np.dtype(dtype)}", "cast to bool, int or float")


def _full_like(x: Any, value: float) -> Any:
    filled = np.where(x == 0, value, value)
    return filled != 0 if x.is_boolean else filled


# These take `axis`, which can only name the one that a vector has.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "add.reduce"), _sum),
    **dict.fromkeys(("max", "amax", "maximum.reduce"), _max),
    **dict.fromkeys(("min", "amin", "minimum.reduce"), _min),
    "any": _any,
    "all": _all,
    "count_nonzero": lambda x: _sum(x != 0),
    "ptp": lambda x: _max(x) - _min(x),
    "mean": _mean,
    "average": _average,
    "var": _variance,
    "std": _deviation,
    "linalg.norm": _norm,
    "linalg.vector_norm": _norm,
    "nansum": _skipping_nan(_sum),
    "nanmean": _skipping_nan(_mean),
    "nanmax": _skipping_nan(_max),
    "nanmin": _skipping_nan(_min),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    **dict.fromkeys(("dot", "vdot", "inner", "matmul", "vecdot"), _dot),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("round", "around"), _round),
    "clip": _clip,
    "fmax": _ignoring_nan(np.maximum),
    "fmin": _ignoring_nan(np.minimum),
    "floor_divide": lambda a, b: np.floor(a / b),
    "remainder": lambda a, b: a - b * np.floor(a / b),
    "fmod": lambda a, b: a - b * np.trunc(a / b),
    "exp2": lambda x: 2.0**x,
    "cbrt": lambda x: np.copysign(abs(x) ** (1 / 3), x),
    "logaddexp": _log_add_exp,
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "isclose": _is_close,
    "nan_to_num": _nan_to_num,
    "astype": _astype,
    "zeros_like": lambda x: _full_like(x, 0),
    "ones_like": lambda x: _full_like(x, 1),
    "ndim": lambda x: x.ndim,
    "shape": lambda x: x.shape,
    "size": lambda x: x.size,
}
