"""Reductions of the distances between rows that never hold their matrix, and the parts of one distance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._calls import call_of
from gpuprox._inputs.options import Options
from gpuprox._measures import is_metric
from gpuprox._pairwise.aggregates import aggregated, silhouettes
from gpuprox._pairwise.contributions import dense, like_the_input
from gpuprox._types import Array
from gpuprox.reference import Metric


@on_data_device
def aggregate(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "euclidean",
    *,
    how: Literal["sum", "mean", "min", "max", "logsumexp"] = "sum",
    transform: Callable[[Any, Any], Any] | None = None,
    values: Array | None = None,
    by: Any = None,
    **options: Unpack[Options],
) -> Array:
    """For each row i of `X`, `how` over the rows j of `Y` of `values[j] * transform(xp, distance[i, j])`.

    The result has the shape (..., n), then an axis of labels if there is a `by`, and one of columns if `values` has.

    Args:
        Y: By default `X`, and each row's pair with itself is then left out. Pass `X` again to count it.
        how: "sum", "mean", "min", "max" or "logsumexp". The mean divides by the number of terms.
        transform: An elementwise function of `(xp, distance)`, which is traced into the kernel. It may read numbers,
            and tensors of one number that need a gradient.
        values: Of shape (m,) or (m, columns). With "sum", the result is a kernel matrix times them.
        by: A label for each row of `Y`. Each label gets its own result, in the order of `np.unique(by)`.
        **options: As for `cdist`.

    >>> gp.aggregate([[0], [1], [5]], how="max")
    array([5., 4., 5.])
    >>> gp.aggregate([[0]], [[1], [2], [5]], transform=lambda xp, d: 1 / d, by=["near", "near", "far"])
    array([[0.2, 1.5]])
    """
    return aggregated(call_of(X, Y, metric, options), how, transform, values, by)


@on_data_device
def silhouette(X: Array, labels: Any, metric: Metric = "euclidean", **options: Unpack[Options]) -> Array:
    """For each row, (b − a) / max(a, b): from −1 in the wrong cluster to 1 in a tight and distant one.

    a is its mean distance to the other rows of its cluster, and b is the least such mean for another cluster. A cluster
    of one row scores 0. The mean of the result is the silhouette score. It takes the options of `cdist`.

    >>> gp.silhouette([[0], [1], [4], [20]], ["a", "a", "a", "b"]).round(2)
    array([0.88, 0.89, 0.78, 0.  ])
    """
    return silhouettes(call_of(X, None, metric, options), labels)


@on_data_device
def contributions(X: Array, Y: Array, metric: Metric = "euclidean", **options: Unpack[Options]) -> Any:
    """Each column's part in `paired_distances(X, Y)`. A row of the result adds up to that distance.

    It is for measures that sum one term, such as Gower, Hamming, Manhattan and Canberra. Where a root comes last, as in
    the Euclidean distance, each column gets its term's share. A table gives a table with the same columns. It takes the
    options of `cdist`.

    >>> gp.contributions([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([[1.8, 3.2],
           [0. , 1. ]])
    """
    if Y is None or is_metric(Y):
        raise TypeError(f"Y must be an array or a table, got {Y!r}")
    call = call_of(dense(X), dense(Y), metric, options)
    return like_the_input(call.contributions(), [(X, call.x), (Y, call.y)])
