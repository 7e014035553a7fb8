"""Reductions over the attributes of dense rows, of bits and of sparse rows."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import numpy as np

from gpuprox._compiler.graph import ONE, ZERO, X, Y, is_magnitude, node, sides, substitute
from gpuprox._compiler.trace import Symbol, Symbolic, TraceError, as_node, as_real, at_zero, build

# Scalars that every program may read; a measure's own parameters follow them.
WIDTH, LOWEST_DOUBT, HIGHEST_DOUBT = (Symbol(node("scalar", value=k)) for k in range(3))
# Beside a row: its count of set bits, or else 0; but NaN if it has a missing value.
X_NOTE, Y_NOTE = Symbol(node("x_note", value=0)), Symbol(node("y_note", value=0))


class Over:
    """Reductions over the attributes, under the weights and, where some are omitted, on those `present`."""

    def __init__(self, xp: Symbolic, w: Symbol | None, present: Symbol | None = None) -> None:
        self.xp, self.w, self.present = xp, w, present
        self.width = WIDTH if present is None else self.sum(1)

    def sum(self, term: Any) -> Symbol:
        term = term if self.w is None else self.w * term
        if self.present is not None:
            term = self.xp.where(self.present, term, 0)
        value = as_real(as_node(term))
        return Symbol(node("sum", value)) if value.wide else WIDTH * term if value.op == "constant" else term

    def max(self, term: Any) -> Symbol:
        value = as_real(as_node(term))
        for keep in (None if self.w is None else self.w > 0), self.present:
            if keep is not None:
                value = self.xp.where(keep, Symbol(value), 0 if value.op == "abs" else -np.inf).node
        return Symbol(node("max", value) if value.wide else value)


class OverBits(Over):
    """A pair of bits has four states, so any sum follows from one popcount and the two row totals."""

    def __init__(self, xp: Symbolic) -> None:
        super().__init__(xp, None)
        self.both = Symbol(node("common_bits", X, Y))

    def _states(self, term: Any) -> list[tuple[Symbol, Symbol]]:
        only_x, only_y = X_NOTE - self.both, Y_NOTE - self.both
        neither = WIDTH - (X_NOTE + Y_NOTE - self.both)
        counts = [(only_x, ONE, ZERO), (only_y, ZERO, ONE), (self.both, ONE, ONE), (neither, ZERO, ZERO)]
        return [(n, Symbol(substitute(as_real(as_node(term)), {X: a, Y: b}, build))) for n, a, b in counts]

    def sum(self, term: Any) -> Symbol:
        parts = [n * value for n, value in self._states(term) if value.node is not ZERO]
        return reduce(operator.add, parts, Symbol(ZERO))

    def max(self, term: Any) -> Symbol:
        return reduce(self.xp.maximum, [self.xp.where(n == 0, -np.inf, value) for n, value in self._states(term)])


class OverStored(Over):
    """Reductions that visit only the attributes which either sparse row stores, and add the rest at once."""

    def _absent(self, term: Any) -> tuple[Symbol, Symbol]:
        """The term, and its value for a pair of zeros."""
        value = as_real(as_node(term))
        if (absent := at_zero(value, X, Y)).wide:
            raise TraceError("a pair of zeros must add the same in every column, for sparse input")
        return Symbol(value), Symbol(absent)

    def sum(self, term: Any) -> Symbol:
        term, absent = self._absent(term if self.present is None else self.xp.where(self.present, term, 0))
        if not term.node.wide:
            return WIDTH * term
        plain = Over(self.xp, self.w)
        if sides(absent.node):  # it may dwarf the other terms, as a zero does in a row far from the origin
            stored, rest = self._stored(term)
            return plain.sum(self.xp.where(stored, term, 0)) + self.xp.where(rest > 0, rest * absent, 0)
        return plain.sum(term - absent) + (0 if absent.node is ZERO else WIDTH * absent)

    def _stored(self, term: Symbol) -> tuple[Symbol, Symbol]:
        """Whether the rows that a term reads hold anything at an attribute, and the weight of the others."""
        stored = reduce(operator.or_, (Symbol(node(row)) != 0 for row in sorted(sides(term.node))))
        rest = WIDTH - Over(self.xp, self.w).sum(stored)
        rounding = 0 if self.w is None else 8 * self.xp.finfo(None).eps
        return stored, self.xp.where(rest > float(rounding) * WIDTH, rest, 0)

    def max(self, term: Any) -> Symbol:
        term, absent = self._absent(term)
        stored = super().max(term)
        if absent.node is ZERO and is_magnitude(term.node):
            return self.xp.maximum(stored, 0)
        return self.xp.where(self._stored(term)[1] > 0, self.xp.maximum(stored, absent), stored)
