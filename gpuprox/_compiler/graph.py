"""The expression graph that every engine runs, and what can be proved by reading it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

# Leaves with a value per attribute: the two rows, and an operand such as the weights. The other leaves are
# "x_at" and "y_at" (one attribute), "x_note" and "y_note" (a number kept beside a row), "scalar" and "constant".
WIDE_LEAVES = frozenset({"x", "y", "column"})
# "common_bits" counts the bits set in both words; "byte_dot" multiplies their signed and unsigned bytes.
REDUCTIONS = frozenset({"sum", "max", "common_bits", "byte_dot"})
COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not", "isnan"})
_COMMUTATIVE = frozenset(
    {"add", "multiply", "maximum", "minimum", "equal", "not_equal", "hypot", "common_bits"} | LOGICAL
)
# A float32 sum of this many terms is still within the tolerance; longer ones are carried from block to block.
SUM_BLOCK = 128
_MIRRORED = {"x": "y", "x_at": "y_at", "x_note": "y_note", "y": "x", "y_at": "x_at", "y_note": "x_note"}


class Node:
    """One operation. Build it with `node`, which makes equal graphs the same object."""

    __slots__ = ("args", "flag", "op", "value", "wide")

    def __init__(self, op: str, args: tuple[Node, ...], value: Any) -> None:
        self.op, self.args, self.value = op, args, value
        self.flag = op in COMPARISONS or op in LOGICAL
        self.wide: bool = op in WIDE_LEAVES or (op not in REDUCTIONS and any(arg.wide for arg in args))

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.args, self.value)


_NODES: dict[tuple[Any, ...], Node] = {}


def _intern(op: str, args: tuple[Node, ...], value: Any) -> Node:
    return _NODES.setdefault((op, args, repr(value)), Node(op, args, value))


def node(op: str, *args: Node, value: Any = None) -> Node:
    return _intern(op, args, value)


def constant(value: float) -> Node:
    return node("constant", value=float(value))


X, Y, ZERO, ONE = node("x"), node("y"), constant(0), constant(1)


@dataclass(frozen=True)
class Program:
    """What a kernel computes. `word` is the dtype of the rows: `real`, or integers for codes and bits."""

    outputs: tuple[Node, ...]
    real: str
    word: str


def walk(roots: Iterable[Node], enter: Callable[[Node], Iterable[Node]] = lambda n: n.args) -> Iterator[Node]:
    """Each node once, after the arguments that `enter` lists."""
    seen: set[Node] = set()

    def visit(current: Node) -> Iterator[Node]:
        if current not in seen:
            seen.add(current)
            for arg in enter(current):
                yield from visit(arg)
            yield current

    for root in roots:
        yield from visit(root)


def always_needed(current: Node) -> tuple[Node, ...]:
    """The arguments, less the careful branch of a `repair(doubt, careful, quick)`."""
    return current.args[::2] if current.op == "repair" else current.args


@cache
def stages(outputs: tuple[Node, ...]) -> tuple[tuple[Node, ...], ...]:
    """The reductions that every pair needs, grouped into passes over the attributes."""
    depth: dict[Node, int] = {}
    for current in walk(outputs, always_needed):
        depth[current] = max((depth[arg] for arg in always_needed(current)), default=0) + (current.op in REDUCTIONS)
    return tuple(
        tuple(n for n in depth if n.op in REDUCTIONS and depth[n] == level + 1) for level in range(max(depth.values()))
    )


def narrow_inputs(roots: Iterable[Node]) -> list[Node]:
    """The values that a loop over the attributes reads but need not compute."""
    return [n for n in walk(roots, lambda n: n.args if n.wide else ()) if not n.wide and n.op != "constant"]


def sides(root: Node) -> set[str]:
    """Which of the rows "x" and "y" a value depends on."""
    return {n.op[0] for n in walk([root]) if n.op in _MIRRORED}


def mirrored(root: Node) -> Node:
    """The same value with the two rows exchanged."""
    done: dict[Node, Node] = {}
    for n in walk([root]):
        done[n] = node(_MIRRORED.get(n.op, n.op), *(done[arg] for arg in n.args), value=n.value)
    return done[root]


def substitute(root: Node, values: Mapping[Node, Node], build: Callable[..., Node]) -> Node:
    """`root` with some nodes replaced. Reductions keep their own leaves."""
    done = dict(values)
    for current in walk([root], lambda n: () if n.op in REDUCTIONS else n.args):
        if current not in done:
            keep = current.op in REDUCTIONS or not current.args
            done[current] = current if keep else build(current.op, *(done[arg] for arg in current.args))
    return done[root]


def is_symmetric(root: Node) -> bool:
    """Whether exchanging the two rows provably changes no bit of the result."""
    names: dict[Any, int] = {}

    def name(exchange: Mapping[str, str]) -> int:
        known: dict[Node, int] = {}
        for n in walk([root]):
            args = [known[arg] for arg in n.args]
            if n.op in ("abs", "square") and n.args[0].op == "subtract":
                args = [-1, *sorted(known[arg] for arg in n.args[0].args)]
            elif n.op in _COMMUTATIVE:
                args.sort()
            known[n] = names.setdefault((exchange.get(n.op, n.op), repr(n.value), *args), len(names))
        return known[root]

    return name({}) == name(_MIRRORED)


def spreads_nan(root: Node, leaf: Node) -> bool:
    """Whether a NaN anywhere in the row `leaf` provably makes the result NaN."""
    spreads: dict[Node, bool] = {}
    for n in walk([root]):
        args = [spreads[arg] for arg in n.args]
        if n.op == "repair":  # NaN is never in doubt
            spreads[n] = args[2]
        elif n.op == "where":
            condition = n.args[0]
            is_false = condition.op in COMPARISONS - {"not_equal"} and any(spreads[arg] for arg in condition.args)
            spreads[n] = args[2] and (args[1] or is_false)
        elif n.op == "pow":
            spreads[n] = args[0] and not n.args[1].wide
        else:
            spreads[n] = n is leaf or (any(args) and not n.flag and n.op not in ("hypot", "copysign"))
    return spreads[root]


def is_magnitude(n: Node) -> bool:
    """Whether the sign bit is provably clear, even for NaN."""
    return n.op == "abs" or n is ZERO or (n.op == "where" and all(map(is_magnitude, n.args[1:])))


@cache
def term_cost(outputs: tuple[Node, ...]) -> int:
    """Roughly the instructions that a pair takes for each attribute."""
    costs = {"x": 0, "y": 0, "column": 0, "square": 0, "divide": 6, "sqrt": 8, "log": 25, "pow": 50}
    needed = walk(outputs, always_needed)
    return sum(costs.get(n.op, 1) for n in needed if n.wide or n.op in REDUCTIONS)
