"""Matrices of proximities between rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Unpack

from array_api_compat import array_namespace, device, is_lazy_array, is_writeable_array

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import as_array
from gpuprox._inputs.options import Options
from gpuprox._types import Array, picked
from gpuprox.measure import Measure
from gpuprox.reference import borrowed


@on_data_device
def cdist(
    X: Array,
    Y: Array | None = None,
    metric: str | Measure = "euclidean",
    *,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """The dissimilarity of each row of `X` to each row of `Y`, in their array library and on their device.

    Args:
        X: Rows, of shape (..., n, width). Leading axes are batches that broadcast, and a vector is one row.
        Y: The reference rows, on which a measure is fitted. By default `X`.
        metric: A name from `measures()`, or a `Measure`.
        out: An array in C order to write the result to. It may be memory-mapped.
        w: A weight for each column: a sequence, or a mapping in which unnamed columns weigh 1.
        nan_policy: "propagate", "omit" to compare each pair on the attributes that both have, or "raise".
        dtype: float32 or float64. By default float32 for such input, and float64 for anything else.
        bits: Says that rows are `packbits` bytes holding this many bits.
        memory: Bytes of workspace, beyond the result and the prepared rows. By default 256 MiB.
        threads: How many to use on the CPU. By default, all.
        progress: Whether to show a bar.
        device: "cuda" streams host data through the GPU, and returns a host array.
        **options: The measure's own, such as `p`, `V`, `VI`, `cov`, `kinds` or `alpha`.

    >>> gp.cdist([[0, 0], [3, 4]], [[3, 0], [0, 4], [3, 4]])
    array([[3., 4., 5.],
           [4., 3., 0.]])
    """
    reference, rows = borrowed(X, Y, metric, options)
    return reference._matrix(rows, False, out, {})


@on_data_device
def similarity(
    X: Array,
    Y: Array | None = None,
    metric: str | Measure = "cosine",
    *,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """Like `cdist`, for the measures that have a similarity.

    >>> float(gp.similarity([1, 1, 0, 1], [1, 0, 1, 1], "jaccard"))
    0.5
    """
    reference, rows = borrowed(X, Y, metric, options)
    return reference._matrix(rows, True, out, {})


@on_data_device
def pdist(
    X: Array, metric: str | Measure = "euclidean", *, out: Array | None = None, **options: Unpack[Options]
) -> Array:
    """The upper triangle of `cdist(X)`, row by row, as SciPy orders it. The square matrix is never made.

    >>> gp.pdist([[0, 2], [2, 0], [3, 1], [5, 1]], "cityblock")
    array([4., 4., 6., 2., 4., 2.])
    """
    query, rows = borrowed(X, None, metric, options)[0]._query(None, {}, out)
    if rows.single:
        raise ValueError("X must be a matrix of rows, got a vector: for one attribute, pass X[:, None]")
    if out is None:
        return query.leave(query.condensed())
    query.condensed(query.entered_out(out, (*query.batch, query.n * (query.n - 1) // 2)))
    return out


@on_data_device
def paired_distances(
    X: Array, Y: Array, metric: str | Measure = "euclidean", *, out: Array | None = None, **options: Unpack[Options]
) -> Array:
    """The dissimilarity of each row of `X` to the same row of `Y`. Either may be a single row.

    >>> gp.paired_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([5., 1.])
    """
    if Y is None:
        raise TypeError("Y must be an array or a table, got None")
    reference = borrowed(X, Y, metric, options)[0]
    query, rows = reference._query(X, {}, out)
    single = rows.single and reference._source.single
    if out is None:
        return picked(query.leave(query.paired()), single)
    query.paired(query.entered_out(out, () if single else (*query.batch, query.m if query.n == 1 else query.n)))
    return out


@on_data_device
def mahalanobis(X: Array, reference: Array | None = None, **options: Unpack[Options]) -> Array:
    """How far each row of `X` is from the mean of `reference`, in units of its covariance. By default that is `X`.

    It takes `cov`, `VI` and `allow_singular`.

    >>> gp.mahalanobis([[2, 2.2], [9, -4]], [[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]]).round(2)
    array([0.  , 7.63])
    """
    fitted, queries = borrowed(X, reference, "mahalanobis", options)
    if fitted._source.single:
        raise ValueError("the reference must be a matrix of rows from the distribution, got a vector")
    query, rows = fitted._query(queries, {})
    return picked(query.leave(query.from_origin()), rows.single)


@on_data_device
def blocks(
    X: Array, Y: Array | None = None, metric: str | Measure = "euclidean", **options: Unpack[Options]
) -> Iterator[tuple[slice, slice, Array]]:
    """Yield `(rows, columns, block)`, where `block` is `cdist(X, Y)[..., rows, columns]` and fits within `memory`.

    >>> float(max(block.max() for rows, columns, block in gp.blocks([[0], [2], [7]], memory=100)))
    7.0
    """
    reference, rows = borrowed(X, Y, metric, options)
    return reference.blocks(rows)


@on_data_device
def squareform(D: Array) -> Array:
    """Turn the result of `pdist` into a square matrix, or a symmetric matrix with a zero diagonal into that form.

    Input is a matrix if its last two axes are equal in length. Any other leading axes are batches.

    >>> gp.squareform([1, 2, 3])
    array([[0, 1, 2],
           [1, 0, 3],
           [2, 3, 0]])
    >>> gp.squareform(_)
    array([1, 2, 3])
    """
    D = as_array(D, "D")
    if D.ndim == 0:
        raise ValueError("D must be a condensed vector or a square matrix, got a single number")
    return _condensed(D) if D.ndim > 1 and D.shape[-1] == D.shape[-2] else _square(D)


_TILE = 256  # a tile and its mirror image stay in the cache


def _condensed(D: Array) -> Array:
    xp, n = array_namespace(D), D.shape[-1]
    if not is_lazy_array(D):
        diagonal = xp.linalg.diagonal(D)
        if bool(xp.any(xp.astype(diagonal, xp.bool) & ~xp.isnan(diagonal))):
            raise ValueError("D must have a zero diagonal, since the condensed form has no place for it")
        for start in range(0, n, _TILE):
            band = slice(start, min(start + _TILE, n))
            upper, lower = D[..., band, start:], D[..., start:, band].mT
            if bool(xp.any(upper != lower)) and bool(xp.any((upper != lower) & ~(xp.isnan(upper) & xp.isnan(lower)))):
                raise ValueError("D must be symmetric: apply symmetrize first")
    if n < 2 or not is_writeable_array(xp.empty_like(D[..., :0])):
        places = xp.arange(n, device=device(D))
        rows, columns = xp.nonzero(places[:, None] < places) if not is_lazy_array(D) else xp.triu_indices(n, 1)
        return xp.take(xp.reshape(D, (*D.shape[:-2], n * n)), rows * n + columns, axis=-1)
    return xp.concat([D[..., i, i + 1 :] for i in range(n - 1)], axis=-1)


def _square(D: Array) -> Array:
    xp, size = array_namespace(D), D.shape[-1]
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    if n * (n - 1) // 2 != size:
        raise ValueError(f"D must be square, or hold n(n − 1)/2 values for some n, got shape {tuple(D.shape)}")
    out = xp.zeros((*D.shape[:-1], n, n), dtype=D.dtype, device=device(D))
    if size and (not is_writeable_array(out) or getattr(D, "requires_grad", False)):
        places = xp.arange(n, device=device(D))
        i, j = xp.minimum(places[:, None], places), xp.maximum(places[:, None], places)
        index = xp.where(i == j, 0, i * (2 * n - i - 1) // 2 + j - i - 1)
        return xp.where(i == j, out, xp.reshape(xp.take(D, xp.reshape(index, (-1,)), axis=-1), out.shape))
    for start in range(0, n - 1, _TILE):
        stop = min(start + _TILE, n)
        for i in range(start, min(stop, n - 1)):
            first = i * (2 * n - i - 1) // 2
            out[..., i, i + 1 :] = D[..., first : first + n - i - 1]
            if i + 1 < stop:
                out[..., i + 1 : stop, i] = D[..., first : first + stop - i - 1]
        if stop < n:
            out[..., stop:, start:stop] = out[..., start:stop, stop:].mT
    return out
