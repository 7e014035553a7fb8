"""Statistics between the columns of Dask arrays, as lazy arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat import array_namespace

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.conversion import as_array
from gpuprox._inputs.limits import Limits
from gpuprox._numerics.dask import (
    as_lazy_array,
    as_matrix,
    delayed_blocks,
    delayed_sum,
    delayed_summary,
    limits_per_task,
    task,
)
from gpuprox._numerics.moments import Moments, column_moments
from gpuprox._types import Array, result_dtype
from gpuprox.association._products import from_products, standardized_product, warn_of_constants
from gpuprox.association._variables import Columns, Statistic, computed


@on_data_device
def _block(
    statistic: Statistic, x: Columns, y: Columns | None, nan_policy: str, limits: Limits, a: Array, b: Array
) -> Array:
    x, b = x._replace(values=as_array(a, "X")), as_array(b, "Y")
    return computed(statistic, x, x if y is None else y._replace(values=b), nan_policy, limits)


def by_column_blocks(statistic: Statistic, variables: Any) -> Array:
    """Each task holds all the rows of some columns."""
    x, y = variables.x, variables.y
    left, right = (
        as_matrix(c.values, c.argument, 0).rechunk({1: "auto"} if c.values.nbytes > 2**27 else {}) for c in (x, y)
    )
    xs, ys, real = delayed_blocks(left, 1), delayed_blocks(right, 1), result_dtype((left, right))
    limits = limits_per_task(variables.limits, len(xs) * len(ys))

    def block(i: tuple[int, int, Any], j: tuple[int, int, Any]) -> Any:
        own, other = (c(*span[:2])._replace(values=None, table=None) for c, span in ((x, i), (y, j)))
        work = partial(_block, statistic, own, None if y is x and i[0] == j[0] else other, variables.nan_policy, limits)
        return as_lazy_array(task(work)(i[2], j[2]), (i[1] - i[0], j[1] - j[0]), real, left)

    return da.block([[block(i, j) for j in ys] for i in xs])


@on_data_device
def _product(own: bool, x: Array, y: Array, of_x: Moments, of_y: Moments) -> Array:
    x, y = as_array(x, "X"), as_array(y, "Y")
    with np.errstate(all="ignore"):
        return standardized_product(choose_route({"X": x}).backend, x, x if own else y, of_x, of_y)


@on_data_device
def _finish(real: str, own: bool, scaled: bool, products: Array, of_x: Moments, of_y: Moments) -> Array:
    xp = array_namespace(products)
    if scaled:
        sides = {"X": of_x} if own else {"X": of_x, "Y": of_y}
        warn_of_constants(xp, [(moments, range(moments.mean.shape[-1]), name) for name, moments in sides.items()])
    with np.errstate(all="ignore"):
        return from_products(xp, products, of_x, of_x if own else of_y, scaled).astype(real)


def by_row_blocks(variables: Any, scaled: bool) -> Array:
    """Covariance or Pearson's correlation in two passes, with no task holding more than one block of rows."""
    own, x = variables.y is variables.x, as_matrix(variables.x.values, "X", 1)
    y = x if own else as_matrix(variables.y.values, "Y", 1).rechunk({0: x.chunks[0]})
    xs, ys, real = *(delayed_blocks(array, 0) for array in (x, y)), result_dtype((x, y))
    of_x, of_y = (delayed_summary(column_moments, blocks) for blocks in (xs, ys))
    moments = of_x, of_x if own else of_y
    products = delayed_sum([task(_product)(own, a.value, b.value, *moments) for a, b in zip(xs, ys)])
    return as_lazy_array(task(_finish)(real, own, scaled, products, *moments), (x.shape[1], y.shape[1]), real, x)
