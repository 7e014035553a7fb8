"""Measures built on the inner product."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gpuprox._measures.shared import by_largest_value, ratio, shrink
from gpuprox._types import Array, Namespace
from gpuprox.measure import SEMIMETRIC, Measure

_WITH_BITS = frozenset({"w", "omit", "sparse", "bits"})


def _apart_and_together(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    return (a - b) ** 2, a * b


def _unit(xp: Namespace, a: Array, over: Any) -> Array:
    return a * (1 / xp.sqrt(over.sum(a**2)))


def _direction(xp: Namespace, a: Array, over: Any) -> Array:
    return _unit(xp, a * shrink(xp, over.max(xp.abs(a))), over)


def _centred_direction(xp: Namespace, a: Array, over: Any) -> Array:
    # Taking away one of the row's own values is exact when the row is far from the origin. A mean is not.
    half = 0.5 * a
    top = over.max(half)
    a = (half - top) * shrink(xp, top + over.max(-half))
    return _unit(xp, a - over.sum(a) / over.width, over)


def _cosine(xp: Namespace, apart: Array, together: Array) -> Array:
    # Only the differences give exactly 1 for equal rows.
    return xp.clip(xp.repair(together > 0.9999, 1 - 0.5 * apart, together), -1, 1)


cosine = Measure(
    "cosine",
    prepare=_direction,
    term=_apart_and_together,
    finish=lambda xp, apart, together: xp.clip(0.5 * apart, max=2),
    similarity=_cosine,
    grows=False,
    accepts=_WITH_BITS,
    undefined="are all zero",
    to_euclidean=lambda distance: (2 * distance) ** 0.5,
    is_cosine=True,
    is_at_most_cosine=True,
    falls_with_overlap=True,
    formula="1 − a·b / (‖a‖ ‖b‖)",
    bounds=(0, 2),
    axioms=SEMIMETRIC,
    invariances=frozenset({"scale", "common_scale"}),
)

correlation = replace(
    cosine,
    name="correlation",
    prepare=_centred_direction,
    accepts=frozenset({"w", "omit", "sparse"}),
    undefined="are constant",
    is_at_most_cosine=False,
    aliases=("pearson",),
    formula="cosine of the rows less their means",
    invariances=frozenset({"scale", "shift", "common_scale", "common_shift"}),
)

spearman = replace(
    correlation,
    name="spearman",
    encode=lambda xp, rows, *, ranks: ranks(rows),
    accepts=frozenset({"w"}),
    aliases=(),
    formula="correlation of the ranks within each row",
)

tanimoto = Measure(
    "tanimoto",
    term=_apart_and_together,
    finish=lambda xp, apart, together: xp.clip(ratio(xp, apart, apart + together), max=4 / 3),
    similarity=lambda xp, apart, together: xp.where(apart == 0, 1, xp.clip(together / (apart + together), -1 / 3)),
    rescale=by_largest_value,
    grows=False,
    accepts=_WITH_BITS,
    is_at_most_cosine=True,
    falls_with_overlap=True,
    aliases=("extended_jaccard",),
    formula="1 − a·b / (a·a + b·b − a·b)",
    bounds=(0, 4 / 3),
    axioms=SEMIMETRIC | {"identity"},
    invariances=frozenset({"common_scale"}),
)


def _each_by_its_largest(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    a_unit, b_unit = over.max(xp.abs(a)), over.max(xp.abs(b))
    return a / a_unit, b / b_unit, xp.maximum(a_unit, b_unit), a_unit, b_unit


dot = Measure(
    "dot",
    term=lambda xp, a, b: a * b,
    finish=lambda xp, total: 0 - total,
    similarity=lambda xp, total: total,
    rescale=_each_by_its_largest,
    is_dot=True,
    formula="−a·b",
    bounds=(-math.inf, math.inf),
    axioms=frozenset({"symmetric"}),
)
