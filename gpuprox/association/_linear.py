"""The public functions for covariance and correlation."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_sparse
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._messages import one_of
from gpuprox._numerics.blocks import summarize_rows
from gpuprox._numerics.moments import Moments
from gpuprox._numerics.whitening import Whitener
from gpuprox._types import Array
from gpuprox.association._call import ColumnCall
from gpuprox.association._distance import DISTANCE
from gpuprox.association._kendall import KENDALL
from gpuprox.association._products import COVARIANCE, PEARSON, Linear
from gpuprox.association._spearman import SPEARMAN
from gpuprox.association._statistic import Statistic
from gpuprox.association._variables import Columns, Setting
from gpuprox.association._xi import XI

CORRELATIONS = {"pearson": PEARSON, "spearman": SPEARMAN, "kendall": KENDALL, "distance": DISTANCE, "xi": XI}
_MATRICES_TO_INVERT = 4  # held at once, at the least


def _matrix(call: ColumnCall, statistic: Statistic) -> Array:
    if call.is_dask and isinstance(statistic, Linear) and call.nan_policy == "propagate":
        from gpuprox.association._dask import by_row_blocks  # Dask is optional

        return call.shaped(by_row_blocks(call.x, call.y, statistic.is_correlation, call.limits))
    return call.shaped(call.compute(statistic.result))


@on_data_device
def covariance(
    X: Array, Y: Array | None = None, *, nan_policy: NanPolicy = "propagate", **resources: Unpack[Resources]
) -> Array:
    """The covariance of each column of `X` with each column of `Y`, over n − 1. By default `Y` is `X`.

    A vector is one variable, whose axis is dropped. Leading axes are batches, and a table's names label the result.
    With `nan_policy="omit"` each pair is measured on the rows that both have.

    >>> gp.covariance([[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]])
    array([[2.5, 1.5],
           [1.5, 3.7]])
    """
    call = ColumnCall(X, Y, nan_policy, resources, allow_batches=True)
    call.need_rows(2, "a covariance")
    return _matrix(call, COVARIANCE)


@on_data_device
def correlation(
    X: Array,
    Y: Array | None = None,
    method: Literal["pearson", "spearman", "kendall", "distance", "xi"] = "pearson",
    *,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """Like `covariance`, for a correlation. That of a constant column is NaN.

    Args:
        method: "pearson" sees straight lines. "spearman" and "kendall" (tau-b) see rising or falling curves.
            "distance" is Székely's, from 0 to 1, and sees any dependence. "xi" is Chatterjee's, and nears 1 as y
            becomes a function of x. It is not symmetric: entry [i, j] takes column i of `X` as x. Its ties in x are
            broken by one fixed shuffle of the rows, so a table that is sorted by y does not score higher.

    >>> float(gp.correlation([1, 2, 3, 4], [1, 4, 9, 100], "spearman"))
    1.0
    >>> x = np.random.default_rng(0).uniform(-1, 1, 1000)
    >>> gp.correlation(np.column_stack([x, x**2]), method="xi").round(2)
    array([[1.  , 0.99],
           [0.27, 1.  ]])
    """
    one_of("method", method, CORRELATIONS)
    reads = "order" if method in ("kendall", "xi") else "numbers"
    call = ColumnCall(X, Y, nan_policy, resources, reads, allow_batches=True)
    call.need_rows(2, "correlation")
    return _matrix(call, CORRELATIONS[method])


def _precisions(allow_singular: bool, setting: Setting, x: Columns, _: Columns) -> Array:
    values = x.values.tocsr() if is_sparse(x.values) else x.values
    whitener = Whitener(setting.backend, x.names)
    whitener.check_row_count(x.row_count, allow_singular)
    moments = summarize_rows(setting.route, partial(Moments.of, full=True), values)
    factor = whitener.of_moments(moments, allow_singular)
    inverse = factor @ factor.mT
    is_defined = setting.omits_missing | (moments.count == x.row_count)
    return setting.as_result(setting.xp.where(is_defined, (inverse + inverse.mT) / 2, math.nan))


@on_data_device
def inverse_covariance(X: Array, *, allow_singular: bool = False, nan_policy: NanPolicy = "propagate") -> Array:
    """The inverse of `covariance(X)`, factored in the widest float on the data's device.

    A singular covariance raises, and names the dependent columns. With `allow_singular`, a direction with no variance
    gets a very large entry, as in the Mahalanobis distance. `nan_policy="omit"` leaves out incomplete rows.

    >>> gp.inverse_covariance([[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]]).round(4)
    array([[ 0.5286, -0.2143],
           [-0.2143,  0.3571]])
    """
    call = ColumnCall(X, None, nan_policy, {}, allow_batches=True)
    if call.is_dask:
        raise TypeError("inverse_covariance does not take Dask arrays: invert the computed covariance")
    call.need_rows(2, "a covariance")
    return call.shaped(call.compute(partial(_precisions, allow_singular), _MATRICES_TO_INVERT))
