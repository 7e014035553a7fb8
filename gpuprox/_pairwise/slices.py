"""Matrices of Euclidean type in float32, from exact integer products of three 8-bit slices of each row.

The squared distance is ‖x̂‖² + ‖ŷ‖² − 2 x̂·ŷ for the copies x̂ and ŷ. Each row has a share of that sum's error. Where the
two shares could be more than the tolerance of the result, as for close rows, the pair is measured by differences.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program
from gpuprox._compiler.simplify import substitute
from gpuprox._compiler.trace import Symbol, Symbolic, leaf
from gpuprox._pairwise.bounds import EuclideanBound, euclidean_bound
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.quantizer import BASE, LARGEST_SQUARED_NORM, Quantized, sample_of
from gpuprox._types import Array
from gpuprox.measure import Hook

_SLICES = 3
_MIN_ROWS = 128  # on each side. Slicing a row takes as long as measuring it against dozens
_ROUNDING = float(np.finfo("float32").eps) / 2
_TOLERANCE = 9e-6  # of a value, relatively. The rest of 1e-5 is for the rounding of its last steps
_MOVED_SHARE = 1.5e-6  # of the squared distance, set aside for the distance from each row to its copy
_LARGEST_SIMILARITY_UNIT = 1.5  # a similarity's tolerance is absolute, so it does not grow with the squared distance
_SQUARED_DISTANCE = Symbol(node("sum", ((Symbol(X) - Symbol(Y)) ** 2).node))


@cache
def _slicer() -> Program:
    """A row's slices, with the statistics (scale, squared norm, share of the error)."""
    xp = Symbolic("float32")
    centre, grain, width = leaf("column", 0), leaf("scalar", "grain"), leaf("scalar", "width")
    copy = Quantized(xp, xp.where(xp.isfinite(centre), centre, 0), 1, _SLICES)
    over = copy.over

    # Whole grains add up exactly in any order, and what is left of each square is too small for its rounding to matter.
    squares = copy.levels**2
    grains = xp.round(squares * (1 / grain))
    sum_of_squares = grain * over.sum(grains) + over.sum(squares - grain * grains)
    left_over_error = PLAIN_SUM_TERMS * _ROUNDING * width * grain
    squared_norm = copy.scale**2 * sum_of_squares

    # The products of slices whose numbers add up to more than 2 are left out. Cauchy-Schwarz bounds them.
    lower_squares = over.sum(copy.slices[1] ** 2 + copy.slices[2] ** 2)
    left_out = lower_squares * (1.01 / BASE**_SLICES)
    # A norm is rounded five times on its way into the sum, and a product four. No product of slices exceeds this size.
    size = (xp.sqrt(sum_of_squares) + xp.sqrt(lower_squares) * (2.02 / BASE)) ** 2
    rounded = 10 * _ROUNDING * size + left_over_error
    # Moving the rows by e in all changes d² by at most 2de + e², which is below share · d² + e² / share + e².
    moved = 2.01 / _MOVED_SHARE * copy.error(squared_norm, 3.1 * _ROUNDING) ** 2

    error = xp.where(squared_norm < LARGEST_SQUARED_NORM, copy.scale**2 * (left_out + rounded) + moved, math.inf)
    outputs = [*copy.slices, copy.scale, squared_norm, error]
    return Program([output.node for output in outputs], "float32", "float32")


def _multiply_add(*symbols: Symbol) -> Symbol:
    return Symbol(node("multiply_add", *(symbol.node for symbol in symbols)))


@lru_cache(maxsize=64)
def _estimate_program(distance: Program, to_euclidean: Hook, is_similarity: bool) -> Program | None:
    """The measure's value from slices, with a repair where they do not settle it. None if it has other terms."""
    if distance.reductions != [_SQUARED_DISTANCE.node]:
        return None
    xp = Symbolic("float32")
    x_scale, x_norm, x_error = (leaf("x_stat", k) for k in range(3))
    y_scale, y_norm, y_error = (leaf("y_stat", k) for k in range(3))
    high, middle, low = (Symbol(node("byte_dot", X, Y, value=order)) for order in range(_SLICES))
    step = xp.full_like(high, 1 / BASE)
    product = _multiply_add(_multiply_add(low, step, middle), step, high)
    squared = _multiply_add(x_scale * y_scale * -2, product, x_norm + y_norm)

    value = Symbol(substitute(distance.outputs[0], {_SQUARED_DISTANCE.node: squared.node}))
    tolerance = (to_euclidean(1 + _TOLERANCE) / to_euclidean(1)) ** 2 - 1  # twice as much, where a root is taken
    unit = squared
    if is_similarity:
        value, unit = 1 - value, xp.minimum(squared, _LARGEST_SIMILARITY_UNIT)
    is_settled = x_error + y_error < (tolerance - _MOVED_SHARE) * unit
    return Program([xp.repair(~is_settled, math.nan, value).node], "float32", "int32")


def _is_quicker(comparison: Comparison, job: Job) -> bool:
    backend, tuning = comparison.backend, comparison.backend.tuning
    n, m, width = job.x.count, job.y.count, job.x.width
    if width not in tuning.sliced_widths or min(n, m) < _MIN_ROWS or n * m * width < tuning.min_sliced_terms:
        return False
    size = _SLICES * width * (m if job.x is job.y else n + m)
    return job.program.compute_dtype == "float32" and backend.workspace_bytes(job.limits, size) >= size


def _sliced_rows(comparison: Comparison, job: Job, bound: EuclideanBound) -> tuple[Rows, Rows]:
    backend, width = comparison.backend, job.x.width
    grain = 2.0 ** math.ceil(math.log2(width / 512))  # a square is below 2^14, so all the grains are fewer than 2^24
    scalars = {"grain": grain, "width": width}

    def sliced(rows: Rows, centre: Array) -> Rows:
        return backend.map_to_bytes(Job(_slicer(), rows, rows, centre, scalars, job.limits.unreported))

    index = {} if bound.search_index is None else bound.search_index
    if "slices" not in index:
        centre = backend.xp.mean(sample_of(job.y.values), axis=0, keepdims=True)
        index["slices"] = centre, sliced(job.y, centre)
    centre, y = index["slices"]
    return y if job.x is job.y else sliced(job.x, centre), y


def with_estimate(comparison: Comparison, job: Job, is_similarity: bool = False) -> Job:
    """The job of a whole matrix, with an estimate from slices if that is quicker."""
    if not _is_quicker(comparison, job):
        return job
    bound = euclidean_bound(comparison, job, math.inf)
    program = bound and _estimate_program(comparison.fit.programs.distance, bound.to_euclidean, is_similarity)
    if not (bound and program):
        return job
    return job._replace(estimate=Job(program, *_sliced_rows(comparison, job, bound)))
