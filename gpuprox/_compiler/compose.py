"""Compose a measure's declaration with weights, missing values, bit packing and repairs into programs."""

from __future__ import annotations

import operator
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.graph import ZERO, Node, X, Y, node, walk
from gpuprox._compiler.over import WIDTH, X_STAT, Y_STAT, Over, OverBits, OverStored
from gpuprox._compiler.program import Program
from gpuprox._compiler.proofs import is_symmetric, spreads_nan
from gpuprox._compiler.simplify import substitute
from gpuprox._compiler.trace import Symbol, Symbolic, TraceError, leaf, number_node
from gpuprox.measure import Measure, call_hook

# A pair whose totals lie in this range may have lost terms to underflow, and is measured again in other units.
UNDERFLOW_FROM = leaf("scalar", "underflow_from")
UNDERFLOW_BELOW = leaf("scalar", "underflow_below")
MIN_SIMILARITY = leaf("scalar", "min_similarity")
IS_REFUSED = leaf("scalar", "is_refused")  # 1 if a traced call would have raised, and else 0


def parameter_scalar(name: str) -> str:
    """The name of the scalar that holds a measure's parameter. It cannot clash with those above."""
    return f"parameter {name}"


class Dtypes(NamedTuple):
    """How rows are held and computed on. `packed` rows are bits in integer words, and `sparse` ones are CSR."""

    compute: str
    storage: str
    result: str
    packed: bool = False
    sparse: bool = False
    rounds_integers: bool = False  # some rows are integers that float32 cannot hold, and there is no float64


class Specialization(NamedTuple):
    """All that changes the programs of a measure, and nothing that only changes their operands."""

    measure: Measure
    dtypes: Dtypes
    parameters: tuple[tuple[str, float | None], ...] = ()  # a value is compiled in, and None is read from a scalar
    column_operands: tuple[str, ...] = ()
    omits_missing: bool = False
    needs_gradients: bool = False
    has_slopes_at_zero_weight: bool = False  # columns of weight 0 keep their values
    reads_refusal: bool = False  # every value is NaN if `IS_REFUSED`


def _finite_at_zero_weight(xp: Symbolic, weights: Any, value: Symbol) -> Symbol:
    """A value of weight 0 is kept for the derivative by that weight, unless 0 times it would be NaN."""
    return xp.where((weights != 0) | (abs(value) < np.inf), value, 0)


class _OverZeroWeights(Over):
    """Sums over columns that keep their values although their weights may be 0."""

    def sum(self, term: Any) -> Symbol:
        value = Symbol(number_node(term))
        if value.node.per_column:
            term = _finite_at_zero_weight(self.xp, self.weights, value)
        return super().sum(term)


