"""Derive from a measure its bound on a box of rows."""

from __future__ import annotations

import math
from functools import lru_cache

from gpuprox._compiler.compose import MeasurePrograms
from gpuprox._compiler.graph import Node, node
from gpuprox._compiler.monotone import SLACK, lower_bound
from gpuprox._compiler.program import PLAIN_SUM_TERMS
from gpuprox._compiler.trace import Symbol, leaf
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.labels import LabelRule

EMBEDDING_ERROR = "embedding_error"  # the scalar by which rounding may have moved two embedded rows apart


def _by_embedding(programs: MeasurePrograms, first_stat: int) -> Node:
    xp, embedding = programs.xp, programs.measure.embedding
    assert embedding
    stats = range(first_stat, first_stat + embedding.width)
    squares = sum((leaf("x_stat", k) - leaf("y_stat", k)) ** 2 for k in stats)
    euclidean = xp.maximum(xp.sqrt(squares) - leaf("scalar", EMBEDDING_ERROR), 0)
    return (embedding.least_distance(xp, euclidean) * (1 - SLACK)).node


@lru_cache(maxsize=256)
def _bound(
    programs: MeasurePrograms, nonnegative: frozenset[Node], has_long_sums: bool, labels: LabelRule, stat_count: int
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
    return labels.applied(value.node, of_boxes=True)


def box_bound(fit: Fit, labels: LabelRule, stat_count: int) -> Node | None:
    """The `bound` of a `Descent`, if the measure has one. An embedding's coordinates follow `stat_count` statistics."""
    nonnegative = {node("scalar", value=name) for name, value in fit.scalars.items() if value >= 0}
    if "w" in fit.programs.keywords:
        nonnegative.add(fit.programs.keywords["w"].node)
    return _bound(fit.programs, frozenset(nonnegative), fit.width > PLAIN_SUM_TERMS, labels, stat_count)
