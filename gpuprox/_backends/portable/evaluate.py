"""Evaluate a graph with any array-API library, on rows that broadcast against each other."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._compiler.graph import Node, rows_read, walk, within_column_loop
from gpuprox._compiler.ops import OPS, Kind, UnsupportedOperationError
from gpuprox._inputs.arrays import detached, requires_grad
from gpuprox._inputs.integers import integer_difference, may_be_rounded
from gpuprox._types import Array

# What each gives at 0, where its slope is infinite or one-sided.
_VALUES_AT_ZERO = {"sqrt": 0.0, "abs": 0.0, "log": -math.inf}
# And at −1 and 1.
_VALUES_AT_ENDS = {"asin": (-math.pi / 2, math.pi / 2), "acos": (math.pi, 0.0)}


def can_evaluate(op: str) -> bool:
    """Elementwise operations are the library's own functions. It has none for words of bits or bytes."""
    return op in ("sum", "max") or OPS[op].kind in (Kind.ELEMENTWISE, Kind.LEAF)


class Evaluation:
    """Owns the values of a program's nodes on one block of pairs.

    Columns lie along the last axis, which a value of the whole pair keeps with length 1. `operands` has the arrays that
    leaves read: "x", "y", "x_stat", "y_stat", "column 0" and so on, and "scalar width" and so on.
    """

    def __init__(self, backend: Backend, job: Job, operands: dict[str, Array]) -> None:
        self.backend = backend
        self.xp = backend.xp
        self.job = job
        self.dtype = getattr(backend.xp, job.program.compute_dtype)
        self.operands = operands
        self.known: dict[Node, Array] = {}

    @staticmethod
    def of_same_rows(backend: Backend, job: Job) -> Evaluation:
        """Each row of x with the same row of y."""
        arrays = {"x": job.x.values, "x_stat": job.x.stats, "y": job.y.values, "y_stat": job.y.stats}
        operands = {name: array for name, array in arrays.items() if array is not None}
        if job.column_operands is not None:
            for k in range(job.column_operands.shape[-2]):
                operands[f"column {k}"] = job.column_operands[..., k : k + 1, :]
        for name in job.program.scalar_names:
            if not isinstance(value := job.scalars[name], float | int):
                operands[f"scalar {name}"] = value if value.ndim else backend.xp.reshape(value, (1, 1))
        return Evaluation(backend, job, operands)

    @staticmethod
    def of_all_pairs(backend: Backend, job: Job) -> Evaluation:
        """Each row of x with every row of y."""
        operands = Evaluation.of_same_rows(backend, job).operands
        for name, array in operands.items():
            operands[name] = backend.xp.expand_dims(array, axis=-2 if name.startswith("x") else -3)
        return Evaluation(backend, job, operands)

    def output(self) -> Array:
        """The program's output for every pair, even if it reads only one of the rows."""
        xp = self.xp
        dtype = getattr(xp, self.job.program.result_dtype)
        with np.errstate(all="ignore"):  # for libraries built on NumPy
            result = xp.astype(self.value(self.job.program.outputs[0]), dtype, copy=False)
        shape = np.broadcast_shapes(self.operands["x"].shape[:-1], self.operands["y"].shape[:-1])
        if result.shape[:-1] == shape:
            return result
        return result + xp.zeros((*shape, 1), dtype=result.dtype, device=self.backend.device)

    def value(self, n: Node) -> Array:
        if n not in self.known:
            self.known[n] = self._compute(n)
        return self.known[n]

    def _number(self, value: float | Array) -> Array:
        if requires_grad(value):  # PyTorch's `asarray` warns of a gradient, or drops it
            return self.xp.astype(value, self.dtype, copy=False)
        return self.xp.asarray(value, dtype=self.dtype, device=self.backend.device)

    def _compute(self, n: Node) -> Array:
        match n.op:
            case "constant":
                return self._number(n.value)
            case "scalar" if f"scalar {n.value}" in self.operands:
                return self.xp.astype(self.operands[f"scalar {n.value}"], self.dtype, copy=False)
            case "scalar":
                return self._number(self.job.scalars[n.value])
            case "x" | "y":
                return self.operands[n.op]
            case "column":
                return self.operands[f"column {n.value}"]
            case "x_at" | "y_at" | "x_stat" | "y_stat":
                return self.operands[n.op.removesuffix("_at")][..., n.value : n.value + 1]
            case "repair":
                return self._repair(*n.args)
            case "sum":
                return self._sum(self._terms(n.args[0]))
            case "max":
                return self.xp.max(self._terms(n.args[0]), axis=-1, keepdims=True)
        return self._apply(n, [self.value(arg) for arg in n.args])

    def _repair(self, needs_fallback: Node, slow_path: Node, fast_path: Node) -> Array:
        xp, backend = self.xp, self.backend
        fast_values, is_slow = self.value(fast_path), self.value(needs_fallback)
        if not backend.needs_gradients:
            return self.repaired(is_slow, slow_path, fast_values)
        while slow_path.op == "repair" and slow_path.args[2] is fast_path and backend.may_be_true(xp.any(is_slow)):
            condition, slow_path, _ = slow_path.args
            is_slow = is_slow & self.value(condition)
        if not backend.may_be_true(xp.any(is_slow)):
            return fast_values
        fast_values = self._with_gradient_only_where(~is_slow, fast_path)
        if backend.can_read_values:
            return self.repaired(is_slow, slow_path, fast_values)
        return xp.where(is_slow, self._with_gradient_only_where(is_slow, slow_path), fast_values)

    def _with_gradient_only_where(self, is_taken: Array, path: Node) -> Array:
        """A path that is not taken may have overflowed, and its cotangent of 0 would then give NaN."""
        operands = {name: self.xp.where(is_taken, array, detached(array)) for name, array in self.operands.items()}
        return Evaluation(self.backend, self.job, operands).value(path)

    def _apply(self, n: Node, arguments: list[Array]) -> Array:
        xp = self.xp
        if not can_evaluate(n.op):
            raise UnsupportedOperationError(n.op, "portable")
        if n.op == "subtract" and all(may_be_rounded(xp, a, self.dtype) for a in arguments):
            return integer_difference(xp, arguments[0], arguments[1], self.dtype)
        compares_as_stored = n.is_boolean and arguments[0].dtype == arguments[-1].dtype  # codes must not be rounded
        if not compares_as_stored:
            arguments = [a if a.dtype in (xp.bool, self.dtype) else xp.astype(a, self.dtype) for a in arguments]
        if self.backend.needs_gradients:
            return self._apply_with_finite_gradient(n, arguments)
        return getattr(xp, n.op)(*arguments)

    def _apply_with_finite_gradient(self, n: Node, arguments: list[Array]) -> Array:
        """Where a slope is infinite or NaN, a `where` on both sides of the function keeps it out of the gradient."""
        xp, function = self.xp, getattr(self.xp, n.op)
        one = self._number(1)
        first, last = arguments[0], arguments[-1]
        is_flat_already = n.op == "abs" and self.backend.can_read_values  # as PyTorch's is at 0
        if n.op in _VALUES_AT_ZERO and not is_flat_already:
            return xp.where(first == 0, self._number(_VALUES_AT_ZERO[n.op]), function(xp.where(first == 0, one, first)))
        if n.op in _VALUES_AT_ENDS:
            is_end = xp.abs(first) == 1
            at_minus_one, at_one = map(self._number, _VALUES_AT_ENDS[n.op])
            at_end = xp.where(first > 0, at_one, at_minus_one)
            return xp.where(is_end, at_end, function(xp.where(is_end, 0 * one, first)))
        if n.op == "multiply" and rows_read(n) == {"x"}:  # as when a row of zeros is divided by its norm
            is_undefined = xp.isnan(first * last)
            product = xp.where(is_undefined, one, first) * xp.where(is_undefined, one, last)
            return xp.where(is_undefined, math.nan * one, product)
        if n.op == "pow":
            power_of_zero = xp.where(last > 0, 0 * one, xp.where(last < 0, math.inf * one, one))
            return xp.where(first == 0, power_of_zero, function(xp.where(first == 0, one, first), last))
        if n.op == "divide":
            by_zero = xp.where(first > 0, math.inf * one, xp.where(first < 0, -math.inf * one, math.nan * one))
            return xp.where(last == 0, by_zero, self._quotient(n, first, xp.where(last == 0, one, last)))
        return function(*arguments)

    def _quotient(self, n: Node, dividend: Array, divisor: Array) -> Array:
        """JAX's derivative squares the divisor, so one that rescales a whole row is first brought to 1."""
        if not n.per_column or n.args[1].per_column:
            return dividend / divisor
        size = self.xp.where(self.xp.isfinite(divisor), detached(divisor), self._number(1))
        return (dividend / size) / (divisor / size)

    def _terms(self, term: Node) -> Array:
        """A value for each column. These are the large arrays, so each is dropped after its last use."""
        steps = [n for n in walk([term], within_column_loop) if n.per_column and n.args]
        uses_left = Counter(arg for n in steps for arg in n.args)
        live: dict[Node, Array] = {}
        for n in steps:
            live[n] = self._apply(n, [live[arg] if arg in live else self.value(arg) for arg in n.args])
            uses_left.subtract(n.args)
            live = {key: array for key, array in live.items() if uses_left[key] or key is term}
        return self.xp.astype(live[term] if steps else self.value(term), self.dtype, copy=False)

    def _sum(self, terms: Array) -> Array:
        if self.backend.needs_gradients:
            return self.xp.sum(terms, axis=-1, keepdims=True)
        # Adding by halves is accurate in any library, and its order does not depend on the shape of the block.
        left_over = []
        while (width := terms.shape[-1]) > 1:
            half = width // 2
            if width % 2:
                left_over.append(self.xp.asarray(terms[..., width - 1 :], copy=True))
            terms = terms[..., :half] + terms[..., half : 2 * half]
        return sum(left_over, terms)

    def repaired(self, needs_fallback: Array, slow_path: Node, fast_values: Array) -> Array:
        """Evaluate the slow path on the pairs that need it, and on no others."""
        xp = self.xp
        if not bool(xp.any(needs_fallback)):
            return fast_values
        chosen = xp.broadcast_arrays(needs_fallback, self.operands["x"][..., :1], self.operands["y"][..., :1])[0]
        places = xp.nonzero(chosen[..., 0])

        def rows_of_chosen(array: Array) -> Array:
            sizes = array.shape[:-1]
            rows = xp.zeros_like(places[0])
            for size, place in zip(sizes, places[len(places) - len(sizes) :]):
                rows = rows * size + place % size  # an axis of size 1 is broadcast
            return xp.take(xp.reshape(array, (-1, array.shape[-1])), rows, axis=0)

        operands = {name: rows_of_chosen(array) for name, array in self.operands.items()}
        slow_values = Evaluation(self.backend, self.job, operands).value(slow_path)
        columns = fast_values.shape[-1] if fast_values.ndim else 1  # a constant has no axes
        slow_values = xp.broadcast_to(slow_values, (places[0].shape[0], columns))
        # The standard has no scatter, so each pair looks up the last chosen pair up to itself.
        counts = xp.cumulative_sum(xp.astype(xp.reshape(chosen, (-1,)), self.backend.index_dtype))
        looked_up = xp.take(slow_values, xp.where(counts > 0, counts - 1, counts), axis=0)
        return xp.where(chosen, xp.reshape(looked_up, (*chosen.shape[:-1], -1)), fast_values)
