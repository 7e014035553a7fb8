"""Derive from a measure its bound on a box of rows."""

from __future__ import annotations

import math
from functools import lru_cache

from gpuprox._compiler.compose import MeasurePrograms
from gpuprox._compiler.graph import Node, node
from gpuprox._compiler.monotone import SLACK, lower_bound
from gpuprox._compiler.program import PLAIN_SUM_TERMS
from gpuprox._compiler.trace import Symbol, leaf
from gpuprox._pairwise.search_job import SearchJob, at_least_floors

EMBEDDING_ERROR = "embedding_error"  # the scalar by which rounding may have moved two embedded rows apart


def _by_embedding(programs: MeasurePrograms, first_stat: int) -> Node:
    xp, embedding = programs.xp, programs.measure.embedding
    assert embedding
    stats = range(first_stat, first_stat + embedding.width)
    squares = sum((leaf("x_stat", k) - leaf("y_stat", k)) ** 2 for k in stats)
    euclidean = xp.maximum(xp.sqrt(squares) - leaf("scalar", EMBEDDING_ERROR), 0)
    return (embedding.least_distance(xp, euclidean) * (1 - SLACK)).node


@lru_cache(maxsize=256)
def _of_distance(
    programs: MeasurePrograms, nonnegative: frozenset[Node], has_long_sums: bool, stat_count: int
) -> Node | None:
    xp, exact = programs.xp, programs.complete_distance
    if programs.measure.embedding:
        bound: Node | None = _by_embedding(programs, stat_count)
    else:
        bound = lower_bound(exact, nonnegative, has_long_sums)
    if bound is None:
        return None
    # An infinite query in an infinite box gives NaN, which rules out nothing.
    value = xp.where(Symbol(bound) > -math.inf, Symbol(bound), -math.inf)
    if bound is not exact:  # with any slack, copies of one row could never lose a tie together
        value = xp.repair(leaf("spread") == 0, Symbol(exact), value)
    return value.node


@lru_cache(maxsize=32)
def _nonnegative_leaves(scalars: tuple[tuple[str, float], ...], weights: Node | None) -> frozenset[Node]:
    leaves = {node("scalar", value=name) for name, value in scalars if value >= 0}
    return frozenset(leaves if weights is None else leaves | {weights})


def box_bound(search: SearchJob) -> Node | None:
    """The `bound` of a `Descent`, if the measure has one. An embedding's coordinates follow the job's statistics."""
    fit = search.fit
    weights = fit.programs.keywords["w"].node if "w" in fit.programs.keywords else None
    nonnegative = _nonnegative_leaves(tuple(fit.scalars.items()), weights)
    bound = _of_distance(fit.programs, nonnegative, fit.width > PLAIN_SUM_TERMS, search.job.x.stat_count)
    if bound is None:
        return None
    if search.floor_stat is not None:
        bound = at_least_floors(bound, search.floor_stat)
    return search.labels.applied(bound, of_boxes=True)
