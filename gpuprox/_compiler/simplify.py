"""Build nodes, simplified only in ways that change no value."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from gpuprox._compiler.graph import ONE, ZERO, Node, constant, node, outside_reductions, rewrite

_LARGEST_MULTIPLIED_POWER = 1024


def as_number(value: Node) -> Node:
    return node("where", value, ONE, ZERO) if value.is_boolean else value


def as_boolean(value: Node) -> Node:
    return value if value.is_boolean else node("not_equal", value, ZERO)


def _multiplied_power(base: Node, exponent: float) -> Node:
    """A whole or half power by multiplications, which are many times quicker than `pow`."""
    if exponent == 0:
        return ONE
    if exponent < 0:
        return build("divide", ONE, _multiplied_power(base, -exponent))
    if exponent % 1:
        return build("multiply", _multiplied_power(base, exponent - 0.5), build("sqrt", base))
    if exponent % 2:
        return build("multiply", _multiplied_power(base, exponent - 1), base)
    return _multiplied_power(build("square", base), exponent / 2)


def _can_multiply_out(exponent: Node) -> bool:
    if exponent.op != "constant":
        return False
    return 2 * exponent.value % 1 == 0 and abs(exponent.value) <= _LARGEST_MULTIPLIED_POWER


def _choice(op: str, condition: Node, if_true: Node, if_false: Node) -> Node:
    if condition.op == "not_equal" and condition.args[0].op == "constant" and condition.args[1] is ZERO:
        return if_true if condition.args[0].value else if_false
    return node(op, condition, if_true, if_false)


def build(op: str, *args: Node) -> Node:
    """An elementwise node. Its arguments become booleans or numbers, as the operation needs."""
    if op in ("where", "repair"):
        return _choice(op, as_boolean(args[0]), as_number(args[1]), as_number(args[2]))
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(getattr(np, op)(*(arg.value for arg in args)))
    if op.startswith("logical"):
        return node(op, *map(as_boolean, args))
    first = as_number(args[0])
    last = as_number(args[-1])
    if op == "pow" and _can_multiply_out(last):
        return _multiplied_power(first, last.value)
    if op == "multiply" and first is last:
        return build("square", first)
    if op in ("square", "abs") and first.op == "abs":
        return build(op, *first.args)
    if (op, last) in (("multiply", ONE), ("divide", ONE), ("add", ZERO), ("subtract", ZERO)):
        return first
    if (op, first) in (("multiply", ONE), ("add", ZERO)):
        return last
    return node(op, *map(as_number, args))


def substitute(root: Node, replacements: Mapping[Node, Node], builder: Callable[..., Node] = build) -> Node:
    """`root` with some leaves replaced, and simplified again. Reductions keep their own leaves."""

    def rule(old: Node, args: list[Node]) -> Node:
        if old.is_reduction or not args:
            return replacements.get(old, old)
        return builder(old.op, *args)

    return rewrite(root, rule, outside_reductions)


def _build_if_finite(op: str, *args: Node) -> Node:
    if op == "multiply" and ZERO in args:
        return ZERO
    if op == "divide" and args[0] is ZERO and args[1] is not ZERO:
        return ZERO
    if op == "where" and args[1] is args[2] is ZERO:
        return ZERO
    return build(op, *args)


def at_zero(term: Node, *rows: Node) -> Node:
    """A term where these rows hold 0. Other values are taken to be finite, so that their products with 0 vanish."""
    return substitute(term, dict.fromkeys(rows, ZERO), _build_if_finite)