class MeasurePrograms:
    """Owns the programs of one specialization of a measure. Each is traced when it is first needed."""

    def __init__(self, specialization: Specialization) -> None:
        self.specialization = specialization
        self.measure = specialization.measure
        self.dtypes = specialization.dtypes
        self.omits_missing = specialization.omits_missing
        self.needs_gradients = specialization.needs_gradients
        self._has_slopes_at_zero_weight = specialization.has_slopes_at_zero_weight
        self._reads_refusal = specialization.reads_refusal
        self.xp = Symbolic(self.dtypes.compute)
        # What the measure's functions may ask for by keyword.
        self.keywords: dict[str, Any] = {
            name: leaf("column", k) for k, name in enumerate(specialization.column_operands)
        }
        for name, value in specialization.parameters:
            self.keywords[name] = leaf("scalar", parameter_scalar(name)) if value is None else value
        # Rows cannot be prepared ahead if the columns that count depend on both, or if they could not hold the result.
        self._prepares_each_pair = self.omits_missing or self.dtypes.packed or self.dtypes.sparse

    @cached_property
    def distance(self) -> Program:
        return self._pair_program(self._nan_for_missing(self._values[0]))

    @property
    def complete_distance(self) -> Node:
        """The distance between rows that have no missing value."""
        return self._values[0].node

    @cached_property
    def similarity(self) -> Program:
        return self._pair_program(self._nan_for_missing(self._values[1]))

    @cached_property
    def distance_if_similar(self) -> Program:
        """The distance where the similarity is at least `MIN_SIMILARITY`, and elsewhere NaN."""
        distance, similarity = self._values
        # For sparse rows a repair would merge them, which rounds otherwise than `distance` does.
        choose = self.xp.where if self.dtypes.sparse else self.xp.repair
        return self._pair_program(choose(similarity >= MIN_SIMILARITY, self._nan_for_missing(distance), np.nan))

    @cached_property
    def prepare(self) -> Program | None:
        """Maps each row, before any pair is measured."""
        if self.measure.prepare is None or self._prepares_each_pair:
            return None
        return self._program(self._prepared(Symbol(X), self._over()))

    def _prepared(self, row: Symbol, over: Over) -> Symbol:
        assert self.measure.prepare
        prepared = Symbol(number_node(call_hook(self.measure.prepare, self.keywords, self.xp, row, over)))
        if not prepared.node.per_column:
            raise TraceError(
                f"the prepare of {self.measure.name!r} gives one number for a row, but must give one for each column: "
                "add 0 * a to repeat it"
            )
        if self._has_slopes_at_zero_weight:
            return _finite_at_zero_weight(self.xp, self.keywords["w"], prepared)
        return prepared

    @cached_property
    def row_stat(self) -> Program | None:
        """Gives the number that is kept beside each row."""
        if self.dtypes.packed:
            return self._program(Symbol(node("common_bits", X, X)))
        if self._may_hide_nan and not self.dtypes.sparse:
            return self._program(self._nan_if_missing(X))
        return None

    @cached_property
    def nan_if_tiny_terms(self) -> Program:
        """For a row, NaN if it could give a term that underflows, against any value but its own."""
        a, limits = Symbol(X), np.finfo(self.dtypes.compute)
        nearest_step = float(limits.eps) / 4
        terms = self._terms(a * nearest_step, Symbol(ZERO), self._over())
        size = self.keywords.get("w", 1) * sum(map(abs, terms))
        minus_smallest = self._over().max(self.xp.where(abs(a) > 0, -size, -np.inf))
        return self._program(self.xp.where(minus_smallest <= -float(limits.tiny), 0, np.nan))

    @cached_property
    def is_symmetric(self) -> bool:
        return "symmetric" in self.measure.axioms or all(is_symmetric(value.node) for value in self._values)

    @cached_property
    def min_width(self) -> int:
        return 1 + max(self.columns_picked, default=0)

    @cached_property
    def columns_picked(self) -> list[int]:
        """The columns that any of the measure's functions reads by position, as in `a[..., 3]`."""
        roots = [*(value.node for value in self._values), *(self.prepare.outputs if self.prepare else ())]
        return [n.value for n in walk(roots) if n.op in ("x_at", "y_at")]

    @cached_property
    def repairs_underflow(self) -> bool:
        return UNDERFLOW_FROM.node.value in self.distance.scalar_names

    def _program(self, output: Any) -> Program:
        return Program([number_node(output)], self.dtypes.compute, self.dtypes.storage)

    def _pair_program(self, output: Any) -> Program:
        if self._reads_refusal:
            output = self.xp.where(IS_REFUSED > 0, np.nan, output)
        return Program([number_node(output)], self.dtypes.compute, self.dtypes.storage, self.dtypes.result)

    def _over(self, present: Symbol | None = None) -> Over:
        if self.dtypes.packed:
            return OverBits(self.xp)
        if self.dtypes.sparse:
            return OverStored(self.xp, self.keywords.get("w"), present)
        over_type = _OverZeroWeights if self._has_slopes_at_zero_weight else Over
        return over_type(self.xp, self.keywords.get("w"), present)

    # Missing values.

    @property
    def _rows_hold_nan(self) -> bool:
        return self.dtypes.storage == self.dtypes.compute

    @cached_property
    def _may_hide_nan(self) -> bool:
        """Whether a missing value that should make the result NaN could go unnoticed, as it does in a comparison."""
        if self.omits_missing or not (self._rows_hold_nan or self.dtypes.packed):
            return False
        if "gaps" in self.measure.accepts or self.dtypes.sparse or self.needs_gradients:
            return True
        leaves = (X_STAT.node, Y_STAT.node) if self.dtypes.packed else (X, Y)
        return not all(spreads_nan(value.node, row) for value in self._values for row in leaves)

    def _nan_if_missing(self, row: Node) -> Symbol:
        """NaN if the row has a missing value, and else 0."""
        return Over(self.xp).sum(self.xp.where(self.xp.isnan(Symbol(row)), np.nan, 0))

    def _nan_for_missing(self, value: Symbol) -> Symbol:
        if not self._may_hide_nan:
            return value
        marks = self._nan_if_missing(X) + self._nan_if_missing(Y) if self.dtypes.sparse else X_STAT + Y_STAT
        return self.xp.where(self.xp.isnan(marks), np.nan, value)

    # Tracing.

    @cached_property
    def _values(self) -> list[Symbol]:
        """The distance, and then the similarity if there is one."""
        try:
            return [Symbol(number_node(value)) for value in self._trace()]
        except TraceError as error:
            raise TraceError(f"in the measure {self.measure.name!r}, {error}") from error

    def _trace(self) -> list[Any]:
        xp, measure = self.xp, self.measure
        a, b = Symbol(X), Symbol(Y)
        term_handles_missing = self.omits_missing and "gaps" in measure.accepts
        present = None
        if self.omits_missing and not term_handles_missing:
            present = ~(xp.isnan(a) | xp.isnan(b))
        if self.needs_gradients and self._rows_hold_nan and not term_handles_missing:
            # A NaN in the unused branch of a `where` would still reach the gradient.
            a, b = (xp.where(xp.isnan(row), 0, row) for row in (a, b))
        over = self._over(present)
        if measure.prepare and self._prepares_each_pair:
            a, b = (self._prepared(row, over) for row in (a, b))

        totals = self._totals(a, b, over)
        values = self._finish(totals, over)
        if measure.prepare and self.dtypes.sparse:
            # A row that stores nothing has no terms, but can still be undefined.
            prepared_zero = Symbol(substitute((a + b).node, {X: ZERO, Y: ZERO}))
            values = [xp.where(xp.isnan(prepared_zero), np.nan, value) for value in values]
        if measure.rescale and not self.dtypes.packed:
            values = self._repaired(values, totals, a, b, over)
        if present is not None:
            values = [xp.where(over.width > 0, value, np.nan) for value in values]
        return values

    def _terms(self, a: Any, b: Any, over: Over) -> list[Any]:
        terms = call_hook(self.measure.term, {**self.keywords, "over": over}, self.xp, a, b)
        return list(terms) if isinstance(terms, tuple | list) else [terms]

    def _totals(self, a: Any, b: Any, over: Over) -> list[Symbol]:
        measure = self.measure
        terms = self._terms(a, b, over)
        reductions = [measure.reduce] * len(terms) if isinstance(measure.reduce, str) else measure.reduce
        if len(reductions) != len(terms):
            raise TraceError(f"term gives {len(terms)} values but reduce names {len(reductions)}")
        if len(terms) != 1 and measure.finish is None:
            raise TraceError(f"term gives {len(terms)} values, so a finish must combine them")
        growth = WIDTH / over.width if measure.grows and over.present is not None else 1
        return [over.sum(term) * growth if how == "sum" else over.max(term) for term, how in zip(terms, reductions)]

    def _finish(self, totals: list[Symbol], over: Over) -> list[Any]:
        measure = self.measure
        keywords = {**self.keywords, "width": WIDTH if measure.grows else over.width}
        distance = call_hook(measure.finish, keywords, self.xp, *totals) if measure.finish else totals[0]
        if measure.similarity is None:
            return [distance]
        return [distance, call_hook(measure.similarity, keywords, self.xp, *totals)]

    def _repaired(self, values: list[Any], totals: list[Symbol], a: Any, b: Any, over: Over) -> list[Symbol]:
        """Measure again, in the units that `rescale` gives, each pair whose totals overflowed or underflowed."""
        assert self.measure.rescale
        xp = self.xp
        rescaling = call_hook(self.measure.rescale, self.keywords, xp, a, b, over)
        if rescaling is None:
            return values
        size = reduce(operator.add, map(abs, totals))
        if self.measure.bounds[0] < 0:
            # Terms of both signs may overflow to NaN, and may cancel to 0 with no underflow.
            needs_fallback = ~(size < np.inf)
        else:
            overflowed = reduce(operator.or_, [abs(total) == np.inf for total in totals], size == np.inf)
            needs_fallback = overflowed | ((size < UNDERFLOW_BELOW) & (size >= UNDERFLOW_FROM))
        a, b, unit, *factors = rescaling
        # The factors are applied one by one, since their product could overflow.
        rescaled = [reduce(operator.mul, factors, value) for value in self._finish(self._totals(a, b, over), over)]
        can_rescale = needs_fallback & (unit > 0) & (unit < np.inf)  # equal rows and NaN stop here, one pass earlier
        return [
            xp.repair(needs_fallback, xp.repair(can_rescale, slow_path, fast_path), fast_path)
            for slow_path, fast_path in zip(rescaled, values)
        ]


programs_of = lru_cache(maxsize=1024)(MeasurePrograms)
