"""Turn proximities into other proximities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, ParamSpec

import numpy as np
from array_api_compat import array_namespace, device, is_lazy_array

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_table, number_of
from gpuprox._inputs.conversion import as_array
from gpuprox._inputs.door import read_data
from gpuprox._messages import one_of
from gpuprox._numerics.exact import around_nan
from gpuprox._types import Array, Namespace, result_dtype, widest_float

Given = ParamSpec("Given")


def as_reals(value: Any, argument: str) -> tuple[Namespace, Array]:
    array = read_data(value, argument, vector="keep").array
    xp = array_namespace(array)
    real = xp.float32 if result_dtype((array,)) == "float32" else widest_float(xp, device(array))
    return xp, xp.astype(array, real, copy=False)


def as_square(value: Any, argument: str) -> tuple[Namespace, Array]:
    xp, array = as_reals(value, argument)
    if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
        raise ValueError(
            f"{argument} must be a square matrix, got shape {tuple(array.shape)}: for pdist, use squareform"
        )
    return xp, array


def _within(xp: Namespace, values: Array, low: float, high: float, message: str) -> Array:
    slack = 16 * float(xp.finfo(values.dtype).eps)
    if is_lazy_array(values):
        return xp.where((values < low - slack) | (values > high + slack), math.nan, values)
    if (low > -math.inf and bool(xp.any(values < low - slack))) or (
        high < math.inf and bool(xp.any(values > high + slack))
    ):
        raise ValueError(message)
    return values


def _like(table: Any, result: Array) -> Array:
    """A table's result has its labels."""
    if not is_table(table):
        return result
    from gpuprox._inputs.result_tables import labelled

    return labelled(table, result, getattr(table, "index", None), read_data(table, "P").schema.names)  # type: ignore[union-attr]


def _keeps_labels(function: Callable[Given, Array]) -> Callable[Given, Array]:
    @wraps(function)
    def labelling(*arguments: Given.args, **named: Given.kwargs) -> Array:
        first = arguments[0] if arguments else next(iter(map(named.get, named.keys() & set("PDS"))), None)
        return _like(first, function(*arguments, **named))

    return labelling


def _aligned(parts: Sequence[Any]) -> list[Any]:
    """Tables with their columns, and in pandas their rows, in the order of the first."""
    if not (parts and all(map(is_table, parts))):
        return list(parts)
    schema, index = read_data(parts[0], "similarities").schema, getattr(parts[0], "index", None)
    same_rows = [
        index is not None and index.is_unique and set(getattr(part, "index", ())) == set(index) for part in parts
    ]
    return [
        read_data(part.loc[index] if same else part, "similarities", like=schema).array
        for part, same in zip(parts, same_rows)
    ]


@on_data_device
@_keeps_labels
def rescale(P: Array, low: float | None = None, high: float | None = None) -> Array:
    """Map [low, high] linearly onto [0, 1]. By default they are the least and greatest finite values.

    >>> gp.rescale([1, 5.5, 10])
    array([0. , 0.5, 1. ])
    """
    xp, P = as_reals(P, "P")
    if not math.prod(P.shape):
        return P
    least = xp.min(xp.where(xp.isfinite(P), P, math.inf)) if low is None else number_of(low, "low")
    most = xp.max(xp.where(xp.isfinite(P), P, -math.inf)) if high is None else number_of(high, "high")
    if (low, high) != (None, None) and not is_lazy_array(P) and not bool(least < most):
        raise ValueError(f"low must be less than high, got {float(least):g} and {float(most):g}")
    span = xp.ones((), dtype=P.dtype, device=device(P)) * (most / 2 - least / 2)  # halves cannot overflow
    with np.errstate(invalid="ignore"):
        return around_nan(xp, lambda values: (values / 2 - least / 2) / xp.where(span == 0, 1.0, span), P)


@on_data_device
@_keeps_labels
def squash(D: Array) -> Array:
    """Map distances onto [0, 1] by d / (1 + d), which keeps a metric a metric.

    >>> gp.squash([0, 1, 3, np.inf])
    array([0.  , 0.5 , 0.75, 1.  ])
    """
    xp, D = as_reals(D, "D")
    D = _within(xp, D, 0, math.inf, "D must not be negative")
    D = xp.clip(D, max=1e30)
    return D / (1 + D)


