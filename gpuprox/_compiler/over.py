"""The `over` that a measure is given: reductions over the columns of dense rows, of bits and of sparse rows."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import numpy as np

from gpuprox._compiler.graph import ONE, ZERO, Node, X, Y, node, rows_read
from gpuprox._compiler.proofs import is_magnitude
from gpuprox._compiler.simplify import at_zero, substitute
from gpuprox._compiler.trace import Symbol, Symbolic, TraceError, leaf, number_node

# The total weight of the columns, which is their number if there are no weights.
WIDTH = leaf("scalar", "width")
# Kept beside a row: its count of set bits, or else 0. It is NaN if the row has a missing value.
X_STAT = leaf("x_stat", 0)
Y_STAT = leaf("y_stat", 0)


class Over:
    """Reductions under the `weights`, if any. If missing values are omitted, they take only the columns `present`."""

    def __init__(self, xp: Symbolic, weights: Symbol | None = None, present: Symbol | None = None) -> None:
        self.xp = xp
        self.weights = weights
        self.present = present
        self.width = WIDTH if present is None else self.sum(1)

    def sum(self, term: Any) -> Symbol:
        if self.weights is not None:
            term = self.weights * term
        if self.present is not None:
            term = self.xp.where(self.present, term, 0)
        value = number_node(term)
        if value.per_column:
            return Symbol(node("sum", value))
        if value.op == "constant":
            return WIDTH * term
        return term  # it is of the whole pair already, as where a measure picks its columns by position

    def max(self, term: Any) -> Symbol:
        value = number_node(term)
        has_weight = None if self.weights is None else self.weights > 0
        for counts in (has_weight, self.present):
            if counts is not None:
                lowest = 0 if value.op == "abs" else -np.inf  # a maximum of magnitudes has a quicker kernel
                value = self.xp.where(counts, Symbol(value), lowest).node
        return Symbol(node("max", value) if value.per_column else value)


class OverBits(Over):
    """A pair of bits has four states, so any reduction follows from one popcount and the two rows' counts."""

    def _states(self, term: Any) -> list[tuple[Symbol, Symbol]]:
        """For each state, how many columns are in it, and the term there."""
        both = Symbol(node("common_bits", X, Y))
        counts = {
            (ONE, ZERO): X_STAT - both,
            (ZERO, ONE): Y_STAT - both,
            (ONE, ONE): both,
            (ZERO, ZERO): WIDTH - (X_STAT + Y_STAT - both),
        }
        return [(count, Symbol(substitute(number_node(term), {X: a, Y: b}))) for (a, b), count in counts.items()]

    def sum(self, term: Any) -> Symbol:
        products = [count * value for count, value in self._states(term) if value.node is not ZERO]
        return reduce(operator.add, products, Symbol(ZERO))

    def max(self, term: Any) -> Symbol:
        values = [self.xp.where(count == 0, -np.inf, value) for count, value in self._states(term)]
        return reduce(self.xp.maximum, values)


def _is_nan_or_infinite(value: Node) -> bool:
    return value.op == "constant" and not np.isfinite(value.value)


class OverStored(Over):
    """Reductions that visit only the columns which either sparse row stores, and account for the others at once."""

    def _term_and_zero_term(self, term: Any) -> tuple[Symbol, Symbol]:
        """The term, and its value in a column where both rows hold 0."""
        value = number_node(term)
        zero_term = substitute(value, {X: ZERO, Y: ZERO})
        if not _is_nan_or_infinite(zero_term):  # as 0 · log 0 is
            zero_term = at_zero(value, X, Y)
        if zero_term.per_column:
            raise TraceError("a pair of zeros must add the same in every column, for sparse input")
        return Symbol(value), Symbol(zero_term)

    def _is_stored(self, term: Symbol) -> Symbol:
        """Whether any row that the term reads is non-zero in a column."""
        return reduce(operator.or_, (leaf(row) != 0 for row in sorted(rows_read(term.node))))

    def _unstored_weight(self, term: Symbol) -> Symbol:
        weight = WIDTH - Over(self.xp, self.weights).sum(self._is_stored(term))
        rounding = 0 if self.weights is None else 8 * self.xp.finfo(None).eps
        return self.xp.where(weight > float(rounding) * WIDTH, weight, 0)

    def sum(self, term: Any) -> Symbol:
        xp = self.xp
        if self.present is not None:
            term = xp.where(self.present, term, 0)
        term, zero_term = self._term_and_zero_term(term)
        if not term.node.per_column:
            return WIDTH * term
        visited = Over(xp, self.weights)
        if rows_read(zero_term.node) or _is_nan_or_infinite(zero_term.node):
            # It may dwarf the other terms, as a zero does in a row far from the origin, so it is not subtracted.
            unstored = self._unstored_weight(term)
            stored_sum = visited.sum(xp.where(self._is_stored(term), term, 0))
            return stored_sum + xp.where(unstored > 0, unstored * zero_term, 0)
        if zero_term.node is ZERO:
            return visited.sum(term)
        return visited.sum(term - zero_term) + WIDTH * zero_term

    def max(self, term: Any) -> Symbol:
        xp = self.xp
        term, zero_term = self._term_and_zero_term(term)
        largest = super().max(term)
        if zero_term.node is ZERO and is_magnitude(term.node):
            return xp.maximum(largest, 0)
        return xp.where(self._unstored_weight(term) > 0, xp.maximum(largest, zero_term), largest)
