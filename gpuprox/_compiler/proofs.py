"""What can be proved of a value by reading its graph. False means only that there is no proof."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuprox._compiler.graph import OTHER_ROW, ZERO, Node, rows_read, walk
from gpuprox._compiler.ops import OPS, Nan


def is_symmetric(root: Node) -> bool:
    """Whether exchanging the two rows changes no bit of the result."""
    classes: dict[tuple[Any, ...], int] = {}

    def class_of_root(renamed_leaves: Mapping[str, str]) -> int:
        """Number the nodes so that those which are equal up to the order of their arguments share a number."""
        numbers: dict[Node, int] = {}
        for n in walk([root]):
            args: list[Any] = [numbers[arg] for arg in n.args]
            if n.op in ("abs", "square") and n.args[0].op == "subtract":
                args = ["difference", *sorted(numbers[arg] for arg in n.args[0].args)]
            elif OPS[n.op].is_commutative:
                args.sort()
            key = renamed_leaves.get(n.op, n.op), repr(n.value), *args
            numbers[n] = classes.setdefault(key, len(classes))
        return numbers[root]

    return class_of_root({}) == class_of_root(OTHER_ROW)


def spreads_nan(root: Node, leaf: Node) -> bool:
    """Whether a NaN anywhere in the row `leaf` makes the result NaN."""
    is_nan: dict[Node, bool] = {}
    for n in walk([root]):
        is_nan[n] = n is leaf or _gives_nan(n, is_nan)
    return is_nan[root]


def _gives_nan(n: Node, is_nan: Mapping[Node, bool]) -> bool:
    match OPS[n.op].nan:
        case Nan.SPREADS:
            return any(is_nan[arg] for arg in n.args)
        case Nan.FROM_BASE:
            base, exponent = n.args
            # An exponent of 0 that is a parameter or a constant has been simplified away.
            return is_nan[base] and not exponent.per_column and not rows_read(exponent)
        case Nan.FROM_BRANCH:
            condition, if_true, if_false = n.args
            is_false = OPS[condition.op].nan is Nan.GIVES_FALSE and any(is_nan[arg] for arg in condition.args)
            return is_nan[if_false] and (is_false or is_nan[if_true])
        case Nan.FROM_FAST_PATH:
            return is_nan[n.args[2]]
    return False


def is_magnitude(n: Node) -> bool:
    """Whether the sign bit is clear, even for NaN."""
    if n.op == "where":
        return all(map(is_magnitude, n.args[1:]))
    return n.op == "abs" or n is ZERO
