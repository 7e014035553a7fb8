"""What the functions between rows share with the methods of `Reference`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpuprox._inputs.arrays import count_of, number_of
from gpuprox._inputs.door import read_data
from gpuprox._inputs.options import read_request
from gpuprox._measures import CATALOGUE, find_measure
from gpuprox._measures.from_mean import distance_from_mean
from gpuprox._pairwise.cache import ReferenceCache
from gpuprox._pairwise.call import Call
from gpuprox._pairwise.comparison import batch_shape_of
from gpuprox._pairwise.searches import CappedRadiusCollector, NearestCollector, RadiusCollector
from gpuprox._results import Neighbors, RadiusNeighbors
from gpuprox._types import Array
from gpuprox.measure import Measure


def cache_of(Y: Array, argument: str, metric: str | Measure, options: Mapping[str, Any]) -> ReferenceCache:
    """A reference for one call, which copies nothing."""
    request = read_request(find_measure(metric), options)
    data = read_data(Y, argument, reads=request.measure.reads, kinds=options.get("kinds"))
    return ReferenceCache(request, data, is_kept=False)


def call_of(
    X: Array, Y: Array | None, metric: str | Measure, options: Mapping[str, Any], out: Array | None = None
) -> Call:
    """The call of a function between rows, for which `Y` is by default `X`."""
    if Y is None:
        return Call(cache_of(X, "X", metric, options), None, {}, out)
    if X is None:
        raise TypeError("X must be an array or a table, got None")
    return Call(cache_of(Y, "Y", metric, options), X, {}, out)


def similarities(call: Call) -> Array:
    measure = call.cache.request.measure
    if measure.similarity is None:
        others = ", ".join(name for name, other in CATALOGUE.items() if other.similarity)
        raise ValueError(f"{measure.name} has no similarity: apply to_similarity to its distances, or use {others}")
    return call.matrix(is_similarity=True)


def nearest_neighbors(call: Call, k: int) -> Neighbors:
    reference_size = call.y.array.shape[-2]
    if count_of(k, "k") > reference_size:
        raise ValueError(f"k must be at most the reference's {reference_size} rows, got {k}")
    lists = call.search(NearestCollector(int(k)))
    if call.x.is_vector:
        lists = [array[..., 0, :] for array in lists]
    return Neighbors(*lists)._of(reference_size, call.is_self_join)


def neighbors_within(
    call: Call, radius: float | None, min_similarity: float | None, max_neighbors: int | None
) -> RadiusNeighbors:
    measure = call.cache.request.measure
    if (radius is None) == (min_similarity is None):
        raise ValueError("give exactly one of radius and min_similarity")
    if radius is None and measure.similarity is None:
        raise ValueError(f"{measure.name} has no similarity to compare with min_similarity: give a radius")
    radius = math.inf if radius is None else number_of(radius, "radius")
    if radius < 0 and "nonnegative" in measure.axioms:
        raise ValueError(f"radius must be at least 0, got {radius:g}")
    if min_similarity is not None:
        min_similarity = number_of(min_similarity, "min_similarity")
    reference_size = call.y.array.shape[-2]
    collector = RadiusCollector(radius, min_similarity)
    if max_neighbors is not None and count_of(max_neighbors, "max_neighbors") < reference_size:
        collector = CappedRadiusCollector(radius, min_similarity, int(max_neighbors))
    return RadiusNeighbors(*call.search(collector))._of(reference_size, call.is_self_join)


def distances_from_mean(X: Array, reference: Array | None, options: Mapping[str, Any]) -> Array:
    """Mahalanobis distances: each row's own length, once it is whitened as the reference is."""
    rows, argument = (X, "X") if reference is None else (reference, "Y")
    fitted = cache_of(rows, argument, distance_from_mean, options)
    if fitted.data.is_vector:
        raise ValueError("the reference must be a matrix of rows from the distribution, got a vector")
    data = fitted.data if reference is None else read_data(X, "X", like=fitted.data.schema)
    batch_shape_of(data.array, fitted.data.array)
    return Call(ReferenceCache(fitted.request, data, is_kept=False, fitted_on=fitted), None, {}).paired()
