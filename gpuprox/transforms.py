"""Turn proximities into other proximities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_sparse, is_table, is_unreadable, number_of
from gpuprox._inputs.door import Data, read_data
from gpuprox._inputs.schema import Schema
from gpuprox._inputs.sharding import device_of
from gpuprox._messages import one_of
from gpuprox._numerics.exact import around_nan
from gpuprox._types import Array, Namespace, result_dtype, widest_float

_DOMAIN_SLACK = 16  # epsilons by which rounding may have put a value outside a function's domain
_SQUASHED_TO_ONE = 1e30  # a distance that rounds to 1 in any precision, and stands for inf, which would give NaN


def as_floats(array: Array) -> tuple[Namespace, Array]:
    """An array's namespace, and the array in the dtype of results."""
    xp = array_namespace(array)
    dtype = xp.float32 if result_dtype((array,)) == "float32" else widest_float(xp, device_of(array))
    return xp, xp.astype(array, dtype, copy=False)


def read_proximities(value: Any, argument: str, like: Schema | None = None) -> tuple[Namespace, Data]:
    """A dense argument of any shape, as floats."""
    data = read_data(value, argument, vector="keep", like=like)
    if is_sparse(data.array):
        raise TypeError(
            f"{argument} must be dense: pass {argument}.toarray(), or {argument}.data for its stored values"
        )
    xp, array = as_floats(data.array)
    return xp, data._replace(array=array)


def require_square(data: Data) -> None:
    shape = tuple(data.array.shape)
    if len(shape) < 2 or shape[-1] != shape[-2]:
        advice = ": for the result of pdist, use squareform" if len(shape) == 1 else ""
        raise ValueError(f"{data.argument} must be a square matrix, got shape {shape}{advice}")


def _within(xp: Namespace, values: Array, low: float, high: float, message: str) -> Array:
    """The values, which must lie in this interval. Those of a lazy array that do not become NaN."""
    slack = _DOMAIN_SLACK * float(xp.finfo(values.dtype).eps)
    if is_unreadable(values):
        return xp.where((values < low - slack) | (values > high + slack), math.nan, values)
    if low > -math.inf and bool(xp.any(values < low - slack)):
        raise ValueError(message)
    if high < math.inf and bool(xp.any(values > high + slack)):
        raise ValueError(message)
    return values


def _labelled_like(data: Data, result: Array) -> Array:
    """The result for a table is a table, with its labels."""
    if data.table is None:
        return result
    from gpuprox._inputs.result_tables import labelled  # narwhals is slow to import

    return labelled(data.table, result, getattr(data.table, "index", None), data.names)


def _rescaled(xp: Namespace, values: Array, low: float | None = None, high: float | None = None) -> Array:
    if not math.prod(values.shape):
        return values
    least = xp.min(xp.where(xp.isfinite(values), values, math.inf)) if low is None else low
    greatest = xp.max(xp.where(xp.isfinite(values), values, -math.inf)) if high is None else high
    has_given_bound = low is not None or high is not None
    can_compare = not is_unreadable(values) or (low is not None and high is not None)
    if has_given_bound and can_compare and not bool(least < greatest):
        raise ValueError(f"low must be less than high, got {float(least):g} and {float(greatest):g}")
    one = xp.ones((), dtype=values.dtype, device=device_of(values))
    half_range = one * (greatest / 2 - least / 2)  # halves cannot overflow
    divisor = xp.where(half_range == 0, 1.0, half_range)
    if has_given_bound and not can_compare:
        divisor = xp.where(least < greatest, divisor, math.nan)
    with np.errstate(invalid="ignore"):
        return around_nan(xp, lambda present: (present / 2 - least / 2) / divisor, values)


@on_data_device
def rescale(P: Array, low: float | None = None, high: float | None = None) -> Array:
    """Map [low, high] linearly onto [0, 1]. By default they are the least and greatest finite values.

    >>> gp.rescale([1, 5.5, 10])
    array([0. , 0.5, 1. ])
    """
    low = None if low is None else number_of(low, "low")
    high = None if high is None else number_of(high, "high")
    xp, data = read_proximities(P, "P")
    return _labelled_like(data, _rescaled(xp, data.array, low, high))


@on_data_device
def squash(D: Array) -> Array:
    """Map distances onto [0, 1] by d / (1 + d), which keeps a metric a metric.

    >>> gp.squash([0, 1, 3, np.inf])
    array([0.  , 0.5 , 0.75, 1.  ])
    """
    xp, data = read_proximities(D, "D")
    D = _within(xp, data.array, 0, math.inf, "D must not be negative")
    D = xp.clip(D, max=_SQUASHED_TO_ONE)
    return _labelled_like(data, D / (1 + D))


_TO_SIMILARITY: dict[str, Callable[..., Array]] = {
    "reciprocal": lambda xp, d: 1 / (1 + d),
    "negate": lambda xp, d: 0 - d,
    "exp": lambda xp, d: xp.exp(-d),
    "linear": lambda xp, d: 1 - _rescaled(xp, d),
}


