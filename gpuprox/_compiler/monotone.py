"""Prove from its graph that a measure grows with each |a − b|. Its value at the nearest point of a box bounds the box.

Correctly rounded operations keep that order to the bit. Any other gets some slack, in the safe direction.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuprox._compiler.compose import UNDERFLOW_BELOW
from gpuprox._compiler.graph import OTHER_ROW, Node, constant, node, on_fast_path, rewrite, walk, with_args
from gpuprox._compiler.trace import Symbol

SLACK = 1e-4  # relative: more than any rounding of a function, of a sum or of a distance

# Functions that rise with their argument. Of these, the first two sets keep its sign.
_EXACT = frozenset({"floor", "ceil", "trunc", "round", "sqrt", "sum", "max"})
_INEXACT = frozenset({"expm1", "log1p", "tanh", "atan", "asin", "sinh", "asinh", "atanh"})
_NEEDS_SLACK = _INEXACT | {"exp", "log", "pow"}


class _NoProofError(Exception):
    """A value may go either way as the rows move apart."""


class _Facts(NamedTuple):
    trend: int = 0  # 1 if it never falls as any |a − b| grows, −1 if it never rises, and 0 if it does not read the rows
    sign: int = 0  # 1 if it is never negative, −1 if it is never positive, and 0 if that is not known
    is_difference: bool = False  # it is a − b times a factor that does not read the rows

    def negated(self) -> _Facts:
        return _Facts(-self.trend, -self.sign, self.is_difference)


def _common_trend(*trends: int) -> int:
    if 1 in trends and -1 in trends:
        raise _NoProofError
    return max(trends, key=abs)


def _trend_times(trend: int, sign: int) -> int:
    if trend and not sign:
        raise _NoProofError
    return trend * sign


def _of_sum(a: _Facts, b: _Facts) -> _Facts:
    """Also of a maximum or a minimum."""
    return _Facts(_common_trend(a.trend, b.trend), a.sign if a.sign == b.sign else 0)


def _of_product(a: _Facts, b: _Facts) -> _Facts:
    return _Facts(_common_trend(_trend_times(a.trend, b.sign), _trend_times(b.trend, a.sign)), a.sign * b.sign)


def _is_difference(n: Node) -> bool:
    if n.op != "subtract":
        return False
    a, b = n.args
    return a.op in ("x", "y", "x_at", "y_at") and OTHER_ROW[a.op] == b.op and a.value == b.value


def _is_rescaling(n: Node) -> bool:
    """Whether it is the repair of totals that left the float's range, whose slow path gives the same value."""
    return n.op == "repair" and UNDERFLOW_BELOW.node in walk([n.args[0]])


def _within_proof(n: Node) -> Sequence[Node]:
    if _is_difference(n):
        return ()
    return n.args[2:] if _is_rescaling(n) else n.args


class _Proof:
    """Owns the facts about each node of a graph."""

    def __init__(self, root: Node, nonnegative_leaves: Collection[Node]) -> None:
        self.facts: dict[Node, _Facts] = {leaf: _Facts(sign=1) for leaf in nonnegative_leaves}
        for n in walk([root], _within_proof):
            if n not in self.facts:
                self.facts[n] = self._of(n)

    def _of(self, n: Node) -> _Facts:
        if _is_difference(n):
            return _Facts(is_difference=True)
        if _is_rescaling(n):
            return self.facts[n.args[2]]
        if n.op in OTHER_ROW:
            raise _NoProofError
        if n.op == "constant":
            return _Facts(sign=1 if n.value >= 0 else -1)
        args = [self.facts[arg] for arg in n.args]
        if any(arg.is_difference for arg in args):
            return self._of_difference(n.op, args)
        if n.op in ("where", "repair"):
            return self._of_choice(*n.args)
        return self._of_function(n.op, args)

    def _of_difference(self, op: str, args: list[_Facts]) -> _Facts:
        if op in ("abs", "square"):
            return _Facts(1, 1)
        is_scaled = op == "multiply" or (op == "divide" and args[0].is_difference)
        factors = [arg for arg in args if not arg.is_difference]
        if op == "negative" or (is_scaled and factors and not factors[0].trend):
            return _Facts(is_difference=True)
        raise _NoProofError

    def _of_function(self, op: str, args: list[_Facts]) -> _Facts:
        match op, args:
            case (("add" | "maximum" | "minimum"), [a, b]):
                return _of_sum(a, b)
            case "subtract", [a, b]:
                return _of_sum(a, b.negated())
            case (("less" | "less_equal"), [a, b]):  # as 0 or 1
                return _Facts(_common_trend(-a.trend, b.trend), 1)
            case "negative", [a]:
                return a.negated()
            case "multiply", [a, b]:
                return _of_product(a, b)
            case "divide", [a, b] if b.sign or not b.trend:
                return _of_product(a, _Facts(-b.trend, b.sign))
            case (("abs" | "square"), [a]):
                return _Facts(_trend_times(a.trend, a.sign), 1)
            case "pow", [base, exponent] if base.sign == 1 and not exponent.trend:
                return _Facts(_trend_times(base.trend, exponent.sign), 1)
            case (("exp" | "log"), [a]):
                return _Facts(a.trend, int(op == "exp"))
            case _, [a] if op in _EXACT or op in _INEXACT:
                return a
        if any(arg.trend for arg in args):
            raise _NoProofError
        return _Facts()

    def _of_choice(self, condition: Node, if_true: Node, if_false: Node) -> _Facts:
        either = _of_sum(self.facts[if_true], self.facts[if_false])
        is_clip = condition.op in ("less", "less_equal") and {*condition.args} == {if_true, if_false}
        if is_clip or not self.facts[condition].trend:
            return either
        if if_true.op == if_false.op == "constant":
            step = 1 if if_true.value >= if_false.value else -1
            return _Facts(step * self.facts[condition].trend, either.sign)
        raise _NoProofError


def _moved(value: Node, sign: int, direction: int) -> Node:
    """The value with some slack: lower if the direction is −1, and higher if it is 1."""
    as_positive, as_negative = 1 + direction * SLACK, 1 - direction * SLACK
    if sign:
        return (Symbol(value) * (as_positive if sign == 1 else as_negative)).node
    factor = node("where", (Symbol(value) > 0).node, constant(as_positive), constant(as_negative))
    return node("multiply", value, factor)


def lower_bound(root: Node, nonnegative_leaves: Collection[Node], has_long_sums: bool) -> Node | None:
    """A value that is at most `root` of any pair whose rows are as far apart, or farther, in every column.

    None if there is no proof. `has_long_sums` says that sums are compensated, and so may not keep their order.
    """
    try:
        facts = _Proof(root, nonnegative_leaves).facts
    except _NoProofError:
        return None
    if facts[root].trend != 1:
        return None

    def with_slack(old: Node, args: list[Node]) -> Node:
        trend, sign, _ = facts.get(old, _Facts())
        if _is_rescaling(old):
            args[1] = _moved(args[1], sign, -trend)
        is_inexact = old.op in _NEEDS_SLACK or (old.op == "sum" and has_long_sums)
        return _moved(with_args(old, args), sign, -trend) if trend and is_inexact else with_args(old, args)

    return rewrite(root, with_slack, lambda n: on_fast_path(n) if _is_rescaling(n) else n.args)
