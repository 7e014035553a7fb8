"""Exact searches, which never hold the whole matrix."""

from __future__ import annotations

from typing import Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._calls import call_of, nearest_neighbors, neighbors_within
from gpuprox._inputs.options import Options
from gpuprox._results import Neighbors, RadiusNeighbors
from gpuprox._types import Array
from gpuprox.reference import Metric


@on_data_device
def knn(
    X: Array, Y: Array | None = None, metric: Metric = "euclidean", *, k: int, **options: Unpack[Options]
) -> Neighbors:
    """The `k` rows of `Y` nearest to each row of `X`, in order of distance and then of index.

    With no `Y`, rows are sought among the other rows of `X`. NaN is never a neighbour. It takes the options of `cdist`.

    >>> gp.knn([[0], [1], [5]], k=2)
    Neighbors(distances=array([[1., 5.], [1., 4.], [4., 5.]]), indices=array([[1, 2], [0, 2], [1, 0]]))
    """
    return nearest_neighbors(call_of(X, Y, metric, options), k)


@on_data_device
def radius_neighbors(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "euclidean",
    *,
    radius: float | None = None,
    min_similarity: float | None = None,
    max_neighbors: int | None = None,
    **options: Unpack[Options],
) -> RadiusNeighbors:
    """The rows of `Y` within `radius` of each row of `X`, or with at least `min_similarity` to it, ordered as by `knn`.

    Both thresholds are inclusive, and the result holds distances either way. `max_neighbors` keeps the nearest few.

    >>> gp.radius_neighbors([[1, 1, 0]], [[0, 0, 1], [1, 0, 0], [1, 1, 0]], "jaccard", min_similarity=0.5)
    RadiusNeighbors(distances=array([0. , 0.5]), indices=array([2, 1]), indptr=array([0, 2]))
    """
    return neighbors_within(call_of(X, Y, metric, options), radius, min_similarity, max_neighbors)
