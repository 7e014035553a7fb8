"""Matrices of Euclidean type in float32, from exact integer products of three 8-bit slices of each row.

The squared distance is ‖x̂‖² + ‖ŷ‖² − 2 x̂·ŷ for the copies x̂ and ŷ. Each row has a share of that sum's error. Where the
two shares could be more than the tolerance of the result, as for close rows, the pair is measured by differences.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import Node, X, Y, node
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program
from gpuprox._compiler.simplify import substitute
from gpuprox._compiler.trace import Symbol, Symbolic, leaf
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.quantizer import BASE, LARGEST_SQUARED_NORM, Quantized, centre_of
from gpuprox._types import Array

_SLICES = 3
_ROUNDING = float(np.finfo("float32").eps) / 2
_TOLERANCE = 9e-6  # of the squared distance, relatively. The rest of 1e-5 is for the rounding of a measure's last steps
_MOVED_SHARE = 1.5e-6  # the part of that which is set aside for the distance from each row to its copy
_LARGEST_COSINE_UNIT = 1.5  # a cosine's tolerance is absolute, so it does not grow with the squared distance
_SPARE = 1.01  # on each bound, for its own rounding and for terms that are 256 times smaller
_SQUARED_DISTANCE = node("sum", ((Symbol(X) - Symbol(Y)) ** 2).node)


def _grain(width: int) -> float:
    """A power of two so large that a row's squared levels, each below 2^14, hold fewer than 2^24 of it in all."""
    return 2.0 ** math.ceil(math.log2(width * 2**15 / 2**24))


@cache
def _slicer() -> Program:
    """A row's slices, with the statistics (scale, squared norm, share of the error)."""
    xp = Symbolic("float32")
    grain, width = leaf("scalar", "grain"), leaf("scalar", "width")
    copy = Quantized(xp, 1, _SLICES)
    over = copy.over

    # Whole grains add up exactly in any order. What is left of each square is below one grain.
    squares = copy.levels**2
    grains = xp.round(squares * (1 / grain))
    sum_of_squares = grain * over.sum(grains) + over.sum(squares - grain * grains)
    left_over_error = PLAIN_SUM_TERMS * _ROUNDING * width * grain
    squared_norm = copy.scale**2 * sum_of_squares

    # The products of slices whose numbers add up to more than 2 are left out. Cauchy-Schwarz bounds them.
    lower_squares = over.sum(copy.slices[1] ** 2 + copy.slices[2] ** 2)
    left_out = lower_squares * (_SPARE / BASE**_SLICES)
    # The slices' norms add up to at most that of the levels, and twice what the lower slices take from it.
    size = (xp.sqrt(sum_of_squares) + xp.sqrt(lower_squares) * (2 * _SPARE / BASE)) ** 2
    # A norm is rounded five times on its way into the sum, and a product four.
    rounded = 9 * _SPARE * _ROUNDING * size + left_over_error
    # A row is rounded three times on its way to its levels. Moving two rows by e and f changes d² by at most
    # 2d(e + f) + (e + f)², which is about share · d² + 2(e² + f²) / share at most.
    moved = 2 * _SPARE / _MOVED_SHARE * copy.error(squared_norm, 3 * _SPARE * _ROUNDING) ** 2

    error = xp.where(squared_norm < LARGEST_SQUARED_NORM, copy.scale**2 * (left_out + rounded) + moved, math.inf)
    outputs = [*copy.slices, copy.scale, squared_norm, error]
    return Program([output.node for output in outputs], "float32", "float32")


def _multiply_add(*symbols: Symbol) -> Symbol:
    return Symbol(node("multiply_add", *(symbol.node for symbol in symbols)))


def _is_a_root(value: Node) -> bool:
    while value.op == "repair":
        value = value.args[-1]
    return value is node("sqrt", _SQUARED_DISTANCE)


@lru_cache(maxsize=64)
def _estimate_program(exact: Program, is_cosine_similarity: bool) -> Program:
    """The value of a program from slices, or else 1 minus it, with a repair where they do not settle it."""
    xp = Symbolic("float32")
    x_scale, x_norm, x_error = (leaf("x_stat", k) for k in range(3))
    y_scale, y_norm, y_error = (leaf("y_stat", k) for k in range(3))
    high, middle, low = (Symbol(node("byte_dot", X, Y, value=order)) for order in range(_SLICES))
    step = xp.full_like(high, 1 / BASE)
    product = _multiply_add(_multiply_add(low, step, middle), step, high)
    squared = _multiply_add(x_scale * y_scale * -2, product, x_norm + y_norm)

    (output,) = exact.outputs
    tolerance = 2 * _TOLERANCE if _is_a_root(output) else _TOLERANCE
    unit = xp.minimum(squared, _LARGEST_COSINE_UNIT) if is_cosine_similarity else squared
    is_settled = x_error + y_error < (tolerance - _MOVED_SHARE) * unit
    value = xp.repair(~is_settled, Symbol(output), Symbol(substitute(output, {_SQUARED_DISTANCE: squared.node})))
    return Program([(1 - value if is_cosine_similarity else value).node], "float32", "int32")


def _is_quicker(backend: Backend, job: Job) -> bool:
    width, tuning = job.x.width, backend.tuning
    if width not in tuning.sliced_widths:
        return False
    n, m = job.x.count, job.y.count
    return min(n, m) >= tuning.min_sliced_rows and n * m * width >= tuning.min_sliced_terms


def _has_room(backend: Backend, job: Job, index: Index) -> bool:
    new_y_rows = 0 if "slices" in index else job.y.count
    new_x_rows = 0 if job.x is job.y else job.x.count
    size = _SLICES * job.x.width * (new_x_rows + new_y_rows)
    return backend.workspace_bytes(job.limits, size) >= size


def _sliced_rows(backend: Backend, job: Job, index: Index) -> tuple[Rows, Rows]:
    scalars = {"grain": _grain(job.x.width), "width": job.x.width}

    def sliced(rows: Rows, centre: Array) -> Rows:
        return backend.map_to_bytes(Job(_slicer(), rows, rows, centre, scalars, job.limits.unreported))

    def slice_y() -> tuple[Array, Rows]:
        centre = centre_of(backend, job.y.values)
        return centre, sliced(job.y, centre)

    centre, y = index.get("slices", slice_y)
    return y if job.x is job.y else sliced(job.x, centre), y


def with_estimate(comparison: Comparison, job: Job, is_similarity: bool = False) -> Job:
    """The job of a whole matrix, with an estimate from slices if its measure allows one and that is quicker."""
    backend, fit = comparison.backend, comparison.fit
    if not (fit.has_plain_rows and _is_quicker(backend, job)):
        return job
    is_cosine_similarity = is_similarity and fit.measure.is_cosine
    exact = fit.programs.distance if is_cosine_similarity else job.program
    has_plain_rows = job.x.stats is None and not job.batch_shape
    if not (has_plain_rows and exact.compute_dtype == "float32" and exact.reductions == [_SQUARED_DISTANCE]):
        return job
    index = comparison.index_of(job)
    if not _has_room(backend, job, index):
        return job
    estimate = Job(_estimate_program(exact, is_cosine_similarity), *_sliced_rows(backend, job, index))
    return job._replace(estimate=estimate)
