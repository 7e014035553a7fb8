"""Covariance and correlation as matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from array_api_compat import device

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import library
from gpuprox._messages import columns_where, warn
from gpuprox._numerics.blocks import map_rows
from gpuprox._numerics.moments import Moments
from gpuprox._types import Array, Namespace


def _sizes(xp: Namespace, moments: Moments) -> Array:
    deviation = moments.deviation()
    return xp.where(deviation == 0, 1.0, deviation)


def standardized_product(backend: Backend, x: Array, y: Array, of_x: Moments, of_y: Moments) -> Array:
    """What some rows add to the correlations of the whole. A constant column gives 0."""

    def scores(rows: Array, moments: Moments) -> Array:
        factor = 1 / _sizes(backend.xp, moments) / backend.xp.sqrt(moments.count - 1)
        return map_rows(backend, lambda part: moments.centred(part) * factor, rows)

    left = scores(x, of_x)
    return left.mT @ (left if y is x else scores(y, of_y))


def from_products(xp: Namespace, products: Array, of_x: Moments, of_y: Moments, scaled: bool) -> Array:
    """Correlations if `scaled`, and else covariances."""
    if of_x is of_y and library(products) != "numpy":  # NumPy's product with a transpose is symmetric already
        products = (products + products.mT) / 2
    if not scaled:
        return products * (_sizes(xp, of_x).mT * _sizes(xp, of_y))
    products = xp.clip(products, min=-1, max=1)
    if of_x is of_y:
        own = xp.eye(products.shape[-1], dtype=xp.bool, device=device(products))
        products = xp.where(own & ~xp.isnan(products), 1.0, products)
    return xp.where((of_x.deviation().mT == 0) | (of_y.deviation() == 0), math.nan, products)


def warn_of_constants(xp: Namespace, sides: Sequence[tuple[Moments, Sequence[Any], str]]) -> None:
    constant = [(moments.unit * moments.scatter == 0, names, argument) for moments, names, argument in sides]
    places = [
        f"{columns_where(xp, flags, names)} of {argument}" for flags, names, argument in constant if xp.any(flags)
    ]
    if places:
        warn(f"correlation is NaN for columns that are constant: {'; '.join(places)}")
