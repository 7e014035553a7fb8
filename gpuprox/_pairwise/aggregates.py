"""From the arguments of `aggregate` and `silhouette` to the folds that give them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._compiler.folds import FOLDS
from gpuprox._compiler.transform import trace_transform
from gpuprox._inputs.ambiguity import check_index_order
from gpuprox._inputs.arrays import is_dask, is_sparse, is_traced, library
from gpuprox._inputs.door import Data, read_data
from gpuprox._inputs.labels import read_labels
from gpuprox._messages import MAX_LISTED, listed, one_of, warn
from gpuprox._pairwise.call import Call
from gpuprox._pairwise.folds import Aggregation
from gpuprox._types import Array, result_dtype


def aggregated(call: Call, how: str, transform: Callable[[Any, Any], Any] | None, values: Any, by: Any) -> Array:
    one_of("how", how, ("mean", *FOLDS))
    dtype = call.cache.request.dtype or result_dtype((call.x.array, call.y.array))
    aggregation = Aggregation(FOLDS["sum" if how == "mean" else how], trace_transform(transform, dtype))
    axes = []  # of a row's results
    if by is not None:
        (codes,), levels = read_labels({"by": (by, call.y)})
        aggregation = aggregation._replace(codes=codes, label_count=len(levels))
        axes.append(len(levels))
    if values is not None:
        data = _read_values(values, call.y)
        aggregation = aggregation._replace(values=data.array)
        if not data.is_vector:
            axes.append(data.array.shape[1])
    if how == "mean":
        aggregation = aggregation._replace(summarize=_averager(call, aggregation.codes))
    return call.fold(aggregation._replace(result_shape=tuple(axes)))


def _read_values(values: Any, y: Data) -> Data:
    data = read_data(values.compute() if is_dask(values) else values, "values", vector="column")
    if is_sparse(data.array):
        raise TypeError("values must be dense: pass values.toarray() or, to fold each label's rows, by=labels")
    row_count = y.array.shape[-2]
    if data.array.ndim != 2 or data.array.shape[0] != row_count:
        got = tuple(data.array.shape[:1] if data.is_vector else data.array.shape)
        raise ValueError(
            f"values must have shape ({row_count},) or ({row_count}, columns), for the rows of {y.argument}, got {got}"
        )
    if data.schema and not data.schema.holds_own_numbers:
        raise TypeError("values must hold numbers, got categories or dates: to fold each label's rows, pass by=labels")
    check_index_order(y.row_labels, data.row_labels, y.argument, "values")
    return data


def _on_backend(backend: Backend, array: np.ndarray, dtype: Any) -> Array:
    return backend.xp.asarray(array, dtype=dtype, device=backend.device)


def _can_write_to(folds: Array) -> bool:
    """With many labels, a copy would take half as long as measuring."""
    return library(folds) in ("numpy", "cupy")


def _own_means(backend: Backend, shares: Array, sizes: np.ndarray, codes: np.ndarray) -> Array:
    """Each row's mean over the other rows of its label, or 0 if there are none.

    `shares` are the sums of a self-join over the size of each label, and `codes` are the labels of their rows.
    """
    xp = backend.xp
    places = _on_backend(backend, codes, backend.index_dtype)
    places = xp.broadcast_to(places, (*shares.shape[:-3], 1, *shares.shape[-2:]))
    factors = _on_backend(backend, sizes[codes] / np.maximum(1, sizes[codes] - 1), shares.dtype)
    return xp.take_along_axis(shares, places, axis=shares.ndim - 3) * factors


def _with_own(backend: Backend, folds: Array, codes: np.ndarray, own: Array) -> Array:
    """With `own` in place of the result for each row's own label. This may write to `folds`."""
    labels = _on_backend(backend, codes, backend.index_dtype)
    if not _can_write_to(folds):
        return backend.xp.where(backend.arange(folds.shape[-3])[:, None, None] == labels, own, folds)
    folds.swapaxes(-3, -2)[..., labels, backend.arange(len(codes))] = own[..., 0, :, :]
    return folds


def _averager(call: Call, codes: np.ndarray | None) -> Callable[[Backend, Array, slice], Array]:
    """Also warns of the means that have no terms."""
    may_warn = not is_traced(call.x.array) and call.x.array.shape[-2]
    if codes is None:
        count = call.y.array.shape[-2] - call.is_self_join
        if may_warn and count < 1:
            warn(f"a mean over no rows is NaN: {call.y.argument} has no {'other ' * call.is_self_join}rows")
        return partial(_divided, count)
    sizes = np.bincount(codes)
    if may_warn and call.is_self_join and (sizes == 1).any():
        alone = np.flatnonzero(sizes[codes] == 1)[: MAX_LISTED + 1].tolist()
        warn(f"a mean over no rows is NaN: no other row shares the label of {listed('row', alone)}")
    return partial(_means_by_label, sizes, codes if call.is_self_join else None)


def _divided(count: int, backend: Backend, sums: Array, rows: slice) -> Array:
    return sums / count if count > 0 else sums * math.nan


def _means_by_label(sizes: np.ndarray, codes: np.ndarray | None, backend: Backend, sums: Array, rows: slice) -> Array:
    """`codes` are those of a self-join, in which a row's own label has one term less."""
    counts = _on_backend(backend, sizes[:, None, None], sums.dtype)
    shares = backend.xp.divide(sums, counts, out=sums) if _can_write_to(sums) else sums / counts
    if codes is None:
        return shares
    is_alone = _on_backend(backend, sizes[codes[rows]] == 1, backend.xp.bool)
    own = backend.xp.where(is_alone, math.nan, _own_means(backend, shares, sizes, codes[rows]))
    return _with_own(backend, shares, codes[rows], own)


def silhouettes(call: Call, labels: Any) -> Array:
    """For a self-join."""
    measure = call.cache.request.measure
    if measure.bounds[0] < 0:
        raise ValueError(f"a silhouette needs distances that are never negative, got {measure.name}: try 'cosine'")
    if call.x.is_vector:
        raise ValueError("X must be a matrix of rows, got a vector: for one attribute, pass X[:, None]")
    (codes,), levels = read_labels({"labels": (labels, call.x)})
    if len(levels) < 2:
        raise ValueError(f"labels must name at least 2 clusters, got {len(levels)}")
    sizes = np.bincount(codes)
    aggregation = Aggregation(
        FOLDS["sum"],
        values=1 / sizes[codes, None],
        codes=codes,
        label_count=len(levels),
        summarize=partial(_silhouettes_of_shares, sizes, codes),
    )
    return call.fold(aggregation)


def _silhouettes_of_shares(sizes: np.ndarray, codes: np.ndarray, backend: Backend, shares: Array, rows: slice) -> Array:
    xp = backend.xp
    own = _own_means(backend, shares, sizes, codes[rows])
    nearest = xp.min(_with_own(backend, shares, codes[rows], xp.full_like(own, math.inf)), axis=-3, keepdims=True)
    larger = xp.maximum(own, nearest)
    is_alone = _on_backend(backend, sizes[codes[rows]] == 1, xp.bool)
    return xp.where(is_alone, 0, (nearest - own) / xp.where(larger == 0, 1, larger))
