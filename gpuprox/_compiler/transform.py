"""Trace a caller's function of the distance. Its constants become scalars, so that new values share one kernel."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.folds import DISTANCE
from gpuprox._compiler.graph import Node, constant, node, rewrite, with_args
from gpuprox._compiler.simplify import build
from gpuprox._compiler.trace import Symbol, Symbolic, TraceError, capturing_operands, number_node
from gpuprox._inputs.arrays import is_array, may_have_derivatives


class Transform(NamedTuple):
    """A graph of `DISTANCE`, and the scalars that it reads: numbers, or arrays of one that may have derivatives."""

    graph: Node = DISTANCE
    scalars: Mapping[str, Any] = {}


def trace_transform(function: Callable[[Any, Any], Any] | None, dtype: str) -> Transform:
    if function is None:
        return Transform()
    _check_signature(function)
    scalars: dict[str, Any] = {}

    def as_scalar(value: Any) -> Node:
        name = f"transform {len(scalars)}"
        scalars[name] = _one_number(value)
        return node("scalar", value=name)

    def with_fixed_power(old: Node, args: list[Node]) -> Node:
        """A whole or half power is compiled in, since multiplying it out is many times quicker."""
        if old.op == "pow" and isinstance(exponent := scalars.get(args[1].value), float):
            power = build("pow", args[0], constant(exponent))
            if power.op != "pow":
                return power
        return with_args(old, args)

    try:
        with capturing_operands(as_scalar):
            graph = number_node(function(Symbolic(dtype), Symbol(DISTANCE)))
    except TraceError as error:
        raise TraceError(f"in transform, {error}") from error
    except TypeError as error:
        error.add_note("In transform, the distance is a symbol and no array: use the functions of xp on it.")
        raise
    return Transform(rewrite(graph, with_fixed_power), scalars)


def _check_signature(function: Any) -> None:
    example = "as in lambda xp, d: xp.exp(-d)"
    if not callable(function) or isinstance(function, np.ufunc):
        raise TypeError(f"transform must be a function of (xp, distance), {example}, got {function!r}")
    try:
        inspect.signature(function).bind("xp", "distance")
    except (TypeError, ValueError):
        raise TypeError(f"transform must take two arguments, xp and the distance, {example}") from None


def _one_number(value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return float(value)
    if not is_array(value):
        raise TraceError(f"cannot trace a value of type {type(value).__name__}: use numbers, and functions of xp")
    if tuple(value.shape) not in ((), (1,)):
        raise TraceError(
            f"cannot trace an array of shape {tuple(value.shape)}: use single numbers, and values= for one per row of Y"
        )
    number = value[0] if value.ndim else value
    return number if may_have_derivatives(number) else float(number)
