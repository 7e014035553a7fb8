"""What the functions between rows share with the methods of `Reference`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from gpuprox._inputs.arrays import count_of, is_array, is_dask, number_of
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.labels import read_labels
from gpuprox._inputs.options import Resources, read_limits, read_request, refuse_others
from gpuprox._measures import CATALOGUE, UNTRACED, find_measure, is_metric
from gpuprox._measures.from_mean import distance_from_mean
from gpuprox._messages import DtypeError
from gpuprox._pairwise.cache import ReferenceCache
from gpuprox._pairwise.call import Call, read_rows
from gpuprox._pairwise.comparison import batch_shape_of
from gpuprox._pairwise.labels import LabelFilter
from gpuprox._pairwise.searches import CappedRadiusCollector, NearestCollector, RadiusCollector
from gpuprox._results import Neighbors, RadiusNeighbors, SpanningTree
from gpuprox._types import Array
from gpuprox.measure import Measure


def _cache_fitted_on(fitted: ReferenceCache, Y: Array, argument: str, options: Mapping[str, Any]) -> ReferenceCache:
    refuse_others(options, tuple(Resources.__annotations__), "a Reference as the metric")
    fitted = fitted.fitted_on or fitted
    if is_dask(fitted.data.array):
        raise TypeError("a Reference as the metric cannot be fitted on a Dask array: fit it on a computed sample")
    request = fitted.request._replace(limits=read_limits(options, fitted.request.limits))
    data = read_rows(Y, argument, request, like=fitted.data)
    batch_shape_of(data.array, fitted.data.array)
    return ReferenceCache(request, data, is_kept=False, fitted_on=fitted)


def cache_of(Y: Array, argument: str, metric: Any, options: Mapping[str, Any]) -> ReferenceCache:
    """A reference for one call, which copies nothing."""
    if not isinstance(metric, str | Measure) and hasattr(metric, "_cache"):
        if metric._cache.data.array.ndim > 2:
            raise ValueError("a Reference as the metric must have no batch axes: make one for each batch")
        return _cache_fitted_on(metric._cache, Y, argument, options)
    measure = find_measure(metric)
    if measure is UNTRACED:
        with no_fork:  # most programs never need the tracer
            from gpuprox._measures.function import traced_request

        data = read_rows(Y, argument, read_request(measure, {}))
        return ReferenceCache(traced_request(metric, options, data.array), data, is_kept=False)
    request = read_request(measure, options)
    return ReferenceCache(request, read_rows(Y, argument, request), is_kept=False)


def call_of(
    X: Array,
    Y: Array | None,
    metric: Any,
    options: Mapping[str, Any],
    out: Array | None = None,
    default_metric: str = "euclidean",
) -> Call:
    """The call of a function between rows. `Y` is by default `X`, and the metric may stand in its place."""
    if is_metric(Y):
        if metric != default_metric:
            raise TypeError(f"the metric is given twice: as {Y!r} in the place of Y, and as {metric!r}")
        Y, metric = None, Y
    if Y is None:
        return Call(cache_of(X, "X", metric, options), None, {}, out)
    if X is None:
        raise DtypeError("X must be an array or a table, got None")
    if hasattr(type(Y), "_device_array"):
        raise TypeError("Y is a Reference: call its own method to compare with its rows, or pass it as metric=")
    return Call(cache_of(Y, "Y", metric, options), X, {}, out)


def similarities(call: Call) -> Array:
    measure = call.cache.request.measure
    if measure.similarity is None:
        others = ", ".join(name for name, other in CATALOGUE.items() if other.similarity)
        raise ValueError(f"{measure.name} has no similarity: apply to_similarity to its distances, or use {others}")
    return call.matrix(is_similarity=True)


def _is_one_label(value: Any) -> bool:
    """Such as a number, text, a date, or an array with no axes."""
    return isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0 or not isinstance(value, Sized)


def _label_codes(call: Call, labels: Any, argument: str) -> tuple[np.ndarray, ...] | None:
    """Those of the rows of x, and of y."""
    if labels is None:
        return None
    is_pair = isinstance(labels, tuple | list) and len(labels) == 2 and not _is_one_label(labels[1])
    if call.is_self_join and not is_pair:
        return 2 * read_labels({argument: (labels, call.y)}).codes
    if not is_pair:
        raise TypeError(f"{argument} must be a pair (labels of X, labels of Y), got one {type(labels).__name__}")
    x_labels, y_labels = labels
    if call.x.is_vector and _is_one_label(x_labels):
        x_labels = x_labels[None] if is_array(x_labels) else [x_labels]
    return read_labels({f"{argument}[0]": (x_labels, call.x), f"{argument}[1]": (y_labels, call.y)}).codes


def _label_filter(call: Call, same: Any, different: Any) -> LabelFilter | None:
    if same is None and different is None:
        return None
    return LabelFilter(_label_codes(call, same, "same"), _label_codes(call, different, "different"))


def nearest_neighbors(call: Call, k: int, same: Any, different: Any) -> Neighbors:
    reference_size = call.y.array.shape[-2]
    if count_of(k, "k") > reference_size:
        raise ValueError(f"k must be at most the reference's {reference_size} rows, got {k}")
    lists = call.search(NearestCollector(int(k), _label_filter(call, same, different)))
    if call.x.is_vector:
        lists = [array[..., 0, :] for array in lists]
    return Neighbors(*lists)._of(reference_size, call.is_self_join)


def neighbors_within(
    call: Call, radius: float | None, min_similarity: float | None, max_neighbors: int | None, same: Any, different: Any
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
    labels = _label_filter(call, same, different)
    collector = RadiusCollector(radius, min_similarity, labels, is_whole=not call.is_dask)
    if max_neighbors is not None and count_of(max_neighbors, "max_neighbors") < reference_size:
        collector = CappedRadiusCollector(radius, min_similarity, labels, int(max_neighbors))
    return RadiusNeighbors(*call.search(collector))._of(reference_size, call.is_self_join)


def minimum_spanning_tree(call: Call, min_samples: int | None) -> SpanningTree:
    return SpanningTree(*call.spanning_tree(1 if min_samples is None else count_of(min_samples, "min_samples")))


def distances_from_mean(X: Array, reference: Array | None, options: Mapping[str, Any]) -> Array:
    """Mahalanobis distances: each row's own length, once it is whitened as the reference is."""
    rows, argument = (X, "X") if reference is None else (reference, "Y")
    fitted = cache_of(rows, argument, distance_from_mean, options)
    if fitted.data.is_vector:
        raise ValueError("the reference must be a matrix of rows from the distribution, got a vector")
    if is_dask(fitted.data.array):
        raise TypeError("mahalanobis does not take Dask arrays: compute them first")
    return Call(fitted if reference is None else _cache_fitted_on(fitted, X, "X", {}), None, {}).paired()
