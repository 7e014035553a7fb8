"""Evaluate a graph with any array-API library, on rows that broadcast against each other."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from gpuprox._compiler.graph import REDUCTIONS, Node, sides, walk
from gpuprox._types import Array

# What each gives at 0, where its slope is infinite or one-sided.
_AT_ZERO = {"sqrt": 0.0, "abs": 0.0, "log": -math.inf}


class Evaluation:
    """Attributes lie along the last axis, which values of a whole pair keep with length 1."""

    def __init__(self, engine: Any, real: Any, scalars: tuple[float, ...], operands: dict[str, Array]) -> None:
        self.engine, self.xp, self.real, self.scalars, self.operands = engine, engine.xp, real, scalars, operands
        self.known: dict[Node, Array] = {}

    def number(self, value: Any) -> Array:
        return self.xp.asarray(value, dtype=self.real, device=self.engine.device)

    def __call__(self, n: Node) -> Array:
        if n not in self.known:
            self.known[n] = self._compute(n)
        return self.known[n]

    def _compute(self, n: Node) -> Array:
        match n.op:
            case "constant":
                return self.number(n.value)
            case "scalar":
                return self.number(self.scalars[n.value])
            case "x" | "y":
                return self.operands[n.op]
            case "column":
                return self.operands[f"column{n.value}"]
            case "x_at" | "y_at" | "x_note" | "y_note":
                return self.operands[n.op.removesuffix("_at")][..., n.value : n.value + 1]
            case "repair":
                doubt, careful, quick = n.args
                return self.redone(self(doubt), careful, self(quick)) if self.engine.eager else self(quick)
        if n.op in REDUCTIONS:
            return self._reduced(n)
        return self._apply(n, [self(arg) for arg in n.args])

    def _apply(self, n: Node, arguments: list[Array]) -> Array:
        xp = self.xp
        if not (n.flag and arguments[0].dtype == arguments[-1].dtype):  # codes are compared as they are
            arguments = [a if a.dtype in (xp.bool, self.real) else xp.astype(a, self.real) for a in arguments]
        function, last = getattr(xp, n.op), arguments[-1]
        if not self.engine.gradients:
            return function(*arguments)
        # A `where` on both sides keeps an infinite slope out of the gradient.
        one = self.number(1)
        if n.op in _AT_ZERO and not (n.op == "abs" and self.engine.eager):  # PyTorch's is flat at 0 already
            return xp.where(last == 0, self.number(_AT_ZERO[n.op]), function(xp.where(last == 0, one, last)))
        if n.op == "multiply" and sides(n) == {"x"}:  # as when a row of zeros is divided by its norm
            undefined = xp.isnan(function(*arguments))
            return xp.where(undefined, math.nan * one, function(*(xp.where(undefined, one, a) for a in arguments)))
        if n.op == "pow":
            zero = arguments[0] == 0
            limit = xp.where(last > 0, 0 * one, xp.where(last < 0, math.inf * one, one))
            return xp.where(zero, limit, function(xp.where(zero, one, arguments[0]), last))
        if n.op == "divide":
            top = arguments[0]
            limit = xp.where(top > 0, math.inf * one, xp.where(top < 0, -math.inf * one, math.nan * one))
            return xp.where(last == 0, limit, top / xp.where(last == 0, one, last))
        return function(*arguments)

    def _terms(self, root: Node) -> Array:
        """A value per attribute. These are the large arrays, so each is dropped after its last use."""
        order = [n for n in walk([root], lambda n: n.args if n.wide else ()) if n.wide and n.args]
        uses = Counter(arg for n in order for arg in n.args)
        live: dict[Node, Array] = {}
        for n in order:
            arguments = [live[arg] if arg in live else self(arg) for arg in n.args]
            live[n] = self._apply(n, arguments)
            uses.subtract(n.args)
            live = {key: value for key, value in live.items() if uses[key] or key is root}
        return live[root] if order else self(root)

    def _reduced(self, n: Node) -> Array:
        xp, terms = self.xp, self._terms(n.args[0])
        if n.op == "common_bits":
            shared = xp.ascontiguousarray(terms & self(n.args[1])).view(xp.uint8)
            counts = xp.asarray([byte.bit_count() for byte in range(256)], dtype=xp.uint8, device=self.engine.device)
            return xp.astype(xp.sum(counts[shared], axis=-1, keepdims=True), self.real)
        terms = xp.astype(terms, self.real, copy=False)
        if n.op == "max":
            return xp.max(terms, axis=-1, keepdims=True)
        if self.engine.gradients or not self.engine.eager:
            return xp.sum(terms, axis=-1, keepdims=True)
        # Halving is accurate in any library, and its order does not depend on the shape of the block.
        odd = []
        while (width := terms.shape[-1]) > 1:
            odd += [xp.asarray(terms[..., width - 1 :], copy=True)] * (width % 2)
            terms = terms[..., : width // 2] + terms[..., width // 2 : width - width % 2]
        return sum(odd, terms)

    def redone(self, doubt: Array, careful: Node, quick: Array) -> Array:
        """Evaluate `careful` on the doubtful pairs alone."""
        xp = self.xp
        if not bool(xp.any(doubt)):
            return quick
        chosen = xp.broadcast_arrays(doubt, self.operands["x"][..., :1], self.operands["y"][..., :1])[0]
        places = xp.nonzero(chosen[..., 0])

        def gathered(array: Array) -> Array:
            sizes, rows = array.shape[:-1], xp.zeros_like(places[0])
            for size, place in zip(sizes, places[len(places) - len(sizes) :]):
                rows = rows * size + place % size
            return xp.take(xp.reshape(array, (-1, array.shape[-1])), rows, axis=0)

        operands = {name: gathered(array) for name, array in self.operands.items()}
        values = Evaluation(self.engine, self.real, self.scalars, operands)(careful)
        values = xp.broadcast_to(values, (places[0].shape[0], 1))[:, 0]
        order = xp.cumulative_sum(xp.astype(xp.reshape(chosen, (-1,)), self.engine.index))
        spread = xp.take(values, xp.where(order > 0, order - 1, order), axis=0)
        return xp.where(chosen, xp.reshape(spread, chosen.shape), quick)
