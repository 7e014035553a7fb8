"""Exact searches and spanning trees, which never hold the whole matrix."""

from __future__ import annotations

from typing import Any, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._calls import call_of, minimum_spanning_tree, nearest_neighbors, neighbors_within
from gpuprox._inputs.options import Options
from gpuprox._results import Neighbors, RadiusNeighbors, SpanningTree
from gpuprox._types import Array
from gpuprox.reference import Metric


@on_data_device
def knn(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "euclidean",
    *,
    k: int,
    same: Any = None,
    different: Any = None,
    **options: Unpack[Options],
) -> Neighbors:
    """The `k` rows of `Y` nearest to each row of `X`, in order of distance and then of index.

    With no `Y`, rows are sought among the other rows of `X`. NaN is never a neighbour. It takes the options of `cdist`.

    `same` keeps to the rows that have the query's label, and `different` to those that have another. Each is a pair
    (labels of `X`, labels of `Y`), or one array if there is no `Y`. Where too few rows qualify, places are left empty.

    >>> gp.knn([[0], [1], [5]], k=2)
    Neighbors(distances=array([[1., 5.], [1., 4.], [4., 5.]]), indices=array([[1, 2], [0, 2], [1, 0]]))
    >>> gp.knn([[0], [1], [5]], k=1, different=["cat", "cat", "dog"]).indices.ravel()
    array([2, 2, 1])
    """
    return nearest_neighbors(call_of(X, Y, metric, options), k, same, different)


@on_data_device
def radius_neighbors(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "euclidean",
    *,
    radius: float | None = None,
    min_similarity: float | None = None,
    max_neighbors: int | None = None,
    same: Any = None,
    different: Any = None,
    **options: Unpack[Options],
) -> RadiusNeighbors:
    """The rows of `Y` within `radius` of each row of `X`, or with at least `min_similarity` to it, ordered as by `knn`.

    Both thresholds are inclusive, and the result holds distances either way. `max_neighbors` keeps the nearest few.
    `same` and `different` are as for `knn`.

    >>> gp.radius_neighbors([[1, 1, 0]], [[0, 0, 1], [1, 0, 0], [1, 1, 0]], "jaccard", min_similarity=0.5)
    RadiusNeighbors(distances=array([0. , 0.5]), indices=array([2, 1]), indptr=array([0, 2]))
    """
    return neighbors_within(call_of(X, Y, metric, options), radius, min_similarity, max_neighbors, same, different)


@on_data_device
def spanning_tree(
    X: Array, metric: Metric = "euclidean", *, min_samples: int | None = None, **options: Unpack[Options]
) -> SpanningTree:
    """The exact minimum spanning tree of the rows, under any symmetric measure. Ties are broken by index.

    With `min_samples` it is HDBSCAN's tree: an edge is at least as long as the core distance of each of its rows, which
    is that to its `min_samples`-th nearest row, counting itself. It takes the options of `cdist`.

    >>> gp.spanning_tree([[0], [9], [1], [7]])
    SpanningTree(first=array([0, 1, 2]), second=array([2, 3, 3]), distances=array([1., 2., 6.]))
    """
    return minimum_spanning_tree(call_of(X, None, metric, options), min_samples)
