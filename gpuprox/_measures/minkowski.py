"""Norms of the difference between two rows."""

from __future__ import annotations

import math
from typing import Any

from gpuprox._measures.shared import by_largest_difference
from gpuprox._types import Array, Namespace
from gpuprox.measure import METRIC, SEMIMETRIC, Measure

_SHIFTS = frozenset({"common_shift"})
# An array p may be infinite, and a power of 0 would turn 0, inf and NaN into 1. This is too small to change the rest.
_LEAST_EXPONENT = 1e-30


def _squared_unit(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    a, b, unit, _ = by_largest_difference(xp, a, b, over)
    return a, b, unit, unit, unit


def _if_weighted(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...] | None:
    """A sum of magnitudes overflows only if its answer does, unless a small weight would bring it back."""
    return None if over.weights is None else by_largest_difference(xp, a, b, over)


euclidean = Measure(
    "euclidean",
    term=lambda xp, a, b: (a - b) ** 2,
    finish=lambda xp, total: xp.sqrt(total),
    rescale=by_largest_difference,
    to_euclidean=lambda distance: distance,
    aliases=("l2",),
    formula="√Σ(a − b)²",
    axioms=METRIC,
    invariances=_SHIFTS,
)

sqeuclidean = Measure(
    "sqeuclidean",
    term=euclidean.term,
    rescale=_squared_unit,
    to_euclidean=lambda distance: distance**0.5,
    formula="Σ(a − b)²",
    axioms=SEMIMETRIC | {"identity"},
    invariances=_SHIFTS,
)

cityblock = Measure(
    "cityblock",
    term=lambda xp, a, b: xp.abs(a - b),
    rescale=_if_weighted,
    aliases=("manhattan", "l1"),
    formula="Σ|a − b|",
    axioms=METRIC,
    invariances=_SHIFTS,
)

chebyshev = Measure(
    "chebyshev",
    term=cityblock.term,
    reduce="max",
    aliases=("supremum", "linf"),
    formula="max |a − b|",
    axioms=METRIC,
    invariances=_SHIFTS,
)


def _is_order(*, p: float) -> bool:
    return p > 0


def _special_order(*, p: float) -> Measure | None:
    if not _is_order(p=p):
        raise ValueError(f"p must be greater than 0, got {p}")
    return {1: cityblock, 2: euclidean, math.inf: chebyshev}.get(p)


minkowski = Measure(
    "minkowski",
    term=lambda xp, a, b, *, p: xp.abs(a - b) ** p,
    finish=lambda xp, total, *, p: total ** (1 / p + _LEAST_EXPONENT),
    parameters={"p": 2},
    variant=_special_order,
    allows=_is_order,
    rescale=by_largest_difference,
    formula="(Σ|a − b|^p)^(1/p); a metric for p ≥ 1",
    axioms=METRIC,
    invariances=_SHIFTS,
)
