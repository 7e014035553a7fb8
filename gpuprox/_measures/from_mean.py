"""The Mahalanobis distance of a row from the mean, as a measure between the row and itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuprox._measures.fitted import mahalanobis
from gpuprox._types import Array, Namespace


def _by_largest_value(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    unit = over.max(xp.abs(a))
    return a / unit, b / unit, unit, unit


# Whitened rows are centred on the mean, so the distance is a row's length.
distance_from_mean = replace(mahalanobis, term=lambda xp, a, b: a * b, rescale=_by_largest_value, to_euclidean=None)
