"""Symbols that stand in for arrays, so that calling a measure's functions yields their graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpuprox._compiler.graph import COMPARISONS, LOGICAL, ONE, ZERO, Node, X, Y, constant, node, substitute, walk

# Functions that each target takes from its mathematics library, under the same name.
LIBRARY = frozenset(
    {"exp", "expm1", "log", "log1p", "pow", "hypot", "copysign", "floor", "ceil", "trunc", "sqrt"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "negative", "abs", "square", "maximum", "minimum"})
_PRIMITIVES = LIBRARY | _ARITHMETIC | COMPARISONS | LOGICAL | {"round", "where", "repair"}
_LARGEST_MULTIPLIED_POWER = 1024


class TraceError(TypeError):
    """A measure used something that a kernel cannot do."""


def _refuse(operation: str, advice: str = "use elementwise functions of xp") -> NoReturn:
    raise TraceError(f"cannot trace {operation}: {advice}")


def as_node(value: Any) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, numbers.Real | np.bool_):
        return constant(float(value))
    _refuse(f"an operand of type {type(value).__name__}", "use numbers, and w= for a value per attribute")


def as_real(value: Node) -> Node:
    return node("where", value, ONE, ZERO) if value.flag else value


def _as_flag(value: Node) -> Node:
    return value if value.flag else node("not_equal", value, ZERO)


def _power(base: Node, exponent: float) -> Node:
    """Multiply out a whole or half power, which is many times quicker than `pow`."""
    if exponent < 0:
        return build("divide", ONE, _power(base, -exponent))
    if exponent % 1:
        return build("multiply", _power(base, exponent - 0.5), build("sqrt", base))
    if exponent % 2:
        return build("multiply", _power(base, exponent - 1), base)
    return _power(build("square", base), exponent / 2) if exponent else ONE


def build(op: str, *args: Node) -> Node:
    """A node with its arguments coerced, simplified only in ways that change no value."""
    if op in ("where", "repair"):
        condition, yes, no = _as_flag(args[0]), as_real(args[1]), as_real(args[2])
        if condition.op == "not_equal" and condition.args[0].op == "constant" and condition.args[1] is ZERO:
            return yes if condition.args[0].value else no
        return node(op, condition, yes, no)
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(getattr(np, op)(*(arg.value for arg in args)))
    if op.startswith("logical"):
        return node(op, *map(_as_flag, args))
    first, last = as_real(args[0]), as_real(args[-1])
    if op == "pow" and last.op == "constant" and 2 * last.value % 1 == 0:
        if abs(last.value) <= _LARGEST_MULTIPLIED_POWER:
            return _power(first, last.value)
    elif op == "multiply" and first is last:
        return build("square", first)
    elif op in ("square", "abs") and first.op == "abs":
        return build(op, *first.args)
    elif (op, last) in (("multiply", ONE), ("divide", ONE), ("add", ZERO), ("subtract", ZERO)):
        return first
    elif (op, first) in (("multiply", ONE), ("add", ZERO)):
        return last
    return node(op, *map(as_real, args))


def at_zero(root: Node, *leaves: Node) -> Node:
    """A term where these rows hold 0. Other values are taken to be finite, so that products with it vanish."""

    def simplified(op: str, *args: Node) -> Node:
        vanishes = (op == "multiply" and ZERO in args) or (op == "divide" and args[0] is ZERO and args[1] is not ZERO)
        return ZERO if vanishes or (op == "where" and args[1] is args[2] is ZERO) else build(op, *args)

    return substitute(root, dict.fromkeys(leaves, ZERO), simplified)


def _apply(op: str, *args: Any) -> Symbol:
    return Symbol(build(op, *map(as_node, args)))


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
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
                return Symbol(substitute(self.node, picked, build))
        _refuse(f"indexing by {key!r}", "only a[..., k] picks an attribute")

    def _is_elementwise(self) -> bool:
        return self.node.wide and not any(
            n.op == "column" for n in walk([self.node], lambda n: n.args if n.wide else ())
        )

    def __bool__(self) -> NoReturn:
        _refuse("`if`, `and`, `or`, `max` or `min` on a value", "use xp.where, &, |, xp.maximum or xp.minimum")

    def __float__(self) -> NoReturn:
        _refuse("float() or a function of `math`")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f".{name}")

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Symbol:
        if method != "__call__" or options:
            _refuse(f"numpy.{function.__name__}.{method}")
        name = {"absolute": "abs", "power": "pow"}.get(function.__name__, function.__name__.replace("arc", "a"))
        return _function(name)(*args)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        _refuse(f"numpy.{function.__name__}")


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _apply("where", x < min, min, x)
    return x if max is None else _apply("where", x > max, max, x)


def _astype(x: Any, dtype: Any = None, **_: Any) -> Symbol:
    if dtype not in (None, "real", "bool"):
        _refuse(f"a cast to {dtype}")
    return Symbol((_as_flag if dtype == "bool" else as_real)(as_node(x)))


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


def _function(name: str) -> Callable[..., Any]:
    if name in _PRIMITIVES:
        return partial(_apply, name)
    return _DERIVED.get(name) or _refuse(f"xp.{name}", "a term is built from elementwise functions")


class Symbolic:
    """The `xp` that a measure sees. `xp.repair(doubt, careful, quick)` is a `where` that seldom needs `careful`."""

    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
    float32 = float64 = "real"
    bool = "bool"

    def __init__(self, real: str) -> None:
        self._real = real

    def finfo(self, _: Any) -> Any:
        return np.finfo(self._real)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _function(name)
