"""Rewrite a program for sparse rows, so that a pair costs only the columns that its rows share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache, reduce

from gpuprox._compiler.graph import (
    ONE,
    ZERO,
    Node,
    X,
    Y,
    mirrored,
    node,
    on_fast_path,
    rewrite,
    rows_read,
    walk,
    with_args,
)
from gpuprox._compiler.program import UNCOMPENSATED, Program, column_passes
from gpuprox._compiler.simplify import as_number, at_zero, substitute
from gpuprox._compiler.trace import Symbol, Symbolic

_MIN_UNCANCELLED_SHARE = 1 / 8  # a total below this share of its rows' own totals has lost too many digits
# An uncompensated sum of this many is within the tolerance. Rows for which float32 would not do are given float64.
_MAX_FLOAT64_TERMS = 8192


class _CannotSplitError(Exception):
    """A term reads the other row even where that holds 0, so it has no part that belongs to one row alone."""


def _needs_both_rows(value: Node) -> bool:
    return value.per_column or len(rows_read(value)) > 1


def _sum_over_shared_columns(term: Node, x_alone: Node, y_alone: Node) -> Symbol:
    """The sum of what a term is beyond its two rows' own terms, which is 0 unless both store the column."""
    if term.op == "square" and term.args[0].op == "subtract":
        a, b = term.args[0].args
        if (rows_read(a), rows_read(b)) == ({"x"}, {"y"}) and at_zero(a, X) is at_zero(b, Y) is ZERO:
            return -2 * Symbol(node("sum", node("multiply", a, b), value=UNCOMPENSATED))
    return Symbol(node("sum", (Symbol(term) - (Symbol(x_alone) + Symbol(y_alone))).node, value=UNCOMPENSATED))


