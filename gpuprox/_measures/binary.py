"""Measures of matching codes, and of presence. In the binary family a row holds 1 for present and 0 for absent."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpuprox._measures.shared import ratio
from gpuprox._types import Array, Namespace
from gpuprox.measure import METRIC, SEMIMETRIC, Measure, call_hook

_ACCEPTS = frozenset({"w", "omit", "sparse", "bits"})

hamming = Measure(
    "hamming",
    term=lambda xp, a, b: a != b,
    finish=lambda xp, differ, *, width: xp.clip(differ / width, max=1),
    similarity=lambda xp, differ, *, width: xp.clip((width - differ) / width, 0),
    grows=False,
    reads="codes",
    accepts=_ACCEPTS,
    falls_with_overlap=True,
    aliases=("smc", "matching"),
    formula="the share of attributes that differ",
    bounds=(0, 1),
    axioms=METRIC,
    invariances=frozenset({"common_scale", "common_shift"}),
)


def _odds(name: str, term: Callable[..., Any], against_and_for: Callable[..., Any], **declared: Any) -> Measure:
    """The distance is against / (against + for), and 0 when nothing is against."""

    def shares(xp: Namespace, totals: tuple[Array, ...], named: dict[str, Any]) -> tuple[Array, Array]:
        against, support = call_hook(against_and_for, named, *totals)
        return ratio(xp, against, against + support), xp.where(against == 0, 1, support / (against + support))

    return Measure(
        name,
        term,
        finish=lambda xp, *totals, **named: shares(xp, totals, named)[0],
        similarity=lambda xp, *totals, **named: shares(xp, totals, named)[1],
        **_BINARY | declared,
    )


def _both_and_one(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    return a * b, (a - b) ** 2


def _both_and_each(xp: Namespace, a: Array, b: Array) -> tuple[Array, ...]:
    return a * b, a * (1 - b), (1 - a) * b


def _are_tversky_weights(*, alpha: float, beta: float) -> bool:
    return (alpha >= 0) & (alpha < math.inf) & (beta >= 0) & (beta < math.inf)


def _check_tversky(*, alpha: float, beta: float) -> None:
    if not _are_tversky_weights(alpha=alpha, beta=beta):
        raise ValueError(f"alpha and beta must be finite and at least 0, got {alpha} and {beta}")


_BINARY: dict[str, Any] = {
    "reads": "presence",
    "accepts": _ACCEPTS,
    "grows": False,
    "falls_with_overlap": True,
    "bounds": (0, 1),
    "axioms": METRIC,
    "invariances": frozenset({"scale", "common_scale"}),
}

jaccard = _odds(
    "jaccard", _both_and_one, lambda both, one: (one, both), is_at_most_cosine=True, formula="one / (one + both)"
)

dice = _odds(
    "dice",
    _both_and_one,
    lambda both, one: (one, 2 * both),
    is_at_most_cosine=True,
    formula="one / (one + 2 both)",
    axioms=SEMIMETRIC | {"identity"},
)

sokalsneath = _odds(
    "sokalsneath",
    _both_and_one,
    lambda both, one: (2 * one, both),
    is_at_most_cosine=True,
    formula="2 one / (2 one + both)",
)

rogerstanimoto = _odds(
    "rogerstanimoto",
    lambda xp, a, b: ((a - b) ** 2, 1 - (a - b) ** 2),
    lambda one, same: (2 * one, same),
    formula="2 one / (2 one + both + neither)",
)

russellrao = _odds(
    "russellrao",
    lambda xp, a, b: (a * b, 1 - a * b),
    lambda both, others: (others, both),
    formula="1 − both / width",
    axioms=frozenset({"nonnegative", "symmetric", "triangle"}),
)

tversky = _odds(
    "tversky",
    _both_and_each,
    lambda both, only_a, only_b, *, alpha, beta: (alpha * only_a + beta * only_b, both),
    parameters={"alpha": 1, "beta": 1},
    variant=_check_tversky,
    allows=_are_tversky_weights,
    formula="1 − both / (both + α only a + β only b)",
    axioms=frozenset({"nonnegative", "zero_diagonal"}),
)


def _discordant_share(xp: Namespace, both: Array, only_a: Array, only_b: Array, neither: Array) -> Array:
    return ratio(xp, only_a * only_b, only_a * only_b + both * neither)


yule = Measure(
    "yule",
    term=lambda xp, a, b: (*_both_and_each(xp, a, b), (1 - a) * (1 - b)),
    finish=lambda xp, *counts: 2 * _discordant_share(xp, *counts),
    similarity=lambda xp, both, a, b, neither: xp.where(
        a * b == 0, 1, (both * neither - a * b) / (both * neither + a * b)
    ),
    formula="2 only a · only b / (only a · only b + both · neither)",
    **_BINARY,
)
yule = replace(yule, bounds=(0, 2), axioms=SEMIMETRIC)
