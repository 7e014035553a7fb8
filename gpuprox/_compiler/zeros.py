"""Whether a traced function gives the same on sparse rows, whose kernels take a product with 0 to be 0."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

from gpuprox._compiler.graph import ONE, ZERO, Node, X, Y, constant, walk
from gpuprox._compiler.simplify import at_zero, substitute


def _number(value: Node, scalars: Mapping[Node, float]) -> float:
    """The value where both rows hold 0. What is not known yet, such as a row's norm, counts as 1."""
    unknown = [n for n in walk([value]) if n.op != "constant" and (n.is_reduction or not n.args)]
    known = {leaf: constant(number) for leaf, number in scalars.items()} | {X: ZERO, Y: ZERO}
    return substitute(value, dict.fromkeys(unknown, ONE) | known).value


def _has_plain_zero_term(reduction: Node, scalars: Mapping[Node, float]) -> bool:
    (term,) = reduction.args
    actual = _number(term, scalars)
    assumed = _number(at_zero(term, X, Y), scalars)
    return actual == assumed and (reduction.op == "max" or math.isfinite(actual))


def _could_miss_nan(value: Node) -> bool:
    """As in u * log(u), which is NaN at 0."""
    return any(at_zero(value, row) is not substitute(value, {row: ZERO}) for row in (X, Y))


@lru_cache(maxsize=256)
def suits_sparse_rows(graph: Node, scalars: tuple[tuple[Node, float], ...]) -> bool:
    nodes = list(walk([graph]))
    if any(_could_miss_nan(n.args[0]) for n in nodes if n.op == "isnan" and n.per_column):
        return False
    return all(_has_plain_zero_term(n, dict(scalars)) for n in nodes if n.is_reduction)