class SparsePrograms:
    """Owns the two programs that take the place of one on sparse rows.

    `row_stats` computes, once for each row, all that depends on that row alone. Any statistics that the rows came with
    stay first. `pair` reads them, and gives a pair's value. If it `can_scatter`, it is a repair whose fast path has
    terms only in the columns that both rows store, and whose slow path needs all that either stores. The fast path
    gives the same bits whichever other columns a kernel visits, so a pair's value depends neither on the order of its
    rows nor on the kernel.

    Unless the kernel `visits_all_of_x`, that is, each column that x stores, maxima need more fallbacks.
    """

    def __init__(self, program: Program, visits_all_of_x: bool = True) -> None:
        self._visits_all_of_x = visits_all_of_x
        self._xp = Symbolic(program.compute_dtype)
        given = [n.value for n in walk(program.outputs) if n.op in ("x_stat", "y_stat")]
        self._stats = [node("x_stat", value=k) for k in range(1 + max(given, default=-1))]
        self._fallbacks: list[Symbol] = []
        self._terms_against_zero: list[Symbol] = []
        merged = self._with_row_stats(program.outputs[0])
        fast_path = self._over_shared_columns(merged)
        self.can_scatter = fast_path is not None
        self.pair = program.with_outputs(merged)
        if fast_path is not None:
            needs_fallback = reduce(operator.or_, self._fallbacks, self._is_too_long_or_infinite(program.result_dtype))
            self.pair = program.with_outputs(node("repair", needs_fallback.node, merged, fast_path))
        self.row_stats = program.with_outputs(*(self._stats or [ZERO]))

    def _is_too_long_or_infinite(self, result_dtype: str) -> Symbol:
        """An infinite value or an undefined factor gives NaN against a zero, but only if its column is visited."""
        xp, row = self._xp, Symbol(X)
        one_or_nan = Symbol(ONE)
        for term in self._terms_against_zero:
            one_or_nan = xp.where(xp.isnan(term), math.nan, one_or_nan)
        length_or_nan = node("sum", (xp.where(row != 0, one_or_nan, 0) + (row - row)).node)
        lengths = [Symbol(self._row_stat(length)) for length in (length_or_nan, mirrored(length_or_nan))]
        return ~(xp.minimum(*lengths) <= (_MAX_FLOAT64_TERMS if result_dtype == "float64" else math.inf))

    def _with_row_stats(self, root: Node) -> Node:
        """Replace each value that depends on one row alone by a statistic of that row."""

        def rule(old: Node, args: list[Node]) -> Node:
            if _needs_both_rows(old):
                return with_args(old, args)
            return self._row_stat(old) if rows_read(old) else old

        return rewrite(root, rule, lambda n: n.args if _needs_both_rows(n) else ())

    def _row_stat(self, value: Node) -> Node:
        """The leaf that stands for a value of one row. Both rows have the same statistics, written in terms of x."""

        def inline_stats(old: Node, args: list[Node]) -> Node:
            return self._stats[old.value] if old.op == "x_stat" else with_args(old, args)

        (row,) = rows_read(value)
        stat = as_number(rewrite(value if row == "x" else mirrored(value), inline_stats))
        if stat not in self._stats:
            self._stats.append(stat)
        stored = node(f"{row}_stat", value=self._stats.index(stat))
        return node("not_equal", stored, ZERO) if value.is_boolean else stored

    def _over_shared_columns(self, merged: Node) -> Node | None:
        def descend(n: Node) -> Sequence[Node]:
            return () if n.is_reduction else on_fast_path(n)

        def rule(old: Node, args: list[Node]) -> Node:
            if old.op == "repair":
                needs_fallback, _, fast_path = args
                self._fallbacks.append(Symbol(needs_fallback))
                return fast_path
            return self._split_reduction(old).node if old.is_reduction else with_args(old, args)

        if len(column_passes([merged])) != 1:
            return None
        try:
            return rewrite(merged, rule, descend)
        except _CannotSplitError:
            return None

    def _split_reduction(self, reduction: Node) -> Symbol:
        """A reduction as each row's own total, against zeros, and a correction in the columns that they share."""
        term = reduction.args[0]
        x_alone = at_zero(term, Y)
        y_alone = at_zero(term, X)
        if "y" in rows_read(x_alone) or "x" in rows_read(y_alone):
            raise _CannotSplitError
        self._watch_against_zero(term)
        self._watch_against_zero(mirrored(term))
        if reduction.op == "max":
            largest = self._with_unvisited(Symbol(reduction), y_alone, Y)
            return largest if self._visits_all_of_x else self._with_unvisited(largest, x_alone, X)
        x_total, y_total = self._own_total("sum", x_alone), self._own_total("sum", y_alone)
        total = (x_total + y_total) + _sum_over_shared_columns(term, x_alone, y_alone)
        self._fallbacks.append(~(abs(total) >= _MIN_UNCANCELLED_SHARE * (abs(x_total) + abs(y_total))))
        return total

    def _watch_against_zero(self, term: Node) -> None:
        """The split assumes that f(a) · 0 is 0, but f(a) may be NaN. Record such terms, so those rows fall back."""
        term = substitute(term, {n: ONE for n in walk([term]) if n.op == "y_stat"})
        against_zero = substitute(term, {Y: ZERO})
        if against_zero is not at_zero(term, Y) and rows_read(against_zero) == {"x"}:
            self._terms_against_zero.append(Symbol(against_zero))

    def _own_total(self, op: str, alone: Node) -> Symbol:
        return Symbol(self._row_stat(node(op, alone)) if rows_read(alone) else ZERO)

    def _with_unvisited(self, largest: Symbol, alone: Node, row: Node) -> Symbol:
        """A maximum with the terms of one row alone, which count only in columns that the other does not store."""
        if alone is not ZERO and not rows_read(alone):  # a constant counts only if the row stores something
            alone = self._xp.where(Symbol(row) != 0, Symbol(alone), -math.inf).node
        own_largest = self._own_total("max", alone)
        where_visited = Symbol(node("max", alone))
        self._fallbacks.append(~((where_visited < own_largest) | (largest >= own_largest)))
        return self._xp.maximum(largest, own_largest)


sparse_programs_of = lru_cache(maxsize=256)(SparsePrograms)
