"""Weigh attributes by how much they say about a target."""

from __future__ import annotations

from typing import Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._messages import one_of
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.features._labelled import Labelled
from gpuprox.features._relevance import Scorer
from gpuprox.neighbors import knn

_RELIEFF_NEIGHBORS = 10


def _summed_differences(data: Labelled, queries: Array, reference: Array, indices: Array, weights: Array) -> Array:
    """Each column's mean difference between a query and its neighbours, in a weighted sum over the queries."""
    xp = data.xp
    dtype = data.setting.widest_float
    k = indices.shape[1]
    total = xp.zeros(data.width, dtype=dtype, device=data.backend.device)
    for start, stop in blocks_of(queries.shape[0], data.backend.tuning.block_numbers / (k * data.width)):
        flat_indices = xp.reshape(xp.clip(indices[start:stop, :].mT, min=0), (-1,))
        neighbours = xp.reshape(xp.take(reference, flat_indices, axis=0), (k, stop - start, data.width))
        differences = xp.clip(xp.abs(neighbours - queries[start:stop, :]), max=1)  # categories differ by 0 or 1
        differences = xp.where(xp.isnan(differences), 0.0, differences)
        total = total + weights[start:stop] @ xp.sum(differences, axis=0, dtype=dtype)
    return total / k


def _relieff(data: Labelled, neighbors: int) -> Array:
    """How much more each column differs from a row's nearest in other classes (misses) than in its own (hits)."""
    xp = data.xp
    dtype = data.setting.widest_float
    labels = xp.astype(data.target.values, data.backend.index_dtype)
    class_count = data.target.require_classes()
    class_sizes = xp.diff(xp.searchsorted(xp.sort(labels), data.backend.arange(class_count + 1)))
    rows_in_other_classes = xp.astype(data.n - xp.take(class_sizes, labels), dtype)
    rows = xp.where(data.is_identifier, 0.0, data.scaled)
    options = data.search_options(range(data.width))

    merit = xp.zeros(data.width, dtype=dtype, device=data.backend.device)
    for label in range(class_count):
        members = xp.take(rows, xp.nonzero(labels == label)[0], axis=0)
        size = members.shape[0]
        if size > 1:
            hits = knn(members, k=min(neighbors, size - 1), **options).indices
            weights = xp.ones(size, dtype=dtype, device=data.backend.device)
            merit = merit - _summed_differences(data, members, members, hits, weights)
        if size < data.n:
            others = xp.nonzero(labels != label)[0]
            queries = xp.take(rows, others, axis=0)
            misses = knn(queries, members, k=min(neighbors, size), **options).indices
            weights = size / xp.take(rows_in_other_classes, others)  # this class's share of a query's misses
            merit = merit + _summed_differences(data, queries, members, misses, weights)
    return merit / data.n


@on_data_device
def attribute_weights(
    X: Array,
    y: Array,
    method: Literal["relieff", "mutual_information"] = "relieff",
    *,
    neighbors: int | None = None,
    bins: int | None = None,
) -> Array:
    """A weight for each column, ready to pass as `w`: not negative, and summing to 1.

    "relieff" compares each row with its `neighbors` nearest of each class, by default 10, and so sees attributes that
    matter only together. "mutual_information" scores each alone: a numeric one by its `neighbors` nearest, by default
    3, or else in `bins`. If no column says anything, all weigh the same.

    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> attribute_weights(X, X[:, 0] * X[:, 2] > 0).round(1)
    array([0.6, 0. , 0.4])
    """
    one_of("method", method, ("relieff", "mutual_information"))
    neighbors = None if neighbors is None else count_of(neighbors, "neighbors")
    if method == "relieff" and bins is not None:
        raise TypeError(f"bins is for method 'mutual_information', got bins={bins!r} with 'relieff'")
    data = Labelled(X, y, "attribute_weights")
    xp = data.xp
    with np.errstate(all="ignore"):
        if method == "relieff":
            merit = _relieff(data, neighbors or _RELIEFF_NEIGHBORS)
        else:
            merit = Scorer(data, method, neighbors, bins).relevance()
        merit = xp.clip(merit, min=0)
        if not bool(xp.any(merit > 0)):
            merit = xp.ones_like(merit)
        weights = xp.astype(merit / xp.sum(merit), getattr(xp, data.setting.result_dtype))
    return data.setting.route.from_backend(weights)
