"""Covariance and correlation."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._compiler.reductions import Paired
from gpuprox._inputs.door import Data
from gpuprox._inputs.options import NanPolicy, Resources, read_request
from gpuprox._measures import inner
from gpuprox._messages import one_of
from gpuprox._numerics.blocks import map_rows, row_blocks, summarize_rows
from gpuprox._numerics.moments import Moments, column_moments
from gpuprox._numerics.ranks import Sorted, average_ranks
from gpuprox._numerics.whitening import Whitener
from gpuprox._pairwise.cache import FittedReference
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.matrices import MatrixCollector
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace, dtype_name
from gpuprox.association._call import Variables
from gpuprox.association._products import _sizes, from_products, standardized_product, warn_of_constants
from gpuprox.association._variables import Columns, Setting
from gpuprox.measure import Measure

_PRODUCT_ROWS = 4096  # at a time, to pay for adding up the products


def _centred(xp: Namespace, a: Array, over: Any) -> Array:
    a = a - over.max(a)
    return (a - over.sum(a) / over.width) * (1 / xp.sqrt(over.width - 1))  # so that the sum cannot overflow


_PAIRWISE_COVARIANCE = Measure(
    "covariance",
    prepare=_centred,
    term=lambda xp, a, b: a * b,
    similarity=lambda xp, total: total,
    grows=False,
    invariances=frozenset({"shift"}),
)
_PEARSON = replace(inner.correlation, undefined="")


def _similarities(setting: Setting, measure: Measure, x: Array, y: Array, omit: bool) -> Array:
    """By the kernels, with variables as rows."""
    return _comparison(setting, measure, x, y, omit).run(MatrixCollector(is_similarity=True))


def _comparison(setting: Setting, measure: Measure, x: Array, y: Array, omit: bool) -> Comparison:
    request = read_request(measure, {"nan_policy": "omit"} if omit else {})
    route = Route(setting.backend, setting.route.library)
    dtype = setting.result_dtype
    reference = FittedReference(request, route, Dtypes(dtype, dtype, dtype), Data(y, "Y"))
    return Comparison(reference, x, setting.limits._replace(progress=False))


def _rows(setting: Setting, x: Columns, y: Columns, change: Any = lambda rows: rows) -> tuple[Array, Array]:
    rows = change(setting.backend.transposed(x.values))
    return rows, rows if y is x else change(setting.backend.transposed(y.values))


def _numbers_in_a_row(x: Array, y: Array) -> int:
    return sum(math.prod(array.shape) // array.shape[-2] for array in ([x] if y is x else [x, y]))


def _by_products(setting: Setting, x: Array, y: Array, scaled: bool) -> Array:
    xp, of_x = setting.xp, summarize_rows(setting.route, column_moments, x)
    of_y = of_x if y is x else summarize_rows(setting.route, column_moments, y)

    def product(start: int, stop: int) -> Array:
        left = x[..., start:stop, :]
        return standardized_product(setting.backend, left, left if y is x else y[..., start:stop, :], of_x, of_y)

    ranges = blocks_of(x.shape[-2], max(_PRODUCT_ROWS, setting.limits.memory / 12 / _numbers_in_a_row(x, y)))
    return from_products(xp, reduce(operator.add, (product(*span) for span in ranges)), of_x, of_y, scaled)


def _omits(setting: Setting, x: Columns, y: Columns) -> bool:
    xp, floats = setting.xp, [c.values for c in (x, y) if "float" in dtype_name(c.values)]
    return setting.omits_missing and (
        not setting.backend.can_read_values or any(bool(xp.any(xp.isnan(values))) for values in floats)
    )


def _suits_kernel(setting: Setting, x: Columns) -> bool:
    return x.values.shape[-2] <= setting.backend.tuning.max_kernel_product_width


def _with_gaps(setting: Setting, measure: Measure, x: Columns, y: Columns) -> Array:
    """Sums over each pair's shared rows are matrix products. Pairs whose sums cancel are measured again exactly."""
    xp, backend, own = setting.xp, setting.backend, y is x
    if backend.run_loop is None or max(x.values.ndim, y.values.ndim) > 2:
        return _similarities(setting, measure, *_rows(setting, x, y), True)
    of_x = summarize_rows(setting.route, column_moments, x.values)
    of_y = of_x if own else summarize_rows(setting.route, column_moments, y.values)

    def sums(start: int, stop: int) -> Array:
        def parts(columns: Columns, moments: Moments) -> tuple[Array, Array]:
            scores = moments.centred(columns.values[start:stop]) / _sizes(xp, moments)
            present = ~xp.isnan(columns.values[start:stop])
            return xp.where(present, scores, 0.0), xp.astype(present, scores.dtype)

        a, has_a = parts(x, of_x)
        b, has_b = (a, has_a) if own else parts(y, of_y)
        left = [a.T @ has_b, (a * a).T @ has_b]
        right = [part.T for part in left] if own else [has_a.T @ b, has_a.T @ (b * b)]
        return xp.stack([has_a.T @ has_b, a.T @ b, *left, *right])

    ranges = row_blocks(backend, x.values if x.count > y.count else y.values, _PRODUCT_ROWS)
    n, products, sum_a, squares_a, sum_b, squares_b = reduce(operator.add, (sums(*span) for span in ranges))
    scatter, scatter_a, scatter_b = products - sum_a * sum_b / n, squares_a - sum_a**2 / n, squares_b - sum_b**2 / n
    if measure.name == "correlation":
        result = xp.clip(scatter / xp.sqrt(scatter_a * scatter_b), min=-1, max=1)
        result = backend.fill_diagonal(result, 0, 1.0) if own else result
    else:
        result = scatter / (n - 1) * (_sizes(xp, of_x).T * _sizes(xp, of_y))
    sound = (scatter_a > squares_a / 16) & (scatter_b > squares_b / 16) & (xp.minimum(scatter_a, scatter_b) > 1e-100)
    i, j = (backend.contiguous(index, "int64") for index in xp.nonzero(~sound))
    if i.size:
        comparison = _comparison(setting, measure, *_rows(setting, x, y), True)
        fit, x_rows = comparison.fit, comparison.prepare(comparison.x, "X", 0)
        job = fit.job(fit.programs.similarity, x_rows, comparison.reference_rows(), setting.limits.unreported)
        result[i, j] = backend.run(job._replace(x_index=i, y_index=j), Paired())
    return result


