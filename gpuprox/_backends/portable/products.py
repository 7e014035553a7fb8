"""Matrix products by the engine's own kernel, and totals by matrix product where differences would be too slow."""

from __future__ import annotations

from functools import cache
from typing import Any

from gpuprox._backends.base import Job, Limits, Rows
from gpuprox._backends.portable.evaluate import Evaluation
from gpuprox._compiler.graph import Node, Program, X, Y, narrow_inputs, node, sides, stages
from gpuprox._types import Array, dtype_name

# float64 has 29 bits more than float32. A squared distance below this share of the squared norms has used them up.
_LEAST_SHARE = 1e-7


def product(engine: Any, rows: Array, others: Array, limits: Limits) -> Array:
    """rows @ others.mT. Unlike BLAS, this gives a row the same bits in any company."""
    real = dtype_name(rows)
    program = Program((node("sum", node("multiply", X, Y)),), real, real)
    x, y = (Rows(engine.dense(array, real)) for array in (rows, others))
    return engine.matrix(Job(program, x, y, limits=limits))


@cache
def factors(program: Program) -> dict[Node, tuple[Node, Node]]:
    """For a float32 program whose totals are all Σ f(a)·g(b) or Σ (f(a) − g(b))², the two sides of each."""
    found = {}
    for total in (n for stage in stages(program.outputs) for n in stage):
        term = total.args[0]
        pair = term.args[0] if term.op == "square" else term
        shaped = total.op == "sum" and (term.op, pair.op) in (("square", "subtract"), ("multiply", "multiply"))
        if not shaped or [sides(arg) for arg in pair.args] != [{"x"}, {"y"}] or narrow_inputs(pair.args):
            return {}
        found[total] = pair.args[0], pair.args[1]
    return found if program.real == "float32" else {}


def multiplied_totals(engine: Any, program: Program, value: Evaluation, room: float) -> bool:
    """For gradients: make the totals known to an evaluation, unless more than `room` pairs need their differences."""
    xp, known = engine.xp, {}
    for total, (left, right) in factors(program).items():
        x = xp.astype(value(left)[..., 0, :], xp.float64)
        y = xp.astype(value(right)[..., 0, :, :], xp.float64)
        if total.args[0].op == "multiply":
            known[total] = xp.astype(x @ y.mT, value.real)[..., None]
            continue
        # With the norms as two more columns, one product gives the squared distances.
        x_norm, y_norm = (xp.sum(rows**2, axis=-1, keepdims=True) for rows in (x, y))
        wide_x = xp.concat([-2 * x, x_norm, xp.ones_like(x_norm)], axis=-1)
        squares: Array = wide_x @ xp.concat([y, xp.ones_like(y_norm), y_norm], axis=-1).mT
        doubt = ~(squares > 4 * _LEAST_SHARE * x_norm)[..., None]
        if int(xp.count_nonzero(doubt)) > room:
            return False
        known[total] = value.redone(doubt, total, xp.astype(squares, value.real)[..., None])
    value.known.update(known)
    return True
