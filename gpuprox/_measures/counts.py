"""Measures between counts, and between the distributions that they give."""

from __future__ import annotations

import math
from typing import Any

from gpuprox._measures.shared import by_largest_value, ratio, shrink
from gpuprox._types import Array, Namespace
from gpuprox.measure import METRIC, SEMIMETRIC, Measure


def _relative_difference(xp: Namespace, a: Array, b: Array) -> Array:
    a, b = 0.5 * a, 0.5 * b  # so that the sum cannot overflow
    return ratio(xp, xp.abs(a - b), xp.abs(a) + xp.abs(b))


canberra = Measure(
    "canberra",
    term=_relative_difference,
    formula="Σ |a − b| / (|a| + |b|)",
    axioms=METRIC,
    invariances=frozenset({"common_scale"}),
)

braycurtis = Measure(
    "braycurtis",
    term=lambda xp, a, b: (xp.abs(a - b), xp.abs(a + b)),
    finish=lambda xp, apart, total: xp.where(apart == 0, 0, apart / total),
    rescale=by_largest_value,
    grows=False,
    formula="Σ|a − b| / Σ|a + b|; at most 1 for counts",
    axioms=SEMIMETRIC | {"identity"},
    invariances=frozenset({"common_scale"}),
)


def _shares(xp: Namespace, a: Array, over: Any) -> Array:
    a = xp.where(a < 0, math.nan, a) * shrink(xp, over.max(xp.abs(a)))
    return a * (1 / over.sum(a))


def _refuse_negative_mass(xp: Namespace, rows: Array, argument: str) -> None:
    if not xp.isdtype(rows.dtype, "bool") and bool(xp.any(rows < 0)):
        raise ValueError(f"{argument} holds a value below 0, but a distribution has no negative mass")


_DISTRIBUTIONS: dict[str, Any] = {
    "check": _refuse_negative_mass,
    "grows": False,
    "undefined": "are all zero",
    "invariances": frozenset({"scale", "common_scale"}),
}


def _jensen_shannon_term(xp: Namespace, a: Array, b: Array) -> Array:
    # The sum is stationary in t, so t may be moved to where 1 ± t is exact and never 0.
    t = ratio(xp, a - b, a + b) * (1 - 2 * float(xp.finfo(a.dtype).eps))
    t = (t + 3) - 3
    return a * xp.log(1 + t) + b * xp.log(1 - t)


jensenshannon = Measure(
    "jensenshannon",
    prepare=_shares,
    term=_jensen_shannon_term,
    finish=lambda xp, total: xp.sqrt(xp.clip(0.5 * total, 0, math.log(2))),
    formula="√(½ KL(p‖m) + ½ KL(q‖m)), m = (p + q) / 2",
    bounds=(0, math.sqrt(math.log(2))),
    axioms=SEMIMETRIC | {"triangle"},
    **_DISTRIBUTIONS,
)

hellinger = Measure(
    "hellinger",
    prepare=lambda xp, a, over: xp.sqrt(_shares(xp, a, over)),
    term=lambda xp, a, b: (a - b) ** 2,
    finish=lambda xp, total: xp.sqrt(xp.clip(0.5 * total, max=1)),
    to_euclidean=lambda distance: math.sqrt(2) * distance,
    formula="√(½ Σ(√p − √q)²)",
    bounds=(0, 1),
    axioms=SEMIMETRIC | {"triangle"},
    **_DISTRIBUTIONS,
)


def _kl_term(xp: Namespace, a: Array, b: Array) -> Array:
    # Each logarithm reads one row alone, so a kernel takes it once for many pairs.
    log_a, log_b = (xp.log(xp.where(row == 0, 1, row)) for row in (a, b))
    return xp.where(b == 0, xp.where(a > 0, math.inf, a), a * (log_a - log_b))


kl_divergence = Measure(
    "kl_divergence",
    prepare=_shares,
    term=_kl_term,
    finish=lambda xp, total: xp.clip(total, 0),
    formula="Σ p log(p / q), in nats",
    axioms=frozenset({"nonnegative", "zero_diagonal"}),
    **_DISTRIBUTIONS,
)
