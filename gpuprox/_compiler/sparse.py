"""Rewrite a program for sparse rows, so that a pair costs only the columns that its rows share."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import lru_cache, reduce

from gpuprox._compiler.graph import (
    REDUCTIONS,
    ZERO,
    Node,
    Program,
    X,
    Y,
    always_needed,
    mirrored,
    node,
    sides,
    stages,
    walk,
)
from gpuprox._compiler.trace import Symbol, Symbolic, as_real, at_zero

_LEAST_UNCANCELLED = 1 / 8  # a total below this share of its rows' own totals has lost too many digits


def _overlap(term: Node, x_alone: Node, y_alone: Node) -> Symbol:
    """The sum of what a term is beyond its two rows' own terms, which is 0 unless both store the column."""
    if term.op == "square" and term.args[0].op == "subtract":
        a, b = term.args[0].args
        if (sides(a), sides(b)) == ({"x"}, {"y"}) and at_zero(a, X) is at_zero(b, Y) is ZERO:
            return -2 * Symbol(node("sum", node("multiply", a, b)))
    return Symbol(node("sum", (Symbol(term) - (Symbol(x_alone) + Symbol(y_alone))).node))


class Rewriting:
    """Move what depends on one row into its notes, and put sums in terms of the columns that both rows store."""

    def __init__(self, program: Program) -> None:
        self.xp = Symbolic(program.real)
        self.notes: dict[Node, int] = {}
        self.doubts: list[Symbol] = []
        exact = self.hoisted(program.outputs[0])
        quick = self.quick(exact)
        self.exact, self.scattered = replace(program, outputs=(exact,)), None
        if quick is not None:
            doubt = reduce(operator.or_, self.doubts).node
            self.scattered = replace(program, outputs=(quick, doubt, node("repair", doubt, exact, quick)))
        self.note = replace(program, outputs=tuple(self.notes) or (ZERO,))

    def hoisted(self, root: Node) -> Node:
        done: dict[Node, Node] = {}
        for n in walk([root], lambda n: n.args if n.wide or len(sides(n)) > 1 else ()):
            if n.wide or len(sides(n)) > 1:
                done[n] = node(n.op, *(done[arg] for arg in n.args), value=n.value)
            else:
                done[n] = self.noted(n) if sides(n) else n
        return done[root]

    def noted(self, value: Node) -> Node:
        """A note for a value of one row, which may itself read notes."""
        side, known = sides(value).pop(), {k: n for n, k in self.notes.items()}
        done: dict[Node, Node] = {}
        for n in walk([value if side == "x" else mirrored(value)]):
            done[n] = known[n.value] if n.op == "x_note" else node(n.op, *(done[arg] for arg in n.args), value=n.value)
        note = node(f"{side}_note", value=self.notes.setdefault(as_real(done[n]), len(self.notes)))
        return node("not_equal", note, ZERO) if value.flag else note

    def quick(self, exact: Node) -> Node | None:
        if len(stages((exact,))) != 1:
            return None
        done: dict[Node, Node] = {}
        for n in walk([exact], lambda n: () if n.op in REDUCTIONS else always_needed(n)):
            if n.op == "repair":
                self.doubts.append(Symbol(done[n.args[0]]))
                done[n] = done[n.args[2]]
            elif n.op not in REDUCTIONS:
                done[n] = node(n.op, *(done[arg] for arg in n.args), value=n.value)
            elif (total := self.shared(n)) is None:
                return None
            else:
                done[n] = total.node
        return done[exact]

    def shared(self, reduction: Node) -> Symbol | None:
        term = reduction.args[0]
        alone = at_zero(term, Y), at_zero(term, X)
        if "y" in sides(alone[0]) or "x" in sides(alone[1]):
            return None
        own_x, own_y = (Symbol(self.noted(node(reduction.op, part)) if sides(part) else ZERO) for part in alone)
        if reduction.op == "max":  # doubtful if y's largest term could be in a column that x stores
            seen, covered = Symbol(reduction), Symbol(node("max", alone[1]))
            self.doubts.append(~((covered < own_y) | (seen >= own_y)))
            return self.xp.maximum(seen, own_y)
        total = (own_x + own_y) + _overlap(term, *alone)
        self.doubts.append(~(abs(total) >= _LEAST_UNCANCELLED * (abs(own_x) + abs(own_y))))
        return total


rewriting_of = lru_cache(maxsize=256)(Rewriting)
