"""What the searches return."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import library
from gpuprox._types import Array


class _Graph:
    distances: Array
    indices: Array
    _reference_size = -1
    _own: bool

    def _of(self, reference_size: int, own: bool) -> Self:
        self._reference_size, self._own = reference_size, own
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
        if self._reference_size < 0:
            raise ValueError("this result was rebuilt, as by jit or _replace, and no longer knows the reference's size")
        if library(self.indices) == "cupy":
            import cupy as xp
            from cupyx.scipy.sparse import csr_matrix as csr
        else:
            from scipy.sparse import csr_array as csr

            xp = np
        distances, indices, *rest = (part if xp is not np else to_host(part) for part in self)  # type: ignore[attr-defined]
        if indices.ndim > 2:
            raise ValueError(f"to_sparse takes the result for one batch, got shape {indices.shape}")
        valid = indices >= 0
        counts = xp.diff(rest[0]) if rest else xp.atleast_2d(valid).sum(axis=1)
        starts = xp.concatenate([xp.zeros(1, counts.dtype), xp.cumsum(counts + self._own)])
        index = "int32" if max(int(starts[-1]), self._reference_size) < 2**31 else "int64"
        values = xp.zeros(int(starts[-1]), distances.dtype)
        columns = xp.empty(int(starts[-1]), index)
        others = xp.ones(len(values), bool)
        if self._own:
            others[starts[:-1]], columns[starts[:-1]] = False, xp.arange(len(counts))
        values[others], columns[others] = distances[valid], indices[valid]
        return csr((values, columns, starts.astype(index)), shape=(len(counts), self._reference_size))


def to_host(array: Array) -> np.ndarray:
    """A NumPy copy or view of an array from any library and device."""
    name = library(array)
    if name in ("numpy", "jax", "dask") or not hasattr(array, "__dlpack__"):
        return np.asarray(array.compute() if name == "dask" else array)
    if name == "cupy":
        return array.get()
    return array.detach().cpu().numpy() if name == "torch" else np.from_dlpack(array)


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