def _products(measure: Measure, setting: Setting, x: Columns, y: Columns) -> Array:
    if _omits(setting, x, y):
        return _with_gaps(setting, measure, x, y)
    if _suits_kernel(setting, x):
        return _similarities(setting, measure, *_rows(setting, x, y), False)
    return _by_products(setting, x.values, y.values, scaled=measure.name == "correlation")


covariances, pearson = partial(_products, _PAIRWISE_COVARIANCE), partial(_products, _PEARSON)


def spearman(setting: Setting, x: Columns, y: Columns) -> Array:
    if _omits(setting, x, y):
        return _spearman_with_gaps(setting, x, y)
    rank = partial(
        map_rows,
        setting.backend,
        partial(average_ranks, setting.backend),
        limits=setting.limits.unreported,
    )
    ranks = _rows(setting, x, y, rank)
    left = x._replace(values=ranks[0].mT)
    return pearson(setting._replace(omits_missing=False), left, left if y is x else y._replace(values=ranks[1].mT))


def _spearman_with_gaps(setting: Setting, x: Columns, y: Columns) -> Array:
    """Each pair is ranked anew on the rows that both have, by counting those rows along each column's order."""
    xp, backend = setting.xp, setting.backend
    if max(x.values.ndim, y.values.ndim) > 2:
        raise ValueError("Spearman's correlation with nan_policy='omit' takes no batch axes")

    def described(rows: Array) -> tuple[Array, ...]:
        order, first, end = Sorted.of(backend, rows)
        return ~xp.isnan(rows), order, backend.unsort(first, order), backend.unsort(end, order)

    def centred_ranks(both: Array, count: Array, *places: Array) -> Array:
        def gather(values: Array, index: Array) -> Array:
            return (
                xp.take(values, index[0, :], axis=1)
                if index.shape[0] == 1
                else xp.take_along_axis(values, index, axis=1)
            )

        before = xp.cumulative_sum(gather(both, places[0]), axis=1, dtype=xp.int32, include_initial=True)
        return xp.astype((gather(before, places[1]) + gather(before, places[2]) - count) * both, setting.widest_float)

    def line(i: int) -> Array:
        parts, own = [], [part[i : i + 1, :] for part in of_x]
        skipped = i if y is x else 0
        for start, stop in blocks_of(y.count - skipped, 2**16 / x.values.shape[0]):
            others = [part[skipped + start : skipped + stop, :] for part in of_y]
            both = xp.astype(own[0] & others[0], xp.int32)
            count = xp.sum(both, axis=1, keepdims=True, dtype=xp.int32)
            a, b = centred_ranks(both, count, *own[1:]), centred_ranks(both, count, *others[1:])
            parts.append(xp.vecdot(a, b) / xp.sqrt(xp.vecdot(a, a) * xp.vecdot(b, b)))
        return xp.concat([xp.zeros(skipped, dtype=setting.widest_float, device=backend.device), *parts])

    of_x, of_y = _rows(setting, x, y, described)
    result = xp.stack(list(backend.map(line, range(x.count), setting.limits)))
    return result + xp.triu(result, k=1).mT if y is x else result


