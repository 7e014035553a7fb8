"""The Mahalanobis distance of a row from the mean, as a measure between the row and itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuprox._measures.fitted import mahalanobis
from gpuprox._numerics.exact import difference
from gpuprox._types import Array, Namespace


def _whiten_from_mean(
    xp: Namespace, rows: Array, *, _mean_origin: Array, _mean_offset: Array, _whitening: Array, product: Any
) -> Array:
    return product(difference(xp, rows, _mean_origin) - _mean_offset, _whitening.mT)


def _by_largest_value(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    unit = over.max(xp.abs(a))
    return a / unit, b / unit, unit, unit


# The distance is the length of the whitened row. Nothing is subtracted from that, so float32 holds it well enough.
distance_from_mean = replace(
    mahalanobis,
    encode=_whiten_from_mean,
    term=lambda xp, a, b: a * b,
    rescale=_by_largest_value,
    needs_float64=False,
    to_euclidean=None,
)
