"""Symbols that stand in for arrays, so that calling a measure's functions yields their graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpuprox._compiler.graph import ONE, ZERO, Node, X, Y, constant, node, walk, within_column_loop
from gpuprox._compiler.ops import OPS, Kind
from gpuprox._compiler.simplify import as_boolean, as_number, build, substitute


class TraceError(TypeError):
    """A measure used something that a kernel cannot do."""


def refuse(operation: str, advice: str = "use elementwise functions of xp") -> NoReturn:
    raise TraceError(f"cannot trace {operation}: {advice}")


_capture: ContextVar[Callable[[Any], Node] | None] = ContextVar("capture", default=None)


@contextmanager
def capturing_operands(capture: Callable[[Any], Node]) -> Iterator[None]:
    """Within this, `capture` gives the node of each operand that is not a symbol."""
    token = _capture.set(capture)
    try:
        yield
    finally:
        _capture.reset(token)


def as_node(value: Any) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if capture := _capture.get():
        return capture(value)
    if isinstance(value, numbers.Real | np.bool_):
        return constant(float(value))
    refuse(f"an operand of type {type(value).__name__}", "use numbers, and w= for a value per attribute")


def number_node(value: Any) -> Node:
    """The node of a symbol or a number, with a boolean as 0 or 1."""
    return as_number(as_node(value))


def leaf(op: str, which: Any = None) -> Symbol:
    return Symbol(node(op, value=which))


def _apply(op: str, *args: Any) -> Symbol:
    return Symbol(build(op, *map(as_node, args)))


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The methods for `symbol ∘ other` and for `other ∘ symbol`."""
    return (lambda a, b: _function(name)(a, b)), (lambda a, b: _function(name)(b, a))


class Symbol:
    """What a measure sees in place of an array."""

    dtype = device = None

    def __init__(self, value: Node) -> None:
        self.node = value

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __pow__, __rpow__ = _operator("pow")
    __and__, __rand__ = _operator("logical_and")
    __or__, __ror__ = _operator("logical_or")
    __xor__, __rxor__ = _operator("logical_xor")
    __mod__, __rmod__ = _operator("remainder")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __matmul__, __rmatmul__ = _operator("matmul")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __eq__, __ne__ = _operator("equal")[0], _operator("not_equal")[0]

    def __neg__(self) -> Symbol:
        return _apply("negative", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return _apply("abs", self)

    def __invert__(self) -> Symbol:
        return _apply("logical_not", self)

    def __getitem__(self, key: Any) -> Symbol:
        match key:
            case (first, int(position)) if first is ... and position >= 0 and self._is_elementwise():
                picked = {row: node(f"{row.op}_at", value=position) for row in (X, Y)}
                return Symbol(substitute(self.node, picked))
        refuse(f"indexing by {key!r}", "only a[..., k] picks an attribute")

    def _is_elementwise(self) -> bool:
        reads_operands = any(n.op == "column" for n in walk([self.node], within_column_loop))
        return self.node.per_column and not reads_operands

    def __bool__(self) -> NoReturn:
        refuse("`if`, `and`, `or`, `max` or `min` on a value", "use xp.where, &, |, xp.maximum or xp.minimum")

    def __float__(self) -> NoReturn:
        refuse("float() or a function of `math`")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f".{name}")

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Symbol:
        if method != "__call__" or options:
            refuse(f"numpy.{function.__name__}.{method}")
        return (function_of_ufunc(function.__name__) or refuse(f"numpy.{function.__name__}"))(*args)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        refuse(f"numpy.{function.__name__}")


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _apply("where", x < min, min, x)
    return x if max is None else _apply("where", x > max, max, x)


def _astype(x: Any, dtype: Any = None, **_: Any) -> Symbol:
    if dtype == "bool":
        return Symbol(as_boolean(as_node(x)))
    if dtype not in (None, "float"):
        refuse(f"a cast to {dtype}")
    return Symbol(number_node(x))


# Functions of `xp` that are written with other operations.
_DERIVED: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: _apply("less", b, a),
    "greater_equal": lambda a, b: _apply("less_equal", b, a),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "sign": lambda x: _apply("where", x > 0, 1, _apply("where", x < 0, -1, x)),
    "log2": lambda x: _apply("log", x) / math.log(2),
    "log10": lambda x: _apply("log", x) / math.log(10),
    "reciprocal": lambda x: 1 / x,
    "positive": lambda x: x,
    "zeros_like": lambda x, **_: Symbol(ZERO),
    "ones_like": lambda x, **_: Symbol(ONE),
    "full_like": lambda x, value, **_: _astype(value),
    "asarray": _astype,
    "astype": _astype,
    "clip": _clip,
}


_UFUNC_NAMES = {"absolute": "abs", "fabs": "abs", "power": "pow", "float_power": "pow", "rint": "round"}


def _find(name: str) -> Callable[..., Any] | None:
    if name in OPS and OPS[name].kind is Kind.ELEMENTWISE:
        return partial(_apply, name)
    return _DERIVED.get(name)


def _function(name: str) -> Callable[..., Any]:
    return _find(name) or refuse(f"xp.{name}", "a term is built from elementwise functions")


def function_of_ufunc(name: str) -> Callable[..., Any] | None:
    """The function of symbols for one of NumPy's ufuncs, some of which have other names in the standard."""
    return _find(_UFUNC_NAMES.get(name, name.replace("arc", "a")))


class Symbolic:
    """The `xp` that a measure sees while it is traced. Every float dtype stands for the one that is computed in."""

    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
    float32 = float64 = "float"
    bool = "bool"

    def __init__(self, compute_dtype: str) -> None:
        self._compute_dtype = compute_dtype

    def finfo(self, _: Any) -> Any:
        return np.finfo(self._compute_dtype)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):  # as when Python's own tools inspect it
            raise AttributeError(name)
        return _function(name)
