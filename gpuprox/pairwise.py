"""Matrices of proximities between rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._calls import call_of, distances_from_mean, similarities
from gpuprox._inputs.door import read_data
from gpuprox._inputs.options import Options
from gpuprox._measures import is_metric
from gpuprox._messages import one_of
from gpuprox._numerics.condensed import to_condensed, to_square
from gpuprox._types import Array
from gpuprox.reference import Metric


@on_data_device
def cdist(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "euclidean",
    *,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """The dissimilarity of each row of `X` to each row of `Y`, in their array library and on their device.

    Args:
        X: Rows, of shape (..., n, width). Leading axes are batches that broadcast, and a vector is one row.
        Y: The reference rows, on which a measure is fitted. By default `X`, and the metric may then stand here.
        metric: A name from `measures()`, a `Measure`, a function of two rows that is written with NumPy, or a
            `Reference`, whose measure, options and fit then apply.
        out: An array in C order to write the result to. It may be memory-mapped.
        w: A weight for each column: a sequence, or a mapping in which unnamed columns weigh 1.
        nan_policy: "propagate", "omit" to compare each pair on the attributes that both have, or "raise".
        dtype: Of the result: float32 or float64. By default float32 for such input, and float64 for anything else.
        bits: Says that rows are `packbits` bytes holding this many bits.
        memory: Bytes of workspace, beyond the result and the prepared rows. By default 256 MiB.
        threads: How many to use on the CPU. By default, all.
        progress: Whether to show a bar.
        device: "cuda" streams host data through the GPU, and returns a host array.
        **options: The measure's own, such as `p`, `V`, `VI`, `cov`, `kinds` or `alpha`. A function gets these, and `w`.

    >>> gp.cdist([[0, 0], [3, 4]], [[3, 0], [0, 4], [3, 4]])
    array([[3., 4., 5.],
           [4., 3., 0.]])
    """
    return call_of(X, Y, metric, options, out).matrix()


@on_data_device
def similarity(
    X: Array,
    Y: Array | None = None,
    metric: Metric = "cosine",
    *,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """Like `cdist`, for the measures that have a similarity.

    >>> float(gp.similarity([1, 1, 0, 1], [1, 0, 1, 1], "jaccard"))
    0.5
    """
    return similarities(call_of(X, Y, metric, options, out, default_metric="cosine"))


@on_data_device
def pdist(X: Array, metric: Metric = "euclidean", *, out: Array | None = None, **options: Unpack[Options]) -> Array:
    """The upper triangle of `cdist(X)`, row by row, as SciPy orders it. The square matrix is never made.

    >>> gp.pdist([[0, 2], [2, 0], [3, 1], [5, 1]], "cityblock")
    array([4., 4., 6., 2., 4., 2.])
    """
    return call_of(X, None, metric, options, out).condensed()


@on_data_device
def paired_distances(
    X: Array, Y: Array, metric: Metric = "euclidean", *, out: Array | None = None, **options: Unpack[Options]
) -> Array:
    """The dissimilarity of each row of `X` to the same row of `Y`. Either may be a single row.

    >>> gp.paired_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([5., 1.])
    """
    if Y is None or is_metric(Y):
        raise TypeError(f"Y must be an array or a table, got {Y!r}")
    return call_of(X, Y, metric, options, out).paired()


@on_data_device
def mahalanobis(X: Array, reference: Array | None = None, **options: Unpack[Options]) -> Array:
    """How far each row of `X` is from the mean of `reference`, in units of its covariance. By default that is `X`.

    It takes `cov`, `VI` and `allow_singular`.

    >>> gp.mahalanobis([[2, 2.2], [9, -4]], [[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]]).round(2)
    array([0.  , 7.63])
    """
    return distances_from_mean(X, reference, options)


@on_data_device
def blocks(
    X: Array, Y: Array | None = None, metric: Metric = "euclidean", **options: Unpack[Options]
) -> Iterator[tuple[slice, slice, Array]]:
    """Yield `(rows, columns, block)`, where `block` is `cdist(X, Y)[..., rows, columns]` and fits within `memory`.

    >>> float(max(block.max() for rows, columns, block in gp.blocks([[0], [2], [7]], memory=100)))
    7.0
    """
    return call_of(X, Y, metric, options).blocks()


@on_data_device
def squareform(D: Array, force: Literal["no", "tovector", "tomatrix"] = "no", checks: bool = True) -> Array:
    """Turn the result of `pdist` into a square matrix, or a symmetric matrix with a zero diagonal into that form.

    Input is a matrix if its last two axes are equal in length. Any other leading axes are batches.

    Args:
        force: "tovector" raises unless `D` is a square matrix, and "tomatrix" raises if it is one.
        checks: If False, a matrix gives its upper triangle, whatever its other entries are.

    >>> gp.squareform([1, 2, 3])
    array([[0, 1, 2],
           [1, 0, 3],
           [2, 3, 0]])
    >>> gp.squareform(_)
    array([1, 2, 3])
    """
    direction = force.lower() if isinstance(force, str) else force
    one_of("force", direction, ("no", "tovector", "tomatrix"))
    D = read_data(D, "D", vector="keep").array
    if D.ndim == 0:
        raise ValueError("D must be a condensed vector or a square matrix, got a single number")
    is_square = D.ndim > 1 and D.shape[-1] == D.shape[-2]
    if direction == ("tomatrix" if is_square else "tovector"):
        wanted = "a condensed vector" if is_square else "a square matrix"
        raise ValueError(f"D must be {wanted} for force={force!r}, got shape {tuple(D.shape)}")
    return to_condensed(D, checks) if is_square else to_square(D)
