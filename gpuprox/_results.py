"""What the searches return."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.arrays import is_dask, library, to_host
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import block_of_each_row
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
    def pairs(self) -> dict[str, Array]:
        """The columns `query`, `neighbor` and `distance`, with an entry for each neighbour that was found.

        A self-join lists a pair once for each of its rows that found the other. Dask arrays are computed.

        >>> gp.radius_neighbors([[0], [1], [5]], [[4], [9]], radius=3).pairs()
        {'query': array([1, 2]), 'neighbor': array([0, 0]), 'distance': array([3., 1.])}
        """
        convert = to_host if is_dask(self.indices) else _unchanged
        return dict(zip(("query", "neighbor", "distance"), self._listed("pairs", convert)))

    def _listed(self, method: str, convert: Callable[[Array], Array]) -> Pairs:
        if self.indices.ndim > 2:
            raise ValueError(f"{method} takes the result for one batch, got shape {tuple(self.indices.shape)}")
        from array_api_compat import array_namespace  # it is slow to import

        indices, distances = convert(self.indices), convert(self.distances)
        xp = array_namespace(indices)
        if isinstance(self, RadiusNeighbors):
            return Pairs(block_of_each_row(xp, convert(self.indptr), indices.shape[0]), indices, distances)
        k = indices.shape[-1]
        indices, distances = xp.reshape(indices, (-1,)), xp.reshape(distances, (-1,))
        (places,) = xp.nonzero(indices >= 0)
        return Pairs(places // k, xp.take(indices, places), xp.take(distances, places))

    @on_data_device
    def to_sparse(self, symmetric: bool = False) -> Any:
        """The CSR graph that scikit-learn takes as `precomputed`: SciPy's, or CuPy's for CuPy arrays.

        Each row is in order of distance, and zeros are kept. In a self-join each row starts with itself.

        `symmetric` joins two rows of a self-join if either found the other. If both did, under a measure that is not
        symmetric, the smaller distance is kept.
        """
        if self._reference_size is None:
            raise ValueError("this result was rebuilt, as by jit or _replace, and no longer knows the reference's size")
        if symmetric and not self._is_self_join:
            raise ValueError("symmetric=True needs rows that were sought among themselves: search with no Y")
        xp, csr_type, convert = _sparse_library(self.indices)
        pairs = self._listed("to_sparse", convert)
        if isinstance(self, RadiusNeighbors):
            row_count = self.indptr.shape[0] - 1
        else:
            row_count = math.prod(self.indices.shape[:-1])
        if symmetric:
            backend = choose_route({"indices": pairs.j}).backend
            distances, indices, starts = backend.sort_pairs(
                _in_both_directions(xp, pairs, row_count), row_count, Limits()
            )
        else:
            distances, indices, starts = pairs.values, pairs.j, xp.searchsorted(pairs.i, xp.arange(row_count + 1))
        if self._is_self_join:
            distances, indices, starts = _with_own_rows_first(xp, distances, indices, starts)
        index_dtype = "int32" if max(len(indices), self._reference_size) < 2**31 else "int64"
        arrays = distances.copy(), indices.astype(index_dtype), starts.astype(index_dtype)
        return csr_type(arrays, shape=(row_count, self._reference_size))


def _unchanged(array: Array) -> Array:
    return array


def _in_both_directions(xp: Namespace, pairs: Pairs, row_count: int) -> Pairs:
    """Each pair once in each direction, with the least of its values."""
    i, j = pairs.i.astype("int64"), pairs.j.astype("int64")
    keys = xp.minimum(i, j) * row_count + xp.maximum(i, j)
    order = xp.argsort(keys)
    keys, values = keys[order], pairs.values[order]
    is_repeat = xp.zeros(len(keys), bool)
    is_repeat[1:] = keys[1:] == keys[:-1]
    values[:-1] = xp.where(is_repeat[1:], xp.minimum(values[:-1], values[1:]), values[:-1])
    keys, values = keys[~is_repeat], values[~is_repeat]
    lower, higher = keys // row_count, keys % row_count
    return Pairs(xp.concatenate([lower, higher]), xp.concatenate([higher, lower]), xp.concatenate([values, values]))


def _with_own_rows_first(xp: Namespace, distances: Array, indices: Array, starts: Array) -> tuple[Array, Array, Array]:
    starts = starts + xp.arange(len(starts))
    size = len(indices) + len(starts) - 1
    is_neighbour = xp.ones(size, bool)
    is_neighbour[starts[:-1]] = False
    all_distances, all_indices = xp.zeros(size, distances.dtype), xp.empty(size, indices.dtype)
    all_distances[is_neighbour] = distances
    all_indices[is_neighbour] = indices
    all_indices[starts[:-1]] = xp.arange(len(starts) - 1)
    return all_distances, all_indices, starts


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


class SpanningTree(NamedTuple):
    """Edge e joins the rows `first[e]` and `second[e]`, of which the first is lower. The shortest edges come first.

    >>> tree = gp.spanning_tree([[0], [9], [1], [7]])
    >>> tree.linkage()
    array([[0., 2., 1., 2.],
           [1., 3., 2., 2.],
           [4., 5., 6., 4.]])
    """

    first: Array
    second: Array
    distances: Array

    def linkage(self) -> np.ndarray:
        """The single-linkage matrix that SciPy's `fcluster` and `dendrogram` take. It is always a NumPy array."""
        first, second, distances = map(to_host, self)
        row_count = len(first) + 1
        parents = list(range(2 * row_count - 1))  # the rows, and then the cluster that each edge makes
        sizes = [1] * row_count

        def cluster_of(member: int) -> int:
            while parents[member] != member:
                parents[member] = parents[parents[member]]
                member = parents[member]
            return member

        joined = []
        for a, b in zip(map(cluster_of, first.tolist()), map(cluster_of, second.tolist())):
            parents[a] = parents[b] = len(sizes)
            sizes.append(sizes[a] + sizes[b])
            joined += [a, b]
        clusters = np.sort(np.reshape(joined, (-1, 2)), axis=1)
        return np.column_stack([clusters, distances, sizes[row_count:]]).astype(float, copy=False)
