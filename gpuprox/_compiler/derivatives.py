"""Reverse-mode differentiation of a pair's graph. A node's adjoint is the derivative of the loss by its value."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import reduce
from typing import Any

from gpuprox._compiler.graph import ONE, ZERO, Node, constant, node, on_fast_path, replaced, walk
from gpuprox._compiler.ops import OPS
from gpuprox._compiler.simplify import build
from gpuprox._compiler.trace import Symbol, Symbolic, number_node

# The operands that each pair has: the derivative of the loss by its value, and that value.
COTANGENT = node("pair", value=0)
RESULT = node("pair", value=1)

_ROUNDING = 1e-4  # more than the relative error of a value that is worked back from the result


class Path(Enum):
    """How much a derivative allows for. Where that is not enough, it is not finite, and a later one must be taken."""

    FAST = auto()
    GUARDED = auto()  # also terms that are NaN or infinitely steep
    REPAIRED = auto()  # also pairs that took the slow path of a repair


class _Namespace(Symbolic):
    def sign(self, value: Symbol) -> Symbol:
        """In half the instructions, since it need not keep NaN."""
        return self.where(value == 0, 0, self.copysign(1, value))


_xp = _Namespace("float64")  # no derivative asks for the dtype


def _is_nan(n: Node) -> bool:
    return n.op == "constant" and math.isnan(n.value)


def without_nan_marks(output: Node) -> Node:
    """Leave out the last steps that only make a pair NaN, since such a pair has no gradient."""
    while output.op == "where" and any(map(_is_nan, output.args[1:])):
        _, if_true, if_false = output.args
        output = if_false if _is_nan(if_true) else if_true
    return output


def _may_settle(repair: Node) -> bool:
    """Whether its slow path looks closer and may still take the fast one, as a rescaling does for equal rows."""
    _, slow_path, fast_path = repair.args
    return slow_path.op == "repair" and slow_path.args[2] is fast_path


def _takes_slow_path(repair: Node) -> Node:
    """1 or 0."""
    condition, slow_path, _ = repair.args
    return node("repair", condition, _takes_slow_path(slow_path) if _may_settle(repair) else ONE, ZERO)


def _repairs(output: Node) -> list[Node]:
    return [n for n in walk([output], on_fast_path) if n.op == "repair" and not n.per_column]


def may_repair_equal_rows(output: Node) -> bool:
    return not all(map(_may_settle, _repairs(output)))


def repair_count(output: Node) -> Node:
    """How many slow paths a pair takes."""
    return reduce(lambda count, repair: build("add", count, _takes_slow_path(repair)), _repairs(output), ZERO)


def _undo(n: Node, value: Node) -> tuple[Node, Node] | None:
    """Given a node's value, one of its arguments with the value that this must have had."""
    match n.op, n.args:
        case "sqrt", (argument,):
            return argument, build("square", value)
        case "pow", (base, exponent) if exponent.op == "constant" and 0 < exponent.value < 1:
            return base, build("pow", value, constant(1 / exponent.value))
        case "subtract", (zero, argument) if zero is ZERO:
            return argument, build("negative", value)
        case "where", (_, bound, argument) if bound.op == "constant" and math.isfinite(bound.value):
            may_be_clipped = abs(Symbol(value) - bound.value) <= _ROUNDING * abs(bound.value)
            return argument, build("repair", may_be_clipped.node, argument, value)
        case "repair", (_, slow_path, fast_path) if any(step.is_reduction for step in walk([slow_path])):
            return fast_path, value  # the slow path measures the same thing in another way
    return None


def reading_result(root: Node, output: Node) -> Node:
    """`root` with the last steps of `output` worked back from `RESULT`, so that its totals need not be summed again."""
    known = {output: RESULT}
    step: tuple[Node, Node] | None = output, RESULT
    while step and (step := _undo(*step)):
        argument, value = step
        if argument.op != "max":  # its column is found by equality, which a rounded value would miss
            known[argument] = value
    return replaced(root, known)


def _partials(n: Node, path: Path) -> Sequence[Any]:
    if n.op == "repair" and not n.per_column and path is not Path.REPAIRED:
        return 0, 0, 1
    derivative = OPS[n.op].derivative
    return derivative(_xp, Symbol(n), *map(Symbol, n.args)) if derivative else ()


def _guarded_product(adjoint: Symbol, partial: Symbol) -> Symbol:
    """0 in a branch that is not taken, whatever was computed there, and at a cusp such as the root of 0."""
    is_choice = partial.node.op == "where" and all(arg.op == "constant" for arg in partial.node.args[1:])
    if partial.node.op == "constant" or is_choice:
        return adjoint * partial
    return adjoint * _xp.where((adjoint != 0) & _xp.isfinite(partial), partial, 0)


def seed_of(output: Node, path: Path) -> Node:
    """The adjoint of the output: the cotangent, but 0 for a NaN pair, and NaN for one that needs a later path."""
    seed = _xp.where(_xp.isnan(Symbol(RESULT)), 0, Symbol(COTANGENT))
    if path is not Path.REPAIRED and (repairs := repair_count(output)) is not ZERO:
        seed = _xp.where((Symbol(repairs) > 0) & (seed != 0), math.nan, seed)
    return seed.node


def adjoints(output: Node, seed: Node, leaves: Collection[Node], path: Path) -> dict[Node, Node]:
    """One pair's part in the gradient of each leaf that has one. For a row or a column operand, that is per column."""
    nodes = list(walk([output]))
    varying = set(leaves)
    for n in nodes:
        if not n.is_boolean and varying.intersection(n.args):
            varying.add(n)

    # What flows to each node: from the nodes that have its own shape, and from each column to a value of the pair.
    parts: dict[Node, list[Symbol]] = {output: [Symbol(seed)]}
    column_parts: dict[Node, list[Symbol]] = {}
    found = {}
    for n in reversed(nodes):
        if n in column_parts:
            parts.setdefault(n, []).append(Symbol(node("sum", reduce(operator.add, column_parts[n]).node)))
        if n not in parts:
            continue
        adjoint = reduce(operator.add, parts[n])
        if n in leaves:
            found[n] = adjoint.node
        partials = [number_node(partial) for partial in _partials(n, path)]
        if n.op == "max":  # columns that tie share it equally
            adjoint = adjoint / _xp.maximum(Symbol(node("sum", partials[0])), 1)
        for argument, partial in zip(n.args, partials):
            if argument not in varying or partial is ZERO:
                continue
            if path is Path.FAST and n.per_column:
                part = adjoint * Symbol(partial)
            else:
                part = _guarded_product(adjoint, Symbol(partial))
            receiver = column_parts if n.per_column and not argument.per_column else parts
            receiver.setdefault(argument, []).append(part)
    return found
