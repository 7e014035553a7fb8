"""What the searches return."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import library, to_host
from gpuprox._types import Array, Namespace


class _Graph:
    """The methods of both results. Owns the two facts about the search that are not fields of the tuple."""

    distances: Array
    indices: Array
    _reference_size: int | None = None
    _is_self_join = False

    def _of(self, reference_size: int, is_self_join: bool) -> Self:
        self._reference_size = reference_size
        self._is_self_join = is_self_join
        return self

    @property
    @on_data_device
    def valid(self) -> Array:
        """A mask of the places that hold a neighbour."""
        return self.indices >= 0

    @on_data_device
    def to_sparse(self) -> Any:
        """The CSR graph that scikit-learn takes as `precomputed`: SciPy's, or CuPy's for CuPy arrays.

        Each row is in order of distance, and zeros are kept. In a self-join each row starts with itself.
        """
        if self._reference_size is None:
            raise ValueError("this result was rebuilt, as by jit or _replace, and no longer knows the reference's size")
        if self.indices.ndim > 2:
            raise ValueError(f"to_sparse takes the result for one batch, got shape {tuple(self.indices.shape)}")
        xp, csr_type, convert = _sparse_library(self.indices)
        indices = convert(self.indices)
        distances = convert(self.distances)
        is_valid = indices >= 0
        if isinstance(self, RadiusNeighbors):
            counts = xp.diff(convert(self.indptr))
        else:
            counts = xp.atleast_2d(is_valid).sum(axis=1)
        row_starts = xp.concatenate([xp.zeros(1, counts.dtype), xp.cumsum(counts + self._is_self_join)])
        size = int(row_starts[-1])
        index_dtype = "int32" if max(size, self._reference_size) < 2**31 else "int64"

        values = xp.zeros(size, distances.dtype)
        columns = xp.empty(size, index_dtype)
        is_neighbour = xp.ones(size, bool)
        if self._is_self_join:
            is_neighbour[row_starts[:-1]] = False
            columns[row_starts[:-1]] = xp.arange(len(counts))
        values[is_neighbour] = distances[is_valid]
        columns[is_neighbour] = indices[is_valid]
        return csr_type((values, columns, row_starts.astype(index_dtype)), shape=(len(counts), self._reference_size))


def _sparse_library(array: Array) -> tuple[Namespace, Any, Callable[[Array], Array]]:
    """The namespace and the CSR type for an array's graph, and a function that moves arrays there."""
    if library(array) == "cupy":
        import cupy
        from cupyx.scipy.sparse import csr_matrix

        return cupy, csr_matrix, cupy.asarray
    from scipy.sparse import csr_array

    return np, csr_array, to_host


class _Nearest(NamedTuple):
    distances: Array
    indices: Array


class _Within(NamedTuple):
    distances: Array
    indices: Array
    indptr: Array


class Neighbors(_Nearest, _Graph):
    """A row of k `distances` and `indices` for each query. An empty place has `inf` and −1.

    >>> gp.knn([[0], [1], [5]], k=1).to_sparse().toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """


class RadiusNeighbors(_Within, _Graph):
    """The neighbours of query i are at the places `indptr[i]:indptr[i + 1]` of `distances` and `indices`.

    >>> found = gp.radius_neighbors([[0], [1], [5]], radius=4)
    >>> found.indices[found.indptr[1] : found.indptr[2]]
    array([0, 2])
    """
