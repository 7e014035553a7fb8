"""Trace a SciPy-style function of two rows, and check the graph against the function itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.captured import Captured
from gpuprox._compiler.graph import Node, X, Y, walk
from gpuprox._compiler.simplify import as_number
from gpuprox._compiler.trace import TraceError
from gpuprox._compiler.vectors import Selection, Traced, operand_node

RowFunction = Callable[[Any, Any], Any]

# The check looks for another formula, and must let any rounding pass, even that of a cast to float32.
_TOLERANCE = 1e-4


class Trace(NamedTuple):
    """A function's graph, and the value of each "scalar" and "column" leaf in it."""

    graph: Node
    operands: Mapping[Node, Any]


def trace_function(function: RowFunction, width: int, are_booleans: bool) -> Trace:
    captured = Captured(width)
    rows = [Traced(captured, row, Selection(range(width))) for row in (X, Y)]
    for row in rows:
        row.is_boolean = are_booleans
        row.is_shared = True
    graph = as_number(_result_node(captured, function(*rows)))
    trace = Trace(graph, {leaf: captured.values[leaf] for leaf in walk([graph]) if leaf in captured.values})
    # A function that reads another library's arrays cannot be called on NumPy's.
    if all(isinstance(value, float | np.ndarray) for value in trace.operands.values()):
        for u, v in _trial_rows(width):
            _check(function, trace, *((u > 0.5, v > 0.5) if are_booleans else (u.copy(), v.copy())))
    return trace


def _result_node(captured: Captured, result: Any) -> Node:
    if result is None or isinstance(result, tuple | list):
        raise TraceError(f"the result must be one number, got {type(result).__name__}")
    if isinstance(result, Traced) and result.ndim:
        if result.may_be_empty or len(result) > 1:
            raise TraceError("the result must be one number, got a vector: reduce it, as with np.sum")
        result = result[0]
    return operand_node(captured, result, None)


@lru_cache(maxsize=8)
def _trial_rows(width: int) -> np.ndarray:
    """A pair of positive rows, and a pair with both signs."""
    positive = np.modf(math.sqrt(2) * np.arange(1, 2 * width + 1) ** 1.5)[0].reshape(2, width)
    return np.stack([positive, 4 * positive[::-1] - 2])


def _evaluate(trace: Trace, u: np.ndarray, v: np.ndarray) -> float:
    rows = {"x": u.astype(float), "y": v.astype(float)}
    values: dict[Node, Any] = {}
    for current in walk([trace.graph]):
        args = [values[arg] for arg in current.args]
        match current.op:
            case "constant":
                value = current.value
            case "scalar" | "column":
                value = np.asarray(trace.operands[current], float)
            case "x" | "y":
                value = rows[current.op]
            case "x_at" | "y_at":
                value = rows[current.op[0]][current.value]
            case "sum" | "max":
                value = getattr(np, current.op)(np.broadcast_to(args[0], u.shape))
            case _:
                value = getattr(np, current.op)(*args)
        values[current] = value
    return float(values[trace.graph])


def _check(function: RowFunction, trace: Trace, u: np.ndarray, v: np.ndarray) -> None:
    """Tracing cannot see random numbers, state, a test of a row's type, or a `try` that hides a refusal."""
    with np.errstate(all="ignore"):
        traced = _evaluate(trace, u, v)
        if not math.isfinite(traced):
            return
        try:
            called = np.asarray(function(u, v), float).item()
        except (TypeError, ValueError):  # NumPy refuses a few things that we allow, such as subtracting booleans
            return
    if math.isfinite(called) and not math.isclose(traced, called, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2):
        raise TraceError(
            f"a trial pair of rows gives {called:.6g} when called, but {traced:.6g} when traced: "
            "the result must not depend on random numbers, earlier calls, the rows' type or a caught exception"
        )