def _warning_of_constants(statistic: Any, setting: Setting, x: Columns, y: Columns) -> Array:
    result, xp = statistic(setting, x, y), setting.xp
    # A constant column is NaN against every other, so one row and one column tell whether to look.
    if setting.backend.can_read_values and any(
        bool(xp.any(xp.isnan(edge))) for edge in (result[..., :1, :], result[..., :1])
    ):
        sides = [x] if y is x else [x, y]
        warn_of_constants(
            xp, [(summarize_rows(setting.route, column_moments, c.values), c.names, c.argument) for c in sides]
        )
    return result


CORRELATIONS = {"pearson": pearson, "spearman": spearman}


def _linear(variables: Variables, statistic: Any, scaled: bool | None) -> Array:
    variables.need_rows(2, "correlation" if scaled is not False else "a covariance")
    if variables.is_dask and scaled is not None and variables.nan_policy == "propagate":
        from gpuprox.association._dask import by_row_blocks

        return variables.shaped(by_row_blocks(variables, scaled))
    return variables.shaped(variables.compute(statistic))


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
    return _linear(Variables(X, Y, nan_policy, resources, batches=True), covariances, False)


@on_data_device
def correlation(
    X: Array,
    Y: Array | None = None,
    method: Literal["pearson", "spearman"] = "pearson",
    *,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """Like `covariance`, for Pearson's or Spearman's correlation. That of a constant column is NaN.

    >>> float(gp.correlation([1, 2, 3, 4], [1, 4, 9, 100], "spearman"))
    1.0
    """
    one_of("method", method, CORRELATIONS)
    statistic = partial(_warning_of_constants, CORRELATIONS[method])
    return _linear(Variables(X, Y, nan_policy, resources, batches=True), statistic, method == "pearson" or None)


def _precisions(allow_singular: bool, setting: Setting, x: Columns, _: Columns) -> Array:
    xp, moments = setting.xp, summarize_rows(setting.route, partial(Moments.of, full=True), x.values)
    factor = Whitener(setting.backend, x.names).of_moments(moments, allow_singular)
    inverse = factor @ factor.mT
    return xp.where(setting.omits_missing | (moments.count == x.values.shape[-2]), (inverse + inverse.mT) / 2, math.nan)


@on_data_device
def inverse_covariance(X: Array, *, allow_singular: bool = False, nan_policy: NanPolicy = "propagate") -> Array:
    """The inverse of `covariance(X)`, factored in the widest float on the data's device.

    A singular covariance raises, and names the dependent columns. With `allow_singular`, a direction with no variance
    gets a very large entry, as in the Mahalanobis distance. `nan_policy="omit"` leaves out incomplete rows.

    >>> gp.inverse_covariance([[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]]).round(4)
    array([[ 0.5286, -0.2143],
           [-0.2143,  0.3571]])
    """
    variables = Variables(X, None, nan_policy, {}, batches=True)
    if variables.is_dask:
        raise TypeError("inverse_covariance does not take Dask arrays: invert the computed covariance")
    variables.need_rows(2, "a covariance")
    return variables.shaped(variables.compute(partial(_precisions, allow_singular)))
