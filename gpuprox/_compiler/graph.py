"""The expression graph that every backend runs, and the ways to walk and rewrite it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from gpuprox._compiler.ops import OPS, Kind

# The leaves that read one of the two rows, each with its twin that reads the other.
OTHER_ROW = {"x": "y", "x_at": "y_at", "x_stat": "y_stat", "y": "x", "y_at": "x_at", "y_stat": "x_stat"}


class Node:
    """One operation on other nodes. Build it with `node`, which makes equal graphs the same object.

    A node is `per_column` if it has a value for each column of a pair of rows, and otherwise one for the whole pair.
    """

    __slots__ = ("__weakref__", "args", "is_boolean", "is_reduction", "op", "per_column", "value")

    def __init__(self, op: str, args: tuple[Node, ...], value: Any) -> None:
        self.op = op
        self.args = args
        self.value = value
        self.is_boolean = OPS[op].is_boolean
        self.is_reduction = OPS[op].kind is Kind.REDUCTION
        reads_columns = op in ("x", "y", "column") or any(arg.per_column for arg in args)
        self.per_column: bool = reads_columns and not self.is_reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.op, self.args, self.value)


_NODES: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _interned(op: str, args: tuple[Node, ...], value: Any) -> Node:
    # The value's text tells 0.0 from −0.0, and makes NaN equal to itself.
    return _NODES.setdefault((op, args, repr(value)), Node(op, args, value))


def node(op: str, *args: Node, value: Any = None) -> Node:
    return _interned(op, args, value)


def constant(value: float) -> Node:
    return node("constant", value=float(value))


X = node("x")
Y = node("y")
ZERO = constant(0)
ONE = constant(1)

# Gives those arguments of a node that a walk goes on to.
Descend = Callable[[Node], Sequence[Node]]


def all_args(current: Node) -> Sequence[Node]:
    return current.args


def outside_reductions(current: Node) -> Sequence[Node]:
    return () if current.is_reduction else current.args


def within_column_loop(current: Node) -> Sequence[Node]:
    """Stops at values of the whole pair, which a loop over the columns reads but need not compute."""
    return current.args if current.per_column else ()


def on_fast_path(current: Node) -> Sequence[Node]:
    """Leaves out the slow path of a repair."""
    if current.op == "repair":
        needs_fallback, _, fast_path = current.args
        return needs_fallback, fast_path
    return current.args


def walk(roots: Iterable[Node], descend: Descend = all_args) -> Iterator[Node]:
    """Each node once, after its arguments."""
    seen: set[Node] = set()

    def visit(current: Node) -> Iterator[Node]:
        if current not in seen:
            seen.add(current)
            for arg in descend(current):
                yield from visit(arg)
            yield current

    for root in roots:
        yield from visit(root)


def rewrite(root: Node, rule: Callable[[Node, list[Node]], Node], descend: Descend = all_args) -> Node:
    """Rebuild a graph from its leaves up. `rule(old, args)` gives each new node from its rewritten arguments.

    Arguments that `descend` leaves out reach the rule unchanged.
    """
    rewritten: dict[Node, Node] = {}
    for old in walk([root], descend):
        visited = descend(old)
        rewritten[old] = rule(old, [rewritten[arg] if arg in visited else arg for arg in old.args])
    return rewritten[root]


def with_args(old: Node, args: Sequence[Node]) -> Node:
    """The rule that changes nothing."""
    return node(old.op, *args, value=old.value)


def replaced(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """`root` with some nodes replaced, in reductions too. The replacements are taken as they are."""

    def descend(current: Node) -> Sequence[Node]:
        return () if current in replacements else current.args

    return rewrite(root, lambda old, args: replacements.get(old) or with_args(old, args), descend)


def mirrored(root: Node) -> Node:
    """The same value with the two rows exchanged."""
    return rewrite(root, lambda old, args: node(OTHER_ROW.get(old.op, old.op), *args, value=old.value))


def rows_read(root: Node) -> set[str]:
    """Which of the rows "x" and "y" a value depends on."""
    return {current.op[0] for current in walk([root]) if current.op in OTHER_ROW}


def loop_inputs(terms: Iterable[Node]) -> list[Node]:
    """The values of the whole pair that these terms read, to be computed before their loop."""
    return [n for n in walk(terms, within_column_loop) if not n.per_column and n.op != "constant"]