@on_data_device
def to_similarity(D: Array, method: Literal["reciprocal", "negate", "exp", "linear"] = "reciprocal") -> Array:
    """Similarities from distances: 1 / (1 + d), −d, exp(−d), or 1 − `rescale(d)`.

    >>> gp.to_similarity([0, 1, 3])
    array([1.  , 0.5 , 0.25])
    """
    one_of("method", method, _TO_SIMILARITY)
    xp, data = read_proximities(D, "D")
    D = data.array
    if method in ("reciprocal", "exp"):
        D = _within(xp, D, 0, math.inf, f"D must not be negative for method {method!r}: use 'negate' or 'linear'")
    return _labelled_like(data, _TO_SIMILARITY[method](xp, D))


def _chord(xp: Namespace, s: Array) -> Array:
    is_equal = s >= 1  # kept from the root, whose gradient at 0 is infinite
    return xp.where(is_equal, 0.0, xp.sqrt(2 * (1 - xp.where(is_equal, 0.0, s))))


class _Conversion(NamedTuple):
    """A function, with the least and greatest similarity that it takes."""

    apply: Callable[[Namespace, Array], Array]
    low: float = -math.inf
    high: float = math.inf


_TO_DISSIMILARITY = {
    "complement": _Conversion(lambda xp, s: xp.clip(1 - s, min=0), high=1),
    "negate": _Conversion(lambda xp, s: 0 - s),
    "log": _Conversion(lambda xp, s: 0 - xp.log(xp.clip(s, min=0, max=1)), low=0, high=1),
    "chord": _Conversion(_chord, low=-1, high=1),
}


@on_data_device
def to_dissimilarity(S: Array, method: Literal["complement", "negate", "log", "chord"] = "complement") -> Array:
    """Dissimilarities from similarities: 1 − s, −s, −log s, or √(2 − 2s), which makes cosines a metric.

    >>> gp.to_dissimilarity([1, 0.5, -1], "chord")
    array([0., 1., 2.])
    """
    one_of("method", method, _TO_DISSIMILARITY)
    convert, low, high = _TO_DISSIMILARITY[method]
    xp, data = read_proximities(S, "S")
    message = f"S must be from {low} to {high} for method {method!r}: apply rescale, or use 'negate'"
    S = _within(xp, data.array, low, high, message)
    with np.errstate(divide="ignore"):
        return _labelled_like(data, convert(xp, S))


@on_data_device
def symmetrize(P: Array) -> Array:
    """The mean of a square matrix and its transpose.

    >>> gp.symmetrize([[160, 40], [30, 170]])
    array([[160.,  35.],
           [ 35., 170.]])
    """
    _, data = read_proximities(P, "P")
    require_square(data)
    half = data.array / 2
    return _labelled_like(data, half + half.mT)


def _in_row_order_of(first: Any, table: Any) -> Any:
    """A pandas table with its rows in the order of the first, if they have the same labels."""
    index = getattr(first, "index", None)
    if index is not None and index.is_unique and set(getattr(table, "index", ())) == set(index):
        return table.loc[index]
    return table


def _read_each(similarities: Any) -> list[Data]:
    """If all are tables, they are matched to the first by their labels."""
    if hasattr(similarities, "shape"):
        _, data = read_proximities(similarities, "similarities")
        return [Data(data.array[k, ...], "similarities") for k in range(data.array.shape[0])]
    items = list(similarities)
    if not (items and all(map(is_table, items))):
        return [read_proximities(item, "similarities")[1] for item in items]
    _, first = read_proximities(items[0], "similarities")
    others = [_in_row_order_of(items[0], table) for table in items[1:]]
    return [first, *(read_proximities(table, "similarities", first.schema)[1] for table in others)]


def _read_weights(w: Any, count: int) -> list[Any]:
    if w is None:
        return [1.0] * count
    array = read_data(w, "w", vector="keep").array
    if tuple(array.shape) != (count,):
        raise ValueError(f"w must have one weight for each of {count} similarities, got shape {tuple(array.shape)}")
    # Python's numbers go with any library, and do not widen float32.
    weights = array.tolist() if isinstance(array, np.ndarray) else [array[k] for k in range(count)]
    if is_unreadable(array):
        xp = array_namespace(array)
        is_valid = xp.all((array >= 0) & xp.isfinite(array))
        return [xp.where(is_valid, weight, math.nan) for weight in weights]
    if not (all(0 <= weight < math.inf for weight in weights) and sum(weights) > 0):
        raise ValueError("w must be finite, not negative and not all zero")
    return weights


@on_data_device
def combine(similarities: Sequence[Array] | Array, w: Sequence[float] | Array | None = None) -> Array:
    """The weighted mean of several similarities of the same shape. NaN drops out of both sums.

    >>> gp.combine([[1, 0.5], [0, np.nan]], w=[3, 1])
    array([0.75, 0.5 ])
    """
    inputs = _read_each(similarities)
    arrays = [data.array for data in inputs]
    shapes = [tuple(array.shape) for array in arrays]
    if len(set(shapes)) != 1:
        raise ValueError(f"similarities must be one or more arrays of one shape, got {shapes}")
    xp = array_namespace(*arrays)
    weighted_sum: Array = 0
    total_weight: Array = 0
    for weight, array in zip(_read_weights(w, len(arrays)), arrays):
        is_missing = xp.isnan(array)
        weighted_sum = weighted_sum + weight * xp.where(is_missing | (weight == 0), 0.0, array)
        total_weight = total_weight + weight * xp.astype(~is_missing, array.dtype)
    is_undefined = total_weight == 0
    mean = xp.where(is_undefined, math.nan, weighted_sum / xp.where(is_undefined, 1.0, total_weight))
    return _labelled_like(inputs[0], mean)
