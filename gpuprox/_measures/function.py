"""A SciPy-style function of two rows, as a measure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from gpuprox._compiler.graph import ZERO, Node, X, Y, outside_reductions, rewrite, walk
from gpuprox._compiler.proofs import spreads_nan
from gpuprox._compiler.row_function import trace_function
from gpuprox._compiler.simplify import build
from gpuprox._compiler.trace import Symbol, TraceError, as_node
from gpuprox._compiler.zeros import suits_sparse_rows
from gpuprox._inputs.options import GENERAL_OPTIONS, OptionError, Request, read_request
from gpuprox._measures import UNTRACED
from gpuprox._pairwise.context import FitContext
from gpuprox._types import Array, Namespace, dtype_name
from gpuprox.measure import Measure


def _in_each_column(term: Node) -> Symbol:
    """A term that reads no column, as after `u ** 0`, must still be counted once for each."""
    return Symbol(term if term.per_column else build("where", X, term, term))


def _bound(graph: Node, replacements: Mapping[Node, Node], keywords: Mapping[str, Any]) -> Node:
    """A part of the graph, with the driver's own operands and reductions in place of the trace's."""

    def rule(old: Node, args: list[Node]) -> Node:
        if old in replacements:
            return replacements[old]
        if old.op in ("scalar", "column"):
            if old.value not in keywords:
                raise TraceError("the numbers that the function read are missing: pass the function or its Reference")
            return as_node(keywords[old.value])
        if old.is_reduction:
            return getattr(keywords["over"], old.op)(_in_each_column(args[0])).node
        return build(old.op, *args) if args else old

    return rewrite(graph, rule, lambda current: () if current in replacements else current.args)


def _fit(context: FitContext, **columns: Array) -> dict[str, Array]:
    return {name: context.operand(array, "an array that the metric reads")[None, :] for name, array in columns.items()}


@lru_cache(maxsize=256)
def _measure_of(name: str, graph: Node, needs_booleans: bool, takes_sparse: bool) -> Measure:
    """The outermost reductions are its totals, and the rest of the graph is its finish."""
    reductions = [current for current in walk([graph], outside_reductions) if current.is_reduction]

    def term(xp: Namespace, a: Symbol, b: Symbol, **keywords: Any) -> list[Symbol]:
        terms = [_bound(reduction.args[0], {X: a.node, Y: b.node}, keywords) for reduction in reductions]
        return list(map(_in_each_column, terms)) or [Symbol(ZERO)]

    def finish(xp: Namespace, *totals: Symbol, **keywords: Any) -> Symbol:
        return Symbol(_bound(graph, dict(zip(reductions, map(as_node, totals))), keywords))

    # A function that could make a number of NaN, as `np.nansum` does, must be left to do so.
    accepts = set() if spreads_nan(graph, X) and spreads_nan(graph, Y) else {"omit", "gaps"}
    if takes_sparse:
        accepts.add("sparse")
    return replace(
        UNTRACED,
        name=name,
        term=term,
        reduce=tuple("sum" if reduction.op == "sum" else "max" for reduction in reductions) or "sum",
        finish=finish,
        fit=_fit if any(current.op == "column" for current in walk([graph])) else None,
        accepts=frozenset(accepts),
        needs_booleans=needs_booleans,
    )


def traced_request(function: Callable[..., Any], options: Mapping[str, Any], rows: Array) -> Request:
    """The function is traced in each call, so it reads the current values of its variables.

    As in SciPy, it is given the options that are not ours.
    """
    if options.get("nan_policy") == "omit":
        raise OptionError("nan_policy cannot be 'omit' for a function: let it skip NaN itself, as with np.nansum")
    ours = {name: value for name, value in options.items() if name in GENERAL_OPTIONS}
    theirs = {name: value for name, value in options.items() if name not in ours}
    name = getattr(function, "__name__", type(function).__name__)
    are_booleans = dtype_name(rows) == "bool"
    try:
        # Rows with no columns are refused later, as for any measure.
        graph, operands = trace_function(partial(function, **theirs), max(1, rows.shape[-1]), are_booleans)
    except TraceError as error:
        raise TraceError(f"in the metric {name!r}, {error}") from error
    except Exception as error:
        error.add_note(f"The metric {name!r} was called as metric(u, v), on symbols that stand for two rows.")
        raise
    numbers = tuple((leaf, value) for leaf, value in operands.items() if isinstance(value, float))
    measure = _measure_of(name, graph, are_booleans, suits_sparse_rows(graph, numbers))
    return read_request(measure, ours)._replace(
        parameters=tuple((leaf.value, value) for leaf, value in operands.items() if leaf.op == "scalar"),
        fit_options={leaf.value: value for leaf, value in operands.items() if leaf.op == "column"},
        is_default=not (ours or operands),
    )
