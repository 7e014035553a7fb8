"""Compose a declaration with weights, missing values, bit packing and repairs into programs."""

from __future__ import annotations

import operator
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.graph import (
    ZERO,
    Node,
    Program,
    X,
    Y,
    is_symmetric,
    node,
    spreads_nan,
    substitute,
    walk,
)
from gpuprox._compiler.over import HIGHEST_DOUBT, LOWEST_DOUBT, WIDTH, X_NOTE, Y_NOTE, Over, OverBits, OverStored
from gpuprox._compiler.trace import Symbol, Symbolic, TraceError, as_node, as_real, build
from gpuprox.measure import Measure, call


class Form(NamedTuple):
    """All that changes the programs of a measure, and nothing that only changes their operands."""

    measure: Measure
    real: str
    word: str
    parameters: tuple[tuple[str, float | None], ...] = ()  # None: read at run time
    columns: tuple[str, ...] = ()
    omit: bool = False
    packed: bool = False
    sparse: bool = False
    gradients: bool = False


class Formula:
    """The programs of one `Form`, each traced when first needed."""

    def __init__(self, form: Form) -> None:
        self.form, self.measure, self.xp = form, form.measure, Symbolic(form.real)
        self.named: dict[str, Any] = {name: Symbol(node("column", value=k)) for k, name in enumerate(form.columns)}
        for k, (name, value) in enumerate(form.parameters):
            self.named[name] = Symbol(node("scalar", value=3 + k)) if value is None else value
        # Which attributes count then depends on both rows, or the rows are bits or sparse and cannot hold the result.
        self.prepares_pairs = form.omit or form.packed or form.sparse

    def _program(self, *outputs: Any) -> Program:
        return Program(tuple(as_real(as_node(output)) for output in outputs), self.form.real, self.form.word)

    @cached_property
    def prepare(self) -> Program | None:
        if self.measure.prepare is None or self.prepares_pairs:
            return None
        return self._program(call(self.measure.prepare, self.named, self.xp, Symbol(X), self._over(None)))

    @cached_property
    def note(self) -> Program | None:
        if self.form.packed:
            return self._program(Symbol(node("common_bits", X, X)))
        return self._program(self._nan_or_zero(X)) if self._drops_nan and not self.form.sparse else None

    def _nan_or_zero(self, row: Node) -> Symbol:
        return Symbol(node("sum", self.xp.where(self.xp.isnan(Symbol(row)), np.nan, 0).node))

    @cached_property
    def distance(self) -> Program:
        return self._program(self._with_notes(self._values[0]))

    @cached_property
    def similarity(self) -> Program:
        return self._program(self._with_notes(self._values[1]))

    @cached_property
    def symmetric(self) -> bool:
        return "symmetric" in self.measure.axioms or all(is_symmetric(value.node) for value in self._values)

    @cached_property
    def least_width(self) -> int:
        return 1 + max((n.value for n in walk(self.distance.outputs) if n.op in ("x_at", "y_at")), default=0)

    @cached_property
    def least_term(self) -> Program:
        """Minus the smallest term that a row can give against any value but its own."""
        a, step = Symbol(X), float(np.finfo(self.form.real).eps) / 4
        terms = call(self.measure.term, self.named, self.xp, a * step, Symbol(ZERO))
        size = self.named.get("w", 1) * sum(map(abs, terms if isinstance(terms, tuple) else [terms]))
        return self._program(self._over(None).max(self.xp.where(abs(a) > 0, -size, -np.inf)))

    @cached_property
    def if_similar(self) -> Program:
        """The distance where the similarity is at least one more scalar, and elsewhere NaN."""
        similar = self._values[1] >= Symbol(node("scalar", value=3 + len(self.form.parameters)))
        return self._program(self.xp.repair(similar, self._with_notes(self._values[0]), np.nan))

    @cached_property
    def _drops_nan(self) -> bool:
        """Whether a missing value could go unnoticed, as it does in a comparison."""
        if self.form.omit or (self.form.word != self.form.real and not self.form.packed):
            return False
        if "gaps" in self.measure.accepts or self.form.sparse or self.form.gradients:
            return True
        if self.form.packed:
            return not all(spreads_nan(value.node, n.node) for value in self._values for n in (X_NOTE, Y_NOTE))
        return not all(spreads_nan(value.node, leaf) for value in self._values for leaf in (X, Y))

    def _with_notes(self, value: Symbol) -> Symbol:
        notes = self._nan_or_zero(X) + self._nan_or_zero(Y) if self.form.sparse else X_NOTE + Y_NOTE
        return self.xp.where(self.xp.isnan(notes), np.nan, value) if self._drops_nan else value

    def _over(self, present: Symbol | None) -> Over:
        if self.form.packed:
            return OverBits(self.xp)
        return (OverStored if self.form.sparse else Over)(self.xp, self.named.get("w"), present)

    @cached_property
    def _values(self) -> list[Symbol]:
        """The distance, and then the similarity if there is one."""
        try:
            return [Symbol(as_real(as_node(value))) for value in self._trace()]
        except TraceError as error:
            raise TraceError(f"in the measure {self.measure.name!r}, {error}") from error

    def _trace(self) -> list[Any]:
        xp, measure, a, b, present = self.xp, self.measure, Symbol(X), Symbol(Y), None
        if self.form.omit and "gaps" not in measure.accepts:
            present = ~(xp.isnan(a) | xp.isnan(b))
        if self.form.gradients and (present is not None or not self.form.omit) and self.form.word == self.form.real:
            # A NaN in the unused branch of a `where` would still reach the gradient.
            a, b = (xp.where(xp.isnan(row), 0, row) for row in (a, b))
        over = self._over(present)
        if measure.prepare and self.prepares_pairs:
            a, b = (call(measure.prepare, self.named, xp, row, over) for row in (a, b))
        totals = self._totals(a, b, over)
        values = self._finish(totals, over)
        if measure.prepare and self.form.sparse:  # a row that stores nothing can still be undefined
            zeros = Symbol(substitute((a + b).node, {X: ZERO, Y: ZERO}, build))
            values = [xp.where(xp.isnan(zeros), np.nan, value) for value in values]
        if measure.rescale and not self.form.packed:
            size = reduce(operator.add, map(abs, totals))
            doubt = reduce(operator.or_, [abs(total) == np.inf for total in totals], size == np.inf)
            doubt |= (size < HIGHEST_DOUBT) & (size >= LOWEST_DOUBT)
            a, b, unit, factor = call(measure.rescale, self.named, xp, a, b, over)
            careful = self._finish(self._totals(a, b, over), over)
            helps = doubt & (unit > 0) & (unit < np.inf)  # equal rows stop here, one pass earlier
            values = [xp.repair(doubt, xp.repair(helps, factor * new, old), old) for new, old in zip(careful, values)]
        return values if present is None else [xp.where(over.width > 0, value, np.nan) for value in values]

    def _totals(self, a: Any, b: Any, over: Over) -> list[Symbol]:
        measure = self.measure
        terms = call(measure.term, self.named, self.xp, a, b)
        terms = terms if isinstance(terms, tuple | list) else [terms]
        reductions = [measure.reduce] * len(terms) if isinstance(measure.reduce, str) else measure.reduce
        if len(reductions) != len(terms):
            raise TraceError(f"term gives {len(terms)} values but reduce names {len(reductions)}")
        if len(terms) != 1 and measure.finish is None:
            raise TraceError(f"term gives {len(terms)} values, so a finish must combine them")
        growth = WIDTH / over.width if measure.grows and over.present is not None else 1
        return [over.sum(term) * growth if how == "sum" else over.max(term) for term, how in zip(terms, reductions)]

    def _finish(self, totals: list[Symbol], over: Over) -> list[Any]:
        measure = self.measure
        named = {**self.named, "width": WIDTH if measure.grows else over.width}
        hooks = [measure.finish, *([measure.similarity] if measure.similarity else [])]
        return [call(hook, named, self.xp, *totals) if hook else totals[0] for hook in hooks]


formula_of = lru_cache(maxsize=1024)(Formula)
