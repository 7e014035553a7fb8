"""The table of operations: what each costs, what it does with NaN, and its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class Kind(Enum):
    ELEMENTWISE = auto()  # a function of `xp`, under the same name
    INTERNAL = auto()  # elementwise too, but only the library's own programs use it
    REDUCTION = auto()  # over the columns of a pair
    LEAF = auto()


class Nan(Enum):
    """When a NaN argument is sure to give a NaN result."""

    SPREADS = auto()  # from any argument
    MAY_VANISH = auto()  # as in hypot(NaN, inf), which is inf
    GIVES_FALSE = auto()  # a comparison that no NaN passes
    FROM_BASE = auto()  # a power: from the base, unless the exponent is 0
    FROM_BRANCH = auto()  # from the branch that is taken
    FROM_FAST_PATH = auto()  # a repair: no slow path makes a number of a missing value


class Op(NamedTuple):
    """`derivative(xp, result, *arguments)` gives the partial derivative by each argument. None: it is flat."""

    derivative: Callable[..., tuple[Any, ...]] | None
    cost: int = 1  # roughly, in vector instructions
    nan: Nan = Nan.SPREADS
    kind: Kind = Kind.ELEMENTWISE
    is_commutative: bool = False
    is_boolean: bool = False


def _series(derivative: Callable[..., Any]) -> Op:
    """A function of one argument that takes a polynomial to compute."""
    return Op(lambda xp, result, a: (derivative(xp, result, a),), cost=25)


def _boolean(nan: Nan, is_commutative: bool = False) -> Op:
    return Op(None, nan=nan, is_commutative=is_commutative, is_boolean=True)


def _chosen(xp: Any, takes_first: Any) -> tuple[Any, Any]:
    return xp.where(takes_first, 1, 0), xp.where(takes_first, 0, 1)


def _power(xp: Any, result: Any, base: Any, exponent: Any) -> tuple[Any, Any]:
    return exponent * base ** (exponent - 1), xp.where(base == 0, 0, result * xp.log(base))


_LEAF = Op(None, cost=0, nan=Nan.MAY_VANISH, kind=Kind.LEAF)

OPS = {
    # Arithmetic. A square is free, since it is fused with the addition that follows.
    "add": Op(lambda xp, result, a, b: (1, 1), is_commutative=True),
    "subtract": Op(lambda xp, result, a, b: (1, -1)),
    "multiply": Op(lambda xp, result, a, b: (b, a), is_commutative=True),
    "divide": Op(lambda xp, result, a, b: (1 / b, -result / b), cost=6),
    "negative": Op(lambda xp, result, a: (-1,)),
    "abs": Op(lambda xp, result, a: (xp.sign(a),)),
    "square": Op(lambda xp, result, a: (2 * a,), cost=0),
    "sqrt": Op(lambda xp, result, a: (0.5 / result,), cost=8),
    "pow": Op(_power, cost=50, nan=Nan.FROM_BASE),
    "maximum": Op(lambda xp, result, a, b: _chosen(xp, a >= b), is_commutative=True),
    "minimum": Op(lambda xp, result, a, b: _chosen(xp, a <= b), is_commutative=True),
    "hypot": Op(lambda xp, result, a, b: (a / result, b / result), cost=25, nan=Nan.MAY_VANISH, is_commutative=True),
    "copysign": Op(lambda xp, result, a, b: (xp.sign(a) * xp.sign(result), 0), nan=Nan.MAY_VANISH),
    "floor": Op(None),
    "ceil": Op(None),
    "trunc": Op(None),
    "round": Op(None),
    # Elementary functions.
    "exp": _series(lambda xp, result, a: result),
    "expm1": _series(lambda xp, result, a: result + 1),
    "log": _series(lambda xp, result, a: 1 / a),
    "log1p": _series(lambda xp, result, a: 1 / (1 + a)),
    "sin": _series(lambda xp, result, a: xp.cos(a)),
    "cos": _series(lambda xp, result, a: -xp.sin(a)),
    "tan": _series(lambda xp, result, a: 1 + result**2),
    "asin": _series(lambda xp, result, a: 1 / xp.sqrt(1 - a**2)),
    "acos": _series(lambda xp, result, a: -1 / xp.sqrt(1 - a**2)),
    "atan": _series(lambda xp, result, a: 1 / (1 + a**2)),
    "sinh": _series(lambda xp, result, a: xp.cosh(a)),
    "cosh": _series(lambda xp, result, a: xp.sinh(a)),
    "tanh": _series(lambda xp, result, a: 1 - result**2),
    "asinh": _series(lambda xp, result, a: 1 / xp.sqrt(a**2 + 1)),
    "acosh": _series(lambda xp, result, a: 1 / xp.sqrt(a**2 - 1)),
    "atanh": _series(lambda xp, result, a: 1 / (1 - a**2)),
    "atan2": Op(lambda xp, result, a, b: (b / (a**2 + b**2), -a / (a**2 + b**2)), cost=25),
    # Conditions.
    "less": _boolean(Nan.GIVES_FALSE),
    "less_equal": _boolean(Nan.GIVES_FALSE),
    "equal": _boolean(Nan.GIVES_FALSE, is_commutative=True),
    "not_equal": _boolean(Nan.MAY_VANISH, is_commutative=True),
    "isnan": _boolean(Nan.MAY_VANISH),
    "logical_and": _boolean(Nan.MAY_VANISH, is_commutative=True),
    "logical_or": _boolean(Nan.MAY_VANISH, is_commutative=True),
    "logical_xor": _boolean(Nan.MAY_VANISH, is_commutative=True),
    "logical_not": _boolean(Nan.MAY_VANISH),
    "where": Op(lambda xp, result, condition, a, b: (0, *_chosen(xp, condition)), nan=Nan.FROM_BRANCH),
    # repair(needs_fallback, slow_path, fast_path) is a `where` that computes its slow path only if it is taken.
    "repair": Op(lambda xp, result, condition, a, b: (0, *_chosen(xp, condition)), nan=Nan.FROM_FAST_PATH),
    # a·b + c, which may be rounded only once.
    "multiply_add": Op(lambda xp, result, a, b, c: (b, a, 1), kind=Kind.INTERNAL),
    # Reductions of a term over the columns.
    "sum": Op(lambda xp, result, term: (1,), kind=Kind.REDUCTION),
    "max": Op(lambda xp, result, term: (xp.where(term == result, 1, 0),), kind=Kind.REDUCTION),
    # Reductions of two rows of integers: the bits set in both, and the products of bytes. If rows have several
    # slices of bytes, the node's value picks the products of those whose numbers add up to it.
    "common_bits": Op(None, kind=Kind.REDUCTION, is_commutative=True),
    "byte_dot": Op(None, kind=Kind.REDUCTION),
    # Leaves. Where there are several of a kind, the node's value says which.
    "x": _LEAF,  # the two rows
    "y": _LEAF,
    "column": _LEAF,  # an operand with a value for each column, such as the weights
    "x_at": _LEAF,  # one column of a row
    "y_at": _LEAF,
    "x_stat": _LEAF,  # a number kept beside a row, such as its count of set bits
    "y_stat": _LEAF,
    "pair": _LEAF,  # an operand with a value for each pair, such as the cotangent of the result
    "spread": _LEAF,  # in the bound on a box: whether its rows differ
    "scalar": _LEAF,  # a number that the job gives by name
    "constant": _LEAF,
    "distance": _LEAF,  # in a transform
    "term": _LEAF,  # in a fold: what it takes in, and a part of its state
    "state": _LEAF,
}

# Functions that C's mathematics library and CUDA's both have, under the same name.
C_FUNCTIONS = frozenset(
    {"exp", "expm1", "log", "log1p", "pow", "hypot", "copysign", "floor", "ceil", "trunc", "sqrt"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)

# What each reduction gives for no terms.
IDENTITIES = {"sum": 0.0, "max": -math.inf, "common_bits": 0.0, "byte_dot": 0.0}


class UnsupportedOperationError(NotImplementedError):
    """A program uses an operation that its backend lacks."""

    def __init__(self, op: str, backend: str) -> None:
        super().__init__(f"the {backend} backend has no operation {op!r}")