_TO_SIMILARITY: dict[str, Callable[..., Array]] = {
    "reciprocal": lambda xp, d: 1 / (1 + d),
    "negate": lambda xp, d: 0 - d,
    "exp": lambda xp, d: xp.exp(-d),
    "linear": lambda xp, d: 1 - rescale(d),
}


@on_data_device
@_keeps_labels
def to_similarity(D: Array, method: Literal["reciprocal", "negate", "exp", "linear"] = "reciprocal") -> Array:
    """Similarities from distances: 1 / (1 + d), −d, exp(−d), or 1 − `rescale(d)`.

    >>> gp.to_similarity([0, 1, 3])
    array([1.  , 0.5 , 0.25])
    """
    one_of("method", method, _TO_SIMILARITY)
    xp, D = as_reals(D, "D")
    if method in ("reciprocal", "exp"):
        D = _within(xp, D, 0, math.inf, f"D must not be negative for method {method!r}: use 'negate' or 'linear'")
    return _TO_SIMILARITY[method](xp, D)


def _chord(xp: Namespace, s: Array) -> Array:
    return xp.where(s >= 1, 0.0, xp.sqrt(2 * (1 - xp.where(s >= 1, 0.0, s))))


# Each with the least and greatest similarity that it takes.
_TO_DISSIMILARITY: dict[str, tuple[Callable[..., Array], float, float]] = {
    "complement": (lambda xp, s: xp.clip(1 - s, min=0), -math.inf, 1),
    "negate": (lambda xp, s: 0 - s, -math.inf, math.inf),
    "log": (lambda xp, s: 0 - xp.log(xp.clip(s, min=0, max=1)), 0, 1),
    "chord": (_chord, -1, 1),
}


@on_data_device
@_keeps_labels
def to_dissimilarity(S: Array, method: Literal["complement", "negate", "log", "chord"] = "complement") -> Array:
    """Dissimilarities from similarities: 1 − s, −s, −log s, or √(2 − 2s), which makes cosines a metric.

    >>> gp.to_dissimilarity([1, 0.5, -1], "chord")
    array([0., 1., 2.])
    """
    one_of("method", method, _TO_DISSIMILARITY)
    (xp, S), (function, low, high) = as_reals(S, "S"), _TO_DISSIMILARITY[method]
    S = _within(
        xp, S, low, high, f"S must be from {low} to {high} for method {method!r}: apply rescale, or use 'negate'"
    )
    with np.errstate(divide="ignore"):
        return function(xp, S)


@on_data_device
@_keeps_labels
def symmetrize(P: Array) -> Array:
    """The mean of a square matrix and its transpose.

    >>> gp.symmetrize([[160, 40], [30, 170]])
    array([[160.,  35.],
           [ 35., 170.]])
    """
    half = as_square(P, "P")[1] / 2
    return half + half.mT


@on_data_device
def combine(similarities: Sequence[Array] | Array, w: Sequence[float] | Array | None = None) -> Array:
    """The weighted mean of several similarities of the same shape. NaN drops out of both sums.

    >>> gp.combine([[1, 0.5], [0, np.nan]], w=[3, 1])
    array([0.75, 0.5 ])
    """
    if hasattr(similarities, "shape"):
        similarities = [similarities[k, ...] for k in range(similarities.shape[0])]  # type: ignore[call-overload]
    parts = [as_reals(part, "similarities")[1] for part in _aligned(similarities)]
    if len({tuple(part.shape) for part in parts}) != 1:
        raise ValueError(f"similarities must be one or more arrays of one shape, got {[tuple(a.shape) for a in parts]}")
    xp = array_namespace(*parts)
    weights = np.ones(len(parts)) if w is None else as_array(w, "w")
    if tuple(weights.shape) != (len(parts),):
        raise ValueError(
            f"w must have one weight for each of {len(parts)} similarities, got shape {tuple(weights.shape)}"
        )
    shares = weights.tolist() if isinstance(weights, np.ndarray) else [weights[k] for k in range(len(parts))]
    if not is_lazy_array(weights) and not (all(0 <= share < math.inf for share in shares) and sum(shares) > 0):
        raise ValueError("w must be finite, not negative and not all zero")
    total: Any = sum(share * xp.where(xp.isnan(part) | (share == 0), 0.0, part) for share, part in zip(shares, parts))
    counted: Any = sum(share * xp.astype(~xp.isnan(part), part.dtype) for share, part in zip(shares, parts))
    return _like(similarities[0], xp.where(counted == 0, math.nan, total / xp.where(counted == 0, 1.0, counted)))
