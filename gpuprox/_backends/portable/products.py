"""float32 totals by a float64 matrix product, whose gradient is far quicker than that of the differences."""

from __future__ import annotations

from functools import lru_cache

from gpuprox._backends.portable.evaluate import Evaluation
from gpuprox._compiler.graph import Node, loop_inputs, rows_read
from gpuprox._compiler.program import Program
from gpuprox._types import Array

# float64 has 29 bits more than float32. A squared distance below this share of a squared norm may have used them up.
_MIN_SHARE_OF_NORM = 4e-7


@lru_cache(maxsize=256)
def product_factors(program: Program) -> dict[Node, tuple[Node, Node]]:
    """For a float32 program whose totals are all Σ f(a)·g(b) or Σ (f(a) − g(b))², the f and g of each total."""
    if program.compute_dtype != "float32":
        return {}
    factors = {}
    for total in program.reductions:
        term = total.args[0]
        is_squared_difference = term.op == "square" and term.args[0].op == "subtract"
        if total.op != "sum" or not (is_squared_difference or term.op == "multiply"):
            return {}
        of_x, of_y = term.args[0].args if is_squared_difference else term.args
        if (rows_read(of_x), rows_read(of_y)) != ({"x"}, {"y"}) or loop_inputs([of_x, of_y]):
            return {}
        factors[total] = of_x, of_y
    return factors


def compute_totals_by_products(evaluation: Evaluation, max_fallbacks: float) -> bool:
    """Make the totals known to an evaluation of all pairs, unless too many pairs need their differences."""
    xp = evaluation.xp
    totals = {}
    for total, (of_x, of_y) in product_factors(evaluation.job.program).items():
        x = xp.astype(evaluation.value(of_x)[..., 0, :], xp.float64)
        y = xp.astype(evaluation.value(of_y)[..., 0, :, :], xp.float64)
        if total.args[0].op == "multiply":
            totals[total] = xp.astype(x @ y.mT, evaluation.dtype)[..., None]
            continue
        # With the squared norms as two more columns, one product gives the squared distances.
        x_norms = xp.sum(x**2, axis=-1, keepdims=True)
        y_norms = xp.sum(y**2, axis=-1, keepdims=True)
        x_extended = xp.concat([-2 * x, x_norms, xp.ones_like(x_norms)], axis=-1)
        y_extended = xp.concat([y, xp.ones_like(y_norms), y_norms], axis=-1)
        squares: Array = x_extended @ y_extended.mT
        needs_fallback = ~(squares > _MIN_SHARE_OF_NORM * x_norms)[..., None]
        if int(xp.count_nonzero(needs_fallback)) > max_fallbacks:
            return False
        totals[total] = evaluation.repaired(needs_fallback, total, xp.astype(squares, evaluation.dtype)[..., None])
    evaluation.known.update(totals)
    return True
