"""Copies of rows in 8-bit slices, and how far a copy lies from its row. Screening takes one, and matrices three."""

from __future__ import annotations

import math
from typing import Any

from gpuprox._backends.base import Backend
from gpuprox._compiler.graph import X
from gpuprox._compiler.monotone import SLACK
from gpuprox._compiler.over import Over
from gpuprox._compiler.trace import Symbol, Symbolic, leaf
from gpuprox._types import Array, Namespace, dtype_name

BASE = 256  # each slice counts for this many times less than the one before
LARGEST_LEVEL = 127
LARGEST_SQUARED_NORM = 1e30  # of a usable copy, so that sums of a few do not overflow

_SAMPLED_ROWS = 256
_SMALLEST_SIZE = 1e-15  # of a row. Its square is still a normal float32


def sample_of(rows: Array) -> Array:
    """At most `_SAMPLED_ROWS`, evenly spaced."""
    return rows[:: -(-len(rows) // _SAMPLED_ROWS)]


def _median_of_three(xp: Namespace, a: Array, b: Array, c: Array) -> Array:
    return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))


def _share_of_median(xp: Namespace, share: float, *nine: Array) -> tuple[Array]:
    finite = [xp.where(xp.abs(values) < math.inf, values, 0) for values in nine]
    medians = [_median_of_three(xp, *finite[start : start + 3]) for start in (0, 3, 6)]
    return (share * _median_of_three(xp, *medians),)


def centre_of(backend: Backend, rows: Array) -> Array:
    """A point among the rows, which a few wild or missing values cannot move: the mean of some medians of nine."""
    sample = sample_of(rows)
    count = len(sample) // 9
    nine = [sample[k * count : (k + 1) * count] for k in range(9)]
    return backend.column_sums(_share_of_median, 1 / count, *nine, dtype=dtype_name(rows))[0]


class Quantized:
    """The traced copy of a row: (row − centre) · zoom is about scale · levels, with `levels` within ±`largest_level`.

    The levels are exactly the sum of slice s / 256^s. For a row with NaN or infinity, they and all else are NaN.
    The centre is the job's column operand.
    """

    def __init__(self, xp: Symbolic, zoom: Any, slice_count: int, largest_level: int = LARGEST_LEVEL) -> None:
        self.xp = xp
        self.over = Over(xp)
        row = (Symbol(X) - leaf("column", 0)) * zoom
        steps_per_level = BASE ** (slice_count - 1)
        self.scale = xp.maximum(self.over.max(abs(row)), _SMALLEST_SIZE) * (1 / largest_level)
        unrounded = row * (steps_per_level / self.scale)
        steps = xp.round(unrounded)
        self.levels = steps * (1 / steps_per_level)
        self._residual = xp.sqrt(self.over.sum((unrounded - steps) ** 2)) * (self.scale / steps_per_level)

        self.slices: list[Symbol] = []
        for _ in range(slice_count - 1):
            higher = xp.floor(steps * (1 / BASE) + 0.5)
            self.slices.insert(0, steps - BASE * higher)
            steps = higher
        self.slices.insert(0, steps)

    def error(self, squared_norm: Symbol, rounding: float) -> Symbol:
        """A bound on the distance from the row to its copy. `rounding` is that of the arithmetic, relatively."""
        return self._residual * (1 + SLACK) + rounding * self.xp.sqrt(squared_norm) + _SMALLEST_SIZE
