"""Statistics between the columns of Dask arrays, as lazy arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.arrays import is_dask, is_sparse, to_host
from gpuprox._inputs.conversion import as_array
from gpuprox._inputs.limits import Limits, Share
from gpuprox._messages import warn
from gpuprox._numerics.dask import (
    DelayedBlock,
    as_lazy_array,
    as_matrix,
    delayed_blocks,
    delayed_sum,
    delayed_summary,
    limits_per_task,
    task,
)
from gpuprox._numerics.moments import Moments, column_moments
from gpuprox._numerics.standardization import Standardization
from gpuprox._types import Array, result_dtype
from gpuprox.association._products import Summarized, from_products, standardized_product
from gpuprox.association._undefined import constant_columns_message
from gpuprox.association._variables import Columns, MatrixFunction, compute_matrix

_MAX_UNSPLIT_BYTES = 2**27  # Dask's own default for a chunk


def _as_matrix(columns: Columns, whole_axis: int) -> Any:
    values = columns.values
    if not is_dask(values) and is_sparse(values):
        values = da.from_array(values.tocsr(), chunks=values.shape, asarray=False)
    return as_matrix(values, columns.argument, whole_axis)


@on_data_device
def _tile(
    function: MatrixFunction,
    x: Columns,
    y: Columns | None,
    nan_policy: str,
    limits: Limits,
    x_values: Array,
    y_values: Array,
) -> Array:
    """On the diagonal, y is None."""
    x = x._replace(values=as_array(x_values, "X"))
    y = x if y is None else y._replace(values=as_array(y_values, "Y"))
    limits = limits._replace(is_memory_given=True)  # tasks run side by side, so none may take what is free
    return compute_matrix(function, x, y, nan_policy, limits)


def _whole_columns(columns: Columns) -> Any:
    matrix = _as_matrix(columns, 0)
    return matrix.rechunk({1: "auto"}) if matrix.nbytes > _MAX_UNSPLIT_BYTES else matrix


def by_column_blocks(function: MatrixFunction, x: Columns, y: Columns, nan_policy: str, limits: Limits) -> Array:
    """Each task holds all the rows of some columns."""
    x_matrix = _whole_columns(x)
    y_matrix = x_matrix if y is x else _whole_columns(y)
    x_blocks = delayed_blocks(x_matrix, 1)
    y_blocks = delayed_blocks(y_matrix, 1)
    dtype = result_dtype((x_matrix, y_matrix))
    limits = limits_per_task(limits, len(x_blocks) * len(y_blocks))

    def without_values(columns: Columns, matrix: Any, block: DelayedBlock) -> Columns:
        return columns._replace(values=matrix)(block.start, block.stop)._replace(values=None, table=None)

    def lazy_tile(rows: DelayedBlock, columns: DelayedBlock) -> Any:
        is_diagonal = y is x and rows.start == columns.start
        others = None if is_diagonal else without_values(y, y_matrix, columns)
        work = partial(_tile, function, without_values(x, x_matrix, rows), others, nan_policy, limits)
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        return as_lazy_array(task(work)(rows.value, columns.value), shape, dtype, x_matrix)

    return da.block([[lazy_tile(rows, columns) for columns in y_blocks] for rows in x_blocks])


def _sliceable(block: Array, argument: str) -> Array:
    return block.tocsr() if is_sparse(block) else as_array(block, argument)


@on_data_device
def _product(
    dtype: str, is_symmetric: bool, room: float, x: Array, y: Array, x_moments: Moments, y_moments: Moments
) -> Array:
    with np.errstate(all="ignore"):
        left = Summarized(_sliceable(x, "X"), Standardization.of_moments(x_moments))
        right = left if is_symmetric else Summarized(_sliceable(y, "Y"), Standardization.of_moments(y_moments))
        products = standardized_product(choose_route({"X": left.values}).backend, left, right, dtype, room)
        return products.astype("float64", copy=False)


def _warn_of_constants(moments: dict[str, Moments]) -> None:
    masks = {argument: to_host(one.unit * one.scatter == 0) for argument, one in moments.items()}
    sides = [(argument, range(mask.shape[-1]), mask) for argument, mask in masks.items()]
    if message := constant_columns_message("correlation", sides):
        warn(message)


@on_data_device
def _finish(
    dtype: str,
    n: int,
    is_symmetric: bool,
    is_correlation: bool,
    products: Array,
    x_moments: Moments,
    y_moments: Moments,
) -> Array:
    if is_correlation:
        _warn_of_constants({"X": x_moments} if is_symmetric else {"X": x_moments, "Y": y_moments})
    with np.errstate(all="ignore"):
        x = Standardization.of_moments(x_moments)
        y = x if is_symmetric else Standardization.of_moments(y_moments)
        return from_products(choose_route({"X": products}).backend, products, n, x, y, is_correlation, dtype)


def by_row_blocks(x: Columns, y: Columns, is_correlation: bool, limits: Limits) -> Array:
    """Covariance or Pearson's correlation in two passes, with no task holding more than one block of rows."""
    is_symmetric = y is x
    x_matrix = _as_matrix(x, 1)
    y_matrix = x_matrix if is_symmetric else _as_matrix(y, 1).rechunk({0: x_matrix.chunks[0]})
    x_blocks = delayed_blocks(x_matrix, 0)
    y_blocks = delayed_blocks(y_matrix, 0)
    x_moments = delayed_summary(column_moments, x_blocks)
    y_moments = x_moments if is_symmetric else delayed_summary(column_moments, y_blocks)
    dtype = result_dtype((x_matrix, y_matrix))
    product = partial(task(_product), dtype, is_symmetric, limits.bytes_for(Share.SCRATCH))
    products = delayed_sum([product(a.value, b.value, x_moments, y_moments) for a, b in zip(x_blocks, y_blocks)])
    result = task(_finish)(dtype, x.row_count, is_symmetric, is_correlation, products, x_moments, y_moments)
    return as_lazy_array(result, (x.count, y.count), dtype, x_matrix)
